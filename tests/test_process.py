"""Being a good part of a process: memory that is given back, locks that are not held, and limits that are kept to."""

import gc
import math
import os
import threading
import weakref

import numpy as np
import pytest
from native_programs import script
from test_native_process import child

import opscript
from opscript.codegen.native.cpu import target
from opscript.jit.runtime.native import versions
from opscript.types import dtypes

X = np.ones((4, 4), np.float32)
V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"sys/fs/cgroup/a/b/cpu.max": "800000 100000", "sys/fs/cgroup/a/cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/1", {f"{V1}/cpu.cfs_quota_us": "50000\n", f"{V1}/cpu.cfs_period_us": "100000\n"}, 0.5),
        (
            "3:cpu,cpuacct:/\n2:cpuset:/",
            {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"},
            math.inf,
        ),
        ("", {}, math.inf),
    ],
)
def test_the_quota_of_control_groups(tmp_path, groups, files, quota):
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert target.cpu_quota(tmp_path) == quota


def test_a_quota_limits_the_threads(monkeypatch):
    monkeypatch.delenv("OPSCRIPT_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(target, "cpu_quota", lambda: 2.5)
    assert target.thread_count() == 3


def test_sleeping_threads_wake_for_every_job():
    code = """import time
f, x = unit("def f(x): return (x @ x).sum(0) + x.softmax(0).sum(0)"), np.ones((256, 256), np.float32)
for pause in [0, 0, 0.0001, 0.002] * 50:
    assert (f(x) == 65537).all()
    time.sleep(pause)"""
    child(code, OPSCRIPT_NUM_THREADS="9")


def test_code_finds_its_constants_whatever_else_is_mapped():
    child("""import mmap
kept = []
for i in range(12):
    kept += [f := unit(f"def f(x): return (x * {i}.5).tanh()"), mmap.mmap(-1, 3 << 30, prot=0), mmap.mmap(-1, 4096)]
    assert np.allclose(f(np.ones(99, "f")), np.tanh(i + 0.5))""")


def test_llvms_options_are_left_as_they_were():
    child("""import llvmlite.binding as llvm
TEXT = '''define i32 @f(ptr %p, i64 %n) {
entry: br label %top
top: %i = phi i64 [0, %entry], [%next, %top]
  %at = getelementptr i64, ptr %p, i64 %i
  store volatile i64 %i, ptr %at
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %n
  br i1 %more, label %top, label %end
end: ret i32 0 }'''
def optimised():
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name())
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    module = llvm.parse_assembly(TEXT)
    builder.getModulePassManager().run(module, builder)
    return str(module)
before = optimised()
unit("def f(x): return x + 1")(np.ones(4))
assert optimised() == before""")


def code_of(function):
    return weakref.ref(next(iter(function._dispatcher.versions)).code)


def test_code_is_freed_when_a_function_is_recompiled_or_dropped():
    function = script("def f(x): return x * 3")
    function(X)
    first = code_of(function)
    function.recompile()
    function(X)
    second = code_of(function)
    gc.collect()
    assert first() is None and second() is not None
    del function
    gc.collect()
    assert second() is None


def test_a_call_outlives_the_dropping_of_its_code():
    child("""import gc
f = unit("def f(n: int):\\n    k = 1\\n    for _ in range(n):\\n        k = k * 5 % 1000003\\n    return k")
f(1)
signal.signal(signal.SIGALRM, lambda *_: (f.recompile(), gc.collect()))
signal.setitimer(signal.ITIMER_REAL, 0.01)
assert f(50_000_000) == pow(5, 50_000_000, 1000003) and f._dispatcher is None""")


def test_a_compilation_holds_up_no_other_call(monkeypatch):
    slow, full, fresh = (script(f"def f(x): return x + {number}") for number in range(3))
    monkeypatch.setattr(versions, "MAX_VERSIONS", 1)
    full(X)
    has_begun, may_end, attempt = threading.Event(), threading.Event(), versions.Versions._attempt

    def held(*arguments):
        if threading.current_thread() is thread:
            has_begun.set()
            may_end.wait(20)
        return attempt(*arguments)

    monkeypatch.setattr(versions.Versions, "_attempt", held)
    (thread := threading.Thread(target=slow, args=(X,))).start()
    assert has_begun.wait(20)
    assert full(X[0]).sum() == 8 and fresh(X).sum() == 48 and thread.is_alive() and not slow._dispatcher.versions
    may_end.set()
    thread.join()


@pytest.mark.parametrize("stall", ["compilation", "import"])
def test_a_child_finds_no_lock_held(tmp_path, stall):
    (tmp_path / "slow_family.py").write_text(
        "import time, __main__\n__main__.has_begun.set()\ntime.sleep(0.3)\nDONE = 1"
    )
    child(f"""import threading, time
from opscript.jit.runtime.native import versions
has_begun, f, x = threading.Event(), unit("def f(x): return x + 1"), np.ones(3)
import opscript.ops.builtin
opscript.ops.builtin.__path__.append({str(tmp_path)!r})
attempt = versions.Versions._attempt
def stalled(*arguments):
    versions.Versions._attempt = attempt
    if {stall!r} == "import":
        import opscript.ops.builtin.slow_family
    has_begun.set()
    time.sleep(0.3)
    return attempt(*arguments)
versions.Versions._attempt = stalled
threading.Thread(target=f, args=(x,)).start()
has_begun.wait()
if os.fork() == 0:
    signal.alarm(20)
    from opscript.ops.builtin.slow_family import DONE
    os._exit(int(f(x).sum() != 6))
assert os.wait()[1] == 0""")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "complex64"])
def test_a_constant_that_native_code_cannot_read(dtype):
    table = np.ones((9, 4), dtypes.named(dtype))
    function = opscript.script(lambda indices: table[indices + 1] * 2)
    assert function(np.arange(3)).tolist() == [[2] * 4] * 3


