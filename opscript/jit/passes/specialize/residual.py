"""The residual graph, which holds what could not be worked out, and the way between known values and its values."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opscript import types
from opscript.errors import Span
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.dead_code import remove_dead_code
from opscript.ir.kinds import GRAD_MODE
from opscript.jit.passes.specialize.guards import Guards
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.scopes import Scopes
from opscript.jit.passes.specialize.values import (
    Known,
    Rows,
    StagedList,
    Unset,
    Variant,
    as_int,
    is_constant,
    is_frozen,
    known_type,
    list_member,
    tuple_like,
)
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import Int, Staged, StagedNumber, StagedTensor, Undecided, proved
from opscript.types import GenericType, TensorType, Type, sizes
from opscript.types.sizes import Size

_MAX_LISTED_ROWS = 1024
_MAX_BUILT_ROWS = 32


class Residual:
    def __init__(self, name: str, mode: Mode) -> None:
        self.graph, self.mode = Graph(name=name), mode
        self.formulas: dict[Value, Size] = {}  # of ints
        self.scopes, self.guards = Scopes(self.graph), Guards(self.formulas)
        self.span: Span | None = None
        self.origin: Node | None = None  # the node of the given graph that is being evaluated
        self.origins: dict[Node, Node] = {}
        self.reasons: dict[Node, str] = {}  # why a node could be neither decomposed nor inferred, or cannot be native
        self.discardable: set[Node] = set()  # safe to remove if unused: these cannot raise
        self.grad_mode: bool | str = True  # of the nodes that are added
        self._is_scratch = False
        self._plain_constants: dict[tuple[Block, type, int | None], Value] = {}

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """The nodes that are added meanwhile are thrown away."""
        was_scratch, self._is_scratch = self._is_scratch, True
        try:
            with self.scopes.inside(Block()):
                yield
        finally:
            self._is_scratch = was_scratch

    def emit(
        self,
        kind: str,
        inputs: Sequence[Value],
        results: Sequence[Type],
        overload: str = "",
        blocks: Sequence[Block] = (),
    ) -> Node:
        block = self.scopes.block
        node = block.add(kind, inputs, results, self.span, overload, blocks)
        if self.grad_mode is not True and not blocks and not node.form.is_inert:
            node.attributes[GRAD_MODE] = self.grad_mode
        for output in node.outputs:
            self.scopes.homes[output] = block
        if self.origin is not None:
            self.origins[node] = self.origin
        return node

    def emit_safe(self, kind: str, inputs: Sequence[Value], results: Sequence[Type], overload: str = "") -> Node:
        node = self.emit(kind, inputs, results, overload)
        self.discardable.add(node)
        return node

    def emit_call(self, name: str, *arguments: Known, result: Type | None = None) -> Value:
        """A node, which must not be able to raise, for the overload of `name` that takes these arguments."""
        operator, found = get_overloads(name).match([types.type_of(argument) for argument in arguments])
        defaults = [argument.default_value for argument in operator.schema.arguments[len(arguments) :]]
        inputs = [self.materialize(argument) for argument in (*arguments, *defaults)]
        return self.emit_safe(operator.name, inputs, [result or found.result], operator.overload_name).output

    def _emit_constant(self, constant: object, type_: Type) -> Node:
        node = self.emit_safe(Kind.CONSTANT, [], [type_])
        node.attributes["value"] = constant
        return node

    def _plain_constant(self, constant: int | None) -> Value:
        """A block has each once. They would otherwise be most of a model's nodes."""
        if (key := (self.scopes.block, type(constant), constant)) not in self._plain_constants:
            self._plain_constants[key] = self._emit_constant(constant, types.type_of(constant)).output
        return self._plain_constants[key]

    def parameter(self, type_: Type, name: str = "", first: bool = False) -> Value:
        value, block = Value(type_, name), self.scopes.block
        block.parameters.insert(0 if first else len(block.parameters), value)
        self.scopes.homes[value] = block
        return value

    def counter(self, last: float = math.inf) -> Int:
        """The index of a counted loop, as the first parameter of the current block."""
        return as_int(self.lift(self.parameter(types.INT, "index", first=True), self.scopes.fresh_symbol(0, last)))

    def lift(self, value: Value, size: Size | None = None) -> Known:
        """The stand-in for a new value of the graph. It names the sizes that the value's type leaves open."""
        type_, scopes = value.type, self.scopes
        if not self.mode.infers:
            return Staged(value, type_)
        if isinstance(type_, TensorType):
            return self.lift_tensor(value)
        if type_ is types.INT:
            size = self.formulas[value] = scopes.fresh_symbol(-math.inf) if size is None else size
            scopes.define(size, value, None)
            return size if isinstance(size, int) else StagedNumber(value, type_, size)
        if type_ is types.NONE:
            return None
        if type_ is not types.NEVER and types.is_subtype(type_, types.SCALAR):
            return StagedNumber(value, type_)
        if isinstance(type_, GenericType) and type_.name == "List":
            return StagedList(value, type_, scopes.block, None)
        return Staged(value, type_)

    def lift_tensor(self, value: Value) -> StagedTensor:
        type_, scopes = value.type, self.scopes
        assert isinstance(type_, TensorType)
        if type_.shape is not None and not all(type(size) is int for size in type_.shape):
            shape = tuple(s if s is not None and scopes.in_scope(s) else scopes.fresh_symbol() for s in type_.shape)
            value.type = TensorType(type_.dtype, shape, type_.device)
            for dim, size in enumerate(shape):
                scopes.define(size, value, dim)
        return StagedTensor(value, value.type)

    def lift_outputs(self, node: Node) -> list[Known]:
        return [self.lift(output) for output in node.outputs]

    def constant(self, constant: object, type_: Type | None = None, frozen: bool = False) -> Known:
        """The stand-in for a Python object. Only a frozen array's or list's contents are relied on."""
        if is_constant(constant):
            return constant
        if isinstance(constant, tuple):
            return tuple_like(constant, [self.constant(item, None, frozen) for item in constant])
        type_ = type_ or types.type_of(constant)
        if (
            isinstance(constant, np.ndarray)
            and isinstance(type_, TensorType)
            and (constant.ndim or type_ != types.NDARRAY)
        ):
            type_ = types.values.tensor_type_of(constant)  # NumPy's arrays of rank 0 must not pass for scalars
        node = self._emit_constant(constant, type_)
        staged = self.lift(node.output)
        if frozen:
            node.attributes["frozen"] = True
            if isinstance(staged, StagedList) and isinstance(constant, list):
                staged.items = [self.constant(item, None, frozen) for item in constant]
        return staged

    def new_list(self, type_: Type, items: list[Known]) -> StagedList:
        return StagedList(None, type_, self.scopes.block, items)

    def adopt(self, result: object, type_: Type) -> Known:
        """A result of staged Python code as the evaluator holds it."""
        if isinstance(result, Staged | slice):
            return result
        if isinstance(result, list):
            type_ = list_member(type_) or types.type_of(result)
            return self.new_list(type_, [self.adopt(item, type_.children[0]) for item in result])
        if isinstance(result, tuple):
            inner = type_.children if len(type_.children) == len(result) else [types.ANY] * len(result)
            return tuple_like(result, map(self.adopt, result, inner))
        return self.constant(result)

    def exposed(self, value: Known) -> Known:
        """A value as staged Python code takes it: lists of known length are Python's own."""
        if isinstance(value, StagedList) and (items := self.items_of(value)) is not None:
            return [self.exposed(item) for item in items]
        if isinstance(value, tuple):
            return tuple_like(value, map(self.exposed, value))
        return self.constant(value) if isinstance(value, np.ndarray) else value

    def items_of(self, sequence: Known) -> list[Known] | None:
        """The items of a tuple or a list whose length is known."""
        if isinstance(sequence, tuple | list):
            return list(sequence)
        if isinstance(sequence, StagedList):
            if isinstance(rows := sequence.items, Rows):
                length = rows.length()
                if not isinstance(length, int) or length > _MAX_LISTED_ROWS:
                    return None
                with self.scopes.inside(sequence.home):
                    sequence.items = [rows.item(index) for index in range(length)]
            return list(sequence.items) if isinstance(sequence.items, list) else None
        if isinstance(sequence, Staged) and isinstance(sequence.type, types.TupleType):
            node = self.emit_safe(Kind.TUPLE_UNPACK, [self.materialize(sequence)], sequence.type.items)
            return self.lift_outputs(node)
        return None

    def realize(self, staged: StagedList) -> Value:
        """Put a list in the graph, where it was made, and stop following its items."""
        scopes = self.scopes
        if staged.items is not None:
            scopes.revised.append(staged.home)
            is_short = isinstance(staged.items, list) or proved(staged.items.length() <= _MAX_BUILT_ROWS)
            if is_short and (items := self.items_of(staged)) is not None:
                with scopes.inside(staged.home):
                    inputs = [self.materialize(item) for item in items]
                    staged.item_type = scopes.scoped(types.join(*map(known_type, items)))
                    if staged.value is None or not staged.value.is_constant:
                        kind = Kind.LIST_ARGUMENT if staged.is_argument else Kind.LIST_CONSTRUCT
                        staged.value = self.emit_safe(kind, inputs, [staged.type]).output
            elif isinstance(staged.items, Rows):
                with scopes.inside(Block()):
                    item_type = known_type(staged.items.item(self.counter()))
                staged.item_type = scopes.scoped(item_type)
            staged.items = None
        assert staged.value is not None
        return staged.value

    def materialize(self, known: Known, type_: Type | None = None) -> Value:
        """The graph's value for a known one. Whatever receives it may keep it, or write to it."""
        if isinstance(known, Staged):
            return self._materialize_staged(known, type_)
        if isinstance(known, list):
            items = [self.materialize(item) for item in known]
            declared = list_member(type_) if type_ and not known else None
            return self.emit_safe(Kind.LIST_CONSTRUCT, items, [declared or types.type_of(known)]).output
        if isinstance(known, tuple):
            items = [self.materialize(item) for item in known]
            return self.emit_safe(Kind.TUPLE_CONSTRUCT, items, [known_type(known)]).output
        if known is None or type(known) is bool or type(known) is int:
            return self._plain_constant(known)
        if is_constant(known):
            return self._emit_constant(known, types.type_of(known)).output
        if isinstance(known, slice):
            return self.emit_call("py::slice", known.start, known.stop, known.step)
        return self.materialize(self.constant(known))

    def _materialize_staged(self, staged: Staged, type_: Type | None) -> Value:
        if isinstance(staged, StagedList) and not is_frozen(staged.value):
            self.realize(staged)
            if not staged.escaped:
                self.scopes.revised.append(staged.home)
                staged.escaped, staged.item_type = True, staged.type.arguments[0]
        elif isinstance(staged, Variant):
            return self._as_union(staged, list(staged.alternatives))
        elif isinstance(staged, Unset):
            return self.emit_safe(Kind.UNINITIALIZED, [], [type_ or staged.type]).output
        elif isinstance(staged, StagedNumber) and staged.size is not None:
            size = self.guards.settled(staged.size)
            if staged.value is None or size != staged.size:
                return self._compute(size)
        assert staged.value is not None
        return staged.value

    def has_tag(self, variant: Variant, tag: int) -> Value:
        return self.emit_call("py::eq", variant.tag, tag)

    def _as_union(self, variant: Variant, tags: list[int]) -> Value:
        if len(tags) == 1:
            return self.materialize(variant.alternatives[tags[0]])
        test, blocks = self.has_tag(variant, tags[0]), [Block(), Block()]
        for block, some in zip(blocks, (tags[:1], tags[1:])):
            with self.scopes.inside(block):
                block.results = [self._as_union(variant, some)]
        choice = self.emit(Kind.IF, [test], [variant.type], blocks=blocks)
        self.discardable.add(choice)
        return choice.output

    def _compute(self, size: Size) -> Value:
        """Nodes that evaluate a formula."""
        if isinstance(size, int):
            return self.materialize(size)
        if self._is_scratch:
            return self.emit(Kind.UNINITIALIZED, [], [types.INT]).output
        products = []
        for monomial, factor in sizes.terms(size).items():
            factors = [self._atom(atom) for atom in monomial]
            if factor != 1 or not monomial:
                factors.append(self.materialize(factor))
            products.append(functools.reduce(functools.partial(self._apply, "mul"), factors))
        total = functools.reduce(functools.partial(self._apply, "add"), products)
        self.formulas[total] = size
        return total

    def _apply(self, name: str, left: Value, right: Value) -> Value:
        return self.emit_safe(f"py::{name}", [left, right], [types.INT], "int").output

    def _atom(self, atom: sizes.Atom) -> Value:
        if isinstance(atom, sizes.Apply):
            return self._apply(atom.name, self._compute(atom.left), self._compute(atom.right))
        if atom not in self.scopes.definitions:
            raise Undecided(f"the size {atom.name}, which no value gives")
        value, dim, factor = self.scopes.definitions[atom]
        if dim is not None:
            value = self.emit_safe("aten::size", [value, self.materialize(dim)], [types.INT], "int").output
        return value if factor == 1 else self._apply("floordiv", value, self.materialize(factor))

    def retract(self, mark: int) -> None:
        """Undo what was added since the current block had `mark` nodes. Lists that were put in the graph stay."""
        body = self.scopes.block.body
        body[mark:] = [node for node in body[mark:] if node in self.discardable]

    def remove_unused(self) -> None:
        remove_dead_code(self.graph, self.discardable.__contains__, keep_merges=True)
