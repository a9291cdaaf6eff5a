"""Arithmetic on Python's numbers. An int may stand where a float is declared, so the overloads are wide."""

import operator
from typing import Any

from opscript.ops.builtin.python.declaring import REAL, WHOLE, declare, declare_methods
from opscript.ops.core.overloads import numbers

_INTS = f"({WHOLE} a, {WHOLE} b) -> int"
_FLOATS = f"({REAL} a, {REAL} b) -> float"
_WIDER = {
    "complex": "(complex a, Scalar b) -> complex",
    "by_complex": "(Scalar a, complex b) -> complex",
    "Scalar": "(Scalar a, Scalar b) -> Scalar",
}

for _name, _sign in {"add": "+", "sub": "-", "mul": "*"}.items():
    declare(f"py::{_name}", getattr(operator, _name), f"{{0}} {_sign} {{1}}", int=_INTS, float=_FLOATS, **_WIDER)
for _name, _sign in {"floordiv": "//", "mod": "%"}.items():
    declare(
        f"py::{_name}",
        getattr(operator, _name),
        f"{{0}} {_sign} {{1}}",
        int=_INTS,
        float=_FLOATS,
        Scalar=_WIDER["Scalar"],
    )
declare("py::truediv", operator.truediv, "{0} / {1}", float=_FLOATS, **_WIDER)
# The front end picks a wider overload where the signs of the operands may call for it.
declare("py::pow", operator.pow, "{0} ** {1}", int=_INTS, float=_FLOATS, **_WIDER)
declare("py::pow", pow, "pow({0}, {1}, {2})", modulo="(int a, int b, int mod) -> int")
for _name, _sign in {"lshift": "<<", "rshift": ">>"}.items():
    declare(f"py::{_name}", getattr(operator, _name), f"{{0}} {_sign} {{1}}", int=_INTS)
for _name, _sign in {"and_": "&", "or_": "|", "xor": "^"}.items():
    declare(
        f"py::{_name}", getattr(operator, _name), f"{{0}} {_sign} {{1}}", bool="(bool a, bool b) -> bool", int=_INTS
    )

_UNARY = {"int": f"({WHOLE} a) -> int", "float": f"({REAL} a) -> float"}
for _name, _sign in {"neg": "-", "pos": "+"}.items():
    declare(
        f"py::{_name}",
        getattr(operator, _name),
        f"{_sign}{{0}}",
        **_UNARY,
        complex="(complex a) -> complex",
        Scalar="(Scalar a) -> Scalar",
    )
declare("py::abs", abs, "abs({0})", **_UNARY, complex="(complex a) -> float", Scalar="(Scalar a) -> Scalar")
declare("py::invert", operator.invert, "~{0}", int=_UNARY["int"])

for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    declare(
        f"py::{_name}",
        getattr(operator, _name),
        f"{{0}} {_sign} {{1}}",
        default="(Scalar a, Scalar b) -> bool",
        str="(str a, str b) -> bool",
        tuple="((Any, ...) a, (Any, ...) b) -> bool",
        list="(Any[] a, Any[] b) -> bool",
        set="(Set(Any) a, Set(Any) b) -> bool",
    )

declare(
    "py::divmod",
    divmod,
    int=f"({WHOLE} a, {WHOLE} b) -> (int, int)",
    float=f"({REAL} a, {REAL} b) -> (float, float)",
    Scalar="(Scalar a, Scalar b) -> (Scalar, Scalar)",
)
declare("py::round", round, "round({0})", default="(Scalar number) -> int")
declare(
    "py::round",
    round,
    "round({0}, {1})",
    int=f"({WHOLE} number, int ndigits) -> int",
    float="(Scalar number, int ndigits) -> float",
)

declare("py::int", int, "int({0})", default="(Scalar x=0) -> int", str="(str x) -> int")
declare("py::int", int, "int({0}, {1})", base="(str x, int base) -> int")
declare("py::float", float, "float({0})", default="(Scalar x=0) -> float", str="(str x) -> float")
declare("py::complex", complex, default="(Scalar real=0, Scalar imag=0) -> complex")
declare("py::complex", complex, str="(str text) -> complex")
for _function in (bin, hex, oct, chr):
    declare(f"py::{_function.__name__}", _function, default="(int number) -> str")


def _is_integer(number: Any) -> bool:
    return isinstance(number, int) or bool(number.is_integer())


declare_methods("number", int, bit_length="(int self) -> int", bit_count="(int self) -> int")
declare("number::is_integer", _is_integer, default="(float self) -> bool")
declare("number::conjugate", operator.methodcaller("conjugate"), default="(t self) -> t")
declare("number::as_integer_ratio", operator.methodcaller("as_integer_ratio"), default="(float self) -> (int, int)")
for _name in ("real", "imag"):
    declare(
        f"number::get_{_name}", operator.attrgetter(_name), int=f"({WHOLE} self) -> int", float="(Scalar self) -> float"
    )


def _index(tensor: Any) -> int:
    if tensor.size != 1 or tensor.dtype.kind not in "biu":
        raise TypeError("only an integer tensor of one element can be used as an int")
    return int(tensor.item())


# A tensor where an operator takes an int, or a list of numbers.
declare("py::index", _index, default="(Tensor self) -> int")
declare("py::index", operator.index, int="(Scalar self) -> int")
declare("py::numbers", numbers, default="(Iterable(Any) items) -> Scalar[]")
