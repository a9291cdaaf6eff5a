"""Default values: literals as written, and what they mean for the type that they belong to."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from attrs import frozen

from opscript import types
from opscript.schema.model import Declared
from opscript.types import Type, TypeVariable, dtypes
from opscript.types.checking import Converter, WrongType
from opscript.types.values import MEMORY_FORMATS

_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf, "nan": math.nan, "Mean": 1}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "v": "\v", "a": "\a", "b": "\b"}


class Literal(NamedTuple):
    value: Any  # a number, a string, None, a Word, or a list or tuple of values
    text: str
    offset: int


@frozen
class Word:
    """A bare name, such as `long`, whose meaning depends on the type."""

    name: str


def read_literal(text: str) -> Any:
    if text[0] in "\"'":
        return re.sub(r"\\([0-7]{3}|u[0-9a-fA-F]{4}|.)", lambda found: _unescape(found[1]), text[1:-1])
    if text[0] not in ".0123456789":
        return _CONSTANTS.get(text, Word(str(text)))
    if text[:2].lower() == "0x":
        return int(text, 16)
    if text.isdigit():
        return int(text) if len(text) < 30 else 2**64  # too long for `int`, and out of range either way
    return complex(text) if text.endswith("j") else float(text)


def _unescape(code: str) -> str:
    if len(code) == 5:
        return chr(int(code[1:], 16))
    return chr(int(code, 8)) if len(code) == 3 else _ESCAPES.get(code, code)


def interpret(literal: Literal, declared: Declared) -> Any:
    """The default as a kernel receives it. Raises ValueError, with the cause, if the type cannot hold it."""
    value = literal.value
    if declared.size is not None and isinstance(value, int | float):
        value = [value] * declared.size
    try:
        return _Default().convert(value, declared.type)
    except WrongType:
        raise ValueError(f"{literal.text} is not a value of type {declared.spelling}") from None


class _Default(Converter):
    def convert(self, value: object, type_: Type, path: str = "") -> Any:
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise ValueError("this integer does not fit in 64 bits")
        if not isinstance(value, Word | list | tuple) and (
            types.type_of(value) in types.members(type_) or type_ is types.ANY
        ):
            return value
        return super().convert(value, type_, path)

    def convert_leaf(self, value: object, type_: Type, path: str) -> object:
        match value, type_:
            case int(), types.FLOAT if type(value) is int:
                return float(value)
            case ((int() | float()), types.COMPLEX):
                return complex(value)
            case int(), types.DTYPE:
                return dtypes.from_code(value)
            case Word(name), types.DTYPE if name in dtypes.SPELLINGS or name in dtypes.ALIASES:
                return dtypes.named(name)
            case int(), types.MEMORY_FORMAT if 0 <= value < len(MEMORY_FORMATS):
                return MEMORY_FORMATS[value]
            case Word(name), types.MEMORY_FORMAT if name in MEMORY_FORMATS:
                return name
            case ((0 | Word("strided")), types.LAYOUT):
                return "strided"
            case (str(), types.DEVICE) | (None, TypeVariable()):
                return value
        raise WrongType(path, type_, value)
