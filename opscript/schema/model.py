"""What a schema string means, and how it prints."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from attrs import field, frozen

from opscript.types import NONE, TupleType, Type


class AliasInfo(NamedTuple):
    """The alias notes of one argument or return, wherever in its type they stand."""

    before: frozenset[str]
    after: frozenset[str]
    is_write: bool


class Declared(NamedTuple):
    """A type as a schema declares it: `SymInt[2]` is an `int[]` that has a size and its own spelling."""

    type: Type
    spelling: str
    size: int | None = None
    alias_info: AliasInfo | None = None


@frozen
class Argument:
    """An argument or a return. An unnamed return has the name ""."""

    name: str
    declared: Declared
    default_text: str | None = None
    default_value: Any = field(default=None, eq=False)  # as a kernel receives it
    kwarg_only: bool = False

    @property
    def type(self) -> Type:
        return self.declared.type

    @property
    def alias_info(self) -> AliasInfo | None:
        return self.declared.alias_info

    @property
    def is_write(self) -> bool:
        return self.alias_info is not None and self.alias_info.is_write

    @property
    def has_default(self) -> bool:
        return self.default_text is not None

    def __str__(self) -> str:
        text = f"{self.declared.spelling} {self.name}".rstrip()
        return f"{text}={self.default_text}" if self.has_default else text


@frozen(slots=False)
class FunctionSchema:
    name: str
    overload_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    is_vararg: bool = False
    is_varret: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    @functools.cached_property
    def fields(self) -> tuple[str, ...] | None:
        """The result's field names: it has them only if there are several returns and all are named."""
        names = tuple(item.name for item in self.returns)
        return names if len(names) > 1 and all(names) else None

    def pack(self, types: tuple[Type, ...]) -> Type:
        """The type of a call's result, given the types of the returns. A single return is not packed."""
        return TupleType(types, self.fields) if len(types) > 1 else types[0] if types else NONE

    def __str__(self) -> str:
        arguments = [str(argument) for argument in self.arguments]
        starred = next((i for i, argument in enumerate(self.arguments) if argument.kwarg_only), None)
        if starred is not None:
            arguments.insert(starred, "*")
        returns = ", ".join([*map(str, self.returns), *["..."] * self.is_varret])
        if len(self.returns) + self.is_varret != 1 or returns.startswith("("):
            returns = f"({returns})"
        return f"{self.full_name}({', '.join(arguments + ['...'] * self.is_vararg)}) -> {returns}"
