"""The calls that mean the same, where no decomposition says so: each rule leads towards what one would write by hand.

A rule takes an operator's arguments as a composite does. One that needs more than the graph says does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from opscript.ir import Kind, Node, Value
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import StagedTensor, Undecided
from opscript.types import TENSOR

Tensor: TypeAlias = StagedTensor
Ints: TypeAlias = Sequence[int]
Rule = TypeVar("Rule", bound=Callable[..., object])

# By the operator's full name. A rule gives the first result, or None where it does not apply.
SYNONYMS: dict[str, Callable[..., object]] = {}


def _synonym_of(*names: str) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        SYNONYMS.update(dict.fromkeys(names, rule))
        return rule

    return declare


def _spatial_rank(weight: Tensor, *options: Ints | None) -> int:
    """One number may stand for several, so only a longer option tells."""
    longest = max(len(option or ()) for option in options)
    count = longest if longest > 1 else weight.ndim - 2
    if not 1 <= count <= 3:
        raise Undecided("a convolution that has no name of its own")
    return count


@_synonym_of("aten::convolution", "aten::_convolution", "aten::_convolution.deprecated")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *tuning: bool,
) -> object:
    count = _spatial_rank(weight, stride, padding, dilation)
    stride, padding, dilation, output_padding = (
        [*each] * count if len(each) == 1 else each for each in (stride, padding, dilation, output_padding)
    )
    if transposed:
        transpose = getattr(aten, f"conv_transpose{count}d")
        return transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(aten, f"conv{count}d")(x, weight, bias, stride, padding, dilation, groups)


def _even_padding(pads: Ints | None, count: int, auto_pad: str) -> Ints:
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * count)
    if auto_pad not in ("NOTSET", "VALID") or pads[:count] != pads[count:]:
        raise Undecided("padding that may differ between the two ends")
    return pads[:count]


@_synonym_of("onnx::Conv")
def _onnx_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    kernel: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> object:
    count = _spatial_rank(weight, kernel, strides, dilations)
    ones, padding = [1] * count, _even_padding(pads, count, auto_pad)
    return getattr(aten, f"conv{count}d")(x, weight, bias, strides or ones, padding, dilations or ones, groups)


def _normalised(x: Tensor, parameters: Sequence[Tensor | None], eps: float) -> object:
    """With running statistics, neither the momentum nor the choice of cuDNN matters."""
    return aten.batch_norm(x, *parameters, False, 0.1, eps, False)


@_synonym_of("aten::batch_norm", "aten::native_batch_norm", "aten::_native_batch_norm_legit")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *tuning: bool,
) -> object:
    return None if training else _normalised(x, [weight, bias, mean, variance], eps)


@_synonym_of("aten::_native_batch_norm_legit_no_training", "aten::_batch_norm_no_update")
def _batch_norm_in_eval_mode(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> object:
    return _normalised(x, [weight, bias, mean, variance], eps)


@_synonym_of("onnx::BatchNormalization.until13")
def _old_onnx_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *unused: float
) -> object:
    return _normalised(x, [scale, bias, mean, variance], eps)


@_synonym_of("onnx::BatchNormalization")
def _onnx_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, momentum: float, training: bool
) -> object:
    return None if training else _normalised(x, [scale, bias, mean, variance], eps)


@_synonym_of("aten::max_pool2d", "aten::max_pool2d_with_indices")
def _max_pool(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> object:
    return aten.max_pool2d(x, kernel, kernel if stride == [] else stride, padding, dilation, ceil_mode)


@_synonym_of("functional::max_pool2d")
def _functional_max_pool(
    x: Tensor, kernel: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool, with_indices: bool
) -> object:
    return (
        None
        if with_indices
        else aten.max_pool2d(x, kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
    )


@_synonym_of("onnx::MaxPool")
def _onnx_max_pool(
    x: Tensor,
    storage_order: int,
    ceil_mode: bool,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> object:
    padding = _even_padding(pads, len(kernel), auto_pad)
    if len(kernel) != 2 or ceil_mode or any(2 * amount > size for amount, size in zip(padding, kernel)):
        return None
    return aten.max_pool2d(x, kernel, strides or [1, 1], padding, dilations or [1, 1], False)


@_synonym_of("aten::clone")
def _clone(x: Tensor, memory_format: str | None) -> object:
    """Matching sees through this only where nothing else holds `x`. Exporters leave it in place of a dropout."""
    return x if memory_format is None else None


@_synonym_of("onnx::Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, transpose_a: bool, transpose_b: bool
) -> object:
    is_linear = alpha == 1 and beta == 1 and transpose_b and not transpose_a and (c is None or c.ndim == 1)
    return aten.linear(a, b, c) if is_linear else None


@_synonym_of("aten::addmm")
def _addmm(bias: Tensor, x: Tensor, columns: Tensor, beta: float, alpha: float) -> object:
    return aten.linear(x, _untransposed(columns), bias) if alpha == 1 and beta == 1 and bias.ndim == 1 else None


def _untransposed(matrix: Tensor) -> Tensor:
    """The matrix of which this one is the transpose. The node that transposes it becomes part of the spelling."""
    node = None if matrix.value is None else matrix.value.node
    if node is not None and node.kind in ("aten::t", "aten::permute"):
        orders = [value.node for value in node.inputs[1:]]
        if all(each and each.kind == Kind.LIST_CONSTRUCT and _constants(each.inputs) == [1, 0] for each in orders):
            return Behind(node)
    raise Undecided("a matrix that is no transpose")


def _constants(values: Sequence[Value]) -> list[object]:
    return [value.constant for value in values if value.is_constant]


class Behind(StagedTensor):
    """The first input of a node that comes before the one being spelled."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs[0], TENSOR)
        self.node = node
