"""Telling the user that a compilation is under way."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def progress(name: str) -> Iterator[None]:
    """On a terminal, say so while a compilation takes long."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    is_done = threading.Event()

    def report() -> None:
        seconds = 0
        while not is_done.wait(1.5 if not seconds else 1):
            seconds += 1
            print(f"\ropscript: compiling {name!r} ({seconds} s)", end="", file=sys.stderr, flush=True)
        if seconds:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
