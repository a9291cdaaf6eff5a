"""The state of one call to `script`: the functions compiled so far, and the types learnt on the way.

Some types show only later in the program: that of an empty list, of a loop's variable, of a recursive result.
The compiler then notes what it has learnt, goes on, and compiles everything once more with its notes. So the
number of passes depends on how long the chains of such types are, and not on how many there are.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from attrs import Factory, define

from opscript.errors import ScriptError, Span
from opscript.ir import Graph, Value
from opscript.ir.collector import collector_paused
from opscript.jit.frontend.assumptions import Assumptions
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.pruning import prune
from opscript.jit.frontend.source import on_fresh_stack
from opscript.jit.frontend.unsupported import Unsupported
from opscript.types import TENSOR, GenericType, Type, UnionType, contains

MAX_PASSES = 40
MAX_LEARNT_NESTING = 8
_LEVELS_ON_A_STACK = 32
ANYTHING = "*"  # among the names that a function writes: it runs code that we cannot see

T = TypeVar("T")


@define(eq=False)
class Instance:
    """A function, compiled for one list of argument types."""

    graph: Graph
    key: Hashable
    result: Type
    writes: set[str] = Factory(set)  # the names of the paths that it may change
    returned: list[Value] = Factory(list)
    refusal: Unsupported | None = None  # the first that is left to run time
    is_declared: bool = False  # whether the result's type is
    is_open: bool = True
    is_recursive: bool = False


class Site(NamedTuple):
    """Where a value is made whose type its later use may widen."""

    key: Hashable
    is_free: bool = False  # it may come to hold unrelated types, as a variable can


class Untyped(NamedTuple):
    """A parameter that Python passes and nothing gives a type: `device=None`, `*sizes`. Its use may give it one."""

    definition: Definition
    name: str
    is_starred: bool
    only: Type | None = None  # dtypes are often annotated as `int` or `type`, so those may become just that


def _nesting(type_: Type) -> int:
    return (not isinstance(type_, UnionType)) + max(map(_nesting, type_.children), default=0)


class Session:
    def __init__(self, assumptions: Assumptions | None = None) -> None:
        self.assumptions = assumptions or Assumptions()
        self.anchors: dict[int, Value] = {}  # for each live module, a value to hang facts about its attributes on
        self.slices: dict[Hashable, object] = {}  # what indexing a live module has given
        self.notes: dict[Hashable, Any] = {}
        self.definitions: dict[types.FunctionType, Definition] = {}
        self.annotations: dict[Hashable, Type | None] = {}
        self.fields: dict[type, dict[str, Type] | None] = {}  # None while they are being read
        self.given: dict[
            Definition, Mapping[str, Type | Callable[..., object]]
        ] = {}  # what a call has passed to unannotated parameters
        self.depth = 0
        self.stack: list[Definition] = []  # the functions being compiled
        self._begin_pass()

    def _begin_pass(self) -> None:
        self.last_note: Span | None = None
        self.is_stale = False
        self.failed_at: list[tuple[int, int]] = []  # the line and column in each function that an error has left
        self.assumptions.forget()
        self.instances: dict[Hashable, Instance] = {}
        self.sites: dict[Value, Site] = {}
        self.sources: dict[Value, list[Value]] = {}  # where a block's parameter or a merged value comes from
        self.consulted: set[Hashable] = set()  # notes that this pass has relied on, and classes that it has studied
        self.guesses: dict[Value, Hashable] = {}  # values whose type is a guess, with the note that would correct it
        self.untyped: dict[Value, Untyped] = {}
        self.listed: dict[Value, Hashable] = {}  # results of `tolist()`, with the note that has their type
        self.at_end: list[Callable[[], None]] = []

    def note(self, key: Hashable, learnt: object, span: Span | None = None) -> None:
        if isinstance(learnt, Type) and _nesting(learnt) > MAX_LEARNT_NESTING:
            self.is_stale = False  # another pass would not help
            message = f"a type here keeps growing, past the limit of {MAX_LEARNT_NESTING} levels"
            raise ScriptError(message, span, "use a class for a recursive structure")
        if self.notes.get(key) != learnt:
            self.notes[key], self.is_stale, self.last_note = learnt, True, span or self.last_note

    def descend(self, work: Callable[..., T], *arguments: object) -> T:
        """Compile something nested. Whatever Python can compile must fit, with the recursion limit left as it is."""
        self.depth += 1
        try:
            return work(*arguments) if self.depth % _LEVELS_ON_A_STACK else on_fresh_stack(lambda: work(*arguments))
        finally:
            self.depth -= 1

    def definition(self, function: types.FunctionType, owner: type | None = None) -> Definition:
        if function not in self.definitions:
            self.definitions[function] = Definition.of(function, owner)
        return self.definitions[function]

    def _refuse_tensor_keys(self) -> None:
        """torch hashes a tensor by its identity, which an array does not keep."""
        for value in self.sites:
            match value.type:
                case GenericType("Dict" | "Set", (key, *_)) if contains(key, lambda part: part == TENSOR):
                    span = value.node.span if value.node else None
                    raise ScriptError("a tensor cannot be a key or be in a set", span, "use its index in a list")

    @collector_paused()
    def run(self, work: Callable[[], T]) -> T:
        """Do the work again and again, until a pass has learnt nothing."""
        for _ in range(MAX_PASSES):
            self._begin_pass()
            try:
                result = work()
                for check in () if self.is_stale else self.at_end:
                    check()
                self._refuse_tensor_keys()
            except ScriptError:
                if not self.is_stale:
                    raise
            except RecursionError:
                raise ScriptError("the code or its types are nested beyond the limit of the compiler's stack") from None
            if not self.is_stale:
                for instance in self.instances.values():
                    prune(instance.graph)
                return result
        message = f"a type here still grows after {MAX_PASSES} passes, which is the limit"
        raise ScriptError(message, self.last_note, "keep the items in a list, or annotate the variable")
