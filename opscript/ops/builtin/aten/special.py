"""Special functions. Most of them are SciPy's."""

import math
from collections.abc import Callable
from typing import Any

from opscript.ops.core.declare import OUT, UNARY, composite, pointwise
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.math import Function, Math
from opscript.ops.core.operands import Element, Tensor
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.dtypes import FLOAT64, INT64

# The function in `scipy.special` -> the operators that it is.
_OF_ONE = {
    "digamma": ["digamma", "special_digamma", "special_psi"],
    "erfinv": ["erfinv", "special_erfinv"],
    "i0": ["i0", "special_i0", "special_modified_bessel_i0"],
    "i1": ["special_i1", "special_modified_bessel_i1"],
    **{name: [f"special_{name}"] for name in ("erfcx", "i0e", "i1e", "log_ndtr", "ndtri")},
    **{name: [f"special_bessel_{name}"] for name in ("j0", "j1", "y0", "y1")},
    **{name: [f"special_modified_bessel_{name}"] for name in ("k0", "k1")},
}
_OF_X = {f"{name}e": [f"special_scaled_modified_bessel_{name}"] for name in ("k0", "k1")}
_OF_TWO = {"gammainc": ["igamma", "special_gammainc"], "gammaincc": ["igammac", "special_gammaincc"]}


def _declare(function: str, arguments: str, name: str, *aliases: str) -> None:
    @pointwise(
        f"aten::{name}({arguments}) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=UNARY, aliases=aliases
    )
    def formula(m: Math, *operands: Element) -> Element:
        apply: Function = getattr(m, function)
        return apply(*operands)


for _arguments, _table in (("Tensor self", _OF_ONE), ("Tensor x", _OF_X), ("Tensor self, Tensor other", _OF_TWO)):
    for _function, _names in _table.items():
        _declare(_function, _arguments, *_names)


@pointwise(
    "aten::lgamma(Tensor self) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=UNARY,
    aliases=["special_gammaln"],
)
def lgamma(m: Math, x: Element) -> Element:
    return m.where(m.isinf(x), math.inf, m.gammaln(x))


@pointwise("aten::special_ndtr(Tensor self) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=OUT)
def ndtr(m: Math, x: Element) -> Element:
    return 0.5 * (1 + m.erf(x * math.sqrt(0.5)))


@pointwise("aten::special_entr(Tensor self) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=OUT)
def entr(m: Math, x: Element) -> Element:
    return m.where(x < 0, -math.inf, m.where(x == 0, 0, -x * m.log(x)))


@pointwise("aten::special_airy_ai(Tensor x) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=OUT)
def airy_ai(m: Math, x: Element) -> Element:
    four: Any = m.airy(x)
    value: Element = four[0]
    return value


@pointwise("aten::special_spherical_bessel_j0(Tensor x) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=OUT)
def spherical_bessel_j0(m: Math, x: Element) -> Element:
    return m.where(m.isinf(x), 0, m.where(x == 0, 1, m.sin(x) / x))


@pointwise(
    "aten::special_zeta(Tensor self, Tensor other) -> Tensor",
    "aten::special_zeta.other_scalar(Tensor self, Scalar other) -> Tensor",
    "aten::special_zeta.self_scalar(Scalar self, Tensor other) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=OUT,
)
def zeta(m: Math, x: Element, q: Element) -> Element:
    return m.zeta(x, q)


@pointwise(
    "aten::polygamma(int n, Tensor self) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=OUT,
    aliases=["special_polygamma"],
)
def polygamma(m: Math, n: int, x: Element) -> Element:
    require(n >= 0, "polygamma needs an order that is not negative, not {}", n)
    return m.cast(m.polygamma(n, m.cast(x, FLOAT64)), x.dtype)


@composite("aten::polygamma_(Tensor(a!) self, int n) -> Tensor(a!)")
def polygamma_(x: Tensor, n: int) -> Tensor:
    return aten.polygamma(n, x, out=x)


@pointwise(
    "aten::mvlgamma(Tensor self, int p) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT | Promotion.NO_BOOL,
    variants=UNARY,
    aliases=["special_multigammaln"],
    layout=CONTIGUOUS,
)
def mvlgamma(m: Math, x: Element, p: int) -> Element:
    require(p >= 1, "mvlgamma needs a p of 1 or more, not {}", p)
    total = lgamma(m, x)
    for step in range(1, p):
        total = total + lgamma(m, x - step / 2)
    return total + p * (p - 1) * math.log(math.pi) / 4


def _declare_polynomial(name: str, evaluate: Callable[..., Element], shifted: bool = False) -> None:
    @pointwise(
        f"aten::special_{name}(Tensor x, Tensor n) -> Tensor",
        f"aten::special_{name}.x_scalar(Scalar x, Tensor n) -> Tensor",
        f"aten::special_{name}.n_scalar(Tensor x, Scalar n) -> Tensor",
        promotion=Promotion.TO_REAL_FLOAT,
        variants=OUT,
    )
    def formula(m: Math, x: Element, n: Element) -> Element:
        degree, at = m.cast(n, INT64), m.cast(x, FLOAT64)
        values = evaluate(m, m.maximum(degree, 0), 2 * at - 1 if shifted else at)
        return m.where(degree < 0, 0, m.where(degree == 0, 1, m.cast(values, x.dtype)))


_CHEBYSHEV: dict[str, Callable[..., Element]] = {
    "t": lambda m, n, x: m.eval_chebyt(n, x),
    "u": lambda m, n, x: m.eval_chebyu(n, x),
    "v": lambda m, n, x: m.eval_chebyu(n, x) - m.eval_chebyu(n - 1, x),
    "w": lambda m, n, x: m.eval_chebyu(n, x) + m.eval_chebyu(n - 1, x),
}
for _kind, _evaluate in _CHEBYSHEV.items():
    _declare_polynomial(f"chebyshev_polynomial_{_kind}", _evaluate)
    _declare_polynomial(f"shifted_chebyshev_polynomial_{_kind}", _evaluate, shifted=True)
_declare_polynomial("hermite_polynomial_h", lambda m, n, x: m.eval_hermite(n, x))
_declare_polynomial("hermite_polynomial_he", lambda m, n, x: m.eval_hermitenorm(n, x))
_declare_polynomial("laguerre_polynomial_l", lambda m, n, x: m.eval_laguerre(n, x))
_declare_polynomial("legendre_polynomial_p", lambda m, n, x: m.eval_legendre(n, x))
