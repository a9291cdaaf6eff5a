"""Pooling: reductions over windows that slide, adapt to an output size, or start at random."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import along, remembered, require_dtype, require_rank, require_shape
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS, Layout, image_format
from opscript.ops.core.operands import Operand, Pair, Tensor, Triple
from opscript.ops.core.operator import Trait
from opscript.ops.core.prepared import SMALL, prepared
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import CURRENT, least, proved, require
from opscript.ops.primitives.sliding import Slide, padded_array, per_dim, slides, taps_view, windows
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

_NOWHERE = 2**62  # the position of padding: past every real one
_FEW_TAPS = 16  # up to here, one pass over the array for each tap beats NumPy's reduction of short rows


def _check(x: Tensor, count: int) -> None:
    require_rank(f"pooling in {count} dimensions", x, count + 1, count + 2)
    require_dtype("pooling", x, "if")
    require(math.prod(x.shape[-count:]) > 0, "pooling needs something to pool, not shape {}", x.shape)


def _slides(
    x: Tensor, count: int, taps: list[int], stride: list[int], padding: list[int], dilation: list[int]
) -> list[Slide]:
    _check(x, count)
    require(x.shape[-count - 1] > 0, "pooling needs at least one channel, not shape {}", x.shape)
    steps = slides(count, taps, stride or taps, padding, dilation)
    for step in steps:
        require(step.padding <= step.taps // 2, "padding {} is more than half of kernel_size {}", padding, taps)
    return steps


def _lowest(dtype: DType) -> float:
    return -math.inf if dtypes.is_floating(dtype) else int(np.iinfo(dtype).min)


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def _reduce_array(combine: np.ufunc, x: Array, steps: Sequence[Slide], fill: float, ceil_mode: bool) -> Array:
    """Reduce the windows one dimension at a time, which costs the sum of their sides instead of the product."""
    for dim, step in enumerate(steps, -len(steps)):
        count, rest = step.positions(x.shape[dim], ceil_mode), (slice(None),) * (-1 - dim)
        x = padded_array(x, [step.margins(x.shape[dim], ceil_mode), *[(0, 0)] * len(rest)], fill)
        if step.taps > _FEW_TAPS:
            x = combine.reduce(taps_view(x.swapaxes(dim, -1), [step], [count]), -2, x.dtype).swapaxes(dim, -1)
            continue
        reach = (count - 1) * step.stride + 1
        picks: list[Any] = [
            (..., slice(at, at + reach, step.stride), *rest) for at in range(0, step.span, step.dilation)
        ]
        first, *others = (x[pick] for pick in picks)
        x = combine(first, others.pop()) if others else first.copy()
        for tap in others:
            combine(x, tap, out=x)
    return np.ascontiguousarray(x)


def _by_table(combine: np.ufunc, x: Array, places: Tensor, fill: float) -> Callable[..., Array]:
    """For small arrays like `x`. `places` is (*positions, *taps), and the place past the last of a plane is `fill`."""
    count = places.ndim // 2
    shape, area = (*x.shape[:-count], *places.shape[:count]), math.prod(x.shape[-count:])
    table = np.asarray(places).reshape(math.prod(places.shape[:count]), -1).T.copy()
    spare = np.full((x.size // area, 1), fill, x.dtype) if table.max() == area else None

    def reduce(x: Array, *_: object) -> Array:
        planes = x.reshape(-1, area) if spare is None else np.concatenate((x.reshape(-1, area), spare), 1)
        return combine.reduce(planes.take(table, 1), 1, x.dtype).reshape(shape)  # type: ignore[no-any-return]

    return reduce


def _reducer(combine: np.ufunc, x: Array, steps: Sequence[Slide], fill: float, ceil_mode: bool) -> Callable[..., Array]:
    sizes = x.shape[-len(steps) :]
    taps = math.prod(step.taps * step.positions(size, ceil_mode) for step, size in zip(steps, sizes))
    if 0 < x.size // math.prod(sizes) * taps <= SMALL and x.size <= SMALL:
        return _by_table(combine, x, windows(_positions(sizes), steps, math.prod(sizes), ceil_mode), fill)
    return lambda x, *_: _reduce_array(combine, x, steps, fill, ceil_mode)


def _prepare_max_pool(count: int, x: Array, *options: Any) -> Callable[..., Array]:
    return _reducer(np.maximum, x, _slides(x, count, *options[:4]), _lowest(x.dtype), options[4])


def _max_pool(count: int, x: Tensor, *options: Any) -> Tensor:
    return aten.amax(windows(x, _slides(x, count, *options[:4]), _lowest(x.dtype), options[4]), _last(count))


def _positions(sizes: Sequence[int]) -> Tensor:
    return aten.view(aten.arange(math.prod(sizes)), sizes)


def _first_maxima(values: Array, positions: Array, dims: list[int]) -> tuple[Array, Array]:
    values, positions = (np.moveaxis(each, dims, _last(len(dims))) for each in (values, positions))
    shape = values.shape[: -len(dims)]
    rows = values.reshape(math.prod(shape), -1)
    chosen = np.arange(0, rows.size, rows.shape[1]) + rows.argmax(1)
    return rows.take(chosen).reshape(shape), positions.take(chosen % positions.size).reshape(shape)


def _max_with_indices(values: Tensor, positions: Tensor, dims: list[int]) -> Pair:
    """Each window's maximum, and where it is: at the first of equal values, or at the last NaN."""
    if CURRENT.get() is None and values.size:
        found, places = _first_maxima(np.asarray(values), np.asarray(positions), dims)
        if found.min() > _lowest(found.dtype):  # so there is no NaN, and no padding was chosen
            return found, places
    best = aten.amax(values, dims, True)
    ranks = aten.where(aten.eq(values, best), positions, _NOWHERE)
    chosen = aten.amin(aten.where(aten.ne(values, values), aten.neg(positions), ranks), dims)
    return aten.reshape(best, chosen.shape), aten.abs(chosen)


