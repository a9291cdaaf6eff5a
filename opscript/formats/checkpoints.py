"""Files of weights with no code: what `torch.save` writes, in both its formats, and safetensors."""

from __future__ import annotations

import io
import operator
import struct
import sys
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from opscript.cuda.arrays import to_device
from opscript.errors import FormatError
from opscript.formats.archive import Archive, damaged, expecting
from opscript.formats.pickles import Machine
from opscript.formats.tensors import TorchTensors, quantized
from opscript.ops.core.devices import CPU
from opscript.ops.eager.parameter import Parameter
from opscript.ops.eager.tensor import Size, Tensor, wrap
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType
from opscript.types.memory import new_block

_SAFETENSORS_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_SAFETENSORS_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_SAFETENSORS_DTYPES |= {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class _CheckpointMachine(Machine):
    """Its tensors are Tensors, and a state dict keeps the versions of its layers."""

    def __init__(self, tensors: TorchTensors, device: str) -> None:
        super().__init__(tensors, "data")
        self.device = device
        to_device(np.empty(0), device)  # a device that is not there is no fault of the file's

    def _step(self, opcode: str, argument: object) -> None:
        try:
            super()._step(opcode, argument)
        except MemoryError:
            raise
        except RuntimeError as error:  # a Tensor stands where a number or a flag should
            raise ValueError(error) from error

    def _global(self, name: str) -> object:
        if name.startswith("torch._utils._rebuild_parameter"):
            return lambda tensor, requires_grad, *_: Parameter(
                tensor, bool(requires_grad) and tensor.is_floating_point()
            )
        if name == "torch._utils._rebuild_qtensor":
            raise quantized("a checkpoint")
        if not (name.startswith(("torch.", "builtins.", "__builtin__.", "collections.")) and ".modules." not in name):
            raise FormatError(
                f"the file is a torch.save checkpoint with the Python object {name[:200]!r}, which loading may not use",
                help="save the model's state_dict(), or script the model and save that",
            )
        return {"collections.OrderedDict": self._ordered_dict, "torch.Size": Size}.get(name) or super()._global(name)

    def _ordered_dict(self, pairs: Any = ()) -> OrderedDict[object, object]:
        self._set_items(made := OrderedDict[object, object](), [each for pair in pairs for each in pair])
        return made

    def _build(self, target: Any, state: Any) -> None:
        if type(target) is not OrderedDict:
            raise TypeError("only a state dict has attributes")
        vars(target)["_metadata"] = state.get("_metadata", {})

    def _tensor(self, *arguments: Any) -> Any:
        return wrap(to_device(super()._tensor(*arguments), self.device))


def read_checkpoint(archive: Archive, device: str) -> object:
    with expecting("data.pkl"):
        return _CheckpointMachine(TorchTensors(archive), device).run(archive.read("data.pkl"))


class _LegacyTensors(TorchTensors):
    """The storages follow the pickle, which says how large each is."""

    def __init__(self, size: int) -> None:
        self.unclaimed, self.storages = size, dict[str, tuple[Array, DType]]()

    def declare(self, member: str, dtype: DType, count: int) -> None:
        if member not in self.storages:
            size = operator.index(count) * dtype.itemsize
            if not 0 <= size <= self.unclaimed:
                raise damaged("its tensors claim more bytes than it has")
            self.unclaimed -= size
            self.storages[member] = new_block(size), dtype

    def storage(self, member: str, dtype: DType) -> Array:
        return self.storages[member][0]

    def fill(self, stream: Any, keys: list[str]) -> None:
        if sorted(members := [f"data/{key}" for key in keys]) != sorted(self.storages):
            raise damaged("its list of storages is not that of its tensors")
        for memory, dtype in map(self.storages.__getitem__, members):
            if (
                stream.read(8) != struct.pack("<q", memory.size // dtype.itemsize)
                or stream.readinto(memory) != memory.size
            ):
                raise damaged("a storage is cut short, or has another size than its tensors say")
            if sys.byteorder == "big":
                memory.view(f"u{dtypes.to_real(dtype).itemsize}").byteswap(inplace=True)


def read_legacy_checkpoint(stream: IO[bytes], device: str) -> object:
    """Three pickles about the file, the saved object, the keys of its storages, then each storage."""
    tensors = _LegacyTensors(stream.seek(0, io.SEEK_END))
    stream.seek(0)
    with expecting("the checkpoint"):
        starts, keys = [], []
        for _ in range(5):
            starts.append(stream.tell())
            keys = _CheckpointMachine(tensors, CPU).run(stream)
        tensors.fill(stream, keys)
        stream.seek(starts[3])  # only now do the tensors have values, which placing one may copy
        return _CheckpointMachine(tensors, device).run(stream)


def read_safetensors(data: bytes, device: str) -> dict[str, Tensor]:
    try:
        import safetensors
    except ImportError:
        raise ImportError("loading a safetensors file needs: pip install 'opscript[safetensors]'") from None
    try:
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise damaged(str(error)) from None
    tensors = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise FormatError(f"the tensor {name!r} has the dtype {entry['dtype']}, which opscript lacks")
        with expecting(f"the tensor {name!r}"):
            dtype = dtypes.named(_SAFETENSORS_DTYPES[entry["dtype"]])
            tensors[name] = wrap(to_device(np.frombuffer(entry["data"], dtype).reshape(entry["shape"]), device))
    return tensors
