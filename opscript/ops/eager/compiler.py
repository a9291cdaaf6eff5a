"""What the eager API asks of a compiler. The package hands one in, since compilers lie above the operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from opscript.ops.core.overloads import Overloads

Function = Callable[..., object]


class Versions(Protocol):
    """The native code for one kind of call. `entry` is the way in."""

    entry: Function

    def add(self, values: Sequence[object], /) -> bool:
        """Compile for these arguments. Returns whether there is now something new to call."""


class Compiler(Protocol):
    def __call__(
        self, overloads: Overloads, names: tuple[str, ...], miss: Function, in_numpy: Function, keeps_bits: bool
    ) -> Versions:
        """Calls that fit no version go to `miss`, and those that native code gives up on go to `in_numpy`.

        If it `keeps_bits`, it compiles no call that sums floats, since it would add them in another order.
        """

    def call_on_a_gpu(
        self, overloads: Overloads, names: tuple[str, ...], values: Sequence[object], home: str
    ) -> object:
        """One call, whose results lie at `home` unless its tensors or its options say otherwise."""


_load: Callable[[], Compiler]


def provide(load: Callable[[], Compiler]) -> None:
    """`load` is called only when an operator is about to be compiled, since it imports LLVM."""
    global _load
    _load = load


def load() -> Compiler:
    return _load()
