"""The parts of torch's Python API that are not operators."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from opscript.types import dtypes


class no_grad:
    """Does nothing, since opscript never records gradients. For `with` and as a decorator."""

    def __new__(cls, function: Any = None) -> Any:
        return function if callable(function) else super().__new__(cls)

    def __call__(self, function: Any) -> Any:
        return function

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


inference_mode = enable_grad = set_grad_enabled = no_grad


class finfo(SimpleNamespace):
    """The limits of a floating-point dtype, as Python numbers."""

    def __init__(self, dtype: Any = dtypes.FLOAT32) -> None:
        import ml_dtypes

        if not dtypes.is_inexact(np.dtype(dtype)):
            raise TypeError(f"finfo takes a floating-point dtype, not {dtype}; use iinfo")
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        limits = {name: float(getattr(info, name)) for name in ("eps", "max", "min", "tiny", "smallest_normal")}
        super().__init__(bits=info.bits, resolution=10.0 ** -int(info.precision), dtype=info.dtype.name, **limits)


class iinfo(SimpleNamespace):
    """The limits of an integer dtype."""

    def __init__(self, dtype: Any) -> None:
        if np.dtype(dtype).kind not in "iu":
            raise TypeError(f"iinfo takes an integer dtype, not {dtype}; use finfo")
        info = np.iinfo(dtype)
        super().__init__(bits=info.bits, max=info.max, min=info.min, dtype=info.dtype.name)
