"""Calls to operators: choose an overload, and follow the plan that matching gives."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opscript.ir import Builder, Kind, Value
from opscript.jit.frontend import arrays, classes, closures, comprehensions, narrowing, sequences
from opscript.jit.frontend.inference import (
    bind,
    could_hold,
    has_holes,
    is_container,
    is_generic,
    revise_untyped,
    substitute,
    unify,
    widen,
)
from opscript.jit.frontend.items import Arguments, Group, Item, Spread, Static
from opscript.jit.frontend.records import record
from opscript.ops.core.operator import Operator
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads, get_overloads
from opscript.schema import Argument, Match, NoMatch
from opscript.types import (
    FLOAT,
    INT,
    NEVER,
    NONE,
    SCALAR,
    TENSOR,
    GenericType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
    contains,
    contains_ndarray,
    contains_tensor,
    is_assignable,
    is_subtype,
    item_type,
    join,
    list_of,
    members,
    without,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_MAX_VARARGS = 8  # that a starred list may give to a schema's `...`

# These read all of an iterable at once, so a generator expression may as well be a list.
EXHAUSTING = {
    *(f"py::{name}" for name in ("list", "tuple", "set", "frozenset", "dict", "sorted", "sum", "min", "max", "iadd")),
    *("str::join", "list::extend", "set::update", "dict::update", "math::prod", "math::fsum"),
}


@record
class OperatorName(Static):
    overloads: Overloads

    def __str__(self) -> str:
        return self.overloads.name

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        try:
            return OperatorName(getattr(self.overloads, name))
        except AttributeError as error:
            raise b.error(str(error)) from None

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return call_operator(b, self.overloads, arguments)


def call_operator(b: FunctionBuilder, overloads: Overloads | str, arguments: Arguments) -> Value:
    overloads = get_overloads(overloads) if isinstance(overloads, str) else overloads
    if any(isinstance(item, Spread) for item in arguments.positional):
        return _call_starred(b, overloads, arguments)
    names = tuple(arguments.keywords)
    values: list[Any] = [*arguments.positional, *arguments.keywords.values()]
    for value in values:
        if type(value) is not Value:
            values = _as_values(b, overloads, arguments)
            break
    return _call(b, overloads, values, names)


def _match(overloads: Overloads, types: Sequence[Type], names: tuple[str, ...]) -> tuple[Operator, Match]:
    split = len(types) - len(names)
    return overloads.match(types[:split], list(zip(names, types[split:])) if names else ())


def _call(b: FunctionBuilder, overloads: Overloads, values: list[Value], names: tuple[str, ...]) -> Value:
    if values and is_container(values[0].type):
        _make_room(b, overloads, values, names)
    try:
        operator, match = _match(overloads, [value.type for value in values], names)
    except NoMatch as mismatch:
        return _adapt(b, overloads, values, names, mismatch)
    schema = match.schema
    inputs = match.arguments(values, _Conversions(b))
    returns = _ruled_result(operator, inputs) or match.returns
    outputs = b.add(operator.name, inputs, returns, overload=operator.overload_name).outputs
    if inputs and schema.arguments and schema.arguments[0].is_write and is_container(inputs[0].type):
        b.forget(sequences.ITEMS)
    if len(outputs) != 1:
        return b.make_tuple(outputs, match.result) if outputs else b.constant(None)
    result, declared = outputs[0], schema.returns[0]
    if result.type.children:
        if contains(declared.type, _merges_variables) or isinstance(inputs and inputs[0].type, TupleType):
            result = b.refine(result, _tidy(result.type))
        if is_container(declared.type) and not declared.is_write:
            result = b.fresh(result)
    return result


def _ruled_result(operator: Operator, inputs: list[Value]) -> list[Type] | None:
    """The result's type where it follows from flags, and they are constants."""
    if operator.result_rule is None:
        return None
    by_name = {argument.name: value for argument, value in zip(operator.schema.arguments, inputs)}
    flags = [by_name[name] for name in inspect.signature(operator.result_rule).parameters]
    return [operator.result_rule(*(flag.constant for flag in flags))] if all(f.is_constant for f in flags) else None


def _merges_variables(type_: Type) -> bool:
    return isinstance(type_, UnionType) and sum(isinstance(option, TypeVariable) for option in type_.members) > 1


def _tidy(type_: Type) -> Type:
    """Merge the alternatives that a generic operator has put side by side, as a branch would."""
    if isinstance(type_, UnionType):
        return type_ if is_subtype(SCALAR, type_) else unify(type_.children)
    return type_.map(_tidy)


