"""Layers that are random in training. Outside it, dropout returns its input itself."""

from collections.abc import Sequence

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Argument, Pair, Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types import dtypes

EFFECTS = Effect.RANDOM | Effect.ALIASES
_SELU_FLOOR = 1.7580993408473766  # minus the least value of selu, which alpha dropout puts in place of zero


def _kept(shape: Sequence[int], p: float) -> Tensor:
    return aten.ge(aten.rand(shape), p)


def _rescaled(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return aten.mul(x, aten.mul(cast(kept, x.dtype), 0.0 if p == 1 else 1 / (1 - p)))


def _declare(name: str, whole_channels: bool, keeps_moments: bool) -> None:
    @composite(f"aten::{name}(Tensor input, float p, bool train) -> Tensor", effects=EFFECTS)
    def dropout(x: Tensor, p: float, train: bool) -> Tensor:
        require((p >= 0) & (p <= 1), "a dropout probability must be between 0 and 1, not {}", p)
        if not train or p == 0:
            return x
        require(dtypes.is_inexact(x.dtype), "{} needs a floating tensor, not {}", name, x.dtype)
        require(x.ndim >= 2 or not whole_channels, "{} needs a tensor of rank 2 or more", name)
        kept = _kept([*x.shape[:2], *[1] * (x.ndim - 2)] if whole_channels else x.shape, p)
        if not keeps_moments or p == 1:
            return _rescaled(x, kept, p)
        scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
        factor = aten.mul(cast(kept, x.dtype), scale)
        return aten.add(aten.mul(x, factor), aten.mul(aten.add(factor, (p - 1) * scale), _SELU_FLOOR))

    @composite(f"aten::{name}_(Tensor(a!) self, float p, bool train) -> Tensor(a!)", effects=EFFECTS)
    def dropout_(x: Tensor, p: float, train: bool) -> Tensor:
        result = dropout(x, p, train)
        return x if result is x else aten.copy_(x, result)


_declare("dropout", whole_channels=False, keeps_moments=False)
_declare("feature_dropout", whole_channels=True, keeps_moments=False)
_declare("alpha_dropout", whole_channels=False, keeps_moments=True)
_declare("feature_alpha_dropout", whole_channels=True, keeps_moments=True)


@composite("aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)", effects=Effect.RANDOM)
def native_dropout(x: Tensor, p: float, train: bool | None) -> Pair:
    if train is not None and not train:
        return aten.clone(x), aten.full(x.shape, True, dtype=dtypes.BOOL)
    kept = _kept(x.shape, p)
    return _rescaled(x, kept, p), kept


_SLOPES = f"Scalar lower=0.125, Scalar upper={1 / 3}, bool training=False, Generator? generator=None"


@composite(f"aten::rrelu(Tensor self, {_SLOPES}) -> Tensor", variants=["inplace"], effects=Effect.RANDOM)
def rrelu(x: Tensor, lower: float, upper: float, training: bool, generator: Argument) -> Tensor:
    require(lower <= upper, "rrelu's lower slope {} is above the upper one, {}", lower, upper)
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    slopes = aten.add(aten.mul(aten.rand(x.shape, generator=generator, dtype=x.dtype), upper - lower), lower)
    return aten.where(aten.gt(x, 0), x, aten.mul(x, slopes))
