"""One graph and one description of its arguments, compiled to native code."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from opscript.codegen.native import signature
from opscript.codegen.native.cpu import target
from opscript.codegen.native.cpu.device import Cpu
from opscript.codegen.native.expressions import Refused, Unsupported
from opscript.codegen.native.hosts.cpython.entry import emit_module
from opscript.codegen.native.hosts.cpython.failures import TakeOver
from opscript.codegen.native.hosts.cpython.host import PythonHost
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.lower.control import lower_graph
from opscript.codegen.native.lower.failures import native_length, native_nodes
from opscript.codegen.native.lower.lowering import has_native_form
from opscript.codegen.native.passes.pipeline import optimise
from opscript.codegen.native.plan import Plan
from opscript.codegen.native.plan.costs import Costs
from opscript.codegen.native.runtime.engine import Code
from opscript.codegen.native.signature import Spec
from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import LOOPS
from opscript.jit.passes.specialize import Specialization, specialize_exactly
from opscript.jit.runtime.native.recovery import Recovery
from opscript.jit.runtime.native.signatures import Description, as_input, check_scalars
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.types import ANY, SCALAR, TensorType, Type, contains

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


# From a plan and what takes over its failures: the host's code, its constants, and a summary for `explain`.
Emit = Callable[[Plan, TakeOver], tuple[Module, list[object], str]]


def compile_native(graph: Graph, description: Description) -> Compiled:
    """For the CPU. Raises `Obstacles` or `AlwaysRaises`."""
    machine = target.host()

    def emit(plan: Plan, take_over: TakeOver) -> tuple[Module, list[object], str]:
        make_device, make_host = functools.partial(Cpu, plan, machine), functools.partial(PythonHost, take_over)
        module, objects, cpu = emit_module(plan, description.specs, make_device, make_host)
        return module, objects, cpu.summary()

    return compile_with(graph, description, machine.tuning.lowering, emit)


def compile_with(graph: Graph, description: Description, costs: Costs, emit: Emit) -> Compiled:
    for spec, value in zip(description.specs, graph.inputs):
        check_scalars(spec, value.type)
    with _progress(graph.name):
        found = specialize_exactly(
            graph, list(map(as_input, description.specs)), description.examples, description.speculates
        )
        if always_raises(found):
            raise AlwaysRaises
        plan, recovery = plan_for(found, description.specs, costs, description.speculates), Recovery(found.graph)
        with _as_obstacles(found):
            module, objects, summary = emit(plan, hide_from_tracers(lambda candidates: recovery(candidates)))
            return Compiled(Code(module, target.host()), objects, module, summary, recovery)


def always_raises(found: Specialization) -> bool:
    return found.graph.exit is Exit.RAISE and not native_length(found.graph)


def plan_for(
    found: Specialization, specs: Sequence[Spec], costs: Costs, speculates: bool = False, shares_results: bool = True
) -> Plan:
    """Raises `Obstacles`. Unless it `shares_results`, the host gives each result memory of its own.

    If it `speculates`, it may gain guards.
    """
    _find_obstacles(found)
    leaves = list(signature.leaves(specs))
    with _as_obstacles(found):
        plan = lower_graph(
            found.graph, leaves, found.sizes, found.guards, found.pinned, found.examples, costs, shares_results
        )
    optimise(plan, speculates)
    return plan


@contextlib.contextmanager
def _as_obstacles(found: Specialization) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Obstacles({refusal.node and found.origins.get(refusal.node): refusal.reason}) from None
    except Unsupported as error:
        raise Obstacles({None: str(error)}) from None


def _find_obstacles(found: Specialization) -> None:
    """All at once, where lowering would stop at the first."""
    nodes = [node for node in native_nodes(found.graph) if node.kind != Kind.CONSTANT]
    if len(nodes) > MAX_NODES:
        raise Obstacles({None: f"it has more than {MAX_NODES:,} operations"})
    loops = [node.blocks[0] for node in nodes if node.kind in LOOPS]
    carried = {value for body in loops for value in body.parameters if contains(value.type, _is_vague)}
    if reasons := _obstacles(found, nodes, set(carried)) or (carried and _obstacles(found, nodes, set())):
        raise Obstacles(reasons)


def _obstacles(found: Specialization, nodes: Sequence[Node], unknown: set[Value]) -> Reasons:
    """What follows from an obstacle is `unknown`, and may be fine once that has run. A loop carries it round."""
    reasons: Reasons = {}
    for node in nodes:
        is_native = has_native_form(node) and node not in found.reasons
        if unknown.isdisjoint(node.inputs) and not is_native:
            reason = found.reasons.get(node, "it has no native form")
            origin = found.origins.get(node)
            reasons.setdefault(origin, reason if origin and origin.kind == node.kind else f"{node.kind}: {reason}")
        if not is_native or not unknown.isdisjoint(node.reads() if node.blocks else node.inputs):
            unknown.update(value for value in node.outputs if contains(value.type, _is_vague))
    return reasons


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
