"""Running totals, differences and integrals along a dimension."""

import math

import numpy as np

from opscript.ops.core.accumulation import cast, require_floating, size_along, widened
from opscript.ops.core.checks import along
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.operands import Operand, Pair, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim, wrap_dims
from opscript.ops.core.staged import greatest, is_tensor, require
from opscript.ops.primitives.scans import accumulate, scan_shape
from opscript.types import Array, dtypes


@kernel("aten::logcumsumexp(Tensor self, int dim) -> Tensor", shape=scan_shape, variants=OUT, aliases=["_logcumsumexp"])
def logcumsumexp(x: Array, dim: int) -> Array:
    if x.dtype.kind != "c":
        require_floating(x.dtype, "logcumsumexp")
        return accumulate(np.logaddexp, x, dim, x.dtype)
    # NumPy has no complex logaddexp to accumulate, so the span that each total covers doubles in steps.
    terms = np.moveaxis(np.atleast_1d(x), wrap_dim(dim, x.ndim), 0)
    totals = terms.copy("K")
    for power in range(max(len(totals) - 1, 0).bit_length()):
        totals[2**power :] = aten.logaddexp(totals[2**power :], totals[: -(2**power)])
    _turn_as_if_in_order(totals, terms)
    return np.moveaxis(totals, 0, dim).reshape(x.shape)


def _turn_as_if_in_order(totals: Array, terms: Array) -> None:
    """Give each logarithm the branch that adding one term at a time does: that of the larger of its two operands."""
    restarts = terms[1:].real > totals[:-1].real
    turns = np.zeros(totals.shape)  # how far each total is off, if the one before it is not
    turns[1:] = np.nan_to_num(np.rint((aten.logaddexp(totals[:-1], terms[1:]) - totals[1:]).imag / math.tau))
    steps = np.arange(len(totals)).reshape(-1, *[1] * (totals.ndim - 1))
    starts = np.maximum.accumulate(np.concatenate([np.zeros_like(turns[:1], bool), restarts]) * steps)
    running = turns.cumsum(0)
    totals.imag += math.tau * (running - np.take_along_axis(running - turns, starts, 0))


def _neighbours(x: Tensor, dim: int) -> Pair:
    """Each element but the last, and the one that follows it."""
    return aten.slice(x, dim, 0, greatest(size_along(x, dim) - 1, 0)), aten.slice(x, dim, 1)


