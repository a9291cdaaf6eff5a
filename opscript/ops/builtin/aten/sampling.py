"""Random numbers. Each distribution is written once, for the method that fills a tensor and for its factories."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from opscript.ops.builtin.aten.factories import factory, with_requires_grad
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS, preserved
from opscript.ops.core.memory import require_writable
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import limits, partly_known, require_broadcasts, require_sizes, same_dtype
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import is_tensor, meta, require
from opscript.ops.primitives.factories import LIKE, OPTIONS, chosen
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType

RANDOM = Effect.RANDOM
_SOURCE = "Generator? generator=None"
_INTEGER_OPTIONS = OPTIONS.replace("dtype=None", "dtype=long")


@functools.cache
def _stream() -> Any:
    from opscript.ops.core import random_stream  # numpy.random is slow to import

    return random_stream


def _or_default(generator: object) -> Any:
    return _stream().default_generator() if generator is None else generator


@kernel("aten::manual_seed(int seed) -> ()", shape=None, effects=RANDOM)
def manual_seed(seed: int) -> None:
    _stream().default_generator().manual_seed(seed)


@kernel("aten::initial_seed() -> int", shape=None, effects=RANDOM)
def initial_seed() -> Any:
    return _stream().default_generator().initial_seed()


@kernel("aten::seed() -> int", shape=None, effects=RANDOM)
def seed() -> Any:
    return _stream().default_generator().seed()


def _filled(x: Array, draw: Callable[..., Any], parameters: Sequence[float], generator: object) -> Array:
    x[...] = draw(_or_default(generator), x, *parameters).reshape(x.shape)
    return x


def distribution(*heads: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare `name_(self, parameters)` from `draw(generator, x, *parameters)`, which gives `x.size` values."""

    def declare(draw: Callable[..., Any]) -> Callable[..., object]:
        def fill(x: Array, *arguments: Any) -> Array:
            require_writable(x)
            return _filled(x, draw, arguments[:-1], arguments[-1])

        for head in heads:
            name, _, parameters = head.removesuffix(")").partition("(")
            arguments = ", ".join(filter(None, ["Tensor(a!) self", parameters, "*", _SOURCE]))
            rule = same_dtype(lambda x, *_: x.shape)
            kernel(f"aten::{name}({arguments}) -> Tensor(a!)", shape=rule, effects=RANDOM)(fill)
        return draw

    return declare


def _inexact(x: Tensor, name: str) -> DType:
    if not dtypes.is_inexact(x.dtype):
        raise NotImplementedError(f"{name} needs a floating-point tensor, not {x.dtype}")
    return dtypes.to_real(x.dtype)


def _as_complex(x: Array, draw: Callable[[int], Array]) -> Array:
    """As many values as `x` has, each made of two draws if it is complex."""
    return draw(2 * x.size).astype(x.real.dtype).view(x.dtype) if x.dtype.kind == "c" else draw(x.size)


@distribution("uniform_(float from=0., float to=1.)")
def uniform(source: "np.random.Generator", x: Array, low: float, high: float) -> Array:
    dtype = _inexact(x, "uniform_")
    require(low <= high, "uniform_ needs from <= to, not {} and {}", low, high)

    def draw(count: int) -> Any:
        values = (_stream().uniform(source, count, dtype) * (high - low) + low).astype(dtype, copy=False)
        values[values == high] = low  # rounding may reach the bound that is left out
        return values

    return _as_complex(x, draw)


@distribution("normal_(float mean=0., float std=1.)")
def normal(source: "np.random.Generator", x: Array, mean: float, std: float) -> Array:
    dtype = _inexact(x, "normal_")
    require(std >= 0, "a standard deviation cannot be negative, as {} is", std)
    std = std / math.sqrt(2) if x.dtype.kind == "c" else std
    return _as_complex(x, lambda count: _stream().normal(source, count, dtype) * std + mean)


@distribution("log_normal_(float mean=1., float std=2.)")
def log_normal(source: "np.random.Generator", x: Array, mean: float, std: float) -> object:
    _inexact(x, "log_normal_")
    require(std > 0, "log_normal_ needs a positive std, not {}", std)
    return np.exp(_stream().normal_one_by_one(source, x.size) * std + mean)


def _doubles(source: "np.random.Generator", x: Array) -> Array:
    drawn: Array = _stream().uniform(source, x.size, FLOAT64)
    return drawn


@distribution("exponential_(float lambd=1.)")
def exponential(source: "np.random.Generator", x: Array, rate: float) -> Array:
    _inexact(x, "exponential_")
    require(rate > 0, "exponential_ needs a positive rate, not {}", rate)
    return -np.log1p(-_doubles(source, x)) / rate


