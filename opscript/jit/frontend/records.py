"""Frozen attrs classes whose methods are generated for their first instance."""

from __future__ import annotations

from typing import Any, TypeVar, dataclass_transform

import attrs

from opscript import forks

T = TypeVar("T")

_lock = forks.new_lock()


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
def record(cls: type[T]) -> type[T]:
    """The front end has dozens, of which a script needs few. To generate them all would slow every start."""

    def generate_and_init(self: Any, *arguments: object, **keywords: object) -> None:
        with _lock:
            if cls.__init__ is generate_and_init:
                attrs.frozen(cls, slots=False, auto_detect=False)
        cls.__init__(self, *arguments, **keywords)

    cls.__init__ = generate_and_init  # type: ignore[method-assign]
    return cls
