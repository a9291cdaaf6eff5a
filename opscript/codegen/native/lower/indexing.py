"""Reading and writing the elements that tensors of indices pick out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, Unsupported, cast, of_size, select
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.reductions import reduction
from opscript.codegen.native.lower.tensors import RULES, Result, lowers, reshaped, spread
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import (
    Cause,
    Check,
    Compaction,
    Failure,
    Loop,
    Map,
    Scatter,
    Store,
    as_size,
    index_symbol,
)
from opscript.ops.core.shapes import wrap_dim
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size

# These rules are not told their result's shape, which inference may not know: they work it out.
SIZED_BY_DATA = {
    f"aten::{name}" for name in ("index_select", "gather", "index.Tensor", "masked_select", "nonzero", "argwhere")
}


class Selection(NamedTuple):
    """For each index into `shape`, a place in each dimension of a tensor: a formula, or an integer that is read."""

    shape: tuple[Size, ...]
    places: Callable[[Index], list[Any]]
    picks: Size  # how many indices are read
    wraps: bool = False


def _places(r: Recorder, x: View, chosen: Selection, index: Index, checks: list[Check]) -> list[Any]:
    """A bad index counts as 0, and fails a check."""
    places, failure = chosen.places(index), Failure(Cause.ERROR, "an index is out of range", r.place, is_bad_index=True)
    for dim, (place, size) in enumerate(zip(places, x.shape)):
        if isinstance(place, Expr):
            place = cast(place, dtypes.INT64)
            place = select(place < 0, place + of_size(size), place) if chosen.wraps else place
            checks.append(Check(Expr("within", dtypes.BOOL, place, of_size(size)), failure))
            places[dim] = select(checks[-1].condition, place, 0)
    return places


def _check_not_empty(r: Recorder, x: View, chosen: Selection) -> None:
    if 0 in x.shape or 0 in chosen.shape:
        raise Unsupported("it indexes an empty tensor, or with one")
    for size in (*x.shape, *chosen.shape):
        if sizes.bounds(size)[0] < 1:
            r.check((of_size(size) > 0) | (of_size(chosen.picks) == 0), Cause.LIMIT, "it indexes an empty tensor")


def _slices(r: Recorder, x: View, dim: int, index: View) -> Selection:
    if not x.shape:
        raise Unsupported("it indexes a tensor of rank 0")
    dim, flat = wrap_dim(dim, len(x.shape)), reshaped(r, index, [sizes.product(index.shape)])
    shape = (*x.shape[:dim], *flat.shape, *x.shape[dim + 1 :])
    return Selection(shape, lambda i: [*i[:dim], r.read(flat, [i[dim]]), *i[dim + 1 :]], flat.shape[0])


def _elements(r: Recorder, x: View, dim: int, index: View) -> Selection:
    if len(x.shape) != len(index.shape) or not x.shape:
        raise Unsupported("it indexes a tensor of rank 0")
    dim = wrap_dim(dim, len(x.shape))
    return Selection(index.shape, lambda i: [*i[:dim], r.read(index, i), *i[dim + 1 :]], sizes.product(index.shape))


@lowers("nonzero", "argwhere")
def _nonzero(r: Recorder, x: View) -> View:
    """Every position is written at the end of those kept so far, and stays only if the count then moves on."""
    if not x.shape or 0 in x.shape:
        raise Unsupported("it looks into a tensor that is empty or of rank 0")
    mask = r.allocate(dtypes.BOOL, x.shape)
    r.fill(mask, functools.partial(r.read, x))
    inner, at = r.loops_over(x.shape, None, "r")
    inner = inner or [Loop(index_symbol("r", 0), 1)]
    is_kept = cast(r.read(mask, at), dtypes.INT64)
    so_far, total, count = reduction("sum", is_kept), r.allocate(dtypes.INT64, ()), r.symbol(0)
    r.fill(total, lambda _: so_far, inner=inner)
    r.assign(r.read(total, ()), count)
    r.examples[count] = r.example(mask.storage.count) // 2
    found = r.allocate(dtypes.INT64, [len(x.shape), as_size(count) + 1])
    places = [Access(found.storage, found.address([dim, 0])) for dim in range(len(x.shape))]
    values = [Expr("placed", dtypes.INT64, of_size(position), so_far - is_kept) for position in at]
    r.add_nest(Compaction([], list(map(Store, places, values)), inner))
    return views.permute(views.narrow(found, 1, 0, as_size(count)), [1, 0])


def _common_shape(tensors: Sequence[View]) -> list[Size]:
    return [
        next((x.shape[dim] for x in tensors if len(x.shape) >= -dim and x.shape[dim] != 1), 1)
        for dim in range(-max(len(x.shape) for x in tensors), 0)
    ]


def _without_masks(r: Recorder, x: View, indices: list[View | None]) -> list[View | None]:
    found: list[View | None] = []
    for index in indices:
        if index is None or index.dtype not in (dtypes.BOOL, dtypes.UINT8):
            found.append(index)
            continue
        for have, want in zip(index.shape, x.shape[len(found) :]):
            r.check_equal(have, want)
        positions = _nonzero(r, index)
        found += [views.select(positions, 1, dim) for dim in range(len(index.shape))]
    return found


def _advanced(r: Recorder, x: View, indices: list[View | None]) -> Selection:
    given = {dim: index for dim, index in enumerate(_without_masks(r, x, indices)) if index is not None}
    if not given:
        raise Unsupported("it has no index")
    common = _common_shape(list(given.values()))
    start = min(given) if max(given) - min(given) < len(given) else 0  # indices that stand apart go first
    given = {dim: spread(r, index, common) for dim, index in given.items()}
    others = [size for dim, size in enumerate(x.shape) if dim not in given]

    def places(index: Index) -> list[Any]:
        picked, rest = index[start : start + len(common)], iter([*index[:start], *index[start + len(common) :]])
        return [r.read(given[dim], picked) if dim in given else next(rest) for dim in range(len(x.shape))]

    return Selection((*others[:start], *common, *others[start:]), places, sizes.product(common), wraps=True)


def _gather(r: Recorder, x: View, chosen: Selection) -> View:
    _check_not_empty(r, x, chosen)
    checks: list[Check] = []
    is_rare = r.example(sizes.product(chosen.shape)) * r.costs.sparse_ratio <= r.example(sizes.product(x.shape))

    def formula(index: Index) -> Expr:
        return r.pick(x, _places(r, x, chosen, index, checks), is_rare)

    keeps_channels = len(chosen.shape) == len(x.shape) and chosen.shape[:2] == x.shape[:2]
    return r.compute(x.dtype, chosen.shape, formula, r.image_order(x) if keeps_channels else None, checks)


@lowers("masked_select")
def _masked_select(r: Recorder, x: View, mask: View) -> View:
    shape = _common_shape([x, mask])
    x = spread(r, x, shape)
    return _gather(r, x, _advanced(r, x, [spread(r, mask, shape)]))


lowers("index_select")(lambda r, x, dim, index: _gather(r, x, _slices(r, x, dim, index)))
lowers("gather")(lambda r, x, dim, index, _: _gather(r, x, _elements(r, x, dim, index)))
lowers("index.Tensor")(lambda r, x, indices: _gather(r, x, _advanced(r, x, indices)))


def _scatter(r: Recorder, x: View, chosen: Selection, source: Callable[[Index], Expr], accumulates: bool) -> None:
    _check_not_empty(r, x, chosen)
    r.check_writable(x)
    loops, index = r.loops_over(chosen.shape)
    checks: list[Check] = []
    places, value = _places(r, x, chosen, index, checks), source(index)
    address = x.address([0 if isinstance(place, Expr) else place for place in places])
    steps = [place * of_size(stride) for place, stride in zip(places, x.strides) if isinstance(place, Expr)]
    offset = functools.reduce(operator.add, steps)
    if any(each.op == "load" and each.data.storage is x.storage for each in expressions.walk([offset, value])):
        raise Unsupported("it reads the tensor that it writes to")
    # Every index is checked before the first write.
    r.add_nest(Map([loop for loop in loops if loop.index in offset.symbols], [], checks=checks))
    if accumulates:
        if x.dtype != dtypes.for_arithmetic(x.dtype):
            raise Unsupported(f"native code does not accumulate in {x.dtype}")
        value = expressions.load(x.storage, address, offset) + value
    r.add_nest(Scatter(loops, [Store(Access(x.storage, address), Expr("placed", x.dtype, value, offset))]))
    r.note_write(x.storage)


def updates(*names: str) -> Callable[[Callable[..., None]], None]:
    """Register a write under its in-place name, and under the name that writes to a copy."""

    def register(write: Callable[..., None]) -> None:
        def in_place(r: Recorder, result: Result, x: View, *arguments: object) -> View:
            write(r, x, *arguments)
            return x

        for name in names:
            base, dot, overload = name.partition(".")
            RULES[f"aten::{base}_{dot}{overload}"] = in_place
            RULES[f"aten::{name}"] = lambda r, result, x, *rest: in_place(
                r, result, r.copy(x, r.order_like(x.shape, x)), *rest
            )

    return register


def _reader(r: Recorder, x: View, source: object, shape: Sequence[Size] | None = None) -> Callable[[Index], Expr]:
    if not isinstance(source, View):
        return lambda _: r.number(source, x.dtype)
    if source.dtype != x.dtype or (shape is None and len(source.shape) != len(x.shape)):
        raise Unsupported("its source has another dtype or rank")
    while shape is not None and len(source.shape) > len(shape):
        r.check_equal(source.shape[0], 1)
        source = views.select(source, 0, 0)
    return functools.partial(r.read, source if shape is None else spread(r, source, shape))


@updates("scatter.src", "scatter.value")
def _scatter_elements(r: Recorder, x: View, dim: int, index: View, source: object) -> None:
    _scatter(r, x, _elements(r, x, dim, index), _reader(r, x, source), False)


@updates("index_put")
def _index_put(r: Recorder, x: View, indices: list[View | None], source: View, accumulates: bool) -> None:
    chosen = _advanced(r, x, indices)
    _scatter(r, x, chosen, _reader(r, x, source, chosen.shape), bool(accumulates))


@updates("index_add", "index_copy")
def _index_slices(r: Recorder, x: View, dim: int, index: View, source: View, alpha: object = None) -> None:
    chosen = _slices(r, x, dim, index)
    read = _reader(r, x, source, chosen.shape)
    _scatter(r, x, chosen, read if alpha is None else lambda i: read(i) * r.number(alpha, x.dtype), alpha is not None)


@updates("scatter_add")
def _scatter_add(r: Recorder, x: View, dim: int, index: View, source: View) -> None:
    _scatter(r, x, _elements(r, x, dim, index), _reader(r, x, source), True)
