"""Winograd's convolution: a tile of outputs from fewer products, for frozen float32 weights.

Its transforms mix neighbouring outputs, so an infinity, a NaN or a huge value would spoil results that do not depend on
it. Where one shows, the direct convolution runs after all.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu.analysis import Analysis, Context
from opscript.codegen.native.cpu.blocking import Blocking, block_along
from opscript.codegen.native.cpu.packing import renumbered
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.passes.splitting import temporary
from opscript.codegen.native.plan import (
    Branch,
    Compute,
    Home,
    Loop,
    Map,
    Nest,
    Reduction,
    Step,
    Store,
    as_size,
    bodies,
    stride_along,
)
from opscript.types import Array, dtypes, sizes
from opscript.types.sizes import Size, Symbol

# By their number, where the polynomials are evaluated, besides at infinity. These keep the rounding errors small.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_LARGEST_OUTPUT = 2.0**20
_POINT, _PANEL, _LANE = Symbol("$point"), Symbol("$panel"), Symbol("$lane")


class _Window(NamedTuple):
    """One dimension of a convolution."""

    position: Loop
    tap: Symbol
    taps: int
    points: int = 0

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def tiles(self) -> Loop:
        return Loop(self.position.index, (self.position.extent + self.outputs - 1) // self.outputs)

    def place(self, offset: int, overhang: int) -> Size:
        """A position in a tile. The last tile may reach past the end, and repeats the last position there."""
        (index, extent), wanted = self.position, as_size(self.position.index) * self.outputs + offset
        last = extent - 1 + overhang
        is_inside = (
            isinstance(spare := last - sizes.substitute(wanted, {index: self.tiles.extent - 1}), int) and spare >= 0
        )
        return wanted if is_inside else sizes.minimum(wanted, last)


class _Convolution(NamedTuple):
    nest: Nest
    image: Expr
    weights: Expr
    windows: list[_Window]
    batch: list[Loop]
    groups: list[Loop]
    outputs: Loop  # channels
    inputs: Loop

    @property
    def points(self) -> int:
        return math.prod(window.points for window in self.windows)

    @property
    def rows(self) -> list[Loop]:
        return [*self.batch, *(window.tiles for window in self.windows)]


def rewrite(steps: list[Step], context: Context) -> None:
    """Replace each convolution that gains by it."""
    rewritten: list[Step] = []
    for step in steps:
        for body in bodies(step):
            rewrite(body, context)
        rewritten += _rewritten(step, context) if isinstance(step, Compute) else [step]
    steps[:] = rewritten


def _rewritten(compute: Compute, context: Context) -> list[Step]:
    steps: list[Step] = []
    nests, compute.nests = compute.nests, []
    for nest in nests:
        if (found := _recognised(nest)) is None or (found := _with_best_tiles(found, context)) is None:
            compute.nests.append(nest)
            continue
        fast, peak = _transformed(found, context)
        used = set().union(*(each.reads() | each.writes() for each in (*compute.nests, nest)))
        later = set().union(*(each.writes() for each in nests[nests.index(nest) + 1 :])) - used
        rest = Compute([], [storage for storage in compute.fresh if storage in later])
        compute.fresh = [storage for storage in compute.fresh if storage not in later]
        compute.fresh += sorted({s for each in fast for s in each.writes()} - used, key=lambda storage: storage.serial)
        compute.nests += fast
        steps += [compute, Branch(peak < _LARGEST_OUTPUT**2, [], [Compute([nest], is_rare=True)])]
        compute = rest
    return [*steps, compute]


def _recognised(nest: Nest) -> _Convolution | None:
    """A convolution with strides of 1 and its channels last, which could run twice over."""
    if not isinstance(nest, Reduction) or len(nest.inner) not in (2, 3) or nest.checks or not nest.loops:
        return None
    totals = nest.reductions()
    if len(totals) != 1 or (total := totals[0]).data != "dot" or total.dtype != dtypes.FLOAT32:
        return None
    if any(factor.op != "load" or factor.args for factor in total.args) or nest.reads() & nest.writes():
        return None
    (weights, image), (*taps, inputs), outputs = total.args, nest.inner, nest.loops[-1]
    if weights.data.storage.home is not Home.FROZEN or outputs.index not in weights.symbols - image.symbols:
        return None
    if any(stride_along(store.target.address, outputs.index) != 1 for store in nest.stores):
        return None
    step = functools.partial(stride_along, image.data.address)
    rows = [loop for loop in nest.loops if loop.index not in weights.symbols]
    windows = [
        _Window(position, tap, count)
        for position, (tap, count) in zip(rows[-len(taps) :], taps)
        if isinstance(count, int) and step(position.index) == step(tap)
    ]
    if (
        len(windows) < len(taps)
        or step(inputs.index) != 1
        or not weights.symbols <= {each.index for each in (*nest.loops, *nest.inner)}
    ):
        return None
    groups = [loop for loop in nest.loops[:-1] if loop not in rows]
    is_fixed = all(isinstance(loop.extent, int) for loop in (*groups, outputs, inputs))
    return (
        _Convolution(nest, image, weights, windows, rows[: -len(taps)], groups, outputs, inputs) if is_fixed else None
    )


def _with_best_tiles(direct: _Convolution, context: Context) -> _Convolution | None:
    tuning, lanes = context.target.tuning, context.target.vector_bytes // 4

    def count(loops: Sequence[Loop]) -> int:
        return context.example(sizes.product(loop.extent for loop in loops))

    def product_cycles(rows: int, points: int) -> float:
        weights = points * count([*direct.groups, direct.outputs, direct.inputs])
        return weights * max(rows / lanes / tuning.operations_per_cycle, 4 / tuning.far_bytes_per_cycle)

    def cycles(tiled: _Convolution) -> float:
        vectors = count(tiled.groups) * sum(math.ceil(count([each]) / lanes) for each in (tiled.inputs, tiled.outputs))
        transforms = count(tiled.rows) * tiled.points * vectors * tuning.transformed_vector
        return product_cycles(count(tiled.rows), tiled.points) + transforms

    def cost(tiled: _Convolution) -> float:
        return cycles(tiled) * math.pow(tiled.points, tuning.winograd_thrift)

    choices = ([window._replace(points=n) for n in _POINTS if n > window.taps] for window in direct.windows)
    best = min((direct._replace(windows=list(each)) for each in itertools.product(*choices)), key=cost, default=None)
    positions = count([*direct.batch, *(window.position for window in direct.windows)])
    usual = product_cycles(positions, math.prod(window.taps for window in direct.windows))
    return best if best and cycles(best) * tuning.winograd_gain < usual and usual > tuning.winograd_cycles else None


def _transformed(found: _Convolution, context: Context) -> tuple[list[Nest], Expr]:
    """The nests, and the largest sum of squares that a tile has in one channel."""
    nest, image, weights, windows, _, groups, outputs, inputs = found
    rows, point = found.rows, Loop(_POINT, found.points)
    matrices = list(zip(*(_matrices(window.points, window.taps) for window in windows)))

    def buffer(*loops: Loop) -> Access:
        return temporary(image, [loop.extent for loop in loops], [as_size(loop.index) for loop in loops])

    def at_point(access: Access, number: int) -> Access:
        return Access(access.storage, sizes.substitute(access.address, {_POINT: number}))

    def stores(access: Access, values: Array) -> list[Store]:
        return [Store(at_point(access, number), value) for number, value in enumerate(values.flat)]

    def pixel(*offsets: int) -> Expr:
        places = {w.position.index: w.place(offset, w.taps - 1) for w, offset in zip(windows, offsets)}
        return expressions.substitute([image], places | {window.tap: 0 for window in windows})[0]

    spectra, sums = buffer(*rows, point, *groups, inputs), buffer(*rows, point, *groups, outputs)
    forward = Map([*rows, *groups, inputs], stores(spectra, _apply(matrices[0], pixel)))

    def product(columns: list[Loop], filters: Access, channel: Size) -> Nest:
        total = Expr("reduce", image.dtype, expressions.load(*filters), expressions.load(*spectra), data="dot")
        target = Access(sums.storage, sizes.substitute(sums.address, {outputs.index: channel}))
        return Reduction([*rows, point, *groups, *columns], [Store(target, total)], [inputs])

    # The weights are transformed straight into the panels that the product will want.
    plain = product([outputs], buffer(point, *groups, inputs, outputs), as_size(outputs.index))
    width = block_along(Analysis(plain, context), outputs.index, [rows[-1].index]).step(outputs.index)
    panels = [Loop(_PANEL, outputs.extent // width)] if outputs.extent % width == 0 and outputs.extent != width else []
    lane = Loop(_LANE, width if panels else outputs.extent)
    channel = as_size(_LANE) + (as_size(_PANEL) * width if panels else 0)
    filters = buffer(point, *groups, *panels, inputs, lane)

    def weight(*taps: int) -> Expr:
        return expressions.substitute([weights], {outputs.index: channel, **{w.tap: t for w, t in zip(windows, taps)}})[
            0
        ]

    prepare = Map([*groups, *panels, inputs, lane], stores(filters, _apply(matrices[1], weight)))

    def summed(*place: int) -> Expr:
        return expressions.load(
            *at_point(sums, int(np.ravel_multi_index(place, [window.points for window in windows])))
        )

    results, peaks = _apply(matrices[2], summed), buffer(*rows, *groups, outputs)
    squares = functools.reduce(
        lambda total, y: _multiply_add(y, y, total), results.flat, expressions.constant(0, image.dtype)
    )
    backward = Map([*rows, *groups, outputs], [Store(peaks, squares)])
    for offsets in reversed(list(np.ndindex(results.shape))):  # what is past the end is overwritten
        places = {window.position.index: window.place(offset, 0) for window, offset in zip(windows, offsets)}
        total = expressions.substitute(nest.reductions(), places)[0]
        backward.stores += (
            Store(target, expressions.replace([value], {total: results.item(offsets)})[0])
            for target, value in nest.reindexed(places, [], []).stores
        )
    peak = temporary(image, [], [])
    largest = Reduction(
        [], [Store(peak, Expr("reduce", image.dtype, expressions.load(*peaks), data="max"))], backward.loops
    )
    nests = [prepare, forward, product([*panels, lane], filters, channel), backward, largest]
    for each in nests:
        each.span = nest.span
    return [renumbered(each, Blocking(), each.loops).nest for each in nests], expressions.load(*peak)


@functools.cache
def _matrices(points: int, taps: int) -> tuple[Array, Array, Array]:
    """Toom and Cook's transforms: of the inputs, of the weights, and back to the outputs."""

    def powers(count: int) -> Array:
        return np.vstack([np.vander(_POINTS[points], count, increasing=True), np.eye(count)[-1]])

    inputs = np.linalg.inv(powers(points)).T
    scales = np.array([row[abs(row) > 1e-9][-1:] for row in inputs])  # a coefficient of 1 saves a multiplication
    return (inputs / scales).round(12), powers(taps) * scales, powers(points - taps + 1).T


