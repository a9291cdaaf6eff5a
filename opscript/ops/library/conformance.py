"""Holding a user's kernel to its schema: read-only arguments on the way in, checked results on the way out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from opscript import types
from opscript.errors import Error
from opscript.ops.eager.tensor import as_array, unwrap
from opscript.schema import Argument, FunctionSchema
from opscript.types import Array, GenericType, TensorType, Type, TypeVariable, dtypes
from opscript.types.checking import Converter, WrongType
from opscript.types.containers import arrays_in, map_arrays
from opscript.types.values import python_name

_USUAL_DTYPES = frozenset(np.dtype(name) for name in dtypes.SPELLINGS if name not in dtypes.IN_ML_DTYPES)
_PLAIN_TYPES = (types.BOOL, types.INT, types.FLOAT, types.STR)


class KernelError(Error, RuntimeError):
    """A kernel did not do what its schema or its shape rule says."""


def held_to(schema: FunctionSchema, kernel: Callable[..., object], *, may_alias: bool = False) -> Callable[..., object]:
    """The kernel as an `Operator` holds it: it takes every argument by position, and can be trusted.

    The usual case, fresh arrays from array arguments, is written out so that it makes no further call.
    """
    before, passed, after = [], [], []
    for index, argument in enumerate(schema.arguments):
        value = f"a{index}"
        if isinstance(argument.type, TensorType) and not argument.is_write:
            before.append(f"v{index} = {value}.view(); v{index}.setflags(False)")
            value = f"v{index}"
        elif _is_flat_list(argument.type) and not argument.is_write:
            before.append(f"v{index} = {value} if {value} is None else list({value})")
            after.append(f"if v{index} != {value} and v{index} != list({value}): refuse_write({index})")
            value = f"v{index}"
        elif types.contains(argument.type, is_mutable) and not argument.is_write:
            before.append(f"v{index} = read_only({value}); s{index} = snapshot(v{index})")
            after.append(f"if has_changed(v{index}, s{index}): refuse_write({index})")
            value = f"v{index}"
        passed.append(f"{python_name(argument.name)}={value}" if argument.kwarg_only else value)
    parameters = "".join(f"a{index}, " for index in range(len(schema.arguments)))
    count = len(schema.returns)
    slots = ["result"] if count == 1 else [f"result[{index}]" for index in range(count)]
    usual = ["result is None"] if not count else [f"type(result) is tuple and len(result) == {count}"] * (count > 1)
    usual += [_usual_value(item.type, slot) for item, slot in zip(schema.returns, slots)]
    lines = [
        f"def held({parameters}):",
        *before,
        f"try: result = kernel({', '.join(passed)})",
        "except Exception as error: explain(error); raise",
        *after,
        f"return result if {' and '.join(usual)} else check(result, ({parameters}))",
    ]
    scope: dict[str, Any] = {
        "kernel": kernel,
        "read_only": read_only,
        "snapshot": snapshot,
        "has_changed": has_changed,
        "refuse_write": functools.partial(_refuse_write, schema),
        "explain": functools.partial(_explain, schema),
        "check": functools.partial(_check_and_settle, schema, may_alias),
        "ndarray": np.ndarray,
        "dtypes": _USUAL_DTYPES,
    }
    exec(compile("\n    ".join(lines), f"<kernel of {schema.full_name}>", "exec"), scope)
    held: Callable[..., object] = scope["held"]
    return held


def joined(returns: Sequence[object]) -> object:
    """What a kernel returns, given a value for each of its schema's returns."""
    return tuple(returns) if len(returns) > 1 else returns[0] if returns else None


def is_mutable(type_: Type) -> bool:
    return isinstance(type_, TensorType | GenericType | TypeVariable) or type_ is types.ANY


def _is_flat_list(type_: Type) -> bool:
    return types.without(type_, types.NONE) in [types.list_of(item) for item in _PLAIN_TYPES]


def writes_container(argument: Argument) -> bool:
    """Whether its `!` can only mean a list, a set or a dict, since it holds no tensor."""
    return argument.is_write and not types.contains_tensor(argument.type) and types.contains(argument.type, is_mutable)


def snapshot(value: object) -> list[object]:
    """Each container, key and leaf in a value, in order."""
    if not isinstance(value, list | tuple | dict | set):
        return [value]
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return [value, *(each for item in items for each in snapshot(item)), value]


def has_changed(value: object, before: list[object]) -> bool:
    now = snapshot(value)
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _refuse_write(schema: FunctionSchema, index: int) -> NoReturn:
    argument = schema.arguments[index]
    raise ValueError(
        f"the kernel of {schema.full_name} changed '{argument.name}', which is read-only: "
        f"work on a copy, or mark it as written, as in int[](a!) {argument.name}"
    )


