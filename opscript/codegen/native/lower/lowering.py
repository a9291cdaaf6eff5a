"""From a specialised graph to a plan: each node becomes views, nests and scalar steps."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opscript import types
from opscript.codegen.native import expressions
from opscript.codegen.native.costs import Costs
from opscript.codegen.native.expressions import Expr, Unsupported, of_size
from opscript.codegen.native.lower import (
    foreign,
    indexing,
    layouts,
    mathematics,
    numbers,
    products,
    quantized,
    reductions,
    sorting,
    tensors,
)
from opscript.codegen.native.lower.lists import RULES as LIST_RULES
from opscript.codegen.native.lower.lists import Items, Range
from opscript.codegen.native.lower.pieces import Pieces, joined_type
from opscript.codegen.native.lower.recorder import NUMBER_DTYPES, SCALAR_DTYPES, Recorder
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import Assign, all_steps, as_size
from opscript.codegen.native.plan.checks import Cause, Place
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import LOOPS
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import Staged, StagedTensor
from opscript.types import TensorType, Type, sizes
from opscript.types.sizes import Size, Symbol

assert products and quantized and reductions and sorting  # imported for the rules that they register

_STRUCTURAL = {
    *(Kind.CONSTANT, Kind.UNINITIALIZED, Kind.REFINE, Kind.TUPLE_CONSTRUCT, Kind.LIST_CONSTRUCT),
    *(Kind.LIST_ARGUMENT, layouts.LAID_OUT),
    *(Kind.IF, Kind.LOOP, Kind.FOR, Kind.SCOPE, "py::range", "aten::size", "aten::item", "numpy::_as_scalars"),
}
_TAKE_FIXED_LISTS = ("py::mul", "aten::stack", "aten::cat")


class Packed(NamedTuple):
    """A tuple, or a list that never changes."""

    cls: type
    items: tuple[Any, ...]
    identity: Value | None = None  # of a list


class Opaque(NamedTuple):
    """A constant that native code can only hand back."""

    value: Any


class AsScalars(NamedTuple):
    """A result whose tensors of rank 0 reach the caller as NumPy's scalars."""

    value: object


def has_native_form(node: Node) -> bool:
    if node.kind in _STRUCTURAL or node.kind in numbers.RULES:
        return True
    if node.full_name in tensors.RULES or node.full_name in LIST_RULES:
        return True
    operator = _operator(node)
    return operator is not None and (operator.pointwise is not None or bool(operator.address and operator.shape_rule))


def _operator(node: Node) -> Operator | None:
    try:
        return find_operator(node.kind, node.overload) if node.is_operator else None
    except AttributeError:
        return None


def _is_view(node: Node) -> bool:
    operator = _operator(node)
    return operator is not None and operator.is_view and operator.is_primitive


