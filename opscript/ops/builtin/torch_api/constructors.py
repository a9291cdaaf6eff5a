"""The functions of torch that make a tensor, a shape, a device or a generator without an ATen operator."""

import math
from collections.abc import Sequence
from typing import Any

from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.devices import device_named
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, require_sizes
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import is_tensor, require
from opscript.types import dtypes
from opscript.types.dtypes import DType

composite("torch::from_numpy(Tensor(a) array) -> Tensor(a)")(lambda x: x)
composite("torch::get_default_dtype() -> ScalarType")(lambda: dtypes.FLOAT32)
composite("torch::Size(int[] sizes) -> ((int, ...))")(lambda sizes: tuple(sizes))


@composite("torch::device(Device type) -> Device", "torch::device.index(str type, int index) -> Device")
def device(name: str, index: int | None = None) -> str:
    return device_named(known(name) if index is None else f"{known(name)}:{known(index)}")


@kernel('torch::Generator(Device device="cpu") -> Generator', shape=None, effects=Effect.RANDOM)
def generator(device: str) -> object:
    from opscript.ops.core.random_stream import Generator  # numpy.random is slow to import

    device_named(device)
    return Generator()


@kernel("generator::manual_seed(Generator(a!) self, int seed) -> Generator(a!)", shape=None, effects=Effect.RANDOM)
def seed_generator(source: Any, seed: int) -> object:
    return source.manual_seed(seed)


@composite("torch::broadcast_shapes(...) -> ((int, ...))")
def common_shape(*shapes: Any) -> tuple[int, ...]:
    listed = [shape if isinstance(known(shape), Sequence) else [shape] for shape in shapes]
    return tuple(broadcast_shapes(*map(require_sizes, listed)))


@composite(
    "torch::asarray(Any obj, *, ScalarType? dtype=None, Device? device=None, bool? copy=None,"
    " bool? requires_grad=None) -> Tensor",
    effects=Effect.ALIASES,
)
def asarray(
    data: Any, dtype: DType | None, device: str | None, copy: bool | None, requires_grad: bool | None
) -> Tensor:
    if copy is not None and not copy:
        shares = is_tensor(data) and (dtype is None or dtype == data.dtype)
        require(shares, "this cannot become such a tensor without a copy", error=ValueError)
    return (aten.tensor if copy else aten.as_tensor)(data, dtype=dtype, device=device)


def _declare_typed(name: str, dtype: str) -> None:
    """`torch.LongTensor([1, 2])` and its like. Given ints rather than a list, they take them for sizes."""

    @composite(f"torch::{name}Tensor(...) -> Tensor", effects=Effect.ALIASES)
    def construct(*given: list[int]) -> Tensor:
        if len(given) == 1 and (is_tensor(given[0]) or isinstance(given[0], Sequence)):
            return aten.as_tensor(given[0], dtype=dtypes.named(dtype))
        return aten.empty(list(given) or [0], dtype=dtypes.named(dtype))


for _dtype in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"):
    _declare_typed(dtypes.SPELLINGS[_dtype][0], _dtype)


@composite("torch::unravel_index(Tensor indices, int[1] shape) -> ((Tensor, ...))")
def unravel_index(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    require(indices.dtype.kind in "iu", "unravel_index needs integer indices, not {}", indices.dtype, error=ValueError)
    flat = aten.to(indices, dtypes.INT64)
    return tuple(
        aten.remainder(aten.floor_divide(flat, math.prod(shape[dim + 1 :])), size) for dim, size in enumerate(shape)
    )
