"""What a pointwise formula may use besides Python's operators, and NumPy's version of it.

The native backend has the other version. A formula's operands all have one dtype and support
`+ - * / & | ^ ~`, unary minus and comparisons, with each other and with Python numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from opscript.ops.core.operands import Element, Scalar, Term
from opscript.ops.core.staged import require
from opscript.types import Array
from opscript.types.dtypes import DType

MANY = 4096  # from this many elements on, a detour can pay for its calls
_FEW = 256  # up to this many, a call of libm for each beats NumPy's 30 passes over them all


class Function(Protocol):
    def __call__(self, *operands: Term) -> Element: ...


class Math(Protocol):
    def known(self, x: Element, number: float) -> bool:
        """Whether `x` is a constant that equals `number`, so that a formula can skip a step."""

    def constant(self, number: Scalar, dtype: DType) -> Element: ...

    def cast(self, x: Element, dtype: DType) -> Element: ...

    def multiply_add(self, x: Element, y: Term, z: Term) -> Element:
        """`x * y + z`, rounded once or twice. Only for approximations, where the backends may differ."""

    def checked(self, x: Element, holds: Element, message: str) -> Element:
        """`x`, or a RuntimeError if the condition fails for any element."""

    def __getattr__(self, name: str) -> Function:
        """A function by its name in NumPy (`where`, `exp`, `maximum`, `floor_divide`...) or in `scipy.special`.

        An operator whose formula asks for one that native code lacks runs in NumPy.
        Of 0.0 and -0.0, `maximum` and `minimum` give the second, so a bound goes first.
        """


class NumpyMath:
    def known(self, x: object, number: float) -> bool:
        return not isinstance(x, np.ndarray) and bool(x == number)

    def constant(self, number: object, dtype: DType) -> Any:
        return cast_number(number, dtype)

    def cast(self, x: Any, dtype: DType) -> Any:
        return x.astype(dtype, copy=False)

    def multiply_add(self, x: Any, y: object, z: object) -> Any:
        product = x * y
        product += z
        return product

    def where(self, condition: Array, x: Array, y: Array) -> Any:
        if condition.size < MANY or (dtype := np.result_type(x, y)).itemsize > 8:
            return np.where(condition, x, y)
        if np.shape(y) == condition.shape and np.shape(x) in ((), y.shape) and not condition.any():
            return y
        # NumPy's own branches on each element, and is ten times slower than this where the branch is hard to predict.
        bits, other = (np.asarray(each, dtype).view(f"u{dtype.itemsize}") for each in (x, y))
        chosen = (bits ^ other) * condition
        chosen ^= other
        return chosen.view(dtype)

    def maximum(self, x: Array, y: Array) -> Any:
        return y.clip(x, np.inf) if _clips(y, x) else np.maximum(x, y)

    def minimum(self, x: Array, y: Array) -> Any:
        return y.clip(-np.inf, x) if _clips(y, x) else np.minimum(x, y)

    def remainder(self, x: Array, y: Array) -> Any:
        if (quotient := _exact_quotient(x, y)) is None:
            return np.remainder(x, y)
        return np.copysign((x - np.floor(quotient) * y).astype(x.dtype), y)

    def floor_divide(self, x: Array, y: Array) -> Any:
        quotient = _exact_quotient(x, y)
        return np.floor_divide(x, y) if quotient is None else np.floor(quotient).astype(x.dtype)

    def power(self, x: Array, y: Array) -> Any:
        """NumPy's float32 power can miss a result that is exact, such as 9 ** 1.5."""
        if (x if hasattr(x, "dtype") else y).dtype.char != "f":
            return np.power(x, y)
        return np.power(x, y, dtype=np.float64).astype(np.float32)

    def erf(self, x: Any) -> Any:
        if x.size <= _FEW:
            return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
        from opscript.ops.core.elementary import erf

        return erf(self, x)

    def checked(self, x: object, holds: Any, message: str) -> Any:
        if not holds.all():
            raise RuntimeError(message)
        return x

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        function: Callable[..., Any] | None = getattr(np, name, None)
        if function is None:
            import scipy.special

            function = getattr(scipy.special, name)
        vars(self)[name] = function
        assert function is not None
        return function


def _clips(x: Array, bound: Array) -> bool:
    """Against a single number NumPy vectorises `clip`, but neither `maximum` nor `minimum`."""
    return type(x) is np.ndarray and x.size >= MANY and x.dtype.kind == "f" and np.ndim(bound) == 0


def _exact_quotient(x: Array, y: Array) -> Any:
    """`x / y` for float32 in float64, if that is precise enough to spare NumPy its slow long division."""
    if type(x) is not np.ndarray or x.size < MANY or x.dtype != np.float32 or not np.isfinite(y).all():
        return None
    quotient = np.divide(x, np.asarray(y, x.dtype), dtype=np.float64)
    return quotient if quotient.min(initial=0) > -(2**20) and quotient.max(initial=0) < 2**20 else None


def cast_number(number: object, dtype: DType) -> Any:
    """A Python number as a NumPy scalar. Integers wrap, as in torch."""
    if type(number) is int and not -(2**63) <= number < 2**64:
        raise OverflowError(f"{number} does not fit in 64 bits")
    try:
        return dtype.type(number)
    except (OverflowError, TypeError, ValueError):
        require(isinstance(number, int), "{} cannot be converted to {} without overflow", number, dtype)
        return np.array(number).astype(dtype)[()]


NUMPY = NumpyMath()
