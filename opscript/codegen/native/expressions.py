"""Scalar expressions: what a loop nest computes at one index, and what a script computes on numbers.

Expressions are interned, so equal ones are one object, and sharing needs no pass of its own.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from opscript.ops.core.math import cast_number
from opscript.types import dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Symbol

if TYPE_CHECKING:
    from opscript.codegen.native.plan import Storage
    from opscript.ir import Node

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COSTS = {
    "const": 0,
    "variable": 0,
    "carried": 0,
    "bitcast": 0,
    "div": 3,
    "quotient": 20,
    "rest": 20,
    "power": 30,
    "libm": 200,
}


class Unsupported(Exception):
    """This has no native form, so it stays in Python."""


class Refused(Exception):
    """A node, or with None the graph as a whole, has to stay in Python."""

    def __init__(self, node: Node | None, reason: str) -> None:
        self.node, self.reason = node, reason


class Access(NamedTuple):
    storage: Storage
    address: Size  # in elements; a complex number is two


class ComplexPart(NamedTuple):
    """Names the real (0) or the imaginary (1) part of what a complex function of libm gives."""

    function: str
    position: int


class Expr:
    """`data` is a constant's value, a variable's Symbol, a Size, an Access, or the name of a function or reduction."""

    __slots__ = ("__weakref__", "args", "data", "depth", "dtype", "op", "symbols")
    __array_ufunc__ = None
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    data: Any
    symbols: frozenset[Symbol]
    depth: int
    _interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()

    def __new__(cls, op: str, dtype: DType, *args: Expr, data: Any = None) -> Expr:
        key = (op, dtype, *map(id, args), repr(data) if op == "const" else data)
        if (found := cls._interned.get(key)) is None:
            found = cls._interned[key] = object.__new__(cls)
            found.op, found.dtype, found.args, found.data = op, dtype, args, data
            own = sizes.symbols(data.address if op == "load" else data) if op in ("load", "size") else frozenset()
            found.symbols = own.union([data] * (op == "variable"), *(arg.symbols for arg in args))
            found.depth = 1 + max((arg.depth for arg in args), default=0)
        return found

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, [self.data] * (self.data is not None) + list(self.args)))})"

    def __bool__(self) -> bool:
        raise Unsupported("its formula branches on a value")

    def __neg__(self) -> Expr:
        return pair(*(-part for part in self.args)) if self.op == "complex" else Expr("neg", self.dtype, self)

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype.kind == "b" else -1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"its formula uses .{name}")

    def _operator(op: str, is_reflected: bool = False) -> Callable[[Expr, object], Expr]:  # type: ignore[misc]
        return lambda self, other: binary(op, other, self) if is_reflected else binary(op, self, other)

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_operator, ("add", "sub", "mul", "div"), [True] * 4)
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("and", "or", "xor", "lshift", "rshift"))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS)  # type: ignore[assignment]


def constant(number: Any, dtype: DType) -> Expr:
    if not dtypes.is_machine_number(dtype) or (isinstance(number, complex) and dtype.kind != "c"):
        raise Unsupported(f"native code has no {type(number).__name__} of {dtype}")
    if dtype.kind == "c":
        return pair(*(constant(part, dtypes.to_real(dtype)) for part in (number.real, number.imag)))
    return Expr("const", dtype, data=cast_number(number, dtype).item())


def variable(symbol: Symbol, dtype: DType) -> Expr:
    return Expr("variable", dtype, data=symbol)


def pair(*both: Expr) -> Expr:
    """A complex number. Arithmetic takes it apart at once, so that a plan has only real numbers."""
    return Expr("complex", dtypes.to_complex(both[0].dtype), *both)


def parts(value: Expr) -> tuple[Expr, ...]:
    """The two of a complex number, or a real one alone."""
    if value.op != "complex" and value.dtype.kind == "c":
        raise Unsupported(f"native code has no {value.data or value.op} of complex numbers")
    return value.args if value.op == "complex" else (value,)


def of_size(size: Size) -> Expr:
    return constant(size, dtypes.INT64) if isinstance(size, int) else Expr("size", dtypes.INT64, data=size)


def load(storage: Storage, address: Size, indirect: Expr | None = None) -> Expr:
    """The element at `address`, plus `indirect` where the data chooses the place."""
    if storage.dtype.kind != "c":
        return load_part(storage, address, *([] if indirect is None else [indirect]))
    offset = [] if indirect is None else [indirect * 2]
    return pair(*(load_part(storage, 2 * address + at, *offset) for at in (0, 1)))


def load_part(storage: Storage, address: Size, *indirect: Expr) -> Expr:
    """The real number at an address that is counted as an `Access` counts it."""
    return Expr("load", storage.element, *indirect, data=Access(storage, address))


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype.kind == "c":
        real = dtypes.to_real(dtype)
        return pair(*(cast(part, real) for part in (*parts(value), constant(0, real))[:2]))
    if value.dtype.kind == "c":
        return value != 0 if dtype.kind == "b" else cast(parts(value)[0], dtype)
    if value.op == "const" and (value.dtype.kind != "f" or dtype.kind in "fb"):
        return constant(value.data, dtype)
    return value != 0 if dtype.kind == "b" else Expr("cast", dtype, value)


def alike(*operands: object) -> list[Expr]:
    """Operands as expressions of one dtype. Python's numbers take that of the others."""
    found = [each.dtype for each in operands if isinstance(each, Expr)]
    dtype = found[0]
    for other in found[1:]:
        dtype = dtypes.promote(dtype, other)
    if dtype.kind not in "fc" and any(isinstance(each, float) for each in operands):
        raise Unsupported("its formula mixes integers and floats")
    return [cast(each, dtype) if isinstance(each, Expr) else constant(each, dtype) for each in operands]


