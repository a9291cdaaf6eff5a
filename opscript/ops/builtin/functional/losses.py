"""Losses, whose Python functions name their reduction, and still take the two flags that came before it."""

import math
import re
from collections.abc import Callable
from typing import Any

from opscript.ops.builtin.aten.losses import MEAN, NONE, SUM, reduce_loss
from opscript.ops.core.checks import require_all, require_rank, require_shape
from opscript.ops.core.declare import Body, composite
from opscript.ops.core.operands import Argument, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import is_tensor, require

_CODES = {"none": NONE, "mean": MEAN, "elementwise_mean": MEAN, "sum": SUM}
_PAIR = "Tensor input, Tensor target"
_WEIGHT = "Tensor? weight=None"
_AVERAGE, _REDUCE, _NAMED = "bool? size_average=None", "bool? reduce=None", 'str reduction="mean"'
_REDUCTION = f"{_AVERAGE}, {_REDUCE}, {_NAMED}"
_CLASSES = f"{_PAIR}, {_WEIGHT}, {_AVERAGE}, int ignore_index=-100, {_REDUCE}, {_NAMED}"
_BATCH_MEAN = 3


def _code(name: str, size_average: bool | None, reduce: bool | None, codes: dict[str, int]) -> int:
    if size_average is not None or reduce is not None:
        return NONE if reduce is not None and not reduce else MEAN if size_average is None or size_average else SUM
    require(known(name) in codes, "reduction must be one of {}, not {!r}", list(codes), name, error=ValueError)
    return codes[name]


def _loss(*signatures: str, codes: dict[str, int] = _CODES) -> Callable[[Body], Body]:
    """Declare a loss whose body takes the tensors and options by name, and `reduction` as a code."""
    schemas = [f"functional::{signature} -> Tensor" for signature in signatures]
    names = re.findall(r"(\w+)(?:=[^,]*)?[,)]", signatures[0])

    def declare(body: Body) -> Body:
        @composite(*schemas, traits=Trait.MULTI_PASS)
        def loss(*arguments: Any) -> object:
            named = dict(zip(names, arguments))
            flags = named.pop("size_average", None), named.pop("reduce", None)
            return body(**{**named, "reduction": _code(named["reduction"], *flags, codes)})

        return body

    return declare


def _forward(signature: str, operator: str | None = None) -> None:
    name = operator or signature.partition("(")[0].partition(".")[0]
    _loss(signature)(lambda **arguments: aten[name](**arguments))


_forward(f"nll_loss({_CLASSES})", "nll_loss_nd")
_forward(f"cross_entropy({_CLASSES}, float label_smoothing=0.0)", "cross_entropy_loss")
_forward(
    f"poisson_nll_loss({_PAIR}, bool log_input=True, bool full=False, {_AVERAGE}, float eps=1e-08, {_REDUCE}, {_NAMED})"
)
_forward(f"smooth_l1_loss({_PAIR}, {_REDUCTION}, float beta=1.0)")
_forward(f"soft_margin_loss({_PAIR}, {_REDUCTION})")
_forward(f"hinge_embedding_loss({_PAIR}, float margin=1.0, {_REDUCTION})")
_forward(f"multilabel_margin_loss({_PAIR}, {_REDUCTION})")
for _name in ("margin_ranking_loss", "cosine_embedding_loss"):
    _forward(f"{_name}(Tensor input1, Tensor input2, Tensor target, float margin=0, {_REDUCTION})")
for _overload, _lengths in (("", "Tensor"), (".lists", "int[]")):
    _forward(
        f"ctc_loss{_overload}(Tensor log_probs, Tensor targets, {_lengths} input_lengths, {_lengths} target_lengths,"
        f" int blank=0, {_NAMED}, bool zero_infinity=False)"
    )

_TRIPLET = "Tensor anchor, Tensor positive, Tensor negative"


@_loss(f"triplet_margin_loss({_TRIPLET}, float margin=1.0, float p=2, float eps=1e-06, bool swap=False, {_REDUCTION})")
def triplet_margin_loss(margin: float, **others: Argument) -> Tensor:
    require(margin > 0, "margin must be positive, not {}", margin, error=ValueError)
    return aten.triplet_margin_loss(margin=margin, **others)


@_loss(
    f"triplet_margin_with_distance_loss({_TRIPLET}, *, NoneType distance_function=None, float margin=1.0,"
    f" bool swap=False, {_NAMED})"
)
def triplet_margin_with_distance_loss(distance_function: None, **others: Any) -> Tensor:
    return triplet_margin_loss(**others)


@_loss(f"multi_margin_loss({_PAIR}, int p=1, float margin=1.0, {_WEIGHT}, {_REDUCTION})")
def multi_margin_loss(p: int, weight: Tensor | None, **others: Argument) -> Tensor:
    require(p in (1, 2), "multi_margin_loss needs p=1 or p=2, not {}", p, error=ValueError)
    require(weight is None or weight.ndim == 1, "multi_margin_loss's weight must be a vector", error=ValueError)
    return aten.multi_margin_loss(p=p, weight=weight, **others)


