"""The parts of torch's Python API that are not operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from attrs import frozen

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


@frozen(init=False)
class finfo:
    """The limits of a floating-point dtype, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float

    def __init__(self, dtype: Any = dtypes.FLOAT32) -> None:
        import ml_dtypes

        if not dtypes.is_inexact(np.dtype(dtype)):
            raise TypeError(f"finfo takes a floating-point dtype, not {dtype}; use iinfo")
        info = ml_dtypes.finfo(dtype)
        limits = map(float, (info.eps, info.max, info.min, info.tiny, info.tiny))
        self.__attrs_init__(info.bits, *limits, 10.0**-info.precision)  # type: ignore[attr-defined]


@frozen(init=False)
class iinfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int

    def __init__(self, dtype: Any) -> None:
        if np.dtype(dtype).kind not in "iu":
            raise TypeError(f"iinfo takes an integer dtype, not {dtype}; use finfo")
        info = np.iinfo(dtype)
        self.__attrs_init__(info.bits, info.max, info.min)  # type: ignore[attr-defined]