@distribution("cauchy_(float median=0., float sigma=1.)")
def cauchy(source: "np.random.Generator", x: Array, median: float, sigma: float) -> object:
    _inexact(x, "cauchy_")
    require(sigma > 0, "cauchy_ needs a positive sigma, not {}", sigma)
    return median + sigma * np.tan(math.pi * (_doubles(source, x) - 0.5))


@distribution("geometric_(float p)")
def geometric(source: "np.random.Generator", x: Array, p: float) -> Array:
    require(0 < p < 1, "geometric_ needs a probability between 0 and 1, not {}", p)
    return np.ceil(np.log(_doubles(source, x)) / math.log1p(-p))


@distribution("bernoulli_.Tensor(Tensor p)", "bernoulli_.float(float p=0.5)")
def bernoulli(source: "np.random.Generator", x: Array, p: float) -> Any:
    require(np.all((p >= 0) & (p <= 1)), "a probability must be between 0 and 1")
    if not is_tensor(p):
        return _doubles(source, x) < p
    require_broadcasts(p.shape, x.shape)
    return _stream().uniform(source, x.size, dtypes.for_arithmetic(_inexact(p, "bernoulli"))).reshape(x.shape) < p


@distribution("random_.from(int from, int? to)", "random_.to(int to)", "random_()")
def whole_numbers(source: "np.random.Generator", x: Array, *bounds: int) -> object:
    """With no upper bound, every whole number that the dtype holds exactly may come."""
    low, high = bounds if len(bounds) == 2 else (0, *(bounds or [None]))
    least, most = (0, 1) if x.dtype == BOOL else (limits(x.dtype).min, limits(x.dtype).max)
    if high is None:
        high = 1 + (2 ** (limits(x.dtype).nmant + 1) if dtypes.is_inexact(x.dtype) else most)
    require(low < high, "the range from {} to {} is empty", low, high)
    require(float(least) <= low and high - 1 <= float(most), "{} cannot hold all of {} to {}", x.dtype, low, high)
    return _stream().integers(source, x.size, low, high)


class Request(NamedTuple):
    """What a call of a factory asks for."""

    shape: Sequence[int]
    dtype: DType
    parameters: Sequence[float] = ()  # of the distribution


def _declare_factory(schema: str, draw: Callable[..., object], request: Callable[..., Request]) -> None:
    """`request` takes the schema's arguments but `generator`. A schema with none gets a twin that has one."""
    name, _, rest = schema.partition("(")
    position = rest.partition("*")[0].count(",")  # of the first keyword

    def declare(text: str, takes_generator: bool) -> None:
        def requested(given: Sequence[object]) -> Request:
            return request(*given[:position], *given[position + takes_generator :])

        def rule(*given: Tensor | None) -> TensorType:
            shape, dtype, _ = requested(given)
            return partly_known(dtype, require_sizes, shape)

        layout = (
            evolve(preserved(text.replace("*,", "").count(",")), is_by_input=False)
            if "MemoryFormat" in text
            else CONTIGUOUS
        )

        @kernel(*(with_requires_grad(text) if "Layout" in text else [text]), shape=rule, effects=RANDOM, layout=layout)
        def make(*given: object) -> Array:
            shape, dtype, parameters = requested(given)
            return _filled(np.empty(shape, dtype), draw, parameters, given[position] if takes_generator else None)

    declare(f"aten::{schema} -> Tensor", _SOURCE in schema)
    if _SOURCE not in schema:
        overload = f"{name}_generator" if "." in name else f"{name}.generator"
        declare(f"aten::{overload}({rest.replace('*,', '*, Generator? generator,')} -> Tensor", True)


def _sized(default: DType, shape: Sequence[int], options: Sequence[Any], *parameters: int) -> Request:
    return Request(shape, chosen(default, *options), parameters)


def _like(x: Tensor, options: Sequence[Any], *parameters: int) -> Request:
    return Request(x.shape, chosen(x.dtype, *options), parameters)


for _name, _draw in (("rand", uniform), ("randn", normal)):
    _declare_factory(f"{_name}(SymInt[] size, *, {OPTIONS})", _draw, lambda size, *o: _sized(FLOAT32, size, o, 0, 1))
    _declare_factory(f"{_name}_like(Tensor self, *, {LIKE})", _draw, lambda x, *o: _like(x, o, 0, 1))

