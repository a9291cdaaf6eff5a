"""What a kernel has in place of the C library. Formulas call these for their rare arguments, so they favour brevity.

Each works in float64, whatever it is given.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from opscript.codegen.native import expressions
from opscript.codegen.native.emit.emitter import Emitter
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr, Unsupported, call, cast, constant, select
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.llvm import Function, Module, Val, i64, literal
from opscript.ops.core.elementary import polynomial
from opscript.types.dtypes import FLOAT64, INT32, INT64, DType
from opscript.types.sizes import Symbol

m = NativeMath()
Pair = tuple[Expr, Expr]  # a sum that has twice the digits of one float

_LN2 = (0.6931471805599453, 2.3190468138462996e-17)
_CHUNK_BITS, _CHUNKS = 48, 25


class DeviceEmitter(Emitter):
    def _libm(self, expr: Expr, *operands: Val) -> Val:
        if expr.data not in _FUNCTIONS:
            raise Unsupported(f"a GPU has no {expr.data}")
        name = f"{expr.data}_{expr.dtype.name}"
        if name not in self.f.module.declarations:
            _Definition(self.f.module, name, expr.dtype, len(operands)).write(_FUNCTIONS[expr.data])
        return self.f.call(operands[0].type, name, *operands)


class _Definition:
    """A function that is being written. Formulas have no loops, so the two that need one have variables here."""

    def __init__(self, module: Module, name: str, dtype: DType, count: int) -> None:
        self.f = Function(module, literal(0.0, dtype).type)
        self.frame, self.name, self.dtype, self._count = Frame(self.f), name, dtype, 0
        self.frame.make_emitter = DeviceEmitter
        self.arguments = [self.variable(self.f.parameter(self.f.result), dtype) for _ in range(count)]

    def variable(self, value: Val | Expr, dtype: DType = FLOAT64) -> Expr:
        self._count += 1
        self.frame.set(symbol := Symbol(f"v{self._count}"), value if isinstance(value, Val) else self.value(value))
        return expressions.variable(symbol, dtype)

    def value(self, expr: Expr) -> Val:
        return self.frame.emitter().value(expr)

    def assign(self, variables: Sequence[Expr], values: Sequence[Expr]) -> None:
        emitter = self.frame.emitter()
        for variable, value in zip(variables, list(map(emitter.value, values))):
            self.frame.set(variable.data, value)

    def write(self, formula: Callable[..., Expr]) -> None:
        found = formula(self, *(cast(each, FLOAT64) for each in self.arguments))
        self.f.do(f"ret {self.value(cast(found, self.dtype))}")
        self.f.result = f"internal {self.f.result}"
        self.f.module.add(self.f, self.name, "noinline")


def _fma(a: object, b: object, c: object) -> Expr:
    return call("intrinsic", "fma", a, b, c)


def _usual(formula: Expr) -> Expr:
    """A formula without its call for rare arguments."""
    return formula.args[1] if formula.op == "rare" else formula


def _sum(a: Expr, b: Expr) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _product(a: Expr, b: Expr | float) -> Pair:
    return a * b, _fma(a, b, -(a * b))


def _scaled(x: Expr, power: Expr) -> Expr:
    return Expr("scale", FLOAT64, x, cast(power, FLOAT64))


def _fmod(d: _Definition, x: Expr, y: Expr) -> Expr:
    """Each pass takes away an exact multiple of the divisor, which clears up to 40 bits."""
    size, unit = m.abs(x), m.abs(y)
    is_valid = (size < math.inf) & (unit > 0)
    rest = d.variable(select(is_valid, size, math.nan))
    with d.f.forever() as end:
        d.f.jump_unless(d.value(rest >= unit), end, "")
        power = m.maximum(m.frexp(rest)[1] - m.frexp(unit)[1] - 40, 0)
        step = _scaled(_scaled(unit, power >> 1), power - (power >> 1))
        times = m.floor(rest / step)
        left = _fma(-times, step, rest)
        d.assign([rest], [select(left < 0, _fma(1 - times, step, rest), left)])
    return m.copysign(rest, x)


@functools.cache
def _two_over_pi() -> list[int]:
    """Its binary digits, in chunks, by Machin's formula."""
    bits = _CHUNK_BITS * _CHUNKS
    one = 1 << bits + 64
    fifth, other = (
        sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4)) for n in (5, 239)
    )
    digits = (one << bits) // (8 * fifth - 2 * other)
    return [digits >> _CHUNK_BITS * at & (1 << _CHUNK_BITS) - 1 for at in reversed(range(_CHUNKS))]


def _sinusoid(quarter_turns: int, d: _Definition, x: Expr) -> Expr:
    """Payne and Hanek: only the fraction of x * 2 / pi matters, and each chunk's product with x is exact."""
    f, chunks = d.f, ", ".join(str(literal(float(each), FLOAT64)) for each in _two_over_pi())
    f.module.declarations["two_over_pi"] = (
        f"@two_over_pi = internal addrspace(1) constant [{_CHUNKS} x double] [{chunks}]"
    )
    rest, high, low = d.variable(x), d.variable(constant(0, FLOAT64)), d.variable(constant(0, FLOAT64))
    with f.count(i64(0), i64(_CHUNKS)) as index:
        chunk = f.load(
            "double", f.offset(Val("ptr", "addrspacecast (ptr addrspace(1) @two_over_pi to ptr)"), index, "double")
        )
        shifted, total, error = rest * 2.0**-_CHUNK_BITS, high, low
        for part in _product(shifted, d.variable(chunk)):
            total, lost = _sum(total, part - m.rint(part * 0.25) * 4)
            error = error + lost
        d.assign([rest, high, low], [shifted, total, error])
    quadrant = m.rint(high)
    angle = ((high - quadrant) + low) * (math.pi / 2)
    turns = cast(select(quadrant == quadrant, quadrant, 0), INT64) + quarter_turns
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(20)]
    found = select(
        (turns & 1) != 0, polynomial(m, angle * angle, series[::2]), angle * polynomial(m, angle * angle, series[1::2])
    )
    return select((turns & 2) != 0, -found, found)


