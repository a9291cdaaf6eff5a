"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from opscript.nn import functional as F
from opscript.nn.module import Layer
from opscript.nn.weights import Device, DTypeLike, Sizes, Weighted, blank, repeated
from opscript.ops.eager.tensor import Tensor

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Fold", "Unfold"]


class _Convolution(Weighted):
    _rank: ClassVar[int]
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels} and {out_channels} channels do not divide into {groups} groups")
        if padding_mode not in ("zeros", *(() if self.transposed else ("reflect", "replicate", "circular"))):
            raise ValueError(f"{type(self).__name__} has no padding_mode {padding_mode!r}")
        window, steps, gaps = (repeated(each, self._rank) for each in (kernel_size, stride, dilation))
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or set(steps) != {1}):
            raise ValueError(f"padding must be sizes, 'valid', or 'same' with a stride of 1, not {padding!r}")
        padding = padding if isinstance(padding, str) else repeated(padding, self._rank)
        super().__init__(
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=window,
            stride=steps,
            padding=padding,
            dilation=gaps,
            groups=groups,
            padding_mode=padding_mode,
        )
        self._function = getattr(F, f"conv{'_transpose' * self.transposed}{self._rank}d")
        self._margins = _margins(padding, window, gaps)
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self._make(blank([first, second // groups, *window], device, dtype), blank([out_channels], device, dtype, bias))

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return self._function(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = F.pad(input, self._margins, self.padding_mode)
        return self._function(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


def _margins(padding: Sequence[int] | str, window: Sequence[int], gaps: Sequence[int]) -> tuple[int, ...]:
    """The padding as `pad` takes it: both sides of each dimension, the last one first."""
    if isinstance(padding, str):
        totals = [gap * (size - 1) * (padding == "same") for size, gap in zip(window, gaps)]
    else:
        totals = [2 * each for each in padding]
    return tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))


class _Transposed(_Convolution):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)
        self.output_padding = repeated(output_padding, self._rank)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        extra = list(self.output_padding)
        if output_size is not None:
            for dim in range(-self._rank, 0):
                reach = self.dilation[dim] * (self.kernel_size[dim] - 1) + 1
                least = (input.size(dim) - 1) * self.stride[dim] - 2 * self.padding[dim] + reach
                extra[dim] = output_size[dim] - least
                if not 0 <= extra[dim] < self.stride[dim]:
                    raise ValueError(f"no input of shape {list(input.shape)} gives the output size {output_size}")
        return self._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class Conv1d(_Convolution):
    _rank = 1


class Conv2d(_Convolution):
    _rank = 2


class Conv3d(_Convolution):
    _rank = 3


class ConvTranspose1d(_Transposed):
    _rank = 1


class ConvTranspose2d(_Transposed):
    _rank = 2


class ConvTranspose3d(_Transposed):
    _rank = 3


class Unfold(Layer):
    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        super().__init__(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__(
            output_size=output_size, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
