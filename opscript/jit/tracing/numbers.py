"""Sizes and other numbers that the traced code gets from its tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opscript.ir import Value
from opscript.types import Type
from opscript.types.values import Typed

if TYPE_CHECKING:
    from opscript.jit.tracing.recorder import Recorder


class TracedNumber(Typed):
    """Arithmetic on it is recorded. Whatever needs its value gets the example's, under a guard.

    It passes `isinstance` as an int or a float, and is neither: C code would read one of those without asking.
    """

    def __init__(self, recorder: Recorder, value: Value, example: int | float) -> None:
        self.recorder, self.value, self.example = recorder, value, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    @property
    def static_type(self) -> Type:
        return self.value.type

    def settled(self) -> Any:
        if self.recorder.is_recording:
            self.recorder.guard(self.value, self.example)
        return self.example

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __deepcopy__(self, memo: object) -> TracedNumber:
        return self


def _recorded(kind: str, function: Callable[..., object], is_reflected: bool = False) -> Callable[..., object]:
    def method(number: TracedNumber, /, *others: object) -> object:
        operands = [number, *(each.item() if isinstance(each, np.generic) else each for each in others)]
        if not all(isinstance(each, int | float) for each in operands):
            return NotImplemented
        return number.recorder.call_named(kind, function, *(operands[::-1] if is_reflected else operands))

    return method


def _settling(function: Callable[..., object]) -> Callable[..., object]:
    return lambda number, /, *rest: function(number.settled(), *rest)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor")
_METHODS = {f"r{name}": _recorded(f"py::{name}", getattr(operator, name), True) for name in _ARITHMETIC}
_METHODS |= {name: _recorded(f"py::{name}", getattr(operator, name)) for name in _ARITHMETIC}
_METHODS |= {name: _recorded(f"py::{name}", getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_METHODS |= {name: _recorded(f"py::{name}", getattr(operator, name)) for name in ("neg", "pos", "abs", "invert")}
_METHODS |= {name: _recorded(f"math::{name}", getattr(math, name)) for name in ("floor", "ceil", "trunc")}
_METHODS |= {"round": _recorded("py::round", round), "divmod": lambda a, b: (a // b, a % b)}
_METHODS |= {"rdivmod": lambda b, a: (a // b, a % b), "array": lambda a, *_, **__: np.asarray(a.settled())}
_METHODS |= {each.__name__: _settling(each) for each in (int, float, complex, hash, str, repr, format, operator.index)}
for _name, _method in _METHODS.items():
    setattr(TracedNumber, f"__{_name.rstrip('_')}__", _method)
for _name in ("is_integer", "bit_length"):
    setattr(TracedNumber, _name, _settling(operator.methodcaller(_name)))
