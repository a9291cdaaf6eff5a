"""The machine that code is generated for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from typing import NamedTuple

from opscript.codegen.native.cpu.tuning import Tuning


class Target(NamedTuple):
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"
    cores: int
    tuning: Tuning = Tuning()
    triple: str = ""  # of another kind of machine than this one

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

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


@functools.cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(each[1:] for each in features.split(",") if each.startswith("+"))


def available_cores() -> int:
    """Those in the affinity mask, or fewer where a container's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(cores, cpu_quota())), 1)


def cpu_quota(root: str = "") -> float:
    """The cores' worth of time that the process's control groups grant it, in version 1 or 2. Each parent counts."""
    quota = math.inf
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount = f"{root}/sys/fs/cgroup/{controllers}"  # a container sees its own group at the top of it
        for folder in itertools.accumulate(filter(None, group.split("/")), os.path.join, initial=mount):
            match " ".join(_read(f"{folder}/{file}") for file in files).split():
                case [time, period] if time.isdecimal():  # "max" and "-1" mean no limit
                    quota = min(quota, int(time) / int(period))
    return quota


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read()
    return ""


def thread_count() -> int:
    setting = os.environ.get("OPSCRIPT_NUM_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise ValueError(f"OPSCRIPT_NUM_THREADS must be a whole number above 0, not {setting!r}")
    return int(setting) if setting else available_cores()
