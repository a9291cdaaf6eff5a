"""Python's arithmetic on 64-bit ints and floats. Wherever Python would raise, or need a longer int, a check fails."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from opscript.codegen.native.expressions import Expr, Unsupported, binary, call, cast, constant, select
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.lower import complex_numbers, mathematics
from opscript.codegen.native.lower.mathematics import TOO_LONG
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.passes.magnitudes import ANY_INT
from opscript.codegen.native.plan import Cause
from opscript.types.dtypes import BOOL, FLOAT64, INT64

_EXACT_IN_FLOAT = 2**53
_INEXACT = "an int has no exact float"
_MATH = NativeMath()
RULES: dict[str, Callable[..., Expr]] = {}


def _is_float(*operands: Expr) -> bool:
    return any(each.dtype == FLOAT64 for each in operands)


def _as_numbers(*operands: Expr) -> list[Expr]:
    return [cast(each, FLOAT64 if _is_float(*operands) else INT64) for each in operands]


def _is_exact_in_float(x: Expr) -> Expr:
    return (x >= -_EXACT_IN_FLOAT) & (x <= _EXACT_IN_FLOAT)


def _check_divisor(r: Recorder, y: Expr) -> None:
    if y.op != "const" or y.data == 0:
        r.check(y != 0, Cause.ERROR, "division by zero")


def _arithmetic(name: str, r: Recorder, *operands: Expr) -> Expr:
    x, y = _as_numbers(*operands)
    if x.dtype == INT64 and r.magnitudes.of_result(name, x, y) >= ANY_INT:
        r.check(~Expr("overflows", BOOL, x, y, data=name), Cause.LIMIT, TOO_LONG)
    result: Expr = getattr(operator, name)(x, y)
    return result


def _compare(name: str, r: Recorder, *operands: Expr) -> Expr:
    x, y = _as_numbers(*operands)
    for each in operands:
        if each.dtype == INT64 and _is_float(x) and r.magnitudes.of(each) > _EXACT_IN_FLOAT:
            r.check(
                _is_exact_in_float(each) | (x != y), Cause.LIMIT, _INEXACT
            )  # rounding keeps the order, but may make a tie
    result: Expr = getattr(operator, name)(x, y)
    return result


def _bitwise(name: str, r: Recorder, x: Expr, y: Expr) -> Expr:
    result: Expr = getattr(operator, name)(x, y)
    return result


def _true_divide(r: Recorder, x: Expr, y: Expr) -> Expr:
    x, y = _as_numbers(x, y)
    if not _is_float(x) and max(r.magnitudes.of(x), r.magnitudes.of(y)) > _EXACT_IN_FLOAT:
        r.check(_is_exact_in_float(x) & _is_exact_in_float(y), Cause.LIMIT, _INEXACT)
    _check_divisor(r, y)
    return cast(x, FLOAT64) / cast(y, FLOAT64)


def _divide(wants_rest: bool, r: Recorder, *operands: Expr) -> Expr:
    x, y = _as_numbers(*operands)
    if y.dtype == INT64 and y.op == "const" and y.data > 0 and y.data.bit_count() == 1:
        return binary("and", x, y.data - 1) if wants_rest else binary("rshift", x, y.data.bit_length() - 1)
    _check_divisor(r, y)
    if x.dtype == FLOAT64:
        return _MATH.remainder(x, y) if wants_rest else _MATH.floor_divide(x, y)
    if r.magnitudes.of(x) >= ANY_INT and (y.op != "const" or y.data == -1):
        r.check((x != -(2**63)) | (y != -1), Cause.LIMIT, TOO_LONG)
    rest = Expr("rest", INT64, x, y)
    overshoots = (rest != 0) & ((rest ^ y) < 0)
    return select(overshoots, rest + y, rest) if wants_rest else Expr("quotient", INT64, x, y) - cast(overshoots, INT64)


def _power(r: Recorder, x: Expr, y: Expr, *modulus: Expr) -> Expr:
    if _is_float(x, y) or (y.op == "const" and y.data < 0):
        if _is_float(y) and not (y.op == "const" and y.data.is_integer()):
            is_complex = (cast(x, FLOAT64) < 0) & _MATH.isfinite(y) & (call("intrinsic", "floor", y) != y)
            r.check(~is_complex, Cause.LIMIT, "a power is complex")
        return mathematics.libm("pow", r, x, y)
    if modulus or y.op != "const" or y.data > 16:
        raise Unsupported("native code raises ints only to small constant powers")
    return functools.reduce(functools.partial(_arithmetic, "mul", r), [x] * y.data, constant(1, INT64))


def _shift_left(r: Recorder, *operands: Expr) -> Expr:
    x, count = _as_numbers(*operands)
    r.check((count >= 0) & (count < 63) & ((x << count) >> count == x), Cause.LIMIT, TOO_LONG)
    return x << count


def _shift_right(r: Recorder, *operands: Expr) -> Expr:
    x, count = _as_numbers(*operands)
    r.check(count >= 0, Cause.ERROR, "a shift count is negative")
    return x >> select(count > 63, 63, count)


def _negate(r: Recorder, x: Expr) -> Expr:
    return -x if _is_float(x) else _arithmetic("sub", r, constant(0, INT64), x)


for _name in ("add", "sub", "mul"):
    RULES[f"py::{_name}"] = functools.partial(_arithmetic, _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    RULES[f"py::{_name}"] = functools.partial(_compare, _name)
for _name in ("and_", "or_", "xor"):
    RULES[f"py::{_name}"] = functools.partial(_bitwise, _name)
RULES |= {
    "py::truediv": _true_divide,
    "py::floordiv": functools.partial(_divide, False),
    "py::mod": functools.partial(_divide, True),
    "py::pow": _power,
    "py::lshift": _shift_left,
    "py::rshift": _shift_right,
    "py::neg": _negate,
    "py::pos": lambda r, x: _as_numbers(x)[0],
    "py::abs": lambda r, x: _MATH.abs(x) if _is_float(x) else select(x < 0, _negate(r, x), cast(x, INT64)),
    "py::invert": lambda r, x: ~cast(x, INT64),
    "py::not_": lambda r, x: ~cast(x, BOOL),
    "py::bool": lambda r, x: cast(x, BOOL),
    "py::float": lambda r, x: cast(x, FLOAT64),
    "py::int": functools.partial(mathematics.to_int, "trunc"),
    "py::round": mathematics.rounded,
    "py::min": lambda r, x, y: select(y < x, y, x),
    "py::max": lambda r, x, y: select(y > x, y, x),
    **mathematics.RULES,
    **complex_numbers.RULES,
}


def apply(kind: str, r: Recorder, *operands: Expr) -> Expr:
    if kind in complex_numbers.RULES or not complex_numbers.is_involved(*operands):
        return RULES[kind](r, *operands)
    if kind not in complex_numbers.ARITHMETIC:
        raise Unsupported("it has no native form for complex numbers")
    return complex_numbers.ARITHMETIC[kind](r, *operands)
