"""What differs for torch's tensors on a GPU: they have a stream, and come back through DLPack."""

from __future__ import annotations

from opscript.cuda import driver
from opscript.cuda.arrays import CudaArray
from opscript.cuda.driver import Stream
from opscript.interop.torch.live import TorchObject, torch
from opscript.ops.eager import cuda_exchange
from opscript.ops.eager.tensor import wrap


def _current_stream(ordinal: int) -> Stream:
    return driver.gpu_at(ordinal).stream(torch._C._cuda_getCurrentRawStream(ordinal))


def stream_of(tensor: TorchObject) -> Stream | None:
    """None for a tensor on the CPU."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda or torch.version.hip:
        raise TypeError(f"it is on the device '{tensor.device}'; move it with .cpu()")
    return _current_stream(tensor.get_device())


def from_array(array: CudaArray) -> TorchObject:
    """torch has neither read-only tensors nor negative strides, so those are copied."""
    if not array.flags.writeable or min(array.layout.strides, default=0) < 0:
        array = wrap(array).clone()._array
    return torch.from_dlpack(cuda_exchange.export_array(array, _current_stream(array.stream.gpu.ordinal).handle))
