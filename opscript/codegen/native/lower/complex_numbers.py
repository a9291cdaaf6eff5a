"""Python's complex numbers, with CPython's own steps. Where a result is not finite, the interpreter takes over."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable

from opscript.codegen.native.expressions import Expr, Unsupported, call, cast, constant, pair, parts, select
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.lower import complex_math
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.plan import Cause
from opscript.types.dtypes import BOOL, COMPLEX128, FLOAT64, INT64

_NOT_FINITE = "a complex result is not finite"


def is_involved(*operands: Expr) -> bool:
    return any(each.dtype == COMPLEX128 for each in operands)


def _widened(x: Expr) -> Expr:
    return cast(x, COMPLEX128)


def _finite(r: Recorder, value: Expr) -> Expr:
    value = r.assign(value)
    r.check(complex_math.is_finite(value), Cause.LIMIT, _NOT_FINITE)
    return value


def _product(x: Expr, y: Expr) -> Expr:
    (a, b), (c, d) = parts(x), parts(y)
    return pair(a * c - b * d, a * d + b * c)


def _quotient(r: Recorder, x: Expr, y: Expr) -> Expr:
    r.check(y != 0, Cause.ERROR, "division by zero")
    (a, b), (c, d) = parts(x), parts(y)
    is_wide = call("intrinsic", "fabs", c) >= call("intrinsic", "fabs", d)
    larger, smaller = select(is_wide, c, d), select(is_wide, d, c)
    ratio = smaller / larger
    scale = larger + smaller * ratio
    real, imag = select(is_wide, a + b * ratio, a * ratio + b), select(is_wide, b - a * ratio, b * ratio - a)
    return _finite(r, pair(real / scale, imag / scale))


def _arithmetic(name: str, r: Recorder, *operands: Expr) -> Expr:
    # From CPython 3.14 on, a real operand has no imaginary part of 0, which shows in the signs of zeros.
    if sys.version_info >= (3, 14) and not all(map(is_involved, operands)):
        raise Unsupported("native code does not mix real and complex numbers as this Python does")
    x, y = map(_widened, operands)
    if name == "truediv":
        return _quotient(r, x, y)
    found: Expr = _product(x, y) if name == "mul" else getattr(operator, name)(x, y)
    return found


def _compare(name: str, r: Recorder, *operands: Expr) -> Expr:
    if any(each.dtype == INT64 and r.magnitudes.of(each) > 2**53 for each in operands):
        raise Unsupported("an int may have no exact float")
    found: Expr = getattr(operator, name)(*map(_widened, operands))
    return found


def _power(r: Recorder, x: Expr, y: Expr, *_: Expr) -> Expr:
    x, count = _widened(x), complex_math.whole_exponent(_widened(y))
    if count is None:
        raise Unsupported("native code raises complex numbers only to constant whole powers")
    one = total = constant(1, COMPLEX128)
    for bit in range(abs(count).bit_length()):
        total, x = _product(total, x) if abs(count) >> bit & 1 else total, _product(x, x)
    return _finite(r, total) if count > 0 else _quotient(r, one, total)


def _abs(r: Recorder, z: Expr) -> Expr:
    size = r.assign(NativeMath().rounded_hypot(*parts(z)))
    r.check((size < float("inf")) | ~complex_math.is_finite(z), Cause.ERROR, "an absolute value is too large")
    return size


def _construct(r: Recorder, real: Expr, imag: Expr) -> Expr:
    if is_involved(imag) or (is_involved(real) and not (imag.op == "const" and imag.data == 0)):
        raise Unsupported("native code makes a complex number only of real parts")
    return real if is_involved(real) else pair(cast(real, FLOAT64), cast(imag, FLOAT64))


def _function(name: str, r: Recorder, z: Expr, *others: Expr) -> Expr:
    if others:
        raise Unsupported(f"native code has no {name} with a base")
    found = complex_math.FUNCTIONS[name](_widened(z))
    return _finite(r, found) if is_involved(found) else found


def _rect(r: Recorder, size: Expr, angle: Expr) -> Expr:
    size, angle = cast(size, FLOAT64), cast(angle, FLOAT64)
    return _finite(r, pair(*(size * call("libm", name, angle) for name in ("cos", "sin"))))


def _part(position: int, r: Recorder, x: Expr) -> Expr:
    x = cast(x, INT64) if x.dtype == BOOL else x
    return parts(x)[position] if is_involved(x) else constant(0, x.dtype) if position else x


# In place of those for real numbers, where an operand is complex.
ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{f"py::{name}": functools.partial(_arithmetic, name) for name in ("add", "sub", "mul", "truediv")},
    **{f"py::{name}": functools.partial(_compare, name) for name in ("eq", "ne")},
    "py::pow": _power,
    "py::abs": _abs,
    "py::neg": lambda r, z: -z,
    "py::pos": lambda r, z: z,
    "py::bool": lambda r, z: z != 0,
    "py::not_": lambda r, z: z == 0,
}
RULES: dict[str, Callable[..., Expr]] = {
    **{
        f"cmath::{name}": functools.partial(_function, name)
        for name in ("exp", "log", "log10", "sqrt", "sin", "cos", "sinh", "cosh", "isnan", "isinf", "isfinite")
    },
    "cmath::phase": lambda r, z: call("libm", "atan2", *parts(_widened(z))[::-1]),
    "cmath::rect": _rect,
    "py::complex": _construct,
    "number::get_real": functools.partial(_part, 0),
    "number::get_imag": functools.partial(_part, 1),
    "number::conjugate": lambda r, x: complex_math.FUNCTIONS["conjugate"](x) if is_involved(x) else _part(0, r, x),
}
