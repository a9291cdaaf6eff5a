"""Reductions, running sums and products, and selection by order."""

from collections.abc import Callable

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import extremes, item, items, pad_constant, product, wrap_axes
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import reduced_shape, wrap_dim
from opscript.ops.core.staged import known_to_hold
from opscript.types import dtypes

# (x, axes, keepdims). With no axes it reduces nothing, though it still squares or takes logarithms.
Reduction = Callable[[Tensor, list[int], bool], Tensor]


def total(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.sum(x, axes, keep, dtype=x.dtype) if axes else x


def average(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if not axes or dtypes.is_floating(x.dtype):
        return aten.mean(x, axes, keep) if axes else x
    return aten.div(aten.sum(x, axes, keep), product(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _multiplied(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = aten.prod(x, axis, keep, dtype=x.dtype)
    return x


def _extreme(largest: bool) -> Reduction:
    def reduce(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if any(known_to_hold(x.shape[axis] == 0) for axis in axes):
            return aten.full(reduced_shape(x.shape, axes, keep), extremes(x.dtype)[not largest], dtype=x.dtype)
        return (aten.amax if largest else aten.amin)(x, axes, keep) if axes else x

    return reduce


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.logsumexp(x, axes, keep) if axes else x


def _in_floats(reduce: Reduction) -> Reduction:
    def widened(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        wide = dtypes.for_arithmetic(x.dtype) if dtypes.is_floating(x.dtype) else dtypes.FLOAT64
        return reduce(cast(x, wide), axes, keep)

    return widened


def _declare_reduction(name: str, reduce: Reduction, last_with_attribute: int = 17) -> None:
    def over(x: Tensor, axes: list[int] | None, keep: bool, none_means_none: bool = False) -> Tensor:
        chosen = wrap_axes(axes or ([] if none_means_none else range(x.ndim)), x.ndim) if x.ndim else []
        return cast(reduce(x, chosen, keep), x.dtype)

    newest = "Tensor? axes=None, *, bool keepdims=True, bool noop_with_empty_axes=False"
    onnx_op(f"{name}(Tensor data, {newest}) -> Tensor")(lambda x, axes, *options: over(x, items(axes), *options))
    onnx_op(f"{name}.until{last_with_attribute}(Tensor data, *, int[]? axes=None, bool keepdims=True) -> Tensor")(over)


_declare_reduction("ReduceSum", total, 12)
_declare_reduction("ReduceMean", average)
_declare_reduction("ReduceProd", _multiplied)
_declare_reduction("ReduceMax", _extreme(largest=True))
_declare_reduction("ReduceMin", _extreme(largest=False))
_declare_reduction("ReduceL1", lambda x, *rest: total(aten.abs(x), *rest))
_declare_reduction("ReduceSumSquare", lambda x, *rest: total(aten.mul(x, x), *rest))
_declare_reduction("ReduceL2", _in_floats(lambda x, *rest: aten.sqrt(total(aten.mul(x, x), *rest))))
_declare_reduction("ReduceLogSum", _in_floats(lambda x, *rest: aten.log(total(x, *rest))))
_declare_reduction("ReduceLogSumExp", _in_floats(_log_sum_exp))


def _declare_search(name: str) -> None:
    @onnx_op(f"{name}(Tensor data, *, int axis=0, bool keepdims=True, bool select_last_index=False) -> Tensor")
    def search(x: Tensor, axis: int, keep: bool, last: bool) -> Tensor:
        first = aten[name.lower()]
        if not last:
            return first(x, axis, keep)
        return aten.sub(x.shape[wrap_dim(axis, x.ndim)] - 1, first(aten.flip(x, [axis]), axis, keep))


def _declare_running(name: str, neutral: int) -> None:
    @onnx_op(f"{name}(Tensor x, Tensor axis, *, bool exclusive=False, bool reverse=False) -> Tensor")
    def running(x: Tensor, given_axis: Tensor, exclusive: bool, reverse: bool) -> Tensor:
        axis = wrap_dim(item(given_axis), x.ndim)
        values = aten.flip(x, [axis]) if reverse else x
        if exclusive:
            later = [0] * (x.ndim - axis - 1)
            values = aten.slice(pad_constant(values, [1, *later], [0, *later], neutral), axis, 0, x.shape[axis])
        result = aten[name.lower()](values, axis, dtype=x.dtype)
        return aten.flip(result, [axis]) if reverse else result


_declare_search("ArgMax")
_declare_search("ArgMin")
_declare_running("CumSum", 0)
_declare_running("CumProd", 1)


@onnx_op(
    "TopK(Tensor X, Tensor K, *, int axis=-1, bool largest=True, bool sorted=True) -> (Tensor Values, Tensor Indices)"
)
def top_k(x: Tensor, k: Tensor, axis: int, largest: bool, _: bool) -> Pair:
    return aten.topk(x, item(k), axis, largest, True)


@onnx_op("TopK.until9(Tensor X, *, int k, int axis=-1) -> (Tensor Values, Tensor Indices)")
def top_k_by_attribute(x: Tensor, k: int, axis: int) -> Pair:
    return aten.topk(x, k, axis, True, True)
