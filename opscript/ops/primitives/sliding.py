"""Windows that slide over the last dimensions of a tensor: the geometry of convolution and pooling."""

import itertools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, least, proved, require
from opscript.types import Array

Item = TypeVar("Item")


class Slide(NamedTuple):
    """How the windows move along one dimension."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: int, ceil_mode: bool = False) -> int:
        room = size + 2 * self.padding - self.span + (self.stride - 1 if ceil_mode else 0)
        require(room >= 0, "a window of size {} does not fit in size {} padded by {}", self.span, size, self.padding)
        if not ceil_mode:
            return room // self.stride + 1
        # The last window must start before the padding at the end does.
        return least(room, size + self.padding - 1) // self.stride + 1

    def overhang(self, size: int, positions: int) -> int:
        """How far the last window reaches past the end."""
        return greatest((positions - 1) * self.stride + self.span - self.padding - size, 0)

    def margins(self, size: int, ceil_mode: bool) -> tuple[int, int]:
        positions = self.positions(size, ceil_mode)
        return self.padding, self.overhang(size, positions) if ceil_mode else self.padding


def per_dim(values: Sequence[Item], count: int, name: str) -> list[Item]:
    require(len(values) in (1, count), "{} must be one number or {}, not {}", name, count, values)
    return list(values) * (count // len(values))


def slides(
    count: int, taps: Sequence[int], stride: Sequence[int], padding: list[int], dilation: list[int]
) -> list[Slide]:
    columns = zip((taps, stride, padding, dilation), ("kernel_size", "stride", "padding", "dilation"))
    found = list(map(Slide, *(per_dim(values, count, name) for values, name in columns)))
    for each in found:
        positive = (each.taps > 0) & (each.stride > 0) & (each.dilation > 0)
        require(positive, "kernel_size {}, stride {} and dilation {} must be positive", taps, stride, dilation)
        require(each.padding >= 0, "padding {} must not be negative", padding)
    return found


def padded(x: Tensor, margins: list[tuple[int, ...]], value: float = 0) -> Tensor:
    """`margins` holds (before, after) for each of the last dimensions, in order."""
    flat = [amount for pair in reversed(margins) for amount in pair]
    return x if all(proved(amount == 0) for amount in flat) else aten.constant_pad_nd(x, flat, value)


def windows(x: Tensor, steps: Sequence[Slide], fill: float, ceil_mode: bool = False) -> Tensor:
    """The tensor as (..., *positions, *taps), with `fill` wherever a window leaves it."""
    first = x.ndim - len(steps)
    x = padded(x, [step.margins(size, ceil_mode) for step, size in zip(steps, x.shape[first:])], fill)
    for dim, step in enumerate(steps, first):
        x = aten.unfold(x, dim, step.span, step.stride)
        if not proved(step.dilation == 1):
            x = aten.slice(x, -1, None, None, step.dilation)
    return x


def _interior(starts: Sequence[int], sizes: Sequence[int]) -> tuple[EllipsisType | slice, ...]:
    return ..., *(slice(start, start + size) for start, size in zip(starts, sizes))


def padded_array(x: Array, margins: Sequence[tuple[int, int]], value: float = 0) -> Array:
    if not any(map(any, margins)):
        return x
    sizes = x.shape[-len(margins) :]
    shape = (*x.shape[: -len(margins)], *(size + sum(pair) for size, pair in zip(sizes, margins)))
    out = np.full(shape, value, x.dtype) if value else np.zeros(shape, x.dtype)
    out[_interior([before for before, _ in margins], sizes)] = x
    return out


def taps_view(x: Array, steps: Sequence[Slide], counts: Sequence[int]) -> Array:
    """An array that is already padded, viewed as (..., *taps, *positions)."""
    first = x.ndim - len(steps)
    within = [stride * step.dilation for stride, step in zip(x.strides[first:], steps)]
    between = [stride * step.stride for stride, step in zip(x.strides[first:], steps)]
    shape, strides = (*x.shape[:first], *(s.taps for s in steps), *counts), (*x.strides[:first], *within, *between)
    return (
        np.ndarray(shape, x.dtype, x, 0, strides) if x.flags.c_contiguous and x.size else as_strided(x, shape, strides)
    )


def unfolding(example: Array, steps: Sequence[Slide], counts: Sequence[int]) -> Callable[[Array], Array]:
    """A function that pads an array like this one with zeros, and gives its `taps_view`."""
    whole = np.ascontiguousarray(padded_array(example, [(step.padding, step.padding) for step in steps]))
    view, inside = taps_view(whole, steps, counts), _interior([step.padding for step in steps], example.shape[2:])
    sizes, dtype, shape, strides = whole.shape, whole.dtype, view.shape, view.strides
    if sizes == example.shape:
        return lambda x: np.ndarray(shape, dtype, np.ascontiguousarray(x), 0, strides)

    def unfold(x: Array) -> Array:
        canvas = np.zeros(sizes, dtype)
        canvas[inside] = x
        return np.ndarray(shape, dtype, canvas, 0, strides)

    return unfold


def overlap_add(columns: Array, steps: Sequence[Slide], sizes: Sequence[int]) -> Array:
    """Sum (..., *taps, *positions) into (..., *sizes): the transpose of taking windows."""
    count = len(steps)
    counts = columns.shape[-count:]
    full = [s.padding + size + s.overhang(size, n) for s, size, n in zip(steps, sizes, counts)]
    out = np.zeros((*columns.shape[: -2 * count], *full), columns.dtype)
    view = taps_view(out, steps, counts)
    # Fixing either the tap or the position along each dimension leaves no two items on one address.
    every = slice(None)
    choices = [
        [(tap, every) for tap in range(s.taps)] if s.taps <= n else [(every, position) for position in range(n)]
        for s, n in zip(steps, counts)
    ]
    for choice in itertools.product(*choices):
        taps, positions = zip(*choice)
        part = view[(..., *taps, *positions)]
        part += columns[(..., *taps, *positions)]
    return np.ascontiguousarray(out[_interior([step.padding for step in steps], sizes)])
