"""Recording a plan: scalar steps, and nests whose formulas later nests may take in place of a load."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opscript.codegen.native import expressions
from opscript.codegen.native.costs import Costs
from opscript.codegen.native.expressions import Access, Expr, Unsupported, of_size
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.aliasing import Aliasing
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.passes.magnitudes import MAX_SAFE, Magnitudes, fits
from opscript.codegen.native.plan import (
    Cause,
    Check,
    Compute,
    Failure,
    Home,
    Let,
    Loop,
    Map,
    Nest,
    Reduction,
    Step,
    Storage,
    Store,
    as_size,
    dense_strides,
    index_symbol,
    stride_along,
)
from opscript.codegen.native.plan.checks import Place
from opscript.ops.core.memory import stride_order
from opscript.types import BOOL, COMPLEX, FLOAT, INT, Type, dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.quantization import quantization_of
from opscript.types.sizes import Size, Symbol

Formula = Callable[[Index], Expr]

NUMBER_DTYPES: dict[Type, DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}
SCALAR_DTYPES = NUMBER_DTYPES | {COMPLEX: dtypes.COMPLEX128}  # lists and kernels in C have no complex numbers

_MAX_DEPTH = 120
_GUESS = 32  # for a size that has no example


def _guess(symbol: Symbol) -> int:
    """Where a size depends on a loop's index, it is the last pass that differs, so the first is typical."""
    return 0 if symbol.name.startswith("$i") else int(min(max(_GUESS, symbol.low), symbol.high))


