"""Filling a tensor with first weights, in place, from the distributions of `torch.nn.init`."""

from __future__ import annotations

import math
from typing import Any

import opscript
from opscript.ops.eager.tensor import Tensor

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for the nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"fan in and fan out need a tensor of rank 2 or more, not {tensor.ndim}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    """A normal distribution cut to `[a, b]`. Only the values outside are drawn again, if few are."""
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    if high - low < 0.6:  # too little of it lies there, so its distribution function is inverted
        drawn = opscript.empty(tensor.shape, dtype=opscript.float64).uniform_(low, high, generator=generator)
        return tensor.copy_((drawn.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))
    normal_(tensor, mean, std, generator)
    while (outside := (tensor < a) | (tensor > b)).any():
        tensor.copy_(opscript.where(outside, normal_(opscript.empty_like(tensor), mean, std, generator), tensor))
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    return tensor.fill_(1)


def zeros_(tensor: Tensor) -> Tensor:
    return tensor.fill_(0)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_ takes a matrix, not a tensor of rank {tensor.ndim}")
    return tensor.copy_(opscript.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The weights of a convolution that passes on as many of its channels as it can."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise ValueError(f"dirac_ takes the weights of a convolution in {groups} groups, not shape {tensor.shape}")
    outputs, inputs, *window = tensor.shape
    zeros_(tensor)[:, :, *(size // 2 for size in window)] = opscript.eye(outputs // groups, inputs).repeat(groups, 1)
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode.lower() not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode.lower()] or 1)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_ takes a tensor of rank 2 or more, not {tensor.ndim}")
    drawn = normal_(opscript.empty_like(tensor), generator=generator).flatten(1)
    is_wide = drawn.shape[0] < drawn.shape[1]
    q, r = opscript.linalg.qr(drawn.t() if is_wide else drawn)
    q = q * r.diagonal().sign()  # which makes every orthogonal matrix equally likely
    return tensor.copy_((q.t() if is_wide else q).reshape(tensor.shape) * gain)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"sparse_ takes a matrix, not a tensor of rank {tensor.ndim}")
    rows, columns = normal_(tensor, 0.0, std, generator).shape
    for column in range(columns):
        tensor[opscript.randperm(rows)[: math.ceil(sparsity * rows)], column] = 0
    return tensor
