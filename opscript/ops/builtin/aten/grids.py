"""Sampling an image or a volume at the points of a grid."""

import itertools
import math
from collections.abc import Sequence

from opscript.ops.builtin.aten.resizing import neighbours
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import along, require_dtype, require_rank, require_same_dtype, require_shape
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, require
from opscript.types import dtypes

INTERPOLATIONS = ("bilinear", "nearest", "bicubic")  # in the order of their codes
PADDINGS = ("zeros", "border", "reflection")


def _confined(position: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    if padding == "reflection":
        low, span = (0.0, greatest(size - 1, 1)) if align_corners else (-0.5, size)
        phase = aten.remainder(aten.abs(aten.sub(position, low)), 2 * span)
        position = aten.add(aten.minimum(phase, aten.sub(2 * span, phase)), low)
    return position if padding == "zeros" else aten.clamp(position, 0, size - 1)


def _reads(
    coordinate: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Along one dimension, each index to read, whether it is inside the input, and its weight."""
    position = aten.mul(aten.add(coordinate, 1), (size - 1 if align_corners else size) / 2)
    position = position if align_corners else aten.sub(position, 0.5)
    found: Sequence[tuple[Tensor, Tensor | None]]
    if mode == "bicubic":
        found = [(_confined(at, size, padding, align_corners), weight) for at, weight in neighbours(position, True)]
    else:
        position = _confined(position, size, padding, align_corners)
        found = [(aten.round(position), None)] if mode == "nearest" else neighbours(position, False)
    inside = [aten.logical_and(aten.ge(at, 0), aten.lt(at, size)) for at, _ in found]
    return [(cast(aten.where(ok, at, 0.0), dtypes.INT64), ok, weight) for ok, (at, weight) in zip(inside, found)]


@composite(
    "aten::grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)"
    " -> Tensor",
    aliases=["grid_sampler_2d", "grid_sampler_3d"],
    traits=Trait.MULTI_PASS,
    layout=CONTIGUOUS,
)
def grid_sampler(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    require_rank("grid_sampler", x, 4, 5)
    require_dtype("grid_sampler", x, "f")
    require_same_dtype("grid_sampler", x, grid)
    batch, channels, *sizes = x.shape
    require_rank("this grid", grid, x.ndim)
    require_shape("the grid", grid, (batch, *grid.shape[1:-1], len(sizes)))
    require(interpolation in range(3) and padding in range(3), "the modes of grid_sampler are 0, 1 and 2")
    modes = INTERPOLATIONS[interpolation], PADDINGS[padding]
    require(modes[0] != "bicubic" or len(sizes) == 2, "bicubic sampling needs a tensor of rank 4")
    require(math.prod(sizes) > 0, "there is nothing to sample in shape {}", x.shape)
    points, area = widened(grid), math.prod(sizes)
    # A row for each pixel, then one of zeros for every point that falls outside.
    pixels = aten.transpose(aten.reshape(widened(x), [batch, channels, area]), 1, 2)
    table = aten.reshape(aten.constant_pad_nd(pixels, [0, 0, 0, 1]), [batch * (area + 1), channels])
    image_starts = along(aten.mul(aten.arange(batch), area + 1), 0, x.ndim - 1)
    reads = [_reads(aten.select(points, -1, -1 - dim), size, *modes, align_corners) for dim, size in enumerate(sizes)]
    total = None
    for (index, inside, weight), *others in itertools.product(*reads):
        for size, (inner, also_inside, factor) in zip(sizes[1:], others):
            index, inside = aten.add(inner, index, alpha=size), aten.logical_and(inside, also_inside)
            weight = None if weight is None else aten.mul(weight, factor)
        term = aten.embedding(table, aten.add(aten.where(inside, index, area), image_starts))
        term = term if weight is None else aten.mul(term, aten.unsqueeze(weight, -1))
        total = term if total is None else aten.add(total, term)
    return aten.contiguous(cast(aten.movedim(total, -1, 1), x.dtype))


@composite(
    "aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor", traits=Trait.MULTI_PASS
)
def affine_grid_generator(theta: Tensor, shape: list[int], align_corners: bool) -> Tensor:
    require(len(shape) in (4, 5), "affine_grid needs the shape of images or of volumes, not {}", shape)
    batch, _, *sizes = shape
    count = len(sizes)
    require_shape("theta", theta, (batch, count, count + 1), ValueError)
    columns = aten.reshape(widened(theta), [batch, *[1] * count, count, count + 1])
    grid = aten.select(columns, -1, count)
    for dim, size in enumerate(sizes, 1):
        offsets = aten.sub(aten.mul(aten.arange(size, dtype=columns.dtype), 2), size - 1)
        centres = aten.div(offsets, greatest(size - 1, 1) if align_corners else size)
        grid = aten.add(grid, aten.mul(along(centres, dim, count + 2), aten.select(columns, -1, count - dim)))
    return cast(grid, theta.dtype)
