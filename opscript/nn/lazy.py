"""Layers that learn how many features they take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opscript.nn import convolution, normalization
from opscript.nn.linear import Linear
from opscript.nn.module import Layer
from opscript.nn.parameter import UninitializedParameter
from opscript.nn.state import State
from opscript.ops.eager.tensor import Tensor

__all__ = ["LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d", "LazyConv3d"]
__all__ += ["LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d", "LazyInstanceNorm1d"]
__all__ += ["LazyInstanceNorm2d", "LazyInstanceNorm3d", "LazyLinear"]


class _Lazy(Layer):
    """It takes the arguments of the layer that it becomes, but for the first. That it learns from its first input."""

    def __init__(self, *args: object, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)  # type: ignore[call-arg]
        for name, parameter in self.named_parameters():
            self._parameters[name] = UninitializedParameter(parameter)
        self._arguments = args, kwargs
        self._handles = [
            self.register_forward_pre_hook(_learn_from_input, with_kwargs=True),
            self.register_load_state_dict_pre_hook(_learn_from_state),
        ]

    def _materialize(self, features: int) -> None:
        (args, kwargs), becomes = vars(self).pop("_arguments"), type(self).__bases__[-1]
        made = becomes(features, *args, **kwargs)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                parameter.materialize(made._parameters[name].to(parameter))
        self._buffers |= {name: made._buffers[name].to(each) for name, each in self.named_buffers()}
        setattr(self, self._shown[0], features)
        for handle in vars(self).pop("_handles"):
            handle.remove()
        self.__class__ = becomes


def _learn_from_input(layer: _Lazy, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
    channels = 1 if hasattr(layer, "_ranks") else -1 - getattr(layer, "_rank", 0)
    layer._materialize((args[0] if args else kwargs["input"]).shape[channels])


def _learn_from_state(layer: _Lazy, state: State, prefix: str, *rest: object) -> None:
    for name, own in layer._own_state().items():
        if prefix + name in state and 0 in own.shape:
            dim = own.shape.index(0)
            return layer._materialize(state[prefix + name].shape[dim] * (getattr(layer, "groups", 1) if dim else 1))


class _LazyInstanceNorm(_Lazy):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *args: object,
        **kwargs: Any,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, *args, **kwargs)


class LazyLinear(_Lazy, Linear):
    pass


class LazyConv1d(_Lazy, convolution.Conv1d):
    pass


class LazyConv2d(_Lazy, convolution.Conv2d):
    pass


class LazyConv3d(_Lazy, convolution.Conv3d):
    pass


class LazyConvTranspose1d(_Lazy, convolution.ConvTranspose1d):
    pass


class LazyConvTranspose2d(_Lazy, convolution.ConvTranspose2d):
    pass


class LazyConvTranspose3d(_Lazy, convolution.ConvTranspose3d):
    pass


class LazyBatchNorm1d(_Lazy, normalization.BatchNorm1d):
    pass


class LazyBatchNorm2d(_Lazy, normalization.BatchNorm2d):
    pass


class LazyBatchNorm3d(_Lazy, normalization.BatchNorm3d):
    pass


class LazyInstanceNorm1d(_LazyInstanceNorm, normalization.InstanceNorm1d):
    pass


class LazyInstanceNorm2d(_LazyInstanceNorm, normalization.InstanceNorm2d):
    pass


class LazyInstanceNorm3d(_LazyInstanceNorm, normalization.InstanceNorm3d):
    pass