class Recorder:
    place: Place  # being lowered

    def __init__(self, examples: Mapping[Symbol, int], costs: Costs) -> None:
        self.examples, self.costs = dict(examples), costs
        self.magnitudes = Magnitudes()
        self.bound: set[Symbol] = set()  # the symbols that have a value
        self.aliasing = Aliasing()
        self.steps: list[Step] = []
        self.guards: list[Expr] = []
        self.inputs: frozenset[Symbol] = frozenset()  # the symbols that the arguments fix
        self.times_read = 1.0  # of the elements that the current node computes
        self._formulas: dict[Storage, Formula] = {}
        self._twins: dict[View, View] = {}  # the same elements, in the order in which they were computed
        self._constants: dict[int, View] = {}
        self._serial = itertools.count()
        self._fitting: set[Size] = set()  # checked on every path to here

    def example(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        guesses = {each: self.examples.get(each, _guess(each)) for each in size.symbols}
        try:
            return sizes.evaluate(size, guesses)
        except ZeroDivisionError:
            return _GUESS

    def examples_of(self, formulas: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.example, formulas))

    def symbol(self, low: float = -math.inf) -> Symbol:
        self.bound.add(symbol := Symbol(f"$t{next(self._serial)}", low))
        return symbol

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def assign(self, value: Expr, symbol: Symbol | None = None) -> Expr:
        if value.dtype.kind == "c":
            return expressions.pair(*map(self.assign, expressions.parts(value)))
        self.bound.add(symbol := symbol or self.symbol())
        self.magnitudes.of_symbol[symbol] = self.magnitudes.of(value)
        self.add(Let(symbol, value))
        return expressions.variable(symbol, value.dtype)

    def check(self, condition: Expr, cause: Cause, reason: str) -> None:
        """`reason` says what is so if the condition does not hold."""
        if condition.op != "const" or not condition.data:
            self.add(Check(condition, Failure(cause, reason, self.place)))

    def require(self, condition: Expr, reason: str) -> None:
        """A limit of this version of the code. Where the arguments settle it, a call past it gets another version."""
        if condition.symbols and condition.symbols <= self.inputs:
            self.guards.append(condition)
        else:
            self.check(condition, Cause.LIMIT, reason)

    def check_equal(
        self, left: Size, right: Size, cause: Cause = Cause.LIMIT, reason: str = "two sizes differ"
    ) -> None:
        if left != right:
            self.check(of_size(left) == of_size(right), cause, reason)

    def check_fits(self, *formulas: Size) -> None:
        """Sizes are computed with arithmetic that wraps, so each formula is checked before its first use."""
        for formula in formulas:
            if isinstance(formula, int) and abs(formula) >= MAX_SAFE:
                raise Unsupported("a size does not fit in 64 bits")
            if formula not in self._fitting:
                for part in self.magnitudes.might_wrap(formula):
                    if part not in self._fitting:
                        self.check(fits(part), Cause.LIMIT, "a size does not fit in 64 bits")
                        self._fitting.add(part)
                self._fitting.add(formula)

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Step]]:
        """Record the steps of an inner block. What was computed outside it is loaded there, never computed again."""
        outer, self.steps = (self.steps, self.place, set(self._fitting)), []
        self.forget_formulas()
        try:
            yield self.steps
        finally:
            self.steps, self.place, self._fitting = outer
            self.forget_formulas()

    def forget_formulas(self) -> None:
        self._twins = {}
        self._formulas = {storage: f for storage, f in self._formulas.items() if storage.home is Home.FROZEN}

    @property
    def _compute(self) -> Compute:
        if not self.steps or not isinstance(self.steps[-1], Compute):
            self.steps.append(Compute())
        last = self.steps[-1]
        assert isinstance(last, Compute)
        return last

    def add_nest(self, nest: Nest) -> None:
        if all(loop.extent != 0 for loop in nest.loops):
            nest.span = self.place.span
            self._compute.nests.append(nest)

    def read(self, x: View, index: Index) -> Expr:
        formula = self._formulas.get(x.storage) if x.is_exact else None
        return formula(tuple(x.locate(index))) if formula else expressions.load(x.storage, x.address(index))

    def add_twin(self, x: View, source: View) -> None:
        """`x` has the values of `source` for now. If every reader takes that instead, `x` is never stored."""
        are_own = x.storage.home is Home.TEMPORARY and source.storage.home is Home.TEMPORARY
        is_copy = (x.shape, x.dtype) == (source.shape, source.dtype)
        if are_own and is_copy and x.storage is not source.storage and x.strides != source.strides:
            self._twins[x] = source

    def as_computed(self, x: View) -> View:
        """The same values, for a reader that does not mind where they lie."""
        if x in self._twins:
            return self._twins[x]
        twin = self._twins.get(views.whole(x.storage))
        return twin.mapped(x.shape, x.locate) if twin and x.is_exact else x

    def pick(self, x: View, places: Sequence[Size | Expr], is_rare: bool) -> Expr:
        """An element at places that the data may choose. If few are picked, only those need be computed."""
        chosen = {index_symbol("g", dim): place for dim, place in enumerate(places) if isinstance(place, Expr)}
        index = [as_size(index_symbol("g", dim)) if isinstance(p, Expr) else p for dim, p in enumerate(places)]
        found = self.read(x, index) if is_rare else expressions.load(x.storage, x.address(index))

        def moved(formula: Any) -> tuple[Size, Expr]:
            steps = [place * of_size(stride_along(formula, s)) for s, place in chosen.items() if s in formula.symbols]
            return sizes.substitute(formula, dict.fromkeys(chosen, 0)), functools.reduce(operator.add, steps)

        replacements = {}
        for expr in expressions.walk([found]):
            if expr.op == "size" and not expr.symbols.isdisjoint(chosen):
                rest, offset = moved(expr.data)
                replacements[expr] = of_size(rest) + offset
            elif expr.op == "load" and not expr.symbols.isdisjoint(chosen):
                replacements[expr] = expressions.load_part(expr.data.storage, *moved(expr.data.address))
        return expressions.replace([found], replacements)[0]

    def order_like(self, shape: Sequence[Size], *operands: View) -> list[int]:
        """The dimensions, outermost first, as the operands lay them out. The first operand with an opinion wins."""
        examples = [(self.examples_of(x.shape), self.examples_of(x.strides)) for x in operands]
        return list(stride_order(self.examples_of(shape), *examples))

    def image_order(self, x: View) -> list[int] | None:
        """Channels last, if `x` has them there. What is made from an image keeps that order."""
        order, kept = views.channels_last(len(x.shape)), [dim for dim, size in enumerate(x.shape) if size != 1]
        have, want = ([dim for dim in each if dim in kept] for each in (self.order_like(x.shape, x), order))
        return order if have == want != kept else None

    def allocate(self, dtype: DType, shape: Sequence[Size], order: Sequence[int] | None = None) -> View:
        if not (dtypes.is_machine_number(dtype) or quantization_of(dtype)):
            raise Unsupported(f"native code has no {dtype}")
        if self.place.node:  # an exit only copies tensors that exist
            self.check_fits(*shape, sizes.product(shape))
        storage = Storage(dtype, tuple(shape), dense_strides(shape, order))
        self._compute.fresh.append(storage)
        self.aliasing.born(storage)
        return views.whole(storage)

    def loops_over(
        self, shape: Sequence[Size], order: Sequence[int] | None = None, name: str = "i"
    ) -> tuple[list[Loop], Index]:
        loops: list[Loop] = []
        index: list[Size] = [0] * len(shape)
        for dim in range(len(shape)) if order is None else order:
            if shape[dim] != 1:
                loops.append(Loop(index_symbol(name, len(loops)), shape[dim]))
                index[dim] = as_size(loops[-1].index)
        return loops, tuple(index)

    def fill(
        self,
        target: View,
        formula: Formula,
        checks: Sequence[Check] = (),
        order: Sequence[int] | None = None,
        inner: Sequence[Loop] = (),
    ) -> Expr:
        """Add a nest that computes each element of `target`. Running the formula may add to `checks`."""
        loops, index = self.loops_over(target.shape, order or self.order_like(target.shape, target))
        value = expressions.cast(formula(index), target.dtype)
        store = Store(Access(target.storage, target.address(index)), value)
        self.add_nest((Reduction if inner else Map)(loops, [store], list(inner), list(checks)))
        return value

    def compute(
        self,
        dtype: DType,
        shape: Sequence[Size],
        formula: Formula,
        order: Sequence[int] | None = None,
        checks: Sequence[Check] = (),
    ) -> View:
        """A new tensor. Its nest is dropped later if every reader takes its formula instead."""
        result = self.allocate(dtype, shape, order)
        remembered = functools.cache(lambda index: expressions.cast(formula(index), dtype))
        value = self.fill(result, remembered, checks)
        is_worthwhile = self.times_read <= 1 or self._is_cheap(value, result)
        if is_worthwhile and value.depth < _MAX_DEPTH and not checks:
            # The operands' formulas may be forgotten by the time of the next read, but then so is this one.
            self._formulas[result.storage] = remembered
        return result

    def _is_cheap(self, value: Expr, result: View) -> bool:
        """Arithmetic that a whole row shares counts for its share alone."""
        loops = self.loops_over(result.shape, self.order_like(result.shape, result))[0]

        def cost(part: Expr) -> float:
            sharing = sizes.product(loop.extent for loop in loops if loop.index not in part.symbols)
            return 1 if part.op == "load" else expressions.own_cost(part) / max(self.example(sharing), 1)

        cheap = self.costs.recomputed_instructions
        return value.depth <= cheap + 1 and sum(map(cost, expressions.walk([value]))) <= cheap

    def copy(self, x: View, order: Sequence[int] | None = None, dtype: DType | None = None) -> View:
        return self.compute(x.dtype if dtype is None else dtype, x.shape, lambda index: self.read(x, index), order)

    def perhaps_shared(self, x: View, copy: View) -> None:
        self.aliasing.copied(x.storage, copy.storage)

    def check_writable(self, target: View) -> None:
        shared = any(stride == 0 and size != 1 for size, stride in zip(target.shape, target.strides))
        if target.storage.home is Home.FROZEN or (shared and 0 not in target.shape) or target.may_overlap:
            raise Unsupported("it writes to a tensor that is read-only or whose elements share memory")

    def note_write(self, storage: Storage) -> None:
        self.aliasing.written(storage)
        kept = {copy: twin for copy, twin in self._twins.items() if storage not in (copy.storage, twin.storage)}
        self.forget_formulas()
        self._twins = kept

    def write(self, target: View, source: View) -> None:
        """The script's own write, to memory that has a value already."""
        self.check_writable(target)
        storage = target.storage
        index = self.loops_over(target.shape, self.order_like(target.shape, target))[1]
        if source.storage is storage and source.address(index) == target.address(index):
            return  # `x[1:] += y` ends by assigning the view to itself
        source = self.overwrite(target, source)
        self.note_write(storage)
        self.add_twin(target, source)

    def overwrite(self, target: View, source: View) -> View:
        """A source that is computed from other elements of the same storage is saved first. Gives what was read."""
        storage, index = target.storage, self.loops_over(target.shape, self.order_like(target.shape, target))[1]
        loads = [each for each in expressions.walk([self.read(source, index)]) if each.op == "load"]
        own = set(expressions.parts(expressions.load(storage, target.address(index))))
        if any(each.data.storage is storage and each not in own for each in loads):
            saved = self.allocate(source.dtype, source.shape)
            self.fill(saved, functools.partial(self.read, source))
            source = saved
        self.fill(target, functools.partial(self.read, source))
        return source

    def constant(self, array: Any, frozen: bool) -> View:
        if not dtypes.is_machine_number(array.dtype) or not array.dtype.isnative or not array.flags.aligned:
            raise Unsupported(f"native code cannot read this array of {array.dtype}")
        if id(array) in self._constants:
            return self._constants[id(array)]
        strides = tuple(stride // array.itemsize for stride in array.strides)
        storage = Storage(array.dtype, array.shape, strides, Home.FROZEN if frozen else Home.SHARED, array)
        if frozen and 0 < array.size <= 64 and array.tobytes() == array.flat[0].tobytes() * array.size:
            self._formulas[storage] = lambda _: expressions.constant(array.flat[0].item(), array.dtype)
        return self._constants.setdefault(id(array), views.whole(storage))

    def number(self, value: Any, dtype: DType) -> Expr:
        """One of Python's numbers as an element."""
        if isinstance(value, sizes.Sym):
            value = of_size(value)
        if not isinstance(value, Expr):
            return expressions.constant(value, dtype)
        if value.dtype.kind == "c" != dtype.kind:
            raise Unsupported("a complex number stands where a real one is needed")
        is_rounded_twice = dtypes.is_inexact(dtype) and value.dtype.kind != "c"
        return expressions.cast(expressions.cast(value, dtypes.FLOAT64) if is_rounded_twice else value, dtype)