@composite(
    "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def diff(x: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    require(x.ndim > 0, "diff needs a tensor of rank 1 or more")
    require(n >= 0, "the order of a difference must not be negative, and is {}", n)
    if n == 0:
        return aten.clone(x)
    if prepend is not None or append is not None:
        x = aten.cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        left, right = _neighbours(x, dim)
        x = aten.logical_xor(right, left) if x.dtype == dtypes.BOOL else aten.sub(right, left)
    return x


def _trapezoids(y: Tensor, x: Operand, dim: int) -> Tensor:
    """The area between each two neighbours. `x` holds their positions, or is their distance."""
    require(y.dtype != dtypes.BOOL, "tensors of dtype bool cannot be integrated")
    if not is_tensor(x):
        return aten.mul(aten.add(*_neighbours(cast(y, dtypes.to_inexact(y.dtype)), dim)), x / 2)
    if x.ndim == 1:
        require(x.size == size_along(y, dim), "there must be one position for each of the values")
        x = along(x, wrap_dim(dim, y.ndim), y.ndim)
    widths = aten.diff(aten.reshape(x, [*[1] * (y.ndim - x.ndim), *x.shape]), 1, wrap_dim(dim, y.ndim))
    return aten.div(aten.mul(aten.add(*_neighbours(y, dim)), widths), 2)


@composite(
    "aten::trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
    "aten::trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor",
    "aten::trapz.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
    "aten::trapz.dx(Tensor y, *, float dx=1.0, int dim=-1) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def trapezoid(y: Tensor, x: Operand, dim: int) -> Tensor:
    return aten.sum(_trapezoids(y, x, dim), [wrap_dim(dim, y.ndim)])


@composite(
    "aten::cumulative_trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
    "aten::cumulative_trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def cumulative_trapezoid(y: Tensor, x: Operand, dim: int) -> Tensor:
    return aten.cumsum(_trapezoids(y, x, dim), wrap_dim(dim, y.ndim))


def _derivative(y: Tensor, spacing: Operand, dim: int, edge_order: int) -> Tensor:
    """The slope, at each point, of the parabola through it and its neighbours."""
    require(size_along(y, dim) > edge_order, "gradient needs more than {} values along each dimension", edge_order)
    dim = wrap_dim(dim, y.ndim)
    if is_tensor(spacing) and spacing.ndim:
        require(spacing.ndim == 1, "the coordinates for gradient must be vectors")
        require(spacing.size == size_along(y, dim), "there must be one coordinate for each of the values")
        steps = along(aten.diff(spacing), dim, y.ndim)
    else:
        steps = aten.mul(along(aten.full([size_along(y, dim) - 1], 1, dtype=y.dtype), dim, y.ndim), spacing)
    dim -= y.ndim  # `steps` lacks the leading dimensions
    slopes = aten.div(aten.diff(y, 1, dim), steps)
    before, after = _neighbours(steps, dim)
    bends = aten.div(aten.diff(slopes, 1, dim), aten.add(before, after))
    inner = aten.addcmul(_neighbours(slopes, dim)[0], bends, before)
    first, last = aten.slice(slopes, dim, 0, 1), aten.slice(slopes, dim, -1)
    if edge_order == 2:
        first = aten.addcmul(first, aten.slice(bends, dim, 0, 1), aten.slice(steps, dim, 0, 1), value=-1)
        last = aten.addcmul(last, aten.slice(bends, dim, -1), aten.slice(steps, dim, -1))
    return aten.cat([first, inner, last], dim)


@composite(
    "aten::gradient.scalarint(Tensor self, *, Scalar? spacing=None, int? dim=None, int edge_order=1) -> Tensor[]",
    "aten::gradient.scalararray(Tensor self, *, Scalar spacing, int[] dim, int edge_order=1) -> Tensor[]",
    "aten::gradient.scalarrayint(Tensor self, *, Scalar[] spacing, int? dim=None, int edge_order=1) -> Tensor[]",
    "aten::gradient.scalarrayarray(Tensor self, *, Scalar[] spacing, int[] dim, int edge_order=1) -> Tensor[]",
    "aten::gradient.tensorarrayint(Tensor self, *, Tensor[] spacing, int? dim=None, int edge_order=1) -> Tensor[]",
    "aten::gradient.tensorarray(Tensor self, *, Tensor[] spacing, int[] dim, int edge_order=1) -> Tensor[]",
    traits=Trait.MULTI_PASS,
)
def gradient(
    y: Tensor, spacing: Scalar | list[Operand] | None, dim: int | list[int] | None, edge_order: int
) -> list[Tensor]:
    require(edge_order in (1, 2), "edge_order must be 1 or 2, not {}", edge_order)
    require(y.dtype not in (dtypes.BOOL, dtypes.UINT8), "gradient does not support tensors of dtype {}", y.dtype)
    dims = range(y.ndim) if dim is None else dim if isinstance(dim, list) else [dim]
    spacings = spacing if isinstance(spacing, list) else [1 if spacing is None else spacing] * len(dims)
    require(len(spacings) == len(dims), "gradient has {} spacings for {} dimensions", len(spacings), len(dims))
    require(len(wrap_dims(dims, y.ndim)) == len(dims), "gradient needs at least one dimension")
    y = cast(y, dtypes.to_inexact(y.dtype))
    slopes = []
    for step, each in zip(spacings, dims):
        dtype = aten.result_type(y, step)
        slopes.append(
            cast(_derivative(widened(y), widened(step) if is_tensor(step) else step, each, edge_order), dtype)
        )
    return slopes


@composite("aten::gradient.array(Tensor self, *, int[] dim, int edge_order=1) -> Tensor[]", traits=Trait.MULTI_PASS)
def gradient_by_unit_steps(y: Tensor, dims: list[int], edge_order: int) -> list[Tensor]:
    return gradient(y, None, dims, edge_order)
