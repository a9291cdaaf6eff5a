"""TorchScript's functions of numbers. They are C's: where Python's `math` raises, they give an infinity or a NaN."""

import cmath
import math
from collections.abc import Callable

import numpy as np

from opscript.ops.builtin.python.declaring import declare

_PAIR = "Scalar a, Scalar b"


def _declare_quiet(name: str, function: Callable[..., object], operand: type, result: type, arguments: str) -> None:
    quiet = np.errstate(all="ignore")(function)

    def run(*numbers: complex | None) -> object:
        return result(quiet(*(operand(number) for number in numbers if number is not None)))

    declare(f"torchscript::{name}", run, default=f"({arguments}) -> {result.__name__}")


def _declare_real(name: str, function: Callable[..., object], arguments: str = "Scalar a") -> None:
    _declare_quiet(name, function, float, float, arguments)


def _declare_complex(name: str, function: Callable[..., object], arguments: str = "Scalar a") -> None:
    _declare_quiet(f"complex_{name}", function, complex, complex, arguments)


def _log(a: complex, base: complex | None = None) -> object:
    return np.log(a) if base is None else np.log(a) / np.log(base)


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except OverflowError:
        return math.inf
    except ValueError:
        return math.nan if x else math.copysign(math.inf, x)


def _nearest_remainder(a: float, b: float) -> float:
    return math.remainder(a, b) if b and math.isfinite(a) else math.nan


_MAY_RAISE = ("log10", "exp", "acos", "asin", "acosh", "atanh", "sinh", "cosh")
for _name in (*_MAY_RAISE, "sqrt", "sin", "cos", "tan", "tanh", "atan", "asinh"):
    _declare_complex(_name, getattr(np, _name))
for _name in (*_MAY_RAISE, "log1p", "expm1"):
    _declare_real(_name, getattr(np, _name))
for _name in ("isfinite", "isinf", "isnan"):
    declare(f"torchscript::complex_{_name}", getattr(cmath, _name), default="(complex a) -> bool")
_declare_real("round", np.rint)
_declare_real("gamma", _gamma)
_declare_real("lgamma", lambda x: math.inf if x <= 0 and x.is_integer() else math.lgamma(x))
_declare_real("fmod", np.fmod, _PAIR)
_declare_real("mathremainder", _nearest_remainder, _PAIR)
for _declare in (_declare_real, _declare_complex):
    _declare("pow", np.power, _PAIR)
    _declare("log", _log, "Scalar a, Scalar? base=None")
_declare_complex("div", np.divide, _PAIR)
_declare_quiet("polar", lambda r, phi: r * np.exp(1j * phi), float, complex, _PAIR)
declare("torchscript::angle", cmath.phase, default="(Scalar a) -> float")
declare(
    "torchscript::__round_to_zero_floordiv",
    lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    default="(int a, int b) -> int",
)
