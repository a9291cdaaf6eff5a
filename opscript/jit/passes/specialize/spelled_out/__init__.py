"""Operators that hide a loop, spelled out as scripts, so that native code needs only the basics.

Where Python would raise, or might differ, a script only has to fail: the call then goes back to Python.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from opscript.ir import Graph
from opscript.jit.passes.specialize.spelled_out import lists, tensors
from opscript.ops.core.operator import Operator

KERNELS = {"aten::tolist", *tensors.NAMES}  # these have neither a decomposition nor a native form of their own


def spelled_out(operator: Operator, arguments: Sequence[Any]) -> tuple[Graph, Sequence[Any]] | None:
    """A graph to inline in place of a call, and its arguments."""
    found = tensors.find(operator, arguments) or lists.find(operator, arguments)
    return found and (_script(found[0]), found[1])


@functools.cache
def _script(source: str) -> Graph:
    from opscript.jit.api import CompilationUnit

    graph: Graph = CompilationUnit(source).f.graph
    return graph
