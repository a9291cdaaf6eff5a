"""Calls in older archives, as the calls that have their meaning today."""

from __future__ import annotations

from collections.abc import Callable

from opscript.ir import Value
from opscript.jit.frontend import FunctionBuilder
from opscript.types import (
    NONE,
    members,
)

Upgraded = tuple[str, tuple[Value, ...]]


def _old_division(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    return name if "rounding_mode" in keywords else name.replace("aten::", "torchscript::old_"), positional


def _old_full(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    """With no dtype, even an integer fill gives floats."""
    size, fill = positional
    is_given = "out" in keywords or ("dtype" in keywords and NONE not in members(keywords["dtype"].type))
    return name, (size, fill if is_given else b.operator("py::float", fill))


def _old_steps(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    steps = b.operator("torchscript::old_steps", *positional[2:3])
    return name, (*positional[:2], steps, *positional[3:])


# name -> the last version with the old meaning, and the call that has it today. `gelu` only gained a default.
UPGRADERS: dict[str, tuple[int, Callable[..., Upgraded]]] = {
    "aten::div": (3, _old_division),
    "aten::div_": (3, _old_division),
    "aten::full": (4, _old_full),
    "aten::linspace": (7, _old_steps),
    "aten::logspace": (8, _old_steps),
}
