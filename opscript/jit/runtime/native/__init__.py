"""The native backend: which parts of a graph run as native code, and which version of them a call gets."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.ir import Graph, Kind
from opscript.jit.passes.scripted_kernels import call_scripted_kernels
from opscript.jit.passes.specialize import inline
from opscript.jit.runtime.native.dispatch import Dispatcher
from opscript.jit.runtime.native.report import report

__all__ = ["Dispatcher", "dispatcher_for", "explain"]


def dispatcher_for(graph: Graph) -> Dispatcher:
    graph = call_scripted_kernels(graph)
    # Inlining lets a region reach across calls, and turns a model's weights into constants.
    needs_inlining = any(node.kind in (Kind.CALL_FUNCTION, Kind.GET_ATTR) for node in graph.nodes())
    return Dispatcher(inline(graph) if needs_inlining else graph)


def explain(graph: Graph, arguments: Sequence[object]) -> str:
    dispatcher = dispatcher_for(graph)
    dispatcher(*arguments)
    return report(graph.name, dispatcher)
