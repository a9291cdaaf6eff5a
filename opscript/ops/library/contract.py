"""Holding a user's kernel to its schema: read-only arguments on the way in, checked results on the way out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript import types
from opscript.errors import Error
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import CURRENT, Stage, Staged, Undecided, current, is_tensor
from opscript.ops.eager.tensor import as_array, unwrap
from opscript.schema import FunctionSchema
from opscript.types import Array, GenericType, TensorType, Type, TypeVariable, dtypes
from opscript.types.checking import Converter, WrongType
from opscript.types.containers import arrays_in, leaves, map_arrays
from opscript.types.values import python_name

_USUAL_DTYPES = frozenset(np.dtype(name) for name in dtypes.SPELLINGS if name != "bfloat16")


class KernelError(Error, RuntimeError):
    """A kernel did not do what its schema or its shape rule says."""


def held_to(schema: FunctionSchema, kernel: Callable[..., Any], *, may_alias: bool = False) -> Callable[..., Any]:
    """The kernel as an `Operator` holds it: it takes every argument by position, and can be trusted.

    The usual case, fresh arrays from array arguments, is written out so that it makes no further call.
    """
    before, passed = [], []
    for index, argument in enumerate(schema.arguments):
        value = f"a{index}"
        if isinstance(argument.type, TensorType) and not argument.is_write:
            before.append(f"v{index} = {value}.view(); v{index}.setflags(False)")
            value = f"v{index}"
        elif types.contains(argument.type, _is_mutable) and not argument.is_write:
            value = f"read_only({value})"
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
        f"return result if {' and '.join(usual)} else check(result, ({parameters}))",
    ]
    scope: dict[str, Any] = {
        "kernel": kernel,
        "read_only": read_only,
        "explain": functools.partial(_explain, schema),
        "check": functools.partial(_check_and_settle, schema, may_alias),
        "ndarray": np.ndarray,
        "dtypes": _USUAL_DTYPES,
    }
    exec(compile("\n    ".join(lines), f"<kernel of {schema.full_name}>", "exec"), scope)
    held: Callable[..., Any] = scope["held"]
    return held


def inlined(schema: FunctionSchema, body: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Run a composite on staged values. One that breaks its schema stays a call, which then reports it."""
    require_plain(arguments)
    if any(a.is_write and isinstance(value, list | dict) for a, value in zip(schema.arguments, arguments)):
        raise Undecided("a container that it writes")
    kept = [value for argument, value in zip(schema.arguments, arguments) if not argument.is_write]
    token = CURRENT.set(_Guard(current(), list(leaves(kept))))
    try:
        returns = split_returns(schema, body(*arguments))
    except KernelError as error:
        raise Undecided(error.message) from None
    finally:
        CURRENT.reset(token)
    returns = [
        list(value) if isinstance(value, tuple) and getattr(item.type, "name", None) == "List" else value
        for item, value in zip(schema.returns, returns)
    ]
    if not all(types.is_subtype(types.type_of(value), item.type) for item, value in zip(schema.returns, returns)):
        raise Undecided("a result that needs converting")
    return joined(returns)


def require_plain(arguments: Sequence[Any]) -> None:
    """A user's code would take the wrong branch at `x is None`, or the like, on a stand-in that may be anything."""
    for leaf in leaves(arguments):
        if isinstance(leaf, Staged) and not is_tensor(leaf) and leaf.type not in (types.BOOL, types.INT, types.FLOAT):
            raise Undecided(f"a value of type {leaf.type}")


class _Guard:
    """A stage that refuses writes to some values, and to whatever may be a view of them."""

    def __init__(self, stage: Stage, kept: list[Any]) -> None:
        self._stage, self._kept = stage, {id(value): value for value in kept if is_tensor(value)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def call(self, operator: Operator, arguments: Sequence[Any]) -> Any:
        pairs = zip(operator.schema.arguments, arguments)
        reached = [argument for argument, value in pairs if any(id(leaf) in self._kept for leaf in leaves(value))]
        if any(argument.is_write for argument in reached):
            raise Undecided("a write to an argument that is not marked '!'")
        token = CURRENT.set(self._stage)
        try:
            result = self._stage.call(operator, arguments)
        finally:
            CURRENT.reset(token)
        if any(argument.alias_info for argument in reached):
            self._kept.update({id(leaf): leaf for leaf in leaves(result)})
        return result


def joined(returns: Sequence[Any]) -> Any:
    """What a kernel returns, given a value for each of its schema's returns."""
    return tuple(returns) if len(returns) > 1 else returns[0] if returns else None


def _is_mutable(type_: Type) -> bool:
    return isinstance(type_, TensorType | GenericType | TypeVariable) or type_ is types.ANY


def _usual_value(type_: Type, value: str) -> str:
    if type_ == types.TENSOR:
        return f"type({value}) is ndarray and {value}.flags.writeable and {value}.dtype in dtypes"
    return f"type({value}) is {type_}" if type_ in (types.BOOL, types.INT, types.FLOAT, types.STR) else "False"


def read_only(value: Any) -> Any:
    """Read-only views of a value's arrays, in copies of its containers."""
    return map_arrays(_read_only_view, value, copy=True)


def _read_only_view(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _explain(schema: FunctionSchema, error: Exception) -> None:
    note = f"in the kernel of {schema.full_name}"
    names = [f"'{a.name}'" for a in schema.arguments if not a.is_write and types.contains(a.type, _is_mutable)]
    if names and ("read-only" in str(error) or "writeable" in str(error)):
        note += f", which may only read {', '.join(names)}: the schema marks what a kernel writes, as in Tensor(a!)"
    error.add_note(note)


def _check_and_settle(schema: FunctionSchema, may_alias: bool, result: Any, arguments: Sequence[Any]) -> Any:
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


def split_returns(schema: FunctionSchema, result: Any, culprit: str = "kernel") -> Sequence[Any]:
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


def checked_returns(schema: FunctionSchema, result: Any) -> list[Any]:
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


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} and shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    return "None" if value is None else f"a value of type {type(value).__name__}"
