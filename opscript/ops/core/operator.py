"""One overload of an operator: its schema, the ways to run it, and the facts that passes ask of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from attrs import define, field

from opscript.schema import Argument, FunctionSchema, parse_schema
from opscript.types import Type

if TYPE_CHECKING:
    from opscript.ir import Graph
    from opscript.ops.core.layouts import Layouts
    from opscript.ops.core.pointwise import Pointwise


class Effect(Flag):
    """What an operator does beyond what its schema says."""

    NONE = 0
    RANDOM = auto()  # draws random numbers
    ALIASES = auto()  # may return an argument, or a view of one, with no alias note
    EXTERNAL = auto()  # prints, reads global state or calls unknown code: it may do anything


class Trait(Flag):
    """What else holds of an operator that its schema cannot say."""

    NONE = 0
    PRIMITIVE = auto()  # backends lower it, and it has no decomposition
    MAY_COPY = auto()  # its alias note holds only for some arguments, as for `reshape` and `to`
    MAY_FAIL = auto()  # a view that only some strides allow
    KEEPS_ORDER = auto()  # a view of all the elements, in the same row-major order
    OVERLAPS = auto()  # a view in which two indices may be one element
    OBSERVES_STRIDES = auto()  # the values that it gives depend on where its argument's elements lie
    SAME_BITS = auto()  # native code gives the very bits that the kernel gives
    MULTI_PASS = auto()  # the kernel makes several passes over a large tensor, where native code fuses them
    CROSSES_DEVICES = auto()  # its tensors may be on several; a new result goes where the last one is


class Alias(NamedTuple):
    """A result shares memory with the argument at this position."""

    argument: int
    is_certain: bool


class Write(NamedTuple):
    """The argument at this position is written: always, or unless the one at `condition` is False or None."""

    argument: int
    condition: int | None = None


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
    traits: Trait = Trait.NONE
    layout: Layouts = None  # of its new tensors; None for a view, and for a composite whose steps decide
    # The writes that the schema does not mark: the argument's name, and the name of the one that turns the write on.
    writes_if: Mapping[str, str] = field(factory=dict)
    has_fast_body: bool = False  # a composite whose kernel is a second body, in NumPy
    # (the result's gradient, the result, *arguments) -> the arguments' gradients. See `ops/derivatives/rules.py`.
    derivative: Callable[..., Any] | None = None

    @functools.cached_property
    def full_name(self) -> str:
        return self.text.partition("(")[0].strip()

    @property
    def name(self) -> str:
        return self.full_name.partition(".")[0]

    @property
    def namespace(self) -> str:
        return self.full_name.partition("::")[0]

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
    def eager_kernel(self) -> Callable[..., object]:
        """The kernel without any checks that only compiled code needs."""
        return self.kernel

    def definitions_to_pickle(self) -> object:
        """What must come before its name in a pickle, for another process to know it. A built-in one needs nothing."""
        return None

    @property
    def kernel_graph(self) -> Graph | None:
        """The graph of a user's kernel, if it is scripted and takes the schema's arguments in their order."""
        return None

    @functools.cached_property
    def aliases(self) -> tuple[tuple[Alias, ...], ...]:
        """For each result, the arguments that it may be, hold, or be a view of. A new tensor has none."""
        return tuple(tuple(self._aliases_of(result)) for result in self.schema.returns)

    def _aliases_of(self, result: Argument) -> Iterator[Alias]:
        for position, argument in enumerate(self.schema.arguments):
            if result.alias_info and argument.alias_info and result.alias_info.before & argument.alias_info.before:
                yield Alias(position, is_certain=Trait.MAY_COPY not in self.traits)
            elif Effect.ALIASES in self.effects or (result.alias_info and "*" in result.alias_info.before):
                yield Alias(position, is_certain=False)

    @functools.cached_property
    def writes(self) -> tuple[Write, ...]:
        """The arguments that it writes. One with `Effect.EXTERNAL` may write anything besides."""
        positions = {argument.name: position for position, argument in enumerate(self.schema.arguments)}
        return tuple(
            Write(position, positions[self.writes_if[argument.name]] if argument.name in self.writes_if else None)
            for position, argument in enumerate(self.schema.arguments)
            if argument.is_write or argument.name in self.writes_if
        )

    @functools.cached_property
    def may_alias(self) -> bool:
        """Whether any result may share memory with an argument."""
        return Effect.ALIASES in self.effects or any(result.alias_info for result in self.schema.returns)

    @functools.cached_property
    def is_view(self) -> bool:
        """Whether it only gives views of its first argument. With `Trait.MAY_COPY`, they may be copies."""
        returns = self.schema.returns
        return bool(returns) and all(result.alias_info and not result.is_write for result in returns)

    @functools.cached_property
    def is_in_place(self) -> bool:
        """Whether it writes to its first argument, and certainly returns just that."""
        return len(self.aliases) == 1 and self.schema.returns[0].is_write and Alias(0, True) in self.aliases[0]

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it neither writes nor depends on anything but its arguments. It may still raise."""
        return not self.effects & (Effect.RANDOM | Effect.EXTERNAL) and not self.writes

    @property
    def has_value_lists(self) -> bool:
        """Whether it is one of ATen's, which keep no list that they get, and give tuples in eager torch."""
        return self.namespace == "aten"

    @property
    def is_random(self) -> bool:
        return Effect.RANDOM in self.effects

    @property
    def is_primitive(self) -> bool:
        return Trait.PRIMITIVE in self.traits

    @property
    def observes_strides(self) -> bool:
        return Trait.OBSERVES_STRIDES in self.traits
