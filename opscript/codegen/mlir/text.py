"""Operations, types and constants of the torch dialect, as lines of text."""

from __future__ import annotations

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from attrs import frozen

from opscript.codegen.mlir.dialect import OPERATIONS
from opscript.errors import VerifyError
from opscript.types import (
    BOOL,
    DEVICE,
    FLOAT,
    INT,
    NONE,
    STR,
    TENSOR,
    Array,
    GenericType,
    TensorType,
    Type,
    dtypes,
    list_of,
    optional,
    type_of,
)

_ELEMENTS = {"bool": "i1", "bfloat16": "bf16", "complex64": "complex<f32>", "complex128": "complex<f64>"}
_ELEMENTS |= {f"float8_{form}": f"f8{form.upper()}" for form in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz")}
_SIMPLE_TYPES: dict[Type, str] = {
    **{BOOL: "bool", INT: "int", FLOAT: "float", STR: "str", NONE: "none", DEVICE: "Device"},
    **{TENSOR: "vtensor", optional(TENSOR): "optional<vtensor>"},
}
_NUMBER_CASTS: dict[tuple[Type, Type], str] = {
    (BOOL, INT): "aten.Int.bool",
    (INT, FLOAT): "aten.Float.Scalar",
    (INT, BOOL): "aten.Bool.int",
    (FLOAT, INT): "aten.Int.Scalar",
    (FLOAT, BOOL): "aten.Bool.float",
}


@frozen
class Operand:
    name: str
    type: Type

    @property
    def text(self) -> str:
        return type_text(self.type)


# An operand, or a Python value that has yet to be written in the way that its user expects.
Known: TypeAlias = "Operand | complex | str | Array | dtypes.DType | Sequence[Known] | None"


def _element(dtype: dtypes.DType) -> str:
    return _ELEMENTS.get(dtype.name) or f"{ {'i': 'si', 'u': 'ui', 'f': 'f'}[dtype.kind] }{dtype.itemsize * 8}"


def type_text(type_: Type) -> str:
    if type_ in _SIMPLE_TYPES:
        return f"!torch.{_SIMPLE_TYPES[type_]}"
    if isinstance(type_, GenericType) and type_.name == "List":
        return f"!torch.list<{type_text(type_.arguments[0]).removeprefix('!torch.')}>"
    if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
        raise VerifyError(f"the torch dialect has no type for a {type_}")
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in type_.shape)
    return f"!torch.vtensor<[{sizes}],{_element(type_.dtype)}>"


def names(operands: Sequence[Operand]) -> str:
    return ", ".join(each.name for each in operands)


def types_of(operands: Sequence[Operand]) -> str:
    return ", ".join(each.text for each in operands)


def typed_names(operands: Sequence[Operand]) -> str:
    return ", ".join(f"{each.name}: {each.text}" for each in operands)


def quoted(text: str) -> str:
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in encoded) + '"'


def _float(number: float) -> str:
    if math.isfinite(number):
        return str(np.format_float_scientific(number, trim="0"))
    return f"0x{struct.pack('>d', number).hex().upper()}"


def _dense(array: Array) -> str:
    packed = (array if array.dtype.isnative else array.byteswap()).tobytes().hex().upper()
    items = str(array.tolist()).lower() if array.dtype == dtypes.BOOL else f'"0x{packed}"'
    return (
        f"dense<{items if array.size else ''}> : tensor<{''.join(f'{n}x' for n in array.shape)}{_element(array.dtype)}>"
    )


class TextWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[str] = []  # they go first, where every region sees them
        self._defined: dict[str, Operand] = {}
        self._serial = itertools.count()
        self._depth = 0

    def line(self, text: str, outdent: int = 0) -> None:
        self.lines.append("  " * (self._depth - outdent) + text)

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    def fresh(self, type_: Type) -> Operand:
        return Operand(f"%{next(self._serial)}", type_)

    def emit(self, name: str, operands: Sequence[Operand], types: Sequence[Type]) -> list[Operand]:
        if name not in OPERATIONS:
            raise self.lacks(name.replace(".", "::", 1))
        results = list(map(self.fresh, types))
        self.line(f"{names(results)} = torch.{name} {names(operands)} : {types_of(operands)} -> {types_of(results)}")
        return results

    def lacks(self, what: str) -> VerifyError:
        advice = "compute it in an operator of your own, which is printed as a torch.operator"
        return VerifyError(f"the torch dialect has no counterpart of {what}", None, advice)

    def fixed(self, value: Known, what: str) -> int:
        if not isinstance(value, int):
            raise VerifyError(f"the torch dialect needs {what} to be a constant")
        return value

    def check(self, holds: Known, message: str) -> None:
        self.line(f"torch.runtime.assert {self.operand(holds).name}, {quoted(message)}")

    def emit_opaque(self, name: str, operands: Sequence[Operand], types: Sequence[Type]) -> list[Operand]:
        """An operator that the dialect does not define."""
        results = list(map(self.fresh, types))
        signature = f"({types_of(operands)}) -> ({types_of(results)})"
        call = f"torch.operator {quoted(f'torch.{name}')}({names(operands)}) : {signature}"
        self.line(f"{names(results)} = {call}" if results else call)
        return results

    def call(self, name: str, *arguments: Known, result: Type) -> Operand:
        return self.emit(name, list(map(self.operand, arguments)), [result])[0]

    def list(self, items: Sequence[Operand], item_type: Type) -> Operand:
        result = self.fresh(list_of(item_type))
        self.line(f"{result.name} = torch.prim.ListConstruct {names(items)} : ({types_of(items)}) -> {result.text}")
        return result

    def operand(self, value: Known) -> Operand:
        return value if isinstance(value, Operand) else self.constant(value)

    def _define(self, text: str, type_: Type) -> Operand:
        if text not in self._defined:
            self._defined[text] = self.fresh(type_)
            self.constants.append(f"{self._defined[text].name} = {text}")
        return self._defined[text]

    def device(self, name: str) -> Operand:
        return self._define(f"torch.constant.device {quoted(name)}", DEVICE)

    def constant(self, value: Known) -> Operand:
        match value:
            case None:
                return self._define("torch.constant.none", NONE)
            case bool():
                return self._define(f"torch.constant.bool {str(value).lower()}", BOOL)
            case int() if -(2**63) <= value < 2**63:
                return self._define(f"torch.constant.int {int(value)}", INT)
            case float():
                return self._define(f"torch.constant.float {_float(value)}", FLOAT)
            case str():
                return self._define(f"torch.constant.str {quoted(value)}", STR)
            case np.dtype() if value.name in dtypes.SPELLINGS:
                return self.constant(dtypes.SPELLINGS[value.name][1])
            case np.ndarray() if value.dtype.name in dtypes.SPELLINGS:
                type_ = TensorType(value.dtype, value.shape)
                return self._define(f"torch.vtensor.literal({_dense(value)}) : {type_text(type_)}", type_)
        what = "an int of more than 64 bits" if isinstance(value, int) else f"a {type_of(value)}"
        raise VerifyError(f"the torch dialect has no constant for {what}")

    def placeholder(self, type_: Type) -> Operand:
        """A value that is passed along but never used. Backends cannot lower `prim.Uninitialized`."""
        if not isinstance(type_, TensorType) or type_.shape is None:
            return self.convert(0, type_)
        shape = tuple(size if isinstance(size, int) else 1 for size in type_.shape)
        sizes = self.list(list(map(self.constant, shape)), INT)
        zeros = self.call("aten.zeros", sizes, type_.dtype, None, None, None, result=TensorType(type_.dtype, shape))
        return self.convert(zeros, type_)

    def convert(self, value: Known, type_: Type) -> Operand:
        """The value under exactly this type: a number of another kind, or a tensor with other sizes known."""
        classes: dict[Type, type] = {BOOL: bool, INT: int, FLOAT: float}
        if isinstance(value, int | float) and type_ in classes:
            return self.constant(classes[type_](value))
        operand = self.operand(value)
        if operand.text == type_text(type_):
            return operand
        if isinstance(type_, TensorType):
            result = self.fresh(type_)
            self.line(f"{result.name} = torch.tensor_static_info_cast {operand.name} : {operand.text} to {result.text}")
            return result
        if (operand.type, type_) == (BOOL, FLOAT):
            operand = self.convert(operand, INT)
        return self.emit(_NUMBER_CASTS[operand.type, type_], [operand], [type_])[0]
