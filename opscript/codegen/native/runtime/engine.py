"""From object code to a builtin that Python can call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import marshal
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from opscript import forks
from opscript.codegen.native.cpu.target import Target, thread_count
from opscript.codegen.native.cpu.threads import MAX_THREADS, OPENMP_LIMIT, OPENMP_NUMBER, OPENMP_PARALLEL, POOL_BYTES
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.cpython import allocator
from opscript.codegen.native.llvm import Binary, Module
from opscript.codegen.native.runtime import cache, elf, keys
from opscript.codegen.native.runtime.lifetime import immortal

# Places in NumPy's table, which never move.
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282, "PyDataMem_SetHandler": 304}
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_process = ctypes.CDLL(None)
_support_lock = forks.new_lock()
_shared_lock = forks.new_lock()  # it keeps two threads from each making what all code must share


class Library(Protocol):
    """Loaded code, for as long as this lives."""

    def __getitem__(self, name: str) -> int:
        """The address of an export."""


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Code:
    """Linked machine code. It is unloaded once every builtin made from it is gone, and no call is inside it."""

    def __init__(self, binary: Binary, target: Target) -> None:
        self._library = link(binary, target, ["entry"])
        self.address = self._library["entry"]
        self._address, self._target = bytes(ctypes.c_void_p(self.address)), target

    @classmethod
    def of(cls, module: Module, target: Target) -> Code:
        return cls(_build(module, target), target)

    def bind(self, context: list[object]) -> Callable[..., Any]:
        make = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        method = ctypes.addressof(_method(self._target))
        builtin: Callable[..., Any] = make(method, (context, self._address, self), None)
        return builtin


@functools.cache
def get_ready(target: Target) -> None:
    """Begin to compile what all functions share, while the caller imports the compiler and plans the first of them."""
    from opscript.codegen.native.runtime import objects, support  # noqa: F401  (so that no two threads import at once)

    if thread_count() > 1:
        with contextlib.suppress(RuntimeError):  # no thread can start
            threading.Thread(target=_support, args=(target,)).start()


def _build(module: Module, target: Target) -> Binary:
    from opscript.codegen.native.runtime import objects  # it loads LLVM

    return objects.build([module], target)[0]


@functools.cache
def _method(target: Target) -> _MethodDef:
    return immortal(_MethodDef(b"native", _runtime(target)[_METHOD], _FASTCALL_WITH_KEYWORDS, None))


def link(binary: Binary, target: Target, exports: Iterable[str]) -> Library:
    _support(target)  # another thread may be compiling it
    with _shared_lock:
        if elf.can_load(binary.objects[0]):
            return elf.Image(binary.objects, lambda name: _address(name, target))
        ours = {name: _address(name, target) for name in binary.imports if name.startswith(("opscript.", *_NUMPY_API))}
    from opscript.codegen.native.runtime import jitlink

    return jitlink.Library(binary.objects, ours, exports)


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
        return _runtime(target)[name]
    if (function := getattr(_process, name.removeprefix("opscript."), None)) is None:
        raise Unsupported(f"this process lacks a function that the code needs ({name})")
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_METHOD = "opscript.method"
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
    with _shared_lock:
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

    binary = _build(support.build(target, _METHOD), target)
    if key and keys.is_current():
        cache.write(key, marshal.dumps(tuple(binary)))
    return binary


@functools.cache
def _runtime(target: Target) -> Library:
    return immortal(link(_support(target), target, [*_RUNTIME_FUNCTIONS, _METHOD, allocator.HANDLER]))


@functools.cache
def _allocator(target: Target) -> int:
    """The capsule in which NumPy takes a memory handler. It is never freed."""
    make = _api("PyCapsule_New", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", _process))(b"mem_handler")
    return int(make(_runtime(target)[allocator.HANDLER], name, None))
