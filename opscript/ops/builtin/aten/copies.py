"""Copies, conversions to another dtype or layout, and writes to a whole tensor."""

from typing import Any

from opscript.ops.core.declare import composite
from opscript.ops.core.devices import CPU, place_on
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.memory import copy_of, memory_order, require_writable
from opscript.ops.core.operands import Scalar, Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import fitted, known
from opscript.ops.core.staged import meta, require, tensor_type
from opscript.ops.primitives.copies import FORMAT, OPTIONS
from opscript.types import Array
from opscript.types.dtypes import DType

_HOW = "bool non_blocking=False, bool copy=False"


def converted(
    x: Array, dtype: DType | None, non_blocking: bool = False, copy: bool = False, memory_format: str | None = None
) -> Tensor:
    if memory_format is not None:
        return to_dtype(x, dtype, non_blocking, copy, memory_format)
    if dtype is None or dtype == x.dtype:
        return copy_of(x, x.dtype) if copy else x
    return copy_of(x, dtype)


@composite(
    f"aten::to.dtype(Tensor(a) self, ScalarType dtype, {_HOW}, {FORMAT}) -> Tensor(a)",
    fast=converted,
    shape=lambda x, dtype, *_: meta(known(dtype), None if tensor_type(x).shape is None else x.shape),
    traits=Trait.MAY_COPY,
)
def to_dtype(
    x: Tensor, dtype: DType | None, non_blocking: bool = False, copy: bool = False, memory_format: str | None = None
) -> Tensor:
    if copy or (dtype is not None and known(dtype) != x.dtype):
        return aten._to_copy(x, dtype=dtype, memory_format=memory_format)
    # Only the channels-last formats make torch lay a tensor out anew.
    if memory_format is None or memory_order(known(memory_format), x.ndim) is None:
        return x
    return aten.contiguous(x, memory_format=memory_format)


@composite(
    f"aten::to.other(Tensor(a) self, Tensor other, {_HOW}, {FORMAT}) -> Tensor(a)",
    "aten::type_as(Tensor self, Tensor other) -> Tensor",
    effects=Effect.ALIASES,
    fast=lambda x, other, *how: converted(x, other.dtype, *how),
    traits=Trait.MAY_COPY | Trait.CROSSES_DEVICES,
)
def to_other(x: Tensor, other: Tensor, *how: Any) -> Tensor:
    return to_dtype(x, other.dtype, *how)


@composite(
    f"aten::to.device(Tensor(a) self, Device device, ScalarType dtype, {_HOW}, {FORMAT}) -> Tensor(a)",
    f"aten::to.prim_Device(Tensor(a) self, Device? device, ScalarType? dtype=None, {_HOW}) -> Tensor(a)",
    traits=Trait.MAY_COPY,
)
def to_device(x: Tensor, device: str | None, *how: Any) -> Tensor:
    place_on(device)
    return to_dtype(x, *how)


@composite("aten::cpu(Tensor(a) self) -> Tensor(a)", traits=Trait.MAY_COPY)
def cpu(x: Tensor) -> Tensor:
    place_on(CPU)
    return x


@composite(f"aten::to.dtype_layout(Tensor(a) self, *, {OPTIONS}, {_HOW}, {FORMAT}) -> Tensor(a)", traits=Trait.MAY_COPY)
def to_options(
    x: Tensor, dtype: DType | None, layout: int | None, device: str | None, pin_memory: bool | None, *how: object
) -> Tensor:
    return to_device(x, device, dtype, *how)


composite(f"aten::to.prim_dtype(Tensor(a) self, ScalarType? dtype=None, {_HOW}) -> Tensor(a)", traits=Trait.MAY_COPY)(
    to_dtype
)


@composite("aten::copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor", layout=CONTIGUOUS)
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return aten._to_copy(aten.expand_as(source, x), dtype=x.dtype, memory_format="contiguous_format")


def _fill(x: Array, value: Scalar = 0) -> Array:
    require_writable(x, expanded_too=True)
    x[...] = fitted(value, x.dtype)
    return x


@composite(
    "aten::fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)",
    "aten::zero_(Tensor(a!) self) -> Tensor(a!)",
    fast=_fill,
)
def fill_(x: Tensor, value: Scalar = 0) -> Tensor:
    return aten.copy_(x, aten.full([], value, dtype=x.dtype))


@composite("aten::fill_.Tensor(Tensor(a!) self, Tensor value) -> Tensor(a!)")
def fill_from_tensor_(x: Tensor, value: Tensor) -> Tensor:
    require(value.ndim == 0, "fill_ needs a value of rank 0, not {}", value.ndim)
    return aten.copy_(x, value)


@composite("aten::fill.Scalar(Tensor self, Scalar value) -> Tensor", "aten::zero(Tensor self) -> Tensor")
def fill(x: Tensor, value: Scalar = 0) -> Tensor:
    return aten.full_like(x, value)


@composite("aten::fill.Tensor(Tensor self, Tensor value) -> Tensor")
def fill_from_tensor(x: Tensor, value: Tensor) -> Tensor:
    require(value.ndim == 0, "fill needs a value of rank 0, not {}", value.ndim)
    return aten.copy(x, value)


@composite("aten::fill_diagonal_(Tensor(a!) self, Scalar fill_value, bool wrap=False) -> Tensor(a!)")
def fill_diagonal_(x: Tensor, value: Scalar, wrap: bool) -> Tensor:
    require(x.ndim >= 2, "fill_diagonal_ needs a tensor of rank 2 or more")
    for size in x.shape if x.ndim > 2 else ():
        require(size == x.shape[0], "fill_diagonal_ needs equal sizes above rank 2, not {}", x.shape)
    if wrap and x.ndim == 2:  # the diagonal starts again after a gap of one row
        rows, columns = (aten.arange(size) for size in x.shape)
        return aten.masked_fill_(x, aten.eq(aten.unsqueeze(aten.remainder(rows, x.shape[1] + 1), 1), columns), value)
    diagonal = x
    while diagonal.ndim > 1:
        diagonal = aten.diagonal(diagonal)
    aten.fill_(diagonal, value)
    return x
