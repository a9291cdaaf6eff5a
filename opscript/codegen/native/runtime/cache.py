"""Object code on disk. Any trouble with the folder only means compiling again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

MAX_BYTES = 256 << 20
_SUFFIX = ".opscript-object"


def folder() -> Path | None:
    """The cache folder, unless someone else could put code in it."""
    try:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opscript")
        path = Path(os.environ.get("OPSCRIPT_CACHE_DIR") or default, f"user-{os.getuid()}")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):
        return None
    return path if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    if (home := folder()) is None:
        return None
    try:
        data = (path := home / f"{key}{_SUFFIX}").read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # entries are dropped in the order of their last use
    return data[32:] if data[:32] == _seal(key, data[32:]) else None


def write(key: str, code: bytes) -> None:
    if (home := folder()) is None:
        return
    partial = home / f"{key}.{os.getpid()}{_SUFFIX}"
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(_seal(key, code) + code)
            partial.replace(home / f"{key}{_SUFFIX}")
        finally:
            partial.unlink(missing_ok=True)  # on a full disk, half an entry would only take the last of the room
        if key.startswith("0") or len(code) > MAX_BYTES // 256:  # listing the folder on every write would be quadratic
            trim(home)


def trim(home: Path) -> None:
    entries = sorted(((path.stat(), path) for path in home.glob(f"*{_SUFFIX}")), key=lambda entry: -entry[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
