"""Python's operators on numbers. What the dialect has no scalar operation for goes through tensors of rank 0."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from opscript.codegen.mlir.dialect import COMPARISONS
from opscript.codegen.mlir.formulas import DialectMath, Elements, trace
from opscript.codegen.mlir.text import Known, Operand, TextWriter
from opscript.ops.core.naming import TENSOR_OPERATORS
from opscript.ops.core.registry import find_overloads
from opscript.schema import NoMatch
from opscript.types import BOOL, FLOAT, INT, TENSOR, TensorType, Type, dtypes

_DIRECT: dict[tuple[str, Type], str] = {
    **{(name, INT): f"aten.{name}.int" for name in ("add", "sub", "mul", "neg", "floordiv", *COMPARISONS)},
    **{(name, INT): f"prim.{name}.int" for name in ("min", "max")},
    **{(name, FLOAT): f"aten.{name}.float" for name in ("sub", "mul", "gt", "ge")},
    ("truediv", FLOAT): "aten.div.float",
    ("not_", BOOL): "aten.__not__",
}
_ON_TENSORS = {**TENSOR_OPERATORS, "min": "minimum", "max": "maximum", "fabs": "abs"}
_DTYPES: dict[Type, dtypes.DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}


def compute(out: TextWriter, kind: str, arguments: Sequence[Known], result: Type) -> Operand:
    name = kind.partition("::")[2]
    if name == "item":
        return _item(out, out.operand(arguments[0]), result)
    if name in ("floordiv", "mod", "truediv") and not (isinstance(arguments[1], int | float) and arguments[1]):
        is_nonzero = compute(out, "py::ne", [arguments[1], 0], BOOL)
        out.check(is_nonzero, "division by zero")
    if result is INT and name in ("int", "trunc", "floor", "ceil", "round") and out.operand(arguments[0]).type is FLOAT:
        math = DialectMath(out)
        math.require(math.isfinite(math.tensor(arguments[0], dtypes.FLOAT64)), "cannot convert NaN or infinity to int")
    if name in ("lshift", "rshift"):
        out.check(compute(out, "py::ge", [arguments[1], 0], BOOL), "negative shift count")
    if name in ("int", "float", "bool", "pos", "trunc") and len(arguments) == 1:
        return out.convert(arguments[0], result)
    kinds = {out.operand(argument).type for argument in arguments}
    common = BOOL if name == "not_" else FLOAT if FLOAT in (*kinds, result) else INT
    operands = [out.convert(argument, common) for argument in arguments]
    if (name, common) in _DIRECT:
        return out.call(_DIRECT[name, common], *operands, result=result)
    if (name, common) == ("mod", INT):  # the dialect's own takes the sign of the dividend in some backends
        quotient = out.call(_DIRECT["floordiv", INT], *operands, result=INT)
        return compute(out, "py::sub", [operands[0], compute(out, "py::mul", [quotient, operands[1]], INT)], INT)
    if name in ("and_", "or_") and result is BOOL:
        return out.convert(compute(out, "py::min" if name == "and_" else "py::max", operands, INT), BOOL)
    return _through_tensors(out, kind, operands, common, result)


def _through_tensors(out: TextWriter, kind: str, operands: Sequence[Operand], common: Type, result: Type) -> Operand:
    name = kind.partition("::")[2]
    overloads = find_overloads(f"aten::{_ON_TENSORS.get(name, name)}")
    try:
        operator = overloads.match([TENSOR] * len(operands))[0] if overloads else None
    except NoMatch:
        operator = None
    if operator is None or operator.pointwise is None:
        raise out.lacks(kind)
    tensors = [DialectMath(out).tensor(operand, _DTYPES[common]).operand for operand in operands]
    arguments = [*tensors, *(argument.default_value for argument in operator.schema.arguments[len(tensors) :])]
    type_ = TensorType(_DTYPES[BOOL if result is BOOL and name != "xor" else common], ())
    traced = trace(out, operator, arguments, type_)
    found = traced or out.call(operator.full_name.replace("::", "."), *arguments, result=type_)
    if result is FLOAT and (kind.partition("::")[0] == "math" or kind == "py::pow"):
        _check_domain(DialectMath(out), tensors, found)
    return _item(out, found, result)


def _check_domain(math: DialectMath, arguments: Sequence[Operand], result: Operand) -> None:
    """CPython's rule: a NaN must come from a NaN, and an infinity from a NaN or an infinity."""
    given, found = [Elements(math, each) for each in arguments], Elements(math, result)
    is_number, is_finite = math.abs(found) <= inf, math.isfinite(found)
    for x in given:
        is_number, is_finite = is_number | ~(math.abs(x) <= inf), is_finite | ~math.isfinite(x)
    math.require(is_number & is_finite, "math domain or range error")


def _item(out: TextWriter, tensor: Operand, result: Type) -> Operand:
    wide = DialectMath(out).tensor(tensor, _DTYPES[result]).operand
    return out.call(f"aten.{str(result).capitalize()}.Tensor", wide, result=result)


def range_length(out: TextWriter, start: Known, stop: Known, step: Known) -> Known:
    if (start, step) == (0, 1):
        return stop
    backwards = compute(out, "py::floordiv", [compute(out, "py::sub", [start, stop], INT), step], INT)
    return compute(out, "py::neg", [backwards], INT)  # the quotient, rounded up


def range_item(out: TextWriter, start: Known, step: Known, index: Operand) -> Operand:
    if (start, step) == (0, 1):
        return index
    return compute(out, "py::add", [start, compute(out, "py::mul", [index, step], INT)], INT)
