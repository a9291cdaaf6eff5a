"""Which blocks of the new graph are open, and so which values and symbolic sizes can be named."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from opscript.ir import Block, Value
from opscript.types import TensorType, Type, sizes
from opscript.types.sizes import Size, Sym, Symbol


class Definition(NamedTuple):
    """Where a symbol's value is found: `factor` times it is an int, or a tensor's size along `dim`."""

    value: Value
    dim: int | None
    factor: int


class Scopes:
    def __init__(self, outermost: Block) -> None:
        self.block = outermost  # where nodes are added
        self.homes: dict[Value, Block] = {}
        self.definitions: dict[Symbol, Definition] = {}
        self.revised: list[Block] = []  # the homes of facts that have been withdrawn
        self._open: dict[Block, None] = {outermost: None}  # outermost first
        self._merged_into: dict[Block, Block] = {}
        self._serial = itertools.count()

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        block = self.resolve(block)
        outer, self.block, was_open = self.block, block, block in self._open
        self._open[block] = None
        try:
            yield block
        finally:
            self.block = outer
            if not was_open:
                del self._open[block]

    @contextlib.contextmanager
    def only_up_to(self, block: Block) -> Iterator[None]:
        """See the scopes as they are from an enclosing block."""
        everything, blocks = self._open, list(self._open)
        self._open = dict.fromkeys(blocks[: blocks.index(self.resolve(block)) + 1])
        try:
            yield
        finally:
            self._open = everything

    def absorb(self, block: Block) -> None:
        """Make a finished block's nodes part of the current one."""
        self.block.body += block.body
        self._merged_into[block] = self.block

    def resolve(self, block: Block) -> Block:
        while block in self._merged_into:
            block = self._merged_into[block]
        return block

    def is_open(self, block: Block) -> bool:
        return self.resolve(block) in self._open

    def is_visible(self, value: Value) -> bool:
        return self.is_open(self.homes[value])

    def in_scope(self, size: Size | None) -> bool:
        if not isinstance(size, Sym):
            return size is not None
        known = self.definitions
        return all(each not in known or self.is_visible(known[each].value) for each in size.symbols)

    def scoped(self, type_: Type) -> Type:
        """A type less the sizes that have no meaning in the current block."""
        if isinstance(type_, TensorType):
            shape = type_.shape and tuple(size if self.in_scope(size) else None for size in type_.shape)
            return type_ if shape == type_.shape else TensorType(type_.dtype, shape, type_.device)
        return type_.map(self.scoped)

    def fresh_symbol(self, low: float = 0, high: float = math.inf) -> Sym:
        while True:
            found = sizes.symbol(f"s{next(self._serial)}", low, high)
            if sizes.as_symbol(found) not in self.definitions:
                return found

    def define(self, size: Size, value: Value, dim: int | None) -> None:
        """Note that an int, or a tensor's size, has this formula."""
        if isinstance(size, Sym) and len(size.terms) == 1:
            ((atoms, factor),) = size.terms.items()
            if len(atoms) == 1 and isinstance(atoms[0], Symbol):
                self.definitions.setdefault(atoms[0], Definition(value, dim, factor))
