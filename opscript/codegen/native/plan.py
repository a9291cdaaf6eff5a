"""The plan of a native function: memory, loop nests over it, and the scalar code and control flow around them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from attrs import Factory, define, evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.types import sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol

MAX_TOP = 128


class Home(Enum):
    ARGUMENT = auto()
    SHARED = auto()  # a constant that its owner may change between calls
    FROZEN = auto()  # a constant that never changes, or something computed once from such
    TEMPORARY = auto()
    MERGED = auto()  # receives a different tensor on each path into a block
    LIST = auto()  # the items of a list, one after another; it grows
    RESULT = auto()  # a temporary that the caller gets, so it is a NumPy array


@define(eq=False, repr=False)
class Storage:
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # in elements
    home: Home = Home.TEMPORARY
    array: Any = None  # a constant's
    is_written: bool = False  # by the script, after it was made
    serial: int = Factory(itertools.count().__next__)  # an order that is the same in every run

    def __repr__(self) -> str:
        return f"{self.home.name.lower()}{self.serial}"

    @property
    def count(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_external(self) -> bool:
        return self.home in (Home.ARGUMENT, Home.SHARED)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides of an array with no gaps, whose dimensions run in `order`, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


class Loop(NamedTuple):
    index: Symbol  # type: ignore[assignment]
    extent: Size


@functools.cache
def index_symbol(name: str, position: int) -> Symbol:
    """Loops at one position share their symbol, so that equal nests have equal expressions."""
    return Symbol(f"${name}{position}")


def as_size(symbol: Symbol) -> Size:
    return sizes.symbol(*symbol)


def stride_along(address: Size, index: Symbol) -> Size:
    """How far an address moves for a step of an index. Within a panel (`i // n`, `i % n`), the panel stays put."""
    found: dict[sizes.Monomial, int] = {}
    for monomial, factor in sizes.terms(address).items():
        for position, atom in enumerate(monomial):
            if atom == index or (atom.name == "mod" and index in sizes.symbols(atom[1])):  # type: ignore[arg-type]
                found[monomial[:position] + monomial[position + 1 :]] = factor
    return sizes.from_terms(found)


def panels_along(address: Size, index: Symbol) -> tuple[Size, Size] | None:
    """If an index is cut into panels: their width, and how far the address moves from one to the next."""
    terms = sizes.terms(address)
    for atom in (atom for monomial in terms for atom in monomial):
        if isinstance(atom, sizes.Apply) and atom.name == "floordiv" and atom.left == as_size(index):
            rest = {tuple(a for a in m if a != atom): factor for m, factor in terms.items() if atom in m}
            return atom.right, sizes.from_terms(rest)
    return None


class Store(NamedTuple):
    target: Access
    value: Expr


class Blocking(NamedTuple):
    """How a nest fills the registers: `unroll` vectors along one loop, for each of `rows` indices of another."""

    vector: Symbol | None = None
    lanes: int = 1
    unroll: int = 1
    jam: Symbol | None = None
    rows: int = 1

    def step(self, index: Symbol) -> int:
        return self.lanes * self.unroll if index == self.vector else self.rows if index == self.jam else 1


@define(eq=False)
class Nest:
    """For each index of `loops`: run the reductions in the stored values over `inner`, then store."""

    loops: list[Loop]
    stores: list[Store]
    inner: list[Loop] = Factory(list)
    conditions: list[Expr] = Factory(list)  # if one fails at any index, the call goes to Python
    is_scan: bool = False  # store at each step of `inner`, the reduction so far
    top: Size = 0  # store this many of the best items of `inner`, in order
    blocking: Blocking = Blocking()

    @property
    def roots(self) -> list[Expr]:
        return [*(store.value for store in self.stores), *self.conditions]

    @property
    def placement(self) -> Expr | None:
        """For a nest that stores where the data say: the offset. Its passes may meet, so they run in order."""
        return next((value.args[1] for _, value in self.stores if value.op == "placed"), None)

    def loads(self) -> list[Expr]:
        return [expr for expr in expressions.walk(self.roots) if expr.op == "load"]

    def reads(self) -> set[Storage]:
        return {expr.data.storage for expr in self.loads()}

    def writes(self) -> set[Storage]:
        return {store.target.storage for store in self.stores}

    def accesses(self) -> list[Access]:
        return [*(store.target for store in self.stores), *(expr.data for expr in self.loads())]

    def free_symbols(self) -> set[Symbol]:
        found = set().union(*(root.symbols for root in self.roots))
        found.update(*(sizes.symbols(store.target.address) for store in self.stores))
        found.update(*(sizes.symbols(loop.extent) for loop in (*self.loops, *self.inner)))
        return found - {loop.index for loop in (*self.loops, *self.inner)}

    def with_roots(self, roots: Sequence[Expr]) -> Nest:
        stores = [Store(store.target, root) for store, root in zip(self.stores, roots)]
        return evolve(self, stores=stores, conditions=list(roots[len(stores) :]))

    def reindexed(self, values: Mapping[Symbol, Size], loops: Sequence[Loop], inner: Sequence[Loop]) -> Nest:
        nest = self.with_roots(expressions.substitute(self.roots, values))
        nest.stores = [Store(Access(s, sizes.substitute(at, values)), value) for (s, at), value in nest.stores]
        nest.loops = list(loops)
        nest.inner = [Loop(index, sizes.substitute(extent, values)) for index, extent in inner]
        return nest


@define(eq=False)
class Group:
    """Nests that run tile by tile: each tile is a stretch of `loops[-1]`, at one index of the loops before."""

    nests: list[Nest]
    loops: list[Loop] = Factory(list)  # shared by all the nests; none if the work is too small to divide
    tile: Size = 1
    cycles: Size = 0  # an estimate for the whole
    private: dict[Storage, tuple[Size, ...]] = Factory(dict)  # needed only within a tile -> each loop's step in it
    scales: list[Size] = Factory(list)  # for each nest, the indices of its own loop that one of the tiled loop covers
    unjoined: list[Nest] = Factory(list)  # the nests before their loops were coalesced


@define(eq=False)
class Compute:
    """Nests in order. Scheduling turns them into groups."""

    nests: list[Nest] = Factory(list)
    groups: list[Group] = Factory(list)
    fresh: list[Storage] = Factory(list)  # these begin to exist here


class Assign(NamedTuple):
    """All the values are computed before any is assigned."""

    values: dict[Symbol, Expr]


class Check(NamedTuple):
    condition: Expr  # if it fails, the call goes to Python


class Put(NamedTuple):
    store: Store


class Grow(NamedTuple):
    storage: Storage
    elements: Size


class Move(NamedTuple):
    """`target` takes over the contents of `source`."""

    target: Storage
    source: Storage


@define(eq=False)
class Foreign:
    """A call of a kernel in C. Tensors are contiguous `ArrayResult`s; a number that it returns is a variable."""

    node: Any
    address: int
    arguments: list[Any]  # also expressions, lists of those, and None
    results: list[Any]
    is_pure: bool


class Label:
    __slots__ = ()


class Jump(NamedTuple):
    label: Label | None  # None hands the call to Python


class Return(NamedTuple):
    value: Any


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
    trips: Size | None = None


Step: TypeAlias = Compute | Foreign | Assign | Check | Put | Grow | Move | Jump | Return | Branch | Scope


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
        case Check(condition) | Branch(condition):
            return [condition]
        case Put(store):
            return [store.value]
        case Foreign():
            return [each for each in step.arguments if isinstance(each, Expr)]
        case Return(value):
            return [leaf for leaf in leaves(value) if isinstance(leaf, Expr)]
    return []


def touched(step: Step) -> set[Storage]:
    """The storages that a step other than `Compute` needs."""
    found = {expr.data.storage for expr in expressions.walk(scalar_roots(step)) if expr.op == "load"}
    match step:
        case Put(Store(Access(storage))) | Grow(storage):
            found.add(storage)
        case Foreign():
            found.update(each.storage for each in (*step.arguments, *step.results) if isinstance(each, ArrayResult))
        case Move(target, source):
            found.update((target, source))
        case Return(value):
            found.update(leaf.storage for leaf in leaves(value) if isinstance(leaf, ArrayResult | ListResult))
    return found


class ArrayResult(NamedTuple):
    storage: Storage
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


class ListResult(NamedTuple):
    """A list of numbers, or of new arrays, from the items in a storage."""

    storage: Storage
    length: Size
    item_shape: tuple[Size, ...] | None


class SequenceResult(NamedTuple):
    cls: type
    items: tuple[Any, ...]


class ObjectResult(NamedTuple):
    value: Any


def leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, SequenceResult):
        for item in result.items:
            yield from leaves(item)
    else:
        yield result


@define
class Plan:
    steps: list[Step]
    arguments: list[Any]  # for each leaf of the signature: its Storage, a Symbol, or a list's (Storage, Symbol)
    guards: list[Expr]  # conditions on the arguments, under which this plan applies
    example: Callable[[Size], int]  # a size's likely value
    inputs: frozenset[Symbol]  # the symbols that the arguments fix
    once: list[Nest] = Factory(list)  # these fill frozen storages before the first call
