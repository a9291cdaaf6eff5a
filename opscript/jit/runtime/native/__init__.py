"""The native backend: which parts of a graph run as native code, and which version of them a call gets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opscript.ir import Graph
from opscript.jit.passes.numpy_idioms import rewrite_numpy_idioms
from opscript.jit.runtime.fingerprints import is_built_in
from opscript.jit.runtime.footprint import inlined
from opscript.jit.runtime.native.dispatch import Dispatcher
from opscript.jit.runtime.native.report import report
from opscript.jit.runtime.native.versions import note_new_function

if TYPE_CHECKING:
    from opscript.jit.runtime.native.profiling import Profile

__all__ = ["Dispatcher", "Profile", "dispatcher_for", "explain", "profile"]


def dispatcher_for(graph: Graph, home: str | None = None, annotations: Sequence[object] = ()) -> Dispatcher:
    """With a `home`, for calls that involve a GPU."""
    note_new_function()
    if not is_built_in(graph):
        from opscript.jit.passes.scripted_kernels import call_scripted_kernels  # it imports the partial evaluator

        graph = call_scripted_kernels(graph)
    graph = inlined(graph)  # so that a region can reach across calls
    if home is None:
        return Dispatcher(rewrite_numpy_idioms(graph), annotations=annotations)
    from opscript.jit.runtime.native.cuda import DeviceDispatcher

    return DeviceDispatcher(home, graph)


def explain(graph: Graph, arguments: Sequence[object], home: str | None, in_use: Dispatcher | None) -> str:
    dispatcher = dispatcher_for(graph, home)
    dispatcher(*arguments)
    return report(graph.name, dispatcher, in_use)


def profile(graph: Graph, arguments: Sequence[object]) -> Profile:
    from opscript.jit.runtime.native.profiling import measure

    dispatcher = dispatcher_for(graph)
    return measure(dispatcher.graph, functools.partial(dispatcher, *arguments))
