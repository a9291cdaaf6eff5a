"""This machine as a `Target`. What LLVM says of it is remembered, so that a cached start need not load LLVM."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os

import numpy as np

from opscript.codegen.native.cpu.target import Target, available_cores
from opscript.codegen.native.runtime import cache, keys

_IDENTIFYING = ("vendor_id", "cpu family", "model", "stepping", "flags")


@functools.cache
def host() -> Target:
    """Less the features whose names start with one of those in `OPSCRIPT_DISABLE_FEATURES`."""
    disabled = tuple(filter(None, os.environ.get("OPSCRIPT_DISABLE_FEATURES", "").split(",")))
    name, *features = _description().split(",")
    spelling = ",".join(f"-{each[1:]}" if each[1:].startswith(disabled) else each for each in features)
    return Target("generic" if disabled else name, spelling, max(available_cores(), 2))


def _description() -> str:
    """LLVM's name for the processor, and then its features."""
    key = (identity := _identity()) and keys.key_for("processor", identity)
    if key and (known := cache.read(key)):
        return known.decode()
    import llvmlite.binding as llvm

    features = (f"{'+' if is_on else '-'}{name}" for name, is_on in sorted(llvm.get_host_cpu_features().items()))
    found = ",".join([llvm.get_host_cpu_name(), *features])
    if key:
        cache.write(key, found.encode())
    return found


def _identity() -> list[object] | None:
    """Of an x86 processor under Linux. NumPy asks the processor itself, and so notices an emulator."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first = itertools.takewhile(str.strip, file)
        if lines := [line for line in first if line.partition(":")[0].strip() in _IDENTIFYING]:
            return [lines, sorted(np._core._multiarray_umath.__cpu_features__.items())]  # type: ignore[attr-defined]
    return None
