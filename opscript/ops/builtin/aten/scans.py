"""Running totals, differences and integrals along a dimension."""

import itertools
import math

import numpy as np

from opscript.ops.builtin.aten._common import cast, require_floating, require_ordered, size_along, total_dtype, widened
from opscript.ops.builtin.aten._operands import along
from opscript.ops.core.declare import OUT, UNARY, composite, kernel
from opscript.ops.core.operands import Operand, Pair, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim, wrap_dims
from opscript.ops.core.staged import greatest, is_tensor, require, tensor_type
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_WIDE = 256


def _scan_shape(x: Tensor, dim: int) -> TensorType:
    if tensor_type(x).shape is not None:
        wrap_dim(dim, x.ndim)
    return tensor_type(x)


def _total_shape(x: Tensor, dim: int, dtype: DType | None) -> TensorType:
    known = _scan_shape(x, dim)
    return TensorType(dtype if known.dtype is None else total_dtype(known.dtype, dtype), known.shape)


def _accumulate(function: np.ufunc, x: Array, dim: int, dtype: DType) -> Array:
    """As in torch, a running total of float32 is kept in float64."""
    axis, wide = wrap_dim(dim, x.ndim), dtypes.for_arithmetic(dtype)
    if dtype in (dtypes.FLOAT32, dtypes.COMPLEX64):
        wide = dtypes.promote(dtype, dtypes.FLOAT64)
    return _scan(function, cast(x, dtype).astype(wide), axis).astype(dtype, copy=False)


def _scan(function: np.ufunc, x: Array, axis: int) -> Array:
    """`function.accumulate`, in place. NumPy's is never vectorised, so wide slices are better taken one by one."""
    if x.ndim and x.size >= _WIDE * x.shape[axis] > 0 and x.strides[axis] > x.itemsize:
        for before, slice_ in itertools.pairwise(np.moveaxis(x, axis, 0)):
            function(before, slice_, out=slice_)
    elif x.ndim:
        function.accumulate(x, axis, x.dtype, x)
    return x


@kernel(
    "aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    shape=_total_shape,
    variants=UNARY,
    traits=Trait.PRIMITIVE | Trait.MULTI_PASS,
)
def cumsum(x: Array, dim: int, dtype: DType | None) -> Array:
    return _accumulate(np.add, x, dim, total_dtype(x.dtype, dtype))


@kernel(
    "aten::cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    shape=_total_shape,
    variants=UNARY,
    traits=Trait.PRIMITIVE | Trait.MULTI_PASS,
)
def cumprod(x: Array, dim: int, dtype: DType | None) -> Array:
    return _accumulate(np.multiply, x, dim, total_dtype(x.dtype, dtype))


@kernel(
    "aten::logcumsumexp(Tensor self, int dim) -> Tensor", shape=_scan_shape, variants=OUT, aliases=["_logcumsumexp"]
)
def logcumsumexp(x: Array, dim: int) -> Array:
    if x.dtype.kind != "c":
        require_floating(x.dtype, "logcumsumexp")
        return _accumulate(np.logaddexp, x, dim, x.dtype)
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


def _extremes_shape(x: Tensor, dim: int) -> tuple[TensorType, TensorType]:
    known = _scan_shape(x, dim)
    return known, TensorType(dtypes.INT64, known.shape)


def _running_extremes(pick: np.ufunc, x: Array, dim: int) -> tuple[Array, Array]:
    """Of equal values the last one counts, and so does each NaN."""
    require_ordered(x.dtype, f"cum{pick.__name__[:3]}")
    axis, line = wrap_dim(dim, x.ndim), np.atleast_1d(x)
    values = _scan(pick, line.copy(), axis)
    steps = np.arange(line.shape[axis]).reshape(-1, *[1] * (line.ndim - axis - 1))
    indices = _scan(np.maximum, ((line == values) | (line != line)) * steps, axis)
    return values.reshape(x.shape), indices.reshape(x.shape)


@kernel(
    "aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)",
    shape=_extremes_shape,
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
)
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extremes(np.maximum, x, dim)


@kernel(
    "aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)",
    shape=_extremes_shape,
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
)
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extremes(np.minimum, x, dim)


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
