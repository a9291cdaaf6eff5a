"""Running a loop's nests before its checks are known to pass, so that nothing shows if one does not.

The nests up to the last check write only where the script cannot see. If a check has failed, the loop itself runs.
"""

from __future__ import annotations

import functools

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.passes import addresses
from opscript.codegen.native.passes.flattening import MAX_ELEMENTS, Attempt, Nests, StaysALoop, both
from opscript.codegen.native.passes.ranges import Ranges
from opscript.codegen.native.passes.splitting import temporary
from opscript.codegen.native.plan import (
    Branch,
    Compute,
    Fold,
    Loop,
    Map,
    Nest,
    Reduction,
    Scan,
    Scope,
    Step,
    Storage,
    Store,
    as_size,
    index_symbol,
)
from opscript.types import dtypes, sizes


def made_safe(nest: Nest, attempt: Attempt, ranges: Ranges) -> Nest:
    """A nest that reaches no memory but its tensors', whichever branches and checks would have kept it from running."""
    ranges = ranges.inside(*nest.loops)
    for store in nest.stores:
        if store.target.storage not in attempt.holders:
            attempt.require(addresses.is_in_span(store.target, ranges.inside(*nest.inner * isinstance(nest, Scan))))
    inside = ranges.inside(*nest.inner)
    early = set(expressions.walk(nest.initial)) if isinstance(nest, Fold) else set()

    def safe(expr: Expr) -> Expr:
        if expr.op != "load" or expr.data.storage in attempt.holders:
            return expr
        proof = None if expr.args else addresses.is_in_span(expr.data, ranges if expr in early else inside)
        attempt.require(addresses.has_span(expr.data.storage, ranges) if proof is None else proof)
        return addresses.clamped(expr) if proof is None else expr

    return nest.with_roots(expressions.rewrite(nest.roots, safe))


def as_steps(made: Nests, loop: Scope, attempt: Attempt, ranges: Ranges) -> list[Step]:
    if not made.flags:
        return [Compute(made.nests, made.fresh)]
    count = max(position for position, nest in enumerate(made.nests) if not nest.writes().isdisjoint(made.flags)) + 1
    read = set().union(*(nest.reads() for nest in made.nests))
    trial, commit, buffered = Compute([], list(made.fresh)), Compute(), set[Storage]()
    for nest in made.nests[:count]:
        if not buffered.isdisjoint(nest.reads()):
            raise StaysALoop
        stores = []
        for target, value in nest.stores:
            # What the loop only writes, it will write again.
            if target.storage not in made.fresh and (target.storage.is_external or target.storage in read):
                if isinstance(nest, Scan):
                    raise StaysALoop
                shape = [each.extent for each in nest.loops]
                attempt.require(ranges.nonnegative(MAX_ELEMENTS - sizes.product(shape)))
                buffer = temporary(value, shape, [as_size(each.index) for each in nest.loops])
                commit.nests.append(Map(nest.loops, [Store(target, expressions.load(*buffer))], span=nest.span))
                trial.fresh.append(buffer.storage)
                buffered.add(target.storage)
                target = buffer
            stores.append(Store(target, value))
        trial.nests.append(evolve(nest, stores=stores))
    commit.nests += made.nests[count:]
    verdicts = [_all(flag, trial) for flag in made.flags]
    return [trial, Branch(functools.reduce(both, verdicts), [commit], [loop])]


def _all(flags: Storage, compute: Compute) -> Expr:
    along, least = Loop(index_symbol("r", 0), flags.count), Storage(dtypes.UINT8, (), ())
    flag = expressions.cast(expressions.load(flags, as_size(along.index)), dtypes.UINT8)
    compute.nests.append(
        Reduction([], [Store(Access(least, 0), Expr("reduce", flag.dtype, flag, data="min"))], [along])
    )
    compute.fresh.append(least)
    passed: Expr = expressions.load(least, 0) != 0
    return passed
