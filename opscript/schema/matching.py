"""Choose an overload for a call. Matching sees only types and emits nothing: it returns a plan."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from opscript.errors import did_you_mean
from opscript.schema.model import Argument, FunctionSchema
from opscript.schema.plans import Conversion, Match, Source
from opscript.types import (
    BOOL,
    FLOAT,
    INT,
    LAYOUT,
    MEMORY_FORMAT,
    NEVER,
    NONE,
    RANGE,
    SCALAR,
    STR,
    GenericType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
    contains,
    is_assignable,
    is_subtype,
    item_type,
    join,
    list_of,
    members,
    without,
)
from opscript.types.values import python_name

# torch's Python functions take these keywords in place of the schema's names.
KEYWORD_ALIASES = {"input": "self", "x": "self", "a": "self", "axis": "dim", "keepdims": "keepdim"}
KEYWORD_ALIASES |= {"tensor": "self", "split_size_or_sections": "split_size", "data": "t"}

# torch's Python functions of these names take their tensors one by one, as well as in a list.
_SPREADS_TENSORS = {f"aten::{name}" for name in ("block_diag", "broadcast_tensors", "cartesian_prod", "meshgrid")}
_SPREADS_TENSORS |= {f"aten::atleast_{rank}d" for rank in (1, 2, 3)}


class Mismatch(Exception):
    """Why one overload does not fit. `progress` counts the arguments that did."""

    def __init__(self, reason: str, progress: float = -1, position: int | None = None) -> None:
        self.reason, self.progress, self.position = reason, progress, position


class NoMatch(TypeError):
    """No overload fits. `position` is that of the value which the nearest overload refused, if any."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


def match(
    schemas: Sequence[FunctionSchema], positional: Sequence[Type], keywords: Sequence[tuple[str, Type]] = ()
) -> Match:
    """The first overload that fits exactly, else the first that fits with conversions. Raises `NoMatch`."""
    failures: list[tuple[Mismatch, FunctionSchema]] = []
    for level in _Level:
        failures = []
        for index, schema in enumerate(schemas):
            try:
                return Match(index, schema, *_Attempt(schema, level).bind(positional, keywords))
            except Mismatch as mismatch:
                failures.append((mismatch, schema))
    failures.sort(key=lambda failure: -failure[0].progress)
    given = ", ".join([*map(str, positional), *(f"{name}={type_}" for name, type_ in keywords)])
    nearest, schema = failures[0]
    lines = [f"{schema.name} cannot take ({given}): {nearest.reason}"]
    lines += [f"  {schema}\n    {mismatch.reason}" for mismatch, schema in failures]
    raise NoMatch("\n".join(lines), nearest.position)


class _Level(Enum):
    EXACT = auto()
    CONVERTING = auto()
    UNWRAPPING = auto()  # also reads numbers out of tensors


