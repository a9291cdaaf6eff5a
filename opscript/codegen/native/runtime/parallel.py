"""Sharing work that releases the GIL among short-lived threads."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from opscript.codegen.native.cpu.target import thread_count

_MAX_THREADS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The caller works too, so unlike an executor this serves where no thread can start, as at exit."""
    if len(items) < 2:
        return list(map(function, items))
    pending, results, errors = collections.deque(enumerate(items)), dict[int, Result](), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                position, item = pending.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(min(thread_count(), _MAX_THREADS, len(items)) - 1):
            (helper := threading.Thread(target=work)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]
