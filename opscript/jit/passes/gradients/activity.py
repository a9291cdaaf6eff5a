"""Which values need a gradient: those that depend on an active input, and on which a seeded output depends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from opscript import types
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.flow import exits, merges
from opscript.ir.kinds import GRAD_MODE, LOOPS
from opscript.jit.passes.contract.aliases import Aliases
from opscript.jit.passes.effects import operator_of, written_inputs
from opscript.jit.passes.specialize.builtins import is_pythons
from opscript.ops.core.operator import Effect
from opscript.ops.core.staged import Undecided
from opscript.ops.derivatives.rules import constant
from opscript.types import ClassType, GenericType, TensorType, Type, dtypes
from opscript.types.containers import reachable


def _may_carry(type_: Type) -> bool:
    """Whether it may be, or hold, a tensor that can have a gradient."""

    def carries(part: Type) -> bool:
        if isinstance(part, TensorType):
            return part.dtype is None or dtypes.is_inexact(part.dtype)
        is_opaque = isinstance(part, GenericType) and part.name == "Callable"
        return part is types.ANY or is_opaque or (isinstance(part, ClassType) and not part.is_enum)

    return types.contains(type_, carries)


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, TensorType)


class Activity:
    """A view counts as its root. Flow is followed whatever its order, so a root is active from its start."""

    def __init__(self, graph: Graph, sources: Sequence[Value]) -> None:
        self.graph, self.aliases = graph, Aliases(graph, has_strides=True)
        self.root = self.aliases.root
        self._forwards: defaultdict[Value, list[Value]] = defaultdict(list)
        self._backwards: defaultdict[Value, list[Value]] = defaultdict(list)
        self.order = {node: position for position, node in enumerate(graph.nodes())}
        for merged, source in merges(exits(graph)):
            self._connect([source], [merged])
        for node in self.order:
            self._follow(node)
        self._active = _reach(sources, self._forwards)
        self._writes = [node for node in self.order if any(map(_is_tensor, written_inputs(node)))]
        self._last_change: dict[Value, int] = {}
        self._note_changes(graph, None)
        self._check_escapes()
        self._check_reads(graph, set())

    def is_active(self, value: object) -> bool:
        return isinstance(value, Value) and self.root(value) in self._active

    def written_roots(self) -> set[Value]:
        return {self.root(value) for node in self._writes for value in written_inputs(node) if self.is_active(value)}

    def is_overwritten(self, value: Value) -> bool:
        return any(
            self.root(each) is value and self.is_active(each) for node in self._writes for each in written_inputs(node)
        )

    def may_change(self, value: Value, since: Node) -> bool:
        """Whether a write that reaches the value may come at, or after, a node."""
        return self._last_change.get(self.root(value), -1) >= self.order.get(since, 0)

    def narrow_to(self, seeded: Sequence[Value]) -> None:
        self._active &= _reach(map(self.root, seeded), self._backwards)

    def _connect(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        carriers = [self.root(value) for value in sources if _may_carry(value.type)]
        for target in (self.root(value) for value in targets if _may_carry(value.type)):
            self._backwards[target] += carriers
            for source in carriers:
                self._forwards[source].append(target)

    def _follow(self, node: Node) -> None:
        operator = operator_of(node)
        if node.kind == Kind.FOR:
            self._connect(node.inputs[:1], node.blocks[0].parameters[:1])
        elif not node.blocks and not (operator and operator.derivative is constant):
            self._connect(node.inputs, [*node.outputs, *written_inputs(node)])

    def _note_changes(self, block: Block, loop_end: int | None) -> None:
        for node in block.body:
            for root in (self.root(value) for value in written_inputs(node) if _is_tensor(value)):
                for each in (root, *self.aliases.spoiled_by(root)):
                    self._last_change[each] = loop_end or self.order[node]
            for inner in node.blocks:
                end = max(map(self.order.__getitem__, inner.nodes()), default=0) if node.kind in LOOPS else None
                self._note_changes(inner, loop_end or end)

    def _check_escapes(self) -> None:
        """A tensor that is put where the flow cannot be followed must not come back from there as a constant."""
        for node in self.order:
            operator, active = operator_of(node), [value for value in node.inputs if self.is_active(value)]
            if active and (node.form.acts or isinstance(node.attributes.get(GRAD_MODE), str)):
                raise Undecided(f"what {node.kind} does with a tensor")
            for value in written_inputs(node):
                is_own_list = value.node is not None and value.node.kind == Kind.LIST_CONSTRUCT
                if not _is_tensor(value) and active and not is_own_list:
                    raise Undecided(f"what {node.kind} stores")
                if not _is_tensor(value) and any(self.may_change(each, node) for each in node.inputs[1:]):
                    raise Undecided("a tensor that is written to after it is put in a container")
            is_python = operator is not None and is_pythons(operator)
            if is_python and operator and Effect.EXTERNAL in operator.effects and node.outputs and active:
                raise Undecided(f"what {node.kind} does with a tensor")
        changed = (value for value in self._last_change if not _is_tensor(value))
        if any(map(self.is_active, changed)) and self._writes:
            self._check_lists()

    def _check_lists(self) -> None:
        for node in self.order:
            if node.kind == "py::getitem" and self.root(node.output) in self._last_change:
                raise Undecided("a write to an item of a list")

    def _check_reads(self, block: Block, spoiled: set[Value]) -> None:
        """A write gives its own root a new history. No tensor that only may be that one can be read afterwards."""

        def read(values: Iterable[Value]) -> None:
            if stale := next((value for value in values if self.root(value) in spoiled), None):
                raise Undecided(f"whether a write changes {repr(stale.name) if stale.name else 'a tensor'}")

        def write(node: Node) -> None:
            for value in filter(_is_tensor, filter(self.is_active, written_inputs(node))):
                spoiled.update(self.aliases.spoiled_by(self.root(value)))

        spoiled.difference_update(block.parameters if block is not self.graph else ())
        for node in block.body:
            read(node.inputs if node.kind != "aten::size" else ())
            for inner in node.blocks:
                for later in inner.nodes() if node.kind in LOOPS else ():
                    write(later)
                self._check_reads(inner, spoiled)
            write(node)
            spoiled.difference_update(node.outputs)
        read([*block.results, *(block.parameters if block is self.graph else ())])


def _reach(starts: Iterable[Value], edges: Mapping[Value, list[Value]]) -> set[Value]:
    return set(reachable(starts, lambda value: edges.get(value, ())))
