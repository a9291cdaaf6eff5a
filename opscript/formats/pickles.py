"""The pickles inside torch's files, read by a machine that can only build data.

Python's own unpickler would serve with `find_class` overridden, but it allocates as much memory as a
memo index asks for, and lets BUILD set attributes on whatever is on the stack.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from attrs import define

from opscript.errors import FormatError
from opscript.formats.archive import Archive, expecting
from opscript.formats.tensors import TorchTensors, sparse
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType
from opscript.types.quantization import ChannelQuantization, Quantization


@define(eq=False)
class PickledObject:
    """An instance of one of the archive's classes: a dict of attributes, or what `__setstate__` takes."""

    class_name: str
    state: Any = None


@define(frozen=True)
class PickledEnum:
    class_name: str
    value: int | float | str


@define(frozen=True)
class _ArchiveClass:
    name: str


class _Storage(NamedTuple):
    member: str
    dtype: DType


def _first(value: object, *_: object) -> object:
    return value


def _key(value: object) -> Any:
    """Hashing a tuple recurses in C with no limit, so only keys without parts get that far."""
    if not isinstance(value, int | float | complex | str | PickledEnum | None):
        raise FormatError(f"a dict with keys of type {type(value).__name__} is not supported")
    return value


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": lambda: {},
    "builtins.complex": lambda real, imag: complex(float(real), float(imag)),
    "torch.device": lambda *_: "cpu",
    "torch._utils._rebuild_parameter": _first,
    # A tensor with attributes, as an nn.Buffer is. The attributes are dropped.
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    **dict.fromkeys(("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"), _first),
    **dict.fromkeys(("torch.Size", "__builtin__.set", "__builtin__.frozenset"), _first),
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{item}list": _first for item in ("int", "double", "bool", "tensor")},
}
_STORAGES = {f"torch.{spelling}Storage": name for name, (spelling, _) in dtypes.SPELLINGS.items()}
_STORAGES |= {spelling.replace("torch.", "torch.cuda."): name for spelling, name in _STORAGES.items()}
_STORAGES["torch.storage.UntypedStorage"] = "uint8"
_STORAGES |= {"torch.QInt8Storage": "int8", "torch.QUInt8Storage": "uint8", "torch.QInt32Storage": "int32"}
_FUNCTIONS |= dict.fromkeys(
    ("torch.per_tensor_affine", "torch.per_channel_affine", "torch.per_channel_affine_float_qparams"), _first
)
_PACKED_WEIGHTS = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")
_SINGLETONS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_pickle(archive: Archive, name: str) -> Any:
    """The value in `<name>.pkl`, whose tensors have their storages in the folder `<name>/`."""
    with expecting(f"{name}.pkl"):
        return Machine(TorchTensors(archive), name).run(archive.read(f"{name}.pkl"))


class Machine:
    def __init__(self, tensors: TorchTensors, folder: str) -> None:
        self.tensors, self.folder = tensors, folder
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, object] = {}

    def run(self, data: bytes | IO[bytes]) -> Any:
        for opcode, argument, _ in pickletools.genops(data):
            self._step(opcode.name, argument)
        (result,) = self.stack
        return result

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "BINUNICODE":
                stack.append(argument)
            case "SHORT_BINUNICODE" | "SHORT_BINSTRING" | "BINSTRING" | "SHORT_BINBYTES" | "BINBYTES":
                stack.append(argument)  # from Python 2, or from a later protocol than torch's own
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "STACK_GLOBAL":
                stack.append(self._global(".".join(self._take(2))))
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_SINGLETONS[opcode])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                self._set_items(stack[-1], items)
            case "GLOBAL":
                stack.append(self._global(argument.replace(" ", ".")))
            case "REDUCE":
                function, arguments = self._take(2)
                if isinstance(function, _ArchiveClass):  # an enum's value comes bare, not in a tuple
                    stack.append(PickledEnum(function.name, _key(arguments)))
                else:
                    stack.append(function(*tuple.__iter__(arguments)))
            case "NEWOBJ":
                stack.append(PickledObject(self._take(2)[0].name))
            case "BUILD":
                state = stack.pop()
                self._build(stack[-1], state)
            case "BINPERSID":
                _, dtype, key, _, count, *view = stack.pop()
                if any(view):
                    raise FormatError("the file has views of storages, which torch stopped writing in version 0.4")
                stack.append(storage := _Storage(f"{self.folder}/" + key, dtypes.named(dtype.name)))
                self.tensors.declare(*storage, count)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"torch does not write the instruction {opcode}")

    def _set_items(self, table: object, items: list[object]) -> None:
        if not isinstance(table, dict):
            raise TypeError(f"a {type(table).__name__} has no keys")
        table.update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def _build(self, target: Any, state: Any) -> None:
        if not isinstance(target, dict):  # a state dict has `_metadata`, which a model has no use for
            target.state = state

    def _take(self, count: int | None) -> list[Any]:
        """Pop so many items, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError("the stack is empty")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _global(self, name: str) -> object:
        if name == "torch._utils._rebuild_qtensor":
            return self._quantized_tensor
        if name.startswith("__torch__.torch.classes.") and not name.startswith(_PACKED_WEIGHTS):
            raise FormatError(f"the model holds an object of the C++ class {name}, which only torch can build")
        if name.startswith("__torch__."):
            return _ArchiveClass(name)
        if name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return self._tensor
        if name == "torch._utils._rebuild_tensor_v3":
            return self._tensor_of_dtype
        if name.startswith("torch.") and name.removeprefix("torch.") in dtypes.SPELLINGS:
            return dtypes.named(name.removeprefix("torch."))
        if name in _STORAGES:
            return dtypes.named(_STORAGES[name])
        if name.startswith("torch.QUInt"):
            raise FormatError("the model is quantized to fewer than 8 bits", help="quantize it to quint8 or qint8")
        if "sparse" in name:
            raise sparse()
        if name not in _FUNCTIONS:
            raise FormatError(f"the file asks for the Python object {name[:200]!r}, which loading may not use")
        return _FUNCTIONS[name]

    def _tensor(
        self, storage: _Storage, offset: int, shape: Sequence[int], strides: Sequence[int], *rest: Any
    ) -> Array:
        tensor = self.tensors.view(storage.member, storage.dtype, offset, shape, strides)
        lazily = dict(rest[2] or {}) if len(rest) > 2 else {}
        if lazily and tensor.nbytes > self.tensors.storage(*storage).size:  # it is copied
            raise FormatError("the model holds an expanded tensor that is lazily conjugated or negated")
        tensor = tensor.conj() if lazily.get("conj") else tensor
        return np.negative(tensor, out=np.empty_like(tensor)) if lazily.get("neg") else tensor

    def _quantized_tensor(self, storage: _Storage, *rest: Any) -> Array:
        levels, (_, scale, zero_point, *axis) = self.tensors.view(*storage, *rest[:3]), rest[3]
        if not axis:
            return levels.view(Quantization(levels.dtype, scale, zero_point).dtype)
        scales, zero_points = np.asarray(scale, float).tolist(), np.asarray(zero_point).tolist()
        if not len(scales) == len(zero_points) == levels.shape[axis[0]]:
            raise ValueError("a quantized tensor does not have a scale for each channel")
        return levels.view(ChannelQuantization(levels.dtype, scales, zero_points, axis[0]).dtype)

    def _tensor_of_dtype(self, storage: _Storage, *rest: Any) -> Array:
        """The newer dtypes have no class of storage, and come after the other arguments."""
        return self._tensor(storage._replace(dtype=dtypes.named(rest[5].name)), *rest[:5], *rest[6:])
