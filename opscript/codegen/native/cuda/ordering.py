"""The nests in which order matters: sorting, merging sorted runs, and scatters whose passes may meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.native.cuda.nests import Merge, SortedScatter, count_of
from opscript.codegen.native.cuda.passes import only_if, points_at, spread, stepping
from opscript.codegen.native.cuda.phases import Phase
from opscript.codegen.native.cuda.target import WARP
from opscript.codegen.native.cuda.teams import Team
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.llvm import Function, Val, i64
from opscript.codegen.native.plan import Sort
from opscript.types import sizes
from opscript.types.sizes import Symbol

Key = Sequence[Val]


class _Row(NamedTuple):
    """Keys, each of whose words has a stretch of its own."""

    f: Function
    start: Val
    stretch: Val
    words: int

    def _places(self, index: Val) -> list[Val]:
        f = self.f
        offsets = (f.binary("add", index, f.binary("mul", self.stretch, word)) for word in range(self.words))
        return [f.offset(self.start, offset, "i64") for offset in offsets]

    def get(self, index: Val) -> Key:
        return [self.f.load("i64", place, align=8) for place in self._places(index)]

    def put(self, index: Val, key: Key) -> None:
        for place, word in zip(self._places(index), key):
            self.f.store(word, place, align=8)


def _row(phase: Phase, keys: Access, point: Point, along: Symbol, words: int) -> _Row:
    emitter = phase.frame.emitter()
    return _Row(phase.f, emitter.address(keys, point.at(along, 0)), emitter.size(keys.storage.strides[-2]), words)


def _is_less(f: Function, one: Key, other: Key) -> Val:
    found = f.compare("slt", one[-1], other[-1])
    for mine, theirs in zip(one[-2::-1], other[-2::-1]):
        found = f.select(f.compare("eq", mine, theirs), found, f.compare("slt", mine, theirs))
    return found


def sort(phase: Phase, whole: Team) -> None:
    """A row that a whole block sorts goes to shared memory first, if it is sure to fit."""
    f, nest = phase.f, phase.nest
    assert isinstance(nest, Sort)
    (loop,), ((keys, _),) = nest.inner, nest.stores
    for team, point in phase.outputs(whole):
        row = _row(phase, keys, point, loop.index, nest.words)
        length, most = (
            phase.frame.emitter().size(sizes.substitute(loop.extent, point.indices)),
            sizes.bounds(loop.extent)[1],
        )
        is_alone = len(phase.frame.kernel.nests) == 1 or not phase.frame.kernel.private
        if team.size <= WARP or most > phase.context.tuning.sorted_tile or not is_alone:
            _bitonic(team, row, length)
            continue
        near = _Row(f, team.shared(8 * nest.words * int(most)), i64(int(most)), nest.words)
        with stepping(f, team.lane, length, team.size) as index:
            near.put(index, row.get(index))
        team.synchronize()
        _bitonic(team, near, length)
        with stepping(f, team.lane, length, team.size) as index:
            row.put(index, near.get(index))


def _bitonic(team: Team, row: _Row, length: Val) -> None:
    """The network whose every comparison puts the lesser key first, so that a row needs no padding."""
    f = team.f
    run = f.variable(i64(1))
    with f.forever() as is_sorted:
        f.jump_if(f.compare("sge", run.get(), length), is_sorted, "")
        gap, flipped = f.variable(run.get()), f.variable(f.binary("sub", f.binary("shl", run.get(), 1), 1))
        with f.forever() as is_merged:
            with stepping(f, team.lane, length, team.size) as pair:
                low = f.binary("sub", f.binary("shl", pair, 1), f.binary("and", pair, f.binary("sub", gap.get(), 1)))
                with f.when(f.compare("slt", high := f.binary("xor", low, flipped.get()), length)):
                    first, second = row.get(low), row.get(high)
                    with f.when(_is_less(f, second, first)):
                        row.put(low, second)
                        row.put(high, first)
            team.synchronize()
            gap.set(half := f.binary("lshr", gap.get(), 1))
            flipped.set(half)
            f.jump_if(f.compare("eq", half, 0), is_merged, "")
        run.set(f.binary("shl", run.get(), 1))


def merge(phase: Phase, point: Point) -> None:
    """Keys are distinct, so a key's place is its own in its run, plus the number of lesser keys in the other run."""
    f, nest, emitter = phase.f, phase.nest, phase.frame.emitter()
    assert isinstance(nest, Merge)
    (along, length), ((target, value),) = nest.loops[-1], nest.stores
    source, merged = (_row(phase, keys, point, along, nest.words) for keys in (value.data, target))
    index, run, end = emitter.size(point.indices[along]), emitter.size(nest.run), emitter.size(length)
    key, within = source.get(index), f.binary("and", index, f.binary("sub", run, 1))
    start = f.binary("sub", index, within)
    other = f.binary("xor", start, run)
    low, high = f.variable(other), f.variable(f.intrinsic("smin", f.binary("add", other, run), end))
    with f.forever() as found:
        f.jump_if(f.compare("sge", low.get(), high.get()), found, "")
        middle = f.binary("lshr", f.binary("add", low.get(), high.get()), 1)
        is_less = _is_less(f, source.get(middle), key)
        low.set(f.select(is_less, f.binary("add", middle, 1), low.get()))
        high.set(f.select(is_less, high.get(), middle))
    first = f.binary("add", f.intrinsic("smin", start, other), within)
    merged.put(f.binary("add", first, f.binary("sub", low.get(), other)), key)


def scatter(phase: Phase, team: Team) -> None:
    """The passes that may meet are the inner loops, and one thread takes them all."""
    frame, nest = phase.frame, phase.nest
    for (outer,), is_active in spread(frame, nest.loops, Point(), team.lane, team.size):
        with only_if(phase.f, is_active):
            for (point,), _ in spread(frame, nest.inner, outer, i64(0), 1):
                phase.store_at(frame.emitter(), point)


def scatter_sorted(phase: Phase, point: Point) -> None:
    f, nest, emitter = phase.f, phase.nest, phase.frame.emitter()
    assert isinstance(nest, SortedScatter)
    along = nest.loops[0].index
    keys, first = _row(phase, nest.keys, point, along, 2), emitter.size(point.indices[along])
    count, offset = emitter.size(count_of(nest.inner)), keys.get(first)[0]
    before = keys.get(f.intrinsic("smax", f.binary("sub", first, 1), i64(0)))[0]
    with f.when(f.binary("or", f.compare("eq", first, 0), f.compare("ne", before, offset))):
        end = f.label()
        with f.count(first, count) as rank:
            found, number = keys.get(rank)
            f.jump_if(f.compare("ne", found, offset), end, "")
            phase.store_at(phase.frame.emitter(), *points_at(phase.frame, nest.inner, point, number))
        f.place(end)


def scatter_atomically(phase: Phase, point: Point) -> None:
    f, emitter, ((target, placed),) = phase.f, phase.frame.emitter(), phase.nest.stores
    total, offset = placed.args
    amount = emitter.value(total.args[1], point)
    place = f.offset(emitter.address(target, point), emitter.value(offset, point), amount.type)
    f.op(amount.type, f'atomicrmw add {place}, {amount} syncscope("device") monotonic')
