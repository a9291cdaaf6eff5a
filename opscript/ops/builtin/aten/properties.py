"""What a tensor can be asked: its sizes, its layout, its kind, and the numbers in it."""

from typing import Any

import numpy as np

from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.loops import build_list, native_decomposition
from opscript.ops.core.memory import has_format, storage_extent
from opscript.ops.core.operands import Operand, Tensor
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.registry import aten, register
from opscript.ops.core.rules import NUMBER_TYPES, known, number_class
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import Staged, current, is_tensor, require
from opscript.types import BOOL, FLOAT, INT, Array, Type, dtypes
from opscript.types.dtypes import DType


def _existing_dim(x: Tensor, dim: int) -> int:
    if not x.ndim:
        raise IndexError(f"a tensor of rank 0 has no dimension {dim}")
    return wrap_dim(dim, x.ndim)


@composite("aten::size.int(Tensor self, int dim) -> int", "aten::sym_size.int(Tensor self, int dim) -> SymInt")
def size(x: Tensor, dim: int) -> int:
    try:
        return x.shape[dim]
    except IndexError:
        return x.shape[_existing_dim(x, dim)]  # says what is wrong


@composite("aten::size(Tensor self) -> int[]", "aten::sym_size(Tensor self) -> SymInt[]")
def sizes(x: Tensor) -> list[int]:
    return list(x.shape)


@composite("aten::_shape_as_tensor(Tensor self) -> Tensor")
def shape_as_tensor(x: Tensor) -> Tensor:
    return aten.tensor(list(x.shape), dtype=dtypes.INT64)


@composite("aten::dim(Tensor self) -> int")
def dim(x: Tensor) -> int:
    return x.ndim


@composite("aten::numel(Tensor self) -> int", "aten::sym_numel(Tensor self) -> SymInt")
def numel(x: Tensor) -> int:
    return x.size


@composite("aten::len.Tensor(Tensor t) -> int")
def length(x: Tensor) -> int:
    require(x.ndim > 0, "a tensor of rank 0 has no len()", error=TypeError)
    return x.shape[0]


@composite("aten::is_same_size(Tensor self, Tensor other) -> bool")
def is_same_size(x: Tensor, other: Tensor) -> bool:
    return bool(x.shape == other.shape)


