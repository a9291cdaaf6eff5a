"""Telling torch's autograd that a kernel has no derivative, so that asking for one fails and is never a silent zero."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from opscript.ops.library.conformance import joined, split_returns
from opscript.schema import FunctionSchema
from opscript.types.containers import leaves, map_leaves


def in_order(schema: FunctionSchema, positional: Sequence[object], keywords: Mapping[str, object]) -> list[object]:
    """Every argument by position. torch leaves out those that have their default values."""
    rest = schema.arguments[len(positional) :]
    return [*positional, *(keywords.get(argument.name, argument.default_value) for argument in rest)]


def written_tensors(torch: Any, schema: FunctionSchema, arguments: Sequence[object]) -> list[Any]:
    written = [value for argument, value in zip(schema.arguments, arguments) if argument.is_write]
    return [leaf for leaf in leaves(written) if isinstance(leaf, torch.Tensor)]


def autograd_kernel(torch: Any, schema: FunctionSchema, overload: Any) -> Callable[..., object]:
    """A kernel for the key `Autograd`. `torch.library.register_autograd` replaces it."""
    refusal = f"{schema.full_name} has no derivative; give it one with opscript.library.register_autograd"

    def without_derivative(sources: Sequence[object], is_view: bool, value: Any) -> object:
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            return _no_derivative(torch).apply(value, refusal, is_view, *(x for x in sources if x is not value))
        return value

    def kernel(keyset: Any, /, *positional: object, **keywords: object) -> object:
        tensors = [leaf for leaf in leaves((positional, keywords)) if isinstance(leaf, torch.Tensor)]
        if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"{schema.full_name} has no derivative in forward mode")
        sources = [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []
        if sources:  # before the write, which autograd may forbid
            for tensor in written_tensors(torch, schema, in_order(schema, positional, keywords)):
                without_derivative(sources, False, tensor)
        with torch._C._AutoDispatchBelowAutograd():
            result = overload.redispatch(keyset & torch._C._after_autograd_keyset, *positional, **keywords)
        if not sources or not schema.returns:
            return result
        values = [
            value
            if item.is_write
            else map_leaves(functools.partial(without_derivative, sources, bool(item.alias_info)), value)
            for item, value in zip(schema.returns, split_returns(schema, result))
        ]
        return joined(values)

    return kernel


@functools.cache
def _no_derivative(torch: Any) -> Any:
    """An `autograd.Function` that makes a tensor depend on some others, in a way that cannot be followed back."""

    def forward(context: Any, tensor: object, refusal: str, is_view: bool, *sources: object) -> object:
        context.refusal = refusal
        if not is_view:
            context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: object) -> NoReturn:
        raise RuntimeError(context.refusal)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("NoDerivative", (torch.autograd.Function,), methods)
