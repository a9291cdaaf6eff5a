"""Where the walk is in the control flow, and where each exit from there leads."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from attrs import Factory, define

from opscript.ir import Block, Exit, Graph, Node, Value
from opscript.jit.passes.specialize.carrying import Carrier
from opscript.jit.passes.specialize.checks import Checks
from opscript.jit.passes.specialize.merging import Arrival, Merger
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known


class Outcome(NamedTuple):
    """How a block or a node ends, whatever the inputs are."""

    exit: Exit
    values: Sequence[Known] = ()


class Walk(Protocol):
    def __call__(self, block: Block, arguments: Sequence[Known] = ()) -> Outcome:
        """Evaluate a block of the given graph into the current block of the new one."""


@define
class Target:
    """Where the jumps out of a loop or an inlined function go."""

    home: Block
    unrolled: Node | None = None
    carrier: Carrier | None = None
    arrivals: dict[Exit, list[Arrival]] = Factory(lambda: collections.defaultdict(list))


class Rolled(Exception):
    """A loop that was being unrolled turned out to need its jumps. The walk starts again without unrolling it."""

    def __init__(self, loop: Node) -> None:
        self.loop = loop


class Jumps:
    def __init__(self, residual: Residual, merger: Merger, checks: Checks) -> None:
        self.residual, self.merger, self.checks = residual, merger, checks
        self.is_certain = True  # the current node runs whenever the graph does
        self.loops: list[Target] = []  # of the innermost function
        self.calls: dict[Graph, Target] = {}  # the functions being inlined, outermost first

    @contextlib.contextmanager
    def uncertain(self) -> Iterator[Block]:
        """A new block that may or may not run."""
        before = self.is_certain, self.residual.origin
        self.is_certain = False
        try:
            with self.residual.scopes.inside(Block()) as block:
                yield block
        finally:
            self.is_certain, self.residual.origin = before

    @contextlib.contextmanager
    def in_loop(self, unrolled: Node | None = None, carrier: Carrier | None = None) -> Iterator[Target]:
        self.loops.append(Target(self.residual.scopes.block, unrolled, carrier))
        try:
            yield self.loops[-1]
        finally:
            self.loops.pop()

    @contextlib.contextmanager
    def in_call(self, callee: Graph) -> Iterator[Target]:
        before = self.loops, self.is_certain
        self.loops, self.calls[callee] = [], Target(self.residual.scopes.block)
        try:
            yield self.calls[callee]
        finally:
            del self.calls[callee]
            self.loops, self.is_certain = before

    def leave(self, outcome: Outcome) -> None:
        """End the current block with a jump."""
        residual, (exit, values) = self.residual, outcome
        if exit is Exit.RAISE:
            self.checks.fail(values[0])
            return
        block = residual.scopes.block
        block.close(exit, span=residual.span)
        if exit is Exit.RETURN and not self.calls:
            block.results = [residual.materialize(value) for value in values]
        elif exit is not Exit.UNREACHABLE:
            target = next(reversed(self.calls.values())) if exit is Exit.RETURN else self.loops[-1]
            if target.unrolled is not None:
                raise Rolled(target.unrolled)
            with target.carrier.leaving(values) if target.carrier else contextlib.nullcontext(values) as sent:
                target.arrivals[exit].append(self.merger.arrive(sent, target.home))

    def merge(self, kind: str, inputs: list[Value], blocks: list[Block], arrivals: Sequence[Arrival]) -> Outcome:
        """A node whose outputs are what arrives."""
        patterns = self.merger.cover(arrivals)
        self.merger.deliver(patterns, arrivals)
        outputs = self.merger.emit(kind, inputs, blocks, patterns)
        return Outcome(Exit.YIELD, outputs) if arrivals else Outcome(Exit.UNREACHABLE)
