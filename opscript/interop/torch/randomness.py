"""Drawing from torch's generators. Ours make the same numbers from the same state, so the state is all that moves."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from opscript import forks
from opscript.interop.torch.live import TorchObject, torch
from opscript.ops.core.random_stream import Generator
from opscript.types import Array

_WORDS = 624
# What `Generator.get_state` gives on the CPU. `left` counts down to the next twist, and `next` up from the last.
_STATE = np.dtype(
    [
        *[("seed", "u8"), ("left", "i4"), ("is_seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)],
        *[("unused", "f8"), ("spare_normal", "f8"), ("unused_too", "f8"), ("has_spare_normal", "i4")],
    ]
)
_lock = forks.new_lock()  # or two threads would draw the same numbers
_idle: list[Generator] = []  # seeding one takes a hundred times as long as a call


class Loan:
    """The state of some of torch's generators, from the first draw until it is handed back."""

    def __init__(self) -> None:
        self._borrowed: dict[int, tuple[TorchObject, Generator]] = {}

    def borrow(self, source: TorchObject = torch.default_generator) -> Generator:
        if id(source) not in self._borrowed:
            _lock.acquire()
            self._borrowed[id(source)] = source, (ours := _idle.pop() if _idle else Generator())
            state = _fields(source.get_state())
            twister = _twister_of(ours)
            twister[:_WORDS], twister[_WORDS] = state["words"], _WORDS + 1 - state["left"]
            ours.spare_normals = [float(state["spare_normal"])] if state["has_spare_normal"] else []
            ours.last_seed = int(state["seed"])
        return self._borrowed[id(source)][1]

    def hand_back(self, only: TorchObject = None) -> None:
        for source, ours in [pair for pair in self._borrowed.values() if only in (None, pair[0])]:
            del self._borrowed[id(source)]
            state, twister = _fields(saved := source.get_state()), _twister_of(ours)
            state["seed"], state["words"] = ours.last_seed, twister[:_WORDS]
            state["next"], state["left"] = twister[_WORDS], _WORDS + 1 - twister[_WORDS]
            state["has_spare_normal"], state["spare_normal"] = len(ours.spare_normals), sum(ours.spare_normals)
            source.set_state(saved)
            _idle.append(ours)
            _lock.release()


@functools.cache
def _twister_of(generator: Generator) -> Array:
    """Its words, and then its position among them, in place. NumPy's `state` copies them one at a time."""
    memory = (ctypes.c_uint32 * (_WORDS + 1)).from_address(generator.bit_generator.ctypes.state_address)
    return np.ctypeslib.as_array(memory)


def _fields(state: TorchObject) -> np.void:
    fields: np.void = state.numpy()[: _STATE.itemsize].view(_STATE)[0]
    return fields
