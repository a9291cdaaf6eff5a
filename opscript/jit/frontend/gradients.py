"""`func.grad` and its relatives."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from attrs import evolve, field, frozen

from opscript.ir import Kind, Value
from opscript.ir.kinds import GRADIENT, VJP
from opscript.jit.frontend import closures, modules, python_objects
from opscript.jit.frontend.assumptions import named_modules
from opscript.jit.frontend.items import Arguments, Item, Static
from opscript.types import NONE, GenericType, TupleType

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


@frozen
class Transformed(Static):
    """The gradient of a function. With no `argnums`, it is the vector-Jacobian product."""

    function: object = field(eq=id)  # an item, or an object of Python's
    argnums: int | tuple[int, ...] | None = 0
    has_aux: bool = False
    with_value: bool = False

    def __str__(self) -> str:
        return "the gradient of a function"

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return (Transformed, self.argnums, self.has_aux, self.with_value), [self._item(b)]

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return Transformed(parts[0], self.argnums, self.has_aux, self.with_value)

    def _item(self, b: FunctionBuilder) -> Item:
        return self.function if isinstance(self.function, Value) else python_objects.lift(b, self.function)

    def positions(self, count: int) -> tuple[int, ...]:
        """Raises ValueError."""
        given = (
            range(count) if self.argnums is None else (self.argnums,) if isinstance(self.argnums, int) else self.argnums
        )
        if not given or not all(-count <= at < count for at in given) or len({at % count for at in given}) < len(given):
            raise ValueError(f"argnums {self.argnums} must name some of the {count} positional arguments, each once")
        return tuple(at % count for at in given)

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        try:
            positions = self.positions(len(arguments.positional))
        except ValueError as error:
            raise b.error(str(error)) from None
        given = [
            b.value(item) if at in positions and not modules.is_live(item) else item
            for at, item in enumerate(arguments.positional)
        ]
        moving = [at for at in positions if isinstance(given[at], Value)]
        values = [b.value(given[at]) for at in moving]
        bound = _WithOthers(self._item(b), tuple(given), tuple(arguments.keywords.items()), tuple(moving))
        closure = closures.closure_for(b, bound, [value.type for value in values], escapes=False)
        assert closure.node is not None
        closure.node.attributes["callee"].name = str(bound.function).removeprefix("the function ").strip("'")
        state = {at: _parameters(b, item) for at in positions if isinstance(item := given[at], modules.LiveModule)}
        values += [value for named in state.values() for each in named.values() for value in each]
        result, gradients = self.emit(b, closure, values)
        if self.argnums is None:
            if state:
                raise b.unsupported("vjp takes tensors", "use grad for a module's parameters")
            main, *aux = b.add(Kind.TUPLE_UNPACK, [result], result.type.children).outputs if self.has_aux else [result]
            return b.make_tuple([main, gradients, *aux])
        found = iter(b.add(Kind.TUPLE_UNPACK, [gradients], gradients.type.children).outputs)
        by_position = {at: next(found) for at in moving}
        for at, named in state.items():
            totals = [_total(b, [next(found) for _ in each]) for each in named.values()]
            by_position[at] = b.make_dict(list(map(b.constant, named)), totals)
        chosen = (
            by_position[positions[0]]
            if isinstance(self.argnums, int)
            else b.make_tuple([*map(by_position.__getitem__, positions)])
        )
        if self.with_value:
            return b.make_tuple([chosen, result])
        return (
            b.make_tuple([chosen, b.add(Kind.TUPLE_UNPACK, [result], result.type.children).outputs[1]])
            if self.has_aux
            else chosen
        )

    def emit(self, b: FunctionBuilder, closure: Value, values: Sequence[Value]) -> list[Value]:
        result, packed = closure.type.children[-1], b.make_tuple(values)
        if self.has_aux and not (isinstance(result, TupleType) and len(result.items) == 2):
            raise b.error(f"with has_aux, the function must return a pair, not {result}")
        inputs = [closure, packed, b.constant(tuple(range(len(values)))), b.constant(self.has_aux)]
        if self.argnums is not None:
            return b.add(GRADIENT, inputs, [result, packed.type]).outputs
        cotangent = result.children[0] if self.has_aux else result
        return b.add(VJP, inputs, [result, GenericType("Callable", (cotangent, packed.type))]).outputs


@frozen
class _WithOthers(Static):
    """A function of only the arguments that are differentiated."""

    function: Item
    positional: tuple[Item, ...]
    keywords: tuple[tuple[str, Item], ...]
    moving: tuple[int, ...]

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        given = dict(zip(self.moving, arguments.positional))
        positional = [given.get(at, item) for at, item in enumerate(self.positional)]
        return b.call(self.function, Arguments(positional, dict(self.keywords)))

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        others = [b.constant(None, NONE) if at in self.moving else item for at, item in enumerate(self.positional)]
        names = tuple(name for name, _ in self.keywords)
        return (_WithOthers, self.moving, names), [self.function, *others, *(item for _, item in self.keywords)]

    def with_parts(self, parts: Sequence[Item]) -> Static:
        split = 1 + len(self.positional)
        keywords = tuple(zip(dict(self.keywords), parts[split:]))
        return evolve(self, function=parts[0], positional=tuple(parts[1:split]), keywords=keywords)


def _parameters(b: FunctionBuilder, module: modules.LiveModule) -> dict[str, list[Value]]:
    """By the names that `named_parameters` gives. One that modules share is read from each."""
    names = {id(each): name for name, each in module.module.named_parameters() if each.requires_grad}
    found: dict[str, list[Value]] = {name: [] for name in names.values()}
    for _, owner in named_modules(module.module):
        for name, parameter in owner._parameters.items():
            if id(parameter) in names:
                found[names[id(parameter)]].append(b.value(b.attribute(python_objects.lift(b, owner), name)))
    return found


def _total(b: FunctionBuilder, values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else b.operator("aten::add", values[0], _total(b, values[1:]))


def transformed(
    b: FunctionBuilder, function: Item, argnums: Item | None, has_aux: Item | None, with_value: bool = False
) -> Transformed:
    def known(value: Value) -> Any:
        if value.node is not None and value.node.kind == Kind.TUPLE_CONSTRUCT:
            return tuple(map(known, value.node.inputs))
        if not value.is_constant or not isinstance(value.constant, int | tuple):
            raise b.error("argnums and has_aux must be known while scripting")
        return value.constant

    return Transformed(
        function,
        None if argnums is None else known(b.value(argnums)),
        bool(has_aux and known(b.value(has_aux))),
        with_value,
    )
