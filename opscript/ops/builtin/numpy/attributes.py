"""The attributes of arrays, the ways between arrays and tensors, and what NumPy says about dtypes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import ArrayLike, as_array, as_dtype, as_int, is_number, only_if
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, number_class
from opscript.ops.core.staged import Undecided, is_tensor
from opscript.types import dtypes
from opscript.types.containers import map_arrays


def _attribute(name: str, result: str, body: Callable[[Tensor], object], does: Does = Does.NOTHING) -> None:
    def on_array(a: object) -> object:
        if not is_tensor(a):
            raise Undecided("a value that may be no array")
        return body(a)

    signature, inline = f"ndarray.get_{name}(a) -> {result}", f"{{0}}.{name}"
    function(signature, does=does | Does.SCALARS, kernel=operator.attrgetter(name), inline=inline)(on_array)


def _real(x: Tensor) -> Tensor:
    return aten.real(x) if x.dtype.kind == "c" else x


def _imag(x: Tensor) -> Tensor:
    return aten.imag(x) if x.dtype.kind == "c" else aten.zeros_like(x)


def _matrix_transpose(x: Tensor) -> Tensor:
    only_if(x.ndim > 1, "an array that holds no matrices")
    return aten.transpose(x, -1, -2)


_attribute("shape", "((int, ...))", lambda x: tuple(x.shape))
_attribute("ndim", "int", lambda x: x.ndim)
_attribute("size", "int", lambda x: x.size)
_attribute("dtype", "ScalarType", lambda x: x.dtype)
_attribute("itemsize", "int", lambda x: x.dtype.itemsize)
_attribute("nbytes", "int", lambda x: x.size * x.dtype.itemsize)
_attribute("T", "ndarray", lambda x: aten.permute(x, list(range(x.ndim))[::-1]), Does.VIEW)
_attribute("mT", "ndarray", _matrix_transpose, Does.VIEW)
_attribute("real", "ndarray", _real, Does.VIEW)
_attribute("imag", "ndarray", _imag, Does.VIEW)
left_to_numpy("ndarray.get_strides(a) -> ((int, ...))", kernel=operator.attrgetter("strides"))
left_to_numpy("ndarray.flag(a, str name) -> bool", kernel=lambda a, name: a.flags[name.upper()])

function("shape(a) -> ((int, ...))")(lambda a: tuple(as_array(a).shape))
function("ndim(a) -> int")(lambda a: as_array(a).ndim)
function("size(a, axis=None) -> int")(lambda a, axis: as_array(a).size if axis is None else as_array(a).shape[axis])
function("real(val)", does=Does.VIEW)(lambda val: _real(as_array(val)))
function("imag(val)", does=Does.VIEW)(lambda val: _imag(as_array(val)))
function("matrix_transpose(x)", "linalg.matrix_transpose(x)", does=Does.VIEW)(lambda x: _matrix_transpose(as_array(x)))
function("isscalar(element) -> bool")(lambda element: not as_array(element).ndim)
function("iscomplexobj(x) -> bool")(lambda x: as_array(x).dtype.kind == "c")
function("isrealobj(x) -> bool")(lambda x: as_array(x).dtype.kind != "c")


@function("ndarray.item(a) -> Scalar")
def item(a: ArrayLike) -> object:
    only_if(as_array(a).dtype.kind != "c", "a complex number")
    return aten.item(as_array(a))


@function("ndarray.item:at(a, int index) -> Scalar")
def item_at(a: ArrayLike, index: int) -> object:
    return item(aten.select(aten.reshape(as_array(a), [-1]), 0, as_int(index)))


left_to_numpy("ndarray.tolist(a) -> Any")


@function(
    "scalar(ScalarType dtype, value=0)", does=Does.SCALARS | Does.SHARE, kernel=lambda dtype, value: dtype.type(value)
)
def scalar(dtype: object, value: ArrayLike) -> Tensor:
    """`np.float32(value)` and the like."""
    return as_array(value, as_dtype(dtype))


@function("to_tensor(ndarray a) -> Tensor(a)", does=Does.VIEW | Does.SCALARS, kernel=np.asarray)
def to_tensor(a: ArrayLike) -> Tensor:
    return as_array(a)


@function("from_tensor(Tensor a)", does=Does.VIEW, kernel=lambda a: a, inline="{0}")
def from_tensor(a: Tensor) -> Tensor:
    return a


def _as_scalars(value: object) -> object:
    return map_arrays(lambda array: array if array.ndim else array[()], value)


# Specialised code holds scalars as tensors of rank 0, and ends with this.
left_to_numpy("_as_scalars(value) -> Any", does=Does.SHARE, kernel=_as_scalars)


def _example(value: object) -> Any:
    """What counts for the same in promotion."""
    return value.dtype if is_tensor(value) else number_class(value)() if is_number(value) else as_dtype(value)


def _about_dtypes(signature: str, kernel: Callable[..., object]) -> None:
    """A question that NumPy answers while compiling, once the dtypes are known."""

    def body(*values: object) -> object:
        return kernel(*(as_dtype(each) if not isinstance(each, type) else each for each in values))

    function(signature, kernel=kernel)(body)


function("result_type(values) -> ScalarType", kernel=lambda values: np.result_type(*values))(
    lambda values: np.result_type(*map(_example, values))
)
_about_dtypes("dtype(dtype) -> ScalarType", np.dtype)
_about_dtypes("promote_types(type1, type2) -> ScalarType", np.promote_types)
_about_dtypes("issubdtype(arg1, arg2) -> bool", np.issubdtype)
_about_dtypes("can_cast(from_, to) -> bool", np.can_cast)
_about_dtypes("dtype.get_kind(ScalarType dtype) -> str", operator.attrgetter("kind"))
_about_dtypes("dtype.get_name(ScalarType dtype) -> str", operator.attrgetter("name"))

FLOAT_LIMITS = ("eps", "epsneg", "max", "min", "tiny", "smallest_normal", "smallest_subnormal", "resolution")
INT_LIMITS = ("max", "min", "bits")


def _float_limit(dtype: Any, name: str) -> object:
    return getattr(np.finfo(dtype), FLOAT_LIMITS[FLOAT_LIMITS.index(name)])


def _int_limit(dtype: Any, name: str) -> object:
    return getattr(np.iinfo(dtype), INT_LIMITS[INT_LIMITS.index(name)])


@function("finfo.get(dtype, str name)", does=Does.SCALARS, kernel=_float_limit)
def float_limit(dtype: object, name: str) -> Tensor:
    only_if(dtypes.is_inexact(as_dtype(dtype)), "a dtype that has no finfo")
    limit: Any = _float_limit(as_dtype(dtype), known(name))
    return as_array(limit.item(), limit.dtype)


@function("iinfo.get(dtype, str name) -> int", kernel=_int_limit)
def int_limit(dtype: object, name: str) -> object:
    only_if(as_dtype(dtype).kind in "iu", "a dtype that has no iinfo")
    return _int_limit(as_dtype(dtype), known(name))
