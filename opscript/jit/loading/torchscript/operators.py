"""What `torch.f(...)` and `ops.ns.f(...)` mean in printed code.

The code names no overload, and spells Python's own operators as `torch.add` and the like. Wherever
TorchScript means what Python does, a call becomes Python's operator, which the backends know best.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from opscript.formats.building import Builder as Emitter
from opscript.formats.building import missing_operator
from opscript.ir import Value
from opscript.jit.frontend import FunctionBuilder, Static
from opscript.jit.loading.torchscript.archive import TorchScriptArchive
from opscript.jit.loading.torchscript.expansions import ON_ANYTHING, ON_PLAIN_VALUES
from opscript.jit.loading.torchscript.upgraders import UPGRADERS
from opscript.jit.modules.freezing import Model
from opscript.ops.core.naming import PROPERTY_PREFIX
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads, get_overloads
from opscript.schema import FunctionSchema, NoMatch, match
from opscript.types import (
    BOOL,
    COMPLEX,
    DTYPE,
    INT,
    LAYOUT,
    MEMORY_FORMAT,
    NONE,
    STR,
    GenericType,
    TensorType,
    Type,
    contains_tensor,
    dtypes,
    list_of,
    without,
)

_NUMBERED: dict[Type, str] = {DTYPE: "dtype", LAYOUT: "layout", MEMORY_FORMAT: "memory_format"}
# Its type gives even an empty list a dtype.
_DTYPE_OF_LIST = {list_of(INT): dtypes.SPELLINGS["int64"][1], list_of(BOOL): dtypes.SPELLINGS["bool"][1]}
_SAME_IN_PYTHON = (
    "add sub mul floordiv neg eq ne lt le gt ge len list dict sorted divmod hash id ord chr bin hex oct abs"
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
    "StringIndex": "getitem",
    "Delete": "delitem",
    "add_": "iadd",
    "mul_": "imul",
    "Int": "int",
    "Float": "float",
    "Bool": "bool",
    "Complex": "complex",
}
# The operators that are others under another name, once there are no gradients.
_RENAMED = {
    **{f"_no_grad_{name}": f"aten::{name}" for name in ("embedding_renorm_", "fill_", "normal_", "uniform_", "zero_")},
    **{
        f"__{name}": f"functional::{name}"
        for name in ("interpolate", "upsample", "upsample_bilinear", "upsample_nearest")
    },
    **{name: f"tensor::{PROPERTY_PREFIX}{name}" for name in ("itemsize", "nbytes")},
    "_unsafe_index_put": "aten::index_put",
    "Generator": "torch::Generator",
    "ComplexImplicit": "aten::Complex",
}
_FALSE = (
    "is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled has_torch_function _get_tracing_state requires_grad "
    "is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse is_sparse_csr is_vulkan "
    "is_xla is_xpu "
    "_nested_tensor_from_mask_left_aligned"  # which keeps nn.TransformerEncoder off its path for nested tensors
)
# What a program always finds with no gradients, on the CPU, with dense tensors.
_ANSWERS: dict[str, object] = {
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(("warn", "set_grad_enabled", "grad"), None),
    **dict.fromkeys(("is_cpu", "is_scripting"), True),
    "layout": 0,
    "name": None,
}


@frozen(eq=False)
class Constant(Static):
    """A value from the archive. An array is frozen until some method turns out to write to it."""

    value: object

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        if type(self.value) is tuple:  # packed weights, whose arrays must be constants of their own to be frozen
            return b.make_tuple([Constant(item).as_value(b, None) for item in self.value])
        constant = b.constant(self.value)
        if isinstance(self.value, np.ndarray) and constant.node:
            constant.node.attributes["frozen"] = False
        return constant


def operator_name(printed: str) -> str:
    return printed.replace("torch.", "aten::", 1) if printed.startswith("torch.") else "::".join(printed.split(".")[1:])


def is_defined(name: str) -> bool:
    short = _short_name(name)
    known = short in _ANSWERS or short in ON_ANYTHING or short in ON_PLAIN_VALUES
    return known or any(
        map(find_overloads, _candidates(name, "str::", "list::", "dict::", "math::", "quantized_aten::"))
    )


def call(
    name: str, archive: TorchScriptArchive, model: Model, b: FunctionBuilder, /, *positional: Value, **keywords: Value
) -> object:
    """A value or a constant. A call that no operator takes fails when it is reached."""
    short, given = _short_name(name), [*positional, *keywords.values()]
    on_quantized = [f"quantized_aten::{short}"] * (archive.is_quantized and any(contains_tensor(v.type) for v in given))
    if short in _ANSWERS and not any(map(find_overloads, on_quantized)):
        return _ANSWERS[short]
    if short in ON_ANYTHING:
        return ON_ANYTHING[short](b, *positional, **keywords)
    receiver = _receiver(given[0].type) if given else ""
    is_plain = receiver in ("list::", "dict::", "str::") or not any(isinstance(v.type, TensorType) for v in given)
    if is_plain and any(v.type is COMPLEX for v in given) and find_overloads(f"torchscript::complex_{short}"):
        return b.operator(f"torchscript::complex_{short}", *positional)
    if is_plain and short in ON_PLAIN_VALUES and not keywords:
        return ON_PLAIN_VALUES[short](b, *positional)
    if short in ("tensor", "as_tensor") and "dtype" not in keywords and given[0].type in _DTYPE_OF_LIST:
        keywords["dtype"] = b.constant(_DTYPE_OF_LIST[given[0].type])
    if name in UPGRADERS and archive.version <= UPGRADERS[name][0]:
        name, positional = UPGRADERS[name][1](b, name, positional, keywords)
    on_tensors = [_RENAMED.get(short, name), f"aten::{short}", f"torchscript::{short}"]
    candidates = _candidates(name, receiver) if is_plain else on_tensors
    for overloads in filter(None, map(find_overloads, [*on_quantized, *candidates])):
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
    methods = [each + short for each in receivers if each]
    return [f"torchscript::{short}", *python, *methods, _RENAMED.get(short, name), f"aten::{short}"]


def _as_numbered(type_: Type) -> Type:
    return INT if type_ in _NUMBERED else type_.map(_as_numbered)


@functools.cache
def _as_torchscript(schema: FunctionSchema) -> FunctionSchema:
    """The schema with `int` for each dtype, layout and memory format."""
    arguments = (
        evolve(each, declared=each.declared._replace(type=_as_numbered(each.type))) for each in schema.arguments
    )
    return evolve(schema, arguments=tuple(arguments))


def _apply(b: FunctionBuilder, overloads: Overloads, positional: Sequence[Value], keywords: dict[str, Value]) -> object:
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
