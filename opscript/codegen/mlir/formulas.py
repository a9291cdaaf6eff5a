"""Pointwise operators that the dialect lacks, or that backends seldom lower, written out from their formulas."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.codegen.mlir.text import Builder, Operand
from opscript.ops.core.math import cast_number
from opscript.ops.core.operator import Operator
from opscript.ops.core.pointwise import Role
from opscript.ops.core.staged import StagedNumber, StagedTensor
from opscript.types import BOOL, FLOAT, INT, TensorType, Type, dtypes
from opscript.types.dtypes import DType

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = ("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log2", "log10", "log1p", "sin", "sqrt", "tanh")

# The overloads that are printed as they are.
_IN_DIALECT = {
    *_UNARY,
    *("neg", "relu", "rsqrt", "sigmoid", "reciprocal", "gelu", "silu", "maximum", "minimum", "clamp", "where.self"),
    *("masked_fill.Scalar", "pow.Tensor_Scalar", "logical_not", "logical_and", "logical_or"),
    *(f"{name}.{other}" for name in ("add", "sub", "mul", "div", *_COMPARISONS) for other in ("Tensor", "Scalar")),
}
# A formula's functions, under their names in the dialect.
_FUNCTIONS = {
    **{name: name for name in (*_UNARY, "maximum", "minimum", "trunc", "tan", "sinh", "cosh", "floor_divide")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"rint": "round", "power": "pow.Tensor_Tensor", "fmod": "fmod.Tensor", "remainder": "remainder.Tensor"},
    **{f"{side}_shift": f"bitwise_{side}_shift.Tensor" for side in ("left", "right")},
}


class _Unavailable(Exception):
    pass


class Elements:
    """A tensor, as a formula sees it."""

    __array_ufunc__ = None  # a NumPy scalar on the left leaves the operation to us

    def __init__(self, math: DialectMath, operand: Operand, number: Any = None) -> None:
        assert isinstance(operand.type, TensorType) and operand.type.dtype is not None
        self.math, self.operand, self.number = math, operand, number
        self.dtype: DType = operand.type.dtype
        self.shape = operand.type.shape or ()

    def __neg__(self) -> Elements:
        return self.math.apply("neg", self)

    def __invert__(self) -> Elements:
        return self.math.apply("logical_not" if self.dtype == dtypes.BOOL else "bitwise_not", self)


def _binary(name: str, reflected: bool) -> Callable[[Elements, Any], Elements]:
    return lambda self, other: self.math.binary(name, *((other, self) if reflected else (self, other)))


for _special in ("add", "sub", "mul", "truediv", "and", "or", "xor", *_COMPARISONS):
    _name = {"truediv": "div"}.get(_special, f"bitwise_{_special}" if _special in ("and", "or", "xor") else _special)
    setattr(Elements, f"__{_special}__", _binary(_name, False))
    setattr(Elements, f"__r{_special}__", _binary(_name, True))


class DialectMath:
    """The `Math` of a formula, which adds an operation for each step."""

    def __init__(self, out: Builder) -> None:
        self.out = out

    def apply(self, name: str, *values: Any, dtype: DType | None = None, options: Sequence[Any] = ()) -> Elements:
        # The last tensor sets the dtype of the numbers: in `where`, the first is the condition.
        last = next(value for value in reversed(values) if isinstance(value, Elements))
        tensors = [value if isinstance(value, Elements) else self.constant(value, last.dtype) for value in values]
        columns = itertools.zip_longest(*(reversed(each.shape) for each in tensors), fillvalue=1)
        shape = tuple(map(_broadcast, columns))[::-1]
        result = TensorType(last.dtype if dtype is None else dtype, shape)
        return Elements(
            self, self.out.call(f"aten.{name}", *(each.operand for each in tensors), *options, result=result)
        )

    def binary(self, name: str, x: Any, y: Any) -> Elements:
        dtype = dtypes.BOOL if name in _COMPARISONS else None
        return self.apply(f"{name}.Tensor", x, y, dtype=dtype, options=[1] * (name in ("add", "sub")))

    def known(self, x: Any, number: float) -> bool:
        return bool((x.number if isinstance(x, Elements) else x) == number)

    def constant(self, number: Any, dtype: DType) -> Elements:
        with np.errstate(all="ignore"):
            return Elements(self, self.out.constant(np.asarray(cast_number(number, dtype))), number)

    def tensor(self, value: Any, dtype: DType) -> Elements:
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

    def where(self, condition: Elements, x: Any, y: Any) -> Elements:
        return self.apply("where.self", self.cast(condition, dtypes.BOOL), x, y)

    def multiply_add(self, x: Any, y: Any, z: Any) -> Any:
        return x * y + z

    def checked(self, x: Any, holds: Any, message: str) -> Any:
        return x  # as in torch's own lowerings, such an element has no defined result

    def exp2(self, x: Elements) -> Elements:
        return self.apply(_FUNCTIONS["power"], 2, x)

    def isinf(self, x: Elements) -> Elements:
        return (
            self.binary("eq", self.apply("abs", x), np.inf) if dtypes.is_floating(x.dtype) else self.binary("ne", x, x)
        )

    def isfinite(self, x: Elements) -> Elements:
        return self.binary("bitwise_and", ~self.isinf(x), self.binary("eq", x, x))

    def __getattr__(self, name: str) -> Callable[..., Elements]:
        if name not in _FUNCTIONS:
            raise _Unavailable
        return functools.partial(self.apply, _FUNCTIONS[name])


def _broadcast(sizes: Sequence[Any]) -> int | None:
    fixed = {size for size in sizes if isinstance(size, int)} - {1}
    return fixed.pop() if fixed else 1 if all(size == 1 for size in sizes) else None


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Operand):
        return value
    return (StagedTensor if isinstance(value.type, TensorType) else StagedNumber)(None, value.type)


def trace(out: Builder, operator: Operator, arguments: Sequence[Any], result: Type) -> Operand | None:
    """Write the operator out. None if it is to be printed under its own name."""
    family, math, mark = operator.pointwise, DialectMath(out), len(out.lines)
    assert family is not None
    stand_ins = list(map(_stand_in, arguments))
    common, arithmetic, dtype = family.dtypes(stand_ins)
    # Backends differ on promotion, so only operands that need none are left to them.
    tensors = [x for role, x in zip(family.roles, stand_ins) if role is Role.OPERAND and hasattr(x, "dtype")]
    is_uniform = common != dtypes.BOOL and all(tensor.dtype == common for tensor in tensors)
    if is_uniform and operator.full_name.removeprefix("aten::") in _IN_DIALECT:
        return None

    def enter(role: Role, value: Any) -> Any:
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
