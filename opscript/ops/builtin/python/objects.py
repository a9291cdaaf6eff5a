"""What Python can do with any object, and what the front end needs for cells, classes and calls back to Python."""

import copy
import operator
from typing import Any

from opscript.ops.builtin.python.declaring import declare
from opscript.ops.core import type_info
from opscript.ops.core.operator import Effect
from opscript.types.checking import has_type

_TEST = "(Any a, Any b) -> bool"
declare("py::eq", operator.eq, "{0} == {1}", default=_TEST)
declare("py::ne", operator.ne, "{0} != {1}", default=_TEST)
declare("py::is_", operator.is_, default=_TEST)
declare("py::is_not", operator.is_not, default=_TEST)
declare("py::not_", operator.not_, "not {0}", default="(bool a) -> bool")
declare("py::bool", bool, "bool({0})", default="(Any x=False) -> bool")
declare("py::hash", hash, default="(Any value) -> int")
declare("py::isinstance", isinstance, "isinstance({0}, {1})", default="(Any value, Any classes) -> bool")
declare("py::type", type, "type({0})", default="(Any value) -> AnyClassType")
declare("py::copy", copy.copy, None, Effect.ALIASES, default="(t x) -> t")
declare("py::deepcopy", copy.deepcopy, default="(t x) -> t")


def _conforms_to_text(value: object, text: str) -> bool:
    from opscript.schema import parse_type

    return has_type(value, parse_type(text))


declare("py::conforms", _conforms_to_text, default="(Any value, str type) -> bool")


def _load(cell: list[Any]) -> object:
    if not cell:
        raise UnboundLocalError("a variable is read before it has a value")
    return cell[0]


def _store(cell: list[Any], value: object) -> None:
    cell[:] = (value,)


# A cell holds a variable that SSA cannot: it is a list of one item, or of none while the variable is unset.
declare("py::load", _load, None, Effect.ALIASES, default="(t[] cell) -> t")
declare("py::store", _store, None, Effect.ALIASES, default="(t[](a!) cell, Any value) -> ()")


def _call(function: Any, keywords: tuple[str, ...], *values: Any) -> object:
    split = len(values) - len(keywords)
    return function(*values[:split], **dict(zip(keywords, values[split:])))


def _caused_by(error: BaseException, cause: BaseException | None) -> BaseException:
    error.__cause__ = cause
    return error


declare("py::hasattr", hasattr, None, Effect.EXTERNAL, default="(Any self, str name) -> bool")
declare("py::new", lambda cls: cls.__new__(cls), None, Effect.EXTERNAL, default="(Any cls) -> Any")
declare("py::initialise", object.__setattr__, None, Effect.EXTERNAL, default="(Any self, str name, Any value) -> ()")
declare("py::call", _call, None, Effect.EXTERNAL, default="(Any function, (str, ...) keywords, ...) -> Any")
declare("py::construct", operator.call, None, Effect.ALIASES, default="(Any cls, ...) -> Any")
declare("py::caused_by", _caused_by, None, Effect.ALIASES, default="(t error, Any cause) -> t")


def _dtype_test(kinds: str) -> Any:
    return lambda dtype: dtype.kind in kinds


def _declare_limits(kind: str, default: str, **fields: str) -> None:
    def limits(dtype: object) -> object:
        return operator.attrgetter(*fields)(getattr(type_info, kind)(dtype))

    returns = ", ".join(f"{type_} {name}" for name, type_ in fields.items())
    declare(f"py::{kind}", limits, default=f"(ScalarType type{default}) -> ({returns})")


_FLOAT_LIMITS = dict.fromkeys(("eps", "max", "min", "tiny", "smallest_normal", "resolution"), "float")
_declare_limits("finfo", "=float", bits="int", **_FLOAT_LIMITS)
_declare_limits("iinfo", "", bits="int", max="int", min="int")
declare("device::get_type", lambda name: name.partition(":")[0], default="(Device self) -> str")
declare("device::get_index", lambda name: int(name[5:]) if name[5:] else None, default="(Device self) -> int?")
declare("class::get___name__", operator.attrgetter("__name__"), default="(AnyClassType self) -> str")
declare("dtype::get_is_floating_point", _dtype_test("fV"), default="(ScalarType self) -> bool")
declare("dtype::get_is_complex", _dtype_test("c"), default="(ScalarType self) -> bool")
declare("dtype::get_is_signed", _dtype_test("ifcV"), default="(ScalarType self) -> bool")
declare("dtype::get_itemsize", operator.attrgetter("itemsize"), default="(ScalarType self) -> int")
