"""Activations that have parameters, and the softmax family."""

from collections.abc import Callable

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, positions, product
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import proved


@onnx_op("LeakyRelu(Tensor X, *, float alpha=0.01) -> Tensor")
def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return aten.leaky_relu(x, alpha)


@onnx_op("PRelu(Tensor X, Tensor slope) -> Tensor")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return aten.where(aten.lt(x, 0), aten.mul(x, slope), x)


@onnx_op("ThresholdedRelu(Tensor X, *, float alpha=1.0) -> Tensor")
def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return aten.where(aten.gt(x, alpha), x, 0)


@onnx_op("Elu(Tensor X, *, float alpha=1.0) -> Tensor")
def elu(x: Tensor, alpha: float) -> Tensor:
    return aten.elu(x, alpha)


@onnx_op("Selu(Tensor X, *, float alpha=1.67326319217681884765625, float gamma=1.05070102214813232421875) -> Tensor")
def selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return aten.elu(x, alpha, gamma)


@onnx_op("Celu(Tensor X, *, float alpha=1.0) -> Tensor")
def celu(x: Tensor, alpha: float) -> Tensor:
    return aten.celu(x, alpha)


@onnx_op('Gelu(Tensor X, *, str approximate="none") -> Tensor', approximate=("none", "tanh"))
def gelu(x: Tensor, approximate: str) -> Tensor:
    return aten.gelu(x, approximate=approximate)


@onnx_op("HardSigmoid(Tensor X, *, float alpha=0.2, float beta=0.5) -> Tensor")
def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return aten.clamp(aten.add(aten.mul(x, alpha), beta), 0, 1)


@onnx_op("Softplus(Tensor X) -> Tensor")
def softplus(x: Tensor) -> Tensor:
    return aten.softplus(x, 1, 40)  # from 40 on, even float64 cannot tell the result from x


@onnx_op("Softsign(Tensor input) -> Tensor")
def softsign(x: Tensor) -> Tensor:
    return aten.div(x, aten.add(aten.abs(x), 1))


@onnx_op("Shrink(Tensor input, *, float bias=0.0, float lambd=0.5) -> Tensor")
def shrink(x: Tensor, bias: float, limit: float) -> Tensor:
    above = aten.where(aten.gt(x, limit), aten.sub(x, bias), 0)
    return cast(aten.where(aten.lt(x, -limit), aten.add(x, bias), above), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if proved(x.size == 0):
        return x
    candidates = along(positions(x.shape[wrap_dim(axis, x.ndim)]), axis, x.ndim)
    return cast(aten.eq(candidates, aten.argmax(x, axis, True)), x.dtype)


def _declare_softmax(name: str, normalise: Callable[[Tensor, int], Tensor]) -> None:
    onnx_op(f"{name}(Tensor input, *, int axis=-1) -> Tensor")(normalise)

    @onnx_op(f"{name}.until12(Tensor input, *, int axis=1) -> Tensor")
    def over_all_later_axes(x: Tensor, axis: int) -> Tensor:
        axis = wrap_dim(axis, x.ndim)
        if axis == x.ndim - 1:
            return normalise(x, axis)
        return aten.reshape(normalise(aten.reshape(x, [*x.shape[:axis], product(x.shape[axis:])]), axis), x.shape)


_declare_softmax("Softmax", lambda x, axis: aten.softmax(x, axis))
_declare_softmax("LogSoftmax", lambda x, axis: aten.log_softmax(x, axis))
_declare_softmax("Hardmax", _hardmax)
