"""Which operator a name in torch's Python API stands for.

`torch::`, `tensor::` and `functional::` hold the functions and methods whose Python signature is not
their ATen one. Every other name falls through to `aten::`.
"""

from __future__ import annotations

from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads, names_in

# Where to look for the members of each module under `torch`, in order: (namespace, prefix).
MODULES: dict[str, list[tuple[str, str]]] = {
    "": [("torch", ""), ("aten", "")],
    "Tensor": [("tensor", ""), ("torch", ""), ("aten", "")],
    "nn.functional": [("functional", ""), ("aten", "")],
    "linalg": [("torch", "linalg_"), ("aten", "linalg_")],
    "fft": [("aten", "fft_")],
    "special": [("aten", "special_")],
}

# The operators that a user's listing marks as methods, by the method's name. Built-in methods come first.
USER_METHODS: dict[str, str] = {}

# Attributes of a tensor: reading one calls the operator `tensor::get_<name>`.
PROPERTY_PREFIX = "get_"

# Methods that would change the shape of the caller's array, each with the one to use in a script.
SHAPE_WRITES = {f"{name}_": name for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "as_strided")}
SHAPE_WRITES |= {"swapdims_": "swapdims", "resize_": "reshape", "resize_as_": "reshape_as"}

# Python's operators on tensors, by their name in the `operator` module. Each takes a number on either
# side, and the augmented form (`+=`) is the in-place variant, whose name ends in `_`.
TENSOR_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "neg": "neg",
    "pos": "positive",
    "invert": "bitwise_not",
    "abs": "abs",
    "getitem": "getitem",
    "setitem": "setitem",
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def find_member(module: str, name: str) -> Overloads | None:
    """The operator behind `torch.<module>.<name>`; the module "Tensor" holds the methods."""
    for namespace, prefix in MODULES[module]:
        if found := find_overloads(f"{namespace}::{prefix}{name}"):
            return found
    return find_overloads(USER_METHODS[name]) if module == "Tensor" and name in USER_METHODS else None


def member_names(module: str) -> list[str]:
    names = {n.removeprefix(prefix) for ns, prefix in MODULES[module] for n in names_in(ns) if n.startswith(prefix)}
    return sorted(names)
