"""A script's loop as nests. One whose passes are independent becomes the outermost loop of each nest in its body.

One that updates the same elements and variables on every pass becomes the inner loop of a `Fold`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, constant, of_size, select
from opscript.codegen.native.passes import dependences
from opscript.codegen.native.passes.dependences import Reach
from opscript.codegen.native.passes.flattening import (
    MAX_ELEMENTS,
    PASSED,
    RUNNING,
    TRUE,
    Flattener,
    Nests,
    Place,
    State,
    StaysALoop,
    both,
)
from opscript.codegen.native.passes.variables import Variable, assigned_in, value_of
from opscript.codegen.native.plan import Fold, Loop, Map, Nest, Scope, Storage, Store, as_size, index_symbol
from opscript.codegen.native.plan.nests import carried, fold_results
from opscript.codegen.native.plan.storage import unclamped
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_MAX_PASSES = 1 << 16  # of a loop that walks no tensor, since a nest cannot be interrupted
_MAX_STATES = 12


def nest_loop(outer: Flattener, loop: Scope) -> None:
    """Add a loop's nests to those of the pass that it is part of."""
    attempt = outer.attempt
    if loop.counter:
        counter = Loop(loop.counter.index, outer.formula(loop.counter.extent))
    else:
        counter = Loop(Symbol(f"$pass{len(outer.ranges.loops)}"), _MAX_PASSES)
    assigned = assigned_in(loop)
    kept = {each: value_of(each, dtype) for each, dtype in assigned.items() if each in attempt.outliving[loop.end]}
    state: State = {place: value for place, value in outer.state.items() if place not in assigned}
    if not set(kept.values()).isdisjoint(expressions.walk(state.values())):  # it would pass for the present value
        raise StaysALoop
    state.update({**kept, counter.index: of_size(as_size(counter.index))})  # type: ignore[dict-item]
    body = Flattener(attempt, outer.ranges.inside(counter), state, nest_loop)
    body.run_pass(loop)
    waiting = [place for place in body.state if isinstance(place, Access)]
    stores = [*waiting, *(store.target for nest in body.made.nests for store in nest.stores)]
    moves = any(counter.index in sizes.symbols(each.address) for each in stores)
    if moves and not kept and body.state[RUNNING] is TRUE:
        body.flush(variables=False)
        _distribute(outer, counter, without_dead_stores(body.made))
    elif moves:
        raise StaysALoop
    elif not body.made.nests or (loop.counter and _only_prepares(body, kept)):
        _prepare_all_passes(outer, counter, body)
        _fold_scalars(outer, counter, body, kept, is_endless=loop.counter is None)
    else:
        _fold_nest(outer, counter, body, kept)


def _only_prepares(body: Flattener, kept: dict[Variable, Expr]) -> bool:
    """Whether the body's nests have nothing to do with what one pass leaves for the next."""
    updated = {place.storage for place in body.state if isinstance(place, Access)}
    nests = without_dead_stores(body.made, list(body.state.values())).nests
    reads_state = not set(kept.values()).isdisjoint(expressions.walk(root for nest in nests for root in nest.roots))
    is_private = all(nest.writes() <= set(body.made.fresh) and updated.isdisjoint(nest.reads()) for nest in nests)
    return is_private and not reads_state and updated.isdisjoint(body.made.fresh)


def _prepare_all_passes(outer: Flattener, loop: Loop, body: Flattener) -> None:
    """Run the body's nests ahead of the loop. What is left of it reads their results, pass by pass."""
    widened = _distribute(outer, loop, without_dead_stores(body.made, list(body.state.values())))
    body.state = dict(zip(body.state, expressions.with_accesses(list(body.state.values()), widened)))


