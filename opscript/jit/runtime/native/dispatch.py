"""Choosing, for each call, between the native versions of a graph, compiling another, and Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np

from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.signature import CHANGES_A_LIST, Spec
from opscript.cuda.arrays import CudaArray
from opscript.ir import Graph, Node
from opscript.jit.runtime.arguments import may_hold_tensors
from opscript.jit.runtime.native.cached import compile_native, is_remembered
from opscript.jit.runtime.native.declared import OpenDescription, open_sizes
from opscript.jit.runtime.native.outcomes import Obstacle, Obstacles, Reasons, size
from opscript.jit.runtime.native.signatures import Description, History, kind_of
from opscript.jit.runtime.native.strings import has_text, strings_in_python
from opscript.jit.runtime.native.versions import Chain, Describe, Refusal, Versions
from opscript.jit.runtime.retargetable import Function, Retargetable
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.types.containers import leaves

_MAX_STRINGS = 4  # sets of strings that get versions of their own
_MAX_RECORD_COUNTS = 2  # lengths of a region's lists of tuples or lists, each of which needs code of its own
_MAX_DEPTH = 64  # of regions within regions, each of which takes a few frames of the stack


class Split:
    """Generated Python that calls native regions."""

    def __init__(self, graph: Graph, refused: Reasons, owner: Dispatcher) -> None:
        from opscript.jit.runtime.native.partition import Splitter

        self.parts: list[Dispatcher | Obstacle] = []
        if None not in refused:
            splitter = Splitter(refused, owner.for_region, owner.is_worthwhile)
            divided = splitter.split(graph)
            # A region that still held what was refused would be refused, and split, for ever.
            if not refused or (splitter.has_taken_out_refused() and owner.depth < _MAX_DEPTH):
                self.parts = splitter.parts
                self.run = owner.as_python(
                    divided if any(isinstance(part, Dispatcher) for part in self.parts) else graph
                )
                return
        self.parts = [Obstacle(None, refused.get(None) or next(iter(refused.values())))]
        self.run = owner.as_python(graph)


class Dispatcher(Retargetable):
    """Runs a graph on checked arguments."""

    fallback = "python"  # as `explain` names what is not native
    compile = staticmethod(compile_native)

    def __new__(cls, graph: Graph, depth: int = 0, annotations: Sequence[object] = ()) -> Self:
        return super().__new__(cls, print)

    def __init__(self, graph: Graph, depth: int = 0, annotations: Sequence[object] = ()) -> None:
        self.graph, self.depth, self._annotations = graph, depth, annotations
        self.versions = Versions(graph.name, lambda _: graph, self.describe, self._split, self.compile, self.bolder())
        self.splits: dict[Hashable, Split] = {}
        self.failures = 0
        self._declarations: list[list[Spec]] = []
        self._record_counts: set[tuple[int, ...]] = set()
        self._strings: set[tuple[str, ...]] = set()
        self.versions.attach(
            Chain(self._miss, self._fail, self.retarget, (inspect.Parameter.empty,) * len(graph.inputs))
        )
        self.retarget(self._miss)
        if not is_remembered("one region", graph, self._is_one_region):
            self.retarget(self.splits.setdefault(None, Split(graph, {}, self)).run)

    def _is_one_region(self) -> bool:
        from opscript.jit.runtime.native.partition import MAX_NODES, Partitioner  # it imports the compiler

        return Partitioner({}).is_clear(self.graph) and size(self.graph.body) <= MAX_NODES

    @staticmethod
    def is_worthwhile(nodes: Sequence[Node]) -> bool:
        from opscript.jit.runtime.native.partition import is_worthwhile

        return is_worthwhile(nodes)

    def describe(self, arguments: Sequence[object], history: History) -> Description:
        return Description(arguments, history)

    def bolder(self) -> list[Describe]:
        """Sizes that are declared to vary are constants only where the code needs them to be."""
        names = open_sizes(self.graph, self._annotations)
        return [functools.partial(OpenDescription, names)] if names else []

    def is_new_declaration(self, specs: list[Spec]) -> bool:
        if is_new := specs not in self._declarations:
            self._declarations.append(specs)
        return is_new

    def for_region(self, region: Graph) -> Dispatcher:
        return Dispatcher(region, self.depth + 1)

    def as_python(self, graph: Graph) -> Function:
        from opscript.codegen.python import compile_graph  # most functions never need it

        return compile_graph(graph)

    def shortcut(self, signature: inspect.Signature, adapter: Function, install: Callable[[Function], None]) -> None:
        """Let calls go straight to native code, which passes on to `adapter` whatever it does not recognise."""
        parameters = signature.parameters.values()
        if any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters):
            return
        defaults = tuple(each.default for each in parameters)  # `Parameter.empty` fits no version

        @hide_from_tracers
        def fail(*arguments: object) -> object:
            with np.errstate(all="ignore"):
                return self._fail(*arguments, *defaults[len(arguments) :])

        self.versions.attach(Chain(adapter, fail, install, defaults))

    @functools.cached_property
    def _python(self) -> Function:
        return self.as_python(self.graph)

    def _fail(self, *arguments: object) -> object:
        """Native code has failed before doing anything that the caller can see."""
        self.failures += 1
        return self._python(*arguments)

    def _miss(self, *arguments: object) -> object:
        if self._has_one_string_too_many(arguments) and (split := self._split_at_strings):
            return split.run(*arguments)
        if self._has_one_count_too_many(arguments):
            return self._python(*arguments)
        kind = tuple(map(kind_of, arguments))
        if kind not in self.splits and self.versions.add(arguments):
            return self(*arguments)
        return (self.splits[kind].run if kind in self.splits else self._python)(*arguments)

    def _has_one_string_too_many(self, arguments: Sequence[object]) -> bool:
        if not self._takes_strings or not (strings := tuple(leaf for leaf in leaves(arguments) if type(leaf) is str)):
            return False
        if len(self._strings) < _MAX_STRINGS:
            self._strings.add(strings)
        return strings not in self._strings

    def _has_one_count_too_many(self, arguments: Sequence[object]) -> bool:
        """Such a list is Python's bookkeeping, as a beam's hypotheses are, and many small regions would each pay."""
        lists = (each for each in arguments if type(each) is list) if self.depth else ()
        counts = tuple(len(each) for each in lists if each and isinstance(each[0], list | tuple))
        if len(self._record_counts) < _MAX_RECORD_COUNTS:
            self._record_counts.add(counts)
        return bool(counts) and counts not in self._record_counts

    @functools.cached_property
    def _takes_strings(self) -> bool:
        return has_text(self.graph.inputs)

    @functools.cached_property
    def _split_at_strings(self) -> Split | None:
        """None if only operators read them, and in the regions of such a split."""
        graph, refused = strings_in_python(self.graph)
        read = {value for node in graph.nodes() for value in node.inputs}
        is_passed_through = has_text(value for value in graph.inputs if value not in read)
        return self.splits.setdefault(str, Split(graph, refused, self)) if refused or is_passed_through else None

    def _split(self, kind: Hashable, arguments: Sequence[object], refusal: Refusal) -> None:
        if not isinstance(refusal, Obstacles):
            self.splits[kind] = Split(self.graph, self._blame(arguments, str(refusal)), self)
            return
        split = self.splits[kind] = Split(self.graph, self._with_culprits(refusal.reasons), self)
        # Where other arguments would meet the same obstacles, calls need not be told apart.
        changes_lists = all(reason.endswith(CHANGES_A_LIST) for reason in refusal.reasons.values())
        if not self.versions and (changes_lists or not any(may_hold_tensors(v.type) for v in self.graph.inputs)):
            self.retarget(split.run)

    def _blame(self, arguments: Sequence[object], reason: str) -> Reasons:
        """The nodes that read an argument which native code cannot receive."""
        awkward = set()
        for value, argument in zip(self.graph.inputs, arguments):
            try:
                self.describe([argument], History())
            except Unsupported:
                awkward.add(value)
        readers: Reasons = {node: reason for node in self.graph.nodes() if not awkward.isdisjoint(node.inputs)}
        is_contagious = any(
            isinstance(a, np.ndarray | CudaArray | int) and v in awkward for v, a in zip(self.graph.inputs, arguments)
        )
        return {None: reason} if is_contagious or not readers else readers

    def _with_culprits(self, reasons: Reasons) -> Reasons:
        """Where no one node is to blame, control flow is: in Python, it shares tensors as it should."""
        if None not in reasons:
            return reasons
        flow: Reasons = {node: reasons[None] for node in self.graph.body if node.blocks and size([node]) > 2}
        return flow or reasons