_FACTORIES: dict[str, tuple[Callable[..., Any], Callable[..., Request]]] = {
    f"randint(SymInt high, SymInt[] size, *, {_INTEGER_OPTIONS})": (
        whole_numbers,
        lambda high, size, *options: _sized(INT64, size, options, high),
    ),
    f"randint.low(SymInt low, SymInt high, SymInt[] size, *, {_INTEGER_OPTIONS})": (
        whole_numbers,
        lambda low, high, size, *options: _sized(INT64, size, options, low, high),
    ),
    f"randint_like(Tensor self, SymInt high, *, {LIKE})": (
        whole_numbers,
        lambda x, high, *options: _like(x, options, high),
    ),
    f"randint_like.low_dtype(Tensor self, SymInt low, SymInt high, *, {LIKE})": (
        whole_numbers,
        lambda x, low, high, *options: _like(x, options, low, high),
    ),
    f"normal.float_float(float mean, float std, SymInt[] size, *, {_SOURCE}, {OPTIONS})": (
        normal,
        lambda mean, std, size, *options: _sized(FLOAT32, size, options, mean, std),
    ),
    f"uniform(Tensor self, float from=0., float to=1., *, {_SOURCE})": (uniform, lambda x, *ends: _like(x, (), *ends)),
    f"bernoulli(Tensor self, *, {_SOURCE})": (bernoulli, lambda p: _like(p, (), p)),
    f"bernoulli.p(Tensor self, float p, *, {_SOURCE})": (bernoulli, lambda x, p: _like(x, (), p)),
    f"bernoulli.Tensor(Tensor self, Tensor p, *, {_SOURCE})": (bernoulli, lambda x, p: _like(x, (), p)),
}
for _schema, (_draw, _request) in _FACTORIES.items():
    _declare_factory(_schema, _draw, _request)


def _permutation_type(count: int, generator: object, *options: Any) -> TensorType:
    require(count >= 0, "randperm needs a count that is not negative, not {}", count)
    return meta(chosen(INT64, *options), [count])


@kernel(
    f"aten::randperm.generator(SymInt n, *, Generator? generator, {_INTEGER_OPTIONS}) -> Tensor",
    shape=_permutation_type,
    effects=RANDOM,
)
def permutation(count: int, generator: object, *options: DType | None) -> Any:
    dtype = _permutation_type(count, generator, *options).dtype
    return _or_default(generator).permutation(count).astype(dtype)


@factory(f"aten::randperm(SymInt n, *, {_INTEGER_OPTIONS}) -> Tensor", effects=RANDOM)
def randperm(count: int, *options: Any) -> Tensor:
    return aten.randperm(count, generator=None, dtype=chosen(INT64, *options))


@composite(
    f"aten::normal.Tensor_float(Tensor mean, float std=1., *, {_SOURCE}) -> Tensor",
    f"aten::normal.float_Tensor(float mean, Tensor std, *, {_SOURCE}) -> Tensor",
    f"aten::normal.Tensor_Tensor(Tensor mean, Tensor std, *, {_SOURCE}) -> Tensor",
    effects=RANDOM,
)
def normal_around(mean: Tensor | float, std: Tensor | float, generator: Any) -> Tensor:
    tensors = [x for x in (mean, std) if is_tensor(x)]
    valid = aten.Bool(aten.all(aten.ge(std, 0))) if is_tensor(std) else std >= 0
    require(valid, "a standard deviation cannot be negative")
    standard = aten.randn(broadcast_shapes(*(x.shape for x in tensors)), generator=generator, dtype=tensors[0].dtype)
    return aten.to(aten.add(aten.mul(standard, std), mean), standard.dtype)


@kernel(f"aten::poisson(Tensor self, {_SOURCE}) -> Tensor", shape=same_dtype(lambda x, _: x.shape), effects=RANDOM)
def poisson(rates: Array, generator: object) -> Array:
    return np.array(_or_default(generator).poisson(rates), _inexact(rates, "poisson"))


def _multinomial_type(weights: Tensor, count: int, replacement: bool, generator: object) -> TensorType:
    require(weights.ndim in (1, 2), "multinomial needs weights of rank 1 or 2, not {}", weights.ndim)
    require(dtypes.is_floating(weights.dtype), "multinomial needs floating-point weights, not {}", weights.dtype)
    require(count > 0, "multinomial needs a positive number of samples")
    choices = weights.shape[-1]
    require(replacement | (count <= choices), "{} choices cannot give {} samples without replacement", choices, count)
    return meta(INT64, [*weights.shape[:-1], count])


@kernel(
    f"aten::multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, {_SOURCE}) -> Tensor",
    shape=_multinomial_type,
    effects=RANDOM,
)
def multinomial(weights: Array, count: int, replacement: bool, generator: object) -> object:
    _multinomial_type(weights, count, replacement, generator)
    weights, source = weights.astype(FLOAT64), _or_default(generator)
    valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any(-1).all()
    require(valid, "multinomial needs finite weights that are not negative, with a positive one in each row")
    if count == 1 or not replacement:  # a race, in which each choice arrives after an exponential time
        times = exponential(source, weights, 1).reshape(weights.shape) / weights
        return times.argmin(-1)[..., None] if count == 1 else times.argsort(-1)[..., :count].copy()
    totals = weights.cumsum(-1)
    points = _stream().uniform(source, weights[..., 0].size * count, FLOAT64).reshape(*weights.shape[:-1], count)
    return aten.searchsorted(totals / totals[..., -1:], points, right=True)
