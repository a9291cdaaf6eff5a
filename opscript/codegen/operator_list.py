"""The manual's list of built-in operators. Run this module to print it."""

from __future__ import annotations

import itertools
import sys
import textwrap
from collections.abc import Iterator

from opscript.ops.overloads import Overloads
from opscript.ops.registry import BUILTIN_NAMESPACES, get_overloads, names_in

_INTRODUCTION = """\
# Built-in operators

This page is generated from the registry: `python -m opscript.codegen.operator_list > docs/operator-list.md`.
[Numerics](numerics.md) says how results compare with torch's.

A pointwise operator is one scalar formula, which native code fuses with its neighbours. A composite is written with
other operators, and is native where they are. A kernel is NumPy or Python code; native code has its own form of some.
`f.explain(*args)` tells which applies to a function. `add(_)` stands for both `add` and the in-place `add_`.
"""


def _kind(overloads: Overloads) -> str:
    operators = [operator for operator in overloads.operators if not operator.is_out_form] or overloads.operators
    if any(operator.pointwise for operator in operators):
        return "Pointwise"
    return "Composite" if all(operator.decomposition for operator in operators) else "Kernel"


def _entries() -> Iterator[tuple[str, str, str]]:
    """The module that declares each operator, its kind, and how it is listed."""
    for namespace, package in BUILTIN_NAMESPACES.items():
        names = set(names_in(namespace))
        prefix = f"{namespace}::" if list(BUILTIN_NAMESPACES.values()).count(package) > 1 else ""
        for name in names:
            if not (name.endswith("_") and name[:-1] in names):
                overloads = get_overloads(f"{namespace}::{name}")
                suffix = "(_)" if f"{name}_" in names else ""
                yield overloads.operators[0].module, _kind(overloads), f"`{prefix}{name}{suffix}`"


def render() -> str:
    entries, parts = sorted(_entries()), [_INTRODUCTION]
    for package in dict.fromkeys(BUILTIN_NAMESPACES.values()):
        module = f"opscript.ops.builtin.{package}"
        namespaces = ", ".join(f"`{name}`" for name, home in BUILTIN_NAMESPACES.items() if home == package)
        parts += [f"## {namespaces}\n", f"{_summary(module)}\n"]
        own = (entry for entry in entries if entry[0].startswith(f"{module}."))
        for family, members in itertools.groupby(own, lambda entry: entry[0]):
            lines = [
                textwrap.fill(f"- {kind}: {', '.join(entry[2] for entry in group)}", 120, subsequent_indent="  ")
                for kind, group in itertools.groupby(members, lambda entry: entry[1])
            ]
            title = family.rpartition(".")[2].replace("_", " ").strip().capitalize()
            parts += [f"### {title}\n", f"{_summary(family)}\n", "\n".join([*lines, ""])]
    return "\n".join(parts)


def _summary(module: str) -> str:
    return (sys.modules[module].__doc__ or "").partition("\n\n")[0].strip()


if __name__ == "__main__":
    print(render(), end="")