@_loss(f"binary_cross_entropy({_PAIR}, {_WEIGHT}, {_REDUCTION})")
def binary_cross_entropy(input: Tensor, target: Tensor, **options: Argument) -> Tensor:
    require_shape("the target", target, input.shape, ValueError)
    return aten.binary_cross_entropy(input, target, **options)


@_loss(f"binary_cross_entropy_with_logits({_PAIR}, {_WEIGHT}, {_REDUCTION}, Tensor? pos_weight=None)")
def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, **options: Argument) -> Tensor:
    require_shape("the target", target, input.shape, ValueError)
    return aten.binary_cross_entropy_with_logits(input, target, **options)


@_loss(f"kl_div({_PAIR}, {_REDUCTION}, bool log_target=False)", codes={**_CODES, "batchmean": _BATCH_MEAN})
def kl_div(input: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    loss = aten.kl_div(input, target, SUM if reduction == _BATCH_MEAN else reduction, log_target=log_target)
    return aten.div(loss, input.shape[0]) if reduction == _BATCH_MEAN and input.ndim else loss


def _weighted(name: str, by_total_weight: bool) -> Callable[..., Tensor]:
    def loss(input: Tensor, target: Tensor, reduction: int, weight: Tensor | None, **options: Argument) -> Tensor:
        if weight is None:
            return aten[name](input, target, reduction, **options)
        require_shape("the weight", weight, input.shape, ValueError)
        losses = aten.mul(aten[name](input, target, NONE, **options), weight)
        if reduction == MEAN and by_total_weight:
            return aten.div(aten.sum(losses), aten.sum(weight))
        return reduce_loss(losses, reduction)

    return loss


_loss(f"l1_loss({_PAIR}, {_REDUCTION}, {_WEIGHT})")(_weighted("l1_loss", by_total_weight=True))
_loss(f"mse_loss({_PAIR}, {_REDUCTION}, {_WEIGHT})")(_weighted("mse_loss", by_total_weight=True))
_loss(f"huber_loss({_PAIR}, {_NAMED}, float delta=1.0, {_WEIGHT})")(_weighted("huber_loss", by_total_weight=False))


@_loss(f"multilabel_soft_margin_loss({_PAIR}, {_WEIGHT}, {_REDUCTION})")
def multilabel_soft_margin_loss(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    hit, miss = aten.log_sigmoid(input), aten.log_sigmoid(aten.neg(input))
    terms = aten.sub(aten.mul(aten.sub(target, 1), miss), aten.mul(target, hit))
    return reduce_loss(aten.mean(terms if weight is None else aten.mul(terms, weight), [-1]), reduction)


_GAUSSIAN = f"bool full=False, float eps=1e-06, {_NAMED}"


@_loss(
    f"gaussian_nll_loss({_PAIR}, Tensor var, {_GAUSSIAN})", f"gaussian_nll_loss.float({_PAIR}, float var, {_GAUSSIAN})"
)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: int
) -> Tensor:
    var = var if is_tensor(var) else aten.full_like(input, var)
    require_all(aten.logical_not(aten.lt(var, 0)), "var has a negative entry", error=ValueError)
    var = aten.clone(aten.unsqueeze(var, -1) if var.ndim == input.ndim - 1 else var)
    aten.clamp_min_(aten.detach(var), eps)  # as in torch, a gradient passes the bound
    fits = var.ndim == input.ndim
    for have, want in zip(var.shape, input.shape):
        fits = fits & ((have == want) | (have == 1))
    require(fits, "var of shape {} does not fit an input of shape {}", var.shape, input.shape, error=ValueError)
    losses = aten.mul(aten.add(aten.log(var), aten.div(aten.square(aten.sub(input, target)), var)), 0.5)
    return reduce_loss(aten.add(losses, math.log(2 * math.pi) / 2) if full else losses, reduction)


@_loss(
    f"linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, {_WEIGHT},"
    f" {_NAMED}, int? ignore_index=None, float label_smoothing=0.0, NoneType options=None)"
)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    ignore_index: int | None,
    options: None,
    **others: Argument,
) -> Tensor:
    require_rank("linear_cross_entropy", input, 1, 2)
    fits = linear_weight.ndim == 2 or (linear_weight.ndim > 2 and input.ndim == 2)
    require(fits, "a linear_weight of shape {} does not fit an input of shape {}", linear_weight.shape, input.shape)
    bias = None if linear_bias is None else aten.flatten(linear_bias)
    logits = aten.linear(input, aten.flatten(linear_weight, 0, -2), bias)
    logits = aten.reshape(logits, [*input.shape[:-1], *linear_weight.shape[:-1]])
    return aten.cross_entropy_loss(logits, ignore_index=-100 if ignore_index is None else ignore_index, **others)
