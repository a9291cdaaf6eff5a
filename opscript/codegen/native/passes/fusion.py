"""Rewrites on whole plans that need no knowledge of the machine: dead nests go, and neighbours merge."""

from __future__ import annotations

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.plan import (
    Compute,
    Map,
    Nest,
    Plan,
    Reduction,
    Sort,
    Storage,
    TopK,
    all_steps,
    stride_along,
    touched,
)
from opscript.types.sizes import Size

_LOOK_BACK = 12
_MAX_EPILOGUE = 8  # instructions after a reduction, where they are repeated for every accumulator
_MAX_PRODUCT_EPILOGUE = 120
_MAX_MERGED_STORES = 8
_MAX_MERGED_COST = 300


def fuse(plan: Plan) -> None:
    remove_dead_stores(plan)
    for compute in plan.computes():
        merge_neighbours(compute)
    remove_dead_stores(plan)


def remove_dead_stores(plan: Plan) -> None:
    nests = [nest for compute in plan.computes() for nest in compute.nests]
    live: set[Storage] = set().union(*map(touched, all_steps(plan.steps)))
    live.update(storage for nest in nests for storage in nest.writes() if storage.is_external)
    live.update(storage for nest in nests for storage in nest.evidence())
    writers: dict[Storage, list[tuple[Nest, int]]] = {}
    for nest in nests:
        for position, store in enumerate(nest.stores):
            writers.setdefault(store.target.storage, []).append((nest, position))
    roots = [check.condition for nest in nests for check in nest.checks]
    pending = list(live)
    while pending or roots:
        if pending:
            roots += [nest.stores[position].value for nest, position in writers.get(pending.pop(), ())]
        found = {expr.data.storage for expr in expressions.walk(roots) if expr.op == "load"} - live
        live |= found
        pending += found
        roots = []
    for nest in nests:
        if not isinstance(nest, TopK | Sort) or live.isdisjoint(nest.writes()):
            nest.stores = [store for store in nest.stores if store.target.storage in live]
    for compute in plan.computes():
        compute.nests = [nest for nest in compute.nests if nest.roots]


def merge_neighbours(compute: Compute) -> None:
    """Give nests over the same loops one body, so that what one stores the next has in a register."""
    merged: list[Nest] = []
    for nest in compute.nests:
        reads, writes = nest.reads(), nest.writes()
        for position in reversed(range(max(len(merged) - _LOOK_BACK, 0), len(merged))):
            earlier = merged[position]
            their_reads, their_writes = earlier.reads(), earlier.writes()
            shares = bool(their_writes & (reads | writes) or their_reads & (reads | writes))
            depends = bool(their_writes & (reads | writes) or their_reads & writes or (earlier.checks and nest.checks))
            if nest.must_stay_apart(earlier):
                merged.append(nest)
                break
            if shares and (both := _merged(earlier, nest)):
                merged[position] = both
                break
            if depends:
                merged.append(nest)
                break
        else:
            merged.append(nest)
    compute.nests = merged


def _merged(first: Nest, second: Nest) -> Nest | None:
    if first.loops != second.loops or second.inner not in ([], first.inner):
        return None
    if not all(isinstance(nest, Map | Reduction) for nest in (first, second)) or (first.checks and second.inner):
        return None
    if first.inner and not second.inner and not first.writes() & second.reads():
        return None
    if second.inner and (is_contraction(first) or is_contraction(second) or first.writes() & second.reads()):
        return None
    if second.inner and _cross(first, second):
        return None
    kinds = _reductions(first) | _reductions(second)
    if "sum" in kinds and not kinds.isdisjoint({"argmax", "argmin"}):  # a sum may have to be cut into chunks
        return None
    places: dict[Storage, set[Size]] = {}
    for store in (*first.stores, *second.stores):
        places.setdefault(store.target.storage, set()).add(store.target.address)
    if not all(_interleave(addresses, first) for addresses in places.values()):
        return None
    loads = second.loads()
    for load in (*first.loads(), *loads) if first.loops else loads:  # with one index, the first has read it all
        if load.data.storage in places and (load.args or load.data.address not in places[load.data.storage]):
            return None
    stored = {store.target: store.value for store in first.stores}
    second = second.with_roots(
        expressions.replace(second.roots, {e: stored[e.data] for e in loads if e.data in stored})
    )
    stores = list({store.target: store for store in (*first.stores, *second.stores)}.values())
    both = evolve(first, stores=stores, checks=first.checks + second.checks)
    if first.inner:
        is_matrix = is_contraction(first) and len(first.loops) > 1 and not both.checks
        return both if epilogue_length(both) <= (_MAX_PRODUCT_EPILOGUE if is_matrix else _MAX_EPILOGUE) else None
    return both if len(stores) <= _MAX_MERGED_STORES and expressions.cost(both.roots) <= _MAX_MERGED_COST else None


def _cross(first: Nest, second: Nest) -> bool:
    """Whether one reduces the rows of a square and the other its columns, so that no loop order suits both."""
    index = first.inner[-1].index
    steps = [
        {(load.data.storage, stride_along(load.data.address, index)) for load in nest.loads()}
        for nest in (first, second)
    ]
    return any(
        one is other and (step == 1) != (other_step == 1)
        for one, step in steps[0] - steps[1]
        for other, other_step in steps[1] - steps[0]
    )


def epilogue_length(nest: Nest) -> int:
    """The instructions that follow the reductions."""
    epilogue = expressions.walk(nest.roots, lambda each: each.op != "reduce")
    return sum(expr.op not in ("const", "reduce") for expr in epilogue)


def _interleave(addresses: set[Size], nest: Nest) -> bool:
    """Whether stores are so close that none reaches the place of another at any index."""
    first, *rest = addresses
    gaps = [0, *(address - first for address in rest)]
    if not rest or not all(isinstance(gap, int) for gap in gaps):
        return not rest
    strides = [stride_along(first, loop.index) for loop in nest.loops]
    unit = min((stride for stride in strides if isinstance(stride, int) and stride > 0), default=0)
    return max(gaps) - min(gaps) < unit <= _MAX_MERGED_STORES and all(stride % unit == 0 for stride in strides)  # type: ignore[type-var,operator]


def _reductions(nest: Nest) -> set[str]:
    return {expr.data for expr in nest.reductions()}


def is_contraction(nest: Nest) -> bool:
    return "dot" in _reductions(nest)
