"""Window functions for signal processing."""

import math
from collections.abc import Callable
from typing import Any

from opscript.ops.builtin.aten.factories import factory
from opscript.ops.core.operands import Operand, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.ops.primitives.factories import OPTIONS, chosen
from opscript.types import dtypes


def _declare(name: str, formula: Callable[..., Operand], **defaults: float) -> None:
    """`formula` takes positions from -1 to 1. ATen has one overload for each number of arguments given."""
    parameters = {"periodic": True, **defaults}

    def declare(given: list[str]) -> None:
        overload = "." + "_".join(given) if given else ""
        if name == "kaiser" and len(given) == 2:
            overload = ".beta"
        arguments = "".join(f", {'bool' if each == 'periodic' else 'float'} {each}" for each in given)

        @factory(f"aten::{name}_window{overload}(int window_length{arguments}, *, {OPTIONS}) -> Tensor")
        def window(length: int, *rest: Any) -> Tensor:
            periodic, *numbers = (parameters | dict(zip(given, rest))).values()
            dtype = chosen(dtypes.FLOAT32, *rest[len(given) :])
            require(dtypes.is_floating(dtype), "a window needs a floating-point dtype, not {}", dtype)
            require(length >= 0, "a window's length cannot be negative")
            if length <= 1:
                return aten.ones([length], dtype=dtype)
            half = (length if periodic else length - 1) / 2
            positions = aten.sub(aten.div(aten.arange(length, dtype=dtypes.FLOAT64), half), 1)
            return aten.to(formula(positions, *numbers), dtype)

    for count in range(len(parameters) + 1):
        declare(list(parameters)[:count])


def _cosines(positions: Tensor, constant: Operand, *weights: float) -> Operand:
    for harmonic, weight in enumerate(weights, 1):
        constant = aten.add(aten.mul(aten.cos(aten.mul(positions, harmonic * math.pi)), weight), constant)
    return constant


def _kaiser(positions: Tensor, beta: float) -> Tensor:
    heights = aten.mul(aten.sqrt(aten.rsub(aten.square(positions), 1)), beta)
    return aten.div(aten.i0(heights), aten.i0(aten.full([], beta, dtype=dtypes.FLOAT64)))


_declare("bartlett", lambda positions: aten.rsub(aten.abs(positions), 1))
_declare("blackman", lambda positions: _cosines(positions, 0.42, 0.5, 0.08))
_declare("hamming", _cosines, alpha=0.54, beta=0.46)
_declare("hann", lambda positions: _cosines(positions, 0.5, 0.5))
_declare("kaiser", _kaiser, beta=12.0)
