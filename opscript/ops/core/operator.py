"""One overload of an operator: its schema, and the ways to run it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from enum import Flag, auto
from typing import TYPE_CHECKING, Any

from attrs import define

from opscript.schema import FunctionSchema, parse_schema
from opscript.types import Type

if TYPE_CHECKING:
    from opscript.ops.core.pointwise import Pointwise


class Effect(Flag):
    """What an operator does beyond what its schema says."""

    NONE = 0
    RANDOM = auto()  # draws random numbers
    WRITES = auto()  # writes to an argument that is not marked `!`
    ALIASES = auto()  # may return an argument, or a view of one, with no alias note
    EXTERNAL = auto()  # prints, reads global state or calls unknown code: it may do anything


@define(eq=False, slots=False)
class Operator:
    """Every callable here takes all the schema's arguments by position, and returns several results as a tuple."""

    text: str
    kernel: Callable[..., Any]
    decomposition: Callable[..., Any] | None = None  # runs on staged values, calling other operators
    shape_rule: Callable[..., Any] | None = None  # runs on staged values; returns `meta(...)` for each tensor
    pointwise: Pointwise | None = None
    inline: str | None = None  # a Python expression over {0}, {1}... that does what the kernel does
    effects: Effect = Effect.NONE
    address: int | None = None  # of a kernel written in C, which native code can call directly
    # Narrows the result's type in a script. Its parameters name the arguments that must be constants there.
    result_rule: Callable[..., Type] | None = None
    module: str = __name__  # where it is declared
    # Tried first for native code, so it may `assume`. It returns NotImplemented for arguments that it does not suit.
    native_decomposition: Callable[..., Any] | None = None

    @functools.cached_property
    def full_name(self) -> str:
        return self.text.partition("(")[0].strip()

    @property
    def name(self) -> str:
        return self.full_name.partition(".")[0]

    @property
    def overload_name(self) -> str:
        return self.full_name.partition(".")[2]

    @property
    def is_out_form(self) -> bool:
        """Whether it needs `out=`. Told from the text, so that a schema that cannot match is not parsed."""
        return "*" in self.text and " out) ->" in self.text

    @functools.cached_property
    def schema(self) -> FunctionSchema:
        return parse_schema(self.text)

    @property
    def eager_kernel(self) -> Callable[..., Any]:
        """The kernel without any checks that only compiled code needs."""
        return self.kernel

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it neither writes nor depends on anything but its arguments. It may still raise."""
        return not self.effects & ~Effect.ALIASES and not any(a.is_write for a in self.schema.arguments)
