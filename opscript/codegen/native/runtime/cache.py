"""Machine code and weights on disk. Any trouble with the folder only means doing the work again.

An entry is sealed data, and after it blocks of memory that are mapped. It is written once, under another name, and
never changed, so a process that has mapped it does not mind if it is replaced or deleted.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from opscript import forks
from opscript.codegen.native.runtime.parallel import parallel_map
from opscript.platforms import HAS_NATIVE_CODE
from opscript.types import Array
from opscript.types.memory import new_block, owner_of, rounded_up

MAX_BYTES = 256 << 20  # of the entries that are not mapped
MAX_MAPPED_BYTES = 4 << 30
MIN_MAPPED_BYTES = 4 << 20  # a smaller entry is read, which keeps no file open
_SUFFIX, _MAPPED_SUFFIX = ".opscript-object", ".opscript-weights"
_SHARE_OF_FREE_SPACE = 0.25  # the most that one entry may take
_ALIGNMENT = 64
_WINDOW = 4 << 20  # what a checksum holds in memory at a time
_HEAD = struct.Struct("<32sQQ")  # the seal, the bytes of data, the number of blocks
_ROW = struct.Struct("<QI")  # a block's size and checksum

_lock = forks.new_lock()


class Entry(NamedTuple):
    data: bytes
    blocks: list[Array]  # of bytes, writable; the file never sees a write


class Streamed(NamedTuple):
    """A block to write that is never in memory all at once."""

    size: int
    pieces: Callable[[], Iterable[bytes]]


class _Mapping(mmap.mmap):
    seal: bytes
    start: int  # its address
    checksums: dict[int, int]  # by the offset of each block that is taken for constant

    def checksum(self, start: int, size: int, is_unchanged: bool) -> int:
        found = 0
        for at in range(start, start + size, _WINDOW):
            found = zlib.crc32(memoryview(self)[at : min(at + _WINDOW, start + size)], found)
            if is_unchanged:
                self.release(at, min(_WINDOW, start + size - at))
        return found

    def release(self, start: int, size: int) -> None:
        """The pages that lie wholly inside. They come back from the file when they are next read."""
        first, end = rounded_up(start, mmap.PAGESIZE), (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if first < end:
            self.madvise(mmap.MADV_DONTNEED, first, end - first)


def folder() -> str | None:
    """The cache folder, unless someone else could put code in it."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = os.environ.get("OPSCRIPT_CACHE_DIR") or (caches != "~/.cache" and f"{caches}/opscript")
    if not HAS_NATIVE_CODE or not home:
        return None
    try:
        os.makedirs(path := f"{home}/user-{os.getuid()}", 0o700, exist_ok=True)
        status = os.stat(path)
    except OSError:
        return None
    return path if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def read(key: str) -> bytes | None:
    entry = read_entry(key)
    return None if entry is None else entry.data


def read_entry(key: str) -> Entry | None:
    """None if there is none, or it is damaged."""
    home = folder()
    for path in [f"{home}/{key}{suffix}" for suffix in (_SUFFIX, _MAPPED_SUFFIX)] if home else ():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if (entry := _read(file, key)) is not None:
                with contextlib.suppress(OSError):
                    os.utime(path)  # entries are dropped in the order of their last use
                return entry
    return None


def _read(file: IO[bytes], key: str, is_own: bool = False) -> Entry | None:
    """Mapped blocks need no check if the file `is_own`, and has just been written."""
    size = os.fstat(file.fileno()).st_size
    seal, length, count = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
    if _HEAD.size + length + count * _ROW.size > size:
        return None
    data, table = file.read(length), file.read(count * _ROW.size)
    if seal != _seal(key, data, table):
        return None
    rows = list(_ROW.iter_unpack(table))
    *starts, end = _places(file.tell(), (length for length, _ in rows))
    if end != size:
        return None
    if size < MIN_MAPPED_BYTES:
        blocks = [new_block(length) for length, _ in rows]
        for block, start in zip(blocks, starts):
            os.preadv(file.fileno(), [block.data], start)
        is_whole = all(zlib.crc32(block.data) == checksum for block, (_, checksum) in zip(blocks, rows))
        return Entry(data, blocks) if is_whole else None
    mapping = _Mapping(file.fileno(), size, access=mmap.ACCESS_COPY)
    mapping.seal, mapping.start = seal, np.frombuffer(mapping, np.uint8).ctypes.data
    mapping.checksums = {start: checksum for start, (_, checksum) in zip(starts, rows)}
    if not is_own:
        found = parallel_map(lambda at: mapping.checksum(starts[at], rows[at][0], True), range(count))
        if found != [checksum for _, checksum in rows]:
            return None
        mapping.release(0, size)
    return Entry(data, [np.frombuffer(mapping, np.uint8, length, start) for start, (length, _) in zip(starts, rows)])


