"""Calls on a GPU: what they cost, where their tensors are, streams, models and faults."""

import os
import pickle
import subprocess
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import on_gpu
import pytest
from on_gpu import down, up

import opscript

X = np.arange(12, dtype="float32").reshape(3, 4)


def script(source, backend="native"):
    return opscript.CompilationUnit(textwrap.dedent(source), backend=backend).f


def test_a_fused_chain_is_one_launch_and_waits_for_nothing(work_of):
    result, work = work_of(script("def f(x): return (x * 2 + x[0]).softmax(-1)"), up(X))
    assert work - type(work)(frees=9) == {"launches": 1, "allocations": 1}
    np.testing.assert_allclose(down(result).sum(1), 1, 1e-6)


def test_memory_is_given_back(work_of):
    f, x = script("def f(x): return (x - x.mean(0)).t() @ x, x[1]"), up(np.ones((300, 70), "float32"))
    work = work_of(lambda: all(f(x) for _ in range(5)))[1]
    assert work["allocations"] == work["frees"] > 0


@pytest.mark.parametrize("backend", ["native", "python"])
def test_views_and_writes_reach_the_caller(backend):
    f, x = script("def f(x):\n    x[:, 1] += x[:, 0]\n    return x, x[1]", backend), up(X)
    same, row = f(view := x.t()[::2])
    row.zero_()
    assert same is view and down(x).tolist() == [[0, 1, 0, 3], [4, 5, 0, 7], [8, 9, 0, 11]]


def test_an_operator_with_no_device_form_goes_through_the_host():
    f, x = script("def f(x): return torch.unique((x * x) % 5) + 1"), up(X)
    assert down(f(x)).tolist() == [1, 2, 5]
    report = f.explain(x)
    assert report.count("on cuda:0") == 2 and "host " in report and "unique" in report


def test_a_script_sees_and_changes_devices(capsys):
    f = script("""
        def f(x):
            ones = torch.ones(4, device=x.device)
            print(x[0, :1], isinstance(x, torch.Tensor))
            return x.is_cuda, x.device.type, (x + ones).cpu() * 2, ones.cpu().cuda() + 1
    """)
    is_cuda, name, on_host, on_device = f(up(X))
    assert (is_cuda, name, on_host.device, on_device.device) == (True, "cuda", "cpu", "cuda:0")
    assert on_host.tolist() == ((X + 1) * 2).tolist() and on_device.tolist() == [2] * 4
    assert capsys.readouterr().out == "tensor([0.], device='cuda:0') True\n"
    is_cuda, name, on_host, on_device = f(X)
    assert (is_cuda, name, type(on_host), on_device.device) == (False, "cpu", np.ndarray, "cuda:0")


def test_a_device_is_an_argument():
    f = script("def f(n: int, device: torch.device): return torch.arange(n, device=device) * 2")
    assert down(f(3, opscript.device("cuda"))).tolist() == f(3, "cpu").tolist() == [0, 2, 4]


def test_devices_do_not_mix_silently():
    add, pick = script("def f(x, y): return x + y"), script("def f(x, y): return x[y]")
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        add(up(X), X)
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        up(X) + opscript.from_numpy(X)
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        np.asarray(up(X))
    assert (down(add(up(X), np.array(2, "float32"))) == X + 2).all()  # as in torch: a number, and indices
    assert (down(pick(up(X), np.array([2, 0]))) == X[[2, 0]]).all()


def test_eager_tensors():
    assert opscript.zeros(2, device="cpu").device == "cpu"
    x = opscript.zeros(3, 4, device="cuda") + opscript.from_numpy(X).to("cuda")
    x[0] = opscript.ones(4)
    assert isinstance(x, opscript.Tensor) and x.device.type == "cuda" and x.cuda() is x is x.to("cuda")
    assert x.t().reshape(-1)[:3].tolist() == [1, 4, 8] and float(x.sum()) == 64
    assert x.cpu().numpy().shape == (3, 4) and opscript.ones(2).to(x).is_cuda
    assert repr(pickle.loads(pickle.dumps(x[1, :2]))) == "tensor([4., 5.], device='cuda:0')"


def test_a_bad_index_raises_and_the_device_goes_on_working():
    f, x = script("def f(x, rows):\n    x += 1\n    return x[rows]"), up(X)
    with pytest.raises(IndexError):
        f(x, up(np.array([1, 3])))
    assert (down(f(x, up(np.array([-1])))) == X[2:] + 2).all()


