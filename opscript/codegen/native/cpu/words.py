"""Words that hold several small numbers, and the instructions that multiply two such words and sum the products."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from attrs import evolve

from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.vectors import VectorEmitter
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.reducers import Reducer, State
from opscript.codegen.native.expressions import Access, Expr, replace
from opscript.codegen.native.llvm import Function, Val, memory_type, vector
from opscript.codegen.native.plan import Loop, Nest, as_size, stride_along
from opscript.types import sizes
from opscript.types.dtypes import FLOAT32, INT8, UINT8, DType, is_bfloat16

_FEWEST_LANES = 4
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def word_of(part: DType, count: int) -> DType:
    return np.dtype([("parts", part, count)])


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni" if target.vector_bytes == 64 else "avxvnni") and target.has("avx2")


def parts_for(target: Target, weights_reach: Callable[[], int]) -> tuple[DType, int]:
    """What a word of weights, which are int8, is multiplied by: the dtype of the parts, and how many there are.

    Without VNNI, x86 adds each pair of products of bytes in 16 bits, which saturate unless the weights are small.
    """
    if _has_vnni(target) or (target.has("ssse3") and 2 * 255 * weights_reach() < 2**15):
        return UINT8, 4
    return (INT8, 4) if target.has("dotprod") else (np.dtype("int16"), 2)


class WordEmitter(VectorEmitter):
    """A load may have a wider dtype than its storage: it is then a word, from the element that its address names."""

    def _compute(self, expr: Expr, operands: list[Val], point: Point) -> Val:
        if expr.op != "load" or expr.dtype == expr.data.storage.element:
            return super()._compute(expr, operands, point)
        (storage, address), pointer = expr.data, self.address(expr.data, point)
        if point.axis not in expr.symbols:
            return self.f.load(memory_type(expr.dtype), pointer, align=1)
        parts = expr.dtype.itemsize // storage.dtype.itemsize
        return self._read(pointer, Access(evolve(storage, dtype=expr.dtype), address // parts), point)


def reducer_for(f: Function, expr: Expr, nest: Nest, target: Target) -> Reducer:
    if not expr.args[0].dtype.names:
        return Reducer(f, expr, nest)
    return (_PairProduct if expr.dtype == FLOAT32 else _WordProduct)(f, expr, nest, target)


def in_pairs(nest: Nest, target: Target) -> Nest:
    """A product of bfloat16 as one of words, if the processor can multiply those and both factors lie in them."""
    products = nest.reductions()
    if (
        not target.has("avx512bf16")
        or len(products) != 1
        or products[0].data != "dot"
        or nest.inner[-1].extent % 2 != 0
    ):
        return nest
    (along, depth), words = nest.inner[-1], []
    for factor in products[0].args:
        if factor.op != "cast" or (load := factor.args[0]).op != "load" or load.args or not is_bfloat16(load.dtype):
            return nest
        start = sizes.substitute(load.data.address, {along: as_size(along) * 2})
        if stride_along(start, along) != 2 or start % 2 != 0:
            return nest
        words.append(Expr("load", word_of(load.dtype, 2), data=Access(load.data.storage, start)))
    paired = nest.with_roots(replace(nest.roots, {products[0]: Expr("reduce", FLOAT32, *words, data="dot")}))
    paired.inner = [*nest.inner[:-1], Loop(along, depth // 2)]
    return paired


class _WordProduct(Reducer):
    def __init__(self, f: Function, expr: Expr, nest: Nest, target: Target) -> None:
        super().__init__(f, expr, nest)
        self.target = target

    def step(self, state: State, operands: Sequence[Val], position: Val) -> State:
        f, lanes = self.f, state[0].lanes
        if lanes >= _FEWEST_LANES:
            return (self._multiply_add(state[0], *operands),)
        widened = (
            f.shuffle(x, None, range(_FEWEST_LANES)) if lanes else f.splat(x, _FEWEST_LANES)
            for x in (*state, *operands)
        )
        total = self._multiply_add(*widened)
        return (f.shuffle(total, None, range(lanes)) if lanes else f.lane(total, 0),)

    def _multiply_add(self, total: Val, x: Val, weights: Val) -> Val:
        f, lanes, parts = self.f, total.lanes, self.expr.args[0].dtype["parts"]
        part, (count,) = parts.base, parts.shape
        x, weights = (
            f.op(type_, f"bitcast {words} to {type_}")
            for words, size in ((x, part.itemsize), (weights, 1))
            for type_ in [vector(f"i{8 * size}", lanes * count)]
        )
        if part == UINT8 and _has_vnni(self.target):
            return f.call(total.type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, x, weights)
        if part == INT8:
            return f.call(total.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, x, weights)
        if part == UINT8:
            x = f.call(vector("i16", 2 * lanes), f"llvm.x86.{_PMADDUBSW[lanes]}", x, weights)
            weights = f.splat(Val("i16", "1"), 2 * lanes)
        weights = f.convert("sext", weights, "i16")
        if self.target.has("sse2"):
            return f.binary("add", total, f.call(total.type, f"llvm.x86.{_PMADDWD[lanes]}", x, weights))
        products = f.binary("mul", f.convert("sext", x, "i32"), f.convert("sext", weights, "i32"))
        even, odd = (f.shuffle(products, None, range(first, 2 * lanes, 2)) for first in (0, 1))
        return f.binary("add", total, f.binary("add", even, odd))


class _PairProduct(_WordProduct):
    def __init__(self, f: Function, expr: Expr, nest: Nest, target: Target) -> None:
        super().__init__(f, expr, nest, target)
        self.dtype, self.is_float = FLOAT32, True

    def _multiply_add(self, total: Val, x: Val, weights: Val) -> Val:
        type_ = vector("bfloat", 2 * total.lanes)
        pairs = (self.f.op(type_, f"bitcast {words} to {type_}") for words in (x, weights))
        return self.f.call(total.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total, *pairs)
