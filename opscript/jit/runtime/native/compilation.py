"""One graph and one description of its arguments, compiled to native code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from opscript import types
from opscript.codegen.native import signature
from opscript.codegen.native.costs import Costs
from opscript.codegen.native.cpu.device import Cpu
from opscript.codegen.native.expressions import Refused, Unsupported
from opscript.codegen.native.hosts.cpython.entry import emit_module
from opscript.codegen.native.hosts.cpython.failures import FailureSite, TakeOver
from opscript.codegen.native.hosts.cpython.host import PythonHost
from opscript.codegen.native.llvm import Binary, Module
from opscript.codegen.native.lower.failures import native_length, native_nodes
from opscript.codegen.native.lower.graphs import lower_graph
from opscript.codegen.native.lower.lowering import has_native_form
from opscript.codegen.native.passes.pipeline import optimise
from opscript.codegen.native.plan import Plan
from opscript.codegen.native.runtime import engine, processor
from opscript.codegen.native.runtime.ahead import Packing
from opscript.codegen.native.runtime.objects import build
from opscript.codegen.native.signature import ArrayListSpec, ArraySpec, FixedSpec, ListSpec, NumberSpec, Spec
from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import LOOPS
from opscript.jit.passes.specialize import Examples, Fixed, Input, Specialization, specialize_exactly
from opscript.jit.runtime.native.outcomes import AlwaysRaises, Compiled, Obstacles, Reasons
from opscript.jit.runtime.native.progress import progress
from opscript.jit.runtime.native.recovery import Recovery
from opscript.jit.runtime.native.signatures import Description, check_scalars
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.types import ANY, SCALAR, Array, TensorType, Type, contains
from opscript.types.sizes import Symbol

MAX_NODES = 12_000  # after decomposition; LLVM's time grows faster than the code


class Summarised(Protocol):
    def summary(self) -> str:
        """For `explain`."""


D = TypeVar("D", bound=Summarised)

# From a plan and what takes over its failures: the host's code, its constants, and the device that it runs on.
Emit = Callable[[Plan, TakeOver], tuple[Module, list[object], D]]


class Program(NamedTuple, Generic[D]):
    """All that LLVM has no part in."""

    module: Module
    objects: list[object]
    device: D
    recovery: Recovery

    def failure_sites(self) -> dict[int, Callable[[int], object]]:
        return {position: each for position, each in enumerate(self.objects) if isinstance(each, FailureSite)}


def program_for_cpu(graph: Graph, description: Description) -> Program[Cpu]:
    """Raises `Obstacles` or `AlwaysRaises`."""
    machine = processor.host()

    def emit(plan: Plan, take_over: TakeOver) -> tuple[Module, list[object], Cpu]:
        make_device = functools.partial(Cpu, plan, machine, may_hurry=True)
        return emit_module(plan, description.specs, make_device, functools.partial(PythonHost, take_over))

    return _program(graph, description, machine.tuning.lowering, emit)


def build_and_pack(program: Program[Cpu]) -> Binary:
    """The program's objects then hold its packed weights."""
    packing = Packing(program.device, processor.host())
    binary, packers = build([program.module, packing.module], processor.host())
    positions = {id(each): position for position, each in enumerate(program.objects)}

    def replace(filled: Array, shared: Array) -> None:
        if (position := positions.pop(id(filled), None)) is not None:
            program.objects[position] = shared

    packing.run(packers, replace)
    return binary


def compile_with(graph: Graph, description: Description, costs: Costs, emit: Emit[D]) -> Compiled:
    """For another device. Raises `Obstacles` or `AlwaysRaises`."""
    with progress(graph.name):
        program = _program(graph, description, costs, emit)
        return link(program, *build([program.module], processor.host()))


def link(program: Program[D], binary: Binary) -> Compiled:
    code = engine.Code(binary, processor.host())
    return Compiled(code, program.objects, program.device.summary(), program.recovery.limits)


def _program(graph: Graph, description: Description, costs: Costs, emit: Emit[D]) -> Program[D]:
    specs, examples = description.specs, description.examples
    for spec, value in zip(specs, graph.inputs):
        check_scalars(spec, value.type)
    found = specialize_for(graph, specs, {} if description.is_general else examples, description.speculates)
    if always_raises(found):
        raise AlwaysRaises
    if description.is_general:
        plan = plan_with_no_more_guards(found, specs, costs, examples)
    else:
        plan = plan_for(found, specs, costs, description.speculates)
    recovery = Recovery(found.graph)
    with _as_obstacles(found):
        return Program(*emit(plan, hide_from_tracers(lambda candidates: recovery(candidates))), recovery)


def sums_floats(graph: Graph, description: Description) -> bool:
    found = specialize_for(graph, description.specs, description.examples, description.speculates)
    if always_raises(found):
        raise AlwaysRaises
    computes = plan_for(found, description.specs, processor.host().tuning.lowering).computes()
    totals = (total for compute in computes for nest in compute.nests for total in nest.reductions())
    return any(total.data == "sum" and total.dtype.kind == "f" for total in totals)


def specialize_for(graph: Graph, specs: Sequence[Spec], examples: Examples, speculates: bool) -> Specialization:
    return specialize_exactly(graph, list(map(as_input, specs)), examples, speculates)


def as_input(spec: Spec) -> Input:
    """A spec as the partial evaluator takes it."""
    match spec:
        case ArraySpec(dtype, shape):
            return TensorType(dtype, shape)
        case NumberSpec(cls):
            return types.type_of(cls())
        case ListSpec(cls):
            return types.list_of(types.type_of(cls()))
        case ArrayListSpec(item):
            return types.list_of(TensorType(item.dtype, item.shape))
        case FixedSpec(value):
            return Fixed(value)
    items = map(as_input, spec.items)
    return list(items) if spec.cls is list else tuple.__new__(spec.cls, items)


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


def plan_with_no_more_guards(
    found: Specialization, specs: Sequence[Spec], costs: Costs, typical: Examples, shares_results: bool = True
) -> Plan:
    """A plan for every call that passes the guards so far, tuned for the `typical` sizes. Raises `Obstacles`."""
    hints = {key: int(value) for key, value in typical.items() if isinstance(key, Symbol)}
    found = found._replace(examples=hints | found.examples)
    plan = plan_for(found, specs, costs, shares_results=shares_results)
    if len(plan.guards) > len(found.guards):  # a quicker way that holds only for some calls
        plan = plan_for(found, specs, costs._replace(max_top=0), shares_results=shares_results)
    plan.inputs = frozenset()  # so that the schedule adds no guards of its own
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
    waiting: set[Node | None] = set()  # nodes of the program that have an unknown argument
    for node in nodes:
        if node in found.reasons and not unknown.isdisjoint(node.inputs):
            waiting.add(found.origins.get(node))
        is_native = has_native_form(node) and node not in found.reasons
        if unknown.isdisjoint(node.inputs) and not is_native:
            reason = found.reasons.get(node, "it has no native form")
            origin = found.origins.get(node)
            reasons.setdefault(origin, reason if origin and origin.kind == node.kind else f"{node.kind}: {reason}")
        if not is_native or not unknown.isdisjoint(node.reads() if node.blocks else node.inputs):
            unknown.update(value for value in node.outputs if contains(value.type, _is_vague))
    return {origin: reason for origin, reason in reasons.items() if origin not in waiting} or reasons


def _is_vague(type_: Type) -> bool:
    return type_ in (ANY, SCALAR) or (isinstance(type_, TensorType) and (type_.dtype is None or type_.shape is None))
