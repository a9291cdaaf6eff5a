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
    """Of numbers, strings and bytes in tuples, lists and dicts."""
    data = marshal.dumps(parts, 2)  # type: ignore[arg-type]  # later versions show which objects are shared
    return hashlib.sha256(data).hexdigest()


def key_for(*parts: object) -> str | None:
    """None where nothing can be kept."""
    version = _own_version() if cache.folder() else None
    return version and digest(version, sys.version, np.__version__, llvmlite.__version__, *parts)


def is_current() -> bool:
    """Whether our files are still those that the keys name. Modules load late, so this is asked before a write."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("opscript"))
    loaded = {str(getattr(module, "__file__", "")) for module in modules}
    grammars = {f"{path.removesuffix('.py')}.lark" for path in loaded}  # each is read by its namesake
    return all(map(_is_as_stamped, (loaded | grammars) & _first_stamps().keys()))


@functools.cache
def _is_as_stamped(path: str) -> bool:
    """Once is enough for a file that has been read."""
    with contextlib.suppress(OSError):
        return _stamp(os.stat(path)) == _first_stamps()[path]
    return False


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


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """A file's size, and the times that any change to it moves."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamps() -> dict[str, tuple[int, int, int]]:
    """Of each of our files. None is known inside a zip."""
    with contextlib.suppress(OSError):
        return dict(sorted((entry.path, _stamp(entry.stat())) for entry in _sources(_PACKAGE)))
    return {}


def _content_digest(path: str, stamp: tuple[int, int, int]) -> bytes:
    """Raises `OSError` if the file is no longer as it was stamped."""
    with open(path, "rb", buffering=0) as file:
        content = file.read(stamp[0])
        if len(content) != stamp[0] or _stamp(os.fstat(file.fileno())) != stamp:
            raise OSError(f"{path} has changed")
    return hashlib.sha256(content).digest()


_first_stamps = functools.cache(_stamps)


@functools.cache
def _own_version() -> str | None:
    """A digest of our source, unless that may have changed since this process began to import it."""
    stamps = _first_stamps()
    if not stamps or any(changed > platforms.IMPORTED_AT for *_, changed in stamps.values()):
        return None
    if (known := cache.read(key := digest(stamps))) is not None:
        return known.decode()
    try:
        version = digest([(path.removeprefix(_PACKAGE), _content_digest(path, stamps[path])) for path in stamps])
    except OSError:
        return None
    cache.write(key, version.encode())
    return version
