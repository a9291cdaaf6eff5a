"""Functions made from source text, for the paths where a loop or an extra call would cost more than the work."""

from __future__ import annotations

import contextvars
import functools
from types import CodeType, FunctionType

import numpy as np

# torch is silent about overflow and 0 / 0. Entering a copy of this costs a tenth of what `np.errstate` does.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    return next(each for each in compile(source, "<opscript>", "exec").co_consts if isinstance(each, CodeType))


def code_of(source: str) -> CodeType:
    """Each function gets its own copy, because CPython specialises code for the globals that it runs with."""
    return _compile(source).replace()


def define(source: str, /, **scope: object) -> FunctionType:
    """The function that `source` defines, with `scope` as its globals."""
    return FunctionType(code_of(source), scope)
