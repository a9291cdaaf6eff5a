"""The builtins of printed code that are written out as other operators while it is compiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from opscript.formats.building import Builder as Emitter
from opscript.ir import Block, Exit, Kind, Value
from opscript.jit.frontend import FunctionBuilder
from opscript.jit.loading.classes import builtin
from opscript.types import (
    BOOL,
    COMPLEX,
    DEVICE,
    FLOAT,
    INT,
    NONE,
    STR,
    TENSOR,
    TensorType,
    Type,
    dict_of,
    dtypes,
    is_assignable,
    list_of,
    without,
)

_ZEROS: dict[Type, complex] = {FLOAT: 0.0, COMPLEX: 0j}
_DTYPE_OF_NUMBER: dict[Type, dtypes.DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}


def _raise(b: FunctionBuilder, message: Value, kind: Value | None = None) -> None:
    name = kind.constant if kind is not None and kind.is_constant and kind.constant else ""
    is_assertion = message.is_constant and message.constant.startswith("AssertionError")
    cls = builtin(name.removeprefix("builtins.")) or (AssertionError if is_assertion else RuntimeError)
    b.jump(Exit.RAISE, [b.construct(cls if issubclass(cls, Exception) else RuntimeError, message)])


def _to_tensor(b: FunctionBuilder, number: Value) -> Value:
    if (dtype := _DTYPE_OF_NUMBER.get(number.type)) is None:
        return b.operator("prim::NumToTensor", number)
    return b.operator("aten::full", b.make_list([], list_of(INT)), number, dtype=b.constant(dtype))


def _unwrap(b: FunctionBuilder, value: Value) -> Value:
    emitter = Emitter(b.block, b.span)
    emitter.check(emitter.call("py::is_not", value, None), RuntimeError("unwrapping an optional that is None"))
    return _unchecked_unwrap(b, value)


def _unchecked_unwrap(b: FunctionBuilder, value: Value) -> Value:
    return b.refine(value, without(value.type, NONE))


def _print(b: FunctionBuilder, *values: Value) -> None:
    texts = [b.operator("torchscript::str", value) for value in values]
    b.operator("py::print", b.constant(None), b.constant(None), b.constant(False), b.make_tuple(texts))


def _is(b: FunctionBuilder, left: Value, right: Value) -> Value:
    on_tensors = isinstance(left.type, TensorType) and isinstance(right.type, TensorType)
    return b.operator("torchscript::is_same" if on_tensors else "py::is_", left, right)


def _is_not(b: FunctionBuilder, left: Value, right: Value) -> Value:
    if NONE in (left.type, right.type):
        return b.operator("py::is_not", left, right)
    return b.operator("py::not_", _is(b, left, right))


def _same(b: FunctionBuilder, value: Value) -> Value:
    return value


ON_ANYTHING: dict[str, Callable[..., object]] = {
    "__is__": _is,
    "__isnot__": _is_not,
    "RaiseException": _raise,
    "NumToTensor": _to_tensor,
    "_unwrap_optional": _unwrap,
    "unchecked_unwrap_optional": _unchecked_unwrap,
    "print": _print,
    "_pack_sequence": lambda b, *parts: b.make_tuple(parts),
    "_tensor_to_list": lambda b, tensor: b.refine(b.operator("aten::tolist", tensor), list_of(INT)),
    "_list_to_tensor": lambda b, items: b.operator("aten::tensor", items, dtype=b.constant(dtypes.named("int32"))),
    "device": lambda b, *_: b.constant("cpu", DEVICE),
    **dict.fromkeys(("data", "wait", "awaitable_wait", "awaitable_nowait", "Size"), _same),
}


def _choose(
    b: FunctionBuilder, condition: Value, usual: Callable[[Emitter], object], rare: Callable[[Emitter], object]
) -> Value:
    arms = [Emitter(Block(), b.span), Emitter(Block(), b.span)]
    for arm, compute in zip(arms, (usual, rare)):
        arm.block.close(Exit.YIELD, [arm.value(compute(arm))])
    return b.emit(Kind.IF, [condition], arms[0].block.results[0].type, blocks=[arm.block for arm in arms])


def _divide(b: FunctionBuilder, left: Value, right: Value) -> Value:
    """Dividing by zero gives an infinity or a NaN."""
    if right.is_constant and right.constant:
        return b.operator("py::truediv", left, right)
    is_usual = b.operator("py::ne", right, b.constant(0))
    return _choose(
        b,
        is_usual,
        lambda e: e.call("py::truediv", left, right),
        lambda e: e.call("py::mul", left, e.call("math::copysign", math.inf, _real(e, right))),
    )


def _square_root(b: FunctionBuilder, number: Value) -> Value:
    is_usual = b.operator("py::ge", number, b.constant(0))
    return _choose(b, is_usual, lambda e: e.call("math::sqrt", _real(e, number)), lambda _: math.nan)


def _periodic(name: str, b: FunctionBuilder, number: Value) -> Value:
    """An infinite angle gives a NaN."""
    angle = _real(Emitter(b.block, b.span), number)
    is_usual = b.operator("py::ne", b.operator("py::abs", angle), b.constant(math.inf))
    return _choose(b, is_usual, lambda e: e.call(name, angle), lambda _: math.nan)


def _extreme(name: str, b: FunctionBuilder, *values: Value) -> Value:
    """Of an int and a float it is a float. Of two that do not compare, such as a NaN and another, it is the second."""
    if len(values) == 2 and any(value.type is FLOAT for value in values):
        values = tuple(_real(Emitter(b.block, b.span), value) for value in values)
    return b.operator(name, *reversed(values))


def _sum(b: FunctionBuilder, items: Value) -> Value:
    return b.operator("py::sum", items, b.constant(_ZEROS.get(items.type.children[0], 0)))


def _truth_of_items(name: str, b: FunctionBuilder, items: Value) -> Value:
    return b.operator(f"py::{name}" if items.type == list_of(STR) else f"torchscript::{name}", items)


def _dict(b: FunctionBuilder, *items: Value) -> Value:
    return b.operator("py::dict", *items) if items else b.make_dict([], [], dict_of(STR, TENSOR))


def _real(emitter: Emitter, number: Value) -> Value:
    return number if number.type is FLOAT else emitter.call("py::float", number)


def _power(b: FunctionBuilder, base: Value, exponent: Value) -> Value:
    """Even `int ** int` is a float."""
    is_never_infinite = exponent.is_constant and exponent.constant >= 0
    if is_assignable(exponent.type, INT) and is_never_infinite:
        return b.operator("py::pow", _real(Emitter(b.block, b.span), base), exponent)
    return b.operator("torchscript::pow", base, exponent)


def _slice(b: FunctionBuilder, items: Value, *bounds: Value) -> Value:
    padded = [*bounds, *(b.constant(None) for _ in range(len(bounds), 3))]
    return b.operator("py::getitem", items, b.operator("py::slice", *padded))


def _changing(name: str) -> Callable[..., Value]:
    """In TorchScript these return the container."""

    def change(b: FunctionBuilder, container: Value, *rest: Value) -> Value:
        b.operator(name, container, *rest)
        return container

    return change


def _listing(name: str) -> Callable[..., Value]:
    return lambda b, *values: b.operator("py::list", b.operator(name, *values))


ON_PLAIN_VALUES: dict[str, Callable[..., object]] = {
    "div": _divide,
    "sqrt": _square_root,
    "pow": _power,
    **{name: functools.partial(_periodic, f"math::{name}") for name in ("sin", "cos", "tan")},
    **{name: functools.partial(_extreme, f"py::{name}") for name in ("min", "max")},
    **{name: functools.partial(_truth_of_items, name) for name in ("any", "all")},
    "sum": _sum,
    "dict": _dict,
    "slice": _slice,
    "append": _changing("list::append"),
    "_set_item": _changing("py::setitem"),
    "sort": lambda b, items, reverse=None: b.operator("list::sort", items, reverse=reverse or b.constant(False)),
    **{name: _listing(f"dict::{name}") for name in ("keys", "values", "items")},
    "rangelist": _listing("py::range"),
    "__range_length": lambda b, *bounds: b.operator("py::len", b.operator("py::range", *bounds)),
    "__derive_index": lambda b, i, start, step: b.operator("py::add", start, b.operator("py::mul", i, step)),
    "type": lambda b, device: "cpu",
}
