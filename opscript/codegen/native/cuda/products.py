"""Large sums of products as calls of cuBLAS. An operand that is no plain matrix, as in a convolution, is copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.cuda.nests import count_of, is_linear
from opscript.codegen.native.cuda.target import Context
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.passes.splitting import temporary
from opscript.codegen.native.plan import Loop, Map, Nest, Reduction, Storage, Store, as_size, stride_along
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size

_SHALLOWEST = 8


class Matrix(NamedTuple):
    """As cuBLAS sees it: by columns, unless it is transposed."""

    start: Access
    is_transposed: bool
    leading: Size
    batch_stride: Size


class Product(NamedTuple):
    """c = a @ b, for each of the batches."""

    a: Matrix
    b: Matrix
    c: Matrix
    sizes: tuple[Size, Size, Size]  # the rows of c, its columns, and the depth
    batches: Size

    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(matrix.start.storage for matrix in (self.a, self.b, self.c)))


def factors_of(nest: Nest) -> tuple[Expr, Expr] | None:
    """The two loads that a nest multiplies, if it is a product of floats."""
    reductions = nest.reductions()
    if not isinstance(nest, Reduction) or [each.data for each in reductions] != ["dot"] or nest.checks:
        return None
    left, right = (each.args[0] if each.op == "cast" else each for each in reductions[0].args)
    are_loads = all(each.op == "load" and not each.args for each in (left, right)) and left.dtype == right.dtype
    is_float = dtypes.is_floating(left.dtype) and dtypes.for_arithmetic(left.dtype) == reductions[0].dtype
    return (left, right) if are_loads and is_float else None


def _stride(address: Size, loops: Sequence[Loop]) -> Size | None:
    """If the loops act as one."""
    strides = [stride_along(address, loop.index) for loop in loops]
    is_run = all(outer == inner * loop.extent for outer, inner, loop in zip(strides, strides[1:], loops[1:]))
    return (strides[-1] if loops else 0) if is_run and all(is_linear(address, loop.index) for loop in loops) else None


def _matrix(access: Access, batch: Sequence[Loop], rows: list[Loop], columns: list[Loop]) -> Matrix | None:
    step, down, across = (_stride(access.address, loops) for loops in (batch, rows, columns))
    if step is None or down is None or across is None or sizes.bounds(step)[0] < 0:
        return None
    start = sizes.substitute(access.address, {loop.index: 0 for loop in (*batch, *rows, *columns)})
    for is_transposed, unit, leading, length in ((False, down, across, rows), (True, across, down, columns)):
        if unit == 1 and sizes.bounds(leading - count_of(length))[0] >= 0:
            return Matrix(Access(access.storage, start), is_transposed, sizes.maximum(leading, 1), step)
    return None


def _dense(expr: Expr, loops: Sequence[Loop]) -> Access:
    return temporary(expr, [loop.extent for loop in loops], [as_size(loop.index) for loop in loops])


def _operand(load: Expr, batch: list[Loop], own: list[Loop], depth: list[Loop]) -> tuple[Access, list[Nest]]:
    if _matrix(load.data, batch, own, depth):
        return load.data, []
    used = batch if any(loop.index in load.symbols for loop in batch) else []
    is_along_depth = stride_along(load.data.address, own[-1].index) != 1
    loops = [*used, *own, *depth] if is_along_depth else [*used, *depth, *own]
    return (packed := _dense(load, loops)), [Map(loops, [Store(packed, load)])]


def _last_run(address: Size, loops: list[Loop]) -> list[Loop]:
    """As many of the last loops as act as one."""
    return next(loops[at:] for at in range(len(loops) + 1) if _stride(address, loops[at:]) is not None)


def as_product(nest: Nest, context: Context) -> list[Nest | Product] | None:
    """None for a nest that is better run as it is."""
    if (factors := factors_of(nest)) is None:
        return None
    (dot,), depth, ((target, value), *others) = nest.reductions(), nest.inner, nest.stores
    left, right = factors
    of_left, of_right = (
        [loop for loop in nest.loops if loop.index in mine.symbols - theirs.symbols]
        for mine, theirs in (factors, factors[::-1])
    )
    total = context.example(count_of(nest.loops)) * context.example(count_of(depth))
    if not (of_left and of_right) or context.example(count_of(depth)) < _SHALLOWEST:
        return None
    if total < context.tuning.large_product:
        context.rely_on_small(count_of([*nest.loops, *depth]), context.tuning.large_product)
        return None
    if not context.target.has_blas():
        return None

    # The sums go straight to the nest's own target where that is a plain matrix, and any other work follows in place.
    is_plain = not others and value is expressions.cast(dot, left.dtype)
    is_free = target.storage not in nest.reads() and (is_plain or target.storage.dtype == dot.dtype)
    rows, columns = _last_run(target.address, of_left), _last_run(target.address, of_right)
    batch = [loop for loop in nest.loops if loop not in (*rows, *columns)]
    sums = target
    if not (is_free and rows and columns and _matrix(target, batch, rows, columns)):
        rows, columns = of_left, of_right
        batch = [loop for loop in nest.loops if loop not in (*rows, *columns)]
        sums = _dense(dot, [*batch, *rows, *columns])
    if not (c := _matrix(sums, batch, rows, columns)):
        return None
    if c.is_transposed:
        left, right, rows, columns, c = right, left, columns, rows, c._replace(is_transposed=False)
    (first, first_copy), (second, second_copy) = (
        _operand(left, batch, rows, depth),
        _operand(right, batch, columns, depth),
    )
    a, b = _matrix(first, batch, rows, depth), _matrix(second, batch, depth, columns)
    if a is None or b is None:
        return None
    product = Product(a, b, c, (count_of(rows), count_of(columns), count_of(depth)), count_of(batch))
    rest = nest.with_roots(expressions.replace(nest.roots, {dot: expressions.load(*sums)}))
    return [*first_copy, *second_copy, product, *[Map(nest.loops, rest.stores)] * (not is_plain or sums is not target)]