def binary(op: str, left: object, right: object) -> Expr:
    left, right = alike(left, right)
    if left.dtype.kind == "c":
        return _complex_binary(op, *parts(left), *parts(right))
    if op in _COMPARISONS and left.op == right.op == "const":
        return constant(getattr(operator, op)(left.data, right.data), dtypes.BOOL)
    if left.dtype.kind == "b":
        op = {"add": "or", "mul": "and"}.get(op, op)
    if op == "div" and left.dtype.kind != "f":
        raise Unsupported("its formula divides integers")
    if op == "div" and right.op == "const" and abs(right.data) in _POWERS_OF_TWO:
        return binary("mul", left, 1 / right.data)
    return Expr(op, dtypes.BOOL if op in _COMPARISONS else left.dtype, left, right)


def _complex_binary(op: str, *operands: Expr) -> Expr:
    """By NumPy's steps."""
    a, b, c, d = operands
    match op:
        case "add" | "sub":
            return pair(binary(op, a, c), binary(op, b, d))
        case "eq" | "ne":
            return binary("and" if op == "eq" else "or", binary(op, a, c), binary(op, b, d))
        case "mul":
            return pair(call("intrinsic", "fmuladd", a, c, -(b * d)), call("intrinsic", "fmuladd", a, d, b * c))
        case "div":
            is_wide = call("intrinsic", "fabs", c) >= call("intrinsic", "fabs", d)
            larger, smaller = select(is_wide, c, d), select(is_wide, d, c)
            ratio, is_zero = smaller / larger, (c == 0) & (d == 0)
            scale = 1 / (larger + smaller * ratio)
            real, imag = select(is_wide, a + b * ratio, a * ratio + b), select(is_wide, b - a * ratio, b * ratio - a)
            return pair(select(is_zero, a * math.inf, real * scale), select(is_zero, b * math.inf, imag * scale))
    raise Unsupported(f"native code has no {op} of complex numbers")


_POWERS_OF_TWO = {2.0**power for power in range(-14, 15)}  # their reciprocals are exact in every float dtype


def select(condition: Any, then: Any, otherwise: Any) -> Expr:
    then, otherwise = alike(then, otherwise)
    if not isinstance(condition, Expr) or condition.op == "const":
        return then if getattr(condition, "data", condition) else otherwise  # type: ignore[no-any-return]
    if then.dtype.kind == "c":
        return pair(*(select(condition, *sides) for sides in zip(parts(then), parts(otherwise))))
    return Expr("select", then.dtype, cast(condition, dtypes.BOOL), then, otherwise)


def call(op: str, name: str, *operands: object) -> Expr:
    """An LLVM "intrinsic", or a "libm" function, which a vector calls one lane at a time."""
    values = alike(*operands)
    if values[0].dtype.kind == "c":
        raise Unsupported(f"native code has no {name} of complex numbers")
    return Expr(op, values[0].dtype, *values, data=name)


def walk(roots: Iterable[Expr], into: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each expression under the roots once, after its arguments."""
    seen: set[Expr] = set()
    parents, pending = list[Expr](), [iter(list(roots))]
    while pending:
        for expr in pending[-1]:
            if expr not in seen:
                seen.add(expr)
                if (into is None or into(expr)) and expr.args:
                    parents.append(expr)
                    pending.append(iter(expr.args))
                    break
                yield expr
        else:
            pending.pop()
            if parents:
                yield parents.pop()


def has_position(reduction: Expr) -> bool:
    """Whether a reduction gives where its best item is."""
    return reduction.data in ("argmax", "argmin")


def own_cost(expr: Expr) -> int:
    return _COSTS.get(expr.op, 1)


def cost(roots: Iterable[Expr]) -> int:
    """Roughly the instructions that computing them takes."""
    return sum(map(own_cost, walk(roots)))


def replace(roots: list[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    done = dict(replacements)
    for expr in walk(roots, lambda each: each not in replacements):
        if expr not in done:
            done[expr] = Expr(expr.op, expr.dtype, *(done[arg] for arg in expr.args), data=expr.data)
    return [done[root] for root in roots]


def rewrite(roots: list[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """`change` sees each expression after its arguments have changed."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots):
        args = [done[arg] for arg in expr.args]
        is_same = all(map(operator.is_, args, expr.args))
        done[expr] = change(expr if is_same else Expr(expr.op, expr.dtype, *args, data=expr.data))
    return [done[root] for root in roots]


def with_accesses(roots: list[Expr], change: Callable[[Access], Access]) -> list[Expr]:
    return rewrite(roots, lambda expr: load_part(*change(expr.data), *expr.args) if expr.op == "load" else expr)


def with_sizes(roots: list[Expr], change: Callable[[Size], Size]) -> list[Expr]:
    """The roots, with each size and address changed."""

    def changed(expr: Expr) -> Expr:
        if expr.op == "load":
            return load_part(expr.data.storage, change(expr.data.address), *expr.args)
        return of_size(change(expr.data)) if expr.op == "size" else expr

    return rewrite(roots, changed)


def substitute(roots: list[Expr], values: Mapping[Symbol, Size]) -> list[Expr]:
    """The roots, with other formulas in place of some symbols."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots, lambda each: not each.symbols.isdisjoint(values)):
        if expr.symbols.isdisjoint(values):
            done[expr] = expr
        elif expr.op == "size":
            done[expr] = of_size(sizes.substitute(expr.data, values))
        else:
            data = expr.data
            if expr.op == "load":
                data = Access(data.storage, sizes.substitute(data.address, values))
            done[expr] = Expr(expr.op, expr.dtype, *(done[arg] for arg in expr.args), data=data)
    return [done[root] for root in roots]
