"""Choosing, for each call, between the native versions of a graph, compiling another, and Python."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from opscript.codegen.native import cpython
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.python import compile_graph
from opscript.ir import Graph, Node
from opscript.jit.function import Retargetable
from opscript.jit.native.compilation import Compiled, Obstacles, compile_native
from opscript.jit.native.partition import MAX_NODES, Partitioner, Splitter, size
from opscript.jit.native.signatures import Description, History, kind_of

MAX_VERSIONS = 24  # of one graph; further kinds of call run in Python
_MAX_VERSIONS_OF_A_KIND = 10

_compiling = threading.RLock()
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


class Chain:
    """Native versions, each passing the calls that do not fit it to the next.

    The oldest comes first, so that a call keeps the version, and so the very bits, that it first had.
    """

    def __init__(self, end: Callable[..., Any], on_failure: Callable[..., Any], install: Callable[[Any], None]) -> None:
        self._end, self._on_failure, self._install = end, on_failure, install
        self._last: list[Any] | None = None

    def append(self, compiled: Compiled) -> None:
        context = list(compiled.objects)
        context[cpython.ON_MISMATCH], context[cpython.ON_FAILURE] = self._end, self._on_failure
        builtin = compiled.code.bind(context)
        if self._last is None:
            self._install(builtin)
        else:
            self._last[cpython.ON_MISMATCH] = builtin
        self._last = context


class Split:
    """Generated Python that calls native regions."""

    def __init__(self, graph: Graph, refused: Mapping[Node | None, str]) -> None:
        self.graph, self.parts = graph, [(None, refused[None])] if None in refused else []
        if None not in refused:
            splitter = Splitter(refused, Dispatcher)
            divided, self.parts = splitter.split(graph), splitter.parts
            if any(isinstance(part, Dispatcher) for part in self.parts):
                graph = divided
        self.run = compile_graph(graph)


class Dispatcher(Retargetable):
    """Runs a graph on checked arguments."""

    def __new__(cls, graph: Graph) -> Dispatcher:
        return super().__new__(cls, print)

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.versions: list[Compiled] = []
        self.splits: dict[Hashable, Split] = {}
        self.failures = 0
        self._histories: dict[Hashable, History] = {}
        self._chains = [Chain(self._miss, self._fail, self.retarget)]
        self.retarget(self._miss)
        if not Partitioner({}).is_clear(graph) or size(graph.body) > MAX_NODES:
            self.retarget(self.splits.setdefault(None, Split(graph, {})).run)

    def shortcut(
        self, signature: inspect.Signature, adapter: Callable[..., Any], install: Callable[[Any], None]
    ) -> None:
        """Let calls go straight to native code, which passes on to `adapter` whatever it does not recognise."""
        if all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in signature.parameters.values()):
            with _compiling:
                self._chains.append(chain := Chain(adapter, np.errstate(all="ignore")(self._fail), install))
                for compiled in self.versions:
                    chain.append(compiled)

    @functools.cached_property
    def _python(self) -> Callable[..., Any]:
        return compile_graph(self.graph)

    def _fail(self, *arguments: Any) -> Any:
        """Native code met an error or an overflow, and has undone its writes."""
        self.failures += 1
        return self._python(*arguments)

    def _miss(self, *arguments: Any) -> Any:
        kind = tuple(map(kind_of, arguments))
        if (split := self.splits.get(kind)) is not None:
            return split.run(*arguments)
        known = len(self.versions)
        with _compiling:
            is_new = len(self.versions) > known or kind in self.splits or self._compile(kind, arguments)
        return self(*arguments) if is_new else self._python(*arguments)

    def _compile(self, kind: Hashable, arguments: tuple[Any, ...]) -> bool:
        if len(self._histories) >= 4 * MAX_VERSIONS and kind not in self._histories:
            return False
        history = self._histories.setdefault(kind, History())
        if len(self.versions) >= MAX_VERSIONS or history.count >= _MAX_VERSIONS_OF_A_KIND:
            return False
        try:
            compiled = compile_native(self.graph, Description(arguments, history))
        except Unsupported as error:
            self.splits[kind] = Split(self.graph, self._blame(arguments, str(error)))
        except Obstacles as obstacles:
            if obstacles.reasons.get(None, "").startswith("it raises"):
                return False  # other sizes of the same kind may be fine
            self.splits[kind] = Split(self.graph, self._with_culprits(obstacles.reasons))
        else:
            self.versions.append(compiled)
            for chain in self._chains:
                chain.append(compiled)
        return True

    def _blame(self, arguments: tuple[Any, ...], reason: str) -> dict[Node | None, str]:
        """The nodes that read an argument which native code cannot receive."""
        awkward = set()
        for value, argument in zip(self.graph.inputs, arguments):
            try:
                Description([argument], History())
            except Unsupported:
                awkward.add(value)
        readers: dict[Node | None, str] = {
            node: reason for node in self.graph.nodes() if not awkward.isdisjoint(node.inputs)
        }
        is_contagious = any(
            isinstance(a, np.ndarray | int) and v in awkward for v, a in zip(self.graph.inputs, arguments)
        )
        return {None: reason} if is_contagious or not readers else readers

    def _with_culprits(self, reasons: dict[Node | None, str]) -> dict[Node | None, str]:
        """Where no one node is to blame, control flow is: in Python, it shares tensors as it should."""
        if None not in reasons:
            return reasons
        flow: dict[Node | None, str] = {
            node: reasons[None] for node in self.graph.body if node.blocks and size([node]) > 2
        }
        return flow or reasons
