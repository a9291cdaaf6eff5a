"""Activations, whose Python functions take an `inplace` flag or guess a dimension."""

from collections.abc import Callable

from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.dtypes import DType


def with_inplace_flag(
    name: str,
    parameters: str,
    body: Callable[..., Tensor],
    effects: Effect = Effect.NONE,
    traits: Trait = Trait.MULTI_PASS,
) -> None:
    """Declare `name(input, ..., inplace=False)`. A call that leaves the flag out is known to write nothing."""
    parameters = parameters and f", {parameters}"

    @composite(f"functional::{name}(Tensor input{parameters}) -> Tensor", effects=effects, traits=traits)
    def plain(x: Tensor, *rest: object) -> Tensor:
        return body(x, *rest)

    @composite(
        f"functional::{name}.inplace(Tensor(a!) input{parameters}, bool inplace=False) -> Tensor",
        effects=effects | Effect.ALIASES,
        writes_if={"input": "inplace"},
        traits=traits,
    )
    def flagged(x: Tensor, *rest: bool) -> Tensor:
        result = body(x, *rest[:-1])
        return aten.copy_(x, result) if rest[-1] and result is not x else result


def _declare_activation(name: str, parameters: str = "", traits: Trait = Trait.MULTI_PASS) -> None:
    with_inplace_flag(name, parameters, lambda *arguments: aten[name](*arguments), traits=traits)


for _name in ("relu", "relu6", "hardsigmoid", "hardswish"):
    _declare_activation(_name, traits=Trait.SAME_BITS)
for _name in ("selu", "silu", "mish"):
    _declare_activation(_name)
_declare_activation("elu", "Scalar alpha=1.0")
_declare_activation("celu", "Scalar alpha=1.0")
_declare_activation("leaky_relu", "Scalar negative_slope=0.01", Trait.SAME_BITS)
_declare_activation("threshold", "Scalar threshold, Scalar value", Trait.SAME_BITS)


def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    require(low <= high, "min_val {} cannot be greater than max_val {}", low, high, error=ValueError)
    return aten.hardtanh(x, low, high)


with_inplace_flag("hardtanh", "Scalar min_val=-1.0, Scalar max_val=1.0", _hardtanh, traits=Trait.SAME_BITS)
with_inplace_flag(
    "rrelu",
    f"Scalar lower=0.125, Scalar upper={1 / 3}, bool training=False",
    lambda *arguments: aten.rrelu(*arguments),
    Effect.RANDOM,
)


@composite("functional::logsigmoid(Tensor input) -> Tensor", traits=Trait.MULTI_PASS)
def logsigmoid(x: Tensor) -> Tensor:
    return aten.log_sigmoid(x)


@composite("functional::tanhshrink(Tensor input) -> Tensor", traits=Trait.MULTI_PASS)
def tanhshrink(x: Tensor) -> Tensor:
    return aten.sub(x, aten.tanh(x))


@composite("functional::softsign(Tensor input) -> Tensor", traits=Trait.SAME_BITS)
def softsign(x: Tensor) -> Tensor:
    return aten.div(x, aten.add(aten.abs(x), 1))


def _declare_softmax(name: str, body: Callable[..., Tensor]) -> None:
    @composite(
        f"functional::{name}(Tensor input, int? dim=None, int _stacklevel=3, ScalarType? dtype=None) -> Tensor",
        traits=Trait.MULTI_PASS,
    )
    def softmax(x: Tensor, dim: int | None, _stacklevel: int, dtype: DType | None) -> Tensor:
        return body(x, int(x.ndim not in (0, 1, 3)) if dim is None else dim, dtype)


_declare_softmax("softmax", lambda x, dim, dtype: aten.softmax(x, dim, dtype))
_declare_softmax("softmin", lambda x, dim, dtype: aten.softmax(aten.neg(x), dim, dtype))
_declare_softmax("log_softmax", lambda x, dim, dtype: aten.log_softmax(x, dim, dtype))


@composite(
    "functional::gumbel_softmax(Tensor logits, float tau=1, bool hard=False, float eps=1e-10, int dim=-1) -> Tensor",
    effects=Effect.RANDOM,
    traits=Trait.MULTI_PASS,
)
def gumbel_softmax(logits: Tensor, tau: float, hard: bool, eps: float, dim: int) -> Tensor:
    noise = aten.log(aten.exponential_(aten.empty_like(logits)))
    soft = aten.softmax(aten.div(aten.sub(logits, noise), tau), dim)
    return aten.scatter(aten.zeros_like(soft), dim, aten.argmax(soft, dim, True), 1.0) if hard else soft
