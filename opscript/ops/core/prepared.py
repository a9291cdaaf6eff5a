"""Kernels that check their arguments and work out their geometry once for each kind of call.

On a small tensor that is most of the work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

SMALL = 4096  # elements. A kernel for a tensor of this size may keep a table of indices
_MAX_KINDS = 128


def prepared(prepare: Callable[..., Callable[..., Result]]) -> Callable[..., Result]:
    """`prepare` takes a call's arguments, and gives the kernel for all calls with those shapes, dtypes and options.

    The kernel must keep none of the tensors that `prepare` was shown.
    """
    kernels: dict[Hashable, Callable[..., Result]] = {}

    @functools.wraps(prepare)
    def run(*arguments: Any) -> Result:
        kind = tuple(
            [
                (each.shape, each.dtype) if type(each) is np.ndarray else tuple(each) if type(each) is list else each
                for each in arguments
            ]
        )
        if (kernel := kernels.get(kind)) is None:
            if len(kernels) >= _MAX_KINDS:
                kernels.clear()
            kernel = kernels[kind] = prepare(*arguments)
        return kernel(*arguments)

    return run
