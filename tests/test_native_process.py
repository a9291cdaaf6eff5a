"""Native code in a real process: the cache, threads, signals, forks, leaks and other processors."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from leaks import assert_no_leak
from native_programs import agree, assert_same, script

from opscript.codegen.native.cpu import target
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.runtime import cache, engine, objects, processor

PRELUDE = "import os, signal, numpy as np, opscript\nunit = lambda text: opscript.CompilationUnit(text).f\n"
X = np.arange(24, dtype=np.float32).reshape(4, 6)
MIXED = """
    def f(x, w):
        y = (x @ w + 1).softmax(-1)
        return y.max(1), x.t().contiguous().sum(1), x[:, ::3].exp().log(), x.topk(2).indices, x.flip(1).cumsum(0).sin()
"""


def child(code, **settings):
    environment = os.environ | settings | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + code]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    assert doubles()  # links what all functions share
    monkeypatch.setenv("OPSCRIPT_CACHE_DIR", str(tmp_path))
    seen, optimise = [], objects.optimise
    monkeypatch.setattr(objects, "optimise", lambda *arguments: seen.append(1) or optimise(*arguments))
    return seen


def doubles():
    return script("def f(x): return x * 2")(X).tolist() == (X * 2).tolist()


def test_the_cache_spares_a_second_compilation(compilations):
    assert doubles() and doubles() and len(compilations) == 1
    assert Path(cache.folder()).stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:39] + b"!" + data[40:]]
)
def test_a_damaged_entry_is_compiled_again(compilations, damage):
    assert doubles()
    for entry in Path(cache.folder()).iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert doubles() and doubles() and len(compilations) == 2


def test_a_folder_that_others_can_write_to_is_ignored(compilations):
    assert doubles()
    Path(cache.folder()).chmod(0o777)
    assert doubles() and len(compilations) == 2


def test_a_folder_that_cannot_be_made_is_no_error(compilations, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPSCRIPT_CACHE_DIR", str(tmp_path / "file"))
    assert doubles()


def test_the_cache_drops_the_least_recently_used(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 450)
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(100))
        os.utime(next(Path(cache.folder()).glob(f"{key}.*")), (age, age))
    assert [key for key in "abcd" if cache.read(key)] == ["b", "c", "d"]


def test_processes_share_a_cache(tmp_path):
    code = "assert unit('def f(x): return x.tanh().sum()')(np.zeros(10**6)) == 0"
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: child(code, OPSCRIPT_CACHE_DIR=str(tmp_path)), range(3))) == [""] * 3


def test_eight_threads_race_for_the_first_call():
    function, x = (
        script("def f(x): return (x.sin() * x).softmax(1).sum(0)"),
        np.random.default_rng(0).random((900, 700)),
    )
    with ThreadPoolExecutor(8) as pool:
        assert len({result.tobytes() for result in pool.map(function, [x] * 64)}) == 1
    assert len(function._dispatcher.versions) == 1


def test_the_number_of_threads_changes_no_bit():
    code = """x = np.random.default_rng(0).random((700, 900), np.float32)
print([each.tobytes() for each in unit("def f(x): return x.sum(), (x @ x.t()).sum(0), x.softmax(0).mean(1)")(x)])"""
    assert len({child(code, OPSCRIPT_NUM_THREADS=count) for count in ("1", "2", "7")}) == 1


@pytest.mark.parametrize("body", ["k = k * 5 % 1000003", "x = (x @ x).tanh()"])
def test_ctrl_c_stops_a_loop(body):
    child(f"""f = unit("def f(x, n: int):\\n    k = 1\\n    while k != n:\\n        {body}\\n    return k, x * 1")
x = np.ones((200, 200), np.float32)
f(x, 1)
signal.signal(signal.SIGALRM, signal.default_int_handler); signal.setitimer(signal.ITIMER_REAL, 0.2)
try: f(x, -1)
except KeyboardInterrupt: assert f(x, 1)[0] == 1
else: raise SystemExit("it ended by itself")""")


def test_a_forked_child_has_threads_of_its_own():
    child("""f, x = unit("def f(x): return x.tanh() * x"), np.ones(4_000_000, np.float32)
