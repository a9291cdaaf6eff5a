"""One call whose arguments need converting: on the way in, and back again on the way out.

A list, dict, set or instance that holds something to convert is replaced by a twin for the length of
the call. Afterwards the twin's contents go back into the original, so the caller sees every write.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.cuda.driver import Stream, gpu_named
from opscript.jit.runtime.arguments import Parameters, may_hold_tensors
from opscript.jit.runtime.foreign import ForeignCalls
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.devices import names_a_gpu
from opscript.ops.eager.cuda_kinds import wrapper_like
from opscript.ops.eager.frameworks import Framework, framework_of
from opscript.ops.eager.tensor import Tensor, as_operand, wrap
from opscript.types import (
    ANY,
    DEVICE,
    DTYPE,
    GENERATOR,
    LAYOUT,
    MEMORY_FORMAT,
    TENSOR,
    Array,
    ArrayType,
    ClassType,
    GenericType,
    TensorType,
    TupleType,
    Type,
    contains,
    contains_ndarray,
    dict_of,
    dtypes,
    tuple_class,
)
from opscript.types.checking import Converter, WrongType, fits_tensor, leaf_classes
from opscript.types.containers import fields_of


class Marshaller(Converter):
    def __init__(self, parameters: Parameters, foreign: ForeignCalls) -> None:
        self.parameters, self.foreign = parameters, foreign
        self.given: list[Any] = []  # everything that the arguments hold
        self.framework: Framework | None = None  # whose tensors the caller gets
        self.wrap: Callable[[Array | CudaArray], object] | None = None
        self.inner: dict[int, Any] = {}  # by the id of the caller's object: what the graph gets for it
        self.outer: dict[int, tuple[Any, Any]] = {}  # by the id of the graph's object: it, and the caller's
        self.twins: list[tuple[Any, Any]] = []
        self.swapped: dict[int, tuple[Array, Array]] = {}  # big-endian arrays, with their native copies
        self.streams: list[Stream] = []  # of the tensors that lie on a GPU, and of the GPUs that are named

    def call(self, run: Function, arguments: Sequence[object]) -> object:
        parameters = self.parameters
        self.given = list(parameters.reachable(*arguments))
        if late := next(filter(None, map(parameters.late_override, self.given)), None):
            raise TypeError(f"{parameters.name}() was scripted before {late} was defined; script it after that class")
        self.framework = self.foreign.framework_for(self.given)
        if self.framework:
            self.wrap = self.framework.wrapper()
        elif any(isinstance(value, CudaArray) for value in self.given):  # native code converts these, and the result
            self.wrap = lambda array: array
        elif any(isinstance(value, Tensor) for value in self.given):
            self.wrap = wrap
        if self.framework and (autograd := self.foreign.autograd_for(self.framework, self.given)):
            return autograd.record(self, arguments)
        return self.foreign.call(lambda: self.convert_and_run(run, arguments), self.framework, self.given)

    def converted(self, arguments: Sequence[object]) -> list[Any]:
        parameters = self.parameters
        try:
            plain = list(map(self.convert, arguments, parameters.types, parameters.names))
        except WrongType as wrong:
            reason = wrong.reason or _mismatch(wrong)
            raise TypeError(f"{parameters.name}(): argument '{wrong.path}' {reason}") from None
        if conflict := parameters.size_conflict(*plain):
            raise TypeError(f"{parameters.name}(): argument {conflict}")
        return plain

    def convert_and_run(self, run: Function, arguments: Sequence[object]) -> object:
        parameters, plain = self.parameters, self.converted(arguments)
        if self.streams or self.foreign.uses_a_gpu:
            run = self.foreign.on_gpus[next(iter(self.streams), None)]
        written = self.foreign.written_arrays(plain) if self.framework or self.foreign.captured else []
        try:
            result = run(*plain)
        finally:
            for framework, array in written:
                framework.note_write(array)
            self.write_back()
        return self._leave_as(result, parameters.result)

    def _leave_as(self, value: object, type_: Type) -> object:
        """An ndarray stays one, unless the caller's tensors were themselves passed for ndarrays."""
        takes_tensors = any(contains(each, lambda part: part == TENSOR) for each in self.parameters.types)
        if not contains_ndarray(type_) or not takes_tensors:
            return self.leave(value)
        if isinstance(value, tuple) and isinstance(type_, TupleType):
            return _like(value, list(map(self._leave_as, value, type_.items)))
        return self.outer[id(value)][1] if isinstance(value, list | dict) and id(value) in self.outer else value

    def convert(self, value: object, type_: Type, path: str = "") -> Any:
        """The value as the graph takes it."""
        test = self.parameters.test(type_)
        if not (self.wrap and may_hold_tensors(type_)) and test(value):
            return self.inner.get(id(value), value)
        if isinstance(value, np.generic) and not isinstance(type_, TensorType) and test(value.item()):
            return value.item()
        return super().convert(value, type_, path)

    def convert_to_option(self, value: object, option: Type, path: str) -> object:
        known = dict(self.inner), list(self.twins)
        try:
            return self.convert(value, option, path)
        except WrongType:
            self.inner, self.twins = known
            raise

    def class_for(self, value: tuple[object, ...], type_: TupleType, path: str) -> Any:
        named = getattr(value, "_fields", None)
        if type_.fields is not None and named not in (None, tuple_class(type_)._fields):
            raise WrongType(path, type_, value)
        return type(value) if named is not None and isinstance(value, type_.cls or tuple) else tuple_class(type_)

    def convert_leaf(self, value: object, type_: Type, path: str) -> object:
        match type_:
            case ArrayType() if isinstance(value, np.matrix):
                raise WrongType(path, type_, value, "is a matrix, whose operators differ; pass np.asarray of it")
            case ArrayType() if isinstance(value, np.generic):
                return value
            case TensorType() if _is_tensor(value) or isinstance(value, np.generic):
                if fits_tensor(array := self._enter_tensor(value, path), type_):
                    return array
                raise WrongType(path, type_, array)
            case GenericType("Iterable" | "Iterator") if isinstance(value, Iterable):
                return self._enter_any(value, path)
            case ClassType(_, cls) if isinstance(value, cls or object):
                return self._enter_any(value, path)
            case _ if type_ is ANY:
                return self._enter_any(value, path)
            case _ if isinstance(value, tuple(leaf_classes(type_))):
                return value  # of a subclass, such as an IntEnum
            case _ if type_ is DEVICE and names_a_gpu(str(value)):
                self.streams.append(stream := gpu_named(str(value)).default_stream)
                return stream.gpu.name
            case _ if self.parameters.test(type_)(setting := _torch_setting(value, type_)):
                return setting
            case _ if type_ is GENERATOR and self.framework and (generator := self.framework.generator(value)):
                return generator
        raise WrongType(path, type_, value)

    def _enter_any(self, value: object, path: str) -> object:
        if _is_tensor(value):
            return self._enter_tensor(value, path)
        if isinstance(value, tuple):
            return _like(value, self.convert_items(value, itertools.repeat(ANY), path))
        if isinstance(value, list | set):
            return self.rebuild(value, lambda: self.convert_items(value, itertools.repeat(ANY), path))
        if isinstance(value, dict):
            return super().convert(value, dict_of(ANY, ANY), path)
        if isinstance(value, self.parameters.classes):
            fields = fields_of(value).items()
            return self.rebuild(
                value, lambda: {name: self.convert(each, ANY, f"{path}.{name}") for name, each in fields}
            )
        return value

    def rebuild(self, original: object, contents: Callable[[], Any]) -> object:
        if id(original) not in self.inner:
            twin = self.inner[id(original)] = _blank(original)
            self.outer[id(twin)] = twin, original
            self.twins.append((twin, original))
            _fill(twin, contents())
        return self.inner[id(original)]

    def _enter_tensor(self, value: object, path: str) -> Any:
        if id(value) not in self.inner:
            try:
                array = _shared(value)
            except (TypeError, BufferError, RuntimeError) as error:
                raise WrongType(path, TensorType(), value, f"cannot be used: {error}") from None
            if isinstance(array, CudaArray):
                self.streams.insert(0, array.stream)
                self.wrap = self.wrap or wrapper_like(value)
            elif not array.dtype.isnative:
                array = self._native(array)
            self.inner[id(value)] = array
            self.outer[id(array)] = array, value
        return self.inner[id(value)]

    def _native(self, array: Array) -> Array:
        """A copy in this machine's byte order. Views of one array stay views of one copy."""
        base = array.base if isinstance(array.base, np.ndarray) else array
        given = (as_operand(each) if isinstance(each, Tensor) else each for each in self.given)
        sharing = sum(each is base or each.base is base for each in given if isinstance(each, np.ndarray))
        whole = base if sharing > 1 and base.dtype == array.dtype and base.flags.forc else array
        if id(whole) not in self.swapped:
            self.swapped[id(whole)] = whole, whole.astype(whole.dtype.newbyteorder("="))
        copied = self.swapped[id(whole)][1]
        offset = array.ctypes.data - whole.ctypes.data
        view = copied.view() if whole is array else np.ndarray(array.shape, copied.dtype, copied, offset, array.strides)
        view.flags.writeable = array.flags.writeable
        return view

    def write_back(self) -> None:
        for original, copied in self.swapped.values():
            if original.flags.writeable and (written := copied.astype(original.dtype)).tobytes() != original.tobytes():
                original[...] = written
        for twin, original in self.twins:
            contents, before = _map_contents(self._restore, twin), _map_contents(lambda item: item, original)
            if _identities(contents) != _identities(before):  # another thread may be reading an unchanged one
                _fill(original, contents)

    def _restore(self, item: object) -> object:
        return self.outer[id(item)][1] if id(item) in self.outer else self.leave(item)

    def leave(self, value: Any) -> Any:
        """The value as the caller gets it."""
        known = self.outer.get(id(value))
        if type(value) in (np.ndarray, CudaArray):
            if known and isinstance(known[1], Tensor) and not self.framework:
                return known[1]
            if not self.wrap and type(value) is np.ndarray:
                return value
            self.outer[id(value)] = value, (wrapped := (self.wrap or wrap)(value))
            return wrapped
        if known:
            return known[1]
        if self.framework and isinstance(value, np.dtype):
            return self.framework.wrap_dtype(value)
        if isinstance(value, tuple):
            return _like(value, list(map(self.leave, value)))
        if not isinstance(value, (list, set, dict, *self.parameters.classes)):
            return value
        parts = self.parameters.reachable(value)
        if not any(
            self.wrap if type(part) is np.ndarray else type(part) is CudaArray or id(part) in self.outer
            for part in parts
        ):
            return value
        self.outer[id(value)] = (
            value,
            (copied := _blank(value)),
        )  # the value itself may be a global that the graph keeps
        _fill(copied, _map_contents(self.leave, value))
        return copied


