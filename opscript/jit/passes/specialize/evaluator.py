"""The walk over a graph, and its nodes that hold no blocks."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript import types
from opscript.errors import VerifyError
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import DIRECT_CALLS
from opscript.jit.passes.specialize.merging import MergeStage
from opscript.jit.passes.specialize.operators import REFUSALS
from opscript.jit.passes.specialize.sequences import ITERATORS
from opscript.jit.passes.specialize.spelled_out import spelled_out
from opscript.jit.passes.specialize.values import Rows, StagedList, Unset, is_constant, known_type
from opscript.ops.core.registry import BUILTIN_NAMESPACES, find_operator
from opscript.ops.core.staged import Staged, StagedTensor, Undecided
from opscript.types import TupleType, tuple_class


class Outcome(NamedTuple):
    """How a block ends, whatever the inputs are."""

    exit: Exit
    values: Sequence[Any] = ()


class Evaluator(MergeStage):
    root: Graph
    known: dict[Value, Any]  # of the function being walked
    calls: list[Graph]  # the functions being inlined
    is_certain = True  # the current node runs whenever the graph does
    walked_once: set[Value]

    def control(self, node: Node) -> Outcome:
        raise NotImplementedError

    def walk(self, block: Block, arguments: Sequence[Any] = ()) -> Outcome:
        known = self.known
        known.update(zip(block.parameters, arguments))
        for node in block.body:
            self.span = node.span or self.span
            if not self.calls:
                self.origin = node
            if node.blocks or node.kind in DIRECT_CALLS:
                outcome = self.control(node)
            else:
                outcome = self._step(node, [known[value] for value in node.inputs])
            if outcome.exit is not Exit.YIELD:
                return outcome
            for value, result in zip(node.outputs, outcome.values):
                known[value] = result
                if isinstance(result, Staged) and result.value is not None and not result.value.name:
                    result.value.name = value.name
        self.span = block.exit_span or self.span
        return Outcome(block.exit, [known[value] for value in block.results])

    def _step(self, node: Node, arguments: list[Any]) -> Outcome:
        try:
            if node.kind in _STRUCTURAL:
                found = _STRUCTURAL[node.kind](self, node, *arguments)
            else:
                found = self._operator(node, arguments)
        except Undecided:
            found = None
        except REFUSALS as error:
            if self.is_exact:
                return Outcome(Exit.RAISE)
            if self.is_certain:
                shown = " and ".join(str(known_type(each)) for each in arguments if isinstance(each, StagedTensor))
                raise VerifyError(
                    f"{node.kind} cannot work on {shown or 'these arguments'}: {error}", self.span
                ) from None
            found = None
        return Outcome(Exit.YIELD, self.copy(node, arguments) if found is None else found)

    def copy(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        """The node as it is, with nothing learnt."""
        inputs = [self.materialize(argument, value.type) for argument, value in zip(arguments, node.inputs)]
        if node.kind not in _STRUCTURAL:
            self.forget_contents()
        added = self.emit(node.kind, inputs, [value.type for value in node.outputs], overload=node.overload)
        added.attributes = node.attributes
        return [self.lift(output) for output in added.outputs]

    def _operator(self, node: Node, arguments: list[Any]) -> Sequence[Any] | None:
        try:
            operator = find_operator(node.kind, node.overload)
        except AttributeError:  # a missing operator fails when it is reached
            return None
        declared = [value.type for value in node.outputs]
        if node.kind in ITERATORS and self.infers and node.output in self.walked_once:
            if rows := self.iterator(operator, arguments):
                return [rows]
            if any(isinstance(each, Rows) for each in arguments):
                raise Unfused(node.output)
        has_rule = operator.decomposition or operator.shape_rule
        if BUILTIN_NAMESPACES.get(node.kind.partition("::")[0]) == "python" or not has_rule or not self.infers:
            result = self.python(operator, arguments, declared)
        elif self.is_exact and (found := spelled_out(operator, arguments)):
            result = self.inline(*found)
        else:
            result = self.stage(operator, arguments, declared)
        results = list(result) if len(declared) > 1 else [result][: len(declared)]
        return [self.adopt(each, type_) for each, type_ in zip(results, declared)]

    def _constant(self, node: Node) -> list[Any]:
        return [self.constant(node.attributes["value"], node.output.type, node.attributes.get("frozen", False))]

    def _refine(self, node: Node, value: Any) -> list[Any] | None:
        if not isinstance(value, Staged) or types.is_subtype(value.type, node.output.type):
            return [value]
        narrowed = types.meet(value.type, node.output.type)
        if narrowed is types.NEVER and self.infers:
            return [value]  # what was inferred outranks what was claimed
        type_ = narrowed if self.infers else node.output.type
        return [self.lift(self.emit_safe(Kind.REFINE, [self.materialize(value)], [type_]).output)]

    def _tuple(self, node: Node, *items: Any) -> list[Any]:
        assert isinstance(node.output.type, TupleType)
        return [tuple.__new__(tuple_class(node.output.type), items)]

    def _list(self, node: Node, *items: Any) -> list[Any] | None:
        return [StagedList(None, node.output.type, self.block, list(items))] if self.infers else None

    def _index(self, node: Node, sequence: Any, index: Any) -> list[Any] | None:
        if isinstance(sequence, Unset):
            return [Unset(None, node.output.type)]
        if not isinstance(index, int):
            return None
        items = self.items_of(sequence)
        return [items[index]] if items is not None and -len(items) <= index < len(items) else None

    def _unpack(self, node: Node, sequence: Any) -> list[Any] | None:
        count = len(node.outputs)
        if isinstance(sequence, StagedList) and isinstance(rows := sequence.items, Rows):
            self.check(rows.length() == count, f"expected {count} values to unpack", ValueError)
            return [rows.item(index) for index in range(count)]
        items = self.items_of(sequence)
        return items if items is not None and len(items) == count else None

    def _attribute(self, node: Node, owner: Any) -> list[Any] | None:
        if isinstance(owner, Staged) and owner.value is not None and owner.value.is_constant:
            instance, name = owner.value.constant, node.attributes["name"]
            if name in getattr(type(instance), "__frozen_attributes__", ()):
                return [self.constant(getattr(instance, name), None, frozen=True)]
        return [getattr(owner, node.attributes["name"])] if is_constant(owner) and _is_enum_field(node, owner) else None


class Unfused(Exception):
    """An iterator that was left unbuilt is needed after all."""


def _is_enum_field(node: Node, owner: Any) -> bool:
    name = node.attributes["name"]
    return name in ("name", "value") and not isinstance(owner, type) and is_constant(getattr(owner, name, []))


_STRUCTURAL: dict[str, Callable[..., Sequence[Any] | None]] = {
    Kind.CONSTANT: Evaluator._constant,
    Kind.UNINITIALIZED: lambda _, node: [Unset(None, node.output.type)],
    Kind.REFINE: Evaluator._refine,
    Kind.TUPLE_CONSTRUCT: Evaluator._tuple,
    Kind.LIST_CONSTRUCT: Evaluator._list,
    Kind.TUPLE_INDEX: Evaluator._index,
    Kind.TUPLE_UNPACK: Evaluator._unpack,
    Kind.LIST_UNPACK: Evaluator._unpack,
    Kind.GET_ATTR: Evaluator._attribute,
    Kind.SET_ATTR: lambda *_: None,
    Kind.DICT_CONSTRUCT: lambda *_: None,
}


def iterators_walked_once(graph: Graph) -> set[Value]:
    """The iterators whose only use is a loop in their own block, directly or through other such iterators."""
    found: set[Value] = set()
    for callee in graph.callees():
        uses = collections.Counter(value for node in callee.nodes() for value in node.inputs)
        uses.update(value for block in callee.walk() for value in block.results)
        for block in callee.walk():
            made_here = {node.output for node in block.body if node.kind in ITERATORS}
            for node in reversed(block.body):
                if node.kind == Kind.FOR or (node.kind in ITERATORS and node.output in found):
                    walked = node.inputs[:1] if node.kind == Kind.FOR else node.inputs
                    found.update(value for value in walked if value in made_here and uses[value] == 1)
    return found
