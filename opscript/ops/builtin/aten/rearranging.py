"""Copies with the elements reversed, shifted, repeated or padded."""

import math
from collections.abc import Sequence

import numpy as np

from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, only_dtype, require_sizes, same_dtype
from opscript.ops.core.shapes import with_size, wrap_dim, wrap_dims
from opscript.ops.core.staged import greatest, require
from opscript.ops.primitives import rearranging  # noqa: F401 (loads with this family)
from opscript.ops.primitives.gathering import require_integers
from opscript.types import Array


@composite("aten::fliplr(Tensor self) -> Tensor")
def fliplr(x: Tensor) -> Tensor:
    require(x.ndim >= 2, "fliplr needs a tensor of rank 2 or more")
    return aten.flip(x, [1])


@composite("aten::flipud(Tensor self) -> Tensor")
def flipud(x: Tensor) -> Tensor:
    require(x.ndim >= 1, "flipud needs a tensor of rank 1 or more")
    return aten.flip(x, [0])


@composite("aten::rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor")
def rot90(x: Tensor, turns: int, dims: Sequence[int]) -> Tensor:
    require(len(dims) == 2 and x.ndim >= 2, "rot90 turns two dimensions of a tensor of rank 2 or more")
    require(all(-x.ndim <= dim < x.ndim for dim in dims), "a tensor of rank {} has no dimensions {}", x.ndim, dims)
    wrap_dims(dims, x.ndim)
    turns = int(turns % 4)
    if not turns:
        return aten.clone(x, memory_format="contiguous_format")
    flipped = aten.flip(x, [[dims[1]], list(dims), [dims[0]]][turns - 1])
    return aten.transpose(flipped, *dims) if turns % 2 else flipped


def _check_roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> None:
    require(len(shifts) == (len(dims) or 1), "roll needs one shift for each dimension, not {} for {}", shifts, dims)
    require(x.ndim > 0 or not dims, "a tensor of rank 0 has no dimension to roll", error=IndexError)


def _roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    _check_roll(x, shifts, dims)
    if not dims:
        return _roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        before, cut = (ALL,) * wrap_dim(dim, x.ndim), -shift % (x.shape[dim] or 1)
        x = np.concatenate((x[(*before, slice(cut, None))], x[(*before, slice(cut))]), dim)
    return np.ascontiguousarray(x)


@composite(
    "aten::roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor",
    fast=_roll,
    shape=only_dtype,
    traits=Trait.SAME_BITS,
    layout=None,
)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    _check_roll(x, shifts, dims)
    if not dims:
        return aten.view(roll(aten.flatten(x), shifts, [0]), list(x.shape))
    shape = list(x.shape)
    for shift, dim in zip(shifts, dims):
        cut = -shift % greatest(x.shape[wrap_dim(dim, x.ndim)], 1)
        # The view says that the sizes are as they were, which the sum of two clamped slices may not show.
        x = aten.view(aten.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim), shape)
    return x


