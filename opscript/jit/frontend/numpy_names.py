"""NumPy's functions, and the attributes of its arrays, as `numpy::` operators."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opscript.errors import did_you_mean
from opscript.ir import Value
from opscript.jit.frontend import constants, dispatch, handlers, intrinsics, python_objects, sequences
from opscript.jit.frontend.items import Arguments, Intrinsic, Item, Partial, Spread, Static
from opscript.jit.frontend.records import record
from opscript.ops.core.registry import find_overloads
from opscript.types import NDARRAY, TENSOR, Type, contains, dtypes

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_MODULES = ("", "linalg", "fft", "random", "lib.stride_tricks")
_INDEXED = ("mgrid", "ogrid", "r_", "c_", "s_")
# Their operators take in one tuple what NumPy takes by position.
_STARRED = {"meshgrid", "ix_", "einsum", "gradient", "result_type", "broadcast_arrays", "broadcast_shapes"}
_STARRED |= {"random.rand", "random.randn"}
_TAKE_TENSORS = ("array", "asarray", "ascontiguousarray")
# The methods that are the function of their name, and the others that are some function.
_FUNCTIONS = {name: name for name in ("all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "clip")}
_FUNCTIONS |= {name: name for name in ("cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod")}
_FUNCTIONS |= {name: name for name in ("put", "ravel", "repeat", "round", "searchsorted", "squeeze", "std", "sum")}
_FUNCTIONS |= {name: name for name in ("swapaxes", "take", "trace", "var", "reshape", "transpose")}
_FUNCTIONS |= {"conj": "conjugate", "conjugate": "conjugate"}
_SPREAD_SHAPE = ("reshape", "transpose")  # as methods, they also take their ints one by one
_UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")
_LIMITS = {
    "finfo": ("eps", "epsneg", "max", "min", "tiny", "smallest_normal", "smallest_subnormal", "resolution"),
    "iinfo": ("max", "min", "bits"),
}


def _operator_name(path: str) -> str:
    return f"numpy::{path.replace('.', '_')}"


def path_of(thing: object) -> str | None:
    """The public name of one of NumPy's functions or classes, less `numpy.`, however it was imported."""
    if type(thing).__module__.startswith("numpy"):
        if found := next((name for name in _INDEXED if getattr(np, name) is thing), None):
            return found
    if not callable(thing) or not isinstance(name := getattr(thing, "__name__", None), str):
        return None
    for module in _MODULES:
        if vars(sys.modules.get(f"numpy.{module}".rstrip("."), np)).get(name) is thing:
            return f"{module}.{name}".lstrip(".")
    return None


def scalar_dtype(thing: object) -> dtypes.DType | None:
    """The dtype that a class such as `np.float32` stands for."""
    is_concrete = isinstance(thing, type) and thing in np.sctypeDict.values()
    return np.dtype(thing) if isinstance(thing, type) and is_concrete and np.dtype(thing).kind in "biufc" else None


def _argument(b: FunctionBuilder, item: Item, path: str) -> Value:
    if isinstance(item, Spread):
        raise b.unsupported(f"cannot tell which parameters of np.{path} a starred list fills", "unpack it first")
    if isinstance(item, python_objects.PythonObject) and item.object in (bool, int, float, complex):
        return b.constant(np.dtype(item.object))
    value = b.value(item)
    if path not in _TAKE_TENSORS and contains(value.type, lambda part: part == TENSOR):
        raise b.error(f"np.{path} takes arrays, not tensors", "call .numpy() first, or annotate it as np.ndarray")
    return value


def _gathered(b: FunctionBuilder, items: Sequence[Item], path: str) -> Value:
    if any(isinstance(item, Spread) for item in items):
        return b.operator("py::tuple", sequences.concatenate(b, items))
    return b.make_tuple([_argument(b, item, path) for item in items])


@record
class Function(Static):
    path: str

    def __str__(self) -> str:
        return f"np.{self.path}"

    def is_function(self) -> bool:
        return self.path not in _INDEXED

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if name not in _UFUNC_METHODS or not isinstance(ufunc := getattr(np, self.path, None), np.ufunc):
            return super().attribute(b, name)
        if ufunc.signature or ufunc.nout > 1:
            return super().attribute(b, name)
        return _UfuncMethod(self.path, name)

    def subscript(self, b: FunctionBuilder, index: Item) -> Item:
        if self.path not in _INDEXED:
            raise b.error(f"{self} cannot be indexed")
        return index if self.path == "s_" else Function(f"{self.path}.getitem").call(b, Arguments([index]))

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        positional, path = arguments.positional, self.path
        if path == "errstate":
            return _error_state(b, arguments)
        if path in _LIMITS and len(positional) == 1:
            return _Limits(path, _argument(b, positional[0], path))
        if (overloads := find_overloads(_operator_name(path))) is None:
            raise b.unsupported(f"{self} cannot be called in a script", "call it from an @opscript.jit.ignore function")
        if path in _STARRED or (path == "ndindex" and len(positional) > 1):
            positional = [_gathered(b, positional, path)]
        values: list[Item] = [_argument(b, item, path) for item in positional]
        keywords: dict[str, Item] = {name: _argument(b, item, path) for name, item in arguments.keywords.items()}
        return dispatch.call_operator(b, overloads, Arguments(values, keywords))


