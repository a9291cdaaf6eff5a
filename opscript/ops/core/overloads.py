"""All the overloads of one name, and calling them on run-time or staged values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from opscript.errors import did_you_mean
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import CURRENT, Stage, Staged, current, is_tensor
from opscript.schema import Argument, Match, match
from opscript.types import FLOAT, NONE, Type, members, named_tuple_class, type_of
from opscript.types.values import TYPE_OF_CLASS

_MAX_CACHED = 512
_PLAIN = frozenset(TYPE_OF_CLASS) | {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}


def number(value: object, is_integer: bool = False) -> Any:
    """The number in a one-element tensor; any other value as it is."""
    if not is_tensor(value):
        return value
    if isinstance(value, Staged):
        from opscript.ops.core.registry import find_operator

        return current().call(find_operator("aten::item"), [value])
    if value.size != 1:
        raise TypeError(f"expected a number, not a tensor of shape {list(value.shape)}")
    if is_integer and value.dtype.kind not in "biu":
        raise TypeError(f"expected an integer, not a tensor of {value.dtype}")
    return np.asarray(value).item()


def numbers(values: Iterable[object], is_integer: bool = False) -> list[Any]:
    return [number(value, is_integer) for value in values]


class _SourceText:
    """The steps of a plan as Python expressions."""

    def __init__(self) -> None:
        self.defaults: list[object] = []

    def default(self, argument: Argument) -> str:
        self.defaults.append(argument.default_value)
        return f"defaults[{len(self.defaults) - 1}]"

    def number(self, value: str, wanted: Type) -> str:
        return f"number({value}, {FLOAT not in members(wanted)})"

    def new_list(self, items: Sequence[str], wanted: Type) -> str:
        return f"[{', '.join(items)}]"

    def list_from(self, sequence: str, wanted: Type, as_numbers: bool) -> str:
        return f"numbers({sequence}, {FLOAT not in members(wanted)})" if as_numbers else f"list({sequence})"


def _class_key(value: Any) -> object:
    """Equal for values that match alike, and cheaper to find than their type."""
    cls = type(value)
    if cls in _PLAIN:
        return cls
    if cls is list or cls is tuple:
        classes = frozenset(map(type, value)) if cls is list else tuple(map(type, value))
        if _PLAIN.issuperset(classes):
            return cls, classes
    return type_of(value)


class Overloads:
    """What `ops.ns.name` is. It takes and returns NumPy arrays; `ops.ns.name.overload` narrows it to one."""

    def __init__(self, name: str, operators: Sequence[Operator] = ()) -> None:
        self.name = name
        self.operators = list(operators)
        self._matches: dict[Hashable, Match] = {}
        # A tree with a level for each value's class, then the keywords: walking it is cheaper than making one key.
        self._callers: dict[Hashable, Any] = {}
        self._narrowed: dict[str, Overloads] = {}

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from opscript.ops.core.registry import get_overloads

        return get_overloads, (self.name,)

    def put(self, operator: Operator) -> None:
        """Add an overload, or replace the one of the same name."""
        names = [each.overload_name for each in self.operators]
        at = names.index(operator.overload_name) if operator.overload_name in names else len(names)
        self.operators[at : at + 1] = [operator]
        self._matches.clear()
        self._callers.clear()
        if narrowed := self._narrowed.get(operator.overload_name or "default"):
            narrowed.put(operator)

    def __getattr__(self, overload: str) -> Overloads:
        if overload.startswith("__"):
            raise AttributeError(overload)
        return self.narrow(overload)

    def narrow(self, overload: str) -> Overloads:
        """One overload by its name, even if that is also the name of an attribute."""
        if overload not in self._narrowed:
            known = {operator.overload_name or "default": operator for operator in self.operators}
            if overload not in known:
                hint = did_you_mean(overload, known) or f"it has {', '.join(known)}"
                raise AttributeError(f"{self.name} has no overload '{overload}'; {hint}")
            self._narrowed[overload] = Overloads(f"{self.name}.{overload}", [known[overload]])
        return self._narrowed[overload]

    def match(self, positional: Sequence[Type], keywords: Sequence[tuple[str, Type]] = ()) -> tuple[Operator, Match]:
        """The overload for a call with these types, and how to pass them. Raises `NoMatch`."""
        key = (*positional, *keywords)
        if (found := self._matches.get(key)) is None:
            if len(self._matches) > _MAX_CACHED:
                self._matches.clear()
                self._callers.clear()
            found = self._matches[key] = self._choose(positional, keywords)
        return self.operators[found.overload], found

    def _choose(self, positional: Sequence[Type], keywords: Sequence[tuple[str, Type]]) -> Match:
        """The forms with `out=` are tried, and so parsed and listed in an error, only for a call that has one."""
        plain = [index for index, each in enumerate(self.operators) if not each.is_out_form]
        if keywords and keywords[-1] == ("out", NONE) and 0 < len(plain) < len(self.operators):
            keywords = keywords[:-1]
        tried = plain if plain and all(name != "out" for name, _ in keywords) else range(len(self.operators))
        found = match([self.operators[index].schema for index in tried], positional, keywords)
        return found._replace(overload=tried[found.overload])

    def __call__(self, /, *values: object, **keywords: object) -> Any:
        names: tuple[str, ...] = ()
        if keywords:
            values, names = (*values, *keywords.values()), tuple(keywords)
        if (stage := CURRENT.get()) is None:
            return self.caller(values, names)(*values)
        return self._stage(stage, values, names)

    def _stage(self, stage: Stage, values: Sequence[object], names: tuple[str, ...]) -> object:
        operator, found = self.match_values(values, names)
        return caller_of(found, len(values), lambda *arguments: stage.call(operator, arguments))(*values)

    def caller(self, values: Sequence[object], names: tuple[str, ...]) -> Callable[..., object]:
        """The function that runs calls like this one. It takes the positional values, then the keywords' values."""
        node: Any = self._callers
        try:
            for value in values:
                node = node.get(type(value)) or node[_class_key(value)]
            caller: Callable[..., Any] = node[names]
        except KeyError:
            caller = self._new_caller(values, names)
        return caller

    def _new_caller(self, values: Sequence[object], names: tuple[str, ...]) -> Callable[..., object]:
        operator, found = self.match_values(values, names)
        node = self._callers
        for value in values:
            node = node.setdefault(_class_key(value), {})
        caller = node[names] = caller_of(found, len(values), operator.eager_kernel)
        return caller

    def match_values(self, values: Sequence[object], names: tuple[str, ...]) -> tuple[Operator, Match]:
        types = [type_of(value) for value in values]
        split = len(types) - len(names)
        return self.match(types[:split], list(zip(names, types[split:])))


_FACTORIES: dict[str, Callable[..., Any]] = {}


def caller_of(found: Match, count: int, run: Callable[..., object]) -> Callable[..., object]:
    """A function of the given values that does what the plan says, with no loop left in it."""
    given, steps = [f"v{position}" for position in range(count)], _SourceText()
    pieces = found.arguments(given, steps)
    if pieces == given and not found.schema.fields:
        return run
    call = f"run({', '.join(pieces)})"
    body = f"pack(result, {call})" if found.schema.fields else call
    source = f"lambda run, defaults, result: lambda {', '.join(given)}: {body}"
    if source not in _FACTORIES:
        _FACTORIES[source] = eval(source, {"number": number, "numbers": numbers, "pack": tuple.__new__})
    result = found.schema.fields and named_tuple_class(found.schema.fields)
    caller: Callable[..., Any] = _FACTORIES[source](run, steps.defaults, result)
    return caller
