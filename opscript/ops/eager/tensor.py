"""`Tensor`, a thin wrapper that gives an array torch's methods, and putting it on and taking it off."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from opscript.cuda.arrays import CudaArray, to_device
from opscript.errors import did_you_mean
from opscript.ops.core import naming
from opscript.ops.core.devices import CPU, device_named
from opscript.ops.core.printing import tensor_repr
from opscript.ops.core.staged import Staged, StagedTensor, Undecided
from opscript.ops.eager import cuda_exchange
from opscript.ops.eager.dlpack import Producer, export_array, import_array
from opscript.ops.eager.frameworks import framework_of
from opscript.types import Array
from opscript.types.containers import CONTAINER_CLASSES, map_items
from opscript.types.dtypes import DType
from opscript.types.values import TYPE_OF_CLASS

if TYPE_CHECKING:
    from opscript.stubs.methods import Methods as _Methods
else:
    _Methods = object

# Values of these classes reach an operator as they are.
PLAIN = frozenset(TYPE_OF_CLASS) - {slice} | {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        return Size(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def __repr__(self) -> str:
        return f"Size({list(self)})"


class device(str):
    """Where a tensor lives: "cpu", or "cuda:N" for one of NVIDIA's GPUs."""

    __slots__ = ()

    def __new__(cls, name: str = CPU, index: int | None = None) -> device:
        return super().__new__(cls, device_named(name if index is None else f"{name}:{index}"))

    @property
    def type(self) -> str:
        return str(self).partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self == CPU else int(self.partition(":")[2])


class _Members(type):
    """Each method and attribute is added to the class when first asked for, which loads its operator."""

    def _member(cls, name: str) -> object:
        from opscript.ops.eager.functions import tensor_member

        if name.startswith("_") or (member := tensor_member(name)) is None:
            hint = None if name.startswith("_") else did_you_mean(name, dir(cls))
            raise AttributeError(f"a Tensor has no attribute '{name}'" + (f"; {hint}" if hint else ""))
        setattr(Tensor, name, member)
        return member

    if not TYPE_CHECKING:  # a type checker goes by the stubs, and so can catch a misspelling
        __getattr__ = _member

    def __dir__(cls) -> list[str]:
        names = (name.removeprefix(naming.PROPERTY_PREFIX) for name in naming.member_names("Tensor"))
        return sorted({*super().__dir__(), *names})


