"""Lists of tensors that keep their length through a loop, such as each layer's state. They travel item by item.

That is right only for a list with one name. It is tried first, and any sign of a second name starts the walk again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeAlias

from opscript import types
from opscript.ir import Node
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, Rows, StagedList, Unset, tuple_like

_MAX_ITEMS = 128
_Items: TypeAlias = dict[StagedList, list[Known]]


class Unfollowed(Exception):
    """The walk starts again, and this loop's lists travel whole."""

    def __init__(self, loop: Node) -> None:
        self.loop = loop


class _Packed(tuple[Known, ...]):
    """A list's items. Paths merge them as they do any tuple's."""

    __slots__ = ()


class Carrier:
    """For one loop. Its packed state is the loop's variables, and then the lists from outside whose items it sets."""

    def __init__(
        self, residual: Residual, loop: Node, initial: Sequence[Known], follows: bool, runs: Callable[[], bool]
    ) -> None:
        """The caller's lists are followed only if the loop `runs`, so that they cannot come out at its end."""
        self._residual, self._loop, self._follows = residual, loop, follows
        self._home = residual.scopes.block
        self._item_type: types.Type = types.NEVER  # wide enough for each of the lists
        self._first_items: _Items = {}  # of the lists from before the loop that it follows
        self._edited: dict[StagedList, Known] = {}  # those whose items it sets, packed
        self._initial = [self._pack(value, self._first_items, takes_arguments=runs) for value in initial]
        self._has_arguments = any(each.is_argument for each in self._first_items)

    @property
    def initial(self) -> list[Known]:
        return [*self._initial, *self._edited.values()]

    def adopt(self, edited: StagedList) -> None:
        """The loop's body is about to set an item of this list."""
        if isinstance(packed := self._pack(edited, self._first_items), _Packed):
            self._edited[edited], edited.home = packed, self._residual.scopes.block

    def _pack(
        self, value: Known, seen: _Items, is_leaving: bool = False, takes_arguments: Callable[[], bool] = lambda: False
    ) -> Known:
        def pack(item: Known) -> Known:
            return self._pack(item, seen, is_leaving, takes_arguments)

        if isinstance(value, tuple):
            return tuple_like(value, map(pack, value))
        if not (self._follows and isinstance(value, StagedList) and isinstance(value.items, list)):
            return value
        is_wanted = types.contains_tensor(value.type) and 0 < len(value.items) <= _MAX_ITEMS
        is_own = self._is_inside(value) if is_leaving else self._residual.scopes.resolve(value.home) is self._home
        if not (is_wanted and is_own and value.value is None and (not value.is_argument or takes_arguments())):
            return value
        if value in seen:
            self._give_up()
        seen[value], self._item_type = list(value.items), types.join(self._item_type, value.type.children[0])
        return _Packed(map(pack, value.items))

    def _is_inside(self, value: StagedList) -> bool:
        with self._residual.scopes.only_up_to(self._home):
            return not self._residual.scopes.is_open(value.home)

    @contextlib.contextmanager
    def leaving(self, values: Sequence[Known]) -> Iterator[list[Known]]:
        """The packed state at a jump. Noting that jump puts in the graph the lists that travel whole."""
        seen: _Items = {}
        yield [self._pack(value, seen, is_leaving=True) for value in (*values, *self._edited)]
        if any(each.items is None for each in seen) or not seen.keys() >= self._edited.keys():
            self._give_up()

    def check_alike(self, states: Sequence[Sequence[Known]]) -> None:
        if not are_alike(states):
            self._give_up()

    def restore(self) -> None:
        """Undo what walking the body did to the lists from before the loop."""
        for each, items in self._first_items.items():
            each.home, each.items = self._home, list(items)

    def unpack(self, state: Sequence[Known]) -> list[Known]:
        """The loop's variables, in its body or after it. From here on they stand for the lists from before it."""
        block, count = self._residual.scopes.block, len(state) - len(self._edited)

        def unpack(value: Known) -> Known:
            if not isinstance(value, _Packed):
                return tuple_like(value, map(unpack, value)) if isinstance(value, tuple) else value
            made = self._residual.new_list(types.list_of(self._item_type), list(map(unpack, value)))
            made.is_argument = self._has_arguments and block is not self._home  # as it may be, in the first pass
            return made

        for each in self._first_items:
            # Any use of it would be by a second name.
            each.items = Rows(self._give_up, self._give_up)
        for each, packed in zip(self._edited, state[count:]):
            assert isinstance(packed, tuple)
            each.home, each.items = block, list(map(unpack, packed))
        return list(map(unpack, state[:count]))

    def _give_up(self, *_: object) -> NoReturn:
        raise Unfollowed(self._loop)


def are_alike(states: Sequence[Sequence[Known]]) -> bool:
    """Whether packed states have lists of the same lengths in the same places."""
    return all(len({_outline(each) for each in values if not isinstance(each, Unset)}) < 2 for values in zip(*states))


def _outline(value: Known) -> object:
    """Where a value has packed lists. It is None if it has none."""
    if not isinstance(value, tuple):
        return None
    parts = tuple(map(_outline, value))
    return (type(value), parts) if isinstance(value, _Packed) or any(parts) else None
