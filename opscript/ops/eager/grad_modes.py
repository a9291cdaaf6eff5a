"""torch's switches for recording gradients."""

from __future__ import annotations

from typing import Any


class no_grad:
    """Does nothing, since opscript never records gradients. For `with` and as a decorator."""

    def __new__(cls, function: object = None) -> Any:
        return function if callable(function) else super().__new__(cls)

    def __call__(self, function: object) -> Any:
        return function

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


inference_mode = enable_grad = set_grad_enabled = no_grad
