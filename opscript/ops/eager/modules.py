"""The modules that stand in for `torch`, `torch.linalg` and the rest. Their members appear on first use."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.errors import did_you_mean
from opscript.ops.core import naming
from opscript.ops.eager.calls import eager
from opscript.types import dtypes
from opscript.types.values import MEMORY_FORMATS

CONSTANTS: dict[str, Any] = {
    **{name: name for name in (*MEMORY_FORMATS, "strided")},
    **{name: getattr(math, name) for name in ("pi", "e", "inf", "nan")},
    "newaxis": None,
    "dtype": np.dtype,
}
DTYPE_NAMES = (*dtypes.SPELLINGS, *dtypes.ALIASES)


def member(module: str, name: str) -> object:
    """The constant or the function `module.name`. Raises AttributeError, with a suggestion."""
    path = module.partition(".")[2]
    if not path and name in CONSTANTS:
        return CONSTANTS[name]
    if not path and name in DTYPE_NAMES:
        return dtypes.named(name)
    if name.startswith("__") or (overloads := naming.find_member(path, name)) is None:
        hint = None if name.startswith("_") else did_you_mean(name, dir(sys.modules[module]))
        raise AttributeError(f"{module} has no attribute '{name}'" + (f"; {hint}" if hint else ""))
    function = eager(overloads, makes_tensors=True)
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    function.__doc__ = "\n".join(operator.text for operator in overloads.operators)
    return vars(sys.modules[module]).setdefault(name, function)


def member_names(module: str) -> list[str]:
    path = module.partition(".")[2]
    return [*naming.member_names(path), *(() if path else (*CONSTANTS, *DTYPE_NAMES))]


def members(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for one of the modules."""
    return functools.partial(member, module), functools.partial(member_names, module)
