"""Pointwise operators that the dialect lacks, or that backends seldom lower, written out from their formulas."""

from __future__ import annotations

import functools
import itertools
import operator as python_operators
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opscript.codegen.mlir.dialect import COMPARISONS, FUNCTIONS, USUAL_POINTWISE
from opscript.codegen.mlir.text import Known, Operand, TextWriter
from opscript.ops.core.math import cast_number
from opscript.ops.core.operator import Operator
from opscript.ops.core.pointwise import Role
from opscript.ops.core.staged import StagedNumber, StagedTensor
from opscript.types import BOOL, FLOAT, INT, TensorType, Type, dtypes
from opscript.types.dtypes import DType


class _Unavailable(Exception):
    pass


def _binary(name: str) -> Callable[[Elements, Term], Elements]:
    return lambda self, other: self.math.binary(name, self, other)


def _both_ways(name: str) -> tuple[Callable[[Elements, Term], Elements], Callable[[Elements, Term], Elements]]:
    return _binary(name), lambda self, other: self.math.binary(name, other, self)


class Elements:
    """A tensor, as a formula sees it."""

    __array_ufunc__ = None  # a NumPy scalar on the left leaves the operation to us

    def __init__(self, math: DialectMath, operand: Operand, number: float | None = None) -> None:
        assert isinstance(operand.type, TensorType) and operand.type.dtype is not None
        self.math, self.operand, self.number = math, operand, number
        self.dtype: DType = operand.type.dtype
        self.shape = operand.type.shape or ()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __neg__(self) -> Elements:
        return self.math.apply("neg", self)

    def __invert__(self) -> Elements:
        return self.math.apply("logical_not" if self.dtype == dtypes.BOOL else "bitwise_not", self)


Term: TypeAlias = Elements | float


class DialectMath:
    """The `Math` of a formula, which adds an operation for each step."""

    def __init__(self, out: TextWriter) -> None:
        self.out = out

    def apply(self, name: str, *values: Term, dtype: DType | None = None, options: Sequence[Known] = ()) -> Elements:
        # The last tensor sets the dtype of the numbers: in `where`, the first is the condition.
        last = next(value for value in reversed(values) if isinstance(value, Elements))
        tensors = [value if isinstance(value, Elements) else self.constant(value, last.dtype) for value in values]
        columns = itertools.zip_longest(*(reversed(each.shape) for each in tensors), fillvalue=1)
        shape = tuple(map(_broadcast, columns))[::-1]
        result = TensorType(last.dtype if dtype is None else dtype, shape)
        return Elements(
            self, self.out.call(f"aten.{name}", *(each.operand for each in tensors), *options, result=result)
        )

    def binary(self, name: str, x: Term, y: Term) -> Elements:
        left, right = _number(x), _number(y)
        if name in COMPARISONS and left is not None and right is not None:
            return self.constant(bool(getattr(python_operators, name)(left, right)), dtypes.BOOL)
        dtype = dtypes.BOOL if name in COMPARISONS else None
        return self.apply(f"{name}.Tensor", x, y, dtype=dtype, options=[1] * (name in ("add", "sub")))

    def known(self, x: Term, number: float) -> bool:
        return bool(_number(x) == number)

    def constant(self, number: float, dtype: DType) -> Elements:
        with np.errstate(all="ignore"):
            array = np.asarray(cast_number(number, dtype))
        return Elements(self, self.out.constant(array), None if array.dtype.kind == "c" else array.item())

    def tensor(self, value: Known, dtype: DType) -> Elements:
        """A tensor or a number, constant or not, as a tensor of this dtype."""
        if isinstance(value, bool | int | float):
            return self.constant(value, dtype)
        operand = self.out.operand(value)
        if operand.type in (BOOL, INT, FLOAT):
            operand = self.out.convert(operand, INT) if operand.type is BOOL else operand
            wide = TensorType(dtypes.FLOAT64 if operand.type is FLOAT else dtypes.INT64, ())
            operand = self.out.call("prim.NumToTensor.Scalar", operand, result=wide)
        return self.cast(Elements(self, operand), dtype)

    def cast(self, x: Elements, dtype: DType) -> Elements:
        return x if x.dtype == dtype else self.apply("to.dtype", x, dtype=dtype, options=[dtype, False, False, None])

    def where(self, condition: Elements, x: Term, y: Term) -> Elements:
        return self.apply("where.self", self.cast(condition, dtypes.BOOL), x, y)

    def multiply_add(self, x: Elements, y: Term, z: Term) -> Elements:
        return x * y + z

    def require(self, holds: Elements, message: str) -> None:
        if not holds.number:
            everywhere = self.out.call("aten.all", holds.operand, result=TensorType(dtypes.BOOL, ()))
            self.out.check(self.out.call("aten.Bool.Tensor", everywhere, result=BOOL), message)

    def checked(self, x: Elements, holds: Elements, message: str) -> Elements:
        """A wrong element becomes 1, since a backend may run ahead of the check."""
        self.require(holds, message)
        return x if holds.number else self.where(holds, x, 1)

    def copysign(self, x: Elements, sign: Elements) -> Elements:
        """The reciprocal tells -0.0 from 0.0. A NaN counts as positive."""
        size = self.abs(x)
        return self.where((sign < 0) | (1 / sign < 0), -size, size)

    def hypot(self, x: Elements, y: Elements) -> Elements:
        """Scaled by the longer side, so that no square overflows."""
        sides = self.abs(x), self.abs(y)
        longer, shorter = self.maximum(*sides), self.minimum(*sides)
        ratio = self.where(longer == 0, longer, shorter / longer)
        return self.where(self.isinf(x) | self.isinf(y), np.inf, longer * self.sqrt(1 + ratio * ratio))

    def exp2(self, x: Elements) -> Elements:
        return self.apply(FUNCTIONS["power"], 2, x)

    def isinf(self, x: Elements) -> Elements:
        return (
            self.binary("eq", self.apply("abs", x), np.inf) if dtypes.is_floating(x.dtype) else self.binary("ne", x, x)
        )

    def isfinite(self, x: Elements) -> Elements:
        return self.abs(x) < np.inf if dtypes.is_floating(x.dtype) else ~self.isinf(x) & (x == x)

    def __getattr__(self, name: str) -> Callable[..., Elements]:
        if name not in FUNCTIONS:
            raise _Unavailable
        return functools.partial(self.apply, FUNCTIONS[name])


