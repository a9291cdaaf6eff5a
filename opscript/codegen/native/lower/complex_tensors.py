"""Complex tensors and their parts. What torch gives as a view is a copy here, which readers take as a formula."""

from __future__ import annotations

from attrs import evolve

from opscript.codegen.native.expressions import Access, Expr, of_size, pair, parts, select
from opscript.codegen.native.lower.complex_math import FUNCTIONS
from opscript.codegen.native.lower.recorder import Formula, Recorder
from opscript.codegen.native.lower.tensors import Result, lowers, spread
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import Nest, Scatter, Store


def _as_if_a_view(r: Recorder, x: View, result: Result, formula: Formula, order: list[int]) -> View:
    copy = r.compute(*result, formula, order)
    r.perhaps_shared(x, copy)
    return copy


@lowers("view_as_real")
def _view_as_real(r: Recorder, result: Result, x: View) -> View:
    def part(index: Index) -> Expr:
        both, which = parts(r.read(x, index[:-1])), index[-1]
        return both[which] if isinstance(which, int) else select(of_size(which) == 0, *both)

    return _as_if_a_view(r, x, result, part, [*r.order_like(x.shape, x), len(x.shape)])


@lowers("_conj")
def _conjugate(r: Recorder, result: Result, x: View) -> View:
    return _as_if_a_view(r, x, result, lambda index: FUNCTIONS["conjugate"](r.read(x, index)), r.order_like(x.shape, x))


@lowers("complex")
def _complex(r: Recorder, result: Result, *given: View) -> View:
    both = [spread(r, each, result.shape) for each in given]
    return r.compute(*result, lambda index: pair(*(r.read(x, index) for x in both)), r.order_like(result.shape, *both))


def storing_parts(nest: Nest) -> list[Nest]:
    """With two stores for each complex one. A scatter has only one store, and so becomes two nests."""
    if not any(store.value.dtype.kind == "c" for store in nest.stores):
        return [nest]
    stores = [each for store in nest.stores for each in _split(store)]
    return (
        [evolve(nest, stores=[each]) for each in stores] if isinstance(nest, Scatter) else [evolve(nest, stores=stores)]
    )


def _split(store: Store) -> list[Store]:
    (storage, address), value = store
    if value.dtype.kind != "c":
        return [store]
    if value.op == "placed":
        values = [Expr("placed", part.dtype, part, value.args[1] * 2) for part in parts(value.args[0])]
    else:
        values = list(parts(value))
    return [Store(Access(storage, 2 * address + at), part) for at, part in enumerate(values)]
