"""The order of a product's loops, which decides what stays in cache and what a thread's task is."""

from __future__ import annotations

from typing import NamedTuple

from opscript.codegen.native.cpu.analysis import Analysis, Context
from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.packing import renumbered
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.passes.fusion import is_contraction
from opscript.codegen.native.plan import Loop, Map, as_size
from opscript.types import sizes
from opscript.types.sizes import Symbol


class _Roles(NamedTuple):
    wide: Expr  # the factor that is loaded as vectors, which the rows of a block share
    batch: list[Loop]
    columns: list[Loop]
    rows: list[Loop]


def _roles(member: BlockedNest) -> _Roles | None:
    nest, blocking = member
    products = [expr for expr in nest.reductions() if expr.data == "dot"]
    if len(products) != 1 or blocking.jam is None or blocking.vector not in [loop.index for loop in nest.loops]:
        return None
    wide, other = sorted(products[0].args, key=lambda factor: blocking.jam in factor.symbols)
    if blocking.vector in other.symbols:  # depthwise: no operand is read often enough to be worth an order
        return None
    batch = [loop for loop in nest.loops if loop.index in wide.symbols & other.symbols]
    columns = [loop for loop in nest.loops if loop.index in wide.symbols and loop not in batch]
    return _Roles(wide, batch, columns, [loop for loop in nest.loops if loop.index not in wide.symbols])


def reordered(member: BlockedNest, context: Context) -> BlockedNest:
    """Columns outermost make a tile a few panels of the wide factor. Rows outermost need all of that in cache."""
    if (roles := _roles(member)) is None:
        return _short_side_inward(member, context)
    (nest, blocking), (wide, batch, columns, rows) = member, roles
    assert blocking.vector is not None
    count, width, height, depth = (
        context.example(sizes.product(loop.extent for loop in loops)) for loops in (batch, columns, rows, nest.inner)
    )
    panels, blocks = width / blocking.step(blocking.vector), height / blocking.rows
    tuning, cores = context.target.tuning, context.target.cores
    resident = tuning.resident_bytes // wide.dtype.itemsize
    is_resident = count * width * depth <= resident and height >= width
    is_tall = height >= tuning.tall_rows * cores and height * (width + depth) > 2 * resident and count == 1
    if not Analysis(nest, context).is_settled(wide):
        # Long rows are best passed on a few at a time, as attention's scores are.
        has_long_rows = width * depth <= resident < height * max(width, depth)
        by_columns = not has_long_rows and panels >= min(2 * cores, blocks)
    elif (is_resident and blocks >= cores) or is_tall:
        return renumbered(nest, blocking, [*rows, *batch, *columns])
    else:
        by_columns = _has_whole_panels(member, columns) or count * panels >= min(cores, blocks)
    return renumbered(nest, blocking, [*batch, *columns, *rows] if by_columns else [*batch, *rows, *columns])


def _short_side_inward(member: BlockedNest, context: Context) -> BlockedNest:
    """A transposition with few squares along its outer loop would have as few tasks, and each would read all."""
    nest, blocking = member
    if not isinstance(nest, Map) or not 1 < blocking.rows == blocking.lanes or nest.loops[0].index != blocking.jam:
        return member
    short, *others = nest.loops
    length, rest = (context.example(sizes.product(loop.extent for loop in part)) for part in ([short], others))
    is_short = length < context.target.tuning.few_squares * context.target.cores * blocking.rows and length * 4 < rest
    return renumbered(nest, blocking, [*others, short]) if is_short else member


def _has_whole_panels(member: BlockedNest, columns: list[Loop]) -> bool:
    index, extent = columns[-1]
    return len(columns) == 1 and isinstance(extent, int) and extent % member.blocking.step(index) == 0


def by_panels(member: BlockedNest, context: Context) -> BlockedNest:
    """With a loop over the panels of the weights, a task can be some of the rows of one: there are many more tasks."""
    if (roles := _roles(member)) is None:
        return _depthwise_by_panels(member, context)
    nest, (wide, batch, columns, rows) = member.nest, roles
    if nest.loops != [*batch, *columns, *rows] or not _has_whole_panels(member, columns):
        return member
    if not Analysis(nest, context).is_settled(wide):  # it is packed tile by tile, by the nest before this one
        return member
    return _in_panels(member, batch, columns[0], rows)


def _depthwise_by_panels(member: BlockedNest, context: Context) -> BlockedNest:
    """With more channels than positions, the product before is shared out by panels, so each core keeps its own."""
    nest, blocking = member
    if not is_contraction(nest) or blocking.jam is None or nest.loops[-1].index != blocking.vector:
        return member
    *rows, channels = nest.loops
    positions = context.example(sizes.product(loop.extent for loop in rows))
    if not _has_whole_panels(member, [channels]) or positions > context.example(channels.extent):
        return member
    return _in_panels(member, [], channels, rows)


def _in_panels(member: BlockedNest, batch: list[Loop], columns: Loop, rows: list[Loop]) -> BlockedNest:
    (nest, blocking), (index, extent) = member, columns
    width = blocking.step(index)
    panel, lane = Symbol("$panel"), Symbol("$lane", 0, width - 1)
    loops = [*batch, *[Loop(panel, extent // width)] * (extent != width), *rows, Loop(lane, width)]
    first = as_size(panel) * width if extent != width else 0
    split = nest.reindexed({index: first + as_size(lane)}, loops, nest.inner)
    return renumbered(split, blocking._replace(vector=lane), loops)
