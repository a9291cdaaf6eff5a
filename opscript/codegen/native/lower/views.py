"""Tensors while lowering: a storage, and a map from a tensor's indices to the storage's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.codegen.native.plan import Storage, as_size, index_symbol, stride_along
from opscript.ops.core.shapes import wrap_dim
from opscript.types import sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size

Index = Sequence[Size]


class View(NamedTuple):
    storage: Storage
    shape: tuple[Size, ...]
    locate: Callable[[Index], Index] = tuple
    is_exact: bool = True  # False if dimensions were merged, so that only the address of an index is right
    may_overlap: bool = False  # two indices may have one address, though no stride is 0

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    def address(self, index: Index) -> Size:
        total: Size = 0
        for position, stride in zip(self.locate(index), self.storage.strides):
            total = total + position * stride
        return total

    @property
    def strides(self) -> tuple[Size, ...]:
        symbols = [index_symbol("v", dim) for dim in range(len(self.shape))]
        address = self.address([as_size(each) for each in symbols])
        return tuple(stride_along(address, each) for each in symbols)

    def mapped(self, shape: Sequence[Size], inner: Callable[[Index], Index], is_exact: bool = True) -> View:
        """A view of this one, whose index `i` is this one's `inner(i)`."""
        # Composed now, into formulas, so that a long chain of views costs no more to read than one.
        symbols = [index_symbol("v", dim) for dim in range(len(shape))]
        places = self.locate(inner([0 if size == 1 else as_size(each) for each, size in zip(symbols, shape)]))

        def locate(index: Index) -> Index:
            values = dict(zip(symbols, index))
            return [sizes.substitute(place, values) for place in places]

        return View(self.storage, tuple(shape), locate, self.is_exact and is_exact, self.may_overlap)


def whole(storage: Storage) -> View:
    return View(storage, storage.shape)


def _with(index: Index, dim: int, position: Size) -> list[Size]:
    return [*index[:dim], position, *index[dim + 1 :]]


def broadcast(x: View, shape: Sequence[Size]) -> View:
    if x.shape == tuple(shape):
        return x
    extra = len(shape) - len(x.shape)
    return x.mapped(shape, lambda i: [0 if size == 1 else i[dim + extra] for dim, size in enumerate(x.shape)])


def narrow(x: View, dim: int, start: Size, length: Size, step: Size = 1) -> View:
    return x.mapped(_with(x.shape, dim, length), lambda i: _with(i, dim, start + i[dim] * step))


def select(x: View, dim: int, position: Size) -> View:
    return x.mapped(x.shape[:dim] + x.shape[dim + 1 :], lambda i: [*i[:dim], position, *i[dim:]])


def permute(x: View, dims: Sequence[int]) -> View:
    order = [wrap_dim(dim, len(x.shape)) for dim in dims]
    return x.mapped([x.shape[dim] for dim in order], lambda i: [i[order.index(dim)] for dim in range(len(order))])


def flip(x: View, dims: Sequence[int]) -> View:
    return x.mapped(x.shape, lambda i: [size - 1 - i[d] if d in dims else i[d] for d, size in enumerate(x.shape)])


def unfold(x: View, shape: Sequence[Size], dim: int, step: Size) -> View:
    windows = x.mapped(shape, lambda i: _with(i[:-1], dim, i[dim] * step + i[-1]) if x.shape else [])
    return windows._replace(may_overlap=True)


def diagonal(x: View, shape: Sequence[Size], offset: Size, first: int, second: int) -> View:
    def inner(index: Index) -> Index:
        rest = iter(index)
        starts = {first: sizes.maximum(-offset, 0), second: sizes.maximum(offset, 0)}
        return [starts[dim] + index[-1] if dim in starts else next(rest) for dim in range(len(x.shape))]

    return x.mapped(shape, inner)


def reshape(x: View, shape: Sequence[Size]) -> View | None:
    """The same elements under another shape, if strides can express that."""
    if 0 in shape:
        return x.mapped(shape, lambda _: [0] * len(x.shape))
    groups = _matching_runs(x.shape, shape)
    strides = x.strides if any(len(old) > 1 for old, _ in groups) else ()
    for old, _ in groups:
        if any(strides[outer] != strides[inner] * x.shape[inner] for outer, inner in zip(old, old[1:])):
            return None

    def inner(index: Index) -> Index:
        found: list[Size] = [0] * len(x.shape)
        for old, new in groups:
            for dim in new:
                found[old[-1]] = found[old[-1]] * shape[dim] + index[dim]
        return found

    return x.mapped(shape, inner, is_exact=not strides)


def _matching_runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold equally many elements in both shapes. Sizes of 1 belong to none."""
    left, right = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: list[Any] = []
    while left and right:
        counts = {sizes.product(new[dim] for dim in right[:end]): end for end in range(1, len(right) + 1)}
        ends = (end for end in range(1, len(left) + 1) if sizes.product(old[dim] for dim in left[:end]) in counts)
        taken = next(ends, len(left))
        other = counts.get(sizes.product(old[dim] for dim in left[:taken]), len(right))
        if taken == len(left) or other == len(right):
            taken, other = len(left), len(right)
        groups.append((left[:taken], right[:other]))
        left, right = left[taken:], right[other:]
    return groups


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if rank > 2 else list(range(rank))


def is_contiguous(x: View) -> bool:
    step: Size = 1
    for size, stride in zip(reversed(x.shape), reversed(x.strides)):
        if size != 1 and stride != step:
            return 0 in x.shape
        step = step * size
    return True
