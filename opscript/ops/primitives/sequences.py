"""Evenly spaced numbers."""

import math
from typing import Any

import numpy as np

from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.rules import number_class
from opscript.ops.core.staged import Staged, current, meta, require
from opscript.ops.primitives.factories import OPTIONS, chosen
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


@primitive(
    f"aten::arange.start_step(Scalar start, Scalar end, Scalar step=1, *, {OPTIONS}) -> Tensor",
    shape=_arange_type,
    variants=OUT,
)
def evenly_spaced(start: float, end: float, step: float, *options: object) -> Array:
    dtype, count = _arange_plan(start, end, step, *options)
    number = float if dtypes.is_floating(dtype) else int
    require(count < 2**62, "a range of {} elements is too long", count)  # NumPy would give an empty one
    values: Array = np.arange(count, dtype=number)
    if step != 1:
        values *= number(step)
    if start != 0:
        values += number(start)
    return values.astype(dtype, copy=False)