def _number(term: Term) -> float | None:
    return term.number if isinstance(term, Elements) else term


def _broadcast(sizes: Sequence[object]) -> int | None:
    fixed = {size for size in sizes if isinstance(size, int)} - {1}
    return fixed.pop() if fixed else 1 if all(size == 1 for size in sizes) else None


def _stand_in(value: Known) -> object:
    if not isinstance(value, Operand):
        return value
    return (StagedTensor if isinstance(value.type, TensorType) else StagedNumber)(None, value.type)


def trace(out: TextWriter, operator: Operator, arguments: Sequence[Known], result: Type) -> Operand | None:
    """Write the operator out. None if it is to be printed under its own name."""
    family, math, mark = operator.pointwise, DialectMath(out), len(out.lines)
    assert family is not None
    stand_ins = list(map(_stand_in, arguments))
    common, arithmetic, dtype = family.dtypes(stand_ins)
    # Backends differ on promotion, so only operands that need none are left to them.
    tensors = [x for role, x in zip(family.roles, stand_ins) if role is Role.OPERAND and hasattr(x, "dtype")]
    is_uniform = common != dtypes.BOOL and all(tensor.dtype == common for tensor in tensors)
    may_fail = operator.name == "aten::pow" and not dtypes.is_inexact(common)
    if is_uniform and not may_fail and operator.full_name.removeprefix("aten::") in USUAL_POINTWISE:
        return None

    def enter(role: Role, value: Known) -> object:
        if role is Role.OPTION or value is None:
            return value
        if role is Role.MASK:
            return math.tensor(value, dtypes.BOOL)
        return math.cast(math.tensor(value, common if hasattr(_stand_in(value), "dtype") else arithmetic), arithmetic)

    try:
        if any(role is Role.OPTION and isinstance(value, Operand) for role, value in zip(family.roles, arguments)):
            raise _Unavailable
        found = family.formula(math, *map(enter, family.roles, arguments))
    except _Unavailable:
        del out.lines[mark:]
        return None
    return out.convert(math.cast(found, dtype).operand, result)
