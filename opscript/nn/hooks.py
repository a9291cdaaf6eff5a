"""The tables in which a module keeps its hooks."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self, TypeAlias

Hook: TypeAlias = Callable[..., Any]
Hooks: TypeAlias = OrderedDict[int, Hook]

_keys = itertools.count()


class RemovableHandle:
    """Takes a hook off its module, by `remove()` or at the end of a `with`."""

    def __init__(self, hooks: Hooks, hook: Hook, prepend: bool = False, marks: list[set[int]] | None = None) -> None:
        """`marks` are the module's sets of hooks with some option, to which this one belongs."""
        self.hooks, self.marks = hooks, marks or []
        self.id = next(key for key in _keys if key not in hooks)  # an unpickled module has another process's keys
        hooks[self.id] = hook
        hooks.move_to_end(self.id, last=not prepend)
        for marked in self.marks:
            marked.add(self.id)

    def remove(self) -> None:
        self.hooks.pop(self.id, None)
        for marked in self.marks:
            marked.discard(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
