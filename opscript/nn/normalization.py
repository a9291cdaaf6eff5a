"""Normalisation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import opscript
from opscript.nn import functional as F
from opscript.nn.module import Layer
from opscript.nn.state import State
from opscript.nn.weights import Device, DTypeLike, Sizes, Weighted, blank, repeated
from opscript.ops.eager.tensor import Tensor

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d"]
__all__ += ["InstanceNorm3d", "LayerNorm", "LocalResponseNorm", "RMSNorm"]


class _Scaled(Weighted):
    """It begins by scaling with 1 and shifting by 0."""

    def _scale(self, shape: Iterable[int], affine: bool, bias: bool, device: Device, dtype: DTypeLike) -> None:
        self._make(blank(shape, device, dtype, affine), blank(shape, device, dtype, affine and bias))

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                parameter.fill_(value)


class _Tracking(_Scaled):
    """A layer that can keep running statistics of each channel."""

    _version = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features=num_features,
            eps=eps,
            momentum=momentum,
            affine=affine,
            track_running_stats=track_running_stats,
        )
        statistics = {
            "running_mean": opscript.empty(num_features, device=device, dtype=dtype),
            "running_var": opscript.empty(num_features, device=device, dtype=dtype),
            "num_batches_tracked": opscript.empty((), device=device, dtype=opscript.int64),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)
        self._scale([num_features], affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _load_from_state_dict(self, state_dict: State, prefix: str, local_metadata: State, *report: Any) -> None:
        if local_metadata.get("version", 1) < 2 and self.track_running_stats:  # many published weights have no count
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *report)


class _BatchNorm(_Tracking):
    _ranks: ClassVar[tuple[int, ...]]

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() not in self._ranks:
            raise ValueError(f"expected an input with a rank in {self._ranks}, not {input.dim()}")
        rate = 0.0 if self.momentum is None else self.momentum
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return F.batch_norm(input, None, None, self.weight, self.bias, True, rate, self.eps)
        if self.training:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # every batch so far counts the same
                rate = 1 / float(self.num_batches_tracked)
        return F.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, self.training, rate, self.eps
        )


class _InstanceNorm(_Tracking):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        is_batch = input.dim() == self._rank + 2
        if not is_batch and input.dim() != self._rank + 1:
            raise ValueError(f"expected an input of rank {self._rank + 1} or {self._rank + 2}, not {input.dim()}")
        if self.affine and input.size(-self._rank - 1) != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, not {input.size(-self._rank - 1)}")
        state = self.running_mean, self.running_var, self.weight, self.bias
        options = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        result = F.instance_norm(input if is_batch else input.unsqueeze(0), *state, *options)
        return result if is_batch else result.squeeze(0)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    _rank = 3


class LayerNorm(_Scaled):
    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(normalized_shape=repeated(normalized_shape, 1), eps=eps, elementwise_affine=elementwise_affine)
        self._scale(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Scaled):
    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(normalized_shape=repeated(normalized_shape, 1), eps=eps, elementwise_affine=elementwise_affine)
        self._scale(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Scaled):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        super().__init__(num_groups=num_groups, num_channels=num_channels, eps=eps, affine=affine)
        self._scale([num_channels], affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Layer):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__(size=size, alpha=alpha, beta=beta, k=k)

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
