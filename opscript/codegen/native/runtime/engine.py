"""From LLVM text to a builtin that Python can call."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from opscript import forks
from opscript.codegen.native.cpu.target import Target, thread_count
from opscript.codegen.native.cpu.threads import MAX_THREADS, OPENMP_LIMIT, OPENMP_NUMBER, OPENMP_PARALLEL, POOL_BYTES
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.cpython import allocator
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.runtime import cache, support

# Places in NumPy's table, which never move.
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282, "PyDataMem_SetHandler": 304}
PTX = "nvptx64-nvidia-cuda"
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_Kept = TypeVar("_Kept")
_process = ctypes.CDLL(None)
# llvmlite holds this during each call into LLVM, for us and for any other user in the process, such as numba.
_lock: threading.RLock = llvm.ffi.lib._lock._lock
_unused: collections.deque[llvm.ResourceTracker] = collections.deque()


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Code:
    """Linked machine code. It is unloaded once every builtin made from it is gone, and no call is inside it."""

    def __init__(self, module: Module, target: Target) -> None:
        library = _link(module, target, ["entry"])
        self.address: int = library["entry"]
        self._address, self._target = bytes(ctypes.c_void_p(self.address)), target
        weakref.finalize(self, _unload, library).atexit = False

    def bind(self, context: list[object]) -> Callable[..., Any]:
        make = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        method = ctypes.addressof(_method(self._target))
        builtin: Callable[..., Any] = make(method, (context, self._address, self), None)
        return builtin


def run_once(module: Module, addresses: list[int], target: Target) -> None:
    """Call a module's `entry`, which takes an array of pointers."""
    library = _link(module, target, ["entry"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["entry"])((ctypes.c_void_p * len(addresses))(*addresses))
    _unload(library)


def _unload(*libraries: llvm.ResourceTracker) -> None:
    """Any thread may drop a function, and must not wait for LLVM. If that is busy, the next link unloads."""
    _unused.extend(libraries)
    if _lock.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop().close()
        finally:
            _lock.release()


@functools.cache
def _method(target: Target) -> _MethodDef:
    """What every builtin runs: it calls an entry, and holds on to that code and its context until it returns."""
    module = Module()
    with module.define("call", "ptr") as f:
        owner, *call = map(f.parameter, ("ptr", "ptr", "i64", "ptr"))
        context, address = (f.load("ptr", owner, tuple.__basicsize__ + at) for at in (0, 8))
        f.call("void", "Py_IncRef", owner)
        result = f.call("ptr", f.load("ptr", address, bytes.__basicsize__ - 1), context, *call)
        f.call("void", "Py_DecRef", owner)
        f.finish(f"ret {result}")
    library = immortal(_link(module, target, ["call"]))
    return immortal(_MethodDef(b"native", library["call"], _FASTCALL_WITH_KEYWORDS, None))


def immortal(value: _Kept) -> _Kept:
    """For what threads and builtins may still use while the interpreter shuts down."""
    _api("Py_IncRef", None, ctypes.py_object)(value)
    return value


@functools.cache
def _linker() -> llvm.orcjit.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # JITLink puts an object's code and constants side by side, as the small code model needs.
    return immortal(llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True))


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    _linker()
    if target.triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    description = llvm.Target.from_triple(target.triple or llvm.get_process_triple())
    return description.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@contextlib.contextmanager
def _without_vector_combine() -> Iterator[None]:
    """LLVM 22's VectorCombine aborts on a shuffle of a select whose condition is scalar, and we have no need of it.

    Options belong to the whole process, so the lock keeps everyone else out of LLVM while this one is set.
    """
    with _lock:
        llvm.set_option("opscript", "-disable-vector-combine=true")
        try:
            yield
        finally:
            llvm.set_option("opscript", "-disable-vector-combine=false")


def optimise(text: str, target: Target) -> llvm.ModuleRef:
    # Loops are blocked already, so only those that vanish when unrolled are worth it. LLVM unrolls others to fill a
    # processor's loop buffer. Its option against that cannot be taken back, so it is told of a processor that has none.
    stand_in = target.cpu if target.triple == PTX else "k8" if target.has("sse2") else "generic"
    machine = _machine(target._replace(cpu=stand_in))
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.loop_interleaving, options.slp_vectorization = True, True, False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    with _without_vector_combine():
        passes.run(parsed, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)  # `close` finds another base's method, which frees nothing
    passes.detach()
    return parsed


def object_code(text: str, target: Target) -> bytes:
    """For a GPU that is PTX, which is text."""
    key = hashlib.sha256(
        f"{llvmlite.__version__} {target.triple} {target.cpu} {target.features}\n{text}".encode()
    ).hexdigest()
    if (code := cache.read(key)) is None:
        machine, optimised = _machine(target), optimise(text, target)
        code = machine.emit_assembly(optimised).encode() if target.triple == PTX else machine.emit_object(optimised)
        cache.write(key, code)
    return code


def _link(module: Module, target: Target, exports: list[str]) -> llvm.ResourceTracker:
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(str(module), target)).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    with _lock:  # which also keeps two threads from each making what all code must share
        _unload()
        for name, line in module.declarations.items():
            if name.startswith(("opscript.", *_NUMPY_API)) and (line.startswith("declare") or "external" in line[:60]):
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
    with _lock:
        threads, pool = (ctypes.addressof(_shared_data()[f"opscript.{name}"]) for name in ("threads", "pool"))
    places = {threads + OPENMP_NUMBER: openmp.omp_get_thread_num, threads + OPENMP_LIMIT: openmp.omp_get_max_threads}
    if not forks.is_child:
        places[pool + OPENMP_PARALLEL] = openmp.GOMP_parallel
    for place, function in places.items():
        ctypes.c_void_p.from_address(place).value = ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _runtime(target: Target) -> llvm.ResourceTracker:
    return immortal(_link(support.build(target), target, [*_RUNTIME_FUNCTIONS, allocator.HANDLER]))


@functools.cache
def _allocator(target: Target) -> int:
    """The capsule in which NumPy takes a memory handler. It is never freed."""
    make = _api("PyCapsule_New", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", _process))(b"mem_handler")
    return int(make(_runtime(target)[allocator.HANDLER], name, None))


# A child must not begin life in the middle of a call into LLVM.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
