"""A user's shape rule: running it while compiling, and holding the kernel to it, since compiled code trusts it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from opscript.ops.core.staged import Undecided, is_tensor, tensor_type
from opscript.ops.library.conformance import KernelError, joined, read_only, slot_name, split_returns
from opscript.ops.library.inlining import require_plain
from opscript.schema import FunctionSchema
from opscript.types import TensorType, Type, contains_tensor

_MAX_REMEMBERED = 1024


def predicted(schema: FunctionSchema, rule: Callable[..., object], *arguments: object) -> object:
    """What an `Operator.shape_rule` returns, from a rule that returns tensors such as `x.new_empty(...)`."""
    require_plain(arguments)
    returns = split_returns(schema, rule(*arguments), "shape rule")
    # A number in a rule's result is a stand-in, not the value that the kernel will give.
    return joined(
        [
            _description(value, item.type) if contains_tensor(item.type) else item.type
            for item, value in zip(schema.returns, returns)
        ]
    )


def _description(value: object, declared: Type) -> object:
    if is_tensor(value):
        return tensor_type(value)
    if isinstance(value, TensorType):
        return value
    if isinstance(value, list | tuple) and declared.children:
        items = [_description(item, declared) for item in value]
        return list(items) if getattr(declared, "name", None) == "List" else tuple(items)
    raise Undecided("a result that is not a tensor")


def held_to_rule(
    schema: FunctionSchema, kernel: Callable[..., object], rule: Callable[..., object]
) -> Callable[..., object]:
    """The kernel, with its results compared to the rule's. The rule runs once for each set of shapes."""
    remembered: dict[Hashable, Sequence[object] | None] = {}

    def held(*arguments: object) -> object:
        key = _shape_key(arguments)
        try:
            expected = remembered[key]
        except KeyError:
            if len(remembered) > _MAX_REMEMBERED:
                remembered.clear()
            expected = remembered[key] = _expected(schema, rule, arguments)
        result = kernel(*arguments)
        if expected is not None:
            for index, pair in enumerate(zip(expected, split_returns(schema, result))):
                if not _agrees(*pair):
                    raise KernelError(
                        f"the shape rule of {schema.full_name} gives {pair[0]} for {slot_name(schema, index)}, "
                        f"but the kernel returned {_description(pair[1], schema.returns[index].type)}"
                    )
        return result

    return held


def _expected(
    schema: FunctionSchema, rule: Callable[..., object], arguments: tuple[object, ...]
) -> Sequence[object] | None:
    try:
        return split_returns(schema, predicted(schema, rule, *read_only(arguments)))
    except Undecided:
        return None


@functools.singledispatch
def _shape_key(value: object) -> Hashable:
    return (type(value), value) if isinstance(value, Hashable) else object()


_shape_key.register(np.ndarray, lambda array: (array.dtype, array.shape))
_shape_key.register(tuple | list, lambda items: tuple(map(_shape_key, items)))
_shape_key.register(dict, lambda table: _shape_key(list(table.items())))


def _agrees(expected: object, value: object) -> bool:
    if isinstance(expected, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(expected) and all(map(_agrees, expected, value))
    if not isinstance(expected, TensorType):
        return True  # the schema says as much, and the kernel is held to that
    if not isinstance(value, np.ndarray) or (expected.dtype is not None and expected.dtype != value.dtype):
        return False
    shape = expected.shape
    return shape is None or (len(shape) == value.ndim and all(a in (None, b) for a, b in zip(shape, value.shape)))
