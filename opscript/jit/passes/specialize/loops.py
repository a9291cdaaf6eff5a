"""Loops: unrolled where that reveals something, and otherwise rebuilt around what every pass agrees on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opscript import types
from opscript.ir import Block, Exit, Kind, Node, Value
from opscript.ir.editing import escaping_blocks
from opscript.jit.passes.specialize.branches import Branches
from opscript.jit.passes.specialize.carrying import Carrier, are_alike
from opscript.jit.passes.specialize.iteration import Iteration
from opscript.jit.passes.specialize.jumps import Outcome, Rolled, Target, Walk
from opscript.jit.passes.specialize.merging import Pattern, Slot, same_patterns, slots
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.values import Known, Rows, formula, is_same, known_type
from opscript.ops.core.staged import Int, Undecided, assume, known_to_hold, proved
from opscript.types import Type, sizes

_MAX_UNROLLED_NODES = 600
_MAX_UNROLLED_TRIPS = 32
_MAX_UNROLLED_NATIVE_RANGE = 8
_LIST_USES = ("py::getitem", "list::append", Kind.TUPLE_INDEX)


class _Body(NamedTuple):
    block: Block
    patterns: list[Pattern]  # of the carried values
    target: Target
    carrier: Carrier


class _FirstPassDiffers(Exception):
    """What a loop starts from, such as `state = None`, has no native type in common with what its passes leave."""


class Loops:
    def __init__(
        self,
        branches: Branches,
        iteration: Iteration,
        walk: Walk,
        rolled: set[Node],
        unfollowed: set[Node],
        peels: bool,
    ) -> None:
        """Never unrolls the loops in `rolled`. If it `peels`, it does so outside native code too."""
        self.unfollowed, self.peels = unfollowed, peels
        self.branches, jumps = branches, branches.jumps
        self.residual, self.merger, self.jumps = jumps.residual, jumps.merger, jumps
        self.iteration, self.walk, self.rolled = iteration, walk, rolled
        self.is_native = self.residual.mode is Mode.NATIVE
        self._varying: dict[Node, list[bool]] = {}  # what each loop changed last time, to spare nested loops a pass

    def while_(self, node: Node, *initial: Known) -> Outcome:
        try:
            return self._while(node, initial, may_peel=True)
        except _FirstPassDiffers:
            return self._first_pass_apart(node, initial, lambda state: self._while(node, state, may_peel=False))

    def _while(self, node: Node, initial: Sequence[Known], may_peel: bool) -> Outcome:
        body = self._fixed_point(node, initial, lambda _: [], may_peel)
        self.merger.deliver(body.patterns, body.target.arrivals[Exit.CONTINUE])
        return self._emit_while(body)

    def _emit_while(self, body: _Body) -> Outcome:
        block, patterns, target, carrier = body
        carrier.check_alike([arrival.values for arrival in target.arrivals[Exit.BREAK]])
        inputs = self.merger.fill(patterns, carrier.initial)
        outcome = self.jumps.merge(Kind.LOOP, inputs, [block], target.arrivals[Exit.BREAK])
        return Outcome(Exit.YIELD, carrier.unpack(outcome.values)) if outcome.exit is Exit.YIELD else outcome

    def _first_pass_apart(
        self, node: Node, arguments: Sequence[Known], rest: Callable[[Sequence[Known]], Outcome]
    ) -> Outcome:
        """A first pass that may break, and the loop for the `rest`. They lie in a loop that runs once."""
        carrier = Carrier(self.residual, node, [], node not in self.unfollowed, lambda: False)
        with self.jumps.in_loop(carrier=carrier) as target, self.jumps.uncertain() as block:
            outcome = self.walk(node.blocks[0], arguments)
            outcome = rest(outcome.values) if outcome.exit is Exit.CONTINUE else outcome
            self.jumps.leave(Outcome(Exit.BREAK, outcome.values) if outcome.exit is Exit.YIELD else outcome)
        return self._emit_while(_Body(block, [], target, carrier))

    def for_(self, node: Node, iterable: Known, *initial: Known) -> Outcome:
        residual = self.residual
        rows = self.iteration.rows_of(iterable) if residual.mode.infers else None
        if rows is None:
            item, value = node.blocks[0].parameters[0], residual.materialize(iterable)
            body = self._fixed_point(
                node, initial, lambda _: [residual.lift(residual.parameter(item.type, first=True))]
            )
            return self._emit_for(value, body)
        length = rows.length()
        if isinstance(length, int) and self._unrolls(node, length, isinstance(iterable, range)):
            return self._unroll(node, rows, initial, None)
        try:
            count, body = self._counted(node, rows, 0, initial, may_peel=True)
        except _FirstPassDiffers:
            if not _runs_once(length, may_skip=False):
                return Outcome(Exit.YIELD, initial)
            if Exit.BREAK not in _early_exits(node):
                return self._peeled(node, rows, initial)
            return self._first_pass_apart(node, [rows.item(0), *initial], functools.partial(self._rest, node, rows))
        unsettled = self._unsettled(body)  # native code could carry these, but does better if a first pass settles them
        if unsettled and (self.is_native or (self.peels and proved(length > 0))) and node not in self.rolled:
            peeled = functools.partial(self._peeled, node, rows, initial)
            runs = _runs_once(length, may_skip=all(slot.alternatives for slot in unsettled))
            if runs is not False:
                return self.branches.fork(runs, peeled, lambda: Outcome(Exit.YIELD, initial))
        return self._emit_for(residual.emit_call("py::range", count), body)

    def _unsettled(self, body: _Body) -> list[Slot]:
        """A size that grows with each pass stays open, whatever the first pass does."""
        found = [slot for slot in slots(body.patterns) for _ in slot.parts]
        growing: set[int] = set()
        for arrival in body.target.arrivals[Exit.CONTINUE] if self.is_native else ():
            with self.residual.scratch():
                pairs = zip(body.block.parameters[1:], self.merger.fill(body.patterns, arrival.values))
                growing.update(at for at, pair in enumerate(pairs) if _only_grows(found[at].type, *pair))
        return [slot for at, slot in enumerate(found) if _is_mixed(slot.type) and at not in growing]

    def _peeled(self, node: Node, rows: Rows, initial: Sequence[Known]) -> Outcome:
        """The first pass often settles the types: `total = 0`, `state = None`."""
        outcome = self._unroll(node, rows, initial, 1)
        return self._rest(node, rows, outcome.values) if outcome.exit is Exit.CONTINUE else outcome

    def _rest(self, node: Node, rows: Rows, state: Sequence[Known]) -> Outcome:
        count, body = self._counted(node, rows, 1, state)
        return self._emit_for(self.residual.emit_call("py::range", count), body)

    def repeat(
        self, count: Int, step: Callable[..., Sequence[Known]], state: Sequence[Known], until: Callable[..., Int] | None
    ) -> list[Known]:
        """A decomposition's own loop. Its state keeps its types, so one pass is enough."""
        residual, kinds = self.residual, [known_type(each) for each in state]
        with self.jumps.uncertain() as block:
            index, carried = residual.counter(), [residual.lift(residual.parameter(kind)) for kind in kinds]
            if until is not None:
                test = residual.materialize(until(*carried))
                ending = Block(exit=Exit.BREAK, results=list(block.parameters[1:]))
                residual.emit(Kind.IF, [test], [], blocks=[ending, Block()])
            following = step(index, *carried)
            if [known_type(each) for each in following] != kinds:
                raise Undecided("a loop whose state changes its type")
            block.close(Exit.CONTINUE, [residual.materialize(each) for each in following])
        inputs = [residual.emit_call("py::range", count), *map(residual.materialize, state)]
        return residual.lift_outputs(residual.emit(Kind.FOR, inputs, kinds, blocks=[block]))

    def _unrolls(self, node: Node, trips: int, is_range: bool) -> bool:
        if trips == 0 or node in self.rolled:
            return trips == 0
        body = [each for each in node.blocks[0].nodes() if each.kind != Kind.CONSTANT]
        uses_lists = not is_range or any(each.kind in _LIST_USES and not _reads_a_size(each) for each in body)
        limit = _MAX_UNROLLED_NATIVE_RANGE if is_range and self.is_native else _MAX_UNROLLED_TRIPS
        return trips == 1 or (uses_lists and trips <= limit and trips * len(body) <= _MAX_UNROLLED_NODES)

    def _unroll(self, node: Node, rows: Rows, carried: Sequence[Known], trips: int | None) -> Outcome:
        """Run all of a loop, or its first `trips` passes, in which case the outcome may be to continue."""
        with self.jumps.in_loop(unrolled=node):
            index = 0
            while index != trips:
                if trips is None:
                    if not isinstance(length := rows.length(), int) or index > 4 * _MAX_UNROLLED_TRIPS:
                        raise Rolled(node)
                    if index >= length:
                        return Outcome(Exit.YIELD, carried)
                outcome = self.walk(node.blocks[0], [rows.item(index), *carried])
                if outcome.exit is not Exit.CONTINUE:
                    return Outcome(Exit.YIELD, outcome.values) if outcome.exit is Exit.BREAK else outcome
                carried, index = outcome.values, index + 1
            return Outcome(Exit.CONTINUE, carried)

    def _counted(
        self, node: Node, rows: Rows, skip: int, initial: Sequence[Known], may_peel: bool = False
    ) -> tuple[Int, _Body]:
        """A loop over indices. If the body can change the length, the loop has no end but a test in the body."""
        residual = self.residual
        count = length = rows.length()

        def enter(carried: Sequence[Known]) -> list[Known]:
            nonlocal count
            now = rows.length()
            count = length - skip if is_same(now, length) else sys.maxsize
            most = formula(count)
            assert most is not None
            index = residual.counter(last=max(sizes.bounds(most)[1] - 1, 0)) + skip
            if not is_same(now, length):
                test = residual.materialize(index >= now)
                with self.jumps.uncertain() as ending:
                    self.jumps.leave(Outcome(Exit.BREAK, carried))
                residual.emit(Kind.IF, [test], [], blocks=[ending, Block()])
            return [rows.item(index)]

        body = self._fixed_point(node, initial, enter, may_peel, lambda: known_to_hold(length > skip))
        return count, body

    def _emit_for(self, iterable: Value, body: _Body) -> Outcome:
        block, patterns, target, carrier = body
        self.merger.deliver(patterns, target.arrivals[Exit.CONTINUE] + target.arrivals[Exit.BREAK])
        inputs = [iterable, *self.merger.fill(patterns, carrier.initial)]
        return Outcome(Exit.YIELD, carrier.unpack(self.merger.emit(Kind.FOR, inputs, [block], patterns)))

    def _fixed_point(
        self,
        node: Node,
        variables: Sequence[Known],
        enter: Callable[[Sequence[Known]], list[Known]],
        may_peel: bool = False,
        runs: Callable[[], bool] = lambda: False,
    ) -> _Body:
        """Walk a loop's body until what it assumes on entry is what it leaves for the next pass."""
        residual, scopes, merger, jumps = self.residual, self.residual.scopes, self.merger, self.jumps
        carrier = Carrier(residual, node, variables, self.is_native and node not in self.unfollowed, runs)
        patterns = carrier.initial
        may_peel = may_peel and self.is_native and Exit.CONTINUE not in _early_exits(node)
        if len(jumps.loops) > 1 and node in self._varying:
            patterns = [
                Slot.of(value, known_type(value)) if varies and not isinstance(value, tuple) else value
                for value, varies in zip(patterns, self._varying[node])
            ]
        while True:
            mark = len(scopes.revised)
            with jumps.in_loop(carrier=carrier) as target, jumps.uncertain() as block:
                self.iteration.builtins.lists.carriers[block] = carrier
                carried = carrier.unpack(merger.instantiate(patterns, residual.parameter))
                jumps.leave(self.walk(node.blocks[0], [*enter(carried), *carried]))
            carrier.restore()
            if adopted := carrier.initial[len(patterns) :]:
                patterns += adopted
                continue
            arrivals = target.arrivals[Exit.CONTINUE] + (target.arrivals[Exit.BREAK] if node.kind == Kind.FOR else [])
            states = [carrier.initial, *(arrival.values for arrival in arrivals)]
            if may_peel and not are_alike(states):
                raise _FirstPassDiffers
            carrier.check_alike(states)
            widened = merger.cover(arrivals, patterns)
            if may_peel and any(map(_has_no_native_type, slots(widened))):
                raise _FirstPassDiffers
            with residual.scratch():  # a list that travels in a slot has a second name in the body, so it escapes
                for values in states:
                    merger.fill(widened, values)
            if same_patterns(patterns, widened) and not any(map(scopes.is_open, scopes.revised[mark:])):
                self._varying[node] = [isinstance(pattern, Slot) for pattern in patterns]
                return _Body(block, patterns, target, carrier)
            patterns = widened