@kernel(
    "aten::stride(Tensor self) -> int[]",
    "aten::sym_stride(Tensor self) -> SymInt[]",
    shape=None,
    traits=Trait.OBSERVES_STRIDES,
)
def strides(x: Array) -> list[int]:
    """NumPy gives any stride to a dimension that is never stepped along; torch gives it the dense one."""
    found, dense = [], 1
    for size, stride in zip(reversed(x.shape), reversed(x.strides)):
        found.append(dense if size == 1 or not x.size else stride // x.itemsize)
        dense = found[-1] * max(size, 1)
    return found[::-1]


@kernel(
    "aten::stride.int(Tensor self, int dim) -> int",
    "aten::sym_stride.int(Tensor self, int dim) -> SymInt",
    shape=None,
    traits=Trait.OBSERVES_STRIDES,
)
def stride(x: Array, dim: int) -> int:
    return strides(x)[_existing_dim(x, dim)]


@kernel(
    "aten::storage_offset(Tensor self) -> int",
    "aten::sym_storage_offset(Tensor self) -> SymInt",
    shape=None,
    traits=Trait.OBSERVES_STRIDES,
)
def storage_offset(x: Array) -> int:
    return storage_extent(x)[0]


@kernel(
    "aten::is_contiguous(Tensor self) -> bool",
    "aten::is_contiguous.memory_format(Tensor self, MemoryFormat memory_format) -> bool",
    shape=None,
    traits=Trait.OBSERVES_STRIDES,
)
def is_contiguous(x: Array, memory_format: str = "contiguous_format") -> bool:
    return has_format(x, memory_format)


@composite(
    "aten::sym_is_contiguous(Tensor self, MemoryFormat memory_format=contiguous_format) -> SymBool",
    traits=Trait.OBSERVES_STRIDES,
)
def sym_is_contiguous(x: Tensor, memory_format: str) -> bool:
    return aten.is_contiguous(x, memory_format)


@composite("aten::element_size(Tensor self) -> int")
def element_size(x: Tensor) -> int:
    return x.dtype.itemsize


@composite("aten::is_floating_point(Tensor self) -> bool")
def is_floating_point(x: Tensor) -> bool:
    return dtypes.is_floating(x.dtype)


@composite("aten::is_complex(Tensor self) -> bool")
def is_complex(x: Tensor) -> bool:
    return bool(x.dtype.kind == "c")


@composite("aten::is_signed(Tensor self) -> bool")
def is_signed(x: Tensor) -> bool:
    return x.dtype.kind not in "bu"


def _item_type(x: Tensor) -> Type:
    require(x.size == 1, "a tensor with {} elements is not a number", x.size)
    return list(NUMBER_TYPES.values())[dtypes.category(x.dtype)]


@kernel("aten::item(Tensor self) -> Scalar", shape=_item_type)
def item(x: Array) -> Any:
    if x.size != 1:
        _item_type(x)
    return x.item()


@composite("aten::_local_scalar_dense(Tensor self) -> Scalar", "aten::ScalarImplicit(Tensor a) -> Scalar", fast=item)
def scalar(x: Tensor) -> object:
    return aten.item(x)


@composite("aten::Bool.Tensor(Tensor a) -> bool", "aten::is_nonzero(Tensor self) -> bool")
def to_bool(x: Tensor) -> object:
    require(x.size == 1, "a tensor with {} elements is neither true nor false; use any() or all()", x.size)
    return _to_number(x, bool)


@composite("aten::Int.Tensor(Tensor a) -> int", "aten::IntImplicit(Tensor a) -> int")
def to_int(x: Tensor) -> object:
    return _to_number(x, int)


@composite("aten::Float.Tensor(Tensor a) -> float", "aten::FloatImplicit(Tensor a) -> float")
def to_float(x: Tensor) -> object:
    return _to_number(x, float)


@composite("aten::Complex.Tensor(Tensor a) -> complex")
def to_complex(x: Tensor) -> object:
    return _to_number(x, complex)


def _to_number(x: Tensor, cls: type) -> object:
    require(x.size == 1, "a tensor with {} elements is not a number", x.size, error=ValueError)
    if x.dtype.kind == "c" and cls in (int, float):
        require(aten.item(aten.imag(x)) == 0, "a complex number cannot be converted to {}", cls.__name__)
        x = aten.real(x)
    number = x.item() if type(x) is np.ndarray else aten.item(x)
    if not isinstance(number, Staged):
        return cls(number)
    return number if number_class(number) is cls else current().scalar(cls.__name__, number)


# Not a `@kernel`, which would search the lists for NumPy's scalars.
register(Operator("aten::tolist(Tensor self) -> Any", np.ndarray.tolist, inline="{0}.tolist()", module=__name__))


@native_decomposition("aten::tolist")
def _list_items(x: Tensor) -> object:
    item_type = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}.get(x.dtype.kind)
    if x.ndim != 1 or item_type is None:
        return NotImplemented
    return build_list(item_type, x.shape[0], lambda index: aten.item(aten.select(x, 0, index)))


@composite(
    "aten::result_type.Tensor(Tensor tensor, Tensor other) -> ScalarType",
    "aten::result_type.Scalar(Tensor tensor, Scalar other) -> ScalarType",
    "aten::result_type.Scalar_Tensor(Scalar scalar, Tensor tensor) -> ScalarType",
    "aten::result_type.Scalar_Scalar(Scalar scalar1, Scalar scalar2) -> ScalarType",
)
def result_type(*operands: Operand) -> DType:
    tensors = [x for x in operands if is_tensor(x)]
    numbers = [number_class(x) for x in operands if not is_tensor(x)]
    return dtypes.result_type([x.dtype for x in tensors if x.ndim], [x.dtype for x in tensors if not x.ndim], numbers)


@composite("aten::promote_types(ScalarType type1, ScalarType type2) -> ScalarType")
def promote_types(left: DType, right: DType) -> DType:
    return dtypes.promote(known(left), known(right))


@composite("aten::can_cast(ScalarType from_, ScalarType to) -> bool")
def can_cast(source: DType, target: DType) -> bool:
    return dtypes.can_cast(known(source), known(target))
