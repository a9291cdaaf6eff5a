"""The arguments of an exported node. Each is an object with one key, which names its kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from opscript.formats.exported.state import MEMORY_FORMATS, dtype_of, layout_of
from opscript.types import BOOL, FLOAT, INT, NONE, TENSOR, Type

Json: TypeAlias = dict[str, Any]


class Subgraph(NamedTuple):
    graph: Json


class Unsupported(Exception):
    """A node needs an operator that is not defined. It is named by the one argument."""


def only(union: Json) -> tuple[str, Any]:
    """The one case of a union."""
    (case,) = union.items()
    return case


LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_int": int,
    "as_bool": bool,
    "as_float": float,  # also reads "Infinity" and "NaN"
    "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
    "as_string": str,
    "as_operator": str,
    "as_string_to_argument": lambda _: None,  # only hints take one
    "as_scalar_type": dtype_of,
    "as_layout": layout_of,
    "as_memory_format": MEMORY_FORMATS.__getitem__,
}
ROWS = {"as_int_lists": "as_ints", "as_float_lists": "as_floats", "as_nested_tensors": "as_tensors"}
_NAMED_TYPES: dict[str, Type] = {"as_tensor": TENSOR, "as_sym_int": INT, "as_sym_float": FLOAT, "as_sym_bool": BOOL}


def name_of(argument: Json) -> str | None:
    """The name of the value that an argument stands for; None for a literal."""
    kind, content = only(argument)
    return content.get("name", content.get("as_name")) if kind in _NAMED_TYPES else None


def type_of_argument(argument: Json) -> Type:
    return _NAMED_TYPES.get(only(argument)[0], NONE)
