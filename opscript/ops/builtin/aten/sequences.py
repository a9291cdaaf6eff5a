"""Evenly spaced numbers."""

import math
from typing import Any

import numpy as np

from opscript.ops.builtin.aten._common import cast
from opscript.ops.builtin.aten.factories import OPTIONS, chosen, factory, with_requires_grad
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.operands import Operand, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import number_class
from opscript.ops.core.staged import CURRENT, Staged, current, greatest, is_tensor, meta, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import FLOAT32, INT64, DType


def truncated(number: float) -> int:
    return current().scalar("int", number) if isinstance(number, Staged) else int(number)


def _arange_plan(start: float, end: float, step: float, *options: Any) -> tuple[DType, Any]:
    """The dtype and the length, which is None where it depends on a float that is not known yet."""
    whole = {number_class(start), number_class(end), number_class(step)} <= {int, bool}
    dtype = chosen(INT64 if whole else FLOAT32, *options)
    require(dtype.kind not in "bc", "arange cannot make a tensor of dtype {}", dtype, error=NotImplementedError)
    if dtype == INT64 and not whole:  # unlike for any other dtype, torch counts after it has truncated
        start, end, step, whole = truncated(start), truncated(end), truncated(step), True
    require(step != 0, "arange needs a step that is not 0")
    require((end - start) * step >= 0, "steps of {} do not lead from {} to {}", step, start, end)
    if whole:
        return dtype, (end - start + step - 1) // step if step > 0 else (start - end - step - 1) // -step
    require(abs(end - start) < math.inf, "arange needs finite bounds, not {} and {}", start, end)
    count = (end - start) / step
    return dtype, None if isinstance(count, Staged) else math.ceil(count)


def _arange_type(*arguments: Any) -> TensorType:
    dtype, count = _arange_plan(*arguments)
    return meta(dtype, [count])


def _arange(start: float, end: float, step: float, *options: Any) -> Array:
    dtype, count = _arange_plan(start, end, step, *options)
    number = float if dtypes.is_floating(dtype) else int
    values: Array = np.arange(count, dtype=number)
    if step != 1:
        values *= number(step)
    if start != 0:
        values += number(start)
    return values.astype(dtype, copy=False)


@factory(
    f"aten::arange(Scalar end, *, {OPTIONS}) -> Tensor",
    variants=OUT,
    fast=lambda end, *options: _arange(0, end, 1, *options),
)
def arange_to(end: Scalar, *options: DType | None) -> Tensor:
    return arange_between(0, end, *options)


@factory(
    f"aten::arange.start(Scalar start, Scalar end, *, {OPTIONS}) -> Tensor",
    fast=lambda start, end, *options: _arange(start, end, 1, *options),
)
def arange_between(start: Scalar, end: Scalar, *options: Any) -> Tensor:
    return arange_by(start, end, 1, *options)


_ARANGE, _ARANGE_WITH_KEYWORD = with_requires_grad(
    f"aten::arange.start_step(Scalar start, Scalar end, Scalar step=1, *, {OPTIONS}) -> Tensor"
)
kernel(_ARANGE, shape=_arange_type, variants=OUT, traits=Trait.PRIMITIVE)(_arange)


@composite(_ARANGE_WITH_KEYWORD)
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
    counts, step = f.arange(steps, dtype=dtypes.FLOAT64), 0.0 if steps == 1 else (end - start) / (steps - 1)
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
def linspace(start: Operand, end: Operand, steps: int, *options: Any) -> Tensor:
    dtype: Any = _spaced_type(start, end, steps, *options).dtype
    return cast(_spaced(*_ends(start, end, not dtypes.is_inexact(dtype)), steps), dtype)


@composite(
    *_spaced_schemas("logspace", "int steps, float base=10."),
    shape=lambda start, end, steps, base, *options: _spaced_type(start, end, steps, *options),
)
def logspace(start: Operand, end: Operand, steps: int, base: float, *options: Any) -> Tensor:
    dtype: Any = _spaced_type(start, end, steps, *options).dtype
    powers = _spaced(*_ends(start, end, not dtypes.is_inexact(dtype) and steps > 1), steps)
    return cast(aten.pow(base, cast(powers, dtypes.COMPLEX128) if dtype.kind == "c" else powers), dtype)