class _Conversions(Builder):
    """Converts arguments with what the front end knows of its values."""

    def __init__(self, b: FunctionBuilder) -> None:
        self.b, self.block, self.span = b, b.block, b.span

    def known_items(self, sequence: Value) -> list[Value] | None:
        if isinstance(sequence.type, TupleType):
            return sequences.unpack_tuple(self.b, sequence)
        return sequence.node.inputs if sequence.node is not None and _is_display(sequence) else None

    def refine(self, value: Value, type_: Type) -> Value:
        return self.b.refine(value, type_)

    def common_type(self, types: Sequence[Type]) -> Type:
        return unify(types)


def _is_display(value: Value) -> bool:
    """Whether it is a list that is written out in the call itself."""
    return (
        value.node is not None and value.node.kind == Kind.LIST_CONSTRUCT and bool(value.node.inputs) and not value.name
    )


def _wanted_at(overloads: Overloads, position: int) -> list[Type]:
    return [
        each.schema.arguments[position].type for each in overloads.operators if position < len(each.schema.arguments)
    ]


def _arguments_for(overloads: Overloads, position: int, by_position: int, names: tuple[str, ...]) -> list[Argument]:
    """What each overload calls one of a call's values."""
    schemas = [operator.schema for operator in overloads.operators]
    if position < by_position:
        return [schema.arguments[position] for schema in schemas if position < len(schema.arguments)]
    return [each for schema in schemas for each in schema.arguments if each.name == names[position - by_position]]


def _as_values(b: FunctionBuilder, overloads: Overloads, arguments: Arguments) -> list[Value]:
    """Turn statics into values. A function is compiled for the items of the iterables that come with it."""
    items = [*arguments.positional, *arguments.keywords.values()]
    functions = [index for index, item in enumerate(items) if closures.is_function(item)]
    for index, item in enumerate(items):
        if isinstance(item, comprehensions.Generator) and overloads.name in EXHAUSTING:
            items[index] = item.as_list(b)
        elif index not in functions and isinstance(item, Static):
            items[index] = b.value(item) if isinstance(item, Group) else sequences.iterable_or_value(b, item)
    count = len(items) - len(arguments.keywords)
    if functions and any(
        contains(a.type, closures.is_callable) for o in overloads.operators for a in o.schema.arguments
    ):
        others = [index for index in range(count) if index not in functions and _wanted_at(overloads, index) != [INT]]
        found = {index: sequences.iterable(b, items[index]) for index in others}
        for index, (iterable, _) in found.items():
            items[index] = iterable
        for index in functions:
            parameters = [type_ for _, type_ in found.values()]
            items[index] = closures.closure_for(b, items[index], parameters, escapes=overloads.name not in _AT_ONCE)
            for (iterable, _), parameter in zip(found.values(), closures.parameters_of(items[index])):
                b.session.sources.setdefault(parameter, []).append(iterable)
    return [b.value(item) for item in items]


_AT_ONCE = {
    *EXHAUSTING,
    "list::sort",
    "py::nlargest",
    "py::nsmallest",
}  # they are done with a function when they return


def _call_starred(b: FunctionBuilder, overloads: Overloads, arguments: Arguments) -> Value:
    def call(positional: list[Item], target: Overloads = overloads) -> Value:
        return call_operator(b, target, Arguments(positional, arguments.keywords))

    positional = arguments.positional
    if variadic := find_overloads(f"{overloads.name}_starred"):
        return call([sequences.concatenate(b, positional)], variadic)
    for index, item in enumerate(positional):
        if any(is_generic(type_, "List") for type_ in _wanted_at(overloads, index)):
            return call([*positional[:index], sequences.concatenate(b, positional[index:])])  # `x.view(2, *rest)`
        if isinstance(item, Spread):
            break
    counts: set[int] = set()
    for schema in (operator.schema for operator in overloads.operators):
        free = [each for each in schema.arguments if not each.kwarg_only and each.name not in arguments.keywords]
        counts.update(
            range(sum(not each.has_default for each in free), len(free) + 1 + _MAX_VARARGS * schema.is_vararg)
        )
    return b.value(sequences.call_with_each_count(b, positional, sorted(counts), call))


