"""Compiling for the CPU by way of the cache. What is found there is linked, and the compiler is never imported."""

from __future__ import annotations

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from opscript.codegen.native.cpu.timing import TIMERS
from opscript.codegen.native.llvm import Binary
from opscript.codegen.native.runtime import cache, engine, keys, processor, weights
from opscript.ir import Graph
from opscript.ir.collector import collector_paused
from opscript.jit.runtime import stored
from opscript.jit.runtime.fingerprints import fingerprint_of
from opscript.jit.runtime.native.outcomes import Compiled, Obstacles
from opscript.jit.runtime.native.progress import progress
from opscript.jit.runtime.native.signatures import Description
from opscript.ops.core.devices import here
from opscript.ops.eager.frameworks import hide_from_tracers

if TYPE_CHECKING:
    from opscript.codegen.native.cpu.device import Cpu
    from opscript.codegen.native.plan import Failure
    from opscript.jit.runtime.native.compilation import Program

_BITS_PER_MAGNITUDE = 4


class _Entry(NamedTuple):
    """A compiled version, as it is stored."""

    machine_code: list[bytes]
    imports: list[str]
    objects: list[object]
    weight_names: dict[int, str]  # by the position among the objects
    failure_sites: list[int]  # positions too. These objects hold the specialised graph, so they are left out
    summary: str
    examples: dict[Any, Any]
    text_digest: str  # of its LLVM text


def compile_native(graph: Graph, description: Description) -> Compiled:
    """Raises `Obstacles` or `AlwaysRaises`."""
    key, known = _key_for(graph, description)
    match key and stored.recall(key, known):
        case dict(reasons):
            raise Obstacles(reasons)
        case tuple(fields):
            return _linked(_Entry(*fields), graph, description)
    with progress(graph.name), collector_paused():
        engine.get_ready(processor.host())
        from opscript.jit.runtime.native import compilation

        try:
            program = compilation.program_for_cpu(graph, description)
        except Obstacles as obstacles:
            if key:
                stored.store(key, obstacles.reasons, known)
            raise
        binary = compilation.build_and_pack(program)
        compiled = compilation.link(program, binary)
        if key:
            stored.store(key, tuple(_entry(program, binary, description)), known)
        return compiled


def is_remembered(question: str, graph: Graph, holds: Callable[[], bool]) -> bool:
    """Whether something holds of a graph, whatever its arrays contain. Only a yes is kept."""
    fingerprint = fingerprint_of(graph)
    key = fingerprint and keys.key_for(question, fingerprint.outline)
    if key and cache.read(key) is not None:
        return True
    engine.get_ready(processor.host())
    if (answer := holds()) and key and keys.is_current():
        cache.write(key, b"")
    return answer


def _key_for(graph: Graph, description: Description) -> tuple[str | None, list[object]]:
    """And the objects that the entry may refer to.

    Code serves whatever passes its guards, so one entry stands for all the examples of a magnitude. If this call does
    not fit it, the call is described again, and then the examples count in full.
    """
    if TIMERS.get() is not None or (fingerprint := fingerprint_of(graph, description.specs)) is None:
        return None, []
    settings = repr(processor.host()), here(), description.speculates, description.is_general
    inputs, examples = (fingerprint.outline, fingerprint.contents(), settings), description.examples
    rough = [(repr(name), _magnitude(value)) for name, value in examples.items()]
    key = keys.key_for("version", inputs, rough)
    if key in description.history.keys_tried:
        key = keys.key_for("version", inputs, rough, list(examples.values()))
    description.history.keys_tried.add(key)
    return key, fingerprint.objects


def _magnitude(number: float) -> int | None:
    return (number.bit_length() - 1) // _BITS_PER_MAGNITUDE if isinstance(number, int) else None


def _entry(program: Program[Cpu], binary: Binary, description: Description) -> _Entry:
    sites, names = program.failure_sites(), weights.names_by_id()
    objects = [None if position in sites else each for position, each in enumerate(program.objects)]
    weight_names = {position: names[id(each)] for position, each in enumerate(objects) if id(each) in names}
    text_digest = keys.digest(str(program.module)) if sites else ""
    return _Entry(
        *binary, objects, weight_names, list(sites), program.device.summary(), description.examples, text_digest
    )


def _linked(entry: _Entry, graph: Graph, description: Description) -> Compiled:
    objects, limits = list[Any](entry.objects), dict["Failure", None]()
    for position, name in entry.weight_names.items():
        objects[position] = weights.shared(name, objects[position])
    if entry.failure_sites:
        (original := copy.copy(description)).examples = entry.examples
        context, text_digest = contextvars.copy_context(), entry.text_digest
        rebuild = functools.cache(lambda: context.copy().run(_failure_sites, graph, original, text_digest, limits))
        for position in entry.failure_sites:
            objects[position] = hide_from_tracers(lambda address, position=position: rebuild()[position](address))
    code = engine.Code(Binary(entry.machine_code, entry.imports), processor.host())
    return Compiled(code, objects, entry.summary, limits)


def _failure_sites(
    graph: Graph, description: Description, text_digest: str, limits: dict[Failure, None]
) -> dict[int, Callable[[int], object]]:
    """Cached code has failed for the first time. Its plan is made again, to tell what the words that it left mean."""
    from opscript.jit.runtime.native import compilation

    program = compilation.program_for_cpu(graph, description)
    if keys.digest(str(program.module)) != text_digest:
        raise RuntimeError(f"{graph.name} has failed, in code for a graph that has changed since its first call")
    program.recovery.limits = limits
    return program.failure_sites()