def _usual_value(type_: Type, value: str) -> str:
    if type_ == types.TENSOR:
        return f"type({value}) is ndarray and {value}.flags.writeable and {value}.dtype in dtypes"
    return f"type({value}) is {type_}" if type_ in _PLAIN_TYPES else "False"


def read_only(value: object) -> Any:
    """Read-only views of a value's arrays, in copies of its containers."""
    return map_arrays(_read_only_view, value, copy=True)


def _read_only_view(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _explain(schema: FunctionSchema, error: Exception) -> None:
    note = f"in the kernel of {schema.full_name}"
    names = [f"'{a.name}'" for a in schema.arguments if not a.is_write and types.contains(a.type, is_mutable)]
    if names and ("read-only" in str(error) or "writeable" in str(error)):
        note += f", which may only read {', '.join(names)}: the schema marks what a kernel writes, as in Tensor(a!)"
    error.add_note(note)


def _check_and_settle(schema: FunctionSchema, may_alias: bool, result: object, arguments: Sequence[object]) -> object:
    def settle(aliases: bool, array: Array) -> Array:
        """A view of an argument is as writable as the argument. Where the schema promises a new tensor, copy it."""
        if array.flags.writeable:
            return array
        if not aliases:
            return array.copy()
        sources = [source for source in arrays_in(arguments) if np.may_share_memory(source, array)]
        if sources and all(source.flags.writeable for source in sources):
            array = array.view()
            array.setflags(write=True)
        return array

    values = [
        map_arrays(functools.partial(settle, may_alias or item.alias_info is not None), value)
        for item, value in zip(schema.returns, checked_returns(schema, result))
    ]
    return joined(values)


def split_returns(schema: FunctionSchema, result: object, culprit: str = "kernel") -> Sequence[object]:
    """One value for each of the schema's returns."""
    count = len(schema.returns)
    values = [result] if count == 1 else () if result is None else result
    if not isinstance(values, tuple | list) or len(values) != count:
        found = f"{len(values)} values" if isinstance(values, tuple | list) and values else _describe(result)
        wanted = f"{count} values ({', '.join(map(str, schema.returns))})" if count else "nothing"
        raise KernelError(f"the {culprit} of {schema.full_name} must return {wanted}, not {found}")
    return values


def slot_name(schema: FunctionSchema, index: int) -> str:
    name = schema.returns[index].name
    return f"result '{name}'" if name else f"result {index}" if len(schema.returns) > 1 else "the result"


def checked_returns(schema: FunctionSchema, result: object) -> list[object]:
    values = []
    for index, (item, value) in enumerate(zip(schema.returns, split_returns(schema, result))):
        try:
            values.append(_Result().convert(value, item.type))
        except WrongType as wrong:
            path, wanted, found = wrong.path, wrong.expected, wrong.found
            where = f"item {path} of {slot_name(schema, index)}" if path else slot_name(schema, index)
            message = f"the kernel of {schema.full_name} must return {wanted} as {where}, not {_describe(found)}"
            raise KernelError(message) from None
    return values


class _Result(Converter):
    """A result as the rest of opscript expects one of its type: NumPy's scalars become arrays or numbers."""

    def options(self, value: object, type_: types.UnionType) -> list[Type]:
        exact = types.type_of(unwrap(value, []))
        return sorted(types.members(type_), key=lambda option: option != exact)

    def convert_leaf(self, value: object, type_: Type, path: str) -> object:
        match type_:
            case TensorType() if isinstance(value, np.generic) or hasattr(type(value), "__dlpack__"):
                array = np.asarray(value) if isinstance(value, np.generic) else as_array(value)
                known = array.dtype in _USUAL_DTYPES or array.dtype.name in dtypes.SPELLINGS
                if known and (type_ == types.TENSOR or types.is_subtype(TensorType(array.dtype, array.shape), type_)):
                    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
            case GenericType("Tuple") if isinstance(value, list):
                return self.convert(tuple(value), type_, path)
            case TypeVariable():
                return value
            case _:
                plain = unwrap(value, [])
                if type_ is types.FLOAT and type(plain) is int:
                    return float(plain)
                if types.is_subtype(types.type_of(plain), type_) or (type(plain) is str and type_ in _NAMED_BY_STRINGS):
                    return plain
        raise WrongType(path, type_, value)


_NAMED_BY_STRINGS = (types.DEVICE, types.LAYOUT, types.MEMORY_FORMAT)


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} and shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    return "None" if value is None else f"a value of type {type(value).__name__}"
