"""From LLVM text to a builtin that Python can call."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.runtime import allocator, cache, support
from opscript.codegen.native.runtime.threads import MAX_THREADS, POOL_BYTES
from opscript.codegen.native.target import Target, thread_count

# Places in NumPy's table, which never move.
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282, "PyDataMem_SetHandler": 304}
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_process = ctypes.CDLL(None)
_lock = threading.RLock()


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Code:
    """Linked machine code. It is unloaded when the last builtin made from it is gone."""

    def __init__(self, module: Module, target: Target) -> None:
        with _lock:
            self._library = _link(module, target, ["entry"])
        self._method = _MethodDef(b"native", self._library["entry"], _FASTCALL_WITH_KEYWORDS, None)

    def bind(self, context: list[Any]) -> Callable[..., Any]:
        make = _api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        # The third argument is the builtin's `__module__`, which it lets go of last.
        builtin: Callable[..., Any] = make(ctypes.addressof(self._method), context, self)
        return builtin


@functools.cache
def _initialise() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # LLVM 22's VectorCombine aborts on a shuffle of a select whose condition is scalar, and we have no need of it.
    llvm.set_option("opscript", "-disable-vector-combine")
    # Loops are blocked already. Only those that vanish when unrolled are worth the time to compile.
    for option in ("-unroll-runtime=false", "-unroll-allow-partial=false"):
        llvm.set_option("opscript", option)
    return llvm.create_lljit_compiler(use_jit_link=False, suppress_errors=True)


@functools.cache
def _machine(target: Target) -> Any:
    _initialise()
    description = llvm.Target.from_triple(llvm.get_process_triple())
    return description.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def optimise(text: str, target: Target) -> Any:
    machine = _machine(target)
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False  # done already
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(parsed, builder)
    return parsed


def _object_code(text: str, target: Target) -> bytes:
    key = hashlib.sha256(f"{llvmlite.__version__} {target.cpu} {target.features}\n{text}".encode()).hexdigest()
    if (code := cache.read(key)) is None:
        code = _machine(target).emit_object(optimise(text, target))
        cache.write(key, code)
    return code


def _link(module: Module, target: Target, exports: list[str]) -> Any:
    jit = _initialise()
    builder = llvm.JITLibraryBuilder().add_object_img(_object_code(str(module), target)).add_current_process()
    for name, line in module.declarations.items():
        if name.startswith(("opscript.", *_NUMPY_API)) and (line.startswith("declare") or "external" in line[:60]):
            builder.import_symbol(name, _address(name, target))
    for name in exports:
        builder.export_symbol(name)
    try:
        return builder.link(jit, f"library{next(_serial)}")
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
_RUNTIME_FUNCTIONS = [
    f"opscript.{n}" for n in ("take_arena", "return_arena", "grow", "record", "close_journal", "run_tasks")
]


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
def _runtime(target: Target) -> Any:
    library = _link(support.build(target), target, [*_RUNTIME_FUNCTIONS, allocator.HANDLER])
    for immortal in (library, _initialise()):  # the pool's threads run this code until the process ends
        _api("Py_IncRef", None, ctypes.py_object)(immortal)
    return library


@functools.cache
def _allocator(target: Target) -> int:
    """The capsule in which NumPy takes a memory handler. It is never freed."""
    make = _api("PyCapsule_New", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", _process))(b"mem_handler")
    return int(make(_runtime(target)[allocator.HANDLER], name, None))


# A child must not begin life with a compilation half done.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