def _max_pool_with_indices(count: int, x: Tensor, *options: Any) -> Pair:
    steps, ceil_mode = _slides(x, count, *options[:4]), options[4]
    positions = windows(_positions(x.shape[-count:]), steps, _NOWHERE, ceil_mode)
    return _max_with_indices(windows(x, steps, _lowest(x.dtype), ceil_mode), positions, _last(count))


@remembered
def _window_sizes(step: Slide, size: int, ceil_mode: bool, count_padding: bool) -> Tensor:
    starts = aten.sub(aten.mul(aten.arange(step.positions(size, ceil_mode)), step.stride), step.padding)
    low, high = (-step.padding, size + step.padding) if count_padding else (0, size)
    return aten.sub(aten.clamp_max(aten.add(starts, step.taps), high), aten.clamp_min(starts, low))


def _divisor(
    x: Tensor, steps: Sequence[Slide], ceil_mode: bool, count_padding: bool, given: int | None = None
) -> Operand:
    if given is not None:
        require(given != 0, "divisor_override cannot be zero")
        return given
    divisor: Any = 1
    for dim, step in enumerate(steps, x.ndim - len(steps)):
        if ceil_mode or not (count_padding or proved(step.padding == 0)):
            sizes = _window_sizes(step, x.shape[dim], bool(ceil_mode), bool(count_padding))
            divisor = aten.mul(along(sizes, dim, x.ndim), divisor)
        else:
            divisor = divisor * step.taps
    return divisor  # type: ignore[no-any-return]


def _quotient(sums: Tensor, divisor: Operand, dtype: DType) -> Tensor:
    return cast(aten.div(sums, divisor, rounding_mode=None if dtypes.is_floating(dtype) else "trunc"), dtype)


def _avg_pool(count: int, x: Tensor, taps: list[int], stride: list[int], padding: list[int], *rest: Any) -> Tensor:
    steps = _slides(x, count, taps, stride, padding, [1])
    divisor = _divisor(x, steps, *rest)
    return _quotient(aten.sum(windows(widened(x), steps, 0, rest[0]), _last(count)), divisor, x.dtype)


def _prepare_avg_pool(
    count: int, x: Array, taps: list[int], stride: list[int], padding: list[int], *rest: Any
) -> Callable[..., Tensor]:
    steps = _slides(x, count, taps, stride, padding, [1])
    divisor, sums = _divisor(x, steps, *rest), _reducer(np.add, widened(x), steps, 0, rest[0])
    if x.dtype.char not in "fd":
        return lambda x, *_: _quotient(sums(widened(x)), divisor, x.dtype)
    counts = np.asarray(divisor, x.dtype)
    return lambda x, *_: sums(x) / counts


