"""Loop nests: loops, and an expression for each element that they store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from attrs import Factory, define, evolve, field

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.plan.checks import Check
from opscript.codegen.native.plan.storage import Storage
from opscript.errors import Span
from opscript.types import sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol


class Loop(NamedTuple):
    index: Symbol  # type: ignore[assignment]
    extent: Size


class Store(NamedTuple):
    target: Access
    value: Expr


@define(eq=False)
class Nest:
    """The indices of `loops` are independent. Each subclass says what happens at one of them."""

    loops: list[Loop]
    stores: list[Store]
    inner: list[Loop] = Factory(list)
    checks: list[Check] = Factory(list)  # each must hold at every index; the loops run to their end regardless
    span: Span | None = field(default=None, kw_only=True)  # the source that most of its work comes from
    _walked: tuple[list[int], list[Expr]] = field(default=([], []), init=False, repr=False)

    @property
    def roots(self) -> list[Expr]:
        return [value for _, value in self.stores] + [condition for condition, _ in self.checks]

    def parts(self) -> list[Expr]:
        """Each of its expressions, after its arguments. Every pass asks, so they are kept while the roots stay."""
        if (key := list(map(id, roots := self.roots))) != self._walked[0]:
            self._walked = key, list(expressions.walk(roots))
        return self._walked[1]

    def loads(self) -> list[Expr]:
        return [expr for expr in self.parts() if expr.op == "load"]

    def reductions(self) -> list[Expr]:
        return [expr for expr in self.parts() if expr.op == "reduce"]

    def evidence(self) -> list[Storage]:
        """What the host reads if a check fails."""
        return [storage for check in self.checks for storage in check.failure.storages()]

    def reads(self) -> set[Storage]:
        return {*(expr.data.storage for expr in self.loads()), *self.evidence()}

    def writes(self) -> set[Storage]:
        return {store.target.storage for store in self.stores}

    @property
    def writes_outside(self) -> bool:
        return any(store.target.storage.is_external for store in self.stores)

    def must_stay_apart(self, other: Nest) -> bool:
        """Whether the caller could tell, after a failure, if the two had run in another order or interleaved."""
        pairs = (self, other), (other, self)
        return any(one.checks and two.updates_what_a_failure_shows(one) for one, two in pairs)

    def updates_what_a_failure_shows(self, failing: Nest) -> bool:
        evidence = failing.evidence()
        return any(each.is_external or (each.is_written and each in evidence) for each in self.writes())

    def accesses(self) -> list[Access]:
        return [*(store.target for store in self.stores), *(expr.data for expr in self.loads())]

    def free_symbols(self) -> set[Symbol]:
        found = set().union(*(root.symbols for root in self.roots))
        found.update(*(sizes.symbols(store.target.address) for store in self.stores))
        found.update(*(sizes.symbols(loop.extent) for loop in (*self.loops, *self.inner)))
        return found - {loop.index for loop in (*self.loops, *self.inner)}

    def with_roots(self, roots: Sequence[Expr]) -> Self:
        stores = [Store(store.target, root) for store, root in zip(self.stores, roots)]
        checks = [Check(root, check.failure) for check, root in zip(self.checks, roots[len(stores) :])]
        return evolve(self, stores=stores, checks=checks)

    def with_sizes(self, change: Callable[[Size], Size]) -> Self:
        nest = self.with_roots(expressions.with_sizes(self.roots, change))
        nest.stores = [Store(Access(storage, change(at)), value) for (storage, at), value in nest.stores]
        nest.loops, nest.inner = ([Loop(i, change(extent)) for i, extent in part] for part in (self.loops, self.inner))
        return nest

    def with_accesses(self, change: Callable[[Access], Access]) -> Self:
        nest = self.with_roots(expressions.with_accesses(self.roots, change))
        nest.stores = [Store(change(target), value) for target, value in nest.stores]
        return nest

    def reindexed(self, values: Mapping[Symbol, Size], loops: Sequence[Loop], inner: Sequence[Loop]) -> Self:
        nest = self.with_roots(expressions.substitute(self.roots, values))
        nest.stores = [Store(Access(s, sizes.substitute(at, values)), value) for (s, at), value in nest.stores]
        nest.loops = list(loops)
        nest.inner = [Loop(index, sizes.substitute(extent, values)) for index, extent in inner]
        return nest


class Map(Nest):
    """Stores its values. It has no inner loops."""


class Reduction(Nest):
    """Runs the reductions in its values over `inner`, then stores."""


@define(eq=False)
class Fold(Nest):
    """Takes some states through the passes of `inner`, strictly in order, then stores. A script's loop gives one.

    Its one reduction has the states' first values, then their next ones, in which "carried" stands for the present.
    """

    stops: bool = field(default=False, kw_only=True)  # the first state is a bool; once it is false, nothing changes

    @property
    def initial(self) -> list[Expr]:
        (fold,) = self.reductions()
        return list(fold.args[: len(fold.args) // 2])

    @property
    def following(self) -> list[Expr]:
        (fold,) = self.reductions()
        return list(fold.args[len(fold.args) // 2 :])


def carried(position: int, dtype: DType) -> Expr:
    return Expr("carried", dtype, data=position)


def fold_results(initial: Sequence[Expr], following: Sequence[Expr]) -> list[Expr]:
    fold = Expr("reduce", initial[0].dtype, *initial, *following, data="fold")
    return [Expr("state", each.dtype, fold, data=position) for position, each in enumerate(initial)]


class Scan(Nest):
    """Stores at each step of `inner`, with the reductions so far."""


class Compaction(Scan):
    """A scan whose values are "placed" by a count so far, so that those which are kept lie side by side."""


@define(eq=False)
class TopK(Nest):
    """Stores the best `count` items along `inner`, in order."""

    count: Size = field(kw_only=True)


@define(eq=False)
class Sort(Nest):
    """Sorts, in place, the row of distinct 64-bit keys that its one store addresses along `inner`."""

    words: int = field(kw_only=True)  # of a key; each word has its own stretch of the row
    block: int = field(kw_only=True)  # each stretch is padded to a multiple of this


class Scatter(Nest):
    """Stores one "placed" value where the data say. Its passes may meet, so those that can run in order."""

    @property
    def offset(self) -> Expr:
        return self.stores[0].value.args[1]
