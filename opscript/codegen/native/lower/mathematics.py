"""The `math` module, and the methods of Python's numbers. Where a result is out of the ordinary, a check fails."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from opscript.codegen.native.expressions import Expr, Unsupported, call, cast, constant, select
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.plan import Cause
from opscript.types.dtypes import BOOL, FLOAT64, INT64

TOO_LONG = "an int outgrows 64 bits"

_MATH = NativeMath()
_LIBM = (
    "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh erf erfc exp exp2 expm1 fabs fmod lgamma log10 "
    "log1p log2 pow remainder sin sinh sqrt tan tanh"
)
_WHOLE_FLOATS = 2**52  # from here on, a float has no fraction
_EXACT_POWERS_OF_TEN = range(23)
_MAX_FACTORIAL = 20


def _floats(*operands: Expr) -> list[Expr]:
    return [cast(each, FLOAT64) for each in operands]


def libm(name: str, r: Recorder, *operands: Expr) -> Expr:
    """The same C function that CPython calls. As there, it is an error to make a NaN or an infinity."""
    kind, floats = "intrinsic" if name in ("sqrt", "fabs", "copysign") else "libm", _floats(*operands)
    result = r.assign(call(kind, name, *floats))
    had_nan = functools.reduce(operator.or_, map(_MATH.isnan, floats))
    was_finite = functools.reduce(operator.and_, map(_MATH.isfinite, floats))
    is_fine = _MATH.isfinite(result) | select(_MATH.isnan(result), had_nan, ~was_finite)
    if name not in ("fabs", "copysign"):
        r.check(~(floats[0] < 0) if name == "sqrt" else is_fine, Cause.ERROR, f"{name} has no finite result")
    return result


def _finite(r: Recorder, value: Expr) -> Expr:
    value = r.assign(value)
    r.check(_MATH.isfinite(value), Cause.LIMIT, "a result is not finite")
    return value


def _log(r: Recorder, *operands: Expr) -> Expr:
    logarithm, *of_base = (libm("log", r, each) for each in operands)
    for each in of_base:
        r.check(each != 0, Cause.ERROR, "division by zero")
    return functools.reduce(operator.truediv, of_base, logarithm)


def to_int(rounding: str, r: Recorder, x: Expr) -> Expr:
    if x.dtype != FLOAT64:
        return cast(x, INT64)
    r.check(_MATH.abs(x) < 2.0**63, Cause.LIMIT, TOO_LONG)
    return cast(x if rounding == "trunc" else call("intrinsic", rounding, x), INT64)


def rounded(r: Recorder, x: Expr, digits: Expr | None = None) -> Expr:
    """As the exact decimal value would round: a product that only seems to be a tie is told by what it lost."""
    if digits is None:
        return to_int("rint", r, x)
    if digits.op != "const" or digits.data not in _EXACT_POWERS_OF_TEN:
        raise Unsupported("native code rounds only to a constant number of decimals")
    if x.dtype != FLOAT64:
        return cast(x, INT64)
    scale = 10.0**digits.data
    scaled = x * scale
    r.check((_MATH.abs(scaled) < _WHOLE_FLOATS) | ~_MATH.isfinite(x), Cause.LIMIT, "a float has too many digits")
    lost, whole = call("intrinsic", "fma", x, scale, -scaled), _MATH.rint(scaled)
    is_false_tie = (_MATH.abs(scaled - whole) == 0.5) & (lost != 0)
    return _MATH.copysign(select(is_false_tie, scaled + _MATH.copysign(0.5, lost), whole) / scale, x)


def _magnitude(r: Recorder, x: Expr) -> Expr:
    x = cast(x, INT64)
    r.check(x != -(2**63), Cause.LIMIT, TOO_LONG)
    return _MATH.abs(x)


def _gcd(r: Recorder, *operands: Expr) -> Expr:
    return functools.reduce(lambda x, y: Expr("gcd", INT64, x, y), [_magnitude(r, each) for each in operands])


def _lcm(r: Recorder, *operands: Expr) -> Expr:
    found, *others = (_magnitude(r, each) for each in operands)
    for other in others:
        factor = r.assign(Expr("quotient", INT64, found, _MATH.maximum(1, Expr("gcd", INT64, found, other))))
        r.check(~Expr("overflows", BOOL, factor, other, data="mul"), Cause.LIMIT, TOO_LONG)
        found = factor * other
    return found


def _isqrt(r: Recorder, n: Expr) -> Expr:
    n = cast(n, INT64)
    r.check(n >= 0, Cause.ERROR, "it has no square root")
    root = _MATH.minimum(math.isqrt(2**63 - 1), cast(_MATH.sqrt(cast(n, FLOAT64)), INT64))
    return root - cast(root * root > n, INT64)  # the float may have been rounded up to a square


def _factorial(r: Recorder, n: Expr) -> Expr:
    n, found = cast(n, INT64), constant(1, INT64)
    r.check((n >= 0) & (n <= _MAX_FACTORIAL), Cause.LIMIT, TOO_LONG)
    for each in range(2, _MAX_FACTORIAL + 1):
        found = select(n == each, math.factorial(each), found)
    return found


def _hypot(r: Recorder, *operands: Expr) -> Expr:
    return _finite(r, functools.reduce(_MATH.rounded_hypot, _floats(*operands)))


def _ldexp(r: Recorder, x: Expr, exponent: Expr) -> Expr:
    exponent = cast(exponent, INT64)
    r.check((exponent >= -1022) & (exponent <= 1023), Cause.LIMIT, "a power of 2 is no normal float")
    return _finite(r, cast(x, FLOAT64) * Expr("bitcast", FLOAT64, (exponent + 1023) << 52))


def _isclose(r: Recorder, *operands: Expr) -> Expr:
    a, b, relative, absolute = _floats(*operands)
    r.check(~(relative < 0) & ~(absolute < 0), Cause.ERROR, "a tolerance is negative")
    gap = _MATH.abs(b - a)
    is_near = (gap <= _MATH.abs(relative * b)) | (gap <= _MATH.abs(relative * a)) | (gap <= absolute)
    return (a == b) | (is_near & ~_MATH.isinf(a) & ~_MATH.isinf(b))


def _bit_length(r: Recorder, n: Expr) -> Expr:
    smeared = functools.reduce(lambda bits, step: bits | (bits >> step), (1, 2, 4, 8, 16, 32), _magnitude(r, n))
    return call("intrinsic", "ctpop", smeared)


RULES: dict[str, Callable[..., Expr]] = {
    **{f"math::{name}": functools.partial(libm, name) for name in _LIBM.split()},
    **{f"math::{name}": functools.partial(to_int, name) for name in ("floor", "ceil", "trunc")},
    "math::log": _log,
    "math::gamma": lambda r, x: _finite(r, call("libm", "tgamma", *_floats(x))),
    "math::nextafter": lambda r, x, y: call("libm", "nextafter", *_floats(x, y)),
    "math::isnan": lambda r, x: _MATH.isnan(x),
    "math::isinf": lambda r, x: _MATH.isinf(x),
    "math::isfinite": lambda r, x: _MATH.isfinite(x),
    "math::isclose": _isclose,
    "math::radians": lambda r, x: cast(x, FLOAT64) * (math.pi / 180),
    "math::degrees": lambda r, x: cast(x, FLOAT64) * (180 / math.pi),
    "math::gcd": _gcd,
    "math::lcm": _lcm,
    "math::isqrt": _isqrt,
    "math::factorial": _factorial,
    "math::hypot": _hypot,
    "math::ldexp": _ldexp,
    "number::is_integer": lambda r, x: _MATH.isfinite(x) & (_MATH.floor(x) == x),
    "number::bit_length": _bit_length,
    "number::bit_count": lambda r, n: call("intrinsic", "ctpop", _magnitude(r, n)),
}