@remembered
def _adaptive_table(size: int, target: int) -> Triple:
    """The indices in each window, a row each, with the last one repeated; which of them count; and how many."""
    order = aten.unsqueeze(aten.arange(target), 1)
    starts = aten.floor_divide(aten.mul(order, size), target)
    ends = aten.floor_divide(aten.add(aten.mul(order, size), size + target - 1), target)
    indices = aten.add(starts, aten.arange(least((size + target - 1) // target + 1, size)))
    return aten.minimum(indices, aten.sub(ends, 1)), aten.lt(indices, ends), aten.reshape(aten.sub(ends, starts), [-1])


def _divides(target: int, size: int) -> bool:
    return proved(target == 1) or (proved(target > 0) and proved(size % target == 0))


def _adaptive_windows(x: Tensor, dim: int, target: int) -> Tensor:
    """Split one dimension into two: the window, and the tap."""
    size = x.shape[dim]
    if _divides(target, size):
        taps = size // target
    elif proved(target == 0):
        x, taps = aten.slice(x, dim, 0, 0), 1
    else:
        indices = _adaptive_table(size, target)[0]
        x, taps = aten.index_select(x, dim, aten.reshape(indices, [-1])), indices.shape[1]
    return aten.reshape(x, [*x.shape[:dim], target, taps, *x.shape[dim + 1 :]])


def _targets(x: Tensor, count: int, sizes: Sequence[int]) -> list[int]:
    _check(x, count)
    require(len(sizes) == count, "output_size must have {} items, not {}", count, sizes)
    for size in sizes:
        require(size >= 0, "output_size {} must not be negative", sizes)
    return list(sizes)


def _adaptive_avg_pool(count: int, x: Tensor, sizes: Sequence[int]) -> Tensor:
    targets, first = _targets(x, count, sizes), x.ndim - count
    require_dtype("adaptive_avg_pool", x, "f")
    if all(proved(target == 1) for target in targets):
        return aten.mean(x, _last(count), True)
    out = widened(x)
    for dim, target in enumerate(targets, first):
        size, split = x.shape[dim], _adaptive_windows(out, dim, target)
        if _divides(target, size) or proved(target == 0):
            out = aten.mean(split, [dim + 1])
        else:
            _, inside, lengths = _adaptive_table(size, target)
            inside = aten.reshape(inside, [*inside.shape, *[1] * (x.ndim - 1 - dim)])
            out = aten.div(aten.sum(aten.where(inside, split, 0.0), [dim + 1]), along(lengths, dim, x.ndim))
    return cast(out, x.dtype)


def _prepare_adaptive_avg_pool(count: int, x: Array, sizes: Sequence[int]) -> Callable[..., Tensor]:
    targets, plane = _targets(x, count, sizes), x.shape[-count:]
    if x.dtype.char in "fd" and 0 < x.size <= SMALL and math.prod(targets) == 1:
        rows, shape, area = (-1, math.prod(plane)), (*x.shape[:-count], *targets), np.array(math.prod(plane), x.dtype)
        return lambda x, _: (np.add.reduce(np.ascontiguousarray(x).reshape(rows), 1) / area).reshape(shape)
    if x.dtype.char not in "fd" or not 0 < x.size <= SMALL or not 0 < math.prod(targets) <= math.prod(plane):
        return functools.partial(_adaptive_avg_pool, count)
    places, inside = np.zeros((), int), np.ones((), bool)
    for dim, (size, target) in enumerate(zip(plane, targets)):
        indices, counted, _ = _adaptive_table(size, target)
        others = [each for each in range(2 * count) if each % count != dim]
        places, inside = places * size + np.expand_dims(indices, others), inside & np.expand_dims(counted, others)
    sums = _by_table(np.add, x, np.where(inside, places, math.prod(plane)), 0)
    counts = inside.sum(tuple(_last(count))).astype(x.dtype)
    return lambda x, _: sums(x) / counts


def adaptive_maxima(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Adaptive max pooling without its indices."""
    for dim, target in enumerate(_targets(x, len(sizes), sizes), x.ndim - len(sizes)):
        x = aten.amax(_adaptive_windows(x, dim, target), [dim + 1])
    return x


def _adaptive_max_pool(count: int, x: Tensor, sizes: Sequence[int]) -> Pair:
    targets, positions = _targets(x, count, sizes), _positions(x.shape[-count:])
    for done, target in enumerate(targets):
        x = _adaptive_windows(x, x.ndim - count + done, target)
        positions = _adaptive_windows(positions, 2 * done, target)
    return _max_with_indices(x, positions, list(range(1 - 2 * count, 0, 2)))


def _fractional_max_pool(count: int, x: Tensor, taps: list[int], sizes: list[int], samples: Tensor) -> Pair:
    targets, taps = _targets(x, count, sizes), per_dim(taps, count, "kernel_size")
    planes = x.shape[:-count]
    samples = aten.slice(samples, 0, 0, [1, *planes][-2])  # there may be more than the batch needs
    require_shape("random_samples", samples, (*[1, *planes][-2:], count))
    positions: Any = 0
    for axis, (size, target, width) in enumerate(zip(x.shape[-count:], targets, taps)):
        fits = (width > 0) & (target + width - 1 <= size)
        require(fits, "{} windows of size {} do not fit in size {}", target, width, size)
        sample = aten.unsqueeze(aten.select(widened(samples), 2, 1 - axis if count == 2 else axis), 2)
        order, pitch = aten.arange(target), 0.0 if target == 1 else (size - width) / (target - 1)
        starts = aten.sub(aten.trunc(aten.mul(aten.add(order, sample), pitch)), aten.trunc(aten.mul(sample, pitch)))
        starts = aten.where(aten.eq(order, target - 1), size - width, cast(starts, dtypes.INT64))
        indices = aten.add(aten.unsqueeze(starts, 3), aten.arange(width))
        shape = [*planes, *[1, 1] * axis, target, width, *[1, 1] * (count - 1 - axis)]
        positions = aten.add(
            aten.mul(aten.reshape(indices, shape), math.prod(x.shape[x.ndim - count + axis + 1 :])), positions
        )
    values = aten.gather(aten.flatten(x, -count), -1, aten.flatten(positions, -2 * count))
    return _max_with_indices(aten.reshape(values, positions.shape), positions, list(range(1 - 2 * count, 0, 2)))


def _max_unpool(count: int, x: Tensor, indices: Tensor, sizes: list[int], *_: object) -> Tensor:
    targets = _targets(x, count, sizes)
    require(indices.dtype == dtypes.INT64, "max_unpool needs indices of dtype int64, not {}", indices.dtype)
    require_shape("max_unpool's indices", indices, x.shape)
    zeros = aten.zeros([*x.shape[:-count], math.prod(targets)], dtype=x.dtype)
    out = aten.scatter(zeros, -1, aten.flatten(indices, -count), aten.flatten(x, -count))
    return aten.reshape(out, [*x.shape[:-count], *targets])


def _declare(n: int) -> None:
    by_input = image_format(0, ranks=[n + 2])

    def declare(
        body: Callable[..., object],
        *schemas: str,
        fast: Callable[..., Callable[..., object]] | None = None,
        traits: Trait = Trait.MULTI_PASS,
        layout: Layout = by_input if n < 3 else CONTIGUOUS,
    ) -> None:
        @composite(
            *(f"aten::{schema}" for schema in schemas),
            fast=prepared(functools.partial(fast, n)) if fast else None,
            traits=traits,
            layout=layout,
        )
        def pool(*arguments: object) -> object:
            return body(n, *arguments)

    window = f"Tensor self, int[{n}] kernel_size, int[{n}] stride=[], int[{n}] padding=0"
    dilated, both = f"{window}, int[{n}] dilation=1, bool ceil_mode=False", "(Tensor, Tensor)"
    divisor = ", int? divisor_override=None" if n > 1 else ""
    sized = f"Tensor self, SymInt[{n}] output_size"
    declare(
        _max_pool,
        f"max_pool{n}d({dilated}) -> Tensor",
        fast=_prepare_max_pool,
        layout=by_input if n > 1 else CONTIGUOUS,
        traits=Trait.SAME_BITS,
    )
    declare(
        _max_pool_with_indices,
        f"max_pool{n}d_with_indices({dilated}) -> {both}",
        layout=by_input,
        traits=Trait.MULTI_PASS | Trait.SAME_BITS,
    )
    declare(
        _avg_pool,
        f"avg_pool{n}d({window}, bool ceil_mode=False, bool count_include_pad=True{divisor}) -> Tensor",
        fast=_prepare_avg_pool,
    )
    declare(_adaptive_avg_pool, f"adaptive_avg_pool{n}d({sized}) -> Tensor", fast=_prepare_adaptive_avg_pool)
    declare(_adaptive_max_pool, f"adaptive_max_pool{n}d({sized}) -> {both}", traits=Trait.SAME_BITS)
    if n > 1:
        declare(_adaptive_avg_pool, f"_adaptive_avg_pool{n}d({sized}) -> Tensor")
        random = f"Tensor self, int[{n}] kernel_size, int[{n}] output_size, Tensor random_samples"
        declare(_fractional_max_pool, f"fractional_max_pool{n}d({random}) -> {both}", layout=CONTIGUOUS)
        unused = ", int[3] stride, int[3] padding" if n == 3 else ""
        declare(
            _max_unpool,
            f"max_unpool{n}d(Tensor self, Tensor indices, SymInt[{n}] output_size{unused}) -> Tensor",
            layout=by_input if n == 2 else CONTIGUOUS,
        )


for _count in (1, 2, 3):
    _declare(_count)
