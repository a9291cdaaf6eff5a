"""`if` and `try`: one way is taken now where it can be, and otherwise each is rebuilt around what is known."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from opscript import types
from opscript.ir import Block, Exit, Kind, Node
from opscript.jit.passes.specialize.jumps import Jumps, Outcome, Walk
from opscript.jit.passes.specialize.merging import Arrival
from opscript.jit.passes.specialize.values import Known, Variant
from opscript.ops.core.staged import Staged, Undecided


class Branches:
    def __init__(self, jumps: Jumps, walk: Walk, speculates: bool) -> None:
        """If it `speculates`, guards settle the branches between tensors that depend only on sizes and int inputs."""
        self.residual, self.jumps, self.walk, self.speculates = jumps.residual, jumps, walk, speculates

    def if_(self, node: Node, condition: Known) -> Outcome:
        if isinstance(condition, Staged) and self.speculates:
            if any(types.contains_tensor(output.type) for output in node.outputs):
                with contextlib.suppress(Undecided):
                    condition = self.residual.guards.decide(condition, may_pin=False)
        return self.fork(condition, *(functools.partial(self.walk, block) for block in node.blocks))

    def fork(self, condition: Known, *ways: Callable[[], Outcome]) -> Outcome:
        """Go the first way if the condition holds, and else the second."""
        residual, jumps = self.residual, self.jumps
        if not isinstance(condition, Staged):
            return ways[0 if condition else 1]()
        test, blocks, arrivals = residual.materialize(condition), [], []
        for way in ways:
            with jumps.uncertain() as block:
                outcome = way()
                if outcome.exit is Exit.YIELD:
                    arrivals.append(Arrival(block, outcome.values))
                else:
                    jumps.leave(outcome)
            blocks.append(block)
        if len(arrivals) != 1:
            return jumps.merge(Kind.IF, [test], blocks, arrivals)
        # The other branch jumps away, so this one can simply follow, and nothing about it is lost.
        ((block, values),) = arrivals
        residual.emit(Kind.IF, [test], [], blocks=[Block() if each is block else each for each in blocks])
        residual.scopes.absorb(block)
        jumps.is_certain = jumps.is_certain and all(each.exit in (Exit.RAISE, Exit.YIELD) for each in blocks)
        return Outcome(Exit.YIELD, values)

    def try_(self, node: Node) -> Outcome:
        """Any of its blocks may stop at any point."""
        residual = self.residual
        blocks: list[Block] = []
        arrivals = []
        for source in node.blocks:
            with self.jumps.uncertain() as block:
                caught = [residual.lift(residual.parameter(each.type, each.name)) for each in source.parameters]
                outcome = self.walk(source, caught)
                if outcome.exit is not Exit.YIELD:
                    self.jumps.leave(outcome)
                elif node.kind == Kind.TRY or not blocks:
                    arrivals.append(Arrival(block, outcome.values))
            blocks.append(block)
        return self.jumps.merge(node.kind, [], blocks, arrivals)

    def choose(self, condition: Known, if_true: Known, if_false: Known) -> Known:
        """A decomposition's own branch, between two values that it already has."""
        if not isinstance(condition, Staged):
            return if_true if condition else if_false
        arrivals = [Arrival(Block(), [if_true]), Arrival(Block(), [if_false])]
        test = self.residual.materialize(condition)
        (chosen,) = self.jumps.merge(Kind.IF, [test], [each.block for each in arrivals], arrivals).values
        return self.residual.lift(self.residual.materialize(chosen)) if isinstance(chosen, Variant) else chosen
