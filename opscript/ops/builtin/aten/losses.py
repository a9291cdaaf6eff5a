"""Loss functions. `reduction` is a code: none, mean or sum."""

import math
from typing import Any, NamedTuple

import numpy as np

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import (
    along,
    require_all,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operands import Pair, Tensor, Triple
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, meta, require
from opscript.types import Array, dtypes

NONE, MEAN, SUM = range(3)


def reduce_loss(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else aten.mean(losses) if reduction == MEAN else aten.sum(losses)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else aten.mul(losses, aten.expand(weight, losses.shape))


@composite("aten::mse_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor", traits=Trait.MULTI_PASS)
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    errors = aten.sub(x, target)
    require_dtype("mse_loss", errors, "f")
    return reduce_loss(aten.mul(errors, errors), reduction)


@composite("aten::l1_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor", traits=Trait.MULTI_PASS)
def l1_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduce_loss(aten.abs(aten.sub(x, target)), reduction)


def _huber(x: Tensor, target: Tensor, delta: float, scale: float) -> Tensor:
    errors = aten.abs(aten.sub(x, target))
    require_dtype("a Huber loss", errors, "f")
    wide = widened(errors)
    near, far = aten.mul(aten.mul(wide, wide), scale / 2), aten.mul(aten.sub(wide, delta / 2), delta * scale)
    return cast(aten.where(aten.lt(wide, delta), near, far), errors.dtype)


@composite(
    "aten::smooth_l1_loss(Tensor self, Tensor target, int reduction=Mean, float beta=1.0) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    require(beta >= 0, "smooth_l1_loss needs a beta of 0 or more, not {}", beta)
    return l1_loss(x, target, reduction) if beta == 0 else reduce_loss(_huber(x, target, beta, 1 / beta), reduction)


@composite(
    "aten::huber_loss(Tensor self, Tensor target, int reduction=Mean, float delta=1.0) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    require(delta > 0, "huber_loss needs a positive delta, not {}", delta)
    return reduce_loss(_huber(x, target, delta, 1.0), reduction)


def _class_dim(x: Tensor) -> int:
    require(x.ndim > 0, "a loss over classes needs a tensor of rank 1 or more", error=ValueError)
    return int(x.ndim > 1)


def _class_losses(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Triple:
    """For each target: its loss, whether it counts, and its weight."""
    dim = _class_dim(x)
    require_dtype("nll_loss", x, "f")
    require(target.dtype in (dtypes.INT64, dtypes.UINT8), "class targets must be int64, not {}", target.dtype)
    if x.ndim == target.ndim == 1:
        require_shape("the target", target, (1,), ValueError)
        target = aten.select(target, 0, 0)
    if dim and target.ndim:
        require_shape("the target", target, (x.shape[0], *target.shape[1:]), ValueError)
    require_shape("the target", target, (*x.shape[:dim], *x.shape[dim + 1 :]))
    target = cast(target, dtypes.INT64)
    counts = aten.ne(target, ignored)
    classes = aten.where(counts, target, 0)
    # Looking the classes up refuses those that are out of range with torch's IndexError.
    table = aten.ones([x.shape[dim]], dtype=x.dtype) if weight is None else weight
    require_shape("the weight", table, (x.shape[dim],))
    require_same_dtype("nll_loss", x, table)
    weights = aten.reshape(aten.embedding(aten.unsqueeze(table, 1), classes), classes.shape)
    picked = aten.select(aten.gather(x, dim, aten.unsqueeze(classes, dim)), dim, 0)
    return aten.where(counts, aten.neg(aten.mul(picked, weights)), 0.0), counts, aten.where(counts, weights, 0.0)


def _reduce_weighted(losses: Tensor, weights: Tensor, reduction: int) -> Tensor:
    return aten.div(aten.sum(losses), aten.sum(weights)) if reduction == MEAN else reduce_loss(losses, reduction)


_CLASSES = "Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean, SymInt ignore_index=-100"


def _nll_loss_of_arrays(x: Array, target: Array, weight: Array | None, reduction: int, ignored: int) -> Tensor:
    is_usual = x.ndim == 2 and x.size and x.dtype.char in "fd" and target.dtype == dtypes.INT64 and weight is None
    is_usual = is_usual and target.shape == x.shape[:1] and ignored < 0
    if not is_usual or target.view(np.uint64).max() >= x.shape[1]:  # which finds negative classes too
        return nll_loss(x, target, weight, reduction, ignored)
    return reduce_loss(-x[np.arange(len(x)), target], reduction)


@composite(
    f"aten::nll_loss({_CLASSES}) -> Tensor",
    aliases=["nll_loss_nd", "nll_loss2d"],
    fast=_nll_loss_of_arrays,
    traits=Trait.MULTI_PASS,
)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Tensor:
    losses, _, weights = _class_losses(x, target, weight, ignored)
    return _reduce_weighted(losses, weights, reduction)


@composite(
    "aten::nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index)"
    " -> (Tensor output, Tensor total_weight)",
    aliases=["nll_loss2d_forward"],
    traits=Trait.MULTI_PASS,
)
def nll_loss_forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Pair:
    losses, _, weights = _class_losses(x, target, weight, ignored)
    total = aten.new_zeros(x, []) if reduction == NONE and x.ndim > 1 else aten.sum(weights)
    return _reduce_weighted(losses, weights, reduction), total


@composite(f"aten::cross_entropy_loss({_CLASSES}, float label_smoothing=0.0) -> Tensor", traits=Trait.MULTI_PASS)
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    dim = _class_dim(x)
    require(smoothing <= 1, "label_smoothing must be between 0 and 1, not {}", smoothing)
    logs, classes = aten.log_softmax(x, dim), greatest(x.shape[dim], 1)
    if weight is not None:
        require_shape("the weight", weight, (x.shape[dim],))

    def cross_entropies(terms: Tensor) -> Tensor:
        return aten.neg(aten.sum(terms if weight is None else aten.mul(terms, along(weight, dim, x.ndim)), [dim]))

    if target.ndim == x.ndim and dtypes.is_floating(target.dtype):  # probabilities
        if dim:
            require_shape("the target", target, (x.shape[0], *target.shape[1:]), ValueError)
        require_shape("the target", target, x.shape)
        require(ignored < 0, "ignore_index does not go with a target of probabilities")
        target = aten.add(aten.mul(target, 1 - smoothing), smoothing / classes) if smoothing > 0 else target
        return reduce_loss(cross_entropies(aten.mul(logs, target)), reduction)
    if smoothing <= 0:
        return aten.nll_loss(logs, target, weight, reduction, ignored)
    losses, counts, weights = _class_losses(logs, target, weight, ignored)
    uniform = aten.where(counts, cross_entropies(logs), 0.0)
    losses = aten.add(aten.mul(losses, 1 - smoothing), uniform, alpha=smoothing / classes)
    return _reduce_weighted(losses, weights, reduction)


@composite(
    "aten::binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    require_dtype("binary_cross_entropy", x, "f")
    require_same_dtype("binary_cross_entropy", x, target)
    p, target = widened(x), widened(target)
    require_all(aten.eq(aten.clamp(p, 0, 1), p), "binary_cross_entropy needs inputs between 0 and 1")
    require_all(aten.eq(aten.clamp(target, 0, 1), target), "binary_cross_entropy needs targets between 0 and 1")
    hit, miss = aten.clamp_min(aten.log(p), -100), aten.clamp_min(aten.log1p(aten.neg(p)), -100)
    losses = aten.sub(aten.mul(aten.sub(target, 1), miss), aten.mul(target, hit))
    return cast(reduce_loss(_weighted(losses, weight), reduction), x.dtype)


@composite(
    "aten::binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? pos_weight=None,"
    " int reduction=Mean) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    dtype, x, target = target.dtype, widened(x), widened(target)
    require(dtypes.is_floating(dtype), "binary_cross_entropy_with_logits needs a floating target, not {}", dtype)
    hit = aten.log_sigmoid(x)
    if positive is not None:
        hit = aten.mul(hit, aten.add(aten.mul(aten.sub(positive, 1), target), 1))
    return cast(reduce_loss(_weighted(aten.sub(aten.mul(aten.sub(1, target), x), hit), weight), reduction), dtype)


@composite(
    "aten::kl_div(Tensor self, Tensor target, int reduction=Mean, *, bool log_target=False) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def kl_div(x: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    require(dtypes.is_floating(x.dtype) and dtypes.is_floating(target.dtype), "kl_div needs floating tensors")
    if log_target:
        return reduce_loss(aten.mul(aten.exp(target), aten.sub(target, x)), reduction)
    return reduce_loss(aten.sub(aten.xlogy(target, target), aten.mul(target, x)), reduction)


@composite(
    "aten::poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, int reduction)"
    " -> Tensor",
    traits=Trait.MULTI_PASS,
)
def poisson_nll_loss(x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int) -> Tensor:
    rate, log_rate = (aten.exp(x), x) if log_input else (x, aten.log(aten.add(x, eps * 1.0)))
    losses = aten.sub(rate, aten.mul(target, log_rate))
    if full:
        stirling = aten.sub(aten.mul(target, aten.log(target)), target)
        stirling = aten.add(stirling, aten.log(aten.mul(target, 2 * math.pi)), alpha=0.5)
        losses = aten.add(losses, aten.where(aten.le(target, 1), 0.0, stirling))
    return reduce_loss(losses, reduction)


@composite("aten::soft_margin_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor", traits=Trait.MULTI_PASS)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    require_dtype("soft_margin_loss", x, "f")
    return reduce_loss(cast(aten.log1p(aten.exp(aten.neg(aten.mul(x, target)))), x.dtype), reduction)


def _hinge(x: Tensor, margin: float) -> Tensor:
    """How far `x` falls short of the margin."""
    return aten.clamp_min(aten.sub(margin * 1.0, x), 0)


@composite(
    "aten::margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int reduction=Mean)"
    " -> Tensor",
    traits=Trait.MULTI_PASS,
)
def margin_ranking_loss(a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    require(a.ndim == b.ndim == target.ndim, "margin_ranking_loss needs tensors of one rank")
    return reduce_loss(aten.clamp_min(aten.add(aten.mul(target, aten.sub(b, a)), margin * 1.0), 0), reduction)


@composite(
    "aten::hinge_embedding_loss(Tensor self, Tensor target, float margin=1.0, int reduction=Mean) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def hinge_embedding_loss(x: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    apart, together = aten.where(aten.ne(target, 1), _hinge(x, margin), 0), aten.where(aten.ne(target, -1), x, 0)
    return reduce_loss(aten.add(apart, together), reduction)


@composite(
    "aten::cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, int reduction=Mean)"
    " -> Tensor",
    traits=Trait.MULTI_PASS,
)
def cosine_embedding_loss(a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    require_rank("cosine_embedding_loss's target", target, 0, 1)
    require(a.ndim == b.ndim == target.ndim + 1, "cosine_embedding_loss needs a pair of vectors for each target")
    cross, left, right = (aten.sum(aten.mul(*pair), [-1]) for pair in ((a, b), (a, a), (b, b)))
    cosine = aten.div(cross, aten.sqrt(aten.mul(aten.add(left, 1e-12), aten.add(right, 1e-12))))
    apart = aten.where(aten.eq(target, -1), aten.clamp_min(aten.sub(cosine, margin), 0), 0)
    return reduce_loss(aten.where(aten.eq(target, 1), aten.sub(1, cosine), apart), reduction)


@composite(
    "aten::triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, float p=2.0,"
    " float eps=1e-06, bool swap=False, int reduction=Mean) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def triplet_margin_loss(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float, *options: Any) -> Tensor:
    p, eps, swap, reduction = options
    require(anchor.ndim == positive.ndim == negative.ndim, "triplet_margin_loss needs tensors of one rank")
    near, far = (aten.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    far = aten.minimum(far, aten.pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduce_loss(_hinge(aten.sub(far, near), margin), reduction)


def _score_rows(name: str, x: Tensor, target: Tensor) -> Tensor:
    require_rank(name, x, 0, 1, 2)
    require_dtype(name, x, "f")
    require(target.dtype == dtypes.INT64, "{} needs a target of dtype int64, not {}", name, target.dtype)
    return aten.atleast_2d(x)


@composite(
    "aten::multi_margin_loss(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, Tensor? weight=None,"
    " int reduction=Mean) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    require(p in (1, 2), "multi_margin_loss needs p=1 or p=2, not {}", p)
    rows = _score_rows("multi_margin_loss", x, target)
    classes = aten.reshape(target, [rows.shape[0], 1])
    terms = aten.pow(_hinge(aten.sub(aten.gather(rows, 1, classes), rows), margin), p)
    losses = aten.mean(aten.where(aten.eq(aten.arange(rows.shape[1]), classes), 0.0, terms), [1])
    if weight is not None:
        require_shape("the weight", aten.atleast_1d(weight), rows.shape[1:])
        losses = aten.mul(losses, aten.index_select(aten.atleast_1d(weight), 0, aten.flatten(classes)))
    return reduce_loss(aten.reshape(losses, target.shape), reduction)


@composite(
    "aten::multilabel_margin_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor", traits=Trait.MULTI_PASS
)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    rows, labels = _score_rows("multilabel_margin_loss", x, target), aten.atleast_2d(target)
    require_shape("the target", labels, rows.shape)
    listed = aten.unsqueeze(aten.eq(aten.cumsum(aten.eq(labels, -1), 1), 0), 2)  # the list ends at the first -1
    labels = aten.where(listed, aten.unsqueeze(labels, 2), 0)
    is_label = aten.any(aten.logical_and(listed, aten.eq(labels, aten.arange(rows.shape[1]))), 1, True)
    leads = aten.sub(aten.gather(aten.unsqueeze(rows, 2), 1, labels), aten.unsqueeze(rows, 1))
    terms = aten.where(aten.logical_and(listed, aten.logical_not(is_label)), _hinge(leads, 1), 0.0)
    return reduce_loss(aten.reshape(aten.div(aten.sum(terms, [1, 2]), rows.shape[1]), x.shape[:-1]), reduction)


class Alignment(NamedTuple):
    """CTC's forward algorithm, on all sequences at once: states alternate between a blank and each label."""

    states: Array
    may_skip: Array
    reach: Array  # by time, sequence and state, after two states that nothing reaches
    steps: Array
    lengths: Array

    @property
    def losses(self) -> Array:
        batch, last = np.arange(len(self.states)), self.reach[-1]
        return np.asarray(-np.logaddexp(last[batch, 2 * self.lengths + 2], last[batch, 2 * self.lengths + 1]))

    def arriving(self, time: int) -> Array:
        """From the same state, from the one before, and from the one before that."""
        reach = self.reach[time]
        return np.array([reach[:, 2:], reach[:, 1:-1], np.where(self.may_skip, reach[:, :-2], -np.inf)])


def aligned(logs: Array, targets: Array, steps: Array | list[int], lengths: Array | list[int], blank: int) -> Alignment:
    require_rank("ctc_loss", logs, 2, 3)
    require_dtype("ctc_loss", logs, "f")
    batched = logs if logs.ndim == 3 else logs[:, None]
    steps, lengths = np.ravel(steps), np.ravel(lengths)
    require(len(steps) == len(lengths) == batched.shape[1], "ctc_loss needs two lengths for each sequence")
    require(0 <= blank < logs.shape[-1], "blank {} is not one of {} classes", blank, logs.shape[-1])
    require(min(steps.min(), lengths.min()) >= 0 and steps.max() <= len(logs), "a length is out of range")
    used = np.arange(lengths.max()) < lengths[:, None]
    labels = np.full(used.shape, blank)
    require(targets.shape[-1] >= (lengths.sum() if targets.ndim == 1 else lengths.max()), "the targets are too short")
    labels[used] = targets[: lengths.sum()] if targets.ndim == 1 else targets[:, : used.shape[1]][used]
    states = np.full((len(labels), 2 * used.shape[1] + 1), blank)
    states[:, 1::2] = labels
    may_skip = np.zeros(states.shape, bool)
    may_skip[:, 2:] = states[:, 2:] != states[:, :-2]
    reach = np.full((len(logs) + 1, len(labels), states.shape[1] + 2), -np.inf, logs.dtype)
    reach[0, :, 2] = 0
    found = Alignment(states, may_skip, reach, steps, lengths)
    for time, emitted in enumerate(np.take_along_axis(batched, states[None], 2)):
        arrived = np.logaddexp.reduce(found.arriving(time)) + emitted
        reach[time + 1, :, 2:] = np.where((time < steps)[:, None], arrived, reach[time, :, 2:])
    return found


_CTC = "int blank=0, int reduction=Mean, bool zero_infinity=False) -> Tensor"


@kernel(
    f"aten::ctc_loss.IntList(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, {_CTC}",
    f"aten::ctc_loss.Tensor(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, {_CTC}",
    shape=lambda logs, *rest: meta(logs.dtype, logs.shape[1:-1] if rest[4] == NONE else ()),
)
def ctc_loss(
    logs: Array,
    targets: Array,
    steps: Array | list[int],
    lengths: Array | list[int],
    blank: int,
    reduction: int,
    finite: bool,
) -> object:
    alignment = aligned(logs, targets, steps, lengths, blank)
    losses, lengths = alignment.losses, alignment.lengths
    if finite:
        losses[losses == np.inf] = 0
    if reduction == NONE:
        return losses.reshape(logs.shape[1:-1])
    return (losses / np.maximum(lengths, 1)).mean().astype(logs.dtype) if reduction == MEAN else losses.sum()