class _Attempt:
    def __init__(self, schema: FunctionSchema, level: _Level) -> None:
        self.schema, self.level = schema, level
        self.variables: dict[Type, Type] = {}

    def bind(
        self, positional: Sequence[Type], keywords: Sequence[tuple[str, Type]]
    ) -> tuple[tuple[Source, ...], tuple[Type, ...]]:
        given = [*positional, *(type_ for _, type_ in keywords)]
        slots, extra = self._assign(positional, [name for name, _ in keywords])
        sources = []
        for progress, (argument, positions) in enumerate(zip(self.schema.arguments, slots)):
            if not positions:
                if not argument.has_default:
                    raise Mismatch(f"argument '{argument.name}' is missing", progress - 0.5)
                sources.append(Source((), Conversion.DEFAULT))
                continue
            types = [given[position] for position in positions]
            conversion = self._convert(types, argument, positions[0] < len(positional))
            if conversion is None:
                expected, found = self._resolve(argument.type, keep=True), ", ".join(map(str, types))
                raise Mismatch(f"argument '{argument.name}' must be {expected}, not {found}", progress, positions[0])
            sources.append(Source(positions, conversion))
        sources += [Source((position,), Conversion.NONE) for position in extra]
        return tuple(sources), tuple(self._resolve(item.type) for item in self.schema.returns)

    def _assign(self, positional: Sequence[Type], names: list[str]) -> tuple[list[tuple[int, ...]], range]:
        """The positions of the values that go to each argument, and those left for `...`."""
        arguments, count = self.schema.arguments, len(positional)
        room = sum(not argument.kwarg_only for argument in arguments)
        slots: list[tuple[int, ...]] = [(i,) if i < min(room, count) else () for i in range(len(arguments))]
        if count > room and not self.schema.is_vararg:
            if not room or not self._gathers(arguments[room - 1]):
                note = f" ('{arguments[room].name}' is keyword-only)" if room < len(arguments) else ""
                raise Mismatch(f"it takes at most {room} positional arguments, not {count}{note}", room - count - 1)
            slots[room - 1] = tuple(range(room - 1, count))
        index_of = {spelling: i for i, a in enumerate(arguments) for spelling in (a.name, python_name(a.name))}
        for position, name in enumerate(names, count):
            index = index_of.get(name, index_of.get(KEYWORD_ALIASES.get(name, "")))
            if index is None:
                hint = did_you_mean(name, index_of) if self.level is _Level.UNWRAPPING else ""
                reason = f"there is no argument '{name}'" + (f"; {hint}" if hint else "")
                raise Mismatch(reason, position - 0.25 if hint else -1, position)
            if slots[index]:
                raise Mismatch(f"argument '{name}' is given twice", -1, position)
            slots[index] = (position,)
        return slots, range(room, count if self.schema.is_vararg else room)

    def _gathers(self, argument: Argument) -> bool:
        """As in torch, an `int[]` may be spread out if it is the only positional argument besides `self`."""
        others = [a for a in self.schema.arguments if not a.kwarg_only and a.name != "self"]
        return others == [argument] and (argument.type == list_of(INT) or self.schema.name in _SPREADS_TENSORS)

    def _convert(self, types: list[Type], argument: Argument, by_position: bool) -> Conversion | None:
        given, wanted = types[0], argument.type
        if len(types) == 1 and self._fits(given, wanted, argument.is_write):
            return Conversion.NONE
        if self.level is _Level.EXACT or argument.is_write:
            return None
        for option in members(wanted):
            if isinstance(option, GenericType) and option.name == "List":
                (item,) = option.arguments
                if len(types) == 1 and (items := _sequence_items(given)) is not None:
                    found = self._fit_all(items, item, Conversion.TO_LIST, Conversion.TO_NUMBERS)
                elif len(types) == 1 and argument.declared.size and self._fits(given, item):
                    found = Conversion.REPEAT
                elif by_position and self._gathers(argument):
                    found = self._fit_all(types, item, Conversion.GATHER, Conversion.GATHER_NUMBERS)
                else:
                    found = None
                if found:
                    return found
            elif self._unwraps(given, option):
                return Conversion.ITEM
        return None

    def _fit_all(
        self, given: Sequence[Type], item: Type, plain: Conversion, unwrapping: Conversion
    ) -> Conversion | None:
        if all(self._fits(each, item) for each in given):
            return plain
        return unwrapping if all(self._fits(t, item) or self._unwraps(t, item) for t in given) else None

    def _unwraps(self, given: Type, wanted: Type) -> bool:
        return self.level is _Level.UNWRAPPING and type(given) is TensorType and wanted in (INT, FLOAT)

    def _fits(self, given: Type, wanted: Type, written: bool = False) -> bool:
        if given is NEVER:
            return True
        match given, wanted:
            case _, TypeVariable():
                bound = self.variables.setdefault(wanted, given)
                if bound is NEVER:
                    self.variables[wanted] = bound = given
                return is_subtype(given, bound) if self.level is _Level.EXACT else is_assignable(given, bound)
            case _, GenericType("Iterable", (item,)):
                return (found := item_type(given)) is not None and self._fits(found, item)
            case UnionType(), _ if not contains(wanted, _is_variable):
                # What `item()` returns is a Scalar: which number it is shows only at run time.
                narrows = self.level is _Level.UNWRAPPING and given == SCALAR and {INT, FLOAT} & {*members(wanted)}
                return bool(narrows) or all(self._fits(option, wanted, written) for option in given.members)
            case _, UnionType(options):
                rest = without(given, NONE) if NONE in options else given
                return any(self._fits(rest, option, written) for option in wanted.children)
            case GenericType(name, have), GenericType(other, want) if name == other and len(have) == len(want):
                if written and not contains(wanted, _is_variable):
                    return NEVER in have or is_assignable(given, wanted)
                return all(map(self._fits, have, want))  # what is only read may be covariant
            case TupleType(have), TupleType(want, fields) if len(have) == len(want):
                return fields in (None, given.fields) and all(map(self._fits, have, want))
            case TupleType(have), GenericType("Tuple", (item,)):
                return self._fits(join(*have), item)
            case TensorType(), TensorType():
                return is_subtype(given, wanted)
        if self.level is _Level.EXACT:
            return is_subtype(given, wanted)
        return is_assignable(given, wanted) or (given, wanted) in _ALSO_ACCEPTED

    def _resolve(self, type_: Type, keep: bool = False) -> Type:
        if isinstance(type_, TypeVariable):
            return self.variables.get(type_, type_ if keep else NEVER)
        return type_.map(lambda child: self._resolve(child, keep))


_ALSO_ACCEPTED = {(STR, MEMORY_FORMAT), (STR, LAYOUT), (INT, BOOL)}


def _is_variable(type_: Type) -> bool:
    return isinstance(type_, TypeVariable)


def _sequence_items(type_: Type) -> tuple[Type, ...] | None:
    match type_:
        case TupleType(items) | GenericType("Tuple" | "List", items):
            return items
    return (INT,) if type_ is RANGE else None
