"""Memory, and the formulas that address it."""

from __future__ import annotations

import functools
import itertools
from enum import Enum, auto

from attrs import Factory, define

from opscript.types import Array, dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol


class Home(Enum):
    ARGUMENT = auto()
    SHARED = auto()  # a constant that its owner may change between calls
    FROZEN = auto()  # a constant that never changes, or something computed once from such
    TEMPORARY = auto()
    MERGED = auto()  # receives a different tensor on each path into a block
    LIST = auto()  # the items of a list, one after another; it grows
    RESULT = auto()  # a temporary that the caller gets, so the host allocates it


@define(eq=False, repr=False)
class Storage:
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # in elements
    home: Home = Home.TEMPORARY
    array: Array | None = None  # a constant's
    is_written: bool = False  # by the script, after it was made
    serial: int = Factory(itertools.count().__next__)  # an order that is the same in every run

    def __repr__(self) -> str:
        return f"{self.home.name.lower()}{self.serial}"

    @property
    def count(self) -> Size:
        return sizes.product(self.shape)

    @property
    def element(self) -> DType:
        """What one load or store moves."""
        return dtypes.to_real(self.dtype)

    @property
    def parts(self) -> int:
        """The elements in one of its numbers."""
        return 2 if self.dtype.kind == "c" else 1

    @property
    def is_external(self) -> bool:
        return self.home in (Home.ARGUMENT, Home.SHARED)


@functools.cache
def index_symbol(name: str, position: int) -> Symbol:
    """Loops at one position share their symbol, so that equal nests have equal expressions."""
    return Symbol(f"${name}{position}")


@functools.lru_cache(maxsize=4096)
def as_size(symbol: Symbol) -> Size:
    return sizes.symbol(*symbol)


def sign_tested(atom: sizes.Atom) -> Size | None:
    """If an atom is 1 for a negative index and else 0, which is how such an index wraps: that index."""
    if isinstance(atom, sizes.Apply) and atom.name == "min" and 1 in atom[1:]:
        negated = unclamped(clamped := atom.left + atom.right - 1)
        return None if negated == clamped else -negated
    return None


def unclamped(size: Size) -> Size:
    """The `x` of `max(0, x)`, or else the size itself."""
    match list(sizes.terms(size).items()):
        case [((sizes.Apply("max", 0, other) | sizes.Apply("max", other, 0),), 1)]:
            return other
    return size


@functools.lru_cache(maxsize=4096)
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
