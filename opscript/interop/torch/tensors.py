"""Arrays on the memory of torch's tensors, and tensors on the memory of arrays."""

from __future__ import annotations

import functools
import weakref

import numpy as np

from opscript.cuda.arrays import CudaArray, Layout, layout_of
from opscript.interop.torch import cuda
from opscript.interop.torch.live import TorchObject, torch
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

_NOWHERE = 64  # an aligned address for a tensor with no elements, which may have none


class _Memory:
    """The base of an array from `share`. `Tensor.numpy` would leave the tensor unable to grow, for good."""

    def __init__(self, tensor: TorchObject, dtype: DType) -> None:
        self.tensor = tensor
        self.is_copy = tensor.is_neg() or tensor.is_conj()
        # An alias keeps the storage, whatever is later assigned to `tensor.data`.
        values = self.values = tensor.detach().resolve_conj().resolve_neg() if self.is_copy else tensor.detach()
        if not (address := values.data_ptr()) and values.numel():
            raise TypeError("it has no memory")
        self.array: weakref.ref[Array] | None = None
        self.__array_interface__ = {
            "version": 3,
            "data": (address or _NOWHERE, False),
            "shape": tuple(values.shape),
            "strides": tuple(stride * dtype.itemsize for stride in values.stride()),
            "typestr": _carrier(dtype).str,
        }


@functools.cache
def _carrier(dtype: DType) -> DType:
    """A dtype of the same size that both libraries can exchange."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.name in dtypes.IN_ML_DTYPES else dtype


@functools.cache
def unwrap_dtype(dtype: TorchObject) -> DType:
    if (name := str(dtype).removeprefix("torch.")) not in dtypes.SPELLINGS:
        raise TypeError(f"opscript has no dtype {name}")
    return dtypes.named(name)


@functools.cache
def wrap_dtype(dtype: DType) -> TorchObject:
    return getattr(torch, dtype.name, dtype)


def share(tensor: TorchObject) -> Array | CudaArray:
    """A lazily negated or conjugated tensor is the one case that is copied. `note_write` copies it back."""
    stream = cuda.stream_of(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("it is sparse or nested, and opscript takes only strided tensors")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has operators of its own")
    dtype = unwrap_dtype(tensor.dtype)
    array = np.asarray(memory := _Memory(tensor, dtype))
    array = array if array.dtype is dtype else array.view(dtype)
    if stream is None:
        memory.array = weakref.ref(array)
        return array
    memory.array = weakref.ref(layout := array.view(Layout))
    return CudaArray(layout, stream)


def _root_of(given: Array | CudaArray) -> Array:
    array = layout_of(given)
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def owner_of(array: Array | CudaArray) -> TorchObject | None:
    """Native code gives the arrays that it makes the tensor itself as their base."""
    base = _root_of(array).base
    return base.tensor if isinstance(base, _Memory) else base if isinstance(base, torch.Tensor) else None


def note_write(array: Array | CudaArray) -> None:
    base = _root_of(array).base
    if isinstance(base, _Memory) and base.is_copy:
        base.tensor.detach().copy_(base.values)
    elif (owner := owner_of(array)) is not None:
        torch.autograd.graph.increment_version(owner)


class Wrapper:
    """Arrays on one memory become views of one tensor, so that autograd sees a write to any of them."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Array | CudaArray, TorchObject]] = {}

    def __call__(self, array: Array | CudaArray) -> TorchObject:
        if id(array) not in self._made:
            self._made[id(array)] = array, self._wrap(array)
        return self._made[id(array)][1]

    def _wrap(self, given: Array | CudaArray) -> TorchObject:
        array, root = layout_of(given), _root_of(given)
        base: TorchObject = root.base
        if isinstance(base, _Memory) and base.array and base.array() is array:
            return base.tensor
        if isinstance(base, torch.Tensor) and array is root and array.shape == base.shape:
            return base
        if isinstance(given, CudaArray):
            whole = self._whole(root, array)
            is_view = whole is not None and whole.dtype is wrap_dtype(array.dtype) and _has_torch_strides(array)
            return _view_of(whole, array) if is_view and array.size else cuda.from_array(given)
        if not (_has_torch_strides(array) and root.flags.writeable):  # torch has no read-only tensors
            return _from_array(array.copy("K"))
        if (whole := self._whole(root, array)) is None or whole.dtype is not wrap_dtype(array.dtype):
            return _from_array(array if array.flags.writeable else array.copy("K"))
        if (array.ctypes.data - whole.data_ptr()) % array.itemsize or not array.size:
            return _from_array(array.copy("K"))
        return _view_of(whole, array)

    def _whole(self, root: Array, view: Array) -> TorchObject | None:
        base: TorchObject = root.base
        if isinstance(base, _Memory):
            return base.values
        if isinstance(base, torch.Tensor):
            return base.detach()
        return self(root) if view is not root and root.flags.owndata and root.dtype == view.dtype else None


def _view_of(whole: TorchObject, array: Array) -> TorchObject:
    offset = (array.ctypes.data - whole.data_ptr()) // array.itemsize
    strides = [stride // array.itemsize for stride in array.strides]
    return whole.as_strided(array.shape, strides, whole.storage_offset() + offset)


def _has_torch_strides(array: Array) -> bool:
    return array.flags.aligned and all(stride >= 0 and not stride % array.itemsize for stride in array.strides)


def _from_array(array: Array) -> TorchObject:
    if (carrier := _carrier(array.dtype)) == array.dtype:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(carrier)).view(wrap_dtype(array.dtype))