def _repeat_plan(x: Tensor, repeats: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Three shapes: with a 1 before each size, with the number of repeats there, and with each pair merged."""
    require(len(repeats) >= x.ndim, "a tensor of rank {} needs as many repeats, not {}", x.ndim, repeats)
    spaced, expanded, merged = [], [], []
    for count, size in zip(require_sizes(repeats), [1] * (len(repeats) - x.ndim) + list(x.shape)):
        spaced += [1, size]
        expanded += [count, size]
        merged.append(count * size)
    return spaced, expanded, merged


def _repeat(x: Array, repeats: Sequence[int]) -> Array:
    spaced, expanded, merged = _repeat_plan(x, repeats)
    result = np.empty(expanded, x.dtype)
    result[...] = x.reshape(spaced)
    return result.reshape(merged)


@composite(
    "aten::repeat(Tensor self, SymInt[] repeats) -> Tensor", fast=_repeat, shape=only_dtype, traits=Trait.SAME_BITS
)
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    spaced, expanded, merged = _repeat_plan(x, repeats)
    return aten.view(aten.expand_copy(aten.view(x, spaced), expanded), merged)


@composite("aten::tile(Tensor self, SymInt[] dims) -> Tensor", shape=only_dtype, traits=Trait.SAME_BITS)
def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    return aten.repeat(x, [1] * (x.ndim - len(repeats)) + list(repeats))


def _interleaved_dim(x: Tensor, dim: int | None) -> tuple[Tensor, int]:
    if dim is None:
        return aten.flatten(x), 0
    require(x.ndim > 0, "a tensor of rank 0 has no dimension to repeat along", error=IndexError)
    return x, wrap_dim(dim, x.ndim)


def _require_total(total: int, output_size: int | None) -> None:
    if output_size is not None:
        require(total == output_size, "output_size is {}, but the repeats add up to {}", output_size, total)


def _require_countable(total: float) -> None:
    """NumPy's `repeat` lets its count wrap around, and then writes past its result."""
    require(total < 2**62, "a result of {} elements is too large", total)


def _positions_shape(repeats: Tensor, output_size: int | None) -> Sequence[int | None]:
    require(repeats.ndim == 1, "repeats must have rank 1, not {}", repeats.ndim)
    require_integers(repeats, NotImplementedError)
    return [output_size]


@kernel(
    "aten::repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
    shape=same_dtype(_positions_shape),
    traits=Trait.SAME_BITS,
)
def repeated_positions(repeats: Array, output_size: int | None) -> Array:
    _positions_shape(repeats, output_size)
    _require_countable(float(repeats.sum(dtype=np.float64)))
    positions = np.arange(len(repeats), dtype=repeats.dtype).repeat(repeats)
    _require_total(len(positions), output_size)
    return positions


@composite(
    "aten::repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? output_size=None)"
    " -> Tensor",
    shape=only_dtype,
    traits=Trait.SAME_BITS,
)
def repeat_by_tensor(x: Tensor, repeats: Tensor, dim: int | None, output_size: int | None) -> Tensor:
    x, dim = _interleaved_dim(x, dim)
    positions = aten.repeat_interleave(aten.expand(repeats, [x.shape[dim]]), output_size=output_size)
    return aten.index_select(x, dim, positions)


def _repeat_each(x: Array, count: int, dim: int | None, output_size: int | None) -> Array:
    source, dim = _interleaved_dim(x, dim)
    _require_total(source.shape[dim] * count, output_size)
    _require_countable(max(source.size, source.shape[dim]) * count)
    return np.asarray(source).repeat(count, dim)


@composite(
    "aten::repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? output_size=None)"
    " -> Tensor",
    fast=_repeat_each,
    shape=only_dtype,
    traits=Trait.SAME_BITS,
)
def repeat_each(x: Tensor, count: int, dim: int | None, output_size: int | None) -> Tensor:
    x, dim = _interleaved_dim(x, dim)
    require(count >= 0, "the number of repeats cannot be negative")
    _require_total(x.shape[dim] * count, output_size)
    spaced = aten.unsqueeze(x, dim + 1)
    repeated = aten.expand_copy(spaced, with_size(spaced.shape, dim + 1, count))
    return aten.view(repeated, with_size(x.shape, dim, x.shape[dim] * count))


@composite(
    "aten::meshgrid(Tensor[] tensors) -> Tensor[]",
    "aten::meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]",
    effects=Effect.ALIASES,
)
def meshgrid(tensors: Sequence[Tensor], indexing: str = "ij") -> list[Tensor]:
    require(known(indexing) in ("ij", "xy"), "indexing must be 'ij' or 'xy', not '{}'", indexing)
    require(len({x.dtype for x in tensors}) == 1, "meshgrid needs one or more tensors of the same dtype")
    require(all(x.ndim <= 1 for x in tensors), "meshgrid needs tensors of rank 0 or 1")
    dims = list(range(len(tensors)))
    if indexing == "xy":
        dims[:2] = dims[:2][::-1]
    shape = [tensors[dim].size for dim in dims]
    return [aten.expand(aten.view(x, with_size([1] * len(dims), dim, x.size)), shape) for x, dim in zip(tensors, dims)]


@composite("aten::cartesian_prod(Tensor[] tensors) -> Tensor", effects=Effect.ALIASES)
def cartesian_prod(tensors: Sequence[Tensor]) -> Tensor:
    require(all(x.ndim == 1 for x in tensors), "cartesian_prod needs tensors of rank 1")
    if len(tensors) == 1:
        return tensors[0]
    return aten.view(aten.stack(meshgrid(tensors), -1), [math.prod(x.size for x in tensors), len(tensors)])


def _combinations_shape(x: Tensor, length: int, with_replacement: bool) -> Sequence[int | None]:
    require(x.ndim == 1, "combinations needs a tensor of rank 1, not {}", x.ndim)
    require(length >= 0, "a combination cannot have a negative length")
    return [0] if length == 0 else [None, length]


@kernel(
    "aten::combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor",
    shape=same_dtype(_combinations_shape),
)
def combinations(x: Array, length: int, with_replacement: bool) -> Array:
    if _combinations_shape(x, length, with_replacement) == [0]:
        return np.empty(0, x.dtype)
    positions = np.arange(len(x))
    chosen = positions[:, None]
    for _ in range(length - 1):
        rows, following = np.nonzero(positions >= chosen[:, -1:] + (not with_replacement))
        chosen = np.column_stack((chosen[rows], following))
    return x[chosen]
