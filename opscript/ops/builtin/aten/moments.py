"""Variances, covariances and vector norms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opscript.ops.core.accumulation import (
    Dims,
    cast,
    count_along,
    reduced,
    require_inexact,
    widened,
)
from opscript.ops.core.declare import OUT, UNARY, composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Pair, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim, wrap_dims
from opscript.ops.core.staged import greatest, require, tensor_type
from opscript.ops.primitives.summation import add_up
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType


def _squared_size(x: Tensor) -> Tensor:
    return aten.square(aten.abs(x) if x.dtype.kind == "c" else x)


def first_along(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = aten.slice(x, dim, 0, 1)
    return x


def _moments(x: Tensor, dims: Dims, correction: float, keepdim: bool) -> Pair:
    """The variance and the mean, the second with its dimensions kept. In float64 no float32 square is out of range.

    One pass does for a narrower `x`: about any of its elements, the sums lose fewer digits than float64 has to spare.
    """
    wide, count = dtypes.promote(x.dtype, dtypes.FLOAT64), count_along(x, dims)
    if wide == x.dtype:
        centre = aten.mean(x, dims, True)
    else:
        first = aten.sum(first_along(x, wrap_dims(dims, x.ndim)), dims, True)  # 0 if there is none
        centre = cast(aten.where(aten.isfinite(first), first, 0), wide)
    # Written twice, so that native code computes the deviations for each sum and never stores them.
    offset = aten.sum(aten.sub(cast(x, wide), centre), dims, keepdim)
    squares = aten.sum(_squared_size(aten.sub(cast(x, wide), centre)), dims, keepdim)
    spread = aten.clamp_min(aten.sub(squares, aten.div(_squared_size(offset), greatest(count, 1))), 0)
    if wide == x.dtype:
        spread, mean = aten.where(aten.lt(squares, math.inf), spread, squares), centre
    else:
        mean = aten.add(centre, aten.div(aten.reshape(offset, centre.shape), count))
    return aten.div(spread, greatest(count - correction, 0)), mean


def _moments_of_array(x: Array, dims: Dims, correction: float, keepdim: bool) -> Pair:
    if x.dtype != dtypes.FLOAT32:
        return _moments(x, dims, correction, keepdim)
    deviations, axes, count = x.astype(dtypes.FLOAT64), wrap_dims(dims, x.ndim), count_along(x, dims)
    mean = add_up(deviations, axes, True, deviations.dtype)
    mean /= count
    deviations -= mean
    deviations *= deviations
    spread = add_up(deviations, axes, keepdim, deviations.dtype)
    spread /= max(count - correction, 0)
    return spread, mean


def _declare_spread(name: str) -> None:
    """`var`, `std`, `var_mean` or `std_mean`."""
    with_mean = name.endswith("_mean")
    returns = "(Tensor, Tensor)" if with_mean else "Tensor"

    def compute(
        moments: Callable[..., Pair], x: Tensor, dims: Dims, correction: float | None, keepdim: bool
    ) -> Tensor | Pair:
        require_inexact(x.dtype, name)
        spread, mean = moments(x, dims, 1 if correction is None else correction, keepdim)
        spread = cast(aten.sqrt(spread) if name.startswith("std") else spread, dtypes.to_real(x.dtype))
        return (spread, cast(aten.reshape(mean, spread.shape), x.dtype)) if with_mean else spread

    def shape(
        x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool
    ) -> TensorType | tuple[TensorType, TensorType]:
        require_inexact(x.dtype, name)
        spread = reduced(x, dims, keepdim, dtypes.to_real(x.dtype))
        return (spread, TensorType(x.dtype, spread.shape)) if with_mean else spread

    # `unbiased` is a correction of 1 or 0. The overload with `dim` comes first, because 1 also passes for a bool.
    @composite(
        f"aten::{name}.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> {returns}",
        f"aten::{name}.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)"
        f" -> {returns}",
        variants=OUT,
        fast=lambda *arguments: compute(_moments_of_array, *arguments),
        shape=shape,
        traits=Trait.MULTI_PASS,
    )
    def along(x: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> Tensor | Pair:
        return compute(_moments, x, dims, correction, keepdim)

    @composite(f"aten::{name}(Tensor self, bool unbiased=True) -> {returns}", traits=Trait.MULTI_PASS)
    def overall(x: Tensor, unbiased: bool) -> Tensor | Pair:
        return aten[name].dim(x, None, unbiased)


for _name in ("var", "std", "var_mean", "std_mean"):
    _declare_spread(_name)


def _check_weights(weights: Tensor, name: str, count: int) -> None:
    require(weights.ndim <= 1, "{} must have rank 0 or 1, not {}", name, weights.ndim)
    require(weights.size == count, "there are {} {} for {} observations", weights.size, name, count)
    require(aten.Bool(aten.all(aten.ge(weights, 0))), "{} must not be negative", name)


@composite(
    "aten::cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def cov(x: Tensor, correction: int, frequencies: Tensor | None, importances: Tensor | None) -> Tensor:
    require(x.ndim <= 2, "cov needs a tensor of rank 2 or less, not {}", x.ndim)
    require(x.dtype != dtypes.BOOL, "cov does not support tensors of dtype bool")
    x = cast(x if x.ndim == 2 else aten.reshape(x, [1, x.size]), dtypes.to_inexact(x.dtype))
    weights = aten.full([x.shape[1]], 1)
    for name, given, floating in (("fweights", frequencies, False), ("aweights", importances, True)):
        if given is not None:
            wanted = "floating-point numbers" if floating else "integers"
            require(dtypes.is_floating(given.dtype) == floating, "{} must be {}, not {}", name, wanted, given.dtype)
            _check_weights(given, name, x.shape[1])
            weights = aten.mul(weights, given)
    total = aten.sum(weights)
    if frequencies is not None or importances is not None:
        require(aten.Bool(aten.ne(total, 0)), "the weights add up to zero")
    centred = aten.sub(x, aten.div(aten.sum(aten.mul(x, weights), [1], True), total))
    if importances is None:
        freedom = aten.sub(total, correction)
    else:
        freedom = aten.sub(total, aten.div(aten.mul(aten.sum(aten.mul(weights, importances)), correction), total))
    products = aten.matmul(centred, aten.conj(aten.permute(aten.mul(centred, weights), [1, 0])))
    return aten.squeeze(aten.div(products, aten.clamp_min(freedom, 0)))


@composite("aten::corrcoef(Tensor self) -> Tensor", traits=Trait.MULTI_PASS)
def corrcoef(x: Tensor) -> Tensor:
    covariance = aten.cov(x)
    if covariance.ndim == 0:
        return aten.div(covariance, covariance)
    spread = aten.sqrt(aten.real(aten.diagonal(covariance)))
    ratio = aten.div(aten.div(covariance, aten.unsqueeze(spread, 1)), spread)
    if ratio.dtype.kind != "c":
        return aten.clamp(ratio, -1, 1)
    return aten.complex(aten.clamp(aten.real(ratio), -1, 1), aten.clamp(aten.imag(ratio), -1, 1))


def _norm_dtype(x: Tensor, dtype: DType | None) -> DType:
    require_inexact(x.dtype, "a norm")
    if dtype is not None:
        fits = dtypes.category(dtype) == dtypes.category(x.dtype) and dtypes.promote(x.dtype, dtype) == dtype
        require(fits, "the norm of a tensor of dtype {} cannot be taken in {}", x.dtype, dtype)
    return dtypes.to_real(x.dtype if dtype is None else dtype)


def _norm_of_array(x: Array, order: float, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    if order != 2 or dtype is not None or x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return vector_norm(x, order, dims, keepdim, dtype)
    return np.sqrt(add_up(x * x, wrap_dims(dims, x.ndim), keepdim, x.dtype))


@composite(
    "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
    "ScalarType? dtype=None) -> Tensor",
    variants=OUT,
    fast=_norm_of_array,
    shape=lambda x, order, dims, keepdim, dtype: reduced(x, dims, keepdim, _norm_dtype(x, dtype)),
    traits=Trait.MULTI_PASS,
)
def vector_norm(x: Tensor, order: float, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    result = _norm_dtype(x, dtype)
    x = widened(cast(x, dtype))
    if order == 2:
        return cast(aten.sqrt(aten.sum(_squared_size(x), dims, keepdim)), result)
    if order == 0:
        return cast(aten.sum(aten.ne(x, 0), dims, keepdim), result)
    if order < 0 or order == math.inf:
        require(count_along(x, dims) > 0, "a norm of order {} has no value for no elements", order)
    if abs(order) == math.inf:
        return cast((aten.amax if order > 0 else aten.amin)(aten.abs(x), dims or [], keepdim), result)
    if order == 1:
        return cast(aten.sum(aten.abs(x), dims, keepdim), result)
    return cast(aten.pow(aten.sum(aten.pow(aten.abs(x), order), dims, keepdim), 1 / order), result)


@composite(
    "aten::norm.Scalar(Tensor self, Scalar p=2) -> Tensor",
    "aten::norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor",
    "aten::norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType dtype) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def norm(
    x: Tensor, order: Scalar | None, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    return aten.linalg_vector_norm(cast(x, dtype), 2 if order is None else order, dims, keepdim)


@composite("aten::norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor", traits=Trait.MULTI_PASS)
def norm_in_dtype(x: Tensor, order: Scalar | None, dtype: DType) -> Tensor:
    return norm(x, order, dtype=dtype)


@composite(
    "aten::frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    variants=OUT,
    traits=Trait.MULTI_PASS,
)
def frobenius_norm(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    require(len(dims) <= 2, "a Frobenius norm takes at most 2 dimensions, not {}", len(dims))
    return aten.linalg_vector_norm(x, 2, dims, keepdim)


@composite("aten::dist(Tensor self, Tensor other, Scalar p=2) -> Tensor", traits=Trait.MULTI_PASS)
def dist(x: Tensor, y: Tensor, order: Scalar) -> Tensor:
    return aten.linalg_vector_norm(aten.sub(x, y), order)


@composite(
    "aten::renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor",
    variants=UNARY,
    shape=lambda x, *_: tensor_type(x),
    traits=Trait.MULTI_PASS,
    layout=CONTIGUOUS,
)
def renorm(x: Tensor, order: float, dim: int, limit: float) -> Tensor:
    require(x.ndim > 1, "renorm needs a tensor of rank 2 or more, not {}", x.ndim)
    require((order > 0) & (limit >= 0), "renorm needs a positive p, and a maxnorm that is not negative")
    others = [other for other in range(x.ndim) if other != wrap_dim(dim, x.ndim)]
    norms = aten.linalg_vector_norm(widened(x), order, others, True)
    return cast(aten.mul(x, aten.where(aten.gt(norms, limit), aten.div(limit, aten.add(norms, 1e-7)), 1)), x.dtype)
