"""Python's operators and conversions, where an operand may be an array or a NumPy scalar."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy import elementwise, products, subscripts
from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._loops import COMPARISONS, apply
from opscript.ops.builtin.numpy._operands import ArrayLike, as_array, as_int, is_number, only_if, py, write_result
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, number_class, require_same_shape
from opscript.ops.core.staged import Undecided, is_tensor, require
from opscript.types import dtypes

# The name in the `operator` module -> the sign, and the ufunc
_ARITHMETIC = {
    **{"add": ("+", "add"), "sub": ("-", "subtract"), "mul": ("*", "multiply"), "truediv": ("/", "divide")},
    **{"floordiv": ("//", "floor_divide"), "mod": ("%", "remainder"), "pow": ("**", "power")},
    **{"and_": ("&", "bitwise_and"), "or_": ("|", "bitwise_or"), "xor": ("^", "bitwise_xor")},
    **{"lshift": ("<<", "left_shift"), "rshift": (">>", "right_shift"), "matmul": ("@", "matmul")},
}
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": ("-{0}", "negative"), "pos": ("+{0}", "positive"), "invert": ("~{0}", "invert")}
_UNARY |= {"abs": ("abs({0})", "absolute")}


def _is_pythons_complex(left: object, right: object = None) -> bool:
    """`np.float64` is a `float`, so Python's complex numbers take one as such."""
    is_float = is_tensor(right) and not right.ndim and right.dtype == dtypes.FLOAT64
    return is_float and is_number(left) and number_class(left) is complex


def _operate(name: str, ufunc: str) -> Callable[..., object]:
    """A variable that starts as a number and later holds NumPy's scalars may be either."""

    def body(*operands: ArrayLike) -> object:
        if all(map(is_number, operands)) and name != "matmul":
            return py[name](*operands)
        if name in ("add", "sub", "mul", "truediv", "pow", "eq", "ne") and _is_pythons_complex(*operands):
            return py[name](operands[0], _number(operands[1]))
        has_array = any(is_tensor(each) and each.ndim for each in operands)
        only_if(
            has_array or all(is_tensor(each) or is_number(each) for each in operands), "an operand that is no array"
        )
        only_if(name != "pow" or not is_tensor(operands[0]) or operands[0].dtype != dtypes.BOOL, "a power of bools")
        return products.matmul(*operands) if name == "matmul" else apply(ufunc, *operands)

    return body


def _update(operate: Callable[..., Any]) -> Callable[..., object]:
    def body(target: ArrayLike, other: ArrayLike) -> object:
        only_if(is_tensor(target) or is_number(target), "an operand that is no array")
        result = operate(target, other)
        if not is_tensor(target) or not target.ndim:
            return result
        require_same_shape(result.shape, target.shape, "a result of shape {} cannot be written to one of shape {}")
        return write_result(target, result)

    return body


def _declare(name: str, parameters: str, ufunc: str, inline: str) -> Callable[..., object]:
    declare = function(
        f"operator.{name}({parameters})", does=Does.SCALARS, kernel=getattr(operator, name), inline=inline
    )
    return declare(_operate(name, ufunc))


for _name, (_sign, _ufunc) in _ARITHMETIC.items():
    _body, _in_place = _declare(_name, "a, b", _ufunc, f"{{0}} {_sign} {{1}}"), f"i{_name.rstrip('_')}"
    # A scalar is not written to: the result is then a new one.
    _signature = f"operator.{_in_place}(Union(ndarray,Scalar) a, b)"
    function(_signature, does=Does.WRITE | Does.VIEW | Does.SCALARS, kernel=getattr(operator, _in_place))(
        _update(_body)
    )
for _ufunc, _name in COMPARISONS.items():
    _declare(_name, "a, b", _ufunc, f"{{0}} {_SIGNS[_name]} {{1}}")
for _name, (_inline, _ufunc) in _UNARY.items():
    _declare(_name, "a", _ufunc, _inline)


