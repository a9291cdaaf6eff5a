"""Model files through the cache: their weights are mapped from it, and an ONNX model is translated only once.

A copy is mapped, and never the file itself, which its owner may write to at any time.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from opscript.codegen.native.runtime import cache, keys
from opscript.errors import FormatError, VerifyError
from opscript.formats.archive import Archive
from opscript.formats.onnx import locate, read_onnx
from opscript.ir import Graph
from opscript.jit.runtime import stored
from opscript.ops.core import registry


class _Model(NamedTuple):
    graph: Graph
    signature: inspect.Signature
    files: dict[str, str]  # the digest of each that holds external data


def map_storages(archive: Archive, stream: IO[bytes]) -> None:
    """Let the large members of an archive come from the cache."""
    if stream.seek(0, io.SEEK_END) < cache.MIN_MAPPED_BYTES or not keys.key_for():
        return
    members = archive.large_members()  # a copy must have these checksums, so the file cannot change unnoticed
    key = keys.digest("members", keys.stream_digest(stream), members)
    if (entry := cache.read_entry(key)) is None:
        blocks = [cache.Streamed(size, functools.partial(archive.chunks, name)) for name, (size, _) in members.items()]
        with contextlib.suppress(FormatError):  # it is raised again if that member is needed
            entry = cache.write_and_map(key, b"", blocks)
    if entry is not None:
        archive.provide(dict(zip(members, entry.blocks)))


def load_onnx(stream: IO[bytes], folder: Path | None) -> tuple[Graph, inspect.Signature]:
    digest = keys.stream_digest(stream) if keys.key_for() and registry.is_built_in("onnx") else None
    key = digest and keys.key_for("onnx", digest)
    if key and (found := _as_model(stored.recall(key))) and _are_unchanged(found.files, folder):
        return found.graph, found.signature
    files: dict[str, str] = {}

    def find(location: str) -> Path:
        if key and location not in files:
            files[location] = _file_digest(folder, location)
        return locate(folder, location)

    def is_unchanged() -> bool:
        return keys.stream_digest(stream) == digest and _are_unchanged(files, folder)

    graph, signature = _translate(stream, find)
    mapped = key and _as_model(
        stored.stored_copy(key, (files, graph, *stored.plain_signature(signature)), is_unchanged)
    )
    if not mapped:
        return graph, signature
    if files or stream.seek(0, io.SEEK_END) >= cache.MIN_MAPPED_BYTES:
        del graph
        gc.collect(0)  # a graph holds its weights in cycles, and the pause has kept it young
    return mapped.graph, mapped.signature


def _translate(stream: IO[bytes], find: Callable[[str], Path]) -> tuple[Graph, inspect.Signature]:
    from opscript.jit.passes.infer_shapes import infer_shapes
    from opscript.jit.passes.verifier import verify

    graph, signature = read_onnx(stream, find)
    try:
        graph = infer_shapes(graph, [None] * len(graph.inputs))
        verify(graph, checks_shapes=False)  # they have just been inferred
    except VerifyError as error:
        raise FormatError(f"the model is not valid: {error.message}", error.span, error.help) from None
    return graph, signature


def _as_model(recalled: object) -> _Model | None:
    match recalled:
        case dict(files), Graph() as graph, list(names), dict(defaults):
            return _Model(graph, stored.signature_of(names, defaults), files)
    return None


def _are_unchanged(files: Mapping[str, str], folder: Path | None) -> bool:
    try:
        return all(_file_digest(folder, location) == digest for location, digest in files.items())
    except (FormatError, OSError, ValueError):  # reading the model says what is wrong
        return False


def _file_digest(folder: Path | None, location: str) -> str:
    with open(locate(folder, location), "rb") as file:
        return keys.stream_digest(file)
