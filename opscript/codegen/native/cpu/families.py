"""The families of processors that a library can be built for."""

from __future__ import annotations

import platform
from typing import NamedTuple

from opscript.codegen.native.cpu.target import Target
from opscript.errors import Error, did_you_mean

_TYPICAL_CORES = 4
_V2 = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


class Family(NamedTuple):
    architecture: str
    cpu: str  # LLVM's name
    features: tuple[str, ...]

    @property
    def is_foreign(self) -> bool:
        return self.architecture != platform.machine()

    @property
    def tested_features(self) -> tuple[str, ...]:
        """Those that the library asks the processor for, since the architecture does not promise them."""
        return self.features[1:]

    @property
    def target(self) -> Target:
        features = [*self.features, *["f16c"] * ("avx2" in self.features)]  # no processor has one without the other
        triple = f"{self.architecture}-unknown-linux-gnu"
        return Target(self.cpu, ",".join(f"+{name}" for name in features), _TYPICAL_CORES, triple=triple)

    @property
    def baseline(self) -> Family:
        """For the code that runs before the features have been tested."""
        return next(each for each in FAMILIES.values() if each.architecture == self.architecture)


FAMILIES = {
    "x86-64": Family("x86_64", "x86-64", ("sse2",)),
    "x86-64-v2": Family("x86_64", "x86-64-v2", _V2),
    "x86-64-v3": Family("x86_64", "x86-64-v3", _V3),
    "x86-64-v3-vnni": Family("x86_64", "x86-64-v3", (*_V3, "avxvnni")),
    "x86-64-v4": Family("x86_64", "x86-64-v4", _V4),
    "x86-64-v4-vnni": Family("x86_64", "x86-64-v4", (*_V4, "avx512vnni")),
    "arm64": Family("aarch64", "generic", ("neon",)),
    "arm64-dotprod": Family("aarch64", "generic", ("neon", "dotprod")),
}


def family_named(name: str | None, host: Target) -> Family:
    """By default, the one that nearly every processor of this machine's architecture is in."""
    if name is None:
        return FAMILIES["arm64" if platform.machine() == "aarch64" else "x86-64-v3"]
    if name == "native":
        return [each for each in FAMILIES.values() if not each.is_foreign and all(map(host.has, each.features))][-1]
    if name not in FAMILIES:
        choices = [*FAMILIES, "native"]
        raise Error(
            f"there is no family of processors '{name}'",
            help=did_you_mean(name, choices) or f"choose from {', '.join(choices)}",
        )
    return FAMILIES[name]
