"""Sorting, searching, counting, sets, and arrays of indices."""

from __future__ import annotations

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
    only_if(x.ndim == 1 and x.dtype.kind == "i" and known(side) in ("left", "right"), "where NaNs belong")
    return aten.searchsorted(x, values, side=side)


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
left_to_numpy(f"histogram(a, bins=10, range=None, density=None, weights=None){_PAIR}", does=Does.SHARE)
