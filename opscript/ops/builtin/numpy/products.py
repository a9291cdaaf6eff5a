"""Products of vectors, matrices and tensors, and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._loops import apply
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_arrays,
    as_axes,
    as_int,
    flat_or_along,
    is_int,
    is_sequence,
    only_if,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import require
from opscript.types import dtypes


def _factors(*values: ArrayLike) -> list[Tensor]:
    factors = as_arrays(values)
    only_if(factors[0].dtype != dtypes.BOOL, "a product of bools")
    return factors


@function("matmul(x1, x2, out=None)", "linalg.matmul(x1, x2)", does=Does.SCALARS)
def matmul(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = _factors(a, b)
    only_if(x.ndim and y.ndim, "a product of scalars")
    return aten.matmul(x, y)


def _contract(x: Tensor, y: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
    for one, other in zip(left, right):
        require(x.shape[one] == y.shape[other], "shapes {} and {} not aligned", list(x.shape), list(y.shape))
    return aten.tensordot(x, y, list(left), list(right))


@function("dot(a, b, out=None)", does=Does.SCALARS)
def dot(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = _factors(a, b)
    if not x.ndim or not y.ndim:
        return aten.mul(x, y)
    return aten.matmul(x, y) if y.ndim < 3 else _contract(x, y, [x.ndim - 1], [y.ndim - 2])


@function("inner(a, b)", does=Does.SCALARS)
def inner(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = _factors(a, b)
    return dot(x, aten.transpose(y, -1, -2) if y.ndim > 1 and x.ndim else y)


@function("vdot(a, b)", does=Does.SCALARS)
def vdot(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = (flat_or_along(each, None)[0] for each in _factors(a, b))
    return aten.matmul(apply("conjugate", x) if x.dtype.kind == "c" else x, y)


@function("outer(a, b, out=None)")
def outer(a: ArrayLike, b: ArrayLike) -> object:
    return apply("multiply", aten.unsqueeze(flat_or_along(a, None)[0], 1), flat_or_along(b, None)[0])


@function("tensordot(a, b, axes=2)", "linalg.tensordot(x1, x2, *, axes=2)")
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any) -> Tensor:
    x, y = _factors(a, b)
    if is_int(axes):
        axes = range(-int(as_int(axes)), 0), range(int(as_int(axes)))
    only_if(is_sequence(axes) and len(axes) == 2, "axes that are no pair")
    left, right = as_axes(axes[0], x.ndim), as_axes(axes[1], y.ndim)
    only_if(len(left) == len(right), "axes that do not pair up")
    return _contract(x, y, left, right)


@function("kron(a, b)")
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    return aten.kron(*_factors(a, b))


@function("cross(a, b, axisa=-1, axisb=-1, axisc=-1, axis=None)", "linalg.cross(x1, x2, *, axis=-1)")
def cross(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = _factors(a, b)
    only_if(x.ndim and y.ndim and x.shape[-1] == 3 and y.shape[-1] == 3, "vectors that are not of three items")

    def term(one: int, other: int) -> Tensor:
        return aten.mul(aten.select(x, -1, one % 3), aten.select(y, -1, other % 3))

    return aten.stack([aten.sub(term(at + 1, at + 2), term(at + 2, at + 1)) for at in range(3)], -1)


@function(
    "einsum(starred, *, optimize=False, dtype=None)",
    does=Does.SCALARS | Does.SHARE,
    kernel=lambda values, optimize, dtype: np.einsum(*values, optimize=optimize, dtype=dtype),
)
def einsum(values: Sequence[Any], optimize: object) -> Tensor:
    only_if(is_sequence(values) and len(values) > 2 and isinstance(values[0], str), "a sum that may give a view")
    factors = _factors(*values[1:])
    found = aten.einsum(values[0], factors)
    only_if(found.dtype == factors[0].dtype, "a sum of small integers")
    only_if(found.ndim or not known(optimize), "an array of rank 0")
    return found


def _correlation(x: Tensor, window: Tensor, mode: str) -> Tensor:
    only_if(x.ndim == window.ndim == 1 and known(mode) in ("valid", "same", "full"), "arguments that are no vectors")
    only_if(x.dtype.kind == "f" and 0 < window.size <= x.size, "a window that is longer than the data, or not real")
    length = window.size
    padding = {"valid": [0, 0], "same": [length // 2, (length - 1) // 2], "full": [length - 1, length - 1]}[mode]
    # Zeros beside an infinite weight would give NaNs that NumPy does not have.
    inside = aten.constant_pad_nd(aten.ones(x.shape, dtype=dtypes.BOOL), padding, False)
    terms = aten.mul(aten.unfold(aten.constant_pad_nd(x, padding, 0) if mode != "valid" else x, 0, length, 1), window)
    return aten.sum(terms if mode == "valid" else aten.where(aten.unfold(inside, 0, length, 1), terms, 0), [1])


@function("correlate(a, v, mode='valid')")
def correlate(a: ArrayLike, v: ArrayLike, mode: str) -> Tensor:
    x, window = _factors(a, v)
    return _correlation(x, window, mode)


@function("convolve(a, v, mode='full')")
def convolve(a: ArrayLike, v: ArrayLike, mode: str) -> Tensor:
    x, window = _factors(a, v)
    return _correlation(x, aten.flip(window, [-1]), mode)


left_to_numpy("vecdot(x1, x2, *, axis=-1)", "linalg.vecdot(x1, x2, *, axis=-1)", "linalg.outer(x1, x2)")
left_to_numpy("matvec(x1, x2)", "vecmat(x1, x2)", "linalg.multi_dot(arrays)")
