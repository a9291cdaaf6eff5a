"""Walking sequences and iterators by index, so that a loop over them builds nothing."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

from opscript import types
from opscript.ir import Graph, Kind, Node, Value
from opscript.jit.passes.specialize import ndarrays
from opscript.jit.passes.specialize.builtins import Builtins
from opscript.jit.passes.specialize.values import Known, Rows, StagedList, StagedRange, as_int, rows_of_range
from opscript.ops.core.staged import Int, Staged, StagedTensor, least

ITERATORS = ("py::enumerate", "py::zip", "py::reversed", *ndarrays.ITERATORS)


class Unfused(Exception):
    """An iterator that was left unbuilt is needed after all."""


class Iteration:
    def __init__(self, builtins: Builtins, walked_once: set[Value]) -> None:
        self.builtins, self.walked_once = builtins, walked_once

    def rows_of(self, sequence: Known) -> Rows | None:
        """How to walk a sequence by index, if that is possible."""
        if isinstance(sequence, Rows):
            return sequence
        if isinstance(sequence, range | StagedRange):
            return rows_of_range(sequence)
        if isinstance(sequence, StagedList):
            return Rows(lambda: self.builtins.lists.length(sequence), functools.partial(self._item, sequence))
        if isinstance(sequence, StagedTensor) and sequence.type.shape:  # only an ndarray is iterated over as it is
            return ndarrays.rows(sequence)
        if isinstance(sequence, tuple):
            return Rows(lambda: len(sequence), functools.partial(self._item, sequence))
        return None

    def _item(self, sequence: Known, index: Int) -> Known:
        items = sequence.items if isinstance(sequence, StagedList) else sequence
        if isinstance(index, int) and not isinstance(items, Rows) and isinstance(items, list | tuple):
            if 0 <= index < len(items):
                return items[index]
        if isinstance(sequence, tuple) and isinstance(index, Staged):
            sequence = self.builtins.residual.adopt(list(sequence), types.ANY)
        return self.builtins.call("py::getitem", sequence, index)

    def fused(self, node: Node, arguments: Sequence[Known]) -> Rows | None:
        """The rows of an `enumerate`, a `zip` or a `reversed`, if the next thing to happen is the one walk over it."""
        if node.kind not in ITERATORS or node.output not in self.walked_once:
            return None
        if node.kind in ndarrays.ITERATORS:
            return ndarrays.ITERATORS[node.kind](arguments[0])
        walked = [self.rows_of(each) for each in (arguments if node.kind == "py::zip" else arguments[:1])]
        parts = [rows for rows in walked if rows is not None]
        if len(parts) < len(walked):  # as for a strict `zip`, whose last argument is a flag
            if any(isinstance(each, Rows) for each in arguments):
                raise Unfused
            return None
        first = parts[0]
        if node.kind == "py::enumerate":
            return Rows(first.length, lambda index: (index + as_int(arguments[1]), first.item(index)))
        if node.kind == "py::reversed":
            length = first.length()
            return Rows(lambda: length, lambda index: first.item(length - 1 - index))
        return Rows(
            lambda: functools.reduce(least, [rows.length() for rows in parts]),
            lambda index: tuple(rows.item(index) for rows in parts),
        )


def iterators_walked_once(graph: Graph) -> set[Value]:
    """The iterators whose only use is a loop in their own block, directly or through other such iterators."""
    found: set[Value] = set()
    for callee in graph.callees():
        if not any(node.kind in ITERATORS for node in callee.nodes()):
            continue
        uses = collections.Counter(value for node in callee.nodes() for value in node.inputs)
        uses.update(value for block in callee.walk() for value in block.results)
        for block in callee.walk():
            made_here = {node.output for node in block.body if node.kind in ITERATORS}
            for node in reversed(block.body):
                if node.kind == Kind.FOR or (node.kind in ITERATORS and node.output in found):
                    walked = node.inputs[:1] if node.kind == Kind.FOR else node.inputs
                    found.update(value for value in walked if value in made_here and uses[value] == 1)
    return found
