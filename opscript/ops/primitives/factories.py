"""New tensors that are filled with one number, or with nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.devices import place_on
from opscript.ops.core.memory import copy_of, memory_order
from opscript.ops.core.operands import Scalar
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import fitted, known, number_class, partly_known, require_fits, require_sizes
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import FLOAT32, DType

OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
LIKE = f"{OPTIONS}, MemoryFormat? memory_format=None"


def chosen(
    default: DType, dtype: DType | None = None, layout: object = None, device: str | None = None, *_: object
) -> DType:
    """The dtype that a factory's options ask for."""
    if device is not None:
        place_on(device)
    return default if dtype is None else known(dtype)


def _full_type(shape: Sequence[int], value: Scalar, dtype: DType | None, *options: str | None) -> TensorType:
    dtype = chosen(dtypes.OF_NUMBER[number_class(value)], dtype, *options)
    require_fits(value, dtype)
    return partly_known(dtype, require_sizes, shape)


@primitive(
    f"aten::full(SymInt[] size, Scalar fill_value, *, {OPTIONS}) -> Tensor",
    shape=_full_type,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def full(shape: Sequence[int], value: Scalar, *options: Any) -> Array:
    result = np.empty(shape, chosen(dtypes.OF_NUMBER[type(value)], *options))
    result[...] = fitted(value, result.dtype)
    return result


def _empty_type(shape: Sequence[int], *options: Any) -> TensorType:
    memory_order(known(options[4]), len(shape))
    return partly_known(chosen(FLOAT32, *options), require_sizes, shape)


@primitive(
    f"aten::empty.memory_format(SymInt[] size, *, {LIKE}) -> Tensor",
    shape=_empty_type,
    layout=None,
)
def empty(shape: Sequence[int], *options: Any) -> Array:
    result = np.empty(shape, chosen(FLOAT32, *options))
    return result if options[4] is None else copy_of(result, result.dtype, options[4])
