"""From LLVM text to object code, on all cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Iterator, Sequence

import llvmlite
import llvmlite.binding as llvm

from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.llvm import Binary, Effort, Module
from opscript.codegen.native.runtime import cache
from opscript.codegen.native.runtime.parallel import parallel_map
from opscript.codegen.native.runtime.parts import Part, parts_of

PTX = "nvptx64-nvidia-cuda"

# llvmlite holds this during each call into LLVM, for us and for any other user in the process, such as numba.
lock: threading.RLock = llvm.ffi.lib._lock._lock
_left = threading.Condition(lock)
_inside = 0  # threads that are in LLVM without the lock
_own = threading.local()


def build(modules: Sequence[Module], target: Target) -> list[Binary]:
    parts = [parts_of(module) for module in modules]
    longest_first = sorted((part for each in parts for part in each), key=Part.work, reverse=True)
    compiled = parallel_map(lambda part: object_code(part.text, target, part.effort), longest_first)
    code = dict(zip(longest_first, compiled))
    return [Binary([code[part] for part in each], _imports(module)) for module, each in zip(modules, parts)]


def _imports(module: Module) -> list[str]:
    return [name for name, line in module.declarations.items() if line.startswith("declare") or "external" in line[:60]]


def object_code(text: str, target: Target, effort: Effort = Effort.FULL) -> bytes:
    """For a GPU that is PTX, which is text."""
    key = hashlib.sha256(
        f"{llvmlite.__version__} {target.triple} {target.cpu} {target.features} {effort}\n{text}".encode()
    ).hexdigest()
    if (code := cache.read(key)) is None:
        cache.write(key, code := _emit(optimise(text, target, effort), target, effort))
    return code


def optimise(text: str, target: Target, effort: Effort = Effort.FULL) -> llvm.ModuleRef:
    # Loops are blocked already, so only those that vanish when unrolled are worth it. LLVM unrolls others to fill a
    # processor's loop buffer. Its option against that cannot be taken back, so it is told of a processor that has none.
    stand_in = target.cpu if target.triple == PTX else "k8" if target.has("sse2") else "generic"
    machine = _machine(target._replace(cpu=stand_in), Effort.FULL)
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.loop_interleaving, options.slp_vectorization = True, True, False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager() if effort is Effort.FULL else _few_passes()
    with _unlocked():
        llvm.ffi.lib.LLVMPY_RunNewModulePassManager._cfn(passes, parsed, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)  # `close` finds another base's method, which frees nothing
    passes.detach()
    return parsed


def _few_passes() -> llvm.ModulePassManager:
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes


def _emit(module: llvm.ModuleRef, target: Target, effort: Effort) -> bytes:
    api, machine = llvm.ffi.lib, _machine(target, effort)
    with llvm.ffi.OutputString() as complaint:
        with _unlocked():
            buffer = api.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, target.triple != PTX, complaint)
        if not buffer:
            raise RuntimeError(str(complaint))
    code = ctypes.string_at(api.LLVMPY_GetBufferStart(buffer), api.LLVMPY_GetBufferSize(buffer))
    api.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@contextlib.contextmanager
def _unlocked() -> Iterator[None]:
    """For a long call on a context and a machine that are this thread's own, which LLVM lets threads make at once.

    LLVM 22's VectorCombine aborts on a shuffle of a select whose condition is scalar, and we have no need of it.
    Scheduling again after registers are allocated takes a fifth of the time, and processors reorder anyway.
    Options belong to the whole process, so these are set only while such calls last.
    """
    global _inside
    with lock:
        if not _inside:
            _set_options("true")
        _inside += 1
    try:
        yield
    finally:
        with lock:
            _inside -= 1
            if not _inside:
                _left.notify_all()
                _set_options("false")


def _set_options(value: str) -> None:
    for name in ("disable-vector-combine", "disable-post-ra"):
        llvm.set_option("opscript", f"-{name}={value}")


@functools.cache
def initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def _machine(target: Target, effort: Effort) -> llvm.TargetMachine:
    machines: dict[tuple[Target, int], llvm.TargetMachine] = vars(_own).setdefault("machines", {})
    level = 0 if effort is Effort.NONE else 2
    if (target, level) not in machines:
        initialise()
        if target.triple:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        kind = llvm.Target.from_triple(target.triple or llvm.get_process_triple())
        machines[target, level] = kind.create_target_machine(target.cpu, target.features, level, "pic", "small")
    return machines[target, level]


def _keep_out() -> None:
    """A child must not begin life in the middle of a call into LLVM."""
    lock.acquire()
    _left.wait_for(lambda: not _inside)


def _begin_child() -> None:
    global _left
    _left = threading.Condition(lock)  # those that waited on the old one are gone
    lock.release()


os.register_at_fork(before=_keep_out, after_in_parent=lock.release, after_in_child=_begin_child)
