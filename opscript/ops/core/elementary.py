"""Functions that NumPy lacks, as formulas over `Math`. The coefficients are minimax fits, lowest power first."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element

# erf(x)/x as a ratio of polynomials in x*x, for |x| <= 3.92, past which erf rounds to 1 in float32.
_ERF_SINGLE = (
    (1.12837914, 0.190447944, 0.0527538817, 0.00376725455, 0.000284898475, 2.04953036e-06),
    (1.0, 0.502112825, 0.114125962, 0.0149725721, 0.00116288938, 3.80866829e-05),
)
# erfc(x)*exp(x*x) as a ratio of polynomials in x, for 0.5 <= x <= 6.
_ERFC_DOUBLE = (
    (1.0000000000610294, 1.4974138869351952, 1.1187942379787983, 0.5014201992665962, 0.14036758553815162)
    + (0.023208364278905224, 0.0017876650044166826),
    (1.0, 2.62579305506298, 3.0816844102360808, 2.105188450844618, 0.9093939451946996, 0.2503717081541297)
    + (0.041136214811726086, 0.003168540250979782),
)
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)]

E = TypeVar("E", bound=Element)


class _Fusing(Protocol[E]):
    def multiply_add(self, x: E, y: E | float, z: E | float, /) -> E: ...


def polynomial(m: _Fusing[E], x: E, coefficients: Sequence[float]) -> E:
    total = m.multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = m.multiply_add(x, total, coefficient)
    return total


def ratio(m: _Fusing[E], x: E, fit: Sequence[Sequence[float]]) -> E:
    return polynomial(m, x, fit[0]) / polynomial(m, x, fit[1])


def erf(m: Math, x: Element) -> Element:
    size, one = m.abs(x), m.constant(1, x.dtype)
    if x.dtype.itemsize < 8:
        return m.where(size > 3.92, m.copysign(one, x), x * ratio(m, x * x, _ERF_SINGLE))
    far = m.where(size > 6, one, 1 - m.exp(-x * x) * ratio(m, size, _ERFC_DOUBLE))
    return m.where(size < 0.5, x * polynomial(m, x * x, _ERF_SERIES), m.copysign(far, x))