def _reads_a_size(node: Node) -> bool:
    """Unrolling tells no more about `x.shape[0]`."""
    return node.inputs[0].type == types.tuple_of(types.INT) and node.inputs[1].is_constant


def _early_exits(loop: Node) -> set[Exit]:
    return {block.exit for node in loop.blocks[0].body for block in escaping_blocks(node)}


def _has_no_native_type(slot: Slot) -> bool:
    if isinstance(slot.type, types.TensorType):
        return not slot.alternatives and (slot.type.dtype is None or slot.type.shape is None)
    return not slot.alternatives and isinstance(slot.type, types.UnionType)


def _only_grows(slot: Type, before: Value, after: Value) -> bool:
    """Whether a pass adds something to each size that a slot leaves open."""
    shapes = [getattr(each, "shape", None) for each in (slot, before.type, after.type)]
    if None in shapes:
        return False
    changes = [(old, new - old) for size, old, new in zip(*shapes) if size is None and new is not None]
    return all(step != 0 and sizes.symbols(step).isdisjoint(sizes.symbols(old)) for old, step in changes)


def _runs_once(length: Int, may_skip: bool) -> Int:
    """It may stay a question if variants can hold what is left after no passes, beside what is left after some."""
    try:
        return bool(length > 0)
    except Undecided:
        if may_skip:
            return length > 0
        assume(length > 0, "the loop runs at least once")
        return True


def _is_mixed(type_: Type) -> bool:
    if isinstance(type_, types.TensorType):
        return type_.dtype is None or type_.shape is None or None in type_.shape
    return isinstance(type_, types.UnionType)
