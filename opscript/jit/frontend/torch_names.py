"""Names under `torch`, or under `opscript` in its place. torch is never imported: its objects are known by name."""

from __future__ import annotations

import inspect
import re
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import field

from opscript.errors import did_you_mean
from opscript.jit.frontend import callbacks, dispatch, python_objects, torch_intrinsics
from opscript.jit.frontend.items import Arguments, Item, Static
from opscript.jit.frontend.records import record
from opscript.ops.core import naming
from opscript.ops.core.registry import find_overloads, get_overloads
from opscript.ops.eager.frameworks import framework_of
from opscript.ops.eager.tensor import as_operand
from opscript.types import DEVICE, DTYPE, FLOAT, GENERATOR, INT, LAYOUT, MEMORY_FORMAT, TENSOR, Type, dtypes, tuple_of
from opscript.types.kinds import ATOMIC_TYPES
from opscript.types.values import MEMORY_FORMATS

if TYPE_CHECKING:
    from opscript.ir import Value
    from opscript.jit.frontend.builder import FunctionBuilder

PACKAGES = ("torch", "opscript")
_MODULES = (*naming.MODULES, "nn", "func", "jit", "ops", "functional", "nn.utils", "nn.utils.rnn")
_MODULES += ("_C", "compiler", "cuda", "onnx", "profiler")  # scripts only ask these how they are being run
_TYPES: dict[str, Type] = {
    **{f"{kind}Tensor": TENSOR for kind in ("", "Float", "Double", "Long", "Int", "Bool")},
    "dtype": DTYPE,
    "device": DEVICE,
    "layout": LAYOUT,
    "memory_format": MEMORY_FORMAT,
    "Generator": GENERATOR,
    "Size": tuple_of(INT),
    "SymInt": INT,
    "SymFloat": FLOAT,
}
_CONSTANTS: dict[str, tuple[object, Type | None]] = {
    **{name: (name, MEMORY_FORMAT) for name in MEMORY_FORMATS},
    **{name: (getattr(np, name), None) for name in ("pi", "e", "inf", "nan", "newaxis")},
    "strided": ("strided", LAYOUT),
}


_ABSENT_DTYPE = re.compile(r"complex32|chalf|float[48]_\w+|qu?int\d\w*|bits\d\w*|u?int[1-7]")


@record
class AbsentDType(Static):
    """One of torch's dtypes that no array has. A script can still compare with it."""

    name: str

    def __str__(self) -> str:
        return f"torch.{self.name}"


def in_torch(path: str, package: str = "torch") -> object:
    """What a loaded torch holds under a dotted name, or None. Nothing is imported or run to find it."""
    found: object = sys.modules.get(package)
    for name in path.split("."):
        found = None if found is None else inspect.getattr_static(found, name, None)
    return found


@record
class TorchName(Static):
    """A module, a type or a special function: `path` is what follows `torch.`."""

    path: str = ""
    is_torch: bool = field(default=False, eq=False)  # it was reached from torch itself, which is therefore loaded

    def __str__(self) -> str:
        return f"torch.{self.path}".rstrip(".")

    def child(self, name: str) -> TorchName:
        return TorchName(f"{self.path}.{name}".lstrip("."), self.is_torch)

    def resolved(self, b: FunctionBuilder) -> Item:
        """The operator, the constant or the module that has this name."""
        module, _, name = self.path.rpartition(".")
        return TorchName(module, self.is_torch).attribute(b, name) if name else self

    def as_type(self) -> Type | None:
        return _TYPES.get(self.path)

    def is_function(self) -> bool:
        return False

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        return (
            b.constant(np.ndarray, ATOMIC_TYPES["AnyClassType"])
            if self.path == "Tensor"
            else super().as_value(b, expected)
        )

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        child, parts = self.child(name), self.path.split(".")
        if parts[0] == "ops" and len(parts) == 2:
            try:
                return dispatch.OperatorName(get_overloads(f"{parts[1]}::{name}"))
            except AttributeError as error:
                if self.is_torch and (packet := getattr(getattr(in_torch("ops"), parts[1]), name, None)):
                    return callbacks.TorchOperator(packet)
                raise (b.unsupported if self.is_torch else b.error)(str(error)) from None
        if child.path in _MODULES or child.path in _TYPES or self.path == "ops":
            return child
        if child.path in torch_intrinsics.TORCH:
            return torch_intrinsics.TORCH[child.path]
        if child.path in _CONSTANTS:
            return b.constant(*_CONSTANTS[name])
        if child.path in dtypes.SPELLINGS or child.path in dtypes.ALIASES:
            return b.constant(dtypes.named(name))
        if _ABSENT_DTYPE.fullmatch(child.path):
            return AbsentDType(name)
        module = "" if self.path == "functional" else self.path
        if module in naming.MODULES and (overloads := naming.find_member(module, name)):
            return dispatch.OperatorName(overloads)
        has_python = self.is_torch or parts[0] == "nn"  # our own layers are scripted as torch's are
        if has_python and (found := in_torch(child.path, "torch" if self.is_torch else "opscript")) is not None:
            return python_objects.from_torch(b, found)
        hint = did_you_mean(name, naming.member_names(module)) if module in naming.MODULES else None
        raise b.error(f"{child} is not an operator that a script can use", hint)

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        if self.path in torch_intrinsics.TORCH:
            return torch_intrinsics.TORCH[self.path].call(b, arguments)
        constructor = self.path in _TYPES and naming.find_member(
            "", "FloatTensor" if self.path == "Tensor" else self.path
        )
        return dispatch.call_operator(b, constructor, arguments) if constructor else super().call(b, arguments)