def _pow(d: _Definition, x: Expr, y: Expr) -> Expr:
    """2 ** (y * log2|x|), with the exponent in two floats."""
    size = m.abs(x)
    mantissa, exponent = m.frexp(size)
    is_low = mantissa < math.sqrt(0.5)
    near_one, whole = select(is_low, mantissa * 2, mantissa), cast(select(is_low, exponent - 1, exponent), FLOAT64)
    above, above_error = _sum(near_one, constant(1, FLOAT64))
    s = (near_one - 1) / above
    s_error = (_fma(-s, above, near_one - 1) - s * above_error) / above
    tail = s * s * s * polynomial(m, s * s, [2 / n for n in range(3, 28, 2)]) + 2 * s_error * (1 + s * s)
    logarithm, logarithm_error = _sum(2 * s, tail)
    (first, first_error), (second, second_error) = _product(y, whole), _product(y, logarithm)
    power = m.rint(first + second * math.log2(math.e))
    rest, rest_error = _sum(first, -power)
    in_nats, in_nats_error = _product(rest, _LN2[0])
    errors = in_nats_error + rest * _LN2[1] + (first_error + rest_error) * _LN2[0] + second_error + y * logarithm_error
    found = _scaled(m.exp((in_nats + second) + errors), m.minimum(m.maximum(power, -2000), 2000))
    is_whole = m.rint(y) == y
    is_exact = (m.rint(size) == size) & (found < 2.0**48) & (m.abs(found - m.rint(found)) <= found * 2.0**-51)
    found = select(is_exact, m.rint(found), found)
    is_extreme = (size == 0) | (size == math.inf) | ~(m.abs(power) < 2000)
    found = select(is_extreme, select((size > 1) == (y > 0), math.inf, constant(0, FLOAT64)), found)
    found = select(size == 1, 1, found)
    found = select(is_whole & (m.rint(y * 0.5) != y * 0.5), m.copysign(found, x), found)
    is_undefined = (x != x) | (y != y) | ((x < 0) & (size < math.inf) & ~is_whole)
    return select((x == 1) | (y == 0), 1, select(is_undefined, math.nan, found))


def _lgamma(d: _Definition, x: Expr) -> Expr:
    """A negative argument is reflected."""
    size = select(x < 0, 1 - x, x)
    logarithm = m.log(size)
    found = select(size < 1e-30, -logarithm, select(size < 1e30, _usual(m.gammaln(size)), size * (logarithm - 1)))
    found = select((size == 1) | (size == 2), 0, found)
    reflected = math.log(math.pi) - m.log(m.abs(m.sin((x - m.rint(x)) * math.pi))) - found
    return select(m.isinf(x), math.inf, select(x < 0, reflected, found))


def _log10(d: _Definition, x: Expr) -> Expr:
    """It is asked only where the answer is within a few rounding errors of a whole number."""
    found = m.log(x) * math.log10(math.e)
    return m.rint(found) if d.dtype == FLOAT64 else found


def _half_exp(x: Expr) -> Expr:
    root = m.exp(m.abs(x) * 0.5)
    return root * (root * 0.5)


def _hypot(d: _Definition, x: Expr, y: Expr) -> Expr:
    far, near = m.maximum(m.abs(x), m.abs(y)), m.minimum(m.abs(x), m.abs(y))
    found = far * m.sqrt(_fma(near / far, near / far, 1))
    return select(m.isinf(x) | m.isinf(y), math.inf, select(far == 0, 0, found))


def _atan2(d: _Definition, y: Expr, x: Expr) -> Expr:
    """Of the origin, or of a point so far that its coordinates cannot be added."""

    def nearer(mine: Expr, other: Expr) -> Expr:
        return m.copysign(select(m.isinf(mine), 1, select(m.isinf(other) & (mine == mine), 0, mine * 0.25)), mine)

    across = select((x == 0) & (y == 0), m.copysign(1, x), nearer(x, y))
    return _usual(m.arctan2(nearer(y, x), across))


def _nextafter(d: _Definition, *_: Expr) -> Expr:
    x, y = d.arguments
    bits = Expr("bitcast", INT64 if d.dtype == FLOAT64 else INT32, x)
    moved = Expr("bitcast", d.dtype, select((x < y) == (x > 0), bits + 1, bits - 1))
    least = m.copysign(Expr("bitcast", d.dtype, constant(1, bits.dtype)), y)
    return select((x != x) | (y != y), x + y, select(x == y, y, select(x == 0, least, moved)))


def _cbrt(d: _Definition, x: Expr) -> Expr:
    root = m.copysign(m.exp(m.log(m.abs(x)) / 3), x)
    return select((x == 0) | ~m.isfinite(x), x, root + (x / (root * root) - root) / 3)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "fmod": _fmod,
    "sin": functools.partial(_sinusoid, 0),
    "cos": functools.partial(_sinusoid, 1),
    "pow": _pow,
    "lgamma": _lgamma,
    "log10": _log10,
    "sinh": lambda _, x: m.copysign(_half_exp(x), x),
    "cosh": lambda _, x: _half_exp(x),
    "asinh": lambda _, x: m.copysign(m.log(m.abs(x)) + _LN2[0], x),
    "acosh": lambda _, x: m.log(x) + _LN2[0],
    "hypot": _hypot,
    "atan2": _atan2,
    "nextafter": _nextafter,
    "cbrt": _cbrt,
}
