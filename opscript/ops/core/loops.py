"""Loops and branches for decompositions that native code runs. Unlike `for` and `if`, they need no answer yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, cast

from opscript.ops.core.registry import Namespace, declared
from opscript.ops.core.staged import Staged, current
from opscript.types import BOOL, FLOAT, INT, Type, list_of

Body = TypeVar("Body", bound=Callable[..., object])
State = TypeVar("State")

py, lists = Namespace("py"), Namespace("list")

NUMBER_LISTS = [list_of(each) for each in (BOOL, INT, FLOAT)]
_MAX_UNROLLED = 8


class NativeStage(Protocol):
    """What the stage can do besides, while it runs a decomposition for native code."""

    def repeat(
        self,
        count: int,
        step: Callable[..., Sequence[object]],
        state: Sequence[object],
        until: Callable[..., int] | None,
    ) -> list[object]: ...

    def choose(self, condition: int, if_true: object, if_false: object) -> object: ...

    def empty_list(self, item_type: Type) -> Staged: ...


def _stage() -> NativeStage:
    return cast("NativeStage", current())


def native_decomposition(*full_names: str) -> Callable[[Body], Body]:
    """Give operators that have just been declared a form for native code. See `Operator.native_decomposition`."""

    def declare(body: Body) -> Body:
        for name in full_names:
            declared(name).native_decomposition = body
        return body

    return declare


def repeat(
    count: int, step: Callable[..., Sequence[State]], *state: State, until: Callable[..., int] | None = None
) -> list[State]:
    """Run `state = step(index, *state)` for each index below `count`, or `until(*state)`.

    The state keeps its types. The step is staged once, so it may use a list that it changes only by index.
    """
    return cast("list[State]", _stage().repeat(count, step, state, until))


def for_each(count: int, act: Callable[[int], object]) -> None:
    """A loop with no state. A short one is unrolled, so that the items of a list that it makes stay known."""

    def step(index: int) -> tuple[()]:
        act(index)
        return ()

    if isinstance(count, int) and count <= _MAX_UNROLLED:
        for index in range(count):
            act(index)
    else:
        repeat(count, step)


def build_list(item_type: Type, count: int, item: Callable[[int], object]) -> Staged:
    made = _stage().empty_list(item_type)
    for_each(count, lambda index: lists.append(made, item(index)))
    return made


def choose(condition: int, if_true: State, if_false: State) -> State:
    return cast("State", _stage().choose(condition, if_true, if_false))
