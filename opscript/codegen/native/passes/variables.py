"""Which steps set and read each variable of a plan. Variables that nothing reads go."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.plan import (
    Assign,
    Borrow,
    Check,
    Compute,
    Foreign,
    Grow,
    Let,
    Plan,
    Put,
    Result,
    Return,
    Scope,
    Step,
    all_steps,
    bodies,
)
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.codegen.native.plan.values import leaves, sizes_in
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol


def set_by(step: Step) -> Iterable[Symbol]:
    match step:
        case Let(symbol):
            return [symbol]
        case Assign(values):
            return values
        case Scope(counter=counter) if counter:
            return [counter.index]
        case Foreign():
            return [each.data for each in step.results if isinstance(each, Expr)]
    return []


def read_by(step: Step) -> set[Symbol]:
    """By the step itself, or by the host if the step fails; not by the steps inside it."""
    found = set().union(*(root.symbols for root in scalar_roots(step)), *map(sizes.symbols, _sizes_of(step)))
    for leaf in (leaf for result in _results_of(step) for leaf in leaves(result)):
        found.update(leaf.symbols if isinstance(leaf, Expr) else (), *map(sizes.symbols, sizes_in(leaf)))
    return found.union(*(nest.free_symbols() for nest in step.nests)) if isinstance(step, Compute) else found


def _sizes_of(step: Step) -> list[Size]:
    match step:
        case Compute():
            return [size for storage in step.fresh for size in storage.shape]
        case Put(store):
            return [store.target.address]
        case Grow(_, size) | Borrow(_, _, size):
            return [size]
        case Scope(counter=counter) if counter:
            return [counter.extent]
    return []


def _results_of(step: Step) -> Iterator[Result]:
    match step:
        case Check(_, failure):
            yield from (failure.state or {}).values()
        case Compute(nests):
            yield from (result for nest in nests for check in nest.checks for result in _results_of(check))
        case Foreign():
            yield from (each for each in (*step.arguments, *step.results) if each is not None)
        case Return(result):
            yield result


def remove_unread_variables(plan: Plan) -> None:
    pending: list[Symbol] = []
    sources: dict[Symbol, set[Symbol]] = {}
    for step in all_steps(plan.steps):
        if isinstance(step, Let | Assign):
            for symbol, value in zip(set_by(step), scalar_roots(step)):
                sources.setdefault(symbol, set()).update(value.symbols)
        else:
            pending += read_by(step)
    # A formula may take the place of a variable, and a storage's size is read wherever the storage is.
    live: set[Symbol] = set()
    pending += (symbol for symbol, size in plan.formulas.items() if sizes.as_symbol(size) == symbol)
    while pending:
        if (symbol := pending.pop()) not in live:
            live.add(symbol)
            pending += sources.get(symbol, ())
    _keep(plan.steps, live)


def _keep(steps: list[Step], live: set[Symbol]) -> None:
    kept: list[Step] = []
    for step in steps:
        for body in bodies(step):
            _keep(body, live)
        if isinstance(step, Assign):
            step = Assign({symbol: value for symbol, value in step.values.items() if symbol in live})
        if not isinstance(step, Let | Assign) or not live.isdisjoint(set_by(step)):
            kept.append(step)
    steps[:] = kept
