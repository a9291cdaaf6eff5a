"""Several tensors joined into one."""

from collections.abc import Sequence

from opscript.ops.builtin.aten.derived_views import with_rank
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.layouts import CONCATENATED
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.ops.primitives.joining import cat


@composite(
    "aten::concat(Tensor[] tensors, int dim=0) -> Tensor",
    "aten::concatenate(Tensor[] tensors, int dim=0) -> Tensor",
    variants=OUT,
    fast=cat,
    traits=Trait.SAME_BITS,
    layout=CONCATENATED,
)
def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return aten.cat(tensors, dim)


def _ranked(tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    require(len(tensors) > 0, "there are no tensors to join")
    return [with_rank(x, rank) for x in tensors]


@composite("aten::hstack(Tensor[] tensors) -> Tensor", variants=OUT, traits=Trait.SAME_BITS)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = _ranked(tensors, 1)
    return aten.cat(parts, 0 if parts[0].ndim == 1 else 1)


@composite(
    "aten::vstack(Tensor[] tensors) -> Tensor",
    "aten::row_stack(Tensor[] tensors) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(_ranked(tensors, 2), 0)


@composite("aten::dstack(Tensor[] tensors) -> Tensor", variants=OUT)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(_ranked(tensors, 3), 2)


@composite("aten::column_stack(Tensor[] tensors) -> Tensor", variants=OUT)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat([aten.unsqueeze(x, 1) if x.ndim == 1 else x for x in _ranked(tensors, 1)], 1)


@composite("aten::block_diag(Tensor[] tensors) -> Tensor")
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    blocks = [with_rank(x, 2) for x in tensors]
    require(all(x.ndim == 2 for x in blocks), "block_diag needs tensors of rank 2 at most")
    before, total, rows = 0, sum(x.shape[1] for x in blocks), []
    for x in blocks:
        rows.append(aten.constant_pad_nd(x, [before, total - before - x.shape[1]]))
        before = before + x.shape[1]
    return aten.cat(rows) if rows else aten.zeros([1, 0])
