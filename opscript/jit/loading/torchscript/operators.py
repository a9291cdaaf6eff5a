"""What `torch.f(...)` and `ops.ns.f(...)` mean in printed code.

The code names no overload, and spells Python's own operators as `torch.add` and the like. Wherever
TorchScript means what Python does, a call becomes Python's operator, which the backends know best.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from opscript.formats.building import Builder as Emitter
from opscript.formats.building import missing_operator
from opscript.ir import Block, Exit, Kind, Value
from opscript.jit.frontend import FunctionBuilder, Static
from opscript.jit.loading.classes import builtin
from opscript.jit.modules.freezing import Model
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads, get_overloads
from opscript.schema import FunctionSchema, NoMatch, match
from opscript.types import (
    BOOL,
    DEVICE,
    DTYPE,
    FLOAT,
    INT,
    LAYOUT,
    MEMORY_FORMAT,
    NONE,
    STR,
    GenericType,
    TensorType,
    Type,
    dtypes,
    is_assignable,
    list_of,
    members,
    without,
)

_NUMBERED: dict[Type, str] = {DTYPE: "dtype", LAYOUT: "layout", MEMORY_FORMAT: "memory_format"}
_DTYPE_OF_NUMBER: dict[Type, dtypes.DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}
_SAME_IN_PYTHON = (
    "add sub mul floordiv neg eq ne lt le gt ge len list dict sorted divmod sum any all hash id ord chr bin hex oct "
    "abs min max"
)
_IN_PYTHON = {name: name for name in _SAME_IN_PYTHON.split()} | {
    "remainder": "mod",
    "__and__": "and_",
    "__or__": "or_",
    "__xor__": "xor",
    "__lshift__": "lshift",
    "__rshift__": "rshift",
    "__not__": "not_",
    "__contains__": "contains",
    "__getitem__": "getitem",
    "select": "getitem",
    "Delete": "delitem",
    "add_": "iadd",
    "mul_": "imul",
    "Int": "int",
    "Float": "float",
    "Bool": "bool",
    "Complex": "complex",
}
_FALSE = (
    "is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled has_torch_function _get_tracing_state requires_grad "
    "is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr is_vulkan "
    "is_xla is_xpu "
    "_nested_tensor_from_mask_left_aligned"  # which keeps nn.TransformerEncoder off its path for nested tensors
)
# What a program always finds with no gradients, on the CPU, with dense tensors.
_ANSWERS: dict[str, Any] = {
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(("warn", "set_grad_enabled", "grad"), None),
    **dict.fromkeys(("is_cpu", "is_scripting"), True),
    "layout": 0,
}


@frozen(eq=False)
class Constant(Static):
    """A value from the archive. An array is frozen until some method turns out to write to it."""

    value: Any

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        constant = b.constant(self.value)
        if isinstance(self.value, np.ndarray) and constant.node:
            constant.node.attributes["frozen"] = False
        return constant


def operator_name(printed: str) -> str:
    return printed.replace("torch.", "aten::", 1) if printed.startswith("torch.") else "::".join(printed.split(".")[1:])


def is_defined(name: str) -> bool:
    short = _short_name(name)
    known = short in _ANSWERS or short in _ON_ANYTHING or short in _ON_PLAIN_VALUES
    return known or any(map(find_overloads, _candidates(name, "str::", "list::", "dict::", "math::")))


def call(name: str, version: int, model: Model, b: FunctionBuilder, /, *positional: Value, **keywords: Value) -> Any:
    """A value or a constant. A call that no operator takes fails when it is reached."""
    short, given = _short_name(name), [*positional, *keywords.values()]
    if short in _ANSWERS:
        return _ANSWERS[short]
    if short in _ON_ANYTHING:
        return _ON_ANYTHING[short](b, *positional, **keywords)
    receiver = _receiver(given[0].type) if given else ""
    is_plain = receiver in ("list::", "dict::", "str::") or not any(isinstance(v.type, TensorType) for v in given)
    if is_plain and short in _ON_PLAIN_VALUES and not keywords:
        return _ON_PLAIN_VALUES[short](b, *positional)
    if name in _UPGRADERS and version <= _UPGRADERS[name][0]:
        name, positional = _UPGRADERS[name][1](b, name, positional, keywords)
    candidates = _candidates(name, receiver) if is_plain else [name, f"aten::{short}", f"torchscript::{short}"]
    for overloads in filter(None, map(find_overloads, candidates)):
        try:
            return _apply(b, overloads, positional, keywords)
        except NoMatch:
            continue
    missing = f"{name}({', '.join(str(value.type) for value in given)})" if is_defined(name) else name
    model.missing_operators.add(missing)
    b.fail(NotImplementedError, str(missing_operator(missing)))


def _short_name(name: str) -> str:
    namespace, _, short = name.partition("::")
    return short if namespace in ("aten", "prim") else ""


def _receiver(type_: Type) -> str:
    if isinstance(type_, GenericType):
        return f"{type_.name.lower()}::"
    return "str::" if type_ is STR else "math::"


def _candidates(name: str, *receivers: str) -> list[str]:
    if not (short := _short_name(name)):
        return [name]
    python = [f"py::{_IN_PYTHON[short]}"] if short in _IN_PYTHON else []
    return [f"torchscript::{short}", *python, *(each + short for each in receivers if each), name, f"aten::{short}"]


def _as_numbered(type_: Type) -> Type:
    return INT if type_ in _NUMBERED else type_.map(_as_numbered)


@functools.cache
def _as_torchscript(schema: FunctionSchema) -> FunctionSchema:
    """The schema with `int` for each dtype, layout and memory format."""
    arguments = (
        evolve(each, declared=each.declared._replace(type=_as_numbered(each.type))) for each in schema.arguments
    )
    return evolve(schema, arguments=tuple(arguments))


def _apply(b: FunctionBuilder, overloads: Overloads, positional: Sequence[Value], keywords: dict[str, Value]) -> Any:
    schemas = [_as_torchscript(operator.schema) for operator in overloads.operators]
    plan = match(schemas, [value.type for value in positional], [(name, v.type) for name, v in keywords.items()])
    operator, given = overloads.operators[plan.overload], [*positional, *keywords.values()]
    for argument, source in zip(operator.schema.arguments, plan.sources):
        if source.positions and (decoder := _NUMBERED.get(without(argument.type, NONE))):
            given[source.positions[0]] = _fold(b, f"torchscript::{decoder}_of_code", given[source.positions[0]])
    results = Emitter(b.block, b.span).follow(plan._replace(schema=operator.schema), given)
    results = [_fold(b, "torchscript::code_of_dtype", each) if each.type is DTYPE else each for each in results]
    return b.make_tuple(results) if len(results) > 1 else results[0] if results else None


def _fold(b: FunctionBuilder, name: str, value: Value) -> Value:
    if not value.is_constant:
        return b.operator(name, value)
    operator, plan = get_overloads(name).match([value.type])
    try:
        result = operator.kernel(value.constant)
    except RuntimeError as error:
        b.fail(RuntimeError, str(error))
    return b.constant(result, NONE if result is None else without(plan.result, NONE))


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


def _interpolate(b: FunctionBuilder, *values: Value) -> Value:
    return b.operator("functional::interpolate", *values)


def _is(b: FunctionBuilder, left: Value, right: Value) -> Value:
    on_tensors = isinstance(left.type, TensorType) and isinstance(right.type, TensorType)
    return b.operator("torchscript::is_same" if on_tensors else "py::is_", left, right)


def _is_not(b: FunctionBuilder, left: Value, right: Value) -> Value:
    if NONE in (left.type, right.type):
        return b.operator("py::is_not", left, right)
    return b.operator("py::not_", _is(b, left, right))


def _same(b: FunctionBuilder, value: Value) -> Value:
    return value


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "__is__": _is,
    "__isnot__": _is_not,
    "RaiseException": _raise,
    "NumToTensor": _to_tensor,
    "_unwrap_optional": _unwrap,
    "unchecked_unwrap_optional": _unchecked_unwrap,
    "print": _print,
    "__interpolate": _interpolate,
    "device": lambda b, *_: b.constant("cpu", DEVICE),
    **dict.fromkeys(("data", "wait", "awaitable_wait", "awaitable_nowait", "Size"), _same),
}


def _choose(
    b: FunctionBuilder, condition: Value, usual: Callable[[Emitter], Any], rare: Callable[[Emitter], Any]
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
        b, is_usual, lambda e: e.call("py::truediv", left, right), lambda e: e.call("py::mul", left, math.inf)
    )


def _square_root(b: FunctionBuilder, number: Value) -> Value:
    is_usual = b.operator("py::ge", number, b.constant(0))
    return _choose(b, is_usual, lambda e: e.call("math::sqrt", _real(e, number)), lambda _: math.nan)


def _real(emitter: Emitter, number: Value) -> Value:
    return number if number.type is FLOAT else emitter.call("py::float", number)


def _power(b: FunctionBuilder, base: Value, exponent: Value) -> Value:
    """Even `int ** int` is a float."""
    if is_assignable(exponent.type, INT) and is_assignable(base.type, FLOAT):
        return b.operator("py::pow", _real(Emitter(b.block, b.span), base), exponent)
    is_real = is_assignable(base.type, FLOAT) and is_assignable(exponent.type, FLOAT)
    return b.operator("torchscript::pow" if is_real else "py::pow", base, exponent)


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


_ON_PLAIN_VALUES: dict[str, Callable[..., Any]] = {
    "div": _divide,
    "sqrt": _square_root,
    "pow": _power,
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

Upgraded = tuple[str, tuple[Value, ...]]


def _old_division(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    return name if "rounding_mode" in keywords else name.replace("aten::", "torchscript::old_"), positional


def _old_full(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    """With no dtype, even an integer fill gives floats."""
    size, fill = positional
    is_given = "out" in keywords or ("dtype" in keywords and NONE not in members(keywords["dtype"].type))
    return name, (size, fill if is_given else b.operator("py::float", fill))


def _old_steps(b: FunctionBuilder, name: str, positional: tuple[Value, ...], keywords: dict[str, Value]) -> Upgraded:
    steps = b.operator("torchscript::old_steps", *positional[2:3])
    return name, (*positional[:2], steps, *positional[3:])


# name -> the last version with the old meaning, and the call that has it today. `gelu` only gained a default.
_UPGRADERS: dict[str, tuple[int, Callable[..., Upgraded]]] = {
    "aten::div": (3, _old_division),
    "aten::div_": (3, _old_division),
    "aten::full": (4, _old_full),
    "aten::linspace": (7, _old_steps),
    "aten::logspace": (8, _old_steps),
}
