"""torch's switches for recording gradients. Only scripts record any, so outside one these do nothing."""

from __future__ import annotations

import functools
import types
from typing import Any

_MARK = "__opscript_records_gradients__"


def mode_of(function: object) -> bool | None:
    """What a decorator has said about a function."""
    return getattr(function, _MARK, None)


@functools.lru_cache(maxsize=1024)
def _in_mode(function: types.FunctionType, mode: bool) -> types.FunctionType:
    """A copy, since the function may be called without the decorator too."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    vars(copy).update({_MARK: mode} | vars(function))
    return copy


class set_grad_enabled:
    """For `with`, and as a decorator."""

    def __init__(self, mode: bool) -> None:
        self.mode = mode

    def __call__(self, function: object) -> Any:
        return _in_mode(function, self.mode) if isinstance(function, types.FunctionType) else function

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


def no_grad(function: object = None) -> Any:
    return set_grad_enabled(False)(function) if callable(function) else set_grad_enabled(False)


def enable_grad(function: object = None) -> Any:
    return set_grad_enabled(True)(function) if callable(function) else set_grad_enabled(True)


def inference_mode(mode: object = True) -> Any:
    return no_grad(mode) if callable(mode) else set_grad_enabled(not mode)


MODES = (set_grad_enabled, no_grad, enable_grad, inference_mode)
