"""A bitonic sort of one row of 64-bit keys, as LLVM functions. It has no branch that depends on the data.

A row is a whole number of blocks, each of which fits in registers. Every comparison sends the smaller key to the
lower place, so the blocks that would round a row up to a power of two need not exist.
"""

from __future__ import annotations

from collections.abc import Callable

from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.llvm import TRUE, Function, Module, Val, i64, vector, vector_of

Keys = tuple[Val, ...]  # a vector for each word of the keys, the most significant first
Block = list[Keys]

_LAST = Val("i64", str(2**63 - 1))


def emit_sort(f: Function, target: Target, row: Val, length: Val, words: int, block: int) -> None:
    """Sort `length` distinct keys. Each word of them has a stretch of the row, padded to a multiple of `block`."""
    name = f"sort.{words}.{block}"
    if name not in f.module.declarations:
        lanes = min(target.vector_bytes // 8, block)
        _Network(f.module, name, words, block, lanes).write_sort()
        _Network(f.module, name, words, block, lanes).write_merge()
    blocks = f.binary("udiv", f.binary("add", length, block - 1), block)
    with f.when(f.compare("sgt", length, 0)):
        f.call("void", name, row, blocks, f.binary("mul", blocks, block), length)


class _Network:
    """One of two recursive functions of (keys, blocks, distance between words, keys that are not padding)."""

    def __init__(self, module: Module, name: str, words: int, block: int, lanes: int) -> None:
        self.sort, self.merge = name, f"{name}.merge"
        self.words, self.block, self.lanes = words, block, lanes
        f = self.f = Function(module)
        self.start, self.blocks, self.distance, self.length = map(f.parameter, ("ptr", "i64", "i64", "i64"))

    def write_sort(self) -> None:
        self._unless_one_block(self._sort_block)
        self._on_halves(self.sort)
        self._compare_halves(mirrored=True)
        self._finish(self.sort)

    def write_merge(self) -> None:
        self._unless_one_block(lambda block: self._merge_block(block, self.block // 2))
        self._compare_halves(mirrored=False)
        self._finish(self.merge)

    def _finish(self, name: str) -> None:
        self._on_halves(self.merge)
        self.f.do("ret void")
        self.f.module.add(self.f, name)

    def _unless_one_block(self, arrange: Callable[[Block], Block]) -> None:
        f, places = self.f, [i64(at) for at in range(0, self.block, self.lanes)]
        with f.when(f.compare("eq", self.blocks, 1)):
            for place, keys in zip(places, arrange(list(map(self._load, places)))):
                self._store(place, keys)
            f.finish("ret void")

    def _halves(self) -> tuple[Val, Val]:
        """The blocks of each. The lower has a power of two."""
        f = self.f
        zeros = f.intrinsic("ctlz", f.binary("sub", self.blocks, 1), TRUE)
        lower = f.binary("lshr", i64(-(2**63)), zeros)
        return lower, f.binary("sub", self.blocks, lower)

    def _on_halves(self, name: str) -> None:
        f, (lower, upper) = self.f, self._halves()
        middle = f.binary("mul", lower, self.block)
        f.call("void", name, self.start, lower, self.distance, middle)
        rest = f.binary("sub", self.length, middle)
        f.call("void", name, f.offset(self.start, middle, "i64"), upper, self.distance, rest)

    def _compare_halves(self, mirrored: bool) -> None:
        f, (lower, upper) = self.f, self._halves()
        middle, flip = f.binary("mul", lower, self.block), (self.lanes - 1) * mirrored
        with f.count(i64(0), f.binary("mul", upper, self.block // self.lanes)) as counter:
            at = f.binary("mul", counter, self.lanes)
            low = f.binary("sub", f.binary("sub", middle, self.lanes), at) if mirrored else at
            high = f.binary("add", middle, at)
            smaller, larger = self._ordered(self._load(low), self._across(self._load(high), flip))
            self._store(low, smaller)
            self._store(high, self._across(larger, flip))

    def _sort_block(self, block: Block) -> Block:
        f, length = self.f, self.f.splat(self.length, self.lanes)
        for at, keys in enumerate(block):
            is_key = f.compare("slt", vector_of("i64", range(at * self.lanes, (at + 1) * self.lanes)), length)
            block[at] = tuple(f.select(is_key, word, f.splat(_LAST, self.lanes)) for word in keys)
        for level in range(self.block.bit_length() - 1):
            block = self._merge_block(self._exchange(block, (2 << level) - 1), (1 << level) // 2)
        return block

    def _merge_block(self, block: Block, stride: int) -> Block:
        return self._merge_block(self._exchange(block, stride), stride // 2) if stride else block

    def _exchange(self, block: Block, partner: int) -> Block:
        """Put the keys at each place `i` and at `i ^ partner` in order."""
        between, within = divmod(partner, self.lanes)
        is_lower = vector_of("i1", [int(lane < lane ^ within) for lane in range(self.lanes)])
        result = list(block)
        for at, keys in enumerate(block):
            if at <= at ^ between:
                smaller, larger = self._ordered(keys, self._across(block[at ^ between], within))
                if between:
                    result[at], result[at ^ between] = smaller, self._across(larger, within)
                else:
                    result[at] = tuple(self.f.select(is_lower, *pair) for pair in zip(smaller, larger))
        return result

    def _across(self, keys: Keys, partner: int) -> Keys:
        picks = [lane ^ partner for lane in range(self.lanes)]
        return tuple(self.f.shuffle(word, None, picks) for word in keys) if partner else keys

    def _ordered(self, left: Keys, right: Keys) -> tuple[Keys, Keys]:
        f = self.f
        if self.words == 1:
            return (f.intrinsic("smin", *left, *right),), (f.intrinsic("smax", *left, *right),)
        (high, low), (other_high, other_low) = left, right
        wins_tie = f.binary("and", f.compare("eq", high, other_high), f.compare("slt", low, other_low))
        stays = f.binary("or", f.compare("slt", high, other_high), wins_tie)
        pairs = list(zip(left, right))
        return tuple(f.select(stays, a, b) for a, b in pairs), tuple(f.select(stays, b, a) for a, b in pairs)

    def _places(self, at: Val) -> list[Val]:
        first = self.f.offset(self.start, at, "i64")
        return [first, self.f.offset(first, self.distance, "i64")][: self.words]

    def _load(self, at: Val) -> Keys:
        return tuple(self.f.load(vector("i64", self.lanes), place, align=8) for place in self._places(at))

    def _store(self, at: Val, keys: Keys) -> None:
        for word, place in zip(keys, self._places(at)):
            self.f.store(word, place, align=8)
