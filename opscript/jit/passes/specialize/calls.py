"""Inlining calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from opscript.ir import Block, Exit, Graph, Kind, Node
from opscript.jit.passes.specialize.jumps import Jumps, Outcome, Walk
from opscript.jit.passes.specialize.merging import pattern_type
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.values import Known
from opscript.ops.core.staged import Undecided

_MAX_INLINE_DEPTH = 24


class Calls:
    def __init__(self, jumps: Jumps, walk: Walk, copy: Callable[[Node, Sequence[Known]], Node]) -> None:
        self.residual, self.jumps, self.walk, self.copy = jumps.residual, jumps, walk, copy
        self._is_recursive = functools.cache(_is_recursive)

    def call(self, node: Node, *arguments: Known) -> Outcome:
        residual, jumps = self.residual, self.jumps
        callee: Graph = node.attributes["callee"]
        if len(jumps.calls) >= _MAX_INLINE_DEPTH or self._is_recursive(callee):
            return Outcome(Exit.YIELD, residual.lift_outputs(self.copy(node, arguments)))
        stays = node.kind == Kind.COMPOSITE and residual.mode is not Mode.NATIVE
        if not stays and not _returns_early(callee):
            with jumps.in_call(callee):
                return _after_call(self.walk(callee, arguments))
        with jumps.in_call(callee) as target, residual.scopes.inside(Block()) as block:
            outcome, arrivals = self.walk(callee, arguments), target.arrivals[Exit.RETURN]
            is_straight = not arrivals and not stays
            if not is_straight:
                jumps.leave(outcome)
        if is_straight:
            residual.scopes.absorb(block)
            return _after_call(outcome)
        if residual.mode is Mode.NATIVE:
            return jumps.merge(Kind.SCOPE, [], [block], arrivals)
        kept = self.copy(node, arguments)
        if residual.mode.infers:
            for output, pattern in zip(kept.outputs, jumps.merger.cover(arrivals)):
                output.type = pattern_type(pattern)
        return Outcome(Exit.YIELD, residual.lift_outputs(kept))

    def inline(self, callee: Graph, arguments: Sequence[Known]) -> Sequence[Known]:
        """The results of a graph that a decomposition has made, and that has one `return`."""
        with self.jumps.in_call(callee):
            outcome = self.walk(callee, arguments)
        if outcome.exit is not Exit.RETURN:
            raise Undecided("a function that cannot return")
        return outcome.values


def _after_call(outcome: Outcome) -> Outcome:
    return Outcome(Exit.YIELD, outcome.values) if outcome.exit is Exit.RETURN else outcome


def _returns_early(graph: Graph) -> bool:
    return any(block.exit is Exit.RETURN for block in graph.walk() if block is not graph)


def _is_recursive(graph: Graph) -> bool:
    return any(node.attributes.get("callee") is graph for callee in graph.callees() for node in callee.nodes())