def write(key: str, data: bytes, blocks: Sequence[Array] = ()) -> None:
    """The caller waits: a thread that wrote meanwhile would take a core from the calls that follow."""
    if home := folder():
        _write(home, key, data, blocks)


def write_and_map(
    key: str, data: bytes, blocks: Sequence[Array | Streamed], is_valid: Callable[[], bool] = lambda: True
) -> Entry | None:
    """The entry as it was written, whatever others write under its key. `is_valid` is asked meanwhile."""
    return _write(home, key, data, blocks, is_valid, reads_back=True) if (home := folder()) else None


def _write(
    home: str,
    key: str,
    data: bytes,
    blocks: Sequence[Array | Streamed],
    is_valid: Callable[[], bool] = lambda: True,
    reads_back: bool = False,
) -> Entry | None:
    """An array among the blocks is contiguous, and of bytes."""
    *starts, size = _places(_HEAD.size + len(data) + len(blocks) * _ROW.size, (block.size for block in blocks))
    suffix, limit = (_SUFFIX, MAX_BYTES) if size < MIN_MAPPED_BYTES else (_MAPPED_SUFFIX, MAX_MAPPED_BYTES)
    partial, copy = f"{home}/{key}.{os.getpid()}.{threading.get_ident()}{suffix}", None
    if not _has_room(home, size):
        return None
    with contextlib.suppress(OSError):
        try:
            with open(partial, "w+b") as file:
                file.truncate(size)
                jobs: list[Callable[[], int]] = [is_valid]
                jobs += (functools.partial(_write_block, file, *each) for each in zip(starts, blocks))
                holds, *checksums = (map if size < MIN_MAPPED_BYTES else parallel_map)(lambda job: job(), jobs)
                if not holds:
                    return None
                table = b"".join(map(_ROW.pack, (block.size for block in blocks), checksums))
                _write_at(file, 0, _HEAD.pack(_seal(key, data, table), len(data), len(blocks)) + data + table)
                copy = _read(file, key, is_own=True) if reads_back else None
            os.replace(partial, f"{home}/{key}{suffix}")
        finally:
            _remove(partial)  # on a full disk, half an entry would only take the last of the room
        if key.startswith("0") or size > MAX_BYTES // 256:  # listing the folder on every write would be quadratic
            _trim([f"{home}/{name}" for name in os.listdir(home) if name.endswith(suffix)], limit)
    return copy


def _write_block(file: IO[bytes], start: int, block: Array | Streamed) -> int:
    """Returns its checksum."""
    checksum = 0
    pieces: Iterable[bytes | memoryview] = block.pieces() if isinstance(block, Streamed) else [block.data]
    for piece in pieces:
        _write_at(file, start, piece)
        start, checksum = start + len(piece), zlib.crc32(piece, checksum)
    return checksum


def _write_at(file: IO[bytes], start: int, data: bytes | memoryview) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file.fileno(), memoryview(data)[done:], start + done)


def _has_room(home: str, size: int) -> bool:
    with contextlib.suppress(OSError):
        disk = os.statvfs(home)
        return size <= min(MAX_MAPPED_BYTES, disk.f_bavail * disk.f_frsize * _SHARE_OF_FREE_SPACE)
    return False


def _trim(paths: Iterable[str], limit: int) -> None:
    total = 0
    for status, path in sorted(((os.stat(path), path) for path in paths), key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > limit:
            _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _seal(key: str, data: bytes, table: bytes) -> bytes:
    return hashlib.sha256(b"%s %d %s%s" % (key.encode(), len(data), data, table)).digest()


def _places(start: int, sizes: Iterable[int]) -> Iterator[int]:
    """Where each block begins, and then where the file ends. Even an empty one has a place of its own."""
    spans = [rounded_up(size + 1, _ALIGNMENT) for size in sizes]
    return itertools.accumulate(spans, initial=rounded_up(start, _ALIGNMENT) if spans else start)


def settle(array: Array) -> bytes | None:
    """If an array lies in a mapped block that nobody has changed: a name that stands for that block's bytes.

    The block then leaves memory until it is read again.
    """
    block = owner_of(array)
    if (mapping := _mapping_of(block)) is None:
        return None
    start = block.ctypes.data - mapping.start
    found = mapping.checksum(start, block.size, False)
    with _lock:
        if found != mapping.checksums.get(start):
            return None
        mapping.release(start, block.size)
    return b"%s %d" % (mapping.seal, start)


def unsettle(array: object) -> None:
    """Before a write to what was constant, which `settle` in another thread could otherwise undo."""
    if isinstance(array, np.ndarray) and (mapping := _mapping_of(block := owner_of(array))) is not None:
        with _lock:
            mapping.checksums.pop(block.ctypes.data - mapping.start, None)


def _mapping_of(block: Array) -> _Mapping | None:
    holder = block.base.obj if isinstance(block.base, memoryview) else block.base
    return holder if isinstance(holder, _Mapping) else None