@function("operator.divmod(a, b) -> (ndarray, ndarray)", does=Does.SCALARS, kernel=divmod)
def divmod_(a: ArrayLike, b: ArrayLike) -> object:
    return _operate("divmod", "divmod")(a, b)


def _number(value: object) -> object:
    """Python's number for a scalar."""
    if is_tensor(value) and not value.ndim and value.dtype.kind != "c":
        return aten.item(value)
    only_if(is_number(value), "a value that may be no real scalar")
    return value


def _rounded(value: object) -> object:
    x = as_array(value)
    return aten.round(x) if x.dtype.kind == "f" else x


@function("operator.truth(a) -> bool", kernel=bool, inline="bool({0})")
def truth(a: object) -> object:
    if is_tensor(a):
        message = "The truth value of an array of {} elements is ambiguous. Use a.any() or a.all()"
        require(a.size == 1, message, a.size, error=ValueError)
        return aten.item(a if a.dtype == dtypes.BOOL else aten.ne(a, 0))
    return py.bool(_number(a))


function("operator.index(a) -> int", kernel=operator.index)(as_int)
function("operator.int(a) -> int", kernel=int, inline="int({0})")(lambda a: py.int(_number(a)))
function("operator.float(a) -> float", kernel=float, inline="float({0})")(lambda a: py.float(_number(a)))
function("operator.round(a) -> int", kernel=round)(lambda a: py.int(_number(_rounded(a))))
left_to_numpy("operator.contains(a, b) -> bool", kernel=operator.contains)


@function("operator.round:digits(a, ndigits)", does=Does.SCALARS, kernel=round)
def round_to(a: ArrayLike, digits: int) -> Tensor:
    only_if(is_tensor(a) and not a.ndim and digits is not None, "a value that may be no scalar of NumPy's")
    return elementwise.round_(a, digits)


@function("operator.complex(a) -> complex", kernel=complex)
def complex_(a: object) -> object:
    return py.complex(aten.item(a) if is_tensor(a) and not a.ndim else _number(a))


@function("operator.len(a) -> int", kernel=len, inline="len({0})")
def length(a: object) -> int:
    if not is_tensor(a) or not a.ndim:
        raise Undecided("the length of something that may be no array")
    return a.shape[0]


def _unpack(a: Any, count: int) -> list[object]:
    if len(a) != count:
        raise ValueError(f"{'too many' if len(a) > count else 'not enough'} values to unpack (expected {count})")
    return list(a)


@function("operator.unpack(a, int count) -> ndarray[]", does=Does.VIEW | Does.SCALARS, kernel=_unpack)
def unpack(a: ArrayLike, count: int) -> list[object]:
    require(length(a) == count, "expected {} values to unpack, not {}", count, length(a), error=ValueError)
    return [subscripts.getitem(a, index) for index in range(count)]


@function("operator.isinstance(a, classes) -> bool", kernel=isinstance)
def is_instance(a: object, classes: Any) -> bool:
    if is_tensor(a):
        return issubclass(np.ndarray if a.ndim else a.dtype.type, known(classes))
    return issubclass(number_class(a), classes) if is_number(a) else isinstance(known(a), classes)


@function("operator.is_numpys(a) -> bool", kernel=lambda a: isinstance(a, np.ndarray | np.generic))
def is_numpys(a: object) -> bool:
    return is_instance(a, (np.ndarray, np.generic))


@function("operator.are_alike(a, b) -> bool", kernel=lambda a, b: type(a) is type(b) and isinstance(a, np.generic))
def are_alike(a: object, b: object) -> bool:
    """Whether they are scalars of one class, so that native code can choose between them without a branch."""
    return is_tensor(a) and is_tensor(b) and a.ndim == b.ndim == 0 and a.dtype == b.dtype


@function("operator.choose(condition, a, b)", does=Does.SCALARS, kernel=lambda condition, a, b: a if condition else b)
def choose(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    only_if(is_tensor(condition) and are_alike(a, b), "scalars of two classes")
    return aten.where(condition, a, b)
