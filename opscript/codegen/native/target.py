"""The machine that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple


class Target(NamedTuple):
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"
    cores: int

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 16 if self.has("sse2") and not self.has("avx512bw") else 32

    @property
    def has_half(self) -> bool:
        """Whether float16 converts without a library that the process may lack."""
        return self.has("f16c") or not self.has("sse2")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    setting = os.environ.get("OPSCRIPT_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ValueError(f"OPSCRIPT_NUM_THREADS must be a whole number above 0, not {setting!r}")
    return int(setting) if setting else available_cores()


@functools.cache
def host() -> Target:
    """This machine, less the features whose names start with one of those in `OPSCRIPT_DISABLE_FEATURES`."""
    import llvmlite.binding as llvm

    disabled = tuple(filter(None, os.environ.get("OPSCRIPT_DISABLE_FEATURES", "").split(",")))
    features = {name: is_on and not name.startswith(disabled) for name, is_on in llvm.get_host_cpu_features().items()}
    spelling = ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in sorted(features.items()))
    return Target("generic" if disabled else llvm.get_host_cpu_name(), spelling, max(available_cores(), 2))
