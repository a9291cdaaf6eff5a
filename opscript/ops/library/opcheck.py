"""Testing a user's operator on sample arguments, for what is too costly to check at every call."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import CURRENT
from opscript.ops.eager.tensor import unwrap
from opscript.ops.library import conformance
from opscript.ops.library.conformance import KernelError, slot_name
from opscript.ops.library.definitions import Key, UserOperator, call_by_schema
from opscript.schema import FunctionSchema
from opscript.types.containers import arrays_in, leaves


def opcheck(op: Any, args: Sequence[object], kwargs: Mapping[str, object] | None = None) -> dict[str, str]:
    """Run an operator on copies of the arguments, and raise `KernelError` at the first promise that it breaks.

    It checks the results' types, writes, aliasing, the shape rule, and that a pure operator repeats itself.
    """
    overloads = get_overloads(op) if isinstance(op, str) else op.__opscript_overloads__
    operator, arguments = _bound(overloads, unwrap(tuple(args), []), unwrap(dict(kwargs or {}), []))
    if not isinstance(operator, UserOperator):
        raise TypeError(f"opcheck is for operators with kernels of your own, and {operator.full_name} is built in")
    schema, given = operator.schema, copy.deepcopy(arguments)
    if (slot := operator.select(arguments)) is not None:
        returns = conformance.checked_returns(schema, call_by_schema(schema, operator.function(*slot), given))
        _check_writes(schema, arguments, given)
        if slot[0] is Key.CPU:
            _check_aliases(schema, given, returns)
    first = operator.kernel(*copy.deepcopy(arguments))
    if operator.is_pure and not _same(first, operator.kernel(*copy.deepcopy(arguments))):
        raise KernelError(f"{schema.full_name} is declared pure, but two equal calls gave different results")
    return dict.fromkeys(["test_schema", *["test_faketensor"] * bool(operator.shape_rule)], "SUCCESS")


class _Recorder:
    """A stage that gives back the call, which is the overload chosen and its arguments, converted and in order."""

    def call(self, *call: object) -> object:
        self.recorded = call
        return ()


def _bound(overloads: Overloads, positional: Sequence[object], keywords: Mapping[str, object]) -> Any:
    recorder: Any = _Recorder()
    token = CURRENT.set(recorder)
    try:
        overloads(*positional, **keywords)
    finally:
        CURRENT.reset(token)
    return recorder.recorded


def _same(left: object, right: object) -> bool:
    def facts(value: object) -> list[object]:
        return [
            (x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else _fingerprint(x) for x in leaves(value)
        ]

    return facts(left) == facts(right)


def _fingerprint(value: object) -> object:
    return repr(value) if isinstance(value, int | float | complex | str) else type(value)


def _check_writes(schema: FunctionSchema, before: Sequence[object], after: Sequence[object]) -> None:
    for argument, old, new in zip(schema.arguments, before, after):
        if not argument.is_write and not _same(old, new):
            message = f"the kernel of {schema.full_name} writes to '{argument.name}', which is not marked as written"
            raise KernelError(message, help=f"declare it as in Tensor(a!) {argument.name}")


def _overlap(left: object, right: object) -> bool:
    return any(itertools.starmap(np.shares_memory, itertools.product(arrays_in(left), arrays_in(right))))


def _check_aliases(schema: FunctionSchema, arguments: Sequence[object], returns: Sequence[object]) -> None:
    for index, (item, value) in enumerate(zip(schema.returns, returns)):
        subject = f"{slot_name(schema, index)} of {schema.full_name}"
        sets = item.alias_info.before if item.alias_info else frozenset()
        for argument, given in zip(schema.arguments, arguments):
            declared = argument.alias_info is not None and bool(sets & (argument.alias_info.before | {"*"}))
            if not declared and _overlap(value, given):
                message = f"{subject} is an alias of '{argument.name}', which the schema does not say"
                raise KernelError(message, help="return a copy, or mark both as Tensor(a)")
            if declared and item.is_write and not _overlap(value, given) and any(a.size for a in arrays_in(value)):
                raise KernelError(f"{subject} must be '{argument.name}' itself, but is no alias of it")
        for earlier in range(index):
            if not sets and _overlap(value, returns[earlier]):
                raise KernelError(f"{subject} is an alias of {slot_name(schema, earlier)}", help="return a copy")
