"""Shapes, and operators that only rearrange a tensor's elements."""

from collections.abc import Sequence

from opscript.ops.builtin.onnx.arithmetic import same_dtype
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import (
    item,
    items,
    pad_constant,
    positions,
    product,
    same_rank,
    scalar,
    vector,
    wrap_axes,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import broadcast_shapes, with_size, wrap_dim
from opscript.ops.core.staged import Undecided, assume, greatest, known_to_hold, least, proved, require

_MAX_OUTPUTS = 4096
_FAR = 10**9  # exporters write this, or the largest int32 or int64, for "to the end"
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}  # to ATen's


@onnx_op("Shape(Tensor data, *, int start=0, int? end=None) -> Tensor")
def shape_of(x: Tensor, start: int, end: int | None) -> Tensor:
    return vector(x.shape[start:end])


@onnx_op("Size(Tensor data) -> Tensor")
def size_of(x: Tensor) -> Tensor:
    return scalar(x.size)


@onnx_op("Reshape(Tensor data, Tensor shape, *, bool allowzero=False) -> Tensor")
def reshape(x: Tensor, shape: Tensor, allow_zero: bool) -> Tensor:
    sizes = items(shape)
    meanings_of_zero = [0] * len(sizes) if allow_zero else [*x.shape, *[0] * len(sizes)]
    return aten.reshape(x, list(map(_new_size, sizes, meanings_of_zero)))


def _new_size(size: int, for_zero: int) -> int:
    try:
        size = for_zero if proved(size == for_zero) or size == 0 else size
        return -1 if size == -1 else size
    except Undecided:
        assume((size > 0) | (size == for_zero), "a computed size means itself")
        return greatest(size, 0)


@onnx_op("Flatten(Tensor input, *, int axis=1) -> Tensor")
def flatten(x: Tensor, axis: int) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, "axis {} is out of range for rank {}", axis, x.ndim, error=IndexError)
    return aten.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@onnx_op("Squeeze(Tensor data, Tensor? axes=None) -> Tensor")
def squeeze(x: Tensor, axes: Tensor | None) -> Tensor:
    return squeeze_by_attribute(x, items(axes))


