"""An array in a GPU's memory, and copying to and from one."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np

from opscript.cuda import driver
from opscript.cuda.driver import Gpu, Stream
from opscript.types import TENSOR, Array, Type
from opscript.types.containers import leaves, map_leaves
from opscript.types.dtypes import DType
from opscript.types.values import Typed

Somewhere = TypeVar("Somewhere", bound="Array | CudaArray")
NOWHERE = 256  # the address of an array with no elements; given none, NumPy would allocate


class Layout(np.ndarray[Any, np.dtype[Any]]):
    """An ndarray whose address is a device's. It works out views and keeps the memory alive, and is never read."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a device>"

    __str__ = __repr__


class CudaArray(Typed):
    """`stream` has the work that the contents wait for. This is no ndarray, so that NumPy cannot be handed one."""

    __slots__ = ("layout", "stream")

    def __init__(self, layout: Layout, stream: Stream) -> None:
        self.layout, self.stream = layout, stream

    @property
    def static_type(self) -> Type:
        return TENSOR

    @property
    def device(self) -> str:
        return self.stream.gpu.name

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layout.shape)

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def flags(self) -> Any:
        return self.layout.flags

    @property
    def base(self) -> Array:
        """The same for all the views of one array."""
        root: Array = self.layout
        while isinstance(root.base, np.ndarray):
            root = root.base
        return root

    def astype(self, dtype: DType) -> CudaArray:
        return upload(self.download().astype(dtype), self.stream)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"a tensor on {self.device} is not a NumPy array; copy it to the host with .cpu()")

    def __getitem__(self, index: tuple[()]) -> object:
        """One of rank 0 as NumPy's scalar, which is the host's."""
        return self.download()[index]

    def __reduce__(self) -> tuple[object, ...]:
        return to_device, (self.download(), self.device)

    def download(self) -> Array:
        """A copy on the host, in the same order. It waits for the stream."""
        low, high = byte_bounds(self.layout)
        data = np.empty(high - low, np.uint8)
        copy_bytes(address_of(data), low, high - low, self.stream)
        found = view_at(address_of(data) + address_of(self.layout) - low, self.layout, data)
        return found.copy("K")


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def byte_bounds(array: Array) -> tuple[int, int]:
    """The first byte of an array, and the one past its last."""
    start = address_of(array)
    if not array.size:
        return start, start
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + array.itemsize


def array_at(
    address: int,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    owner: object,
    writable: bool = True,
) -> Array:
    """An array on memory that lives as long as `owner`. None of it is touched."""
    interface = {"version": 3, "typestr": f"|V{dtype.itemsize}", "data": (address or NOWHERE, not writable)}
    interface |= {"shape": tuple(shape), "strides": None if strides is None else tuple(strides)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def view_at(address: int, like: Array, owner: object, writable: bool = True) -> Array:
    return array_at(address, like.dtype, like.shape, like.strides, owner, writable)


def on_stream(layout: Array, stream: Stream) -> CudaArray:
    return CudaArray(layout.view(Layout), stream)


class Allocation:
    """Bytes on a device, which are taken and given back in the order of a stream."""

    def __init__(self, size: int, stream: Stream) -> None:
        with stream.gpu.current():
            self.address = driver.get("cuMemAllocAsync", max(size, 1), stream.handle)
        weakref.finalize(self, _free, self.address, stream).atexit = False


def _free(address: int, stream: Stream) -> None:
    stream.gpu.release("cuMemFreeAsync", address, stream.handle)


def copy_bytes(target: int, source: int, size: int, stream: Stream) -> None:
    """Each side may be the host's or a device's. It is done when this returns."""
    if size:
        with stream.gpu.current():
            driver.call("cuMemcpyAsync", target, source, size, stream.handle)
            driver.call("cuStreamSynchronize", stream.handle)


def upload_as_it_lies(array: Array, stream: Stream) -> CudaArray:
    """A copy with the very same strides. It is complete, so any stream may read it."""
    low, high = byte_bounds(array)
    memory = Allocation(high - low, stream)
    copy_bytes(memory.address, low, high - low, stream)
    return on_stream(view_at(memory.address + address_of(array) - low, array, memory), stream)


def upload(array: Array, stream: Stream) -> CudaArray:
    """A dense copy, in the same order."""
    is_dense = array.flags.forc and array.flags.aligned and array.dtype.isnative
    return upload_as_it_lies(array if is_dense else array.astype(array.dtype.newbyteorder("="), "K"), stream)


@contextlib.contextmanager
def on_one_stream(given: Sequence[CudaArray]) -> Iterator[None]:
    """Lend arrays of one device to one of their streams. Afterwards their own streams wait for its work."""
    own = [array.stream for array in given]
    chosen = next((stream for stream in own if stream.handle != driver.LEGACY_STREAM), own[0])
    others = {stream.handle: stream for stream in own}.values()
    for stream in others:
        chosen.wait_for(stream)
    for array in given:
        array.stream = chosen
    try:
        yield
    finally:
        for stream in others:
            stream.wait_for(chosen)
        for array, stream in zip(given, own):
            array.stream = stream


def to_device(array: Array | CudaArray, device: str) -> Array | CudaArray:
    """The array itself, if it is there already."""
    if device == "cpu":
        return array.download() if isinstance(array, CudaArray) else array
    gpu: Gpu = driver.gpu_named(device)
    if isinstance(array, CudaArray):
        return array if array.stream.gpu is gpu else upload(array.download(), gpu.default_stream)
    return upload(array, gpu.default_stream)


def layout_of(array: Array | CudaArray) -> Array:
    return array.layout if isinstance(array, CudaArray) else array


def overlapping(given: Iterable[Somewhere]) -> list[tuple[int, int, list[Somewhere]]]:
    """Arrays in groups that share memory, each with its first byte and the one past its last."""
    groups: list[tuple[int, int, list[Somewhere]]] = []
    for array in sorted({id(each): each for each in given}.values(), key=lambda each: byte_bounds(layout_of(each))):
        low, high = byte_bounds(layout_of(array))
        if groups and low < groups[-1][1]:
            groups[-1] = groups[-1][0], max(high, groups[-1][1]), [*groups[-1][2], array]
        else:
            groups.append((low, high, [array]))
    return groups


def all_to_device(given: Iterable[Array | CudaArray], device: str) -> dict[int, Array | CudaArray]:
    """Copies of those that are elsewhere, by their ids. What shared memory still does."""
    found: dict[int, Array | CudaArray] = {}
    for low, high, group in overlapping(each for each in given if each.device != device):
        if len(group) == 1:
            found[id(group[0])] = to_device(group[0], device)
            continue
        data = array_at(low, np.dtype(np.uint8), [high - low], None, group)
        whole = to_device(on_stream(data, group[0].stream) if isinstance(group[0], CudaArray) else data, device)
        for array in group:
            old = layout_of(array)
            view: Array = np.ndarray(old.shape, old.dtype, layout_of(whole), address_of(old) - low, old.strides)
            found[id(array)] = on_stream(view, whole.stream) if isinstance(whole, CudaArray) else view
    return found


def tensors_in(value: object) -> list[Array | CudaArray]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, np.ndarray | CudaArray)]


def map_tensors(change: Callable[[Array | CudaArray], object], value: object) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, np.ndarray | CudaArray) else leaf, value)


def as_if_on_the_host(value: object) -> object:
    """For a test of types, which reads no element."""
    return map_leaves(lambda leaf: leaf.layout.view(np.ndarray) if isinstance(leaf, CudaArray) else leaf, value)


def device_arrays(value: object) -> list[CudaArray]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, CudaArray)]
