"""The device that an operator is being run or staged for.

Kernels always compute on the host. For tensors on a GPU, whoever runs one copies them there and back.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar

from attrs import define

from opscript.ops.core.staged import CURRENT, Undecided

CPU = "cpu"
_NAME = re.compile(r"(cpu|cuda)(?::(\d+))?")


@define
class Placement:
    device: str
    may_move: bool = False  # whether a kernel may ask for its results to be put elsewhere
    requested: str | None = None


_PLACEMENT: ContextVar[Placement | None] = ContextVar("placement", default=None)


@contextlib.contextmanager
def placed(device: str, may_move: bool = False) -> Iterator[Placement]:
    token = _PLACEMENT.set(placement := Placement(device, may_move))
    try:
        yield placement
    finally:
        _PLACEMENT.reset(token)


def here() -> str:
    return placement.device if (placement := _PLACEMENT.get()) else CPU


def names_a_gpu(value: object) -> bool:
    return isinstance(value, str) and value.startswith("cuda") and _NAME.fullmatch(value) is not None


def device_named(name: str) -> str:
    """As a tensor gives it: "cpu" or "cuda:N". A bare "cuda" is the GPU in use, or else the first."""
    if (found := _NAME.fullmatch(name)) is None:
        raise RuntimeError(f"opscript runs on 'cpu' and 'cuda', so there is no device '{name}'")
    if found[1] == CPU:
        return CPU
    return f"cuda:{int(found[2])}" if found[2] else here() if here() != CPU else "cuda:0"


def place_on(device: object) -> None:
    """An operator's results belong on this device, if it is one."""
    if not isinstance(device, str):
        return
    placement, name = _PLACEMENT.get(), device_named(device)
    if placement:
        placement.requested = name
    if name != here() and not (placement and placement.may_move):
        if CURRENT.get():
            raise Undecided(f"another device, {name}")
        raise RuntimeError(
            f"'{device}' came as a string that was not known to be a device; pass torch.device({device!r})"
        )
