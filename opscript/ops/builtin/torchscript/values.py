"""Text and containers, as TorchScript treats them."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.python.declaring import SHARES, declare
from opscript.ops.core.declare import composite
from opscript.ops.core.registry import find_operator
from opscript.ops.core.rules import known
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import Staged, Undecided
from opscript.schema import parse_type
from opscript.types import Array, GenericType, TupleType, Type, UnionType, dtypes, is_subtype, type_of


def text_of(value: object) -> str:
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
def format_(text: str, *values: object) -> str:
    """Only `{}` is a field, and values may be left over."""
    text = known(text)
    if text.count("{}") > len(values):
        raise RuntimeError(f"too few arguments for the format string {text!r}")
    texts = map(text_of, values)
    return re.sub(r"\{\}", lambda _: next(texts), text)


@composite("torchscript::len(str text) -> int")
def length(text: str) -> int:
    return len(text)


def _declare_truth_of_items(name: str, combine: Callable[[bool, bool], bool], start: bool) -> None:
    @composite(f"torchscript::{name}(bool[] items) -> bool")
    def of_bools(items: list[bool]) -> bool:
        return functools.reduce(combine, items, start)

    @composite(*(f"torchscript::{name}.{type_}({type_}[] items) -> bool" for type_ in ("int", "float")))
    def of_numbers(items: list[float]) -> bool:
        return functools.reduce(combine, (item != 0 for item in items), start)


_declare_truth_of_items("any", operator.or_, False)
_declare_truth_of_items("all", operator.and_, True)


def _split(text: str, separator: str | None, most: int) -> list[str]:
    """With no separator there is no limit."""
    return text.split() if separator is None else text.split(separator, most)


def _split_lines(text: str, keeps_ends: bool) -> list[str]:
    """Each character that ends a line counts alone, and is an item of its own where it is kept."""
    parts = re.split(r"([\n\r\v\f\x1c-\x1e])", text)
    parts = parts if parts[-1] else parts[:-1]
    return parts if keeps_ends else parts[::2]


def _pop_first(items: dict[object, object]) -> tuple[object, object]:
    if not items:
        raise KeyError("popitem(): dictionary is empty")
    key = next(iter(items))
    return key, items.pop(key)


# Generated code would call a bare method with Python's defaults, so these are wrapped.
for _name in ("strip", "lstrip", "rstrip"):
    declare(
        f"torchscript::{_name}",
        functools.partial(getattr(str, _name)),
        default=r'(str self, str chars=" \n\t\f\v") -> str',
    )
declare("torchscript::split", _split, default="(str self, str? separator=None, int max=-1) -> str[]")
declare(
    "torchscript::rsplit", functools.partial(str.rsplit), default='(str self, str separator=" ", int max=-1) -> str[]'
)
declare("torchscript::splitlines", _split_lines, default="(str self, bool keepends=False) -> str[]")
declare("torchscript::popitem", _pop_first, None, SHARES, default="(Dict(k, v)(a!) self) -> (k, v)")
declare("torchscript::str", text_of, default="(Any value) -> str")
declare("torchscript::percentFormat", lambda text, *values: text % values, default="(str self, ...) -> str")


@composite(
    "torchscript::_infer_size(int[] a, int[] b) -> int[]", "torchscript::broadcast_shapes(int[] a, int[] b) -> int[]"
)
def infer_size(a: list[int], b: list[int]) -> list[int]:
    return broadcast_shapes(a, b)


def _is_instance(value: object, type_: Type) -> bool:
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


def _submodule(container: Any, key: int | str) -> object:
    children = dict(type(container).named_children(container))
    return children[key] if isinstance(key, str) else list(children.values())[key]


def _number_to_tensor(number: complex) -> Array:
    return np.array(number, dtypes.INT64 if type(number) is int else None)


declare(
    "torchscript::isinstance",
    lambda value, text: _is_instance(value, parse_type(text)),
    default="(Any value, str type) -> bool",
)
declare("prim::ModuleContainerIndex", _submodule, default="(Any self, Union(int, str) key) -> Any")
declare("prim::NumToTensor", _number_to_tensor, default="(Scalar a) -> Tensor")
declare("prim::index", lambda _: None, default="(Device self) -> int?")
