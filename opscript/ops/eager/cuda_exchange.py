"""DLPack for arrays on a GPU. NumPy handles the capsules, and is told that they are the host's."""

from __future__ import annotations

import collections
import ctypes
import weakref

from opscript.cuda import arrays, driver
from opscript.cuda.arrays import CudaArray
from opscript.cuda.driver import LEGACY_STREAM, Event, Stream
from opscript.ops.eager import dlpack
from opscript.types import Array

CPU, CUDA = 1, 2  # DLPack's types of device
_NO_WAITING = -1
_in_use: collections.deque[tuple[Event, Array]] = collections.deque()


def is_on_a_gpu(value: object) -> bool:
    ask = getattr(value, "__dlpack_device__", None)
    return ask is not None and not isinstance(value, type) and ask()[0] == CUDA


def _label(capsule: object, device: tuple[int, int]) -> None:
    (ctypes.c_int32 * 2).from_address(dlpack.tensor_in(capsule) + dlpack.DEVICE)[:] = list(device)


class _AsIfOnTheHost:
    def __init__(self, producer: dlpack.Producer, stream: Stream) -> None:
        self._producer, self._stream = producer, stream

    def __dlpack__(self, **options: object) -> object:
        capsule = self._producer.__dlpack__(**options, stream=self._stream.handle)
        _label(capsule, (CPU, 0))
        return capsule


def _stream_of(producer: object) -> int | None:
    """Where the producer queues its own work, if it says."""
    try:
        handle: int | None = producer.__cuda_array_interface__.get("stream")  # type: ignore[attr-defined]
    except (AttributeError, TypeError):  # it has none, or none for this dtype
        return None
    return handle


def import_array(producer: dlpack.Producer) -> CudaArray:
    """An array on a producer's memory, and on its stream if that is known."""
    gpu, handle = driver.gpu_at(int(producer.__dlpack_device__()[1])), _stream_of(producer)  # type: ignore[attr-defined]
    stream = gpu.stream(handle or LEGACY_STREAM, producer)
    memory = dlpack.import_array(_AsIfOnTheHost(producer, stream)).view(arrays.Layout)
    if handle is not None:
        return CudaArray(memory, stream)
    root = arrays.view_at(arrays.address_of(memory), memory, keeper := _Keeper(), memory.flags.writeable)
    weakref.finalize(keeper, _release_when_done, memory, stream).atexit = False
    return arrays.on_stream(root, stream)


class _Keeper:
    """Lives as long as any view of some borrowed memory."""


def _release_when_done(memory: Array, stream: Stream) -> None:
    """A producer on another stream would use the memory again at once, while our kernels may yet read it."""
    try:
        _in_use.append((Event(stream), memory))
    except driver.CudaError:  # in a forked child, or after a fault, they never will
        return
    for _ in range(len(_in_use)):
        if not (entry := _in_use.popleft())[0].is_reached():
            _in_use.append(entry)


def export_array(array: CudaArray, stream: int | None = None, **options: object) -> object:
    gpu = array.stream.gpu
    if options.pop("dl_device", None) not in (None, (CUDA, gpu.ordinal)) or options.pop("copy", None):
        raise BufferError(f"a tensor on {gpu.name} is shared where it lies; copy it with .clone() or .cpu()")
    if stream != _NO_WAITING:
        gpu.stream(stream or LEGACY_STREAM).wait_for(array.stream)
    capsule = dlpack.export_array(array.layout, **options)
    _label(capsule, (CUDA, gpu.ordinal))
    return capsule


def interface_of(array: CudaArray) -> dict[str, object]:
    """Its `__cuda_array_interface__`."""
    found = array.layout.__array_interface__
    data = found["data"] if array.size else (0, found["data"][1])
    described = {key: found[key] for key in ("shape", "typestr", "strides")}
    return {**described, "version": 3, "data": data, "stream": array.stream.handle}
