"""Threads that work on one row together: a few lanes of a warp, or a whole block."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from opscript.codegen.native.cuda.target import WARP
from opscript.codegen.native.emit.reducers import State
from opscript.codegen.native.llvm import Function, Val, i32, i64

Combine = Callable[[State, State], State]

_BITS = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "bfloat": 16, "i32": 32, "float": 32, "i64": 64, "double": 64}
_WORD = 8


def special(f: Function, name: str) -> Val:
    """One of the registers that say where a thread is, such as `tid.x`."""
    return f.convert("zext", f.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}"), "i64")


def to_word(f: Function, value: Val) -> Val:
    return f.convert("zext", f.convert("bitcast", value, f"i{_BITS[value.type]}"), "i64")


def from_word(f: Function, word: Val, type_: str) -> Val:
    return f.convert("bitcast", f.convert("trunc", word, f"i{_BITS[type_]}"), type_)


class Team(NamedTuple):
    """`size` is a power of two. `shared` gives the address of that many new bytes of the block's shared memory."""

    f: Function
    size: int
    lane: Val
    shared: Callable[[int], Val]

    def divided(self, size: int) -> tuple[Team, Val]:
        """This thread's part of the team, which is the whole or within a warp, and that part's number."""
        if size == self.size:
            return self, i64(0)
        f = self.f
        return self._replace(size=size, lane=f.binary("urem", self.lane, size)), f.binary("udiv", self.lane, size)

    def _members(self) -> Val:
        """Only these take part in an exchange, so the other teams of the warp may be anywhere else."""
        if self.size >= WARP:
            return i32(-1)
        f = self.f
        first = f.binary("and", f.convert("trunc", special(f, "tid.x"), "i32"), WARP - self.size)
        return f.binary("shl", i32((1 << self.size) - 1), first)

    def synchronize(self) -> None:
        """Afterwards, each member sees what the others have written."""
        if self.size > WARP:
            self.f.call("void", "llvm.nvvm.barrier0")
        elif self.size > 1:
            self.f.call("void", "llvm.nvvm.bar.warp.sync", self._members())

    def _shuffle(self, kind: str, state: State, lanes: int | Val) -> State:
        f, width = self.f, min(self.size, WARP)
        source = i32(lanes) if isinstance(lanes, int) else lanes
        bounds = i32((WARP - width) << 8 | (0 if kind == "up" else WARP - 1))

        def half(word: Val) -> Val:
            bits = f.convert("trunc", word, "i32")
            return to_word(f, f.call("i32", f"llvm.nvvm.shfl.sync.{kind}.i32", self._members(), bits, source, bounds))

        def moved(value: Val) -> Val:
            found = half(word := to_word(f, value))
            if _BITS[value.type] > 32:
                found = f.binary("or", found, f.binary("shl", half(f.binary("lshr", word, 32)), 32))
            return from_word(f, found, value.type)

        return tuple(map(moved, state))

    def _distances(self) -> list[int]:
        return [1 << step for step in range(min(self.size, WARP).bit_length() - 1)]

    def _across_warps(self, state: State, is_sent: Val) -> tuple[Team, State]:
        """Each warp sends a state. Every warp is then cut into teams with a lane for each of those."""
        f, warps = self.f, self.size // WARP
        peers, places = self.divided(warps)[0], [self.shared(warps * _WORD) for _ in state]
        with f.when(is_sent):
            for part, place in zip(state, places):
                f.store(part, f.offset(place, f.binary("udiv", self.lane, WARP), "i64"))
        self.synchronize()
        found = tuple(f.load(part.type, f.offset(place, peers.lane, "i64")) for part, place in zip(state, places))
        return peers, found

    def reduce(self, state: State, combine: Combine) -> State:
        """The members' states as one, which each of them gets. To run it again, they must first synchronize."""
        for distance in self._distances():
            state = combine(state, self._shuffle("bfly", state, distance))
        if self.size <= WARP:
            return state
        peers, state = self._across_warps(state, self.f.compare("eq", self.divided(WARP)[0].lane, 0))
        return peers.reduce(state, combine)

    def scan(self, state: State, carried: State, combine: Combine) -> tuple[State, State]:
        """`carried`, combined in order with the states up to this member's; and with them all."""
        f, warp = self.f, self.divided(min(self.size, WARP))[0]
        state = warp._running(state, combine)
        if self.size <= WARP:
            state = combine(carried, state)
            return state, state if self.size == 1 else self._shuffle("idx", state, self.size - 1)
        peers, totals = self._across_warps(state, f.compare("eq", warp.lane, WARP - 1))
        totals = combine(carried, peers._running(totals, combine))
        number = f.convert("trunc", f.binary("udiv", self.lane, WARP), "i32")
        earlier = peers._shuffle("idx", totals, f.binary("sub", number, 1))
        before = tuple(map(functools.partial(f.select, f.compare("eq", number, 0)), carried, earlier))
        self.synchronize()
        return combine(before, state), peers._shuffle("idx", totals, peers.size - 1)

    def _running(self, state: State, combine: Combine) -> State:
        for distance in self._distances():
            joined = combine(self._shuffle("up", state, distance), state)
            has_earlier = self.f.compare("uge", self.lane, distance)
            state = tuple(map(functools.partial(self.f.select, has_earlier), joined, state))
        return state
