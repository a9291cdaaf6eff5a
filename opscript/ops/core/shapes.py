"""Arithmetic on dimensions and shapes, for kernels, composites and shape rules alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from opscript.ops.core.staged import Undecided, greatest, least, proved, require, size_of
from opscript.types import sizes
from opscript.types.sizes import Size

Replacement = TypeVar("Replacement", bound=int | None)  # None is a size that depends on the data


def wrap_dim(dim: int, rank: int) -> int:
    """A dimension counted from 0. As in torch, a rank-0 tensor has the dimensions 0 and -1."""
    dim, rank = int(dim), rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range: expected {-rank} to {rank - 1}")
    return dim % rank


def wrap_dims(dims: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The dimensions that a reduction takes, in order: all of them for None or an empty list."""
    if not dims:
        return tuple(range(rank))
    if len(dims) == 1 and rank:
        return (wrap_dim(dims[0], rank),)
    wrapped = sorted(wrap_dim(dim, rank) for dim in dims)
    require(len(set(wrapped)) == len(wrapped), "a dimension appears twice in {}", dims)
    return tuple(wrapped) if rank else ()


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims]


def with_size(shape: Sequence[int], dim: int, size: Replacement) -> list[int | Replacement]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def wrap_index(index: int, size: int) -> int:
    """An index counted from 0, with no need to know its sign."""
    return index + size * least(greatest(-index, 0), 1)


def slice_bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The first index and the length of `[start:end:step]`, for a positive step."""

    def clamp(bound: int) -> int:
        try:
            return greatest(bound + size, 0) if bound < 0 else least(bound, size)
        except Undecided:
            return least(greatest(wrap_index(bound, size), 0), size)

    first = 0 if start is None else clamp(start)
    last = size if end is None or proved(end >= 2**62) else clamp(end)
    return first, (greatest(last - first, 0) + (step - 1)) // step


def broadcast_shapes(*shapes: Sequence[int]) -> list[int]:
    result: list[int] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            result[dim] = _broadcast_size(result[dim], size, shapes)
    return result


def _broadcast_size(left: int, right: int, shapes: Sequence[Sequence[int]]) -> int:
    if type(right) is int and right == 1:  # the usual case, which then stages no comparison
        return left
    if (type(left) is int and left == 1) or proved(left == right) or proved(left == 1):
        return right
    if proved(right == 1):
        return left
    try:
        if left == 1:
            return right
        if right == 1:
            return left
    except Undecided:
        if isinstance(left, int) or isinstance(right, int):
            known, other = (left, right) if isinstance(left, int) else (right, left)
            require((other == known) | (other == 1), *_complaint(shapes))
            return known
        require((left == right) | (left == 1) | (right == 1), *_complaint(shapes))
        for one, other in ((left, right), (right, left)):
            if _prevails(size_of(one), size_of(other)):
                return one
        return greatest(left, right) * least(least(left, right), 1)  # 0 against 1 gives 0
    require(left == right, *_complaint(shapes))
    return right if isinstance(right, int) else left


def _prevails(size: Size, other: Size) -> bool:
    """Whether `size` is the result wherever the two broadcast. Without this, formulas double at every step."""
    for atom in (atom for monomial in sizes.terms(size) for atom in monomial):
        if isinstance(atom, sizes.Apply) and atom.name == "max":
            _, left, right = atom
            if size == sizes.maximum(left, right) * sizes.minimum(sizes.minimum(left, right), 1):
                return any(side == other or _prevails(side, other) for side in (left, right))
    return sizes.bounds(size - other)[0] >= 0 and sizes.is_zero_with(size, other)


def _complaint(shapes: Sequence[Sequence[object]]) -> tuple[str, *tuple[object, ...]]:
    return f"shapes {' and '.join(['{}'] * len(shapes))} do not broadcast", *map(list, shapes)
