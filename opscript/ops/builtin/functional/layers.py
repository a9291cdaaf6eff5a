"""Normalisation, dropout, embeddings and windows, where the Python function differs from the operator."""

import math
from typing import Any

from opscript.ops.builtin.aten.dropout import EFFECTS
from opscript.ops.builtin.functional.activations import with_inplace_flag
from opscript.ops.core.checks import require_rank, require_shape
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_index
from opscript.ops.core.staged import proved, require
from opscript.types import dtypes

_AFFINE = "Tensor? weight=None, Tensor? bias=None"
_RATES = "float momentum=0.1, float eps=1e-05"


@composite(
    f"functional::batch_norm(Tensor input, Tensor? running_mean, Tensor? running_var, {_AFFINE}, bool training=False,"
    f" {_RATES}) -> Tensor",
    writes_if=dict.fromkeys(("running_mean", "running_var"), "training"),
    traits=Trait.MULTI_PASS | Trait.SAME_BITS,
)
def batch_norm(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        message = "batch_norm needs more than one value for each channel in training, not shape {}"
        require(x.shape[0] * math.prod(x.shape[2:]) != 1, message, x.shape, error=ValueError)
    require(eps > 0 if training else eps >= 0, "batch_norm's eps must be positive, not {}", eps, error=ValueError)
    return aten.batch_norm(x, weight, bias, mean, var, training, momentum, eps, False)


@composite(
    f"functional::instance_norm(Tensor input, Tensor? running_mean=None, Tensor? running_var=None, {_AFFINE},"
    f" bool use_input_stats=True, {_RATES}) -> Tensor",
    writes_if=dict.fromkeys(("running_mean", "running_var"), "use_input_stats"),
    traits=Trait.MULTI_PASS,
)
def instance_norm(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    *rates: float,
) -> Tensor:
    if use_input_stats:
        message = "instance_norm needs more than one value for each channel, not shape {}"
        require(math.prod(x.shape[2:]) != 1, message, x.shape, error=ValueError)
    return aten.instance_norm(x, weight, bias, mean, var, use_input_stats, *rates, False)


@composite(
    "functional::local_response_norm(Tensor input, int size, float alpha=0.0001, float beta=0.75, float k=1.0)"
    " -> Tensor",
    traits=Trait.MULTI_PASS,
)
def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    require(x.ndim >= 3, "local_response_norm needs a tensor of rank 3 or more, not {}", x.ndim, error=ValueError)
    if proved(x.size == 0):
        return aten.clone(x)
    squares = aten.reshape(aten.mul(x, x), [x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])])
    means = aten.avg_pool2d(aten.constant_pad_nd(squares, [0, 0, size // 2, (size - 1) // 2]), [size, 1], [1, 1])
    return aten.div(x, aten.pow(aten.add(aten.mul(aten.reshape(means, x.shape), alpha), k), beta))


@composite(
    "functional::normalize(Tensor input, float p=2.0, int[1] dim=1, float eps=1e-12) -> Tensor",
    variants=OUT,
    traits=Trait.MULTI_PASS,
)
def normalize(x: Tensor, p: float, dim: list[int], eps: float) -> Tensor:
    return aten.div(x, aten.clamp_min(aten.linalg_vector_norm(x, p, dim, True), eps))


def _declare_dropout(name: str, operator: str, training: bool, unbatched_rank: int | None = None) -> None:
    def dropout(x: Tensor, p: float, training: bool) -> Tensor:
        require((p >= 0) & (p <= 1), "a dropout probability must be between 0 and 1, not {}", p, error=ValueError)
        if training and unbatched_rank and x.ndim <= unbatched_rank:
            return aten.select(aten[operator](aten.unsqueeze(x, 0), p, True), 0, 0)
        return aten[operator](x, p, training)

    with_inplace_flag(name, f"float p=0.5, bool training={training}", dropout, EFFECTS)


_declare_dropout("dropout", "dropout", True)
_declare_dropout("dropout1d", "feature_dropout", True, unbatched_rank=2)
_declare_dropout("dropout2d", "feature_dropout", True)
_declare_dropout("dropout3d", "feature_dropout", True, unbatched_rank=4)
_declare_dropout("alpha_dropout", "alpha_dropout", False)
_declare_dropout("feature_alpha_dropout", "feature_alpha_dropout", False)


def _check_padding_row(row: int | None, weight: Tensor) -> None:
    if row is not None:
        rows = weight.shape[0]
        require((row >= -rows) & (row < rows), "padding_idx {} is not one of {} rows", row, rows, error=AssertionError)


@composite(
    "functional::embedding(Tensor input, Tensor weight, int? padding_idx=None, float? max_norm=None,"
    " float norm_type=2.0, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
    writes_if={"weight": "max_norm"},
    traits=Trait.SAME_BITS,
)
def embedding(
    indices: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float, *rest: bool
) -> Tensor:
    _check_padding_row(padding_idx, weight)
    if max_norm is not None:
        aten.embedding_renorm_(weight, indices, max_norm, norm_type)
    return aten.embedding(
        weight, indices, -1 if padding_idx is None else wrap_index(padding_idx, weight.shape[0]), *rest
    )


_BAG_MODES = ("sum", "mean", "max")


@composite(
    "functional::embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, float? max_norm=None,"
    ' float norm_type=2, bool scale_grad_by_freq=False, str mode="mean", bool sparse=False,'
    " Tensor? per_sample_weights=None, bool include_last_offset=False, int? padding_idx=None) -> Tensor",
    writes_if={"weight": "max_norm"},
    traits=Trait.MULTI_PASS,
)
def embedding_bag(
    indices: Tensor, weight: Tensor, offsets: Tensor | None, max_norm: float | None, norm_type: float, *rest: Any
) -> Tensor:
    by_frequency, mode, _, factors, has_end, padding_idx = rest
    if weight.dtype == dtypes.INT64 and dtypes.is_floating(indices.dtype):  # torch still takes its older order
        indices, weight = weight, indices
    require_rank("embedding_bag's weight", weight, 2, error=ValueError)
    require_rank("embedding_bag", indices, 1, 2, error=ValueError)
    require(mode in _BAG_MODES, "mode must be 'sum', 'mean' or 'max', not {!r}", mode, error=ValueError)
    require((offsets is None) == (indices.ndim == 2), "offsets go with an input of rank 1 only", error=ValueError)
    if factors is not None:
        require_shape("per_sample_weights", factors, indices.shape, ValueError)
        require(mode == "sum", "per_sample_weights need mode='sum'", error=NotImplementedError)
    if max_norm is not None:
        aten.embedding_renorm_(weight, indices, max_norm, norm_type)
    if offsets is None:
        if padding_idx is None and factors is None and indices.shape[1] > 0:
            return aten["amax" if mode == "max" else mode](aten.embedding(weight, indices, -1, by_frequency), [1])
        offsets, has_end = aten.mul(aten.arange(indices.shape[0]), indices.shape[1]), False
        indices, factors = aten.flatten(indices), None if factors is None else aten.flatten(factors)
    code = _BAG_MODES.index(mode)
    return aten.embedding_bag(weight, indices, offsets, by_frequency, code, False, factors, has_end, padding_idx)[0]


_WINDOW = "int[2] kernel_size, int[2] dilation=1, int[2] padding=0, int[2] stride=1"


@composite(f"functional::unfold(Tensor input, {_WINDOW}) -> Tensor", traits=Trait.SAME_BITS)
def unfold(*arguments: Any) -> Tensor:
    return aten.im2col(*arguments)


@composite(f"functional::fold(Tensor input, int[2] output_size, {_WINDOW}) -> Tensor", traits=Trait.MULTI_PASS)
def fold(*arguments: Any) -> Tensor:
    return aten.col2im(*arguments)
