"""Pooling. Where `return_indices` decides what `forward` gives, a script infers its type."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from opscript.nn import functional as F
from opscript.nn.module import Layer
from opscript.nn.weights import Sizes
from opscript.ops.eager.tensor import Tensor

__all__ = ["AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d"]
__all__ += ["AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "FractionalMaxPool2d"]
__all__ += ["FractionalMaxPool3d", "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d"]
__all__ += ["MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d"]


class _Pool(Layer):
    _function: ClassVar[str]  # its name in `functional`


class _Windowed(_Pool):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, **settings: object) -> None:
        super().__init__(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, **settings)


class _MaxPool(_Windowed):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
        self.return_indices = return_indices

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return getattr(F, self._function)(input, *window, self.ceil_mode, self.return_indices)


class _MaxUnpool(_Windowed):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size, stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:
        return getattr(F, self._function)(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgPool(_Windowed):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding=padding, ceil_mode=ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        options = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        if self.divisor_override is None:  # in one dimension there is no such argument
            return getattr(F, self._function)(input, *options)
        return getattr(F, self._function)(input, *options, self.divisor_override)


class _LPPool(_Windowed):
    def __init__(
        self, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, norm_type=norm_type, ceil_mode=ceil_mode)

    def forward(self, input: Tensor) -> Tensor:
        return getattr(F, self._function)(input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: int | Iterable[int | None]) -> None:
        super().__init__(output_size=output_size)

    def forward(self, input: Tensor) -> Tensor:
        return getattr(F, self._function)(input, self.output_size)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: int | Iterable[int | None], return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return getattr(F, self._function)(input, self.output_size, self.return_indices)


class _FractionalMaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Iterable[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        if (output_size is None) == (output_ratio is None):
            raise ValueError("give either output_size or output_ratio")
        super().__init__(kernel_size=kernel_size, output_size=output_size, output_ratio=output_ratio)
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return getattr(F, self._function)(input, *sizes, self.return_indices, self._random_samples)


class MaxPool1d(_MaxPool):
    _function = "max_pool1d"


class MaxPool2d(_MaxPool):
    _function = "max_pool2d"


class MaxPool3d(_MaxPool):
    _function = "max_pool3d"


class MaxUnpool1d(_MaxUnpool):
    _function = "max_unpool1d"


class MaxUnpool2d(_MaxUnpool):
    _function = "max_unpool2d"


class MaxUnpool3d(_MaxUnpool):
    _function = "max_unpool3d"


class AvgPool1d(_AvgPool):
    _function = "avg_pool1d"


class AvgPool2d(_AvgPool):
    _function = "avg_pool2d"


class AvgPool3d(_AvgPool):
    _function = "avg_pool3d"


class LPPool1d(_LPPool):
    _function = "lp_pool1d"


class LPPool2d(_LPPool):
    _function = "lp_pool2d"


class LPPool3d(_LPPool):
    _function = "lp_pool3d"


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _function = "adaptive_avg_pool1d"


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _function = "adaptive_avg_pool2d"


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _function = "adaptive_avg_pool3d"


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _function = "adaptive_max_pool1d"


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _function = "adaptive_max_pool2d"


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _function = "adaptive_max_pool3d"


class FractionalMaxPool2d(_FractionalMaxPool):
    _function = "fractional_max_pool2d"


class FractionalMaxPool3d(_FractionalMaxPool):
    _function = "fractional_max_pool3d"
