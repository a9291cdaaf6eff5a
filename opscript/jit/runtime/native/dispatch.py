"""Choosing, for each call, between the native versions of a graph, compiling another, and Python."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from opscript.codegen.native.emit import cpython
from opscript.codegen.native.expressions import Unsupported
from opscript.ir import Graph, Node
from opscript.jit.runtime.arguments import may_hold_tensors
from opscript.jit.runtime.function import Retargetable
from opscript.jit.runtime.native.compilation import AlwaysRaises, Compiled, Obstacles, compile_native
from opscript.jit.runtime.native.partition import MAX_NODES, Partitioner, Splitter, size
from opscript.jit.runtime.native.signatures import Description, History, kind_of

MAX_VERSIONS = 24  # of one graph; further kinds of call run in Python
_MAX_VERSIONS_OF_A_KIND = 10
_MAX_SKIPS = 10_000

Function = Callable[..., Any]

COMPILING = threading.RLock()
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


class NativeFault(RuntimeWarning):
    """The native compiler has a bug. The function still runs, in Python."""


def _as_python(graph: Graph) -> Function:
    from opscript.codegen.python import compile_graph  # most functions never need it

    return compile_graph(graph)


class Chain:
    """Native versions, each passing the calls that do not fit it to the next.

    The oldest comes first, so that a call keeps the version, and so the very bits, that it first had.
    """

    def __init__(
        self, end: Function, on_failure: Function, install: Callable[[Function], None], defaults: tuple[Any, ...]
    ) -> None:
        self._install, self._head = install, [end, on_failure, defaults]
        self._last: list[Any] | None = None

    def append(self, compiled: Compiled) -> None:
        context = [*self._head, *compiled.objects[len(self._head) :]]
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
        self.run = _as_python(graph)


class Dispatcher(Retargetable):
    """Runs a graph on checked arguments."""

    def __new__(cls, graph: Graph) -> Dispatcher:
        return super().__new__(cls, print)

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.versions: list[Compiled] = []
        self.splits: dict[Hashable, Split] = {}
        self.failures = self._raised = self._skips = 0
        self._histories: dict[Hashable, History] = {}
        self._chains = [Chain(self._miss, self._fail, self.retarget, (inspect.Parameter.empty,) * len(graph.inputs))]
        self.retarget(self._miss)
        if not Partitioner({}).is_clear(graph) or size(graph.body) > MAX_NODES:
            self.retarget(self.splits.setdefault(None, Split(graph, {})).run)

    def shortcut(
        self, signature: inspect.Signature, adapter: Callable[..., Any], install: Callable[[Any], None]
    ) -> None:
        """Let calls go straight to native code, which passes on to `adapter` whatever it does not recognise."""
        parameters = signature.parameters.values()
        if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters):
            return
        defaults = tuple(each.default for each in parameters)  # `Parameter.empty` fits no version

        @np.errstate(all="ignore")
        def fail(*arguments: Any) -> Any:
            return self._fail(*arguments, *defaults[len(arguments) :])

        with COMPILING:
            self._chains.append(chain := Chain(adapter, fail, install, defaults))
            for compiled in self.versions:
                chain.append(compiled)

    @functools.cached_property
    def _python(self) -> Callable[..., Any]:
        return _as_python(self.graph)

    def _fail(self, *arguments: Any) -> Any:
        """Native code met an error or an overflow, and has undone its writes."""
        self.failures += 1
        return self._python(*arguments)

    def _miss(self, *arguments: Any) -> Any:
        kind = tuple(map(kind_of, arguments))
        if (split := self.splits.get(kind)) is not None:
            return split.run(*arguments)
        known = len(self.versions)
        with COMPILING:
            is_new = len(self.versions) > known or kind in self.splits or self._compile(kind, arguments)
        return self(*arguments) if is_new else self._python(*arguments)

    def _compile(self, kind: Hashable, arguments: tuple[Any, ...]) -> bool:
        """Whether there is now something new to call."""
        history = copy.deepcopy(self._histories.get(kind, History()))
        if len(self.versions) + len(self.splits) >= MAX_VERSIONS or history.count >= _MAX_VERSIONS_OF_A_KIND:
            return False
        self._skips -= 1
        if self._skips >= 0:
            return False
        try:
            compiled = compile_native(self.graph, Description(arguments, history))
        except Unsupported as error:
            self.splits[kind] = Split(self.graph, self._blame(arguments, str(error)))
        except AlwaysRaises:  # other sizes of the same kind may be fine, but bad calls must not stay this dear
            self._raised = min(self._raised + 1, 20)
            self._skips = min(2**self._raised // 16, _MAX_SKIPS)
            return False
        except Obstacles as obstacles:
            split = self.splits[kind] = Split(self.graph, self._with_culprits(obstacles.reasons))
            # Without tensors other arguments would meet the same obstacles, so calls need not be told apart.
            if not self.versions and not any(may_hold_tensors(value.type) for value in self.graph.inputs):
                self.retarget(split.run)
        except Exception as error:  # a fault of ours is no reason for the call to fail
            reason = f"opscript failed to compile it ({error!r})"
            warnings.warn(f"{self.graph.name} runs in Python: {reason}", NativeFault, stacklevel=2)
            self.splits[kind] = Split(self.graph, {None: reason})
        else:
            self._histories[kind] = history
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
