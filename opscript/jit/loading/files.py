"""Model files through the cache: their weights are mapped from it, and an ONNX model is translated only once.

A copy is mapped, and never the file itself, which its owner may write to at any time.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from opscript.codegen.native.runtime import cache, keys
from opscript.errors import FormatError, VerifyError
from opscript.formats.archive import Archive
from opscript.formats.onnx import locate, read_onnx
from opscript.ir import Graph
from opscript.ir.collector import collector_paused
from opscript.jit.runtime import stored
from opscript.ops.core import registry


def map_storages(archive: Archive, stream: IO[bytes]) -> None:
    """Let the large members of an archive come from the cache."""
    if stream.seek(0, io.SEEK_END) < cache.MIN_MAPPED_BYTES or not keys.key_for():
        return
    names, digest = archive.large_members(), keys.stream_digest(stream)
    key = keys.digest("members", digest, names)
    if (entry := cache.read_entry(key)) is None and cache.has_room(stream.seek(0, io.SEEK_END)):
        with contextlib.suppress(FormatError):  # it is raised again if that member is needed
            _copy_members(archive, names, key, stream, digest)
        entry = cache.read_entry(key)
    if entry is not None:
        archive.provide(dict(zip(names, entry.blocks)))


def _copy_members(archive: Archive, names: list[str], key: str, stream: IO[bytes], digest: str) -> None:
    blocks = list(map(archive.copy_of, names))
    if keys.stream_digest(stream) == digest:
        cache.write(key, b"", blocks)


@collector_paused()
def load_onnx(stream: IO[bytes], folder: Path | None) -> tuple[Graph, inspect.Signature]:
    digest = keys.stream_digest(stream) if keys.key_for() and registry.is_built_in("onnx") else None
    key = digest and keys.key_for("onnx", digest)
    if key and (found := _recall_onnx(key, folder)):
        return found
    files: dict[str, str] = {}  # the digest of each that holds external data

    def find(location: str) -> Path:
        if key and location not in files:
            files[location] = _file_digest(folder, location)
        return locate(folder, location)

    graph, signature = _translate(stream, find)
    if not key or keys.stream_digest(stream) != digest or not _are_unchanged(files, folder):
        return graph, signature
    stored.store(key, (files, graph, *stored.plain_signature(signature)))
    if (mapped := _recall_onnx(key, folder)) is None:
        return graph, signature
    if files or stream.seek(0, io.SEEK_END) >= cache.MIN_MAPPED_BYTES:
        del graph
        gc.collect(0)  # a graph holds its weights in cycles, and the pause has kept it young
    return mapped


def _translate(stream: IO[bytes], find: Callable[[str], Path]) -> tuple[Graph, inspect.Signature]:
    from opscript.jit.passes.infer_shapes import infer_shapes
    from opscript.jit.passes.verifier import verify

    graph, signature = read_onnx(stream, find)
    try:
        graph = infer_shapes(graph, [None] * len(graph.inputs))
        verify(graph)
    except VerifyError as error:
        raise FormatError(f"the model is not valid: {error.message}", error.span, error.help) from None
    return graph, signature


def _recall_onnx(key: str, folder: Path | None) -> tuple[Graph, inspect.Signature] | None:
    match stored.recall(key):
        case dict(files), Graph() as graph, list(names), dict(defaults) if _are_unchanged(files, folder):
            return graph, stored.signature_of(names, defaults)
    return None


def _are_unchanged(files: Mapping[str, str], folder: Path | None) -> bool:
    try:
        return all(_file_digest(folder, location) == digest for location, digest in files.items())
    except (FormatError, OSError, ValueError):  # reading the model says what is wrong
        return False


def _file_digest(folder: Path | None, location: str) -> str:
    with open(locate(folder, location), "rb") as file:
        return keys.stream_digest(file)
