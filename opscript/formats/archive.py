"""Zip files, read with their checksums verified and with every stated size held against the file."""

from __future__ import annotations

import contextlib
import io
import json
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from opscript.errors import Error, FormatError
from opscript.types import Array
from opscript.types.memory import new_block

METADATA_LIMIT = 100_000_000
COPY_AGAIN = "download or copy the file again"

_LARGE = 16 << 10
_CHUNK = 1 << 20
_BEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1040}  # what each method can expand a byte to
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OverflowError, ValueError)


def damaged(problem: str) -> FormatError:
    return FormatError(f"the file is damaged: {problem}", help=COPY_AGAIN)


@contextlib.contextmanager
def expecting(part: str) -> Iterator[None]:
    """A reader takes the structure that it expects for granted; this reports where a file has another."""
    try:
        yield
    except FormatError:
        raise
    except RecursionError:
        raise FormatError(f"{part} nests past the limit that Python's stack sets") from None
    except (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise damaged(f"{part} is malformed ({type(error).__name__}: {str(error)[:300]})") from error


class Archive:
    """The members of a zip, named without the one top folder that torch puts them in."""

    def __init__(self, file: IO[bytes], metadata_limit: int = METADATA_LIMIT) -> None:
        self.metadata_limit, self._metadata_read = metadata_limit, 0
        self._storages: dict[str, Array] = {}
        self._provided: dict[str, Array] = {}
        self._lock = threading.Lock()  # early releases of Python 3.12 and 3.13 lose their place among threads
        size = file.seek(0, io.SEEK_END)
        try:
            self._zip = zipfile.ZipFile(file)
        except _ZIP_ERRORS as error:
            if "not a zip file" in str(error):
                raise FormatError("the file is truncated: it begins as a zip and has no end", help=COPY_AGAIN) from None
            raise damaged(f"its list of members cannot be read ({error})") from None
        members = [member for member in self._zip.infolist() if not member.filename.endswith("/")]
        if sum(member.compress_size for member in members) > size:
            raise damaged("its members claim more bytes than it has")
        for member in members:
            most = member.compress_size * _BEST_RATIO.get(member.compress_type, 0)
            if member.file_size > most or not 0 <= member.header_offset < size or member.flag_bits & 1:
                raise damaged(f"member {member.filename!r} has an impossible size, place or encoding")
        top = members[0].filename.partition("/")[0] + "/" if members else ""
        self._members = {member.filename.removeprefix(top): member for member in members}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def read(self, name: str) -> bytes:
        """A member that holds code or metadata. All such members together are held to the limit."""
        self._metadata_read += self._member(name).file_size
        if self._metadata_read > self.metadata_limit:
            raise FormatError(
                f"the file's code and metadata are over the limit of {self.metadata_limit:,} bytes",
                help="pass a larger metadata_limit to opscript.load",
            )
        return b"".join(self.chunks(name))

    def text(self, name: str) -> str:
        with expecting(name):
            return self.read(name).decode()

    def json(self, name: str) -> Any:
        with expecting(name):
            return json.loads(self.text(name))

    def extra_files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of these files that the user saved beside the model."""
        return {name: b"".join(self.chunks(f"extra/{name}")) for name in names if f"extra/{name}" in self}

    def nested(self, name: str) -> Archive:
        """A member that is a zip itself."""
        return Archive(io.BytesIO(b"".join(self.chunks(name))), self.metadata_limit - self._metadata_read)

    def storage(self, name: str, swapped_unit: int = 1) -> Array:
        """A member's bytes in writable, aligned memory: the same memory each time that it is asked for.

        Each `swapped_unit` bytes are reversed, for a file that has the other byte order.
        """
        if name not in self._storages:
            storage = self._provided.pop(name) if name in self._provided else self._copy_of(name)
            if swapped_unit > 1:
                storage.view(f"u{swapped_unit}").byteswap(inplace=True)
            self._storages[name] = storage
        return self._storages[name]

    def _copy_of(self, name: str) -> Array:
        storage, filled = new_block(self._member(name).file_size), 0
        for chunk in self.chunks(name):
            storage[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        return storage

    def large_members(self) -> dict[str, tuple[int, int]]:
        """The size and the checksum of those that are not compressed, as storages are not."""
        stored = ((name, each) for name, each in self._members.items() if each.compress_type == zipfile.ZIP_STORED)
        return {name: (each.file_size, each.CRC) for name, each in stored if each.file_size >= _LARGE}

    def provide(self, copies: Mapping[str, Array]) -> None:
        """Memory that holds these members' bytes already, for `storage` to give."""
        self._provided |= copies

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise damaged(f"member {name!r} is missing")
        return self._members[name]

    def _read(self, member: IO[bytes]) -> bytes:
        with self._lock:
            return member.read(_CHUNK)

    def chunks(self, name: str) -> Iterator[bytes]:
        """A member's bytes, whose size and checksum are verified at the end."""
        size, found = self._member(name).file_size, 0
        try:
            with self._lock:
                member = self._zip.open(self._member(name))
            with member:
                while chunk := self._read(member):
                    found += len(chunk)
                    yield chunk
        except _ZIP_ERRORS as error:
            problem = "fails its checksum" if "CRC" in str(error) else f"cannot be read ({error})"
            raise damaged(f"member {name!r} {problem}") from None
        if found != size:
            raise damaged(f"member {name!r} has {found} bytes in place of {size}")
