"""How an operator lays its result out in memory, by torch's rules.

A layout decides whether `view` works and whether a write through `reshape` arrives, so every backend follows it.
A rule takes the result's shape and some of the arguments, and gives the dimensions from outermost to innermost.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from attrs import frozen

from opscript.ops.core.memory import Order, Shape, Strided, copy_in_order, memory_order, stride_order
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

Item = TypeVar("Item")


class Geometry(NamedTuple):
    """All that a rule reads of a tensor."""

    shape: Shape
    strides: Shape
    dtype: DType


@frozen
class Layout:
    rule: Callable[..., Order]
    operands: tuple[int, ...] = ()  # the positions of the arguments that the rule takes
    keeps_contiguous: bool = True  # contiguous operands give a contiguous result, so the rule need not be asked
    is_by_input: bool = False  # so does a contiguous first argument, wherever the body made a contiguous result
    least_rank: int = 2  # a result of lower rank is always contiguous

    def select(self, arguments: Sequence[Item]) -> list[Item]:
        return [arguments[position] for position in self.operands if position < len(arguments)]


# One for all the results, or one for each. None leaves a result as the body made it.
Layouts = Layout | tuple[Layout | None, ...] | None


def of_result(layouts: Layouts, position: int) -> Layout | None:
    return layouts[position] if isinstance(layouts, tuple) else layouts


def laid_out(result: Array, layout: Layout, *operands: object) -> Array:
    """The result itself if it has the layout, or else a copy that has."""
    if not result.size:
        return result
    if layout is COLUMN_MAJOR:
        return np.ascontiguousarray(result.mT).mT
    order = layout.rule(result.shape, *operands)
    return result if result.transpose(order).flags.c_contiguous else copy_in_order(result, result.dtype, order)


def follow(layouts: Layouts, result: object, arguments: Sequence[object]) -> Any:
    """The result of a call, or each of its results, laid out."""
    if type(result) is np.ndarray:
        if type(layouts) is not Layout or result.ndim < 2:
            return result
        is_contiguous = result.flags.c_contiguous
        if is_contiguous and result.ndim < layouts.least_rank:
            return result
        is_like = layouts.rule is _like or (layouts.rule is _preserved and arguments[layouts.operands[1]] is None)
        if is_like and type(first := arguments[layouts.operands[0]]) is np.ndarray:
            if first.strides == result.strides and first.shape == result.shape:
                return result
        if is_contiguous and layouts.keeps_contiguous and _are_plain(arguments):  # then so are the operands among them
            return result
        operands = layouts.select(arguments)
        is_settled = is_contiguous and layouts.keeps_contiguous and _are_plain(operands)
        return result if is_settled else laid_out(result, layouts, *operands)
    if type(result) is tuple:
        if _are_settled(layouts, result, arguments):
            return result
        each_layout = layouts if type(layouts) is tuple else [layouts] * len(result)
        return tuple([follow(layout, each, arguments) for layout, each in zip(each_layout, result)])
    return [follow(layouts, each, arguments) for each in result] if type(result) is list else result


def _are_settled(layouts: Layouts, results: Sequence[object], arguments: Sequence[object]) -> bool:
    """A quick test that spares most calls the rules."""
    has_matrices = False
    for result in results:
        if type(result) is not np.ndarray or (result.ndim > 1 and not result.flags.c_contiguous):
            return False
        has_matrices |= result.ndim > 1
    return not has_matrices or (type(layouts) is Layout and layouts.keeps_contiguous and _are_plain(arguments))


def _are_plain(operands: Sequence[object]) -> bool:
    """Whether the tensors among them are contiguous, and no format is named."""
    for operand in operands:
        if type(operand) is np.ndarray:
            if not operand.flags.c_contiguous:
                return False
        elif type(operand) is str or (type(operand) is list and not _are_plain(operand)):
            return False
    return True


def _row_major(shape: Shape) -> Order:
    return range(len(shape))


def _column_major(shape: Shape) -> Order:
    return [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]


CONTIGUOUS = Layout(_row_major, least_rank=sys.maxsize)
COLUMN_MAJOR = Layout(_column_major, keeps_contiguous=False)  # each matrix as LAPACK leaves it


def _like(shape: Shape, *operands: Strided | float | None) -> Order:
    tensors = [(x.shape, x.strides) for x in operands if isinstance(x, (np.ndarray, Geometry))]
    return stride_order(shape, *tensors)


def like(*positions: int) -> Layout:
    """The order of these arguments, as for a pointwise operator. Where they disagree, the first wins."""
    return Layout(_like, positions, is_by_input=positions == (0,))


LIKE_INPUT = like(0)
POINTWISE = like(0, 1, 2)


def _preserved(shape: Shape, x: Strided, memory_format: str | None) -> Order:
    if memory_format in (None, "preserve_format"):
        return _like(shape, x)
    return memory_order(memory_format, len(shape)) or _row_major(shape)


def preserved(memory_format: int) -> Layout:
    """The format that the argument at this position names; by default, the order of the first argument."""
    return Layout(_preserved, (0, memory_format), is_by_input=True)


def _channels_last(shape: Shape) -> Order:
    return [0, *range(2, len(shape)), 1]


CHANNELS_LAST = Layout(_channels_last, keeps_contiguous=False, least_rank=4)


def _looks_channels_last(x: Strided) -> bool:
    """NumPy keeps no stride for a size of 1, so a tensor that fits both formats counts as contiguous."""
    if len(x.shape) < 3 or x.shape[1] == 1 or x.strides[1] == 0 or all(size == 1 for size in x.shape[2:]):
        return False
    extent = 0
    for dim in reversed(_channels_last(x.shape)):
        if x.shape[dim] != 1:
            if x.strides[dim] < extent:
                return False
            extent = x.strides[dim] * x.shape[dim]
    return True


def _suggested(ranks: Sequence[int], shape: Shape, *operands: Strided) -> Order:
    is_last = len(shape) in ranks and any(map(_looks_channels_last, operands))
    return _channels_last(shape) if is_last else _row_major(shape)


def image_format(*positions: int, ranks: Sequence[int] = (4, 5)) -> Layout:
    """Channels last, at these ranks, if any of these arguments is. Otherwise contiguous."""
    return Layout(functools.partial(_suggested, ranks), positions, is_by_input=positions == (0,), least_rank=min(ranks))


IMAGE_FORMAT = image_format(0)


def _concatenated(shape: Shape, parts: Sequence[Strided]) -> Order:
    is_last = len(shape) in (4, 5) and all(map(_looks_channels_last, parts))
    return _channels_last(shape) if is_last else _row_major(shape)


def _stacked(shape: Shape, parts: Sequence[Strided], dim: int) -> Order:
    dim %= len(shape)
    if dim == len(shape) - 1:
        return _row_major(shape)

    def unsqueezed(x: Strided) -> Geometry:
        return Geometry((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], 0, *x.strides[dim:]), x.dtype)

    return _concatenated(shape, list(map(unsqueezed, parts)))


def _padded(shape: Shape, x: Strided, amounts: Sequence[int]) -> Order:
    return _suggested((4, 5), shape, x) if any(amount > 0 for amount in amounts) else _like(shape, x)


def _indexed(shape: Shape, x: Strided, indices: Sequence[Strided | None]) -> Order:
    """As if pointwise over `x`, which steps along the kept dimensions, and the indices, which step along the rest."""
    indexed: list[int] = []
    dim = 0
    for index in indices:
        count = len(index.shape) if index is not None and index.dtype in (dtypes.BOOL, dtypes.UINT8) else 1
        indexed += [] if index is None else range(dim, dim + count)
        dim += count
    kept = [0 if x.shape[dim] == 1 else step for dim, step in enumerate(x.strides) if dim not in indexed]
    start = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
    added, after = len(shape) - len(kept), len(kept) - start
    positions = [index for index in indices if index is not None and index.dtype not in (dtypes.BOOL, dtypes.UINT8)]
    spread = [((*index.shape, *(1,) * after), (*index.strides, *(0,) * after)) for index in positions]
    return stride_order(shape, (shape, (*kept[:start], *(0,) * added, *kept[start:])), *spread)


CONCATENATED = Layout(_concatenated, (0,), least_rank=4)
STACKED = Layout(_stacked, (0, 1), least_rank=4)
PADDED = Layout(_padded, (0, 1), is_by_input=True)
INDEXED = Layout(_indexed, (0, 1))
