"""Pointwise arithmetic."""

from typing import Any

from opscript.ops.declare import pointwise
from opscript.ops.math import Math
from opscript.ops.pointwise import Promotion

BINARY = ("scalar", "inplace", "out")


@pointwise("aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", variants=BINARY)
def add(m: Math, x: Any, y: Any, alpha: Any) -> Any:
    return x + y if m.known(alpha, 1) else x + y * alpha


@pointwise("aten::mul.Tensor(Tensor self, Tensor other) -> Tensor", variants=BINARY)
def mul(m: Math, x: Any, y: Any) -> Any:
    return x * y


@pointwise("aten::sigmoid(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT, variants=("inplace", "out"))
def sigmoid(m: Math, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))
