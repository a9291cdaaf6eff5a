"""The manual's list of built-in operators. Run this module to print it."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator

from opscript.ops.core.operator import Operator
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import BUILTIN_NAMESPACES, family_of, get_overloads, names_in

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
    if any(operator.is_primitive for operator in operators):
        return "Primitive"
    return "Composite" if all(operator.decomposition for operator in operators) else "Kernel"


def _family(namespace: str, overloads: Overloads) -> tuple[str, str]:
    """The heading that an operator is listed under, and a line about it."""
    if overloads.operators[0].module == Operator.__module__:  # it was declared with no body of its own
        return f"`{namespace}`", ""
    module = family_of(overloads.name)
    return module.rpartition(".")[2].replace("_", " ").strip().capitalize(), _summary(module)


def _summary(module: str) -> str:
    return (sys.modules[module].__doc__ or "").partition("\n\n")[0].strip()


def _section(package: str) -> Iterator[str]:
    namespaces = [namespace for namespace, home in BUILTIN_NAMESPACES.items() if home == package]
    families: dict[tuple[str, str], dict[str, list[str]]] = {}
    for namespace in namespaces:
        names = names_in(namespace)
        for name in names:
            if not (name.endswith("_") and name[:-1] in names):
                overloads = get_overloads(f"{namespace}::{name}")
                entry = (overloads.name if len(namespaces) > 1 else name) + "(_)" * (f"{name}_" in names)
                kinds = families.setdefault(_family(namespace, overloads), {})
                kinds.setdefault(_kind(overloads), []).append(f"`{entry}`")
    yield f"## {', '.join(f'`{namespace}`' for namespace in namespaces)}"
    yield _summary(f"opscript.ops.builtin.{package}")
    for (title, summary), kinds in sorted(families.items()):
        lines = [f"- {kind}: {', '.join(entries)}" for kind, entries in sorted(kinds.items())]
        yield from (f"### {title}", summary)
        yield "\n".join(textwrap.fill(line, 120, subsequent_indent="  ") for line in lines)


def render() -> str:
    paragraphs = [each for package in dict.fromkeys(BUILTIN_NAMESPACES.values()) for each in _section(package)]
    return "\n\n".join([_INTRODUCTION.strip(), *filter(None, paragraphs)])


if __name__ == "__main__":
    print(render())