want = f(x)
if os.fork() == 0: signal.alarm(60); os._exit(int((f(x) != want).any() or unit("def f(n: int): return -n")(1) != -1))
assert os.wait()[1] == 0""")


def test_calls_leak_no_references():
    source = (
        "def f(xs: List[Tensor], i: int):\n xs[0][i] += 1\n return xs[1][i], (xs[0] * 2).max(0), [i, 7], i > 0, None"
    )
    function, xs = script(source), [X.copy(), X.copy()]

    def calls():
        for index in [0, 1, 9] * 300:
            try:
                function(xs, index)
            except IndexError:
                assert index == 9

    assert_no_leak(calls, xs, *xs, X.dtype, np.dtype("int64"))


def against_a_wall(array, at_end):
    """A copy with an unreadable page right before or after it."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        place = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(place, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = len(memory) - mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    walled = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    walled[...] = array
    return walled


def check_ragged_ends():
    native, reference = script(MIXED), script(MIXED, "interpreter")
    for rows, depth, columns in [(7, 49, 13), (33, 131, 67), (18, 34, 3), (300, 203, 130)]:
        x, w = (np.random.default_rng(0).random(shape, np.float32) for shape in [(rows, depth), (depth, columns)])
        for at_end in (False, True):
            assert_same(native(against_a_wall(x, at_end), against_a_wall(w, at_end)), reference(x, w), 1e-3)
    assert native._dispatcher.versions


@pytest.mark.parametrize("disabled", ["", "avx512", "avx,fma,f16c"])
def test_ragged_ends_stay_in_bounds_at_every_vector_width(disabled):
    child("import test_native_process as tests; tests.check_ragged_ends()", OPSCRIPT_DISABLE_FEATURES=disabled)


def test_llvms_linker_gives_the_same_bits_as_ours():
    """It is the one that other processors use."""
    code = f"""x = np.random.default_rng(0).random((300, 203), np.float32)
print([np.asarray(each).tobytes() for each in unit({textwrap.dedent(MIXED)!r})(x, x.T.copy())])"""
    theirs = "from opscript.codegen.native.runtime import elf, jitlink; elf.can_load = lambda _: False; del elf.Image\n"
    assert child(theirs + code) == child(code)


def test_code_that_needs_a_function_which_the_process_lacks_is_refused():
    with (module := Module()).define("entry") as f:
        f.call("void", "no_such_function")
    with pytest.raises(Unsupported, match="no_such_function"):
        engine.Code.of(module, processor.host())


def test_the_code_compiles_for_arm(monkeypatch):
    import llvmlite.binding as llvm

    from opscript.jit.runtime.native import compilation
    from opscript.jit.runtime.native.signatures import Description, History

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("generic", "+neon")
    except RuntimeError:
        pytest.skip("this build of llvmlite has no Arm target")
    monkeypatch.setattr(processor, "host", lambda: target.Target("generic", "+neon", 2))
    arguments = [np.ones(shape, np.float32) for shape in [(300, 203), (203, 130)]]
    module = compilation.program_for_cpu(script(MIXED).graph, Description(arguments, History())).module
    assert ".4s" in machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(X), X[::-1, ::-2], np.broadcast_to(X[0], (4, 6)), X[:0], X[:, :0], X[:1], np.array(X[0, :1]),
     np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1), np.zeros(5, "i1,f4")["f1"], X.astype(">f4")],
)  # fmt: skip
def test_awkward_arrays(x):
    function = agree("def f(x): return (x * 2 + 1).sum(-1)", (X,))
    np.testing.assert_array_equal(function(x), (x * 2 + 1).sum(-1))


def test_a_shared_array_is_read_anew_on_every_call():
    import opscript

    table = np.ones((64, 64), np.float32)
    function = opscript.script(lambda x: x @ table.T)
    for value in (1, 2):
        table[...] = value
        assert function(np.ones((64, 64), np.float32))[0, 0] == 64 * value