def _shared(tensor: object) -> Array | CudaArray:
    if framework := framework_of(tensor):
        return framework.share(tensor)  # `ForeignCalls` has seen to its gradient
    return np.asarray(tensor) if isinstance(tensor, np.generic) else as_operand(tensor)


def _is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | CudaArray) or hasattr(type(value), "__dlpack__")


def _mismatch(wrong: WrongType) -> str:
    found = wrong.found
    if isinstance(found, np.ndarray | CudaArray) and isinstance(wrong.expected, TensorType):
        return f"must be {wrong.expected}, not a {found.dtype} tensor of shape {list(found.shape)}"
    return f"must be {wrong.expected}, not " + (
        f"a tuple of {len(found)}" if type(found) is tuple else type(found).__name__
    )


def _torch_setting(value: object, type_: Type) -> Any:
    """A dtype, device, layout or memory format, from the other ways to spell one."""
    if type_ not in (DTYPE, DEVICE, LAYOUT, MEMORY_FORMAT):
        return value  # printing it could take long, and this may be only one option of a union
    name = str(value).removeprefix("torch.")
    if type_ is DTYPE and isinstance(value, type) and (issubclass(value, np.generic) or value in dtypes.OF_NUMBER):
        return np.dtype(value)
    if type_ is DTYPE and not isinstance(value, str) and name in dtypes.SPELLINGS:
        return dtypes.named(name)
    return value if type_ is DTYPE else name


def _like(original: tuple[object, ...], items: list[Any]) -> object:
    if all(new is old for new, old in zip(items, original)):
        return original
    return tuple.__new__(type(original) if hasattr(original, "_fields") else tuple, items)


def _blank(original: object) -> object:
    return copy.copy(original) if isinstance(original, list | set | dict) else object.__new__(type(original))


def _map_contents(change: Callable[[Any], Any], holder: object) -> object:
    if isinstance(holder, list | set):
        return list(map(change, holder))
    entries = holder if isinstance(holder, dict) else fields_of(holder)
    return {change(key): change(item) for key, item in entries.items()}


def _identities(contents: Any) -> list[int]:
    return list(map(id, [*contents, *contents.values()] if isinstance(contents, dict) else contents))


def _fill(holder: Any, contents: Any) -> None:
    if isinstance(holder, list):
        holder[:] = contents
    elif isinstance(holder, set | dict):
        holder.clear()
        holder.update(contents)
    else:
        for name in fields_of(holder).keys() - contents.keys():
            object.__delattr__(holder, name)
        for name, item in contents.items():
            object.__setattr__(holder, name, item)
