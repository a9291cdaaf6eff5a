"""Keys for what the cache holds of our own work. Each covers the code that did the work."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import marshal
import os
import sys
import threading
from collections.abc import Iterator
from typing import IO

import llvmlite
import numpy as np

from opscript import platforms
from opscript.codegen.native.runtime import cache
from opscript.codegen.native.runtime.parallel import parallel_map

_PACKAGE = os.path.dirname(platforms.__file__)
_PIECE = 1 << 20


def digest(*parts: object) -> str:
    """Of numbers, strings and bytes in tuples and lists."""
    data = marshal.dumps(parts, 2)  # type: ignore[arg-type]  # later versions show which objects are shared
    return hashlib.sha256(data).hexdigest()


def key_for(*parts: object) -> str | None:
    """None where nothing can be kept."""
    version = _own_version() if cache.folder() else None
    return version and digest(version, sys.version, np.__version__, llvmlite.__version__, *parts)


def is_current() -> bool:
    """Whether our files are still those that the keys name. Modules load late, so this is asked before a write."""
    return _is_current(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _is_current(_modules_imported: int) -> bool:
    return _stamps() == _first_stamps()


def stream_digest(stream: IO[bytes]) -> str:
    """Of all its bytes. Its position is lost."""
    lock = threading.Lock()

    def of_piece(start: int) -> bytes:
        with lock:
            stream.seek(start)
            piece = stream.read(_PIECE)
        return hashlib.sha256(piece).digest()

    return digest(parallel_map(of_piece, range(0, stream.seek(0, io.SEEK_END), _PIECE)))


def _sources(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".lark")):
            yield entry
        elif entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _stamps() -> list[tuple[str, int, int, int]]:
    """Each of our files, with its size and the times that any change to it moves. None is known inside a zip."""
    with contextlib.suppress(OSError):
        found = ((entry.path, entry.stat()) for entry in _sources(_PACKAGE))
        return sorted((path, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found)
    return []


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


_first_stamps = functools.cache(_stamps)


@functools.cache
def _own_version() -> str | None:
    """A digest of our source, unless that may have changed since this process began to import it."""
    stamps = _first_stamps()
    if not stamps or any(changed > platforms.IMPORTED_AT for *_, changed in stamps):
        return None
    if (known := cache.read(key := digest(stamps))) is not None:
        return known.decode()
    try:
        version = digest([(path.removeprefix(_PACKAGE), _content(path)) for path, *_ in stamps])
    except OSError:
        return None
    if _stamps() != stamps:
        return None
    cache.write(key, version.encode())
    return version
