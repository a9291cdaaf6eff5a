"""The geometry that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.ops.builtin.onnx.helpers import pad_constant
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, least, require

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
# The attributes that `Windows.over` takes after the kernel's shape.
WINDOW = 'int[]? strides=None, int[]? dilations=None, int[]? pads=None, str auto_pad="NOTSET"'


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> list[int]:
    """An attribute that has a number for each spatial axis, none of them below the default."""
    values = list(values or [default] * count)
    require(len(values) == count and min(values) >= default, "{}={} does not suit the input", name, values)
    return values


def share_padding(totals: Sequence[int], more_after: bool) -> tuple[list[int], list[int]]:
    halves, rests = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (halves, rests) if more_after else (rests, halves)


class Windows(NamedTuple):
    sizes: Sequence[int]  # of the input's spatial axes
    kernel: Sequence[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(
        cls,
        shape: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str,
    ) -> Windows:
        sizes, rank = shape[2:], len(shape) - 2
        require(rank == len(kernel) > 0, "a kernel of shape {} does not suit an input of shape {}", kernel, shape)
        for size in kernel:
            require(size > 0, "a kernel cannot have the shape {}", kernel)
        pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
        steps = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
        windows = cls(sizes, kernel, *steps, pads[:rank], pads[rank:])
        if not auto_pad.startswith("SAME"):
            return windows
        axes = zip(sizes, windows.spans, windows.strides)
        totals = [greatest(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes]
        return cls(sizes, kernel, *steps, *share_padding(totals, auto_pad == "SAME_UPPER"))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations)]

    def rounded_up(self) -> Windows:
        """With the padding that lets a last, partial window fit, unless that would start past the input."""
        after = []
        for size, span, stride, first, last in zip(self.sizes, self.spans, self.strides, self.before, self.after):
            steps = least((size + first + last - span + stride - 1) // stride, (size + first - 1) // stride)
            after.append(steps * stride + span - size - first)
        return self._replace(after=after)

    def of(self, x: Tensor, fill: float) -> Tensor:
        """A view of the padded tensor with the shape (batch, channels, *positions, *kernel)."""
        x = pad_constant(x, self.before, self.after, fill)
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.strides, self.dilations), 2):
            x = aten.unfold(x, axis, span, stride)
            x = aten.slice(x, -1, None, None, dilation) if dilation > 1 else x
        return x

    @property
    def kernel_axes(self) -> list[int]:
        return list(range(2 + len(self.kernel), 2 + 2 * len(self.kernel)))