def test_an_int_that_outgrows_64_bits_goes_on_through_the_host():
    f, x = script("def f(x, n: int):\n    x[0] += 1\n    big = n * n\n    x[1] += big % 7\n    return x * 2"), up(X)
    want = X + np.array([[1], [2**80 % 7], [0]], "float32")
    assert (down(f(x, 2**40)) == want * 2).all() and (down(x) == want).all()


def test_running_out_of_memory_is_an_error():
    f = script("def f(x, n: int): return x.new_ones(n) + x[0, 1]")
    with pytest.raises(opscript.cuda.OutOfMemoryError):
        f(up(X), 2**40)
    assert down(f(up(X), 2)).tolist() == [2, 2]


def test_a_new_thread_needs_no_context():
    f, x = script("def f(x, n: int): return int((x * n).sum())"), up(X)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: f(x, n), range(9))) == [66 * n for n in range(9)]


def test_work_follows_the_streams_of_its_producers():
    import arrays
    import libcuda

    f, x, y = script("def f(x, y):\n    y += x\n    return y * 2"), arrays.upload(X), arrays.upload(X)
    libcuda.call("cuCtxSynchronize")
    for each in (x, y):
        each.stream = libcuda.get("cuStreamCreate", 1)  # one that the default stream does not wait for
    libcuda.call("cuMemsetD32Async", x.pointer, 0x3F800000, X.size, x.stream)
    result = f(x, y)
    assert (y.download() == X + 1).all()
    assert (arrays.from_dlpack(result, libcuda.get("cuStreamCreate", 1)).download() == (X + 1) * 2).all()


@pytest.mark.parametrize(("package", "module"), [("cupy", "cupy"), ("jaxlib", "jax.numpy")])
def test_results_come_back_in_kind(package, module, monkeypatch):
    import arrays

    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(from_dlpack=arrays.from_dlpack))
    x = arrays.upload(X)
    x.__class__ = type("Array", (arrays.Array,), {"__module__": package})
    (result,) = script("def f(x): return [x + 1]")(x)
    assert isinstance(result, arrays.Array) and (result.download() == X + 1).all()


def run(source, **variables):
    import stand_in

    environment = (stand_in.environment() if on_gpu.IS_SIMULATED else dict(os.environ)) | variables
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], env=environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_no_driver_no_device_and_a_fork_are_told_apart():
    attempt = "import opscript\n{}\nprint(opscript.cuda.is_available())\nopscript.ones(2).cuda()"
    missing = run(attempt.format("opscript.cuda.driver.LIBRARY = 'libabsent.so'"))
    assert missing.startswith("False") and "needs NVIDIA's driver" in missing
    assert "finds no CUDA device" in run(attempt.format(""), CUDA_VISIBLE_DEVICES="")
    assert "opscript needs one for" in run(attempt.format("opscript.cuda.driver._OLDEST_DRIVER = 99_000"))
    forked = run("""
        import os, opscript
        f, x = opscript.CompilationUnit("def f(x): return x + 1").f, opscript.ones(2).cuda()
        f(x)
        if os.fork():
            os.wait()
        print(f(x).tolist())
    """)
    assert forked.startswith("[2.0, 2.0]") and "use 'spawn'" in forked


def test_the_example_in_the_docs_runs(tmp_path):
    page = Path(__file__).parents[2] / "docs/cuda.md"
    (tmp_path / "page.py").write_text(page.read_text().split("```py\n")[1].split("```")[0])
    output = run(f"import runpy; runpy.run_path({str(tmp_path / 'page.py')!r})")
    assert "on cuda:0" in output and "host" not in output and "Error" not in output


def test_a_tensor_from_literals_is_copied_there_once(work_of):
    f = script("def f(x): return x[[1, 0]] * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device), torch.tensor([5, 6])")
    (product, made), work = work_of(f, up(X))
    assert (down(product) == X[[1, 0]] * [1, 2, 3, 4]).all() and down(made).tolist() == [5, 6]
    assert not work["uploads"] and "host" not in f.explain(up(X))


def test_a_global_array_stays_on_the_host():
    scale, table = np.array(2, "float32"), X.copy()

    def scaled(x: opscript.Tensor):
        return x * opscript.from_numpy(scale)

    def mixed(x: opscript.Tensor):
        return x * opscript.from_numpy(table)

    f = opscript.script(scaled)
    for scale[...] in (2, 3):
        assert (down(f(up(X))) == X * scale).all()
    assert "versions" not in f.explain(up(X))
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        opscript.script(mixed)(up(X))
