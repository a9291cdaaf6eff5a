"""Evenly spaced numbers."""

from typing import Any

import numpy as np

from opscript.ops.builtin.aten.factories import factory, with_requires_grad
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.operands import Operand, Scalar, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import number_class
from opscript.ops.core.staged import CURRENT, greatest, is_tensor, meta, require
from opscript.ops.primitives.factories import OPTIONS, chosen
from opscript.ops.primitives.sequences import evenly_spaced, truncated
from opscript.types import TensorType, dtypes
from opscript.types.dtypes import FLOAT32, DType


@factory(
    f"aten::arange(Scalar end, *, {OPTIONS}) -> Tensor",
    variants=OUT,
    fast=lambda end, *options: evenly_spaced(0, end, 1, *options),
)
def arange_to(end: Scalar, *options: DType | None) -> Tensor:
    return arange_between(0, end, *options)


@factory(
    f"aten::arange.start(Scalar start, Scalar end, *, {OPTIONS}) -> Tensor",
)
def arange_between(start: Scalar, end: Scalar, *options: Any) -> Tensor:
    return arange_by(start, end, 1, *options)


@composite(
    "aten::arange.start_step_requires_grad(Scalar start, Scalar end, Scalar step=1, *,"
    f" {OPTIONS}, bool requires_grad) -> Tensor"
)
def arange_by(
    start: Scalar, end: Scalar, step: Scalar, dtype: DType | None, layout: int | None, device: str | None, *_: object
) -> Tensor:
    return aten.arange.start_step(start, end, step, dtype=dtype, device=device)


def _spaced_type(start: Operand, end: Operand, steps: int, *options: Any) -> TensorType:
    require(steps >= 0, "the number of steps cannot be negative")
    ends = [start, end]
    require(all(x.ndim == 0 for x in ends if is_tensor(x)), "the ends of a range must have rank 0")
    is_complex = any(x.dtype.kind == "c" if is_tensor(x) else number_class(x) is complex for x in ends)
    dtype = chosen(dtypes.COMPLEX64 if is_complex else FLOAT32, *options)
    require(dtype.kind == "c" or not is_complex, "a range of complex numbers does not fit in {}", dtype)
    return meta(dtype, [steps])


def _spaced(start: float, end: float, steps: int) -> Tensor:
    """Counted from the nearer end, so that both ends are exact."""
    f: Any = np if CURRENT.get() is None else aten  # they share these names, and NumPy's cost less
    counts, step = aten.arange(steps, dtype=dtypes.FLOAT64), 0.0 if steps == 1 else (end - start) / (steps - 1)
    rising, falling = f.multiply(counts, step), f.multiply(f.subtract(counts, steps - 1), step)
    spaced: Tensor = f.where(f.less(counts, greatest(steps // 2, 1)), f.add(rising, start), f.add(falling, end))
    return spaced


def _spaced_schemas(name: str, rest: str) -> list[str]:
    kinds = {"": ("Scalar", "Scalar")} | {
        f".{start}_{end}": (start, end)
        for start, end in [("Tensor", "Tensor"), ("Tensor", "Scalar"), ("Scalar", "Tensor")]
    }
    return with_requires_grad(
        *(
            f"aten::{name}{overload}({start} start, {end} end, {rest}, *, {OPTIONS}) -> Tensor"
            for overload, (start, end) in kinds.items()
        )
    )


def _ends(start: Any, end: Any, truncates: bool) -> tuple[float, float]:
    start, end = (aten.item(x) if is_tensor(x) else x for x in (start, end))
    return (truncated(start), truncated(end)) if truncates else (start, end)


@composite(*_spaced_schemas("linspace", "int steps"), shape=_spaced_type)
def linspace(start: Operand, end: Operand, steps: int, *options: object) -> Tensor:
    dtype: Any = _spaced_type(start, end, steps, *options).dtype
    return cast(_spaced(*_ends(start, end, not dtypes.is_inexact(dtype)), steps), dtype)


@composite(
    *_spaced_schemas("logspace", "int steps, float base=10."),
    shape=lambda start, end, steps, base, *options: _spaced_type(start, end, steps, *options),
)
def logspace(start: Operand, end: Operand, steps: int, base: float, *options: object) -> Tensor:
    dtype: Any = _spaced_type(start, end, steps, *options).dtype
    powers = _spaced(*_ends(start, end, not dtypes.is_inexact(dtype) and steps > 1), steps)
    return cast(aten.pow(base, cast(powers, dtypes.COMPLEX128) if dtype.kind == "c" else powers), dtype)
