"""Padding with a tensor's own values: mirrored, repeated from the edge, or wrapped around."""

from collections.abc import Callable, Sequence

import numpy as np

from opscript.ops.core.checks import require_rank
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS, image_format
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.prepared import SMALL, prepared
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size
from opscript.ops.core.staged import greatest, proved, require
from opscript.types import Array

# (x, dim, amount, at_end) -> what to put at that end
Margin = Callable[[Tensor, int, int, bool], Tensor]


def _reflected(x: Tensor, dim: int, amount: int, at_end: bool) -> Tensor:
    size = x.shape[dim]
    require(amount < size, "reflecting {} items needs a size greater than that, not shape {}", amount, x.shape)
    return aten.flip(aten.narrow(x, dim, size - 1 - amount if at_end else 1, amount), [dim])


def _replicated(x: Tensor, dim: int, amount: int, at_end: bool) -> Tensor:
    require(x.shape[dim] > 0, "shape {} has no edge to repeat", x.shape)
    return aten.expand(aten.narrow(x, dim, x.shape[dim] - 1 if at_end else 0, 1), with_size(x.shape, dim, amount))


def _wrapped(x: Tensor, dim: int, amount: int, at_end: bool) -> Tensor:
    size = x.shape[dim]
    require(amount <= size, "padding by {} would wrap around shape {} more than once", amount, x.shape)
    return aten.narrow(x, dim, 0 if at_end else size - amount, amount)


def _cropped(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Negative amounts remove items."""
    if proved(before >= 0) and proved(after >= 0):
        return x
    start = greatest(-before, 0)
    return aten.narrow(x, dim, start, x.shape[dim] - start - greatest(-after, 0))


def _pad(margin: Margin, x: Tensor, amounts: Sequence[int]) -> Tensor:
    count = len(amounts) // 2
    require_rank(f"padding in {count} dimensions", x, count + 1, count + 2)
    out, copied = x, False
    for dim, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2]):
        if margin is _wrapped:
            out, before, after = _cropped(out, dim, before, after), greatest(before, 0), greatest(after, 0)
        head = [] if proved(before <= 0) else [margin(out, dim, greatest(before, 0), False)]
        tail = [] if proved(after <= 0) else [margin(out, dim, greatest(after, 0), True)]
        if head or tail:
            out, copied = aten.cat([*head, out, *tail], dim), True
        out = _cropped(out, dim, before, after)
    return aten.contiguous(out) if copied else aten.clone(out)


def _declare(name: str, margin: Margin, count: int) -> None:
    @prepared
    def pad_array(x: Array, amounts: list[int]) -> Callable[..., Tensor]:
        """A small one is padded by picking its elements, at the places that padding their numbers gives."""
        if not 0 < x.size <= SMALL:
            return pad_with_margin
        places = pad_with_margin(np.arange(x.size).reshape(x.shape), amounts)
        return (lambda x, _: x.take(places)) if places.size <= 2 * SMALL else pad_with_margin

    @composite(
        f"aten::{name}_pad{count}d(Tensor self, SymInt[{2 * count}] padding) -> Tensor",
        fast=pad_array,
        layout=image_format(0, ranks=[count + 2]) if count > 1 else CONTIGUOUS,
    )
    def pad_with_margin(x: Tensor, amounts: list[int]) -> Tensor:
        require(len(amounts) == 2 * count, "padding must have {} items, not {}", 2 * count, amounts)
        return _pad(margin, x, amounts)


for _count in (1, 2, 3):
    _declare("reflection", _reflected, _count)
    _declare("replication", _replicated, _count)

_PADS = {"reflect": "reflection_pad{}d", "replicate": "replication_pad{}d", "circular": "_pad_circular"}


@composite(
    'aten::pad(Tensor self, SymInt[] pad, str mode="constant", float? value=None) -> Tensor', traits=Trait.SAME_BITS
)
def pad(x: Tensor, amounts: list[int], mode: str, value: float | None) -> Tensor:
    fits = len(amounts) % 2 == 0 and len(amounts) <= 2 * x.ndim
    require(fits, "padding {} must be pairs, at most one for each dimension of shape {}", amounts, x.shape)
    if mode == "constant":
        return aten.constant_pad_nd(x, amounts, 0 if value is None else value)
    require(value is None or value == 0, "the padding mode '{}' takes no value", mode)
    require(mode in _PADS, "there is no padding mode '{}'", mode, error=NotImplementedError)
    fits = 2 <= len(amounts) <= 6 and x.ndim - len(amounts) // 2 in (1, 2)
    message = "the mode '{}' pads all but the first one or two dimensions: {} does not fit shape {}"
    require(fits, message, mode, amounts, x.shape, error=NotImplementedError)
    return aten[_PADS[mode].format(len(amounts) // 2)](x, amounts)


@composite("aten::_pad_circular(Tensor self, SymInt[] pad) -> Tensor", layout=CONTIGUOUS)
def pad_circular(x: Tensor, amounts: list[int]) -> Tensor:
    return _pad(_wrapped, x, amounts)
