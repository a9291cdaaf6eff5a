"""The table of operators. Built-in families load on first use, so all overloads of a name share a family."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from opscript.errors import did_you_mean
from opscript.ops.core.index import FAMILIES
from opscript.ops.core.operands import Aten
from opscript.ops.core.operator import Operator
from opscript.ops.core.overloads import Overloads

if TYPE_CHECKING:
    from opscript.ir import Value

# namespace -> the package under `ops/builtin` that declares it
BUILTIN_NAMESPACES = {
    "aten": "aten",
    "torch": "torch_api",
    "tensor": "torch_api",
    "generator": "torch_api",
    "functional": "functional",
    "numpy": "numpy",
    "onnx": "onnx",
    "quantized": "quantized",
    "quantized_aten": "quantized",
    "torchvision": "torchvision",
    "prim": "torchscript",
    "torchscript": "torchscript",
    **dict.fromkeys(("dtype", "device", "class"), "python"),
    **dict.fromkeys(("py", "math", "cmath", "str", "list", "dict", "set", "tuple", "number", "range"), "python"),
}

_TABLE: dict[str, Overloads] = {}
_FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names.split()}
_EXTENDED: set[str] = set()  # the built-in namespaces that others have declared operators in


def is_built_in(kind: str) -> bool:
    """Whether opscript's own code is all that gives this operator, or namespace, its meaning. It loads nothing."""
    return kind.partition("::")[0] in BUILTIN_NAMESPACES and not _EXTENDED


def register(operator: Operator) -> None:
    if operator.namespace in BUILTIN_NAMESPACES and not operator.module.startswith("opscript."):
        _EXTENDED.add(operator.namespace)
    if operator.name not in _TABLE:
        _TABLE[operator.name] = Overloads(operator.name)
    _TABLE[operator.name].put(operator)


def declared(full_name: str) -> Operator:
    """An overload that is registered already. Unlike `find_operator` it loads nothing, so a family may call it."""
    return next(each for each in _TABLE[full_name.partition(".")[0]].operators if each.full_name == full_name)


def _load(family: str) -> None:
    """Importing waits for a module that another thread is half-way through; the table would not."""
    importlib.import_module(f"opscript.ops.builtin.{family.partition('.')[0]}")
    importlib.import_module(f"opscript.ops.builtin.{family}")


_FOUND: dict[str, Overloads] = {}


def find_overloads(name: str) -> Overloads | None:
    """The operator called `ns::name`, if there is one."""
    if name not in _FOUND:
        if name in _FAMILY_OF:
            _load(_FAMILY_OF[name])
        if name not in _TABLE:
            return None
        _FOUND[name] = _TABLE[name]
    return _FOUND[name]


def family_of(name: str) -> str:
    """The module whose import declares a built-in operator."""
    return f"opscript.ops.builtin.{_FAMILY_OF[name]}"


def get_overloads(name: str) -> Overloads:
    """The operator called `ns::name` or `ns::name.overload`. Raises AttributeError, with a suggestion."""
    name, _, overload = name.partition(".")
    if (found := find_overloads(name)) is None:
        namespace, _, short = name.partition("::")
        hint = did_you_mean(short, names_in(namespace))
        raise AttributeError(f"there is no operator {name}" + (f"; {hint}" if hint else ""))
    return found.narrow(overload) if overload else found


def find_operator(kind: str, overload: str = "") -> Operator:
    """The one overload that a node names."""
    return get_overloads(kind).narrow(overload or "default").operators[0]


def maker_of(value: Value) -> Operator | None:
    """The operator whose result a value is, if any."""
    node = value.node
    return find_operator(node.kind, node.overload) if node and node.is_operator and find_overloads(node.kind) else None


def names_in(namespace: str) -> list[str]:
    """It loads them all."""
    for family in dict.fromkeys(family for name, family in _FAMILY_OF.items() if name.startswith(f"{namespace}::")):
        _load(family)
    return sorted(name.partition("::")[2] for name in list(_TABLE) if name.startswith(f"{namespace}::"))


class Namespace:
    """`Namespace("aten").add` is the operator `aten::add`."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_Namespace"):
            raise AttributeError(name)
        overloads = vars(self)[name] = get_overloads(f"{self.__name}::{name}")
        return overloads

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __dir__(self) -> list[str]:
        return names_in(self.__name)

    def __repr__(self) -> str:
        return f"<operator namespace {self.__name}>"


aten: Aten = Namespace("aten")
