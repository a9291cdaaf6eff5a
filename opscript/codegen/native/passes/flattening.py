"""One pass of a loop as expressions: variables give way to their values, and branches to selections.

Checks become one more variable, `PASSED`, so that what follows a failed one is computed regardless.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from attrs import Factory, define, evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, constant, of_size, select
from opscript.codegen.native.passes import addresses
from opscript.codegen.native.passes.ranges import Proof, Ranges
from opscript.codegen.native.passes.variables import Variable, is_variable
from opscript.codegen.native.plan import (
    Assign,
    Branch,
    Check,
    Compute,
    Home,
    Jump,
    Label,
    Let,
    Loop,
    Map,
    Move,
    Nest,
    Reduction,
    Scan,
    Scope,
    Step,
    Storage,
    Store,
    all_steps,
)
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size, Symbol

PASSED, RUNNING = Symbol("$passed"), Symbol("$running")
TRUE, FALSE = constant(True, dtypes.BOOL), constant(False, dtypes.BOOL)

MAX_ELEMENTS = 1 << 24  # of a temporary that holds something for every pass
_MAX_UNROLLED_PASSES = 8
_MAX_UNROLLED_STEPS = 200
_MAX_RECOMPUTED = 8  # instructions, in each nest that reads a variable
_MAX_NEST_ELEMENTS = 1 << 15  # a larger nest gains nothing from the loop around it

Place: TypeAlias = Variable | Access
State: TypeAlias = dict[Place, Expr]  # an `Access` is an element that has yet to be stored


class StaysALoop(Exception):
    """The loop cannot be made into nests, or it would be no faster."""


@define
class Attempt:
    """What all the parts of one outermost loop share."""

    example: Callable[[Size], int]
    outliving: Mapping[Label, set[Variable]]  # for the end of each loop, the variables that are also used outside it
    indices: set[Symbol]
    written: set[Storage]
    premises: list[Size] = Factory(list)
    holders: set[Storage] = Factory(set)  # made to hold variables, so every address in them is good
    is_speculative: bool = False  # whether it may touch elements that the script would not

    def require(self, proof: Proof) -> None:
        if proof is None:
            raise StaysALoop
        self.premises += proof


class Nests(NamedTuple):
    nests: list[Nest]
    fresh: list[Storage]
    flags: list[Storage]  # among those: bools, which are all true if every check has passed


class _Exit(NamedTuple):
    label: Label
    condition: Expr
    state: State


def both(one: Expr, other: Expr) -> Expr:
    return other if one is TRUE else one if other is TRUE else one & other


class Flattener:
    def __init__(self, attempt: Attempt, ranges: Ranges, state: State, inner_loop: Callable[[Flattener, Scope], None]):
        self.attempt, self.ranges, self.state = attempt, ranges, state | {PASSED: TRUE}
        self.made = Nests([], [], [])
        self._inner_loop = inner_loop
        self._exits: list[_Exit] = []
        self._path = TRUE

    def run_pass(self, loop: Scope) -> None:
        """Afterwards, `RUNNING` tells whether the loop goes on."""
        self.state[RUNNING] = TRUE
        self._run_block(loop.steps, (loop.again, loop.end), loop.end)
        if self._exits:
            raise StaysALoop

    def _run_block(self, steps: Sequence[Step], labels: Sequence[Label | None], stop: Label | None = None) -> None:
        state = self.state if self._run(steps) else None
        for label, condition, leaving in reversed([each for each in self._exits if each.label in labels]):
            leaving = leaving | {RUNNING: FALSE} if label is stop else leaving
            state = leaving if state is None else self._merged(condition, leaving, state)
        self._exits = [each for each in self._exits if each.label not in labels]
        if state is None or (self._exits and stop is None):
            raise StaysALoop
        self.state = state

    def _run(self, steps: Sequence[Step]) -> bool:
        """Returns whether control reaches their end."""
        for step in steps:
            match step:
                case Let(symbol, value):
                    self.state[symbol] = self._defined(symbol, value)
                case Assign(values):
                    self.state.update({symbol: self.resolved(value) for symbol, value in values.items()})
                case Move(target, source) if is_variable(target):
                    self.state[target] = self.resolved(expressions.load_part(source, 0))
                case Check(condition):
                    self.state[PASSED] = both(self.state[PASSED], self.resolved(condition))
                    self.attempt.is_speculative = True
                case Compute():
                    self._compute(step)
                case Jump(label):
                    self._exits.append(_Exit(label, self._path, dict(self.state)))
                    return False
                case Branch():
                    if not self._branch(step):
                        return False
                case Scope(again=None):
                    self._run_block(step.steps, [step.end])
                case Scope():
                    self._loop(step)
                case _:
                    raise StaysALoop
        return True

    def _defined(self, symbol: Symbol, value: Expr) -> Expr:
        formula = self.ranges.formulas.get(symbol)
        if formula is not None and symbol not in sizes.symbols(formula):
            linear, rest = self._split(formula)
            if rest is None:
                return of_size(linear)
        return self.resolved(value)

    def _branch(self, branch: Branch) -> bool:
        self.attempt.is_speculative = True
        condition, before, path, ends = self.resolved(branch.condition), self.state, self._path, []
        for steps, test in ((branch.then, condition), (branch.otherwise, ~condition)):
            self.state, self._path = dict(before), both(path, test)
            if self._run(steps):
                ends.append(self.state)
        self._path = path
        if ends:
            self.state = self._merged(condition, *ends) if len(ends) == 2 else ends[0]
        return bool(ends)

    def _merged(self, condition: Expr, then: State, otherwise: State) -> State:
        """A variable that only one side has set is not read after the other."""
        merged = then | otherwise
        for place in merged:
            sides = [state.get(place) for state in (then, otherwise)]
            if isinstance(place, Access) and any(side is None for side in sides):
                if place.storage.is_external:  # to store what it held would be to touch it
                    raise StaysALoop
                self._keep_apart(place, merged)
                sides = [expressions.load_part(*place) if side is None else side for side in sides]
            if sides[0] is not None and sides[1] is not None and sides[0] is not sides[1]:
                merged[place] = select(condition, *sides)
        return merged

    def _loop(self, loop: Scope) -> None:
        trips = loop.counter and self.formula(loop.counter.extent)
        steps = list(all_steps(loop.steps))
        is_plain = not any(map(_is_more_than_scalar, steps)) and sum(isinstance(each, Jump) for each in steps) == 1
        is_short = (
            isinstance(trips, int) and trips <= _MAX_UNROLLED_PASSES and trips * len(steps) <= _MAX_UNROLLED_STEPS
        )
        last = loop.steps[-1]
        if is_short and is_plain and isinstance(last, Jump) and last.label is loop.again:
            assert loop.counter is not None and isinstance(trips, int)
            for index in range(trips):
                self.state[loop.counter.index] = of_size(index)
                self._run(loop.steps[:-1])
        else:
            self.flush()
            self._inner_loop(self, loop)

    def _compute(self, compute: Compute) -> None:
        for storage in compute.fresh:
            formulas = (*storage.shape, *storage.strides)
            if storage.home is not Home.TEMPORARY or any(self.formula(each) != each for each in formulas):
                raise StaysALoop
            if not is_variable(storage):
                self.made.fresh.append(storage)
        for nest in compute.nests:
            count = self.attempt.example(sizes.product(loop.extent for loop in (*nest.loops, *nest.inner)))
            if type(nest) not in (Map, Reduction, Scan) or count > _MAX_NEST_ELEMENTS:
                raise StaysALoop
            if nest.loops or nest.inner:
                self._whole_nest(nest)
            else:
                self._run(nest.checks)
                values = [self.resolved(store.value) for store in nest.stores]
                for store, value in zip(nest.stores, values):
                    self.state[self._place(store.target)] = value

    def _whole_nest(self, nest: Nest) -> None:
        if nest.checks:
            raise StaysALoop
        self.flush()
        loops, inner = ([Loop(i, self.formula(extent)) for i, extent in part] for part in (nest.loops, nest.inner))
        values = [self.resolved(root) for root in nest.roots]
        stores = [Store(self._target(store.target, value), value) for store, value in zip(nest.stores, values)]
        self.made.nests.append(evolve(nest, loops=loops, inner=inner, stores=stores))

    def _target(self, target: Access, value: Expr) -> Access:
        place = self._place(target)
        return place if isinstance(place, Access) else self.hold(place, value)

    def hold(self, variable: Variable, like: Expr) -> Access:
        """New memory, from which a variable is read from now on."""
        self.made.fresh.append(storage := Storage(like.dtype, (), ()))
        self.attempt.holders.add(storage)
        self.state[variable] = TRUE if variable == PASSED else expressions.load_part(storage, 0)
        if variable == PASSED:
            self.made.flags.append(storage)
        return Access(storage, 0)

    def flush(self, variables: bool = True) -> None:
        """Store what is waiting, so that a nest can follow."""
        if self._path is not TRUE or self._exits:
            raise StaysALoop
        stores = []
        for place, value in list(self.state.items()):
            if isinstance(place, Access):
                stores.append(Store(place, self.state.pop(place)))
            elif value is not TRUE and (place == PASSED or (variables and self._must_be_held(value))):
                stores.append(Store(self.hold(place, value), value))
        if stores:
            self.made.nests.append(Map([], stores))

    def _must_be_held(self, value: Expr) -> bool:
        read = {expr.data.storage for expr in expressions.walk([value]) if expr.op == "load"}
        may_change = any(storage in self.attempt.written and not is_variable(storage) for storage in read)
        return may_change or (bool(read) and expressions.cost([value]) > _MAX_RECOMPUTED)

    def formula(self, size: Size) -> Size:
        formulas = {each: addresses.as_formula(value) for each, value in self._values(sizes.symbols(size)).items()}
        if None in formulas.values():
            raise StaysALoop
        return sizes.substitute(size, {each: found for each, found in formulas.items() if found is not None})

    def _values(self, symbols: Iterable[Symbol]) -> dict[Symbol, Expr]:
        return {symbol: self.state[symbol] for symbol in symbols if symbol in self.state}

    def _split(self, size: Size) -> tuple[Size, Expr | None]:
        return addresses.split(size, self._values(sizes.symbols(size)), self.attempt.indices)

    def _place(self, access: Access) -> Storage | Access:
        if is_variable(access.storage):
            return access.storage
        address, rest = self._split(access.address)
        if rest is not None:
            raise StaysALoop
        self._keep_apart(Access(access.storage, address), self.state)
        return Access(access.storage, address)

    def _keep_apart(self, access: Access, state: State, is_indirect: bool = False) -> None:
        """An element that is waiting to be stored must be this very one, or surely another."""
        for place in state:
            if isinstance(place, Access) and place.storage is access.storage and (is_indirect or place != access):
                self.attempt.require(None if is_indirect else self.ranges.nonzero(place.address - access.address))

    def resolved(self, root: Expr) -> Expr:
        return expressions.rewrite([root], self._resolved)[0]

    def _resolved(self, expr: Expr) -> Expr:
        if (self._path is not TRUE or self._exits) and _goes_lane_by_lane(expr):
            raise StaysALoop  # it would cost as much where the script skips it
        match expr.op:
            case "variable":
                return self.state.get(expr.data, expr)
            case "size":
                return addresses.as_value(expr.data, self._values(expr.symbols), self.attempt.indices)
            case "load":
                return self._load(expr.data, list(expr.args))
            case "quotient" | "rest":
                return addresses.without_traps(expr)
            case "gcd":
                raise StaysALoop
        return expr

    def _load(self, access: Access, offsets: list[Expr]) -> Expr:
        storage, (address, rest) = access.storage, self._split(access.address)
        if is_variable(storage):
            return self.state.get(storage, expressions.load_part(storage, 0))
        offsets = offsets if rest is None else [*offsets, rest]
        self._keep_apart(Access(storage, address), self.state, bool(offsets))
        if offsets:
            return expressions.load_part(storage, address, functools.reduce(lambda x, y: x + y, offsets))
        return self.state.get(Access(storage, address), expressions.load_part(storage, address))


def _goes_lane_by_lane(expr: Expr) -> bool:
    return expr.op == "libm" or (expr.op in ("quotient", "rest") and expr.args[1].op != "const")


def _is_more_than_scalar(step: Step) -> bool:
    if isinstance(step, Compute):
        return any(nest.loops or nest.inner for nest in step.nests) or not all(map(is_variable, step.fresh))
    return isinstance(step, Scope)
