"""Distances and similarities between vectors."""

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import require_rank, require_same_dtype
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, known_to_hold, proved, require
from opscript.types import dtypes

_MANY_ROWS = 25  # above this, Euclidean distances go through a matrix product, as they do in torch


@composite(
    "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2.0, float eps=1e-06, bool keepdim=False) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def pairwise_distance(a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return aten.linalg_vector_norm(aten.add(aten.sub(a, b), eps * 1.0), p, [-1], keepdim)


@composite(
    "aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor", traits=Trait.MULTI_PASS
)
def cosine_similarity(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    dtype = aten.result_type(a, b)
    require(dtypes.is_floating(dtype), "cosine_similarity needs floating tensors, not {}", dtype)
    both = aten.broadcast_tensors([widened(cast(a, dtype)), widened(cast(b, dtype))])
    units = [aten.div(x, aten.clamp_min(aten.linalg_vector_norm(x, 2, [dim], True), eps)) for x in both]
    return cast(aten.sum(aten.mul(*units), [dim]), dtype)


@composite("aten::_euclidean_dist(Tensor x1, Tensor x2) -> Tensor")
def euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    left, right = (aten.sum(aten.mul(x, x), [-1]) for x in (a, b))
    squares = aten.add(aten.unsqueeze(left, -1), aten.unsqueeze(right, -2))
    return aten.sqrt(aten.clamp_min(aten.sub(squares, aten.matmul(a, aten.transpose(b, -1, -2)), alpha=2), 0))


def _lengths(differences: Tensor, p: float) -> Tensor:
    require(p >= 0, "a distance needs p of 0 or more, not {}", p)
    require(dtypes.is_floating(differences.dtype), "distances need floating tensors, not {}", differences.dtype)
    if proved(differences.size == 0):
        return aten.sum(differences, [-1])
    return aten.linalg_vector_norm(differences, p, [-1])


@composite(
    "aten::cdist(Tensor x1, Tensor x2, float p=2.0, int? compute_mode=None) -> Tensor",
    aliases=["_cdist_forward"],
    traits=Trait.MULTI_PASS,
    layout=CONTIGUOUS,
)
def cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    require(a.ndim >= 2 and b.ndim >= 2, "cdist needs matrices, not shapes {} and {}", a.shape, b.shape)
    require(a.shape[-1] == b.shape[-1], "cdist needs rows of one length, not shapes {} and {}", a.shape, b.shape)
    require_same_dtype("cdist", a, b)
    require(mode in (None, 0, 1, 2), "compute_mode must be 0, 1 or 2, not {}", mode)
    may_multiply = p == 2 and mode != 2 and dtypes.is_floating(a.dtype)
    if may_multiply and (mode == 1 or known_to_hold(greatest(a.shape[-2], b.shape[-2]) > _MANY_ROWS)):
        return euclidean_distances(a, b)
    return _lengths(aten.sub(aten.unsqueeze(a, -2), aten.unsqueeze(b, -3)), p)


@composite("aten::pdist(Tensor self, float p=2.0) -> Tensor", aliases=["_pdist_forward"], traits=Trait.MULTI_PASS)
def pdist(x: Tensor, p: float) -> Tensor:
    require_rank("pdist", x, 2)
    first, second = aten.unbind(aten.triu_indices(x.shape[0], x.shape[0], 1))
    return _lengths(aten.sub(aten.index_select(x, 0, first), aten.index_select(x, 0, second)), p)