def _error_state(b: FunctionBuilder, arguments: Arguments) -> Item:
    """Scripts give no warnings about floating-point errors, so there are none to silence."""
    if arguments.positional or any(constants.evaluated(each) != "ignore" for each in arguments.keywords.values()):
        raise b.unsupported("in a script, np.errstate can only ignore errors", "test the result with np.isfinite")
    return handlers.Inert()


@record
class _UfuncMethod(Static):
    ufunc: str
    name: str

    def __str__(self) -> str:
        return f"np.{self.ufunc}.{self.name}"

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        positional = list(arguments.positional)
        positional.insert(int(self.name == "at"), b.constant(self.ufunc))  # what is written comes first
        return Function(f"ufunc.{self.name}").call(b, Arguments(positional, arguments.keywords))


@record
class _Holder(Static):
    """One of NumPy's objects that is only a way to ask about a value."""

    kind: str
    value: Value

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return (_Holder, self.kind), (self.value,)

    def with_parts(self, parts: Sequence[Item]) -> Static:
        assert isinstance(parts[0], Value)
        return type(self)(self.kind, parts[0])

    def __str__(self) -> str:
        return f"NumPy's {self.kind}"


class _Limits(_Holder):
    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if name not in _LIMITS[self.kind]:
            return super().attribute(b, name)
        return b.operator(f"numpy::{self.kind}_get", self.value, b.constant(name))


class _Flags(_Holder):
    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if name not in ("c_contiguous", "f_contiguous", "contiguous", "writeable", "aligned"):
            return super().attribute(b, name)
        return b.operator("numpy::ndarray_flag", self.value, b.constant(name))


class Flat(_Holder):
    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        return b.operator("numpy::flat_iterate", self.value)

    def subscript(self, b: FunctionBuilder, index: Item) -> Item:
        return b.operator("numpy::flat_getitem", self.value, index)

    def store_item(self, b: FunctionBuilder, index: Item, item: Item) -> None:
        b.operator("numpy::flat_setitem", self.value, index, item)


def call_class(b: FunctionBuilder, cls: object, arguments: Arguments) -> Item | None:
    """A call of `np.float32`, `np.ndarray` or another of NumPy's classes."""
    if (dtype := scalar_dtype(cls)) is not None:
        return Partial(Function("scalar"), (b.constant(dtype),)).call(b, arguments)
    return Function(path).call(b, arguments) if (path := path_of(cls)) else None


@functools.cache
def _with_spread_shape(name: str) -> Intrinsic:
    def method(b: FunctionBuilder, arguments: Arguments) -> Item:
        owner, *sizes = arguments.positional
        if len(sizes) > 1 or any(isinstance(each, Spread) for each in sizes):
            sizes = [_gathered(b, sizes, name)]
        return Function(name).call(b, Arguments([owner, *sizes], arguments.keywords))

    method.__name__ = name
    return Intrinsic(method)


def _tolist(b: FunctionBuilder, arguments: Arguments) -> Item:
    return intrinsics.listed(b, b.value(Function("ndarray.tolist").call(b, arguments)), arguments.expected)


def attribute(b: FunctionBuilder, owner: Value, name: str) -> Item:
    """Of an ndarray."""
    is_property = inspect.isdatadescriptor(getattr(np.ndarray, name, None))
    if is_property and find_overloads(getter := f"numpy::ndarray_get_{name}"):
        return b.operator(getter, owner)
    if name in ("flat", "flags"):
        return (Flat if name == "flat" else _Flags)(name, owner)
    if name == "tolist":
        return Partial(Intrinsic(_tolist), (owner,))
    if name in _FUNCTIONS:
        return Partial(_with_spread_shape(name) if name in _SPREAD_SHAPE else Function(_FUNCTIONS[name]), (owner,))
    if not hasattr(np.ndarray, name):
        hint = did_you_mean(name, [each for each in dir(np.ndarray) if not each.startswith("_")])
        is_tensors = find_overloads(f"aten::{name}") is not None
        raise b.error(
            f"ndarray has no attribute '{name}'", "to make it a tensor, annotate it as one" if is_tensors else hint
        )
    if find_overloads(f"numpy::ndarray_{name}") is None:
        raise b.unsupported(f"a script cannot use an ndarray's '{name}'")
    return Partial(Function(f"ndarray.{name}"), (owner,))


def other_attribute(b: FunctionBuilder, owner: Value, namespace: str | None, name: str) -> Item | None:
    """What NumPy gives a dtype or a generator."""
    if namespace == "dtype" and name == "type":
        return _ScalarClass("dtype.type", owner)
    if namespace == "dtype" and find_overloads(getter := f"numpy::dtype_get_{name}"):
        return b.operator(getter, owner)
    if namespace == "generator" and find_overloads(f"numpy::Generator_{name}"):
        return Partial(Function(f"Generator.{name}"), (owner,))
    return None


class _ScalarClass(_Holder):
    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        return self.value

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return Partial(Function("scalar"), (self.value,)).call(b, arguments)


def constant(b: FunctionBuilder, thing: object) -> Value | None:
    """An array or a scalar that a function of NumPy's refers to. An array is shared, not copied."""
    if type(thing) is np.ndarray:
        return b.constant(thing, NDARRAY)
    if isinstance(thing, np.generic) and scalar_dtype(type(thing)) is not None:
        return b.operator("numpy::scalar", b.constant(thing.dtype), b.constant(thing.item()))
    return None
