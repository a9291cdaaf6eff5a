"""`finfo` and `iinfo`: the limits of a dtype."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from opscript.types import dtypes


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
