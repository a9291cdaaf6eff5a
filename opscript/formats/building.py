"""Adding operator calls and checks to a graph that is read from a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opscript.errors import Span
from opscript.ir import Block, Exit, Kind, Value
from opscript.ops.core.operator import Operator
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads
from opscript.schema import Argument, Conversion, Match
from opscript.types import ANY, FLOAT, Type, class_type, join, list_of, members

# An array never changes its shape in place, so a model gets the view that has the new shape.
RESHAPING_IN_PLACE = {
    f"aten::{name}_": f"aten::{name}" for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")
}


def missing_operator(name: str) -> NotImplementedError:
    """What a model raises when it reaches an operator that is not defined."""
    return NotImplementedError(f"the model needs the operator {name}; define it with opscript.op before loading")


class Builder:
    """Appends to a block. Wherever it takes a value, it also takes a constant or a list of either."""

    def __init__(self, block: Block, span: Span | None = None) -> None:
        self.block, self.span = block, span

    def add(self, kind: str, inputs: Sequence[Any], *types: Type, **attributes: Any) -> list[Value]:
        return self.block.add(kind, [self.value(item) for item in inputs], types, self.span, **attributes).outputs

    def value(self, item: Any, type_: Type | None = None) -> Value:
        if isinstance(item, Value):
            return item
        if isinstance(item, list):
            items = [self.value(each) for each in item]
            return self.add(Kind.LIST_CONSTRUCT, items, list_of(join(*{each.type for each in items})))[0]
        return self.block.constant(item, type_, self.span)

    def call(self, name: str, *positional: Any) -> Value:
        """The one result of an operator."""
        return self.call_overloads(get_overloads(name), positional, {})[0]

    def call_overloads(
        self, overloads: Overloads, positional: Sequence[Any], keywords: Mapping[str, Any]
    ) -> list[Value]:
        """Every result of the overload that fits. Raises `NoMatch`."""
        given = [self.value(item) for item in (*positional, *keywords.values())]
        types = [value.type for value in given]
        operator, plan = overloads.match(types[: len(positional)], list(zip(keywords, types[len(positional) :])))
        return self.follow(operator, plan, given)

    def follow(self, operator: Operator, plan: Match, given: Sequence[Value]) -> list[Value]:
        """Call an overload as matching has planned."""
        inputs = [
            self._convert([given[position] for position in positions], conversion, argument)
            for (positions, conversion), argument in zip(plan.sources, operator.schema.arguments)
        ]
        inputs += [given[source.positions[0]] for source in plan.sources[len(inputs) :]]
        return self.add(operator.name, inputs, *plan.returns, overload=operator.overload_name)

    def _convert(self, values: list[Value], conversion: Conversion, argument: Argument) -> Value:
        match conversion:
            case Conversion.NONE:
                return values[0]
            case Conversion.DEFAULT:
                return self.value(argument.default_value)
            case Conversion.REPEAT:
                return self.value(values * (argument.declared.size or 1))
            case Conversion.GATHER:
                return self.value(values)
            case Conversion.TO_LIST:
                return self.call("py::list", values[0])
            case Conversion.ITEM:
                return self.call("aten::Float" if FLOAT in members(argument.type) else "aten::Int", values[0])
        raise NotImplementedError(conversion)

    def fail(self, error: Exception) -> None:
        """End the block by raising."""
        cls = type(error)
        made = self.add("py::construct", [self.value(cls, ANY), str(error)], class_type(cls))
        self.block.close(Exit.RAISE, made, self.span)

    def check(self, condition: Value, error: Exception) -> None:
        failing = Builder(Block(), self.span)
        failing.fail(error)
        self.add(Kind.IF, [condition], blocks=[Block(), failing.block])
