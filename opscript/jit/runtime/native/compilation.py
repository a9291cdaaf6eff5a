"""One graph and one description of its arguments, compiled to native code."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from opscript.codegen.native import signature
from opscript.codegen.native.cpu import target
from opscript.codegen.native.cpu.device import Cpu
from opscript.codegen.native.expressions import Refused, Unsupported
from opscript.codegen.native.hosts.cpython.entry import emit_module
from opscript.codegen.native.hosts.cpython.host import PythonHost
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.lower.control import lower_graph
from opscript.codegen.native.lower.failures import native_length, native_nodes
from opscript.codegen.native.lower.lowering import has_native_form
from opscript.codegen.native.passes.pipeline import optimise
from opscript.codegen.native.runtime.engine import Code
from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.jit.passes.specialize import Specialization, specialize_exactly
from opscript.jit.runtime.native.recovery import Recovery
from opscript.jit.runtime.native.signatures import Description, as_input, check_scalars
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.types import ANY, SCALAR, TensorType, Type, contains
from opscript.types.sizes import Symbol

MAX_NODES = 12_000  # after decomposition; LLVM's time grows faster than the code
Reasons: TypeAlias = dict[Node | None, str]


class Compiled(NamedTuple):
    code: Code
    objects: list[object]  # a template for the builtin's `self`
    module: Module
    summary: str
    recovery: Recovery


class Obstacles(Exception):
    """The nodes that have to stay in Python, with the reasons. None stands for the graph as a whole."""

    def __init__(self, reasons: Reasons) -> None:
        self.reasons = reasons


class AlwaysRaises(Exception):
    """With arguments like these, the graph can only end in an error."""


def compile_native(graph: Graph, description: Description) -> Compiled:
    """Raises `Obstacles` or `AlwaysRaises`."""
    for spec, value in zip(description.specs, graph.inputs):
        check_scalars(spec, value.type)
    with _progress(graph.name):
        found = specialize_exactly(
            graph, list(map(as_input, description.specs)), description.examples, description.speculates
        )
        _find_obstacles(found)
        examples = {key: value for key, value in found.examples.items() if isinstance(key, Symbol)}
        leaves = list(signature.leaves(description.specs))
        try:
            machine, recovery = target.host(), Recovery(found.graph)
            costs = machine.tuning.lowering
            plan = lower_graph(found.graph, leaves, found.sizes, found.guards, found.pinned, examples, costs)
            optimise(plan, description.speculates)
            take_over = hide_from_tracers(lambda candidates: recovery(candidates))
            module, objects, cpu = emit_module(
                plan, description.specs, functools.partial(Cpu, plan, machine), functools.partial(PythonHost, take_over)
            )
            return Compiled(Code(module, machine), objects, module, cpu.summary(), recovery)
        except Refused as refusal:
            node = refusal.node and found.origins.get(refusal.node)
            raise Obstacles({node: refusal.reason}) from None
        except Unsupported as error:
            raise Obstacles({None: str(error)}) from None


def _find_obstacles(found: Specialization) -> None:
    """All at once, where lowering would stop at the first."""
    nodes = [node for node in native_nodes(found.graph) if node.kind != Kind.CONSTANT]
    if found.graph.exit is Exit.RAISE and not native_length(found.graph):
        raise AlwaysRaises
    if len(nodes) > MAX_NODES:
        raise Obstacles({None: f"it has more than {MAX_NODES:,} operations"})
    reasons: Reasons = {}
    unknown: set[Value] = set()  # what follows from an obstacle may be fine once that has run
    for node in nodes:
        is_native = has_native_form(node) and node not in found.reasons
        if unknown.isdisjoint(node.inputs) and not is_native:
            reason = found.reasons.get(node, "it has no native form")
            origin = found.origins.get(node)
            reasons.setdefault(origin, reason if origin and origin.kind == node.kind else f"{node.kind}: {reason}")
        if not is_native or not unknown.isdisjoint(node.reads() if node.blocks else node.inputs):
            unknown.update(value for value in node.outputs if contains(value.type, _is_vague))
    if reasons:
        raise Obstacles(reasons)


def _is_vague(type_: Type) -> bool:
    return type_ in (ANY, SCALAR) or (isinstance(type_, TensorType) and (type_.dtype is None or type_.shape is None))


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    """On a terminal, say so while a compilation takes long."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    is_done = threading.Event()

    def report() -> None:
        seconds = 0
        while not is_done.wait(1.5 if not seconds else 1):
            seconds += 1
            print(f"\ropscript: compiling {name!r} ({seconds} s)", end="", file=sys.stderr, flush=True)
        if seconds:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
