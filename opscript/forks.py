"""Keeping a forked child from inheriting a lock that a thread of the parent held, and so from waiting for ever."""

from __future__ import annotations

import _imp
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType

_PATIENCE = 30  # seconds; the import that we wait for may itself be waiting for the thread that forks
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()

is_child = False


def new_lock() -> threading.RLock:
    """A lock that a child finds free. What it guards must survive being left half done."""
    _locks.add(lock := threading.RLock())
    return lock


def _packages_on_stack(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield str(frame.f_globals.get("__name__")).partition(".")[0]
        frame = frame.f_back


def _is_importing_for_us(frame: FrameType) -> bool:
    return any({*pair} == {"importlib", "opscript"} for pair in itertools.pairwise(_packages_on_stack(frame)))


def _stop_imports() -> None:
    """Wait until no other thread is half-way through one of our imports, and let none begin."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        _imp.acquire_lock()
        others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        if not any(map(_is_importing_for_us, others)) or time.monotonic() > deadline:
            return
        _imp.release_lock()
        time.sleep(0.001)


def _locks_of_cached_properties() -> Iterator[threading.RLock]:
    """Before Python 3.12 each cached property has a lock, which all instances share."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("opscript.") and module]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for cls in classes:
        yield from (member.lock for member in vars(cls).values() if isinstance(member, functools.cached_property))  # type: ignore[attr-defined]


def _begin_child() -> None:
    global is_child
    is_child = True
    _imp.release_lock()
    for lock in [*_locks, *(_locks_of_cached_properties() if sys.version_info < (3, 12) else ())]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[union-attr]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_imports, after_in_parent=_imp.release_lock, after_in_child=_begin_child)
