"""What each ufunc computes. NumPy chooses the dtypes of the loop, the operands are cast, and `aten` does the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_dtype,
    converted,
    fresh,
    is_number,
    only_if,
    require_in_range,
    weak,
)
from opscript.ops.core.operands import Operand, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import number_class
from opscript.ops.core.staged import Undecided, is_tensor, proved, require
from opscript.types import dtypes
from opscript.types.dtypes import DType

COMPARISONS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt"}
COMPARISONS |= {"greater_equal": "ge"}

# NumPy's name -> that of the aten operator which does the same to operands of one dtype
_AS_IN_ATEN = {
    **COMPARISONS,
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "invert": "bitwise_not"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift", "fabs": "abs", "rint": "round"},
    **{"radians": "deg2rad", "degrees": "rad2deg", "arctan2": "atan2", "float_power": "pow"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name for name in ("add", "sqrt", "square", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "deg2rad", "rad2deg")},
    **{name: name for name in ("floor", "ceil", "trunc", "copysign", "signbit", "isnan", "isinf", "isfinite")},
    **{name: name for name in ("maximum", "minimum", "fmax", "fmin", "logaddexp", "logaddexp2", "gcd")},
    **{f"{kind}_{name}": f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor")},
    "logical_not": "logical_not",
}
# The positions at which aten takes a number, which spares it a tensor.
_NUMBERS_AT: dict[str, tuple[int, ...]] = dict.fromkeys(("add", "subtract", "multiply", "divide"), (0, 1))
_NUMBERS_AT |= dict.fromkeys((*COMPARISONS, "bitwise_and", "bitwise_or", "bitwise_xor", "power"), (1,))
_NUMBERS_AT |= dict.fromkeys(("floor_divide", "remainder", "fmod"), (1,))


def _dividing(divide: Callable[[Tensor, Operand], Tensor]) -> Callable[[Tensor, object], Tensor]:
    """An integer that is divided by 0 gives 0."""

    def loop(x: Tensor, y: Any) -> Tensor:
        if x.dtype.kind == "f" or (not is_tensor(y) and proved(y != 0)):
            return divide(x, y)
        y = as_array(y, x.dtype)
        is_zero = aten.eq(y, 0)
        return aten.where(is_zero, 0, divide(x, aten.where(is_zero, 1, y)))

    return loop


def _remainder(x: Tensor, y: Operand) -> Tensor:
    rest = aten.remainder(x, y)
    return aten.copysign(rest, y) if x.dtype.kind == "f" else rest  # a zero has the divisor's sign too


def _power(x: Tensor, y: Any) -> Tensor:
    if x.dtype.kind == "i":
        message = "Integers to negative integer powers are not allowed."
        is_allowed = aten.item(aten.all(aten.ge(y, 0))) if is_tensor(y) else y >= 0
        require(is_allowed | (x.size == 0), message, error=ValueError)
    if x.dtype.kind == "f" and type(y) is float and abs(y) == 1.5:  # distances are often cubed like this
        cubed = aten.where(aten.eq(x, -math.inf), math.inf, aten.mul(x, aten.sqrt(x)))
        return cubed if y > 0 else aten.reciprocal(cubed)
    return aten.pow(x, y)


def _sign(x: Tensor) -> Tensor:
    return aten.where(aten.isnan(x), x, aten.sign(x)) if x.dtype.kind == "f" else aten.sgn(x)


def _reciprocal(x: Tensor) -> Tensor:
    only_if(dtypes.is_inexact(x.dtype), "the reciprocal of an integer")
    return aten.reciprocal(x)


def _cbrt(x: Tensor) -> Tensor:
    """A step of Newton's method makes the root of a cube exact."""
    wide = converted(x, dtypes.FLOAT64)
    root = aten.copysign(aten.pow(aten.abs(wide), 1 / 3), wide)
    better = aten.sub(root, aten.div(aten.sub(root, aten.div(wide, aten.square(root))), 3))
    return converted(aten.where(aten.isnan(better), root, better), x.dtype)


def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return aten.where(aten.isnan(x), x, aten.heaviside(x, at_zero))


_floor_divide = _dividing(lambda x, y: aten.floor_divide(x, y))

LOOPS: dict[str, Callable[..., Any]] = {
    **{name: lambda *operands, ours=ours: aten[ours](*operands) for name, ours in _AS_IN_ATEN.items()},
    "positive": lambda x: x,
    "conjugate": lambda x: aten.conj_physical(x) if x.dtype.kind == "c" else x,
    "absolute": lambda x: x if x.dtype.kind in "bu" else aten.abs(x),
    "floor_divide": _floor_divide,
    "remainder": _dividing(_remainder),
    "fmod": _dividing(lambda x, y: aten.fmod(x, y)),
    "divmod": lambda x, y: (_floor_divide(x, y), _dividing(_remainder)(x, y)),
    "power": _power,
    "cbrt": _cbrt,
    "sign": _sign,
    "reciprocal": _reciprocal,
    "heaviside": _heaviside,
}


def loop_dtypes(name: str, operands: list[Operand], dtype: object = None) -> tuple[DType, ...]:
    """Those of the operands, then those of the results."""
    ufunc = getattr(np, name)
    kinds = [each.dtype if is_tensor(each) else number_class(each) for each in operands]
    kinds = [dtypes.BOOL if kind is bool else kind for kind in kinds]
    signature = (None,) * ufunc.nin + (None if dtype is None else as_dtype(dtype),) * ufunc.nout
    try:
        return tuple(map(as_dtype, ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature)))
    except TypeError:
        raise Undecided(f"dtypes that np.{name} does not take") from None


def apply(name: str, *given: ArrayLike, dtype: object = None) -> Any:
    """Call a ufunc."""
    only_if(name in LOOPS, f"np.{name}, which has no native form")
    is_weak = not all(map(is_number, given))
    operands: list[Operand] = [each if is_weak and is_number(each) else as_array(each) for each in given]
    common, *others = loop_dtypes(name, operands, dtype)[: len(operands)]
    only_if(all(each == common for each in others), "operands that have no dtype in common")
    if name in COMPARISONS and common.kind in "iu" and not all(_surely_fits(each, common) for each in operands):
        only_if(common.name != "uint64", "an int that may be out of range")
        common = dtypes.INT64
    inputs = [_operand(each, common, at in _NUMBERS_AT.get(name, ())) for at, each in enumerate(operands)]
    result = LOOPS[name](*inputs)
    return result if isinstance(result, tuple) else fresh(result, *given)


def _surely_fits(operand: object, dtype: DType) -> bool:
    if is_tensor(operand) or number_class(operand) is bool:
        return True
    return type(operand) is int and np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def _operand(operand: Operand, dtype: DType, may_be_number: bool) -> Operand:
    """torch would compute with a number before rounding it to 16 bits."""
    if may_be_number and is_number(operand) and number_class(operand) is not bool and dtype != dtypes.FLOAT16:
        only_if(type(operand) is not int or abs(operand) < 2**63, "an int of over 64 bits")
        require_in_range(operand, dtype)
        return weak(operand, dtype)
    return as_array(operand, dtype)
