"""The CUDA driver, through ctypes. opscript works in a device's primary context, as torch, CuPy and JAX do."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator

from opscript.errors import OutOfMemory

LIBRARY = "libcuda.so.1"
LEGACY_STREAM = 1  # the default stream, as DLPack and the driver both spell it
_OLDEST_DRIVER, _OLDEST_ARCHITECTURE = 12_000, 75
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE, _NOT_READY = 2, 3, 100, 600
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # attributes of a device
_RELEASE_THRESHOLD, _WITHOUT_TIMING = 4, 2
_KEPT_SHARE = 4  # of a device's memory, one part in this many stays in the pool once it is freed


class CudaError(RuntimeError):
    """There is no GPU to use, or its driver has refused a call."""


class OutOfMemoryError(OutOfMemory, CudaError):
    """The GPU has no memory left. It goes on working."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)  # generated code links to it by name
    except OSError as error:
        raise CudaError(f"CUDA needs NVIDIA's driver, which is not installed ({error})") from None
    library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    if version.value < _OLDEST_DRIVER:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise CudaError(f"NVIDIA's driver is for CUDA {found}, and opscript needs one for CUDA 12.0 or later")
    return library


def check(status: int) -> None:
    if not status:
        return
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError("CUDA is out of memory")
    if status == _NOT_INITIALIZED:
        raise CudaError("CUDA cannot be used in a child that was forked after its parent used it; use 'spawn'")
    if status == _NO_DEVICE:
        raise CudaError("NVIDIA's driver finds no CUDA device")
    _library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
    raise CudaError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def status_of(name: str, *arguments: object) -> int:
    """Ints are passed as whole words."""
    words = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    return int(getattr(_library(), name)(*words))


def call(name: str, *arguments: object) -> None:
    check(status_of(name, *arguments))


def get(name: str, *arguments: object) -> int:
    """For a call whose first parameter receives a number or a handle."""
    call(name, ctypes.byref(result := ctypes.c_uint64()), *arguments)
    return result.value


def _count() -> int:
    call("cuInit", 0)
    return get("cuDeviceGetCount")


def device_count() -> int:
    try:
        return _count()
    except CudaError:
        return 0


def is_available() -> bool:
    return device_count() > 0


def synchronize(device: object = "cuda") -> None:
    """Wait for all the work that a device has been given."""
    gpu_named(str(device)).synchronize()


class Gpu:
    """There is one for each device, from `gpu_at`."""

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := _count()):
            raise CudaError(f"there is no device 'cuda:{ordinal}': this machine has {count}")
        self.ordinal, self.name, device = ordinal, f"cuda:{ordinal}", get("cuDeviceGet", ordinal)
        self.multiprocessors, major, minor = (
            get("cuDeviceGetAttribute", attribute, device) for attribute in (_MULTIPROCESSORS, _MAJOR, _MINOR)
        )
        self.architecture = 10 * major + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise CudaError(f"{self.name} has compute capability {major}.{minor}, and opscript needs 7.5 or later")
        self.context = get("cuDevicePrimaryCtxRetain", device)
        # By default the pool gives all its free memory back at each wait, and the next call takes 100 µs to get it.
        kept = ctypes.c_uint64(get("cuDeviceTotalMem_v2", device) // _KEPT_SHARE)
        call("cuMemPoolSetAttribute", get("cuDeviceGetDefaultMemPool", device), _RELEASE_THRESHOLD, ctypes.byref(kept))
        self.default_stream = Stream(self, LEGACY_STREAM)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            status_of("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def release(self, name: str, *arguments: object) -> None:
        """A call that gives something back. In a forked child, or after a fault, there is nothing left to give."""
        if not status_of("cuCtxPushCurrent_v2", self.context):
            status_of(name, *arguments)
            status_of("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def synchronize(self) -> None:
        with self.current():
            call("cuCtxSynchronize")

    def stream(self, handle: int, owner: object = None) -> Stream:
        if handle in (0, LEGACY_STREAM):
            return self.default_stream
        return Stream(self, handle, owner) if owner is not None else _lasting_stream(self, handle)


gpu_at = functools.cache(Gpu)


def is_in_use() -> bool:
    return gpu_at.cache_info().currsize > 0


def gpu_named(name: str) -> Gpu:
    """From "cuda" or "cuda:N"."""
    return gpu_at(int(name.partition(":")[2] or 0))


class Stream:
    """A queue of work on a device. `owner` is what must live for the handle to stay valid."""

    __slots__ = ("gpu", "handle", "owner", "words")

    def __init__(self, gpu: Gpu, handle: int, owner: object = None) -> None:
        self.gpu, self.handle, self.owner = gpu, handle, owner
        self.words = struct.pack("QQQ", handle, gpu.context, gpu.ordinal)  # for generated code

    def wait_for(self, other: Stream) -> None:
        """Have all later work on this stream follow the work that the other has now."""
        if other.handle != self.handle:
            event = Event(other)
            with self.gpu.current():
                call("cuStreamWaitEvent", self.handle, event.handle, 0)


_lasting_stream = functools.lru_cache(maxsize=256)(Stream)


class Event:
    """The end of the work that a stream has now."""

    handle = 0

    def __init__(self, stream: Stream) -> None:
        self._destroy = _library().cuEventDestroy_v2  # which the interpreter's shutdown must not take away
        with stream.gpu.current():
            self.handle = get("cuEventCreate", _WITHOUT_TIMING)
            self._word = ctypes.c_uint64(self.handle)
            call("cuEventRecord", self.handle, stream.handle)

    def is_reached(self) -> bool:
        return status_of("cuEventQuery", self.handle) != _NOT_READY

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self._word)
