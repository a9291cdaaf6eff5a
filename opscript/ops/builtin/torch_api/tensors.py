"""The attributes of a tensor, and the methods about its shape and dtype whose Python form is not their ATen one."""

from collections.abc import Callable
from typing import Any

from opscript.ops.builtin.aten.copies import converted
from opscript.ops.core.declare import composite
from opscript.ops.core.devices import CPU, here, place_on
from opscript.ops.core.naming import PROPERTY_PREFIX
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten, find_operator, get_overloads
from opscript.types import dtypes
from opscript.types.dtypes import DType

_VIEW = "Tensor(a)"

# name -> (its type, how to read it)
_ATTRIBUTES: dict[str, tuple[str, Callable[[Tensor], object]]] = {
    "shape": ("((int, ...))", lambda x: x.shape),
    "ndim": ("int", lambda x: x.ndim),
    "dtype": ("ScalarType", lambda x: x.dtype),
    "itemsize": ("int", lambda x: x.dtype.itemsize),
    "nbytes": ("int", lambda x: x.size * x.dtype.itemsize),
    "device": ("Device", lambda x: here()),
    "layout": ("Layout", lambda x: "strided"),
    "grad": ("Tensor?", lambda x: None),
    "T": (_VIEW, lambda x: aten.numpy_T(x)),
    "H": (_VIEW, lambda x: aten.matrix_H(x)),
    "mT": (_VIEW, lambda x: aten.mT(x)),
    "mH": (_VIEW, lambda x: aten.mH(x)),
    "real": (_VIEW, lambda x: aten.real(x)),
    "imag": (_VIEW, lambda x: aten.imag(x)),
    "data": (_VIEW, lambda x: aten.detach(x)),
    "is_cpu": ("bool", lambda x: here() == CPU),
    "is_cuda": ("bool", lambda x: here() != CPU),
    "is_leaf": ("bool", lambda x: True),
    **dict.fromkeys(
        ("requires_grad", "is_mps", "is_xpu", "is_meta", "is_sparse", "is_quantized", "is_nested"),
        ("bool", lambda x: False),
    ),
}

for _name, (_type, _read) in _ATTRIBUTES.items():
    composite(
        f"tensor::{PROPERTY_PREFIX}{_name}({_VIEW if _type == _VIEW else 'Tensor'} self) -> {_type}",
        traits=Trait.MAY_COPY if _name in ("H", "mH") else Trait.NONE,
    )(_read)


def _declare_conversion(method: str, dtype_name: str) -> None:
    @composite(
        f"tensor::{method}(Tensor(a) self, *, MemoryFormat? memory_format=None) -> Tensor(a)",
        fast=lambda x, memory_format: converted(x, dtypes.named(dtype_name), False, False, memory_format),
        traits=Trait.MAY_COPY,
    )
    def convert(x: Tensor, memory_format: str | None) -> Tensor:
        return aten.to(x, dtypes.named(dtype_name), memory_format=memory_format)


for _name in (*dtypes.ALIASES, "bool", "bfloat16"):
    _declare_conversion(_name, _name)
_declare_conversion("byte", "uint8")
_declare_conversion("char", "int8")


@composite(
    "tensor::type(Tensor(a) self, ScalarType dtype, bool non_blocking=False) -> Tensor(a)", traits=Trait.MAY_COPY
)
def with_type(x: Tensor, dtype: DType, non_blocking: bool) -> Tensor:
    return aten.to(x, dtype)


@composite(
    'tensor::cuda(Tensor(a) self, Device device="cuda", bool non_blocking=False) -> Tensor(a)', traits=Trait.MAY_COPY
)
def cuda(x: Tensor, device: str, non_blocking: bool) -> Tensor:
    place_on(device)
    return x


@composite("tensor::type.name(Tensor self) -> str")
def type_name(x: Tensor) -> str:
    return f"torch.{dtypes.SPELLINGS[x.dtype.name][0]}Tensor"


composite("tensor::ndimension(Tensor self) -> int")(lambda x: x.ndim)
composite("tensor::nelement(Tensor self) -> int")(lambda x: x.size)
composite("tensor::numpy(Tensor(a) self, *, bool force=False) -> Tensor(a)")(lambda x, force: x)

# Eager torch gives tuples where ATen's schemas have lists. With a dimension, these are ATen's own.
composite("tensor::size(Tensor self) -> ((int, ...))")(lambda x: x.shape)
composite("tensor::stride(Tensor self) -> ((int, ...))", traits=Trait.OBSERVES_STRIDES)(lambda x: tuple(aten.stride(x)))
for _name in ("size", "stride"):
    get_overloads(f"tensor::{_name}").put(find_operator(f"aten::{_name}", "int"))


@composite(
    "tensor::new_tensor(Tensor self, Any data, *, ScalarType? dtype=None, Device? device=None,"
    " bool requires_grad=False) -> Tensor"
)
def new_tensor(x: Tensor, data: Any, dtype: DType | None, device: str | None, requires_grad: bool) -> Tensor:
    return aten.tensor(data, dtype=x.dtype if dtype is None else dtype, device=device)
