"""Sorting, searching, counting, sets, and arrays of indices."""

from __future__ import annotations

from opscript.ops.builtin.numpy import creation, subscripts
from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_arrays,
    as_int,
    converted,
    flat_or_along,
    only_if,
)
from opscript.ops.core.checks import require_all
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import greatest, require
from opscript.types import NDARRAY, TupleType, Type
from opscript.types.dtypes import FLOAT64, INT64

_SORTING = "(a, axis=-1, kind=None, order=None, *, stable=None)"
_PARTITION = "(a, kth, axis=-1, kind='introselect', order=None)"
_PAIR, _INDICES = " -> (ndarray, ndarray)", " -> ((ndarray, ...))"


def _sorted(a: ArrayLike, axis: int | None) -> tuple[Tensor, Tensor]:
    x, dim = flat_or_along(a, axis)
    only_if(x.dtype.kind != "c", "an order of complex numbers")
    return aten.sort(x, stable=True, dim=dim)


@function(f"sort{_SORTING}")
def sort(a: ArrayLike, axis: int | None) -> Tensor:
    return _sorted(a, axis)[0]


@function(f"argsort{_SORTING}")
def argsort(a: ArrayLike, axis: int | None, kind: str | None, stable: bool | None) -> Tensor:
    is_stable = (known(kind), known(stable)) in (("stable", None), ("mergesort", None), (None, True))
    only_if(is_stable, "the order in which NumPy's unstable sort leaves equal elements")
    return _sorted(a, axis)[1]


@function("searchsorted(a, v, side='left', sorter=None)", does=Does.SCALARS)
def searchsorted(a: ArrayLike, v: ArrayLike, side: str) -> Tensor:
    x, values = as_arrays([a, v])
    only_if(x.ndim == 1 and x.dtype.kind in "iuf" and known(side) in ("left", "right"), "data that are no real vector")
    places, step = aten.zeros(values.shape, dtype=INT64), 1
    while step <= x.size:
        step *= 2
    while step := step // 2:  # as many steps for every value, so that they vectorise
        further = aten.add(places, step)
        item = subscripts.getitem(x, aten.sub(aten.clamp(further, None, x.size), 1))
        is_past = _precedes(item, values) if side == "left" else aten.logical_not(_precedes(values, item))
        places = aten.where(aten.logical_and(aten.le(further, x.size), is_past), further, places)
    return places


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    """NaNs sort last."""
    return aten.logical_or(aten.lt(x, y), aten.logical_and(aten.eq(x, x), aten.ne(y, y)))


@function(f"histogram(a, bins=10, range=None, density=None, weights=None){_PAIR}", does=Does.SHARE)
def histogram(a: ArrayLike, bins: int, weights: ArrayLike) -> tuple[Tensor, Tensor]:
    x, count = flat_or_along(a, None)[0], as_int(bins)
    amounts = aten.ones(x.shape, dtype=INT64) if weights is None else flat_or_along(weights, None)[0]
    is_plain = x.dtype == FLOAT64 and (weights is None or as_array(weights).shape == as_array(a).shape)
    only_if(is_plain and amounts.dtype in (INT64, FLOAT64) and x.size > 0 and count > 0, "data that are not plain")
    low, high = aten.amin(x, [0]), aten.amax(x, [0])
    require_all(aten.isfinite(aten.stack([low, high])), "the range of the data is not finite", ValueError)
    margin = aten.mul(converted(aten.eq(low, high), FLOAT64), 0.5)
    low, high = aten.sub(low, margin), aten.add(high, margin)
    edges = creation.linspace(low, high, count + 1, True, None)
    require_all(
        aten.lt(aten.slice(edges, 0, 0, -1), aten.slice(edges, 0, 1)), "Too many bins for data range", ValueError
    )
    # Rounding may put an element next to its bin, so the edges have the last word.
    guess = converted(aten.mul(aten.div(aten.sub(x, low), aten.sub(high, low)), count), INT64)
    guess = aten.clamp(guess, 0, count - 1)
    is_below, is_above = aten.lt(x, aten.index(edges, [guess])), aten.ge(x, aten.index(edges, [aten.add(guess, 1)]))
    places = aten.clamp(aten.sub(aten.add(guess, is_above), converted(is_below, INT64)), 0, count - 1)
    return aten.index_add(aten.zeros([count], dtype=amounts.dtype), 0, places, amounts), edges


