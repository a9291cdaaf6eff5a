"""Products of bytes, rewritten for the instructions that multiply all the parts of two words and add them up.

The product of words is then scheduled as one of floats would be. Its factors are taken as they are stored, since
sum((x - a) * (w - b)) = sum(x * w) - a * sum(w) - b * sum(x - a).
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu.analysis import Context
from opscript.codegen.native.cpu.blocking import Blocking
from opscript.codegen.native.cpu.packing import renumbered
from opscript.codegen.native.cpu.words import parts_for, word_of
from opscript.codegen.native.expressions import Access, Expr, cast, of_size
from opscript.codegen.native.passes.splitting import temporary
from opscript.codegen.native.plan import (
    Home,
    Loop,
    Map,
    Nest,
    Reduction,
    Storage,
    Store,
    as_size,
    index_symbol,
    stride_along,
)
from opscript.types import sizes
from opscript.types.dtypes import INT8, INT32, UINT8, DType


class _Factor(NamedTuple):
    byte: Expr  # a load
    zero: Expr

    def shift(self, part: DType) -> int:
        """What moves its values into the range of another dtype."""
        return 0 if part.itemsize > 1 else int(np.iinfo(part).min) - int(np.iinfo(self.byte.dtype).min)

    def shifted(self, byte: Expr, part: DType) -> Expr:
        return cast(cast(byte, UINT8) ^ 0x80 if self.shift(part) else byte, part)

    def reach(self) -> int:
        """The largest magnitude that it may have as an int8."""
        storage = self.byte.data.storage
        if storage.home is not Home.FROZEN or storage.array is None or not storage.array.size:
            return 128
        levels = storage.array.view(self.byte.dtype)
        return max(abs(int(end) + self.shift(INT8)) for end in (levels.min(), levels.max()))

    def shifted_zero(self, part: DType) -> Expr:
        shift = self.shift(part)
        return expressions.constant(self.zero.data + shift, INT32) if self.zero.op == "const" else self.zero + shift


def _as_factor(expr: Expr, nest: Nest) -> _Factor | None:
    if expr.op != "sub" or expr.dtype != INT32 or expr.args[0].op != "cast":
        return None
    (byte,), zero = expr.args[0].args, expr.args[1]
    is_byte = byte.op == "load" and not byte.args and byte.dtype.kind in "iu" and byte.dtype.itemsize == 1
    is_plain = nest.inner[-1].index in byte.symbols and zero.symbols.isdisjoint(index for index, _ in nest.inner)
    return _Factor(byte, zero) if is_byte and is_plain else None


def in_words(nest: Nest, context: Context, known: dict[object, Access]) -> list[Nest]:
    """If it is a product of bytes: the nests that prepare its factors, then a product of words. Else the nest itself.

    `known` holds what has been prepared and is still good.
    """
    products = nest.reductions()
    if not isinstance(nest, Reduction) or len(products) != 1 or products[0].data != "dot":
        return [nest]
    x, weight = (_as_factor(each, nest) for each in products[0].args)
    if x is None or weight is None:
        return [nest]
    part, count = parts_for(context.target, weight.reach)
    writer = _Writer(nest, context, known, count)
    total = Expr("reduce", INT32, writer.words(x, part, False), writer.words(weight, INT8, True), data="dot")
    if (zero := x.shifted_zero(part)).op != "const" or zero.data:
        total = total - zero * writer.sum(cast(weight.shifted(weight.byte, INT8), INT32))
    if (zero := weight.shifted_zero(INT8)).op != "const" or zero.data:
        total = total - zero * writer.sum(products[0].args[0])
    product = nest.with_roots(expressions.replace(nest.roots, {products[0]: total}))
    product.inner = writer.inner
    return [*writer.nests, product]


class _Writer:
    """Prepares the factors of a product whose innermost loop takes `count` steps at a time."""

    def __init__(self, nest: Nest, context: Context, known: dict[object, Access], count: int) -> None:
        self.nest, self.context, self.known, self.count = nest, context, known, count
        self.along, self.depth = nest.inner[-1]
        self.inner = [*nest.inner[:-1], Loop(self.along, (self.depth + count - 1) // count)]
        self.nests: list[Nest] = []

    def sum(self, term: Expr) -> Expr:
        loops = [loop for loop in self.nest.loops if loop.index in term.symbols]
        return self._stored(Expr("reduce", INT32, term, data="sum"), loops, self.nest.inner)

    def words(self, factor: _Factor, part: DType, is_weight: bool) -> Expr:
        """The weights' last word is filled with zeros, so the other factor's may hold anything."""
        (storage, address), word = factor.byte.data, word_of(part, self.count)
        start = sizes.substitute(address, {self.along: as_size(self.along) * self.count})
        loops = [loop for loop in self.nest.loops if loop.index in factor.byte.symbols]
        is_ours = storage.home is Home.TEMPORARY
        is_whole = self.depth % self.count == 0 or (is_ours and not is_weight and storage.count % self.count == 0)
        if is_whole and stride_along(address, self.along) == 1 and start % self.count == 0:
            if part == storage.dtype:
                return Expr("load", word, data=Access(storage, start))
            needed = math.prod(self.context.example(loop.extent) for loop in (*loops, *self.nest.inner))
            if is_ours and not is_weight and self.context.example(storage.count) <= 2 * needed:
                return Expr("load", word, data=Access(self._converted(factor, part), start))
        order = [*loops, *self.inner]
        if loops and stride_along(address, loops[-1].index) == 1:
            order = [*loops[:-1], *self.inner, loops[-1]]
        return self._stored(self._joined(factor, part, word), order, [])

    def _joined(self, factor: _Factor, part: DType, word: DType) -> Expr:
        (storage, address), bits = factor.byte.data, np.dtype(f"u{word.itemsize}")
        first, stride = as_size(self.along) * self.count, stride_along(address, self.along)
        start, parts = sizes.substitute(address, {self.along: first}), []
        for position in range(self.count):
            if position == 0 or self.depth % self.count == 0:
                value = factor.shifted(expressions.load(storage, start + position * stride), part)
            else:
                exists = of_size(first + position) < of_size(self.depth)
                byte = expressions.load(storage, start, expressions.select(exists, of_size(position * stride), 0))
                value = expressions.select(exists, factor.shifted(byte, part), 0)
            parts.append(cast(cast(value, np.dtype(f"u{part.itemsize}")), bits) << 8 * part.itemsize * position)
        return Expr("bitcast", word, functools.reduce(operator.or_, parts))

    def _converted(self, factor: _Factor, part: DType) -> Storage:
        """The whole of a factor's storage, so that the windows of a convolution still overlap."""
        storage = factor.byte.data.storage
        dims = sorted(zip(storage.shape, storage.strides), key=lambda dim: -self.context.example(dim[1]))
        dims = [(size, stride) for size, stride in dims if size != 1]
        loops = [Loop(index_symbol("i", at), size) for at, (size, _) in enumerate(dims)]
        address = sum(as_size(loop.index) * stride for loop, (_, stride) in zip(loops, dims))
        copy: Storage = self._stored(factor.shifted(expressions.load(storage, address), part), loops, []).data.storage
        return copy

    def _stored(self, value: Expr, loops: list[Loop], inner: list[Loop]) -> Expr:
        key = (value, tuple(loops), tuple(inner))
        if key not in self.known:
            self.known[key] = temporary(value, [extent for _, extent in loops], [as_size(i) for i, _ in loops])
            nest = (Reduction if inner else Map)(loops, [Store(self.known[key], value)], inner)
            self.nests.append(renumbered(nest, Blocking(), loops).nest)
        return expressions.load(*self.known[key])
