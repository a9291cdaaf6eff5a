"""Pausing the cycle collector, which would walk a growing graph again and again, and find nothing to free."""

import contextlib
import gc
import itertools
import os
from collections.abc import Iterator

_STARTING_PAUSES = 8
_is_paused = False
_pauses = itertools.count()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


def _age() -> None:
    """Move all objects to the oldest generation at once. What the first pauses make is mostly modules, which stay."""
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # the thread that paused it may not exist in the child


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        if next(_pauses) < _STARTING_PAUSES:
            _age()
        _resume()
