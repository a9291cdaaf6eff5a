"""Copies, conversions and the write to a whole tensor."""

from collections.abc import Sequence
from typing import Any

from opscript.ops.core.declare import primitive
from opscript.ops.core.devices import place_on
from opscript.ops.core.layouts import Layout, laid_out, preserved
from opscript.ops.core.memory import castable, copy_of, has_format, memory_order, require_writable
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import known, partly_known, require_broadcasts, same_dtype
from opscript.types import Array, TensorType
from opscript.types.dtypes import DType

OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
FORMAT = "MemoryFormat? memory_format=None"


def _formatted(x: Tensor, memory_format: str | None) -> Sequence[int]:
    memory_order(known(memory_format), x.ndim)
    return list(x.shape)


@primitive(
    f"aten::clone(Tensor self, *, {FORMAT}) -> Tensor",
    shape=same_dtype(_formatted),
    layout=preserved(memory_format=1),
)
def clone(x: Array, memory_format: str | None) -> Array:
    return copy_of(x, x.dtype, memory_format)


@primitive(
    "aten::contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)",
    shape=same_dtype(_formatted),
    traits=Trait.MAY_COPY | Trait.KEEPS_ORDER,
)
def contiguous(x: Array, memory_format: str) -> Array:
    return x if has_format(x, memory_format) else copy_of(x, x.dtype, memory_format)


@primitive(
    "aten::_laid_out(Tensor self, Any layout, ...) -> Tensor",
    shape=same_dtype(lambda x, *_: x.shape),
    layout=None,
)
def in_layout(x: Array, layout: Layout, *operands: object) -> Array:
    """What is left of a composite's declared layout once it is decomposed. Nothing else has a name for `x`."""
    return laid_out(x, layout, *operands)


def _converted_type(
    x: Tensor, dtype: DType | None, layout: int | None, device: str | None, *rest: object
) -> TensorType:
    place_on(device)
    return partly_known(x.dtype if dtype is None else known(dtype), _formatted, x, rest[-1])


@primitive(
    f"aten::_to_copy(Tensor self, *, {OPTIONS}, bool non_blocking=False, {FORMAT}) -> Tensor",
    shape=_converted_type,
    layout=preserved(memory_format=6),
)
def to_copy(x: Array, dtype: DType | None, layout: int | None, device: str | None, *rest: Any) -> Array:
    place_on(device)
    return copy_of(x, x.dtype if dtype is None else dtype, rest[-1])


def _written(x: Tensor, source: Tensor, non_blocking: bool = False) -> Sequence[int]:
    require_broadcasts(source.shape, x.shape)
    return list(x.shape)


@primitive(
    "aten::copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    shape=same_dtype(_written),
    traits=Trait.CROSSES_DEVICES,
)
def copy_(x: Array, source: Array, non_blocking: bool = False) -> Array:
    """Overlapping memory is read before it is written. One value may go to an expanded tensor, as in `fill_`."""
    require_writable(x, expanded_too=not source.ndim)
    if source.shape != x.shape:
        require_broadcasts(source.shape, x.shape)
    x[...] = castable(source, x.dtype)
    return x
