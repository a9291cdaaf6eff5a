"""Convolutions."""

from typing import Any

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, items, pad_constant, positions, product
from opscript.ops.builtin.onnx.windows import AUTO_PADS, WINDOW, Windows, per_axis, share_padding
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, proved, require

CONVOLUTION = f"int group=1, int[]? kernel_shape=None, {WINDOW}"


def kernel_of(weight: Tensor, declared: list[int] | None) -> tuple[int, ...]:
    kernel = weight.shape[2:]
    message = "kernel_shape={} does not suit weights of shape {}"
    require(not declared or len(declared) == len(kernel), message, declared, weight.shape)
    for size, stated in zip(kernel, declared or ()):
        require(size == stated, message, declared, weight.shape)
    return kernel


def is_symmetric(before: list[int], after: list[int]) -> bool:
    return all(isinstance(first, int) and first >= 0 and proved(first == last) for first, last in zip(before, after))


@onnx_op(f"Conv(Tensor X, Tensor W, Tensor? B=None, *, {CONVOLUTION}) -> Tensor", auto_pad=AUTO_PADS)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, kernel: list[int] | None, *window: Any
) -> Tensor:
    windows = Windows.over(x.shape, kernel_of(weight, kernel), *window)
    padding = none = [0] * len(windows.kernel)
    if is_symmetric(windows.before, windows.after):
        padding = windows.before
    else:
        x = pad_constant(x, windows.before, windows.after)
    return aten.convolution(x, weight, bias, windows.strides, padding, windows.dilations, False, none, groups)


@onnx_op(
    "ConvTranspose(Tensor X, Tensor W, Tensor? B=None, *, int[]? output_padding=None, int[]? output_shape=None, "
    f"{CONVOLUTION}) -> Tensor",
    auto_pad=AUTO_PADS,
)
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    extra: list[int] | None,
    shape: list[int] | None,
    groups: int,
    kernel: list[int] | None,
    *window: Any,
) -> Tensor:
    windows, auto_pad = Windows.over(x.shape, kernel_of(weight, kernel), *window), window[-1]
    sizes, _, strides, dilations, before, after = windows
    extra, none = per_axis("output_padding", extra, len(sizes), 0), [0] * len(sizes)
    if shape or auto_pad.startswith("SAME"):
        wanted = shape[-len(sizes) :] if shape else [size * stride for size, stride in zip(sizes, strides)]
        require(len(wanted) == len(sizes), "output_shape={} does not suit the input", shape)
        axes = zip(sizes, strides, windows.spans, extra, wanted)
        totals = [(size - 1) * stride + span + more - goal for size, stride, span, more, goal in axes]
        before, after = share_padding([greatest(total, 0) for total in totals], auto_pad == "SAME_UPPER")
        after = [total - first for total, first in zip(totals, before)]
    if is_symmetric(before, after) and all(more < stride for more, stride in zip(extra, strides)):
        return aten.convolution(x, weight, bias, strides, before, dilations, True, extra, groups)
    whole = aten.convolution(x, weight, None, strides, none, dilations, True, none, groups)
    result = pad_constant(whole, [-first for first in before], [more - last for more, last in zip(extra, after)])
    return result if bias is None else aten.add(result, along(bias, 1, x.ndim))


@onnx_op(
    "Col2Im(Tensor input, Tensor image_shape, Tensor block_shape, *, int[]? strides=None, int[]? dilations=None, "
    "int[]? pads=None) -> Tensor"
)
def columns_to_image(x: Tensor, image: Tensor, block: Tensor, *window: Any) -> Tensor:
    sizes, kernel = items(image), items(block)
    windows, area = Windows.over([1, 1, *sizes], kernel, window[0], window[1], window[2], "NOTSET"), product(sizes)
    # Each element goes back to where it came from, and the padding to one spare place.
    sources = windows.of(aten.reshape(positions(area), [1, 1, *sizes]), area)
    targets = aten.reshape(aten.t(aten.reshape(sources, [x.shape[2], product(kernel)])), [sources.size])
    batch, channels = x.shape[0], x.shape[1] // product(kernel)
    canvas = aten.full([batch, channels, area + 1], 0, dtype=x.dtype)
    summed = aten.index_add(canvas, 2, targets, aten.reshape(x, [batch, channels, sources.size]))
    return aten.reshape(aten.slice(summed, 2, 0, area), [batch, channels, *sizes])
