"""A callable whose target can change."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Function: TypeAlias = Callable[..., Any]
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial, np.ufunc, type(np.sum))


class Retargetable(functools.partial[Any]):
    """A `partial` is called from C, where `__call__` would cost a frame."""

    def retarget(self, target: Function) -> None:
        """A call in progress only borrows the old target. Functions, methods and our builtins all allow for that."""
        self.__setstate__((target, (), {}, vars(self)))  # type: ignore[attr-defined]
