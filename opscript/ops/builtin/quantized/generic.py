"""ATen's operators that compute with quantized tensors too. Those that only move elements need nothing."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.quantized.layers import concatenated
from opscript.ops.builtin.quantized.levels import (
    centred,
    from_real,
    is_quantized,
    levels_of,
    nearest_levels,
    real,
    scheme_of,
)
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import aten, get_overloads
from opscript.ops.core.staged import is_tensor
from opscript.types.quantization import Quantization

Call = Callable[..., Any]  # the operator on plain tensors


def _on_levels(call: Call, x: Tensor, *rest: object) -> object:
    """For an operator that picks elements, by their place or their order. It may give their indices too."""
    result = call(levels_of(x), *rest)
    if isinstance(result, tuple):
        return aten._bitcast(result[0], x.dtype), *result[1:]
    return aten._bitcast(result, x.dtype)


def _on_steps(call: Call, x: Tensor, *rest: object) -> Tensor:
    """For an operator that commutes with scaling. Its ties are then exact, and go to the even level as in torch."""
    dtype, _, zero_point = scheme_of(x)
    return aten._bitcast(nearest_levels(aten.add(call(centred(x), *rest), zero_point), 0, dtype), x.dtype)


def _on_real(call: Call, x: Tensor, *rest: object) -> Tensor:
    return from_real(call(real(x), *rest), scheme_of(x))


def _bounded(low: int, high: int) -> Call:
    """For a function whose values lie in a fixed range, which the levels then cover."""

    def rule(call: Call, x: Tensor) -> Tensor:
        dtype = scheme_of(x).levels
        scale = (high - low) / 2 ** (8 * dtype.itemsize)
        return from_real(call(real(x)), Quantization(dtype, scale, np.iinfo(dtype).min - int(low / scale)))

    return rule


def _compared(call: Call, *operands: object) -> object:
    return call(*(real(each) if is_tensor(each) else each for each in operands))


def _stacked(_: Call, parts: list[Tensor], dim: int) -> Tensor:
    return concatenated([aten.unsqueeze(each, dim) for each in parts], dim)


def _by_rank(*names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names for rank in (1, 2, 3))


_RULES: dict[str, Call] = {
    "max min sort topk channel_shuffle": _on_levels,
    _by_rank("max_pool", "upsample_nearest", "_upsample_nearest_exact"): _on_levels,
    f"relu leaky_relu mean std upsample_bilinear2d {_by_rank('avg_pool', 'adaptive_avg_pool')}": _on_steps,
    "relu6 hardtanh clamp threshold gelu pad constant_pad_nd masked_fill grid_sampler": _on_real,
    "sigmoid hardsigmoid": _bounded(0, 1),
    "tanh": _bounded(-1, 1),
    "eq ne lt le gt ge equal": _compared,
    "cat": lambda _, parts, dim: concatenated(parts, dim),
    "stack": _stacked,
}


def _caller(operator: Operator) -> Call:
    def call(*arguments: object) -> object:
        declared = list(zip(operator.schema.arguments, arguments))
        keywords = {argument.name: value for argument, value in declared if argument.kwarg_only}
        overload = get_overloads(operator.name).narrow(operator.overload_name or "default")
        return overload(*(value for argument, value in declared if not argument.kwarg_only), **keywords)

    return call


def _declare(operator: Operator, rule: Call) -> None:
    call = _caller(operator)

    @composite(f"quantized_{operator.text}", effects=operator.effects)
    def either(first: object, *rest: object) -> object:
        tensors = first if isinstance(first, list) else [first]
        has_levels = any(is_tensor(each) and is_quantized(each) for each in tensors)
        return rule(call, first, *rest) if has_levels else call(first, *rest)


def _declare_in_place(operator: Operator, functional: str) -> None:
    """An array cannot take another dtype, so a result with a new scale is a new tensor."""
    call, text = _caller(operator), re.sub(r"-> .*", "-> Tensor", operator.text)

    @composite(f"quantized_{text}", effects=Effect.ALIASES)
    def either(x: Tensor, *rest: object) -> object:
        if not is_quantized(x):
            return call(x, *rest)
        result = get_overloads(functional)(x, *rest)
        return aten.copy_(x, result) if result.dtype == x.dtype else result


for _names, _rule in _RULES.items():
    for _name in _names.split():
        for _operator in get_overloads(f"aten::{_name}").operators:
            if not _operator.is_out_form:
                _declare(_operator, _rule)

for _name in (
    "relu",
    "relu6",
    "leaky_relu",
    "hardtanh",
    "clamp",
    "threshold",
    "masked_fill",
    "hardsigmoid",
    "sigmoid",
    "tanh",
):
    for _operator in get_overloads(f"aten::{_name}_").operators:
        _declare_in_place(_operator, f"quantized_aten::{_name}")