def _apply(matrices: Sequence[Array], element: Callable[..., Expr]) -> Array:
    """A grid of expressions, with a matrix applied along each of its dimensions."""
    grid = np.frompyfunc(element, len(matrices), 1)(*np.indices([each.shape[1] for each in matrices]).astype(object))
    for dim, matrix in enumerate(matrices):
        lines = np.moveaxis(grid, dim, -1)
        grid = np.empty((*lines.shape[:-1], len(matrix)), object)
        for *line, row in np.ndindex(grid.shape):
            grid[*line, row] = _combination(matrix[row].tolist(), lines[*line])
        grid = np.moveaxis(grid, -1, dim)
    return np.asarray(grid)


def _combination(factors: Sequence[float], values: Array) -> Expr:
    """Terms whose factors differ only in sign are added first, and other rows share those sums."""
    alike: dict[float, list[tuple[float, Expr]]] = {}
    for factor, value in zip(factors, values):
        if factor:
            alike.setdefault(abs(factor), []).append((factor, value))
    total = None
    for (factor, term), *rest in sorted(alike.values(), key=lambda terms: terms[0][0] != 1):
        for other, value in rest:
            term = (operator.add if other == factor else operator.sub)(term, value)
        total = _multiply_add(factor, term, total) if total is not None else term if factor == 1 else term * factor
    assert total is not None
    return total


def _multiply_add(*operands: Expr | float) -> Expr:
    return expressions.call("intrinsic", "fmuladd", *operands)