@onnx_op("Squeeze.until12(Tensor data, *, int[]? axes=None) -> Tensor")
def squeeze_by_attribute(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    chosen = wrap_axes(axes, x.ndim) if axes else [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in sorted(chosen, reverse=True):
        require(x.shape[axis] == 1, "axis {} cannot be squeezed: its size is {}", axis, x.shape[axis])
        x = aten.select(x, axis, 0)
    return x


@onnx_op("Unsqueeze(Tensor data, Tensor axes) -> Tensor")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(x, items(axes))


@onnx_op("Unsqueeze.until12(Tensor data, *, int[] axes) -> Tensor")
def unsqueeze_by_attribute(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in sorted(wrap_axes(axes, x.ndim + len(axes))):
        x = aten.unsqueeze(x, axis)
    return x


@onnx_op("Transpose(Tensor data, *, int[]? perm=None) -> Tensor")
def transpose(x: Tensor, order: list[int] | None) -> Tensor:
    return aten.permute(x, order or list(reversed(range(x.ndim))))


@onnx_op("Expand(Tensor input, Tensor shape) -> Tensor")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = items(shape)
    for size in sizes:
        require(size >= 0, "a tensor cannot be expanded to the shape {}", sizes)
    return aten.expand(x, broadcast_shapes(x.shape, [greatest(size, 0) for size in sizes]))


@onnx_op("Tile(Tensor input, Tensor repeats) -> Tensor")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require(repeats.size == x.ndim, "Tile needs {} repeats, not {}", x.ndim, repeats.size)
    return aten.repeat(x, items(repeats))


@onnx_op("Concat(Tensor[] inputs, *, int axis) -> Tensor")
def concatenate(inputs: list[Tensor], axis: int) -> Tensor:
    return aten.cat(list(same_dtype(*inputs)), axis)


@onnx_op("Split(Tensor input, Tensor? split=None, *, int axis=0, int? num_outputs=None) -> Tensor[]")
def split(x: Tensor, lengths: Tensor | None, axis: int, count: int | None) -> list[Tensor]:
    return split_by_attribute(x, items(lengths), axis, count)


@onnx_op("Split.until12(Tensor input, *, int[]? split=None, int axis=0, int? num_outputs=None) -> Tensor[]")
def split_by_attribute(x: Tensor, lengths: list[int] | None, axis: int, count: int | None) -> list[Tensor]:
    if not lengths:
        require(count is not None and 0 < count <= _MAX_OUTPUTS, "Split needs lengths or a number of outputs")
        assert count is not None
        size = x.shape[wrap_dim(axis, x.ndim)]
        each = (size + count - 1) // count
        lengths = [each] * (count - 1) + [size - each * (count - 1)]
    return list(aten.split_with_sizes(x, lengths, axis))


@onnx_op(
    "Slice(Tensor data, Tensor starts, Tensor ends, Tensor? axes=None, Tensor? steps=None) -> Tensor", shape=same_rank
)
def slice_(x: Tensor, *bounds: Tensor | None) -> Tensor:
    return slice_by_attributes(x, *map(items, bounds))


@onnx_op("Slice.until9(Tensor data, *, int[] starts, int[] ends, int[]? axes=None) -> Tensor")
def slice_by_attributes(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None = None
) -> Tensor:
    axes, steps = wrap_axes(axes or range(len(starts)), x.ndim), steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "Slice needs as many starts as ends, axes and steps")
    for start, end, axis, step in zip(starts, ends, axes, steps):
        if step < 0:
            # Unlike in Python, a start before the beginning still takes the first element.
            start = start if proved(start >= -1) else greatest(start, -x.shape[axis])
            x, start, end, step = aten.flip(x, [axis]), -1 - start, -1 - end, least(-step, 2**62)
        if isinstance(end, int) and _FAR <= end < 2**62 and not isinstance(x.shape[axis], int):
            assume(x.shape[axis] <= end, "a far end of a slice means the end")  # which keeps formulas short
            x = aten.slice(x, axis, start, None, step)
        else:
            x = aten.slice(x, axis, start, end, step)
    return x


@onnx_op(
    'Pad(Tensor data, Tensor pads, Tensor? constant_value=None, Tensor? axes=None, *, str mode="constant") -> Tensor',
    shape=same_rank,
    mode=_PAD_MODES,
)
def pad(x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, mode: str) -> Tensor:
    fill = 0 if value is None or proved(value.size == 0) else item(value)
    return pad_by_attributes(x, items(pads), fill, mode, None if axes is None else items(axes))


@onnx_op('Pad.until10(Tensor data, *, int[] pads, float value=0.0, str mode="constant") -> Tensor', mode=_PAD_MODES)
def pad_by_attributes(x: Tensor, pads: list[int], value: float, mode: str, axes: list[int] | None = None) -> Tensor:
    axes = wrap_axes(range(x.ndim) if axes is None else axes, x.ndim)
    require(len(pads) == 2 * len(axes), "Pad needs {} amounts, not {}", 2 * len(axes), len(pads))
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, first, last in zip(axes, pads, pads[len(axes) :]):
        before[axis], after[axis] = first, last
    if mode == "constant":
        return _pad_with(value, x, before, after)
    for axis, (size, first, last) in enumerate(zip(x.shape, before, after)):
        if proved(first == 0) and proved(last == 0):
            continue
        if known_to_hold((first >= 0) & (last >= 0) & (first < size) & (last < size)):
            # Slices of the tensor itself will do, and they cost far less than a gather.
            planes = aten.reshape(x, [product(x.shape[:axis]), size, product(x.shape[axis + 1 :])])
            padded = aten.pad(planes, [0, 0, first, last], _PAD_MODES[mode])
            x = aten.reshape(padded, with_size(x.shape, axis, size + first + last))
        else:
            # Cropping comes first: only the elements that it keeps are repeated.
            kept, length = size + least(first, 0) + least(last, 0), size + first + last
            require((kept > 0) | ((kept == 0) & (length == 0)), "axis {} has no elements to pad with", axis)
            index = _fold_into(aten.sub(positions(greatest(length, 0)), greatest(first, 0)), kept, mode)
            x = aten.index_select(x, axis, index if proved(first >= 0) else aten.sub(index, least(first, 0)))
    return x


def _pad_with(value: float, x: Tensor, before: list[int], after: list[int]) -> Tensor:
    added, cropped = ([[part(amount, 0) for amount in side] for side in (before, after)] for part in (greatest, least))
    if any(known_to_hold(size + first + last < 0) for size, first, last in zip(x.shape, *cropped)):
        x, before, after = pad_constant(x, added[0], added[1], value), *cropped  # padding is cropped too
    return pad_constant(x, before, after, value)


def _fold_into(index: Tensor, size: int, mode: str) -> Tensor:
    """Where in `range(size)` each position of a padded axis takes its element from."""
    if mode == "edge":
        return aten.clamp(index, 0, size - 1)
    if mode == "wrap":
        return aten.remainder(index, greatest(size, 1))
    phase = aten.remainder(index, greatest(2 * size - 2, 1))
    return aten.sub(size - 1, aten.abs(aten.sub(phase, size - 1)))


@onnx_op('DepthToSpace(Tensor input, *, int blocksize, str mode="DCR") -> Tensor', mode=("DCR", "CRD"))
def depth_to_space(x: Tensor, block: int, mode: str) -> Tensor:
    require(x.ndim == 4 and block > 0, "DepthToSpace needs a tensor of rank 4 and a positive block size")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if mode == "DCR":
        blocks = aten.permute(aten.reshape(x, [batch, block, block, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = aten.permute(aten.reshape(x, [batch, depth, block, block, height, width]), [0, 1, 4, 2, 5, 3])
    return aten.reshape(blocks, [batch, depth, height * block, width * block])


@onnx_op('SpaceToDepth(Tensor input, *, int blocksize, str mode="DCR") -> Tensor', mode=("DCR", "CRD"))
def space_to_depth(x: Tensor, block: int, mode: str) -> Tensor:
    require(x.ndim == 4 and block > 0, "SpaceToDepth needs a tensor of rank 4 and a positive block size")
    batch, channels, height, width = x.shape
    blocks = aten.reshape(x, [batch, channels, height // block, block, width // block, block])
    blocks = aten.permute(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return aten.reshape(blocks, [batch, channels * block**2, height // block, width // block])