class Tensor(_Methods, metaclass=_Members):
    """An array under torch's names and promotion rules. `from_numpy` wraps one and `numpy()` unwraps it."""

    __slots__ = ("__weakref__", "_array")
    __module__ = "opscript"
    __array_priority__ = 1000  # `array + tensor` is ours to compute
    __hash__ = object.__hash__
    _array: Any  # an ndarray, or a staged tensor while a composite is being inlined

    def __init__(self, data: object = ()) -> None:
        """Share an array's memory. Lists of numbers become float32, as in torch."""
        if isinstance(data, int | float):
            raise TypeError("Tensor() takes an array or a list; use tensor(number) or empty(size)")
        self._array = np.array(data, np.float32) if isinstance(data, list | tuple) else as_operand(data)
        if isinstance(self._array, CudaArray):
            self.__class__ = CudaTensor

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return getattr(Tensor, name).__get__(self, Tensor)

    def __dir__(self) -> list[str]:
        return dir(Tensor)

    @property
    def shape(self) -> Size:
        return Size(self._array.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._array.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self._array.shape)

    def numpy(self, *, force: bool = False) -> Array:
        """The array itself, not a copy."""
        if isinstance(self._array, Staged):
            raise Undecided("the contents of a tensor")
        array: Array = self._array
        return array

    def cuda(self, device: object = "cuda", non_blocking: bool = False) -> Tensor:
        """The Tensor itself if it is on that GPU, and otherwise a copy that is."""
        name = f"cuda:{device}" if isinstance(device, int) else device_named(str(device or "cuda"))
        if isinstance(self._array, Staged):
            return self.to(name)
        return self if (moved := to_device(self._array, name)) is self._array else Tensor(moved)

    def _become(self, view: Tensor) -> Self:
        """Change shape in place. The array that the Tensor had keeps its own."""
        self._array = view._array
        return self

    def squeeze_(self, *dims: object, **keywords: object) -> Self:
        return self._become(self.squeeze(*dims, **keywords))

    def unsqueeze_(self, dim: int) -> Self:
        return self._become(self.unsqueeze(dim))

    def transpose_(self, dim0: int, dim1: int) -> Self:
        return self._become(self.transpose(dim0, dim1))

    def t_(self) -> Self:
        return self._become(self.t())

    swapaxes_ = swapdims_ = transpose_

    def as_strided_(self, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Self:
        return self._become(self.as_strided(size, stride, storage_offset))

    def resize_(self, *size: Any) -> Self:
        """Keep the elements in their order. To grow, or if it is not contiguous, a Tensor moves to new memory."""
        resized = self.new_empty(*size)._array
        if resized.shape != self._array.shape:
            kept = self.numpy().ravel()[: resized.size]
            if kept.size == resized.size:
                resized = kept.reshape(resized.shape)
            else:
                resized.ravel()[: kept.size] = kept
            self._array = resized
        return self

    def resize_as_(self, other: Tensor) -> Self:
        return self.resize_(other.shape)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: object) -> Any:
        return export_array(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_numpy, (self.numpy(),)

    def __repr__(self) -> str:
        if isinstance(self._array, Staged):
            return f"tensor(<{self._array.type}>)"
        return tensor_repr(self.numpy())

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self._array.ndim else format(self.numpy().item(), spec)

    def __len__(self) -> int:
        if not self._array.ndim:
            raise TypeError("a tensor of rank 0 has no length")
        return int(self._array.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        if not self._array.ndim:
            raise TypeError("a tensor of rank 0 cannot be iterated")
        return iter(self.unbind(0))

    def __contains__(self, value: Any) -> bool:
        return bool(self.eq(value).any())

    def __bool__(self) -> bool:
        return bool(self.Bool())

    def __int__(self) -> int:
        return int(self.Int())

    def __float__(self) -> float:
        return float(self.Float())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self._array.dtype.kind not in "biu" or self._array.size != 1:
            raise TypeError("only an integer tensor with one element can be an index")
        return int(self)


class CudaTensor(Tensor):
    """A Tensor on a GPU. With a class of its own, it misses the shortcuts of eager calls, which test classes."""

    __slots__ = ()
    _array: CudaArray

    @property
    def device(self) -> device:
        return device(self._array.device)

    def numpy(self, *, force: bool = False) -> Array:
        """Only with `force`, since it is a copy."""
        return self._array.download() if force else np.asarray(self._array)

    def tolist(self) -> Any:
        return self._array.download().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return cuda_exchange.export_array(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return cuda_exchange.CUDA, self._array.stream.gpu.ordinal

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return cuda_exchange.interface_of(self._array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._array,)

    def __repr__(self) -> str:
        return tensor_repr(self._array.download(), self._array.device)

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self._array.ndim else format(self.tolist(), spec)


def _first_use(special: str) -> Callable[..., object]:
    """Python looks for `__add__` on the class alone, so a stand-in waits there for the first call."""

    def install(*operands: object) -> object:
        from opscript.ops.eager.functions import special_method

        setattr(Tensor, special, method := special_method(special))
        return method(*operands)

    return install


# Python's operators, with how many operands each takes. Those that ndarray has in place also come reflected.
SPECIAL_METHODS = {
    f"__{form}{name}__": {"neg": 1, "pos": 1, "invert": 1, "abs": 1, "setitem": 3}.get(name, 2)
    for name in (name.rstrip("_") for name in naming.TENSOR_OPERATORS)
    for form in (("", "r", "i") if hasattr(np.ndarray, f"__i{name}__") else ("",))
}
for _special in SPECIAL_METHODS:
    setattr(Tensor, _special, _first_use(_special))


def from_numpy(array: Array) -> Tensor:
    """A Tensor on the same memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, not {type(array).__name__}")
    return Tensor(array)


def from_dlpack(tensor: Any) -> Tensor:
    """A Tensor on the memory of any object that has `__dlpack__`."""
    return Tensor(_from_producer(tensor))


def _from_producer(tensor: Producer) -> Array | CudaArray:
    if (framework := framework_of(tensor)) is None:
        return cuda_exchange.import_array(tensor) if cuda_exchange.is_on_a_gpu(tensor) else import_array(tensor)
    framework.refuse_gradients("opscript cannot take this tensor", [tensor])
    return framework.share(tensor)


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_array(value: object) -> Array:
    """The plain ndarray on the memory of a Tensor, an array of any class, or a DLPack object."""
    return np.asarray(as_operand(value))


def as_operand(value: object) -> Array | CudaArray:
    """The same, but what lies on a GPU stays there."""
    if isinstance(value, CudaArray | CudaTensor):
        return value._array if isinstance(value, CudaTensor) else value
    if isinstance(value, Tensor):
        return value.numpy()
    if not isinstance(value, np.ndarray):
        if not hasattr(value, "__dlpack__"):
            raise TypeError(f"expected a tensor or an array, not {type(value).__name__}")
        return _from_producer(value)
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array is not a tensor: its mask would be ignored; pass array.filled(value)")
    return np.asarray(value)


def unwrap(value: Any, seen: list[Any]) -> Any:
    """The value as operators take it. Each tensor in it is added to `seen`, as it was given."""
    cls = type(value)
    if isinstance(value, Tensor):
        seen.append(value)
        return value._array
    if cls in PLAIN:
        if cls is np.ndarray:
            seen.append(value)
        return value
    if isinstance(value, CONTAINER_CLASSES):
        return map_items(lambda item: unwrap(item, seen), value)
    if cls is slice:
        return slice(unwrap(value.start, seen), unwrap(value.stop, seen), unwrap(value.step, seen))
    if cls is device:
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(cls, "__dlpack__"):
        seen.append(value)
        return as_operand(value)
    if isinstance(value, type) and (value in (bool, int, float, complex) or issubclass(value, np.generic)):
        return np.dtype(value)
    return value


def wrap(value: object) -> Any:
    """The value with a Tensor around each array in it."""
    cls = type(value)
    if cls is np.ndarray or isinstance(value, StagedTensor):
        tensor = object.__new__(Tensor)
        tensor._array = value
        return tensor
    if cls is CudaArray:
        return Tensor(value)
    return map_items(wrap, value) if isinstance(value, CONTAINER_CLASSES) else value
