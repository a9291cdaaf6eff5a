"""Which eager calls leave NumPy for native code, and when.

A call must give the same bits every time. So only an operator whose two forms agree may change over once it has become
hot. For any other the arguments alone decide: large ones are always native, and small ones never.
An operator whose forms agree only where it sums no floats, as batch norm's do, has both traits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from opscript.ops.core.generated import QUIET
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.overloads import Overloads
from opscript.ops.eager import compiler
from opscript.platforms import HAS_NATIVE_CODE
from opscript.types import Array
from opscript.types.containers import arrays_in

Function = Callable[..., Any]

LARGE = 1 << 15  # elements, in any one argument
HOT = 5_000  # calls on small tensors, which together take about as long as one compilation
_LOADING = 8  # compilations that loading the compiler is worth
_ELEMENTS_PER_CALL = 2048  # as many take as long as a call does
_CALLS_PER_COMPOSITE = 4
_MAX_UNSEEN = 64


def _has_tier(operator: Operator, trait: Trait) -> bool:
    return trait in operator.traits and not operator.is_view and not operator.is_out_form and HAS_NATIVE_CODE


def is_exact(operator: Operator) -> bool:
    return _has_tier(operator, Trait.SAME_BITS)


def is_slow_when_large(operator: Operator) -> bool:
    return _has_tier(operator, Trait.MULTI_PASS)


class Tiering:
    """The calls of an operator with values of certain classes. `install` is given the way into their native code."""

    is_compiler_loaded: ClassVar[bool] = False

    def __init__(
        self, overloads: Overloads, names: tuple[str, ...], run: Function, install: Callable[[Function], None]
    ) -> None:
        self._overloads, self._names, self._run, self._install = overloads, names, run, install
        self._heat = 0

    def _in_numpy(self, *values: object) -> object:
        return QUIET.copy().run(self._run, *values)

    @functools.cached_property
    def _versions(self) -> compiler.Versions:
        Tiering.is_compiler_loaded = True
        return compiler.load()(self._overloads, self._names, self._miss, self._in_numpy, self._keeps_bits)

    def _compile(self, values: Sequence[object]) -> bool:
        if is_new := self._versions.add(values):
            self._install(self._versions.entry)
        return bool(is_new)

    def at_once(self) -> Function:
        """A function that compiles for whatever it is given."""

        def compile_and_call(*values: object) -> object:
            return (self._versions.entry if self._compile(values) else self._in_numpy)(*values)

        self._miss, self._keeps_bits = compile_and_call, False
        return compile_and_call

    def when_hot(self, operator: Operator) -> Function:
        """A function that runs in NumPy until that has cost as much as compiling does. It weighs a few of its calls."""
        run, quiet, left = self._run, QUIET.copy, 1
        cost = (
            _CALLS_PER_COMPOSITE if operator.decomposition and not (operator.has_fast_body or operator.pointwise) else 1
        )

        def count_and_call(*values: object) -> object:
            nonlocal left
            result = quiet().run(run, *values)
            left -= 1
            if left <= 0:
                left = self._weigh(values, arrays_in([values, result]), cost)
            return result

        self._miss, self._keeps_bits = count_and_call, True
        return count_and_call

    def _weigh(self, values: Sequence[object], arrays: Sequence[Array], cost: int) -> int:
        """Returns how many calls are taken to be like this one."""
        if self._heat >= HOT * (1 if Tiering.is_compiler_loaded else _LOADING):
            self._heat = 0
            self._compile(values)
            return 1
        weight = cost + max((array.size for array in arrays), default=0) // _ELEMENTS_PER_CALL
        count = max(_MAX_UNSEEN // weight, 1)
        self._heat += weight * count
        return count
