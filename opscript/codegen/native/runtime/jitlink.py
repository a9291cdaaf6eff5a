"""Loading objects through LLVM's linker, which knows every processor and format."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence

import llvmlite.binding as llvm

from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.runtime.lifetime import immortal
from opscript.codegen.native.runtime.objects import initialise, lock

_unused: collections.deque[llvm.ResourceTracker] = collections.deque()
_serial = itertools.count()


class Library:
    """Linked objects, which are unloaded with this. What is not among the `imports` is looked for in the process."""

    def __init__(self, objects: Sequence[bytes], imports: Mapping[str, int], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with lock:
            _unload()
            try:
                self._linked = builder.link(_linker(), f"library{next(_serial)}")
            except RuntimeError as error:
                raise Unsupported(f"this process lacks a function that the code needs ({error})") from None
        weakref.finalize(self, _unload, self._linked).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._linked[name])


def _unload(*libraries: llvm.ResourceTracker) -> None:
    """Any thread may drop a function, and must not wait for LLVM. If that is busy, the next link unloads."""
    _unused.extend(libraries)
    if lock.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop().close()
        finally:
            lock.release()


@functools.cache
def _linker() -> llvm.orcjit.LLJIT:
    initialise()
    # JITLink puts an object's code and constants side by side, as the small code model needs.
    return immortal(llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True))