def without_dead_stores(made: Nests, read_later: Sequence[Expr] = ()) -> Nests:
    live = {expr.data.storage for expr in expressions.walk(read_later) if expr.op == "load"} | set(made.flags)
    nests: list[Nest] = []
    for nest in reversed(made.nests):
        stores = [each for each in nest.stores if each.target.storage in live or each.target.storage not in made.fresh]
        if stores:
            nests.insert(0, evolve(nest, stores=stores))
            live |= nests[0].reads()
    return Nests(nests, [storage for storage in made.fresh if storage in live], made.flags)


def _distribute(outer: Flattener, loop: Loop, body: Nests) -> Callable[[Access], Access]:
    """Gives what tells where each pass now has an element of the body's temporaries."""
    attempt, ranges, index = outer.attempt, outer.ranges, as_size(loop.index)
    for storage in dict.fromkeys(store.target.storage for nest in body.nests for store in nest.stores):
        if storage not in body.fresh:
            attempt.require(dependences.passes_never_meet(loop, body.nests, storage, ranges))
    wider = {}
    for storage in body.fresh:
        if loop.index in sizes.symbols(storage.count):
            raise StaysALoop
        wider[storage] = Storage(storage.dtype, (loop.extent, *storage.shape), (storage.count, *storage.strides))
        wider[storage].is_written = storage.is_written
        if storage in attempt.holders:
            attempt.holders.add(wider[storage])
        attempt.require(ranges.nonnegative(MAX_ELEMENTS - wider[storage].count))

    def widened(access: Access) -> Access:
        storage, address = access
        return Access(wider[storage], address + index * storage.count * storage.parts) if storage in wider else access

    for nest in body.nests:
        ragged = nest.loops if isinstance(nest, Fold) else [*nest.loops, *nest.inner]
        if any(loop.index in sizes.symbols(each.extent) for each in ragged):
            raise StaysALoop
        nest = nest.with_accesses(widened)
        loops, values = _renumbered("i", [loop, *nest.loops])
        outer.made.nests.append(nest.reindexed(values, loops, nest.inner))
    outer.made.fresh.extend(wider.values())
    outer.made.flags.extend(wider[flag] for flag in body.flags)
    return widened


def _renumbered(kind: str, loops: Sequence[Loop]) -> tuple[list[Loop], dict[Symbol, Size]]:
    renamed = [Loop(index_symbol(kind, position), loop.extent) for position, loop in enumerate(loops)]
    return renamed, {old.index: as_size(new.index) for old, new in zip(loops, renamed)}


def _fold_scalars(outer: Flattener, loop: Loop, body: Flattener, kept: dict[Variable, Expr], is_endless: bool) -> None:
    stops = body.state[RUNNING] is not TRUE
    before: State = {RUNNING: TRUE} if stops else {}
    if body.state[PASSED] is not TRUE:
        before[PASSED] = TRUE
    before |= {variable: _initial(outer, variable, value) for variable, value in kept.items()}
    before |= {place: expressions.load_part(*place) for place in body.state if isinstance(place, Access)}
    if len(before) > _MAX_STATES or (is_endless and not stops) or not before:
        raise StaysALoop
    states: State = {place: carried(position, value.dtype) for position, (place, value) in enumerate(before.items())}
    names = {before[place]: states[place] for place in before if isinstance(place, Access)}
    names |= {value: states[variable] for variable, value in kept.items()}
    after = dict(zip(before, expressions.replace([body.state[place] for place in before], names)))
    if PASSED in after:
        after[PASSED] = both(states[PASSED], after[PASSED])
    if stops:
        outer.attempt.is_speculative = True
        after = {place: select(states[RUNNING], value, states[place]) for place, value in after.items()}
    results: dict[Place, Expr] = dict(zip(before, fold_results(list(before.values()), list(after.values()))))
    if is_endless:
        results[PASSED] = both(results.get(PASSED, TRUE), ~results[RUNNING])
    results.pop(RUNNING, None)
    stores = [Store(each if isinstance(each, Access) else outer.hold(each, x), x) for each, x in results.items()]
    _add_fold(outer, loop, Fold([], stores, stops=stops))