def _make_room(b: FunctionBuilder, overloads: Overloads, values: list[Value], names: tuple[str, ...]) -> None:
    """Before a write to a container, widen its type to fit what is written, or the type of that to fit it."""
    for operator in overloads.operators:
        patterns = [argument.type for argument in operator.schema.arguments]
        if not patterns or not operator.schema.arguments[0].is_write or not is_generic(patterns[0], *_names(values[0])):
            continue
        found: dict[Type, list[Type]] = {}
        for pattern, value in zip(patterns, values[: len(values) - len(names)]):
            bind(pattern, value.type, found)
        bound = {
            variable: held if all(could_hold(each, held) for each in new) else unify([held, *new])
            for variable, (held, *new) in found.items()
        }
        wanted = [substitute(pattern, bound) for pattern in patterns]
        if all(is_assignable(value.type, type_) for value, type_ in zip(values, wanted)):
            return
        if all(could_hold(v.type, t) or is_generic(t, "Iterable") or not t.children for v, t in zip(values, wanted)):
            if _is_shaped_for(values, patterns) and widen(b.session, values[0], wanted[0], freely=False):
                for value, type_ in zip(values[1:], wanted[1:]):
                    widen(b.session, value, type_)
                return


def _names(container: Value) -> list[str]:
    return [container.type.name] if isinstance(container.type, GenericType) else []


def _is_shaped_for(values: list[Value], patterns: list[Type]) -> bool:
    """Whether the arguments could suit an overload, whatever its variables turn out to be."""

    def suits(type_: Type, pattern: Type) -> bool:
        if is_generic(pattern, "Iterable"):
            return item_type(type_) is not None
        if isinstance(pattern, GenericType):
            return is_generic(type_, pattern.name)
        return isinstance(pattern, TypeVariable) or could_hold(type_, pattern) or isinstance(type_, TensorType)

    return all(suits(value.type, pattern) for value, pattern in zip(values, patterns))


def _adapt(
    b: FunctionBuilder, overloads: Overloads, values: list[Value], names: tuple[str, ...], mismatch: NoMatch
) -> Value:
    """No overload takes the arguments as they are. Try them as Python would see them at run time."""

    def again(index: int, value: Value) -> Value:
        return _call(b, overloads, [*values[:index], value, *values[index + 1 :]], names)

    if result := arrays.builtin(b, overloads.name, values):
        return result
    for index in sorted(range(len(values)), key=lambda index: index != mismatch.position):
        wanting = _arguments_for(overloads, index, len(values) - len(names), names)
        if converted := arrays.converted(b, values[index], [each.type for each in wanting]):
            result = again(index, converted)
            is_tensor = (
                not contains_ndarray(converted.type)
                and contains_tensor(converted.type)
                and arrays.gives_arrays(overloads.name, values)
            )
            return arrays.as_arrays(b, result) if is_tensor else result
    for index, value in enumerate(values):
        wanted = _wanted_at(overloads, index) if index < len(values) - len(names) else []
        if any(is_generic(each, "Iterable") for each in wanted) and item_type(value.type) is None:
            if isinstance(value.type, TensorType) or classes.defines(value.type, "__iter__"):
                return again(index, sequences.iterable(b, value)[0])
        if _is_display(value) and isinstance(item_type(value.type), UnionType):  # such as `[n, tensor]`, for sizes
            return again(index, b.make_tuple(value.node.inputs))  # type: ignore[union-attr]
        if (plain := classes.as_plain(b, value)) is not value:
            return again(index, plain)
    types = [value.type for value in values]
    for number in (FLOAT, INT):  # which number a Scalar is shows only at run time
        claimed = [substitute(type_, {SCALAR: number}) for type_ in types]
        try:
            _match(overloads, claimed, names)
        except NoMatch:
            continue
        return _call(b, overloads, list(map(b.refine, values, claimed)), names)
    suspects = [mismatch.position or 0, *range(len(values))] if values else []
    unions = [i for i in suspects if isinstance(types[i], UnionType) and not is_subtype(types[i], SCALAR)]
    for index in unions:
        wanting = _arguments_for(overloads, index, len(values) - len(names), names)
        is_optional_sequence = item_type(without(types[index], NONE)) and any(NONE in members(a.type) for a in wanting)
        if NONE not in members(types[index]) or is_optional_sequence:
            return b.value(narrowing.distribute(b, values[index], lambda option, i=index: again(i, option)))  # type: ignore[misc]
    if (position := mismatch.position) is not None:
        wanting = _arguments_for(overloads, position, len(values) - len(names), names)
        revise_untyped(b.session, values[position], [(each.name, each.type) for each in wanting])
        item = item_type(types[position]) or NEVER
        if any(list_of(INT) in members(each.type) for each in wanting) and item == join(INT, TENSOR):  # sizes
            return again(position, b.operator("py::numbers", values[position]))
    hint = narrowing.explain_union(values[unions[0]]) if unions else None
    if not hint and values and is_container(types[0]) and has_holes(types[0]) and NEVER in types[0].children:
        hint = "annotate the variable that holds this empty container"
    raise b.error(str(mismatch), hint)
