"""From object code to a builtin that Python can call."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import marshal
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numpy as np

from opscript import forks
from opscript.codegen.native.cpu.target import Target, thread_count
from opscript.codegen.native.cpu.threads import MAX_THREADS, OPENMP_LIMIT, OPENMP_NUMBER, OPENMP_PARALLEL, POOL_BYTES
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.cpython import allocator
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.runtime import cache, keys, objects
from opscript.codegen.native.runtime.objects import Binary, lock

# Places in NumPy's table, which never move.
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282, "PyDataMem_SetHandler": 304}
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_Kept = TypeVar("_Kept")
_process = ctypes.CDLL(None)
_support_lock = forks.new_lock()
_unused: collections.deque[llvm.ResourceTracker] = collections.deque()


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Code:
    """Linked machine code. It is unloaded once every builtin made from it is gone, and no call is inside it."""

    def __init__(self, binary: Binary, target: Target) -> None:
        library = _link(binary, target, ["entry"])
        self.address: int = library["entry"]
        self._address, self._target = bytes(ctypes.c_void_p(self.address)), target
        weakref.finalize(self, _unload, library).atexit = False

    @classmethod
    def of(cls, module: Module, target: Target) -> Code:
        return cls(objects.build(module, target), target)

    def bind(self, context: list[object]) -> Callable[..., Any]:
        make = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        method = ctypes.addressof(_method(self._target))
        builtin: Callable[..., Any] = make(method, (context, self._address, self), None)
        return builtin


@functools.cache
def get_ready(target: Target) -> None:
    """Begin to compile what all functions share, while the caller imports the compiler and plans the first of them."""
    from opscript.codegen.native.runtime import support  # noqa: F401  (so that no two threads import at once)

    if thread_count() > 1:
        with contextlib.suppress(RuntimeError):  # no thread can start
            threading.Thread(target=_support, args=(target,)).start()


@contextlib.contextmanager
def loaded(module: Module, target: Target, exports: Iterable[str]) -> Iterator[llvm.ResourceTracker]:
    """For code that runs once. What this yields gives the address of each export."""
    library = _link(objects.build(module, target), target, exports)
    try:
        yield library
    finally:
        _unload(library)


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
def _method(target: Target) -> _MethodDef:
    return immortal(_MethodDef(b"native", _runtime(target)[_METHOD], _FASTCALL_WITH_KEYWORDS, None))


def immortal(value: _Kept) -> _Kept:
    """For what threads and builtins may still use while the interpreter shuts down."""
    _api("Py_IncRef", None, ctypes.py_object)(value)
    return value


@functools.cache
def _linker() -> llvm.orcjit.LLJIT:
    objects.initialise()
    # JITLink puts an object's code and constants side by side, as the small code model needs.
    return immortal(llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True))


def _link(binary: Binary, target: Target, exports: Iterable[str]) -> llvm.ResourceTracker:
    _support(target)  # another thread may be compiling it, and needs the lock for that
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in binary.objects:
        builder.add_object_img(code)
    for name in exports:
        builder.export_symbol(name)
    with lock:  # which also keeps two threads from each making what all code must share
        _unload()
        for name in binary.imports:
            if name.startswith(("opscript.", *_NUMPY_API)):
                builder.import_symbol(name, _address(name, target))
        try:
            return builder.link(_linker(), f"library{next(_serial)}")
        except RuntimeError as error:
            raise Unsupported(f"this process lacks a function that the code needs ({error})") from None


def _address(name: str, target: Target) -> int:
    if name in _NUMPY_API:
        capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
        table = _api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, None)
        return int(ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_NUMPY_API[name]])
    if name in _shared_data():
        return ctypes.addressof(_shared_data()[name])
    if name == "opscript.allocator":
        return _allocator(target)
    if name in _RUNTIME_FUNCTIONS:
        return int(_runtime(target)[name])
    return ctypes.cast(getattr(_process, name.removeprefix("opscript.")), ctypes.c_void_p).value or 0


_METHOD = "opscript.method"
_serial = iter(range(1 << 62))
_RUNTIME_FUNCTIONS = [f"opscript.{n}" for n in ("take_arena", "return_arena", "grow", "run_tasks")]


@functools.cache
def _shared_data() -> dict[str, Any]:
    """Memory that is never freed, because the pool's threads outlive the interpreter."""
    calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _process))
    start = (calloc(1, POOL_BYTES + 256) + 127) // 128 * 128
    threads, pool = ctypes.c_int64.from_address(start), (ctypes.c_char * POOL_BYTES).from_address(start + 128)
    threads.value = min(thread_count(), MAX_THREADS)
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, POOL_BYTES))
    return {"opscript.threads": threads, "opscript.pool": pool}


@functools.cache
def share_threads(library: str) -> None:
    """Run on the OpenMP threads of a loaded library, if it has any. They spin after its work, and would starve ours.

    OpenMP hangs in a forked child, which therefore only keeps to its limit.
    """
    openmp = ctypes.CDLL(library)
    if os.environ.get("OPSCRIPT_NUM_THREADS", "").strip() or not hasattr(openmp, "GOMP_parallel"):
        return
    with lock:
        threads, pool = (ctypes.addressof(_shared_data()[f"opscript.{name}"]) for name in ("threads", "pool"))
    places = {threads + OPENMP_NUMBER: openmp.omp_get_thread_num, threads + OPENMP_LIMIT: openmp.omp_get_max_threads}
    if not forks.is_child:
        places[pool + OPENMP_PARALLEL] = openmp.GOMP_parallel
    for place, function in places.items():
        ctypes.c_void_p.from_address(place).value = ctypes.cast(function, ctypes.c_void_p).value


def _support(target: Target) -> Binary:
    with _support_lock:
        return _support_once(target)


@functools.cache
def _support_once(target: Target) -> Binary:
    key = keys.key_for("support", repr(target))
    if key and (data := cache.read(key)):
        return Binary(*marshal.loads(data))
    from opscript.codegen.native.runtime import support

    binary = objects.build(support.build(target, _METHOD), target)
    if key and keys.is_current():
        cache.write(key, marshal.dumps(tuple(binary)))
    return binary


@functools.cache
def _runtime(target: Target) -> llvm.ResourceTracker:
    return immortal(_link(_support(target), target, [*_RUNTIME_FUNCTIONS, _METHOD, allocator.HANDLER]))


@functools.cache
def _allocator(target: Target) -> int:
    """The capsule in which NumPy takes a memory handler. It is never freed."""
    make = _api("PyCapsule_New", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", _process))(b"mem_handler")
    return int(make(_runtime(target)[allocator.HANDLER], name, None))
