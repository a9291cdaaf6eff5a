"""What the layers share in making their parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import opscript
from opscript.nn import init
from opscript.nn.module import Layer
from opscript.nn.parameter import Parameter

Sizes: TypeAlias = int | Iterable[int]
Device: TypeAlias = str | None
DTypeLike: TypeAlias = Any


def blank(shape: Iterable[int], device: Device, dtype: DTypeLike, wanted: bool = True) -> Any:
    """A parameter with no values yet, or None if it is not wanted."""
    return Parameter(opscript.empty(tuple(shape), device=device, dtype=dtype)) if wanted else None


def repeated(sizes: Sizes, count: int) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Iterable) else (sizes,) * count


def fill_uniformly(parameters: Iterable[Parameter | None], fan: int) -> None:
    """Within one over the root of `fan`, which is how most of torch's layers begin."""
    bound = 1 / math.sqrt(fan) if fan else 0.0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


class Weighted(Layer):
    """A layer with a `weight` and a `bias`, either of which may be None."""

    def _make(self, weight: Parameter | None, bias: Parameter | None) -> None:
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniformly((self.weight, self.bias), math.prod(self.weight.shape[1:]))
