"""Contractions over labelled dimensions, as permutations and matrix products."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.shapes import broadcast_shapes, wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.types.dtypes import is_inexact

Label = str | int  # a letter, or the place of a dimension under the ellipsis, counted from its end

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """The tensor with one dimension for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        x = self.tensor if order == sorted(order) else aten.permute(self.tensor, order)
        if all(len(group) == 1 for group in groups):
            return x
        return aten.reshape(x, [math.prod(self.sizes(group)) for group in groups])

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def squeezed(self, keep: Collection[Label]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in keep and self.tensor.shape[dim] == 1]
        return _Term(aten.squeeze(self.tensor, dims), [each for dim, each in enumerate(self.labels) if dim not in dims])

    def summed(self, keep: Collection[Label]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in keep]
        return _Term(aten.sum(self.tensor, dims), [each for each in self.labels if each in keep]) if dims else self


def _contract(left: _Term, right: _Term, keep: Collection[Label]) -> _Term:
    """Multiply two terms, and sum over the labels that they share and nothing else needs."""
    batch = [label for label in left.labels if label in right.labels and label in keep]
    inner = [label for label in left.labels if label in right.labels and label not in keep]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    each = [[label] for label in batch]
    multiply = aten.matmul if inner else aten.mul
    product = multiply(left.arranged(*each, rows, inner), right.arranged(*each, inner, columns))
    if not len(rows) == len(columns) == 1:
        product = aten.reshape(product, [*left.sizes(batch + rows), *right.sizes(columns)])
    return _Term(product, batch + rows + columns)


def _labels(subscripts: str, hidden: int) -> list[Label]:
    found = _SUBSCRIPTS.fullmatch(subscripts)
    if not found:
        raise RuntimeError(f"einsum: '{subscripts}' must be letters, with at most one '...'")
    return [*found[1], *range(-hidden if found[2] else 0, 0), *found[3]]


@functools.lru_cache(maxsize=256)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[list[list[Label]], list[Label]]:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    parts = given.split(",")
    require(len(parts) == len(ranks), "einsum: '{}' is for {} operands, not {}", equation, len(parts), len(ranks))
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks)]
    inputs = list(map(_labels, parts, hidden))
    for part, labels, rank in zip(parts, inputs, ranks):
        require(len(labels) == rank, "einsum: '{}' does not fit an operand of rank {}", part, rank)
    uses = Counter(itertools.chain(*inputs))
    if not arrow:
        wanted = "..." + "".join(sorted(label for label, n in uses.items() if isinstance(label, str) and n == 1))
    output = _labels(wanted, max(hidden))
    require(len(set(output)) == len(output), "einsum: the output '{}' repeats a letter", wanted)
    require(uses.keys() >= set(output), "einsum: the output '{}' has a letter that no operand has", wanted)
    return inputs, output


def _without_repeats(x: Tensor, labels: list[Label]) -> _Term:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            require(x.shape[first] == x.shape[second], "einsum: '{}' has two sizes in shape {}", label, x.shape)
            rest = [each for dim, each in enumerate(labels) if dim not in (first, second)]
            return _without_repeats(aten.diagonal(x, 0, first, second), [*rest, label])
    return _Term(x, labels)


@composite("aten::einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor", effects=Effect.ALIASES)
def einsum(equation: str, tensors: list[Tensor], path: list[int] | None) -> Tensor:
    inputs, output = _parse(known(equation), tuple(x.ndim for x in tensors))
    terms = list(map(_without_repeats, tensors, inputs))
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape):
            sizes[label] = broadcast_shapes([sizes[label]], [size])[0] if label in sizes else size

    if len(terms) > 1 and not all(x.dtype == tensors[0].dtype and is_inexact(x.dtype) for x in tensors):
        terms = [term.squeezed(output) for term in terms]  # as in torch: then `sum` and `mul` promote them

    def needed(*leaving: int) -> set[Label]:
        return {*output, *(label for at, term in enumerate(terms) if at not in leaving for label in term.labels)}

    def result_size(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed(*pair)
        return math.prod(sizes[label] if isinstance(sizes[label], int) else 64 for label in labels)

    for at, (x, labels) in enumerate(terms):
        if not all(proved(size == sizes[label]) for label, size in zip(labels, x.shape)):
            x = aten.expand(x, [sizes[label] for label in labels])
        terms[at] = _Term(x, labels).summed(needed(at))
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        terms[first] = _contract(terms[first], terms[second], needed(first, second))
        del terms[second]
    return terms[0].arranged(*([label] for label in output))


@composite("aten::tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor", variants=["out"])
def tensordot(a: Tensor, b: Tensor, dims_a: list[int], dims_b: list[int]) -> Tensor:
    require(len(dims_a) == len(dims_b), "tensordot needs as many dimensions on each side, not {}, {}", dims_a, dims_b)
    require(a.dtype == b.dtype, "tensordot needs tensors of one dtype, not {} and {}", a.dtype, b.dtype)
    pairs = {wrap_dim(right, b.ndim): wrap_dim(left, a.ndim) for left, right in zip(dims_a, dims_b)}
    require(len(set(pairs.values())) == len(dims_a), "tensordot: a dimension appears twice in {}, {}", dims_a, dims_b)
    left, right = list(a.shape), list(b.shape)
    for dim_b, dim_a in pairs.items():
        left[dim_a] = right[dim_b] = broadcast_shapes([left[dim_a]], [right[dim_b]])[0]
    labels: list[Label] = [pairs.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    return _contract(_Term(aten.expand(a, left), [*range(a.ndim)]), _Term(aten.expand(b, right), labels), ()).tensor