@pytest.mark.parametrize(
    "body",
    [
        "return x * 2, tag",
        "return (x * 2 if tag == 'a' or tag in ('b', 'tag 9') else x + 2), tag != 'c'",
        "for _ in range(3):\n        x = x * 2 if tag == 'tag 9' else x + 1\n    return x, [tag]",
        "assert x.sum() > 0, f'{tag} is empty'\n    return x * 2, 0",
    ],
)
def test_strings_do_not_use_up_versions(body, monkeypatch):
    source = f"def f(x, tag: str):\n    {body}"
    function, reference, compiled = script(source), script(source, "interpreter"), []
    attempt = versions.Versions._attempt
    monkeypatch.setattr(versions.Versions, "_attempt", lambda *each: compiled.append(1) or attempt(*each))
    for number in range(40):
        np.testing.assert_equal(function(X, f"tag {number}"), reference(X, f"tag {number}"))
    assert len(compiled) <= 8
    regions = [part for part in function._dispatcher.splits[str].parts if hasattr(part, "versions")]
    assert any(region.versions for region in regions)
    assert "for" not in body or len(regions) == 1


class Producer:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


@pytest.mark.parametrize("dtype", ["float32", *sorted(dtypes.IN_ML_DTYPES)])
def test_dlpack_carries_every_dtype_and_its_writes(dtype):
    array = np.zeros(3, dtypes.named(dtype))
    opscript.from_dlpack(Producer(opscript.from_numpy(array))).numpy()[:] = 2
    assert array.tolist() == [2, 2, 2]


def test_a_producer_decides_whether_it_can_be_written(monkeypatch):
    def as_old_numpy_does(producer, from_dlpack=np.from_dlpack):
        (array := from_dlpack(producer)).flags.writeable = False
        return array

    monkeypatch.setattr(np, "from_dlpack", as_old_numpy_does)
    opscript.from_dlpack(Producer(array := np.zeros(2))).add_(1)
    assert array.tolist() == [1, 1]
    array.flags.writeable = False
    assert not opscript.from_dlpack(Producer(array)).numpy().flags.writeable