class Lowering(Recorder):
    def __init__(
        self, graph: Graph, formulas: Mapping[Value, Size], examples: Mapping[Symbol, int], costs: Costs
    ) -> None:
        super().__init__(examples, costs)
        self.place = Place(graph, 0)
        self.formulas = formulas
        self.values: dict[Value, Any] = {}
        self._defined: dict[Symbol, Size] = {}
        self.users: dict[Value, list[Node | None]] = collections.defaultdict(list)
        self.last_use: dict[Value, Node | Block] = {}
        self.loop_of: dict[Value | Node | Block, Node | None] = {}  # the innermost around it
        self._survey(graph, None)
        self.observed = layouts.observed_values(graph)

    def _survey(self, block: Block, loop: Node | None) -> None:
        self.loop_of.update(dict.fromkeys([block, *block.parameters], loop))
        for node in block.body:
            self.loop_of.update(dict.fromkeys([node, *node.outputs], loop))
            for value in dict.fromkeys(node.inputs[:1] if node.kind == layouts.LAID_OUT else node.inputs):
                self.users[value].append(node)
                self.last_use[value] = node
            for inner in node.blocks:
                self._survey(inner, node if node.kind in LOOPS else loop)
        for value in block.results:
            self.users[value].append(None)
            self.last_use[value] = block

    def lower(self, node: Node) -> None:
        """A node that has no blocks."""
        results = self._results(node)
        self.values.update(zip(node.outputs, results if len(node.outputs) != 1 else [results]))

    def _results(self, node: Node) -> Any:
        if node.kind in _PLAIN:
            return _PLAIN[node.kind](self, node, *(self.values[value] for value in node.inputs))
        if node.inputs and isinstance(first := self.values[node.inputs[0]], Items | Packed | Range):
            if node.full_name in LIST_RULES and (not isinstance(first, Packed) or node.kind == "py::mul"):
                return LIST_RULES[node.full_name](self, node, *(self.values[value] for value in node.inputs))
        if node.kind in numbers.RULES:
            found = numbers.apply(node.kind, self, *map(self.scalar, node.inputs))
            if found.dtype != SCALAR_DTYPES.get(node.output.type):
                raise Unsupported(f"its result may be any of {node.output.type}")
            return self.define(node.output, found)
        operator = _operator(node)
        if operator is not None and operator.address:
            return foreign.lower_call(self, node, operator)
        if operator is None or not has_native_form(node) or not node.outputs:
            raise Unsupported("it has no native form")
        type_, arguments = node.outputs[0].type, [self.argument(value) for value in node.inputs]
        observed = [value in self.observed for value in node.outputs]
        self.times_read = self._times_read(node.outputs[0])
        try:
            if node.full_name in indexing.SIZED_BY_DATA:
                made = tensors.RULES[node.full_name](self, *arguments)
                self.bind_shape(type_, made.shape)
                made = made.mapped(self.result_of(type_).shape, tuple)
                return layouts.follow(self, operator, made, arguments, observed)
            if node.kind == layouts.LAID_OUT:
                x, layout, *operands = arguments
                return layouts.laid_out(self, x, layout if observed[0] else None, operands)
            result, operands = self.result_of(type_), layouts.read_freely(self, operator, arguments)
            if node.full_name in tensors.RULES:
                made = tensors.RULES[node.full_name](self, result, *operands)
            elif (family := operator.pointwise) is not None:
                kinds = family.dtypes([self._stand_in(value) for value in node.inputs])
                made = tensors.pointwise(self, result, family, kinds, operands)
            else:
                raise Unsupported("it has no native form for these arguments")
            return layouts.follow(self, operator, made, arguments, observed)
        except (RuntimeError, IndexError) as error:  # the operator refuses these arguments, and Python will say why
            raise Unsupported(f"native code cannot take these arguments ({error})") from None
        finally:
            self.times_read = 1

    def result_of(self, type_: Type) -> tensors.Result:
        if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
            raise Unsupported("the dtype or rank of its result is known only at run time")
        if not all(size is not None and sizes.symbols(size) <= self.bound for size in type_.shape):
            raise Unsupported("the size of its result depends on the data")
        shape = tuple(size for size in type_.shape if size is not None)
        self.check_fits(*shape, sizes.product(shape))
        return tensors.Result(type_.dtype, shape)

    def bind_shape(self, type_: Type, shape: Sequence[Size]) -> None:
        """Give the symbols that first appear in a type their values, and check the rest."""
        assert isinstance(type_, TensorType)
        for declared, actual in zip(type_.shape or (), shape):
            if (symbol := sizes.as_symbol(declared)) and symbol not in self.bound:
                self.assign(of_size(actual), symbol)
                self.examples[symbol] = self.example(actual)
            elif declared is not None:
                self.check_equal(declared, actual, Cause.ASSUMPTION)

    def _stand_in(self, value: Value) -> object:
        if isinstance(value.type, TensorType):
            return StagedTensor(value, value.type)
        return Staged(value, value.type) if isinstance(self.values[value], Expr) else self.values[value]

    def define(self, value: Value, computed: Expr) -> Expr:
        """Give a number a variable: the symbol that formulas know it by, if it is the first to have that one."""
        symbol = sizes.as_symbol(self.formulas.get(value))
        found = self.assign(computed, None if symbol in self.bound else symbol)
        if value in self.formulas:
            self._defined[found.data] = self.formulas[value]
        return found

    def int_formulas(self) -> dict[Symbol, Size]:
        named = self.bound & set().union(*map(sizes.symbols, self.formulas.values()))
        named |= self.inputs.difference(*(step.values for step in all_steps(self.steps) if isinstance(step, Assign)))
        defined = {symbol: size for symbol, size in self._defined.items() if sizes.symbols(size) <= named}
        return defined | {symbol: as_size(symbol) for symbol in named}

    def scalar(self, value: Value) -> Expr:
        found = self.values[value]
        if isinstance(found, Expr):
            return found
        if type(found) not in (bool, int, float, complex) or (type(found) is int and not -(2**63) <= found < 2**63):
            raise Unsupported(f"native code cannot compute with this {value.type}")
        return expressions.constant(found, SCALAR_DTYPES[types.type_of(found)])

    def argument(self, value: Value) -> Any:
        """A value as the rules for tensors take it: ints as their formulas, sequences as lists."""
        found = self.values[value]
        if isinstance(found, Packed):
            assert value.node is not None
            return list(found.items) if value.is_constant else [self.argument(item) for item in value.node.inputs]
        if isinstance(found, Items | Opaque | Range):
            raise Unsupported(f"native code cannot pass this {value.type}")
        return self.formulas.get(value, found)

    def _times_read(self, value: Value, depth: int = 0) -> float:
        """How often the average element is read, through views too."""
        total = 0.0
        for user in self.users[value]:
            if user is not None and (_is_view(user) or user.kind == layouts.LAID_OUT) and depth < 8:
                share = self._count(user.output) / self._count(value) if user.kind != "aten::expand" else 1
                total += self._times_read(user.output, depth + 1) * share
            else:
                total += 1
        return total

    def _count(self, value: Value) -> int:
        shape = getattr(value.type, "shape", None) or ()
        return max(self.example(sizes.product(size for size in shape if size is not None)), 1)

    def is_last_use(self, value: Value) -> bool:
        """Whether nothing else has a name for this tensor's memory."""
        operator = value.node and _operator(value.node)
        uses = sum(user.inputs.count(value) if user else 1 for user in self.users[value])
        return uses == 1 and not (operator and (operator.is_view or operator.is_in_place))

    def hands_over(self, value: Value) -> bool:
        """Whether a list is never used again under its present name, nor twice where it is used now."""
        place = self.place.node or self.place.block
        names = place.results if isinstance(place, Block) else place.inputs
        leaves_loop = isinstance(place, Block) and place.exit in (Exit.CONTINUE, Exit.BREAK)
        is_local = self.loop_of.get(value) is self.loop_of.get(place)
        return names.count(value) == 1 and is_local and (leaves_loop or self.last_use[value] is place)

    def _constant(self, node: Node) -> object:
        value, is_frozen = node.attributes["value"], node.attributes.get("frozen", False)
        if isinstance(node.output.type, TensorType):
            return self.constant(value, is_frozen)
        return Opaque(value) if isinstance(value, list | dict | set) else value

    def _list(self, node: Node, *items: object) -> object:
        users = self.users[node.output]
        is_indexed = any(user and user.full_name in LIST_RULES and user.kind not in _TAKE_FIXED_LISTS for user in users)
        travels = node.output.type.children[0] in NUMBER_DTYPES and any(not user or user.blocks for user in users)
        if (
            node.kind == Kind.LIST_CONSTRUCT
            and not is_indexed
            and not (travels and len({v.type for v in node.inputs}) < 2)
        ):
            return Packed(list, items, node.output)
        is_argument = node.kind == Kind.LIST_ARGUMENT
        made = Pieces(self, *joined) if not is_argument and (joined := joined_type(users)) else Items(self)
        for item in node.inputs:
            made.append(self, item, is_argument)
        made.is_argument = is_argument
        return made

    def _range(self, node: Node, *bounds: object) -> Range:
        if any(user is None or user.kind not in (Kind.FOR, "py::list") for user in self.users[node.output]):
            raise Unsupported("native code only walks a range")
        return (
            Range(*map(self.argument, node.inputs)) if len(bounds) == 3 else Range(0, self.argument(node.inputs[0]), 1)
        )

    def _size(self, node: Node, x: View, dim: int) -> Expr:
        return of_size(x.shape[dim])

    def _item(self, node: Node, x: View) -> Expr:
        if node.output.type not in SCALAR_DTYPES:
            raise Unsupported(f"native code cannot hold this {node.output.type}")
        element = self.read(x, [0] * len(x.shape))
        if x.dtype.name == "uint64":
            self.check(element < 2**63, Cause.LIMIT, mathematics.TOO_LONG)
        return self.define(node.output, expressions.cast(element, SCALAR_DTYPES[node.output.type]))

    def _refine(self, node: Node, value: object) -> object:
        return self.define(node.output, value) if isinstance(value, Expr) else value


_PLAIN: dict[str, Callable[..., Any]] = {
    Kind.CONSTANT: Lowering._constant,
    Kind.UNINITIALIZED: lambda *_: ...,
    Kind.REFINE: Lowering._refine,
    Kind.TUPLE_CONSTRUCT: lambda _, node, *items: Packed(types.tuple_class(node.output.type), items),
    Kind.LIST_CONSTRUCT: Lowering._list,
    Kind.LIST_ARGUMENT: Lowering._list,
    "py::range": Lowering._range,
    "aten::size": Lowering._size,
    "aten::item": Lowering._item,
    "numpy::_as_scalars": lambda _, node, value: AsScalars(value),
}