@function("bincount(x, weights=None, minlength=0)")
def bincount(a: ArrayLike, weights: ArrayLike, minlength: int) -> Tensor:
    x, least_length = as_array(a), as_int(minlength)
    only_if(x.ndim == 1 and x.dtype.kind in "iu" and x.dtype.name != "uint64" and x.size > 0, "no vector of integers")
    places = converted(x, INT64)
    require(least_length >= 0, "'minlength' must not be negative")
    require_all(aten.ge(places, 0), "'list' argument must have no negative elements", ValueError)
    amounts = aten.ones_like(places) if weights is None else as_array(weights)
    only_if(amounts.shape == x.shape and amounts.dtype.kind != "c", "weights of another shape")
    amounts = amounts if weights is None else converted(amounts, FLOAT64)
    counts = aten.zeros([greatest(aten.item(aten.amax(places, [0])) + 1, least_length)], dtype=amounts.dtype)
    return aten.index_add(counts, 0, places, amounts)


@function(f"unravel_index(indices, shape, order='C'){_INDICES}", does=Does.SCALARS)
def unravel_index(indices: ArrayLike, shape: object) -> tuple[Tensor, ...]:
    x, found = as_array(indices), []
    only_if(x.dtype.kind == "i" and isinstance(shape, tuple | list) and shape, "indices or a shape of another kind")
    rest = converted(x, INT64)
    for size in [as_int(each) for each in shape][::-1]:  # type: ignore[attr-defined]
        only_if(size > 0, "a shape that is empty")
        found.append(aten.remainder(rest, size))
        rest = aten.floor_divide(rest, size)
    require_all(aten.eq(rest, 0), "an index is out of bounds for this shape", ValueError)
    return tuple(found[::-1])


def _arrays(*flags: bool) -> Type:
    return TupleType((NDARRAY,) * (1 + sum(flags))) if any(flags) else NDARRAY


left_to_numpy(
    "unique(ar, return_index=False, return_inverse=False, return_counts=False, axis=None, *, equal_nan=True) -> Any",
    result=lambda return_index, return_inverse, return_counts: _arrays(return_index, return_inverse, return_counts),
)
left_to_numpy(
    "intersect1d(ar1, ar2, assume_unique=False, return_indices=False) -> Any",
    result=lambda return_indices: _arrays(return_indices, return_indices),
)
left_to_numpy(f"ndarray.sort{_SORTING} -> ()", f"ndarray.partition{_PARTITION} -> ()", does=Does.WRITE)
left_to_numpy(
    f"partition{_PARTITION}",
    f"argpartition{_PARTITION}",
    "lexsort(keys, axis=-1)",
    "sort_complex(a)",
    "digitize(x, bins, right=False)",
    "unique_values(x)",
    "unique_counts(x) -> (ndarray values, ndarray counts)",
    "unique_inverse(x) -> (ndarray values, ndarray inverse_indices)",
    "unique_all(x) -> (ndarray values, ndarray indices, ndarray inverse_indices, ndarray counts)",
    "isin(element, test_elements, assume_unique=False, invert=False)",
    "union1d(ar1, ar2)",
    *(f"{name}(ar1, ar2, assume_unique=False)" for name in ("setdiff1d", "setxor1d")),
    "histogram_bin_edges(a, bins=10, range=None, weights=None)",
    "histogram2d(x, y, bins=10, range=None, density=None, weights=None) -> (ndarray, ndarray, ndarray)",
    "histogramdd(sample, bins=10, range=None, density=None, weights=None) -> (ndarray, ndarray[])",
    "ravel_multi_index(multi_index, dims, mode='raise', order='C')",
    *(f"{name}_indices(n, k=0, m=None){_PAIR}" for name in ("triu", "tril")),
    *(f"{name}_indices_from(arr, k=0){_PAIR}" for name in ("triu", "tril")),
    f"diag_indices(n, ndim=2){_INDICES}",
    f"diag_indices_from(arr){_INDICES}",
)
