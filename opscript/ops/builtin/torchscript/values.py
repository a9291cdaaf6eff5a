"""Numbers, text and lists of sizes, as TorchScript treats them."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.python import declare
from opscript.ops.declare import composite
from opscript.ops.registry import find_operator
from opscript.ops.shapes import broadcast_shapes


def _declare_ieee(name: str, signature: str, function: Callable[..., Any]) -> None:
    """Where Python's `math` raises, C's gives an infinity or a NaN."""
    quiet = np.errstate(all="ignore")(function)
    declare(f"torchscript::{name}", lambda *numbers: float(quiet(*map(float, numbers))), default=signature)


for _name in ["log", "log10", "log1p", "exp", "expm1", "acos", "asin", "acosh", "atanh", "sinh", "cosh"]:
    _declare_ieee(_name, "(Scalar a) -> float", getattr(np, _name))
_declare_ieee("fmod", "(Scalar a, Scalar b) -> float", np.fmod)
_declare_ieee("round", "(Scalar a) -> float", np.rint)
declare(
    "torchscript::__round_to_zero_floordiv",
    lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    default="(int a, int b) -> int",
)


def text_of(value: Any) -> str:
    """What TorchScript prints for a value."""
    match value:
        case float() if math.isfinite(value):
            return f"{value:.0f}." if value.is_integer() and abs(value) < 1e10 else f"{value:.17g}"
        case list():
            return f"[{', '.join(map(text_of, value))}]"
        case tuple():
            return f"({', '.join(map(text_of, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{text_of(key)}: {text_of(item)}" for key, item in value.items()) + "}"
    return str(find_operator("py::str").kernel(value))


def _format(text: str, *values: Any) -> str:
    """Only `{}` is a field, and values may be left over."""
    if text.count("{}") > len(values):
        raise RuntimeError(f"too few arguments for the format string {text!r}")
    texts = map(text_of, values)
    return re.sub(r"\{\}", lambda _: next(texts), text)


declare("torchscript::str", text_of, default="(Any value) -> str")
declare("torchscript::format", _format, default="(str self, ...) -> str")
declare("torchscript::percentFormat", lambda text, *values: text % values, default="(str self, ...) -> str")


@composite(
    "torchscript::_infer_size(int[] a, int[] b) -> int[]", "torchscript::broadcast_shapes(int[] a, int[] b) -> int[]"
)
def infer_size(a: list[int], b: list[int]) -> list[int]:
    return broadcast_shapes(a, b)
