"""Which steps set and read each variable of a plan. Variables that nothing reads go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.plan import (
    Assign,
    Borrow,
    Check,
    Compute,
    Foreign,
    Grow,
    Home,
    Label,
    Let,
    Move,
    Plan,
    Put,
    Result,
    Return,
    Scope,
    Step,
    Storage,
    all_steps,
    bodies,
    touched,
)
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.codegen.native.plan.values import leaves, sizes_in
from opscript.types import sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol

Variable: TypeAlias = Symbol | Storage


def is_variable(storage: Storage) -> bool:
    """Whether it is one real number that only the plan can see."""
    return not storage.shape and storage.parts == 1 and storage.home in (Home.TEMPORARY, Home.MERGED)


def value_of(variable: Variable, dtype: DType) -> Expr:
    return expressions.load(variable, 0) if isinstance(variable, Storage) else expressions.variable(variable, dtype)


def assigned_in(loop: Scope) -> dict[Variable, DType]:
    found: dict[Variable, DType] = {}
    for step in all_steps(loop.steps):
        if isinstance(step, Assign):
            found.update((symbol, value.dtype) for symbol, value in step.values.items())
        found.update((storage, storage.dtype) for storage in written_by(step) if is_variable(storage))
    return found


def written_by(step: Step) -> list[Storage]:
    if isinstance(step, Compute):
        return [store.target.storage for nest in step.nests for store in nest.stores]
    return [step.target] if isinstance(step, Move) else []


def outliving_variables(plan: Plan) -> dict[Label, set[Variable]]:
    """For the end of each loop: the variables that it assigns, and that steps outside it set or read as well."""
    found: dict[Label, set[Variable]] = {}
    inside: dict[Scope, Counter[Variable]] = {}

    def count(steps: list[Step]) -> Counter[Variable]:
        total: Counter[Variable] = Counter()
        for step in steps:
            total.update([*set_by(step), *read_by(step), *touched(step)])
            if isinstance(step, Compute):
                total.update(each for nest in step.nests for each in nest.reads() | nest.writes())
            for within in map(count, bodies(step)):
                total.update(within)
                if isinstance(step, Scope):
                    inside[step] = within
        return total

    everywhere = count(plan.steps)
    for scope, within in inside.items():
        found[scope.end] = {each for each in assigned_in(scope) if everywhere[each] > within[each]}
    return found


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
