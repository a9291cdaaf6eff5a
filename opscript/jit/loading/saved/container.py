"""Our own file: a zip of one manifest, IR texts and storages. docs/model-files.md specifies it."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import stat
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opscript.errors import FormatError
from opscript.formats.archive import Archive, damaged
from opscript.formats.detect import MANIFEST
from opscript.formats.tensors import view_of
from opscript.types import Array, dtypes
from opscript.types.memory import overlapping_groups

VERSION = 1


def write_container(
    file: IO[bytes], manifest: dict[str, Any], members: Mapping[str, str | bytes], arrays: Sequence[Array]
) -> None:
    """The manifest gains "format", "version" and "arrays". The same content always gives the same bytes."""
    groups = overlapping_groups(arrays)
    entries: list[Any] = [None] * len(arrays)
    with zipfile.ZipFile(file, "w") as archive:
        for number, group in enumerate(groups):
            storage, places = _gather([arrays[index] for index in group])
            for index, (offset, strides) in zip(group, places):
                array = arrays[index]
                entries[index] = {
                    "storage": number,
                    "dtype": array.dtype.name,
                    "big_endian": array.dtype.str[0] == ">",
                    "offset": offset,
                    "shape": array.shape,
                    "strides": strides,
                    "writeable": array.flags.writeable,
                }
            member = zipfile.ZipInfo(f"opscript/storages/{number}")
            member.file_size = storage.size
            with archive.open(member, "w") as stream:
                stream.write(storage.data)
        header = json.dumps({"format": "opscript", "version": VERSION, **manifest, "arrays": entries}, allow_nan=False)
        for name, text in {**members, MANIFEST: header}.items():
            archive.writestr(zipfile.ZipInfo(f"opscript/{name}"), text, zipfile.ZIP_DEFLATED)


def read_container(archive: Archive) -> tuple[dict[str, Any], list[Array]]:
    """The manifest and its arrays."""
    manifest = archive.json(MANIFEST)
    if manifest["version"] != VERSION:
        raise FormatError(
            f"the file has format version {manifest['version']}, and this opscript reads version {VERSION}",
            help="upgrade opscript",
        )
    return manifest, [_read_array(archive, entry) for entry in manifest["arrays"]]


def _read_array(archive: Archive, entry: dict[str, Any]) -> Array:
    if entry["dtype"] not in dtypes.SPELLINGS:
        raise damaged(f"an array has the dtype {entry['dtype']!r}")
    dtype, storage = dtypes.named(entry["dtype"]), archive.storage(f"storages/{entry['storage']}")
    if entry["big_endian"] != (dtype.str[0] == ">"):
        dtype = dtype.newbyteorder()
    array = view_of(storage, dtype, entry["offset"], entry["shape"], entry["strides"])
    array.flags.writeable = bool(entry["writeable"])
    return array


def _gather(arrays: list[Array]) -> tuple[Array, list[tuple[int, tuple[int, ...]]]]:
    """One storage for the arrays, and the offset and strides of each in it."""
    bounds = [byte_bounds(array) for array in arrays]
    low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
    first = arrays[0]
    if len(arrays) == 1 and (first.flags.c_contiguous or high - low > first.nbytes):
        compact = np.asarray(first, order="C")
        return compact.reshape(-1).view(np.uint8), [(0, compact.strides)]
    low -= low % max(array.itemsize for array in arrays)  # keeps each array as aligned as it was
    storage = np.zeros(high - low, np.uint8)
    places = [(array.ctypes.data - low, array.strides) for array in arrays]
    for array, (offset, strides) in zip(arrays, places):
        once = tuple(slice(None if stride else 1) for stride in strides)
        view_of(storage, array.dtype, offset, array.shape, strides)[(*once, ...)] = array[(*once, ...)]
    return storage, places


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file beside `path` that takes its place once it is whole and on the disk, or else is removed."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # renaming would replace a device or a pipe, not write to it
        with open(target, "wb") as file:
            yield file
        return
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                os.chmod(partial, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
