"""The steps of a plan, which run one after another on the host's own thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from attrs import Factory, define

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.plan.checks import Check
from opscript.codegen.native.plan.nests import Loop, Nest, Store
from opscript.codegen.native.plan.storage import Storage
from opscript.codegen.native.plan.values import ArrayResult, Result, leaves, storages_in
from opscript.ir import Node
from opscript.types.sizes import Size, Symbol


@define(eq=False)
class Compute:
    """Nests in order. The target decides how they run."""

    nests: list[Nest] = Factory(list)
    fresh: list[Storage] = Factory(list)  # these begin to exist here
    is_rare: bool = False  # nothing is worth making ahead for it


class Let(NamedTuple):
    """The only step that sets its symbol, so it may move to wherever its operands are known."""

    symbol: Symbol
    value: Expr


class Assign(NamedTuple):
    """All the values are computed before any is assigned."""

    values: dict[Symbol, Expr]


class Put(NamedTuple):
    store: Store


class Grow(NamedTuple):
    storage: Storage
    elements: Size


class Move(NamedTuple):
    """`target` takes over the contents of `source`."""

    target: Storage
    source: Storage


class Borrow(NamedTuple):
    """`item` becomes the memory of one of the arrays in a list that the caller has."""

    item: Storage
    source: Storage
    position: Size


@define(eq=False)
class Foreign:
    """A call of a kernel in C. Its tensors are contiguous, and a number that it returns is a variable."""

    node: Node
    address: int
    arguments: list[ArrayResult | Expr | None]
    results: list[ArrayResult | Expr]
    is_pure: bool


class Label:
    __slots__ = ()


class Jump(NamedTuple):
    label: Label


class Return(NamedTuple):
    value: Result


@define(eq=False)
class Branch:
    condition: Expr
    then: list[Step]
    otherwise: list[Step]


@define(eq=False)
class Scope:
    """Steps that may jump to `end`, or if they are a loop, to `again`."""

    steps: list[Step]
    end: Label
    again: Label | None = None
    counter: Loop | None = None  # its index counts the passes from 0, and its extent is computed before the first


Step: TypeAlias = Compute | Foreign | Let | Assign | Check | Put | Grow | Move | Borrow | Jump | Return | Branch | Scope


def bodies(step: Step) -> list[list[Step]]:
    return [step.then, step.otherwise] if isinstance(step, Branch) else [step.steps] if isinstance(step, Scope) else []


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies(step):
            yield from all_steps(body)


def scalar_roots(step: Step) -> list[Expr]:
    match step:
        case Assign(values):
            return list(values.values())
        case Let(_, value) | Check(value) | Branch(value) | Put(Store(_, value)):
            return [value]
        case Foreign():
            return [each for each in step.arguments if isinstance(each, Expr)]
        case Return(result):
            return [leaf for leaf in leaves(result) if isinstance(leaf, Expr)]
    return []


def touched(step: Step) -> set[Storage]:
    """The storages that a step other than `Compute` needs."""
    found = {expr.data.storage for expr in expressions.walk(scalar_roots(step)) if expr.op == "load"}
    match step:
        case Put(Store(Access(storage))) | Grow(storage):
            found.add(storage)
        case Check(_, failure):
            found.update(failure.storages())
        case Foreign():
            found.update(each.storage for each in (*step.arguments, *step.results) if isinstance(each, ArrayResult))
        case Move(target, source) | Borrow(target, source):
            found.update((target, source))
        case Return(value):
            found.update(storages_in(value))
    return found


class ListDestination(NamedTuple):
    items: Storage
    length: Symbol


class ArrayListDestination(NamedTuple):
    whole: Storage  # stands for the list itself
    length: Symbol
    items: list[Storage]  # one for each place where the plan borrows an item and uses its elements


class ComplexDestination(NamedTuple):
    real: Symbol
    imag: Symbol


Destination: TypeAlias = Storage | Symbol | ComplexDestination | ListDestination | ArrayListDestination


@define
class Plan:
    steps: list[Step]
    arguments: list[Destination]  # for each leaf of the signature
    guards: list[Expr]  # conditions on the arguments, under which this plan applies
    example: Callable[[Size], int]  # a size's likely value
    inputs: frozenset[Symbol]  # the symbols that the arguments fix
    formulas: dict[Symbol, Size] = Factory(dict)  # of the ints that keep one value wherever they can be read

    def computes(self) -> list[Compute]:
        return [step for step in all_steps(self.steps) if isinstance(step, Compute)]
