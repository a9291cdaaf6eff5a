"""The `math` and `cmath` modules."""

import cmath
import math

from opscript.ops.builtin.python.declaring import REAL, WHOLE, declare

_SIGNATURES = {
    "(float x) -> float": "acos acosh asin asinh atan atanh cbrt cos cosh degrees erf erfc exp exp2 expm1 fabs gamma "
    "lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh ulp",
    "(float x, float y) -> float": "atan2 copysign fmod hypot nextafter pow remainder",
    "(float x) -> int": "ceil floor trunc",
    "(float x) -> bool": "isfinite isinf isnan",
    "(int n) -> int": "factorial isqrt",
    "(int a, int b) -> int": "comb gcd lcm",
    "(int n, int? k=None) -> int": "perm",
    "(float x) -> (float, int)": "frexp",
    "(float x) -> (float, float)": "modf",
    "(float x, int i) -> float": "ldexp",
    "(Iterable(float) items) -> float": "fsum",
    "(Iterable(float) p, Iterable(float) q) -> float": "dist",
}
for _signature, _names in _SIGNATURES.items():
    for _name in _names.split():
        declare(f"math::{_name}", getattr(math, _name), default=_signature)

declare("math::log", math.log, base="(float x, float base) -> float")
declare("math::hypot", math.hypot, many="(float x, float y, float z, ...) -> float")
declare("math::gcd", math.gcd, many="(int a, int b, int c, ...) -> int")
declare("math::lcm", math.lcm, many="(int a, int b, int c, ...) -> int")
declare("math::hypot_starred", lambda items: math.hypot(*items), default="(float[] items) -> float")
declare("math::gcd_starred", lambda items: math.gcd(*items), default="(int[] items) -> int")
declare("math::lcm_starred", lambda items: math.lcm(*items), default="(int[] items) -> int")
declare(
    "math::isclose",
    lambda a, b, rel_tol, abs_tol: math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol),
    default="(float a, float b, *, float rel_tol=1e-09, float abs_tol=0.0) -> bool",
)
declare(
    "math::prod",
    lambda items, start: math.prod(items, start=start),
    int=f"(Iterable({WHOLE}) items, *, int start=1) -> int",
    float=f"(Iterable({REAL}) items, *, {REAL} start=1) -> float",
    Scalar="(Iterable(Scalar) items, *, Scalar start=1) -> Scalar",
)

_COMPLEX_SIGNATURES = {
    "(Scalar z) -> complex": "acos acosh asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh",
    "(Scalar z) -> bool": "isfinite isinf isnan",
    "(Scalar z) -> float": "phase",
    "(Scalar z) -> (float, float)": "polar",
    "(float r, float phi) -> complex": "rect",
}
for _signature, _names in _COMPLEX_SIGNATURES.items():
    for _name in _names.split():
        declare(f"cmath::{_name}", getattr(cmath, _name), default=_signature)
declare("cmath::log", cmath.log, base="(Scalar z, Scalar base) -> complex")
declare(
    "cmath::isclose",
    lambda a, b, rel_tol, abs_tol: cmath.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol),
    default="(Scalar a, Scalar b, *, float rel_tol=1e-09, float abs_tol=0.0) -> bool",
)
