"""What a module generated for torch calls while it is imported. It hands us `torch`, which we never import."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript import types
from opscript.ops.core.overloads import Overloads
from opscript.ops.library.bindings import Bindings, Overload
from opscript.ops.library.definitions import Definition, UserOperator, implementations_of
from opscript.schema import Argument, FunctionSchema
from opscript.types import TensorType, Type, dtypes
from opscript.types.containers import map_leaves
from opscript.types.values import python_name


class TorchBindings(Bindings):
    def __init__(self, namespace: str, torch: Any) -> None:
        self.namespace, self.torch = namespace, torch
        self.library = torch.library.Library(namespace, "FRAGMENT")

    def register(self, overloads: tuple[Overload, ...]) -> Callable[..., Any]:
        operators = [
            UserOperator(Definition(schema, place, implementations=implementations_of(kernels, place)))
            for schema, kernels, _, place in overloads
        ]
        for operator in operators:
            name = operator.full_name.partition("::")[2]
            self.library.define(operator.text.partition("::")[2])
            # This key serves every backend, and calls that have no tensor to dispatch on.
            self.library.impl(name, functools.partial(self._run, operator), "CompositeExplicitAutograd")
            if operator.shape_rule:
                self.library.impl(name, functools.partial(self._fake, operator), "Meta")
        return self._function(Overloads(operators[0].name, operators))

    def _function(self, overloads: Overloads) -> Callable[..., Any]:
        """torch chooses the overload and drops the field names, so we match the call too, to put them back."""
        packet = getattr(getattr(self.torch.ops, self.namespace), overloads.name.partition("::")[2])
        schemas = [operator.schema for operator in overloads.operators]
        spellings = {python_name(argument.name): argument.name for schema in schemas for argument in schema.arguments}

        def call(*positional: Any, **keywords: Any) -> Any:
            schema = schemas[0]
            if len(schemas) > 1:
                named = [(name, self._type(value)) for name, value in keywords.items()]
                schema = overloads.match([self._type(value) for value in positional], named)[1].schema
            overload = getattr(packet, schema.overload_name or "default")
            result = overload(*positional, **{spellings.get(name, name): value for name, value in keywords.items()})
            return types.named_tuple_class(schema.fields)(*result) if schema.fields else result

        return call

    def _type(self, value: Any) -> types.Type:
        return types.type_of(self._from_torch(value, lambda tensor: np.empty(0)))

    def _run(self, operator: UserOperator, /, *positional: Any, **keywords: Any) -> Any:
        originals: dict[int, Any] = {}

        def to_array(tensor: Any) -> Any:
            plain = tensor.detach().resolve_conj().resolve_neg()
            raw = plain.view(self.torch.int16) if plain.dtype == self.torch.bfloat16 else plain
            array = raw.numpy().view(self._dtype(plain.dtype))
            originals[id(array)] = tensor
            return array

        def to_tensor(array: Any) -> Any:
            if id(array) in originals:
                return originals[id(array)]
            array = array.copy() if min(array.strides, default=0) < 0 else array  # torch has no negative strides
            raw = array.view(np.int16) if array.dtype.name == "bfloat16" else array
            return self.torch.from_numpy(raw).view(getattr(self.torch, array.dtype.name))

        arguments = map_leaves(
            lambda leaf: self._from_torch(leaf, to_array), _in_order(operator.schema, positional, keywords), copy=True
        )
        return map_leaves(lambda leaf: self._to_torch(leaf, to_tensor), operator.kernel(*arguments))

    def _fake(self, operator: UserOperator, /, *positional: Any, **keywords: Any) -> Any:
        def to_array(tensor: Any) -> Any:
            return np.broadcast_to(np.zeros((), self._dtype(tensor.dtype)), tuple(map(int, tensor.shape)))

        def to_tensor(type_: Any) -> Any:
            return self.torch.empty(type_.shape, dtype=getattr(self.torch, type_.dtype.name), device="meta")

        assert operator.shape_rule is not None
        arguments = map_leaves(
            lambda leaf: self._from_torch(leaf, to_array), _in_order(operator.schema, positional, keywords), copy=True
        )
        return map_leaves(lambda leaf: self._to_torch(leaf, to_tensor), operator.shape_rule(*arguments))

    def _dtype(self, dtype: Any) -> dtypes.DType:
        return dtypes.named(str(dtype).removeprefix("torch."))

    def _from_torch(self, value: Any, to_array: Callable[[Any], Any]) -> Any:
        torch = self.torch
        if isinstance(value, torch.Tensor):
            return to_array(value)
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        if isinstance(value, torch.device | torch.layout | torch.memory_format):
            return str(value).removeprefix("torch.")
        if isinstance(value, torch.SymInt):
            return int(value)
        return value

    def _to_torch(self, value: Any, to_tensor: Callable[[Any], Any]) -> Any:
        if isinstance(value, np.ndarray | TensorType):
            return to_tensor(value)
        if isinstance(value, Type):
            raise NotImplementedError(f"a result of type {value} has no value until the kernel runs on real tensors")
        if isinstance(value, np.dtype):
            return getattr(self.torch, value.name)
        return value


def _in_order(schema: FunctionSchema, positional: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """torch leaves out the arguments that have their default values."""
    rest: tuple[Argument, ...] = schema.arguments[len(positional) :]
    return [*positional, *(keywords.get(argument.name, argument.default_value) for argument in rest)]