def _package_of(thing: object) -> str | None:
    owner = getattr(thing, "__objclass__", thing)
    for module in (getattr(owner, "__module__", None), type(thing).__module__):
        if isinstance(module, str) and (package := module.partition(".")[0]) in PACKAGES:
            return package
    return None


def identify(thing: object) -> TorchName | None:
    """The public name of an object from either package, however it was imported."""
    if isinstance(thing, types.ModuleType):
        package, _, path = thing.__name__.partition(".")
        path = "ops" if path in ("ops", "_ops") else path
        return (
            TorchName(path, package == "torch")
            if package in PACKAGES and (path in _MODULES or path.startswith("ops."))
            else None
        )
    if isinstance(thing, Static) or not (package := _package_of(thing) or ""):
        return None
    name = getattr(thing, "__name__", "")
    for path in ("", *_MODULES):
        module = sys.modules.get(package if path == "Tensor" else f"{package}.{path}".rstrip("."))
        module = getattr(module, path, None) if path == "Tensor" else module
        for spelling in dict.fromkeys((name, name.partition("_")[2], name.replace("log_sigmoid", "logsigmoid"))):
            if spelling and module is not None and getattr(module, spelling, None) is thing:
                return TorchName(path, package == "torch").child(spelling)
    return None


def lift(b: FunctionBuilder, thing: Any) -> Item | None:
    """What an object from either package is in a script, unless it is data."""
    if qualified := _package_of(thing) == "torch" and getattr(thing, "_qualified_op_name", None):
        return TorchName(f"ops.{qualified.partition('::')[0]}").attribute(b, qualified.partition("::")[2])
    if packet := _package_of(thing) == "torch" and getattr(thing, "_overloadpacket", None):
        return b.attribute(lift(b, packet) or TorchName(), thing._overloadname)
    if type(thing) is in_torch("dtype"):
        return AbsentDType(str(thing).removeprefix("torch."))
    is_binding = isinstance(thing, types.BuiltinFunctionType) and _package_of(thing) == "torch"  # from `torch._C`
    if is_binding and (intrinsic := torch_intrinsics.TORCH.get(f"_C.{thing.__name__}")):
        return intrinsic
    if name := identify(thing):
        return name.resolved(b)
    overloads = find_overloads(f"aten::{thing.__name__}") if is_binding else None
    return None if overloads is None else dispatch.OperatorName(overloads)


def as_data(thing: Any) -> tuple[object, Type | None] | None:
    """The run-time value for a tensor, a dtype, a device... of either package, and its type if that does not show."""
    kinds = (cls.__name__ for cls in type(thing).__mro__ if cls.__module__.partition(".")[0] in PACKAGES)
    match kind := next(filter(_TYPES.__contains__, kinds), ""):
        case "Tensor":
            return framework.share(thing) if (framework := framework_of(thing)) else as_operand(thing), None
        case "dtype" if not _ABSENT_DTYPE.fullmatch(str(thing).removeprefix("torch.")):
            return dtypes.named(str(thing).removeprefix("torch.")), None
        case "Size":
            return tuple(thing), _TYPES[kind]
        case "device" | "layout" | "memory_format":
            return str(thing).removeprefix("torch."), _TYPES[kind]
    return None
