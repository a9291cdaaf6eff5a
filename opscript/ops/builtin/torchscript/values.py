"""Numbers, text and lists of sizes, as TorchScript treats them."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.python.declaring import declare
from opscript.ops.core.declare import composite
from opscript.ops.core.registry import find_operator
from opscript.ops.core.rules import known
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import Staged, Undecided
from opscript.schema import parse_type
from opscript.types import GenericType, TupleType, Type, UnionType, dtypes, is_subtype, type_of


def _declare_ieee(name: str, signature: str, function: Callable[..., Any]) -> None:
    """Where Python's `math` raises, C's gives an infinity or a NaN."""
    quiet = np.errstate(all="ignore")(function)
    declare(f"torchscript::{name}", lambda *numbers: float(quiet(*map(float, numbers))), default=signature)


for _name in ["log", "log10", "log1p", "exp", "expm1", "acos", "asin", "acosh", "atanh", "sinh", "cosh"]:
    _declare_ieee(_name, "(Scalar a) -> float", getattr(np, _name))
_declare_ieee("fmod", "(Scalar a, Scalar b) -> float", np.fmod)
_declare_ieee("pow", "(float a, float b) -> float", np.power)
_declare_ieee("round", "(Scalar a) -> float", np.rint)
declare(
    "torchscript::__round_to_zero_floordiv",
    lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    default="(int a, int b) -> int",
)


def text_of(value: Any) -> str:
    """What TorchScript prints for a value."""
    match value:
        case Staged():
            raise Undecided("text made from a run-time value")
        case float() if math.isfinite(value):
            return f"{value:.0f}." if value.is_integer() and abs(value) < 1e10 else f"{value:.17g}"
        case list():
            return f"[{', '.join(map(text_of, value))}]"
        case tuple():
            return f"({', '.join(map(text_of, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{text_of(key)}: {text_of(item)}" for key, item in value.items()) + "}"
    return str(find_operator("py::str").kernel(value))


# These are composites so that compiling can run them: torch.nn builds and tests many messages to choose its fast path.
@composite("torchscript::format(str self, ...) -> str")
def format_(text: str, *values: Any) -> str:
    """Only `{}` is a field, and values may be left over."""
    text = known(text)
    if text.count("{}") > len(values):
        raise RuntimeError(f"too few arguments for the format string {text!r}")
    texts = map(text_of, values)
    return re.sub(r"\{\}", lambda _: next(texts), text)


@composite("torchscript::len(str text) -> int")
def length(text: str) -> int:
    return len(text)


@composite("torchscript::any(bool[] items) -> bool")
def any_(items: list[Any]) -> Any:
    return functools.reduce(operator.or_, items, False)


@composite("torchscript::all(bool[] items) -> bool")
def all_(items: list[Any]) -> Any:
    return functools.reduce(operator.and_, items, True)


declare("torchscript::str", text_of, default="(Any value) -> str")
declare("torchscript::percentFormat", lambda text, *values: text % values, default="(str self, ...) -> str")


@composite(
    "torchscript::_infer_size(int[] a, int[] b) -> int[]", "torchscript::broadcast_shapes(int[] a, int[] b) -> int[]"
)
def infer_size(a: list[int], b: list[int]) -> list[int]:
    return broadcast_shapes(a, b)


def _is_instance(value: Any, type_: Type) -> bool:
    match type_, value:
        case TupleType(items), tuple():
            return len(value) == len(items) and all(map(_is_instance, value, items))
        case GenericType("List", (item,)), list():
            return all(_is_instance(each, item) for each in value)
        case GenericType("Dict", (key, item)), dict():
            return all(_is_instance(name, key) and _is_instance(each, item) for name, each in value.items())
        case UnionType(options), _:
            return any(_is_instance(value, option) for option in options)
    return is_subtype(type_of(value), type_)


def _submodule(container: Any, key: int | str) -> Any:
    children = dict(type(container).named_children(container))
    return children[key] if isinstance(key, str) else list(children.values())[key]


def _number_to_tensor(number: Any) -> Any:
    return np.array(number, dtypes.INT64 if type(number) is int else None)


declare(
    "torchscript::isinstance",
    lambda value, text: _is_instance(value, parse_type(text)),
    default="(Any value, str type) -> bool",
)
declare("prim::ModuleContainerIndex", _submodule, default="(Any self, Union(int, str) key) -> Any")
declare("prim::NumToTensor", _number_to_tensor, default="(Scalar a) -> Tensor")
declare("prim::index", lambda _: None, default="(Device self) -> int?")
