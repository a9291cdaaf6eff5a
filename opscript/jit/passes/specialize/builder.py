"""The graph under construction, and the way between known values and the graph's values."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import Factory, define

from opscript import types
from opscript.errors import Span
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.jit.passes.specialize.values import Rows, StagedList, Unset, is_constant, known_type
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import Staged, StagedNumber, StagedTensor, Undecided, proved
from opscript.types import Array, GenericType, TensorType, Type, sizes
from opscript.types.sizes import Size, Sym, Symbol

_MAX_LISTED_ROWS = 1024
_MAX_BUILT_ROWS = 32


@define
class Specialization:
    """A specialised graph, and what was learnt on the way."""

    graph: Graph
    sizes: dict[Value, Size] = Factory(dict)  # the formulas of ints
    guards: list[tuple[str, Size]] = Factory(list)  # comparisons with 0 that the inputs must pass
    pinned: dict[Value, Any] = Factory(dict)  # inputs that must have these values
    origins: dict[Node, Node] = Factory(dict)  # the node of the given graph that each one comes from
    reasons: dict[Node, str] = Factory(dict)  # why a node could be neither decomposed nor inferred
    examples: dict[Any, Any] = Factory(dict)  # the values that symbols had in the call that was specialised for


class Builder:
    def __init__(self, name: str, keep: Callable[[Operator], bool] | None, hints: dict[Any, Any] | None) -> None:
        self.keep = keep
        self.infers = keep is not None
        self.is_exact = hints is not None
        self.hints = dict(hints or {})
        self.result = Specialization(Graph(name=name), examples=self.hints)
        self.block: Block = self.result.graph
        self.fixed: dict[Size, int] = {}  # by guards
        self.span: Span | None = None
        self.origin: Node | None = None
        self.discardable: set[Node] = set()  # safe to remove if unused: these cannot raise
        self.contents: dict[Value, Array] = {}  # of tensors; dtype object where some items are formulas
        self.frozen: dict[Value, Array] = {}
        self.revised: list[Block] = []  # the homes of facts that have been withdrawn
        self.is_scratch = False  # the nodes being added will be thrown away
        self._open: dict[Block, None] = {self.block: None}  # outermost first
        self._merged_into: dict[Block, Block] = {}
        self._home: dict[Value, Block] = {}
        self._definitions: dict[Symbol, tuple[Value, int | None, int]] = {}  # an int, or a tensor's size / a factor
        self._serial = itertools.count()

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block, was_open = self.block, block, block in self._open
        self._open[block] = None
        try:
            yield block
        finally:
            self.block = outer
            if not was_open:
                del self._open[block]

    @contextlib.contextmanager
    def only_up_to(self, block: Block) -> Iterator[None]:
        """See the scopes as they are from an enclosing block."""
        everything, blocks = self._open, list(self._open)
        self._open = dict.fromkeys(blocks[: blocks.index(block) + 1])
        try:
            yield
        finally:
            self._open = everything

    def absorb(self, block: Block) -> None:
        """Make a finished block's nodes part of the current one."""
        self.block.body += block.body
        self._merged_into[block] = self.block

    def resolve(self, block: Block) -> Block:
        while block in self._merged_into:
            block = self._merged_into[block]
        return block

    def is_open(self, block: Block) -> bool:
        return self.resolve(block) in self._open

    def home(self, value: Value) -> Block:
        return self._home[value]

    def in_scope(self, size: Size | None) -> bool:
        known = self._definitions
        return size is not None and all(s not in known or self.is_visible(known[s][0]) for s in sizes.symbols(size))

    def is_visible(self, value: Value) -> bool:
        return self.is_open(self._home[value])

    def scoped(self, type_: Type) -> Type:
        """A type less the sizes that have no meaning in the current block."""
        if isinstance(type_, TensorType):
            shape = type_.shape and tuple(size if self.in_scope(size) else None for size in type_.shape)
            return TensorType(type_.dtype, shape)
        return type_.map(self.scoped)

    def emit(self, kind: str, inputs: Sequence[Value], results: Sequence[Type], **rest: Any) -> Node:
        node = self.block.add(kind, inputs, results, self.span, **rest)
        for output in node.outputs:
            self._home[output] = self.block
        if self.origin is not None:
            self.result.origins[node] = self.origin
        return node

    def emit_safe(self, kind: str, inputs: Sequence[Value], results: Sequence[Type], **rest: Any) -> Node:
        node = self.emit(kind, inputs, results, **rest)
        self.discardable.add(node)
        return node

    def emit_call(self, name: str, *arguments: Any, result: Type | None = None, safe: bool = True) -> Value:
        """A node for the overload of `name` that takes these arguments."""
        operator, found = get_overloads(name).match([types.type_of(argument) for argument in arguments])
        defaults = [argument.default_value for argument in operator.schema.arguments[len(arguments) :]]
        inputs = [self.materialize(argument) for argument in (*arguments, *defaults)]
        emit = self.emit_safe if safe else self.emit
        return emit(operator.name, inputs, [result or found.result], overload=operator.overload_name).output

    def is_input(self, value: Value) -> bool:
        return value in self.result.graph.inputs

    def parameter(self, type_: Type, name: str = "", first: bool = False) -> Value:
        value = Value(type_, name)
        self.block.parameters.insert(0 if first else len(self.block.parameters), value)
        self._home[value] = self.block
        return value

    def fresh_symbol(self, low: float = 0, high: float = math.inf) -> Sym:
        while True:
            found = sizes.symbol(f"s{next(self._serial)}", low, high)
            if sizes.as_symbol(found) not in self._definitions:
                return found

    def lift(self, value: Value, size: Size | None = None) -> Any:
        """The stand-in for a new value of the graph. It names the sizes that the value's type leaves open."""
        type_ = value.type
        if not self.infers:
            return Staged(value, type_)
        if isinstance(type_, TensorType):
            if type_.shape is not None:
                shape = tuple(s if s is not None and self.in_scope(s) else self.fresh_symbol() for s in type_.shape)
                value.type = type_ = TensorType(type_.dtype, shape)
                for dim, each in enumerate(shape):
                    self._define(each, value, dim)
            return StagedTensor(value, type_)
        if type_ is types.INT:
            size = self.result.sizes[value] = self.fresh_symbol(-math.inf) if size is None else size
            self._define(size, value, None)
            return size if isinstance(size, int) else StagedNumber(value, type_, size)
        if type_ is types.NONE:
            return None
        if type_ is not types.NEVER and types.is_subtype(type_, types.SCALAR):
            return StagedNumber(value, type_)
        if isinstance(type_, GenericType) and type_.name == "List":
            return StagedList(value, type_, self.block, None)
        return Staged(value, type_)

    def _define(self, size: Size, value: Value, dim: int | None) -> None:
        if isinstance(size, Sym) and len(size.terms) == 1:
            ((atoms, factor),) = size.terms.items()
            if len(atoms) == 1 and isinstance(atoms[0], Symbol):
                self._definitions.setdefault(atoms[0], (value, dim, factor))

    def constant(self, constant: Any, type_: Type | None = None, frozen: bool = False) -> Any:
        """The stand-in for a Python object. Only a frozen array's or list's contents are relied on."""
        if is_constant(constant):
            return constant
        if isinstance(constant, tuple):
            return tuple.__new__(type(constant), [self.constant(item, None, frozen) for item in constant])
        attributes = {"value": constant, "frozen": True} if frozen else {"value": constant}
        is_array = types.type_of(constant) == types.TENSOR if type_ is None else isinstance(type_, TensorType)
        type_ = types.values.tensor_type_of(constant) if is_array else type_ or types.type_of(constant)
        staged = self.lift(self.emit_safe(Kind.CONSTANT, [], [type_], **attributes).output)
        if frozen and isinstance(staged, StagedTensor):
            assert staged.value is not None
            self.frozen[staged.value] = constant
        elif frozen and isinstance(staged, StagedList):
            staged.items = [self.constant(item, None, frozen) for item in constant]
        return staged

    def adopt(self, result: Any, type_: Type) -> Any:
        """A result of staged Python code as the evaluator holds it."""
        if isinstance(result, list):
            lists = [each for each in types.members(type_) if isinstance(each, GenericType) and each.name == "List"]
            type_ = lists[0] if lists else types.type_of(result)
            return StagedList(None, type_, self.block, [self.adopt(item, type_.children[0]) for item in result])
        if isinstance(result, tuple):
            inner = type_.children if len(type_.children) == len(result) else [types.ANY] * len(result)
            return tuple.__new__(type(result), map(self.adopt, result, inner))
        return result if isinstance(result, Staged | slice) else self.constant(result)

    def items_of(self, sequence: Any) -> list[Any] | None:
        """The items of a tuple or a list whose length is known."""
        if isinstance(sequence, tuple | list):
            return list(sequence)
        if isinstance(sequence, StagedList):
            if isinstance(rows := sequence.items, Rows):
                length = rows.length()
                if not isinstance(length, int) or length > _MAX_LISTED_ROWS:
                    return None
                with self.inside(self.resolve(sequence.home)):
                    sequence.items = [rows.item(index) for index in range(length)]
            return list(sequence.items) if isinstance(sequence.items, list) else None
        if isinstance(sequence, Staged) and isinstance(sequence.type, types.TupleType):
            node = self.emit_safe(Kind.TUPLE_UNPACK, [self.materialize(sequence)], sequence.type.items)
            return [self.lift(output) for output in node.outputs]
        return None

    def realize(self, staged: StagedList) -> Value:
        """Put a list in the graph, where it was made, and stop following its items."""
        if staged.items is not None:
            self.revised.append(staged.home)
            is_short = isinstance(staged.items, list) or proved(staged.items.length() <= _MAX_BUILT_ROWS)
            if is_short and (items := self.items_of(staged)) is not None:
                with self.inside(self.resolve(staged.home)):
                    inputs = [self.materialize(item) for item in items]
                    staged.item_type = self.scoped(types.join(*map(known_type, items)))
                    if staged.value is None or not staged.value.is_constant:
                        kind = Kind.LIST_ARGUMENT if staged.is_argument else Kind.LIST_CONSTRUCT
                        staged.value = self.emit_safe(kind, inputs, [staged.type]).output
            elif isinstance(staged.items, Rows):
                with self.inside(Block()):
                    example = self.lift(self.parameter(types.INT), self.fresh_symbol())
                    item_type = known_type(staged.items.item(example))
                staged.item_type = self.scoped(item_type)
            staged.items = None
        assert staged.value is not None
        return staged.value

    def materialize(self, known: Any, type_: Type | None = None) -> Value:
        """The graph's value for a known one. Whatever receives it may keep it, or write to it."""
        if isinstance(known, StagedList):
            if known.value is not None and known.value.node and known.value.node.attributes.get("frozen"):
                return known.value  # nothing changes it, so its items stay known
            value = self.realize(known)
            if not known.escaped:
                self.revised.append(known.home)
                known.escaped, known.item_type = True, known.type.arguments[0]
            return value
        if isinstance(known, Unset):
            return self.emit_safe(Kind.UNINITIALIZED, [], [type_ or known.type]).output
        if isinstance(known, StagedNumber) and known.size is not None:
            size = self.settled(known.size)
            return known.value if known.value is not None and size == known.size else self._compute(size)
        if isinstance(known, Staged):
            assert known.value is not None
            return known.value
        if isinstance(known, list):
            lists = [t for t in types.members(type_ or types.NEVER) if isinstance(t, GenericType) and t.name == "List"]
            items = [self.materialize(item) for item in known]
            list_type = lists[0] if lists and not known else types.type_of(known)
            return self.emit_safe(Kind.LIST_CONSTRUCT, items, [list_type]).output
        if isinstance(known, tuple):
            items = [self.materialize(item) for item in known]
            return self.emit_safe(Kind.TUPLE_CONSTRUCT, items, [known_type(known)]).output
        if isinstance(known, slice) and not is_constant(known):
            return self.emit_call("py::slice", known.start, known.stop, known.step)
        if not is_constant(known):
            return self.materialize(self.constant(known))
        return self.emit_safe(Kind.CONSTANT, [], [types.type_of(known)], value=known).output

    def settled(self, size: Size) -> Size:
        """A formula, given what the guards have fixed."""
        return self.fixed.get(size, size)

    def _compute(self, size: Size) -> Value:
        """Nodes that evaluate a formula."""
        if isinstance(size, int):
            return self.materialize(size)
        if self.is_scratch:
            return self.emit(Kind.UNINITIALIZED, [], [types.INT]).output
        products: list[Any] = []
        for monomial, factor in sizes.ordered_terms(size):
            factors = [self._atom(atom) for atom in monomial] + [factor] * (factor != 1 or not monomial)
            products.append(functools.reduce(functools.partial(self._apply, "mul"), factors))
        total: Staged = functools.reduce(functools.partial(self._apply, "add"), products)
        assert total.value is not None
        self.result.sizes[total.value] = size
        return total.value

    def _apply(self, name: str, *operands: Any) -> Staged:
        return Staged(self.emit_call(f"py::{name}", *operands, result=types.INT), types.INT)

    def _atom(self, atom: sizes.Atom) -> Staged:
        if isinstance(atom, sizes.Apply):
            return self._apply(atom.name, *(Staged(self._compute(side), types.INT) for side in atom[1:]))
        if atom not in self._definitions:
            raise Undecided(f"the size {atom.name}, which no value gives")
        value, dim, factor = self._definitions[atom]
        if dim is not None:
            inputs = [value, self.materialize(dim)]
            value = self.emit_safe("aten::size", inputs, [types.INT], overload="int").output
        staged = Staged(value, types.INT)
        return staged if factor == 1 else self._apply("floordiv", staged, factor)
