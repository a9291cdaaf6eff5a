"""Python's operators on numbers. What the dialect has no scalar operation for goes through tensors of rank 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opscript.codegen.mlir.formulas import DialectMath, trace
from opscript.codegen.mlir.text import Builder, Operand
from opscript.errors import VerifyError
from opscript.ops.core.naming import TENSOR_OPERATORS
from opscript.ops.core.registry import find_overloads
from opscript.schema import NoMatch
from opscript.types import BOOL, FLOAT, INT, TENSOR, TensorType, Type, dtypes

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DIRECT: dict[tuple[str, Type], str] = {
    **{(name, INT): f"aten.{name}.int" for name in ("add", "sub", "mul", "neg", "floordiv", *_COMPARISONS)},
    **{(name, INT): f"prim.{name}.int" for name in ("min", "max")},
    **{(name, FLOAT): f"aten.{name}.float" for name in ("sub", "mul", "gt", "ge")},
    ("truediv", FLOAT): "aten.div.float",
    ("not_", BOOL): "aten.__not__",
}
_ON_TENSORS = {**TENSOR_OPERATORS, "min": "minimum", "max": "maximum", "fabs": "abs"}
_DTYPES: dict[Type, dtypes.DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}


def compute(out: Builder, kind: str, arguments: Sequence[Any], result: Type) -> Operand:
    name = kind.partition("::")[2]
    if name == "item":
        return _item(out, out.operand(arguments[0]), result)
    if name in ("int", "float", "bool", "pos", "trunc") and len(arguments) == 1:
        return out.convert(arguments[0], result)
    kinds = {out.operand(argument).type for argument in arguments}
    common = BOOL if name == "not_" else FLOAT if FLOAT in (*kinds, result) else INT
    operands = [out.convert(argument, common) for argument in arguments]
    if (name, common) in _DIRECT:
        return out.call(_DIRECT[name, common], *operands, result=result)
    if (name, common) == ("mod", INT):  # the dialect's own takes the sign of the dividend in some backends
        quotient = compute(out, "py::floordiv", operands, INT)
        return compute(out, "py::sub", [operands[0], compute(out, "py::mul", [quotient, operands[1]], INT)], INT)
    if name in ("and_", "or_") and result is BOOL:
        return out.convert(compute(out, "py::min" if name == "and_" else "py::max", operands, INT), BOOL)
    return _through_tensors(out, kind, operands, common, result)


def _through_tensors(out: Builder, kind: str, operands: Sequence[Operand], common: Type, result: Type) -> Operand:
    name = kind.partition("::")[2]
    overloads = find_overloads(f"aten::{_ON_TENSORS.get(name, name)}")
    try:
        operator = overloads.match([TENSOR] * len(operands))[0] if overloads else None
    except NoMatch:
        operator = None
    if operator is None or operator.pointwise is None:
        raise VerifyError(f"the torch dialect has no counterpart of {kind}", None, "compute it on tensors")
    tensors = [DialectMath(out).tensor(operand, _DTYPES[common]).operand for operand in operands]
    arguments = [*tensors, *(argument.default_value for argument in operator.schema.arguments[len(tensors) :])]
    type_ = TensorType(_DTYPES[BOOL if result is BOOL and name != "xor" else common], ())
    traced = trace(out, operator, arguments, type_)
    return _item(out, traced or out.call(operator.full_name.replace("::", "."), *arguments, result=type_), result)


def _item(out: Builder, tensor: Operand, result: Type) -> Operand:
    wide = DialectMath(out).tensor(tensor, _DTYPES[result]).operand
    return out.call(f"aten.{str(result).capitalize()}.Tensor", wide, result=result)


def range_length(out: Builder, start: Any, stop: Any, step: Any) -> Any:
    if (start, step) == (0, 1):
        return stop
    backwards = compute(out, "py::floordiv", [compute(out, "py::sub", [start, stop], INT), step], INT)
    return compute(out, "py::neg", [backwards], INT)  # the quotient, rounded up


def range_item(out: Builder, start: Any, step: Any, index: Operand) -> Operand:
    if (start, step) == (0, 1):
        return index
    return compute(out, "py::add", [start, compute(out, "py::mul", [index, step], INT)], INT)
