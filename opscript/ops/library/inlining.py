"""Running a user's composite while compiling, so that its operators take its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opscript import types
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import CURRENT, Stage, Staged, Undecided, current, is_tensor
from opscript.ops.library.conformance import KernelError, has_changed, joined, snapshot, split_returns
from opscript.schema import FunctionSchema
from opscript.types.containers import leaves, map_leaves


def inlined(schema: FunctionSchema, body: Callable[..., object], arguments: Sequence[object]) -> object:
    """Run a composite on staged values. One that breaks its schema stays a call, which then reports it."""
    require_plain(arguments)
    if any(a.is_write and isinstance(value, list | dict) for a, value in zip(schema.arguments, arguments)):
        raise Undecided("a container that it writes")
    arguments = map_leaves(lambda leaf: leaf, arguments, copy=True)
    kept = [value for argument, value in zip(schema.arguments, arguments) if not argument.is_write]
    before = snapshot(kept)
    token = CURRENT.set(_Guard(current(), list(leaves(kept))))
    try:
        returns = split_returns(schema, body(*arguments))
    except KernelError as error:
        raise Undecided(error.message) from None
    finally:
        CURRENT.reset(token)
    if has_changed(kept, before):
        raise Undecided("a write to a container that is not marked '!'")
    returns = [
        list(value) if isinstance(value, tuple) and getattr(item.type, "name", None) == "List" else value
        for item, value in zip(schema.returns, returns)
    ]
    if not all(types.is_subtype(types.type_of(value), item.type) for item, value in zip(schema.returns, returns)):
        raise Undecided("a result that needs converting")
    return joined(returns)


def require_plain(arguments: Sequence[object]) -> None:
    """A user's code would take the wrong branch at `x is None`, or the like, on a stand-in that may be anything."""
    for leaf in leaves(arguments):
        if isinstance(leaf, Staged) and not is_tensor(leaf) and leaf.type not in (types.BOOL, types.INT, types.FLOAT):
            raise Undecided(f"a value of type {leaf.type}")


class _Guard:
    """A stage that refuses writes to some values, and to whatever may be a view of them."""

    def __init__(self, stage: Stage, kept: list[object]) -> None:
        self._stage, self._kept = stage, {id(value): value for value in kept if is_tensor(value)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def call(self, operator: Operator, arguments: Sequence[object]) -> object:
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