def _initial(outer: Flattener, variable: Variable, like: Expr) -> Expr:
    """One that has no value yet is set on the way out of the loop."""
    return outer.state.get(variable, constant(0, like.dtype))


def _fold_nest(outer: Flattener, loop: Loop, body: Flattener, kept: dict[Variable, Expr]) -> None:
    """The body is one nest. Each of its indices goes through all the passes by itself."""
    made = without_dead_stores(body.made, [body.state[variable] for variable in kept])
    is_plain = body.state[RUNNING] is TRUE and body.state[PASSED] is TRUE
    if len(made.nests) != 1 or not is_plain or any(isinstance(place, Access) for place in body.state):
        raise StaysALoop
    (nest,) = made.nests
    if any(loop.index in sizes.symbols(each.extent) for each in nest.loops):
        raise StaysALoop
    if type(nest) is Map and not kept and not made.fresh:
        before = [expressions.load_part(*store.target) for store in nest.stores]
        after = expressions.replace(nest.roots, {load: carried(at, load.dtype) for at, load in enumerate(before)})
        stores = [Store(store.target, value) for store, value in zip(nest.stores, fold_results(before, after))]
        _add_fold(outer, loop, Fold(nest.loops, stores, span=nest.span))
    elif isinstance(nest, Fold) and not nest.stops:
        _add_fold(outer, loop, _continued(outer, nest, body, kept, made.flags))
        outer.made.fresh.extend(made.fresh)
        outer.made.flags.extend(made.flags)
    else:
        raise StaysALoop


def _continued(outer: Flattener, nest: Fold, body: Flattener, kept: dict[Variable, Expr], flags: list[Storage]) -> Fold:
    """An inner fold, if each pass of the loop around starts its states where the last pass left them."""
    targets = {store.value.data: store.target for store in nest.stores if store.value.op == "state"}
    by_value = {value: variable for variable, value in kept.items()}
    before, ends = [], {}
    for position, initial in enumerate(nest.initial):
        if position not in targets:
            raise StaysALoop
        stored, variable = expressions.load_part(*targets[position]), by_value.get(initial)
        if variable is not None and body.state[variable] is stored:
            initial, ends[variable] = _initial(outer, variable, initial), stored
        elif initial is not stored and targets[position].storage not in flags:
            raise StaysALoop
        before.append(initial)
    if ends.keys() != kept.keys() or any(expr in by_value for expr in expressions.walk(nest.following)):
        raise StaysALoop
    outer.state.update(ends)  # type: ignore[arg-type]
    results = fold_results(before, nest.following)
    return evolve(nest, stores=[Store(target, results[position]) for position, target in targets.items()])


def _add_fold(outer: Flattener, loop: Loop, nest: Fold) -> None:
    """Make a loop the first of a fold's inner loops."""
    attempt, ranges = outer.attempt, outer.ranges
    if not nest.stores:
        raise StaysALoop
    loads = [expr for expr in expressions.walk(nest.following) if expr.op == "load"]
    if not any(loop.index in sizes.symbols(load.data.address) for load in loads):
        attempt.require(ranges.nonnegative(_MAX_PASSES - loop.extent))
    for storage, address in (store.target for store in nest.stores):
        for load in (each for each in loads if each.data.storage is storage):
            read = Reach(None if load.args else load.data.address, (loop, *nest.loops, *nest.inner)).moved({})
            attempt.require(dependences.never_meet(Reach(address, tuple(nest.loops)), read, storage, ranges))
        if storage in attempt.written:  # it is stored even if there is no pass
            proof = ranges.nonnegative(unclamped(loop.extent) - 1)
            attempt.is_speculative |= proof is None
            attempt.require(() if proof is None and not storage.is_external else proof)
    inner, values = _renumbered("r", [loop, *nest.inner])
    outer.made.nests.append(nest.reindexed(values, nest.loops, inner))
