"""Which parts of a loaded model a method may change. Everything else can be compiled in as a constant.

This follows the model's own objects through the graph. It also follows constant conditions, so that a
batch norm in eval mode, or an embedding with no `max_norm`, is not taken to write to its weights.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.jit.passes.effects import is_off, shared_inputs, takes_function, written_inputs
from opscript.jit.runtime.arguments import may_hold_tensors
from opscript.types import NONE, ClassType, GenericType, Type, contains, members

_FOLDED: dict[str, Callable[..., object]] = {
    "py::is_": operator.is_,
    "py::is_not": operator.is_not,
    "py::not_": operator.not_,
}


class Fact(NamedTuple):
    """What a value may be, hold or be a view of, by `id`. An exact fact has one object: the value itself."""

    objects: dict[int, object]
    is_exact: bool = False

    @property
    def value(self) -> object:
        return next(iter(self.objects.values()))

    @property
    def key(self) -> tuple[frozenset[int], bool]:
        return frozenset(self.objects), self.is_exact


UNKNOWN = Fact({})


def _exactly(value: object) -> Fact:
    return Fact({id(value): value}, True)


def _loosely(facts: Iterable[Fact]) -> Fact:
    changeable = (np.ndarray, CudaArray, list, dict, tuple)
    return Fact({key: each for fact in facts for key, each in fact.objects.items() if isinstance(each, changeable)})


def _merge(outcomes: Sequence[Sequence[Fact]]) -> list[Fact]:
    return [facts[0] if len({fact.key for fact in facts}) == 1 else _loosely(facts) for facts in zip(*outcomes)]


def _narrow(fact: Fact, type_: Type) -> Fact:
    """Drop what a value of this type cannot refer to."""
    if not fact.objects or may_hold_tensors(type_):
        return fact
    if contains(type_, lambda part: isinstance(part, GenericType)):
        return Fact({key: each for key, each in fact.objects.items() if not isinstance(each, np.ndarray | CudaArray)})
    return UNKNOWN


class Writes:
    """`assigned` gathers the attributes that are set; `written`, the objects that are changed or stored away."""

    def __init__(self, modules: Sequence[object]) -> None:
        self.modules = modules
        self.assigned: set[tuple[type, str]] = set()
        self.written: dict[int, object] = {}
        self._results: dict[Hashable, list[Fact]] = {}

    def call(self, graph: Graph, arguments: Sequence[Fact] | None = None) -> list[Fact]:
        arguments = arguments or [UNKNOWN] * len(graph.inputs)
        key = (graph, *(fact.key for fact in arguments))
        if key not in self._results:
            self._results[key] = [_loosely(arguments)] * len(graph.outputs)  # what a recursive call sees
            frame = _Frame(self)
            frame.run(graph, arguments)
            self._results[key] = _merge(frame.exits[Exit.RETURN])
        return self._results[key]

    def write(self, *facts: Fact) -> None:
        self.written |= _loosely(facts).objects

    def owners(self, value: Value, fact: Fact) -> list[object]:
        if fact.is_exact:
            return [fact.value]
        classes = tuple(each.cls for each in members(value.type) if isinstance(each, ClassType) and each.cls)
        return [module for module in self.modules if isinstance(module, classes)]


class _Frame:
    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self.facts: dict[Value, Fact] = {}
        self.exits: dict[Exit, list[list[Fact]]] = {exit: [] for exit in Exit}

    def run(self, block: Block, arguments: Sequence[Fact] = ()) -> list[list[Fact]]:
        """What the block yields: one outcome, or none if it leaves in another way."""
        facts = self.facts
        facts.update(zip(block.parameters, arguments))
        unshared: set[Value] = set()  # new lists that have no other name yet
        for node in block.body:
            inputs = list(map(self._fact, node.inputs))
            if self._only_fills(node, unshared):
                facts[node.inputs[0]] = _loosely(inputs)
                continue
            facts.update(zip(node.outputs, self._step(node, inputs)))
            unshared = set() if node.blocks else unshared.difference(node.inputs)
            unshared.update(node.outputs if node.kind == Kind.LIST_CONSTRUCT else ())
        results = [facts.get(value, UNKNOWN) for value in block.results]
        if block.exit is Exit.YIELD:
            return [results]
        self.exits[block.exit].append(results)
        return []

    def _only_fills(self, node: Node, lists: set[Value]) -> bool:
        """Whether it stores its arguments in one of these lists, which then holds them as if it had from the start."""
        is_plain = node.is_operator and all(value.type is NONE for value in node.outputs)
        if not is_plain or not node.inputs or node.inputs[0] not in lists or not lists.isdisjoint(node.inputs[1:]):
            return False
        return list(written_inputs(node, self._is_off)) == [node.inputs[0]]

    def _step(self, node: Node, inputs: list[Fact]) -> Sequence[Fact]:
        match node.kind:
            case Kind.CONSTANT:
                return [_exactly(node.attributes["value"])]
            case Kind.UNINITIALIZED:
                return ()
            case Kind.REFINE:
                return inputs
            case Kind.GET_ATTR:
                return [self._get(node, inputs[0])]
            case Kind.SET_ATTR:
                owners = self.writes.owners(node.inputs[0], inputs[0])
                self.writes.assigned |= {(type(owner), node.attributes["name"]) for owner in owners}
                self.writes.write(inputs[1])
                return ()
            case Kind.IF if inputs[0].is_exact:
                return _merge(self.run(node.blocks[0 if inputs[0].value else 1]))
            case Kind.IF | Kind.TRY | Kind.FINALLY:
                outcomes = [outcome for block in node.blocks for outcome in self.run(block)]
                return _merge([outcome for outcome in outcomes if len(outcome) == len(node.outputs)])
            case Kind.LOOP:
                return self._loop(node.blocks[0], [], inputs)
            case Kind.FOR:
                return self._loop(node.blocks[0], [_loosely(inputs[:1])], inputs[1:])
            case Kind.CALL_FUNCTION | Kind.COMPOSITE:
                return self.writes.call(node.attributes["callee"], inputs)
            case Kind.CLOSURE | Kind.CALL_VALUE:
                self.writes.write(*inputs)
                if "callee" in node.attributes:
                    self.writes.write(*self.writes.call(node.attributes["callee"]))
                return ()
        return self._apply(node, inputs)

    def _get(self, node: Node, owner: Fact) -> Fact:
        name = node.attributes["name"]
        owners = self.writes.owners(node.inputs[0], owner)
        held = [_exactly(vars(each).get(name)) for each in owners if name in getattr(each, "__frozen_attributes__", ())]
        return held[0] if held and owner.is_exact else _loosely(held)

    def _loop(self, body: Block, head: list[Fact], initial: list[Fact]) -> list[Fact]:
        outer = {exit: self.exits[exit] for exit in (Exit.BREAK, Exit.CONTINUE)}
        carried = [_loosely([fact]) for fact in initial]
        while True:
            self.exits |= {Exit.BREAK: [], Exit.CONTINUE: []}
            self.run(body, [*head, *carried])
            before, carried = carried, _merge([carried, *self.exits[Exit.CONTINUE]])
            if [fact.key for fact in before] == [fact.key for fact in carried]:
                break
        outcomes = self.exits[Exit.BREAK] + [carried] * len(head)
        self.exits |= outer
        return _merge(outcomes)

    def _apply(self, node: Node, inputs: list[Fact]) -> Sequence[Fact]:
        if node.kind in _FOLDED and all(fact.is_exact for fact in inputs):
            return [_exactly(_FOLDED[node.kind](*(fact.value for fact in inputs)))]
        if not _loosely(inputs).objects:
            return [UNKNOWN] * len(node.outputs)
        if takes_function(node):
            self.writes.write(*inputs)
        for value in written_inputs(node, self._is_off):
            # Writing to a container may also store the other arguments in it.
            self.writes.write(*(inputs if isinstance(value.type, GenericType) else [self._fact(value)]))
        return [
            _narrow(_loosely(map(self._fact, shared_inputs(node, index))), value.type)
            for index, value in enumerate(node.outputs)
        ]

    def _fact(self, value: Value) -> Fact:
        return self.facts.get(value, UNKNOWN)

    def _is_off(self, flag: Value) -> bool:
        return self._fact(flag).is_exact and is_off(self._fact(flag).value)
