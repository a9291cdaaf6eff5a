"""torch's tensors on a GPU. With no GPU, any build of torch can still describe the stand-in's memory."""

import io
import sys
import warnings
from unittest import mock

import numpy as np
import on_gpu
import pytest
import torch

import opscript
from opscript.interop.torch import tensors
from opscript.ops.eager import cuda_exchange
from opscript.ops.eager.tensor import wrap

X = np.arange(12, dtype="float32").reshape(3, 4)
CALLS = range(3)  # the first goes through Python, and the later ones do not


@pytest.fixture(autouse=True, scope="module")
def gpu():
    if not on_gpu.IS_SIMULATED:
        yield
        return
    if sys.platform != "linux" or torch.version.cuda:
        pytest.skip("the stand-in for a GPU needs Linux, and torch for the CPU")
    on_gpu.start()
    library, on_cpu = torch.library.Library("aten", "IMPL"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    library.impl("as_strided", lambda *given: torch.ops.aten.as_strided.default.redispatch(on_cpu, *given), "CUDA")
    with (
        mock.patch("torch.cuda._lazy_init"),
        mock.patch("torch._C._cuda_getCurrentRawStream", lambda _: 0, create=True),
    ):
        yield
    library._destroy()


def up(array):
    return torch.from_dlpack(cuda_exchange.export_array(on_gpu.up(array)._array))


def down(tensor):
    assert type(tensor) is torch.Tensor and tensor.is_cuda
    return on_gpu.down(wrap(tensors.share(tensor)))


def test_results_are_torchs_and_later_calls_run_no_python():
    f = opscript.CompilationUnit("def f(x, ys: List[Tensor]): return (x * 2 + ys[0]).t(), [x.sum()]").f
    x, y = up(X), up(X[0])
    for call in CALLS:
        with mock.patch.object(tensors.cuda, "stream_of") if call == 2 else mock.MagicMock() as slow:
            first, (second,) = f(x, [y])
        assert not slow.called
        assert (down(first) == (X * 2 + X[0]).T).all() and down(second) == 66 and first.stride() == (1, 4)


def test_bfloat16_is_native():
    f, x = opscript.CompilationUnit("def f(x): return (x @ x.t()).softmax(0)").f, (X / 8).astype(opscript.bfloat16)
    for _ in CALLS:
        assert (result := f(up(x))).dtype is torch.bfloat16
        np.testing.assert_allclose(down(result).astype("float32"), f(x).astype("float32"), 1e-2)
    assert "host" not in f.explain(up(x))


def test_views_and_writes_reach_the_caller():
    f, x = opscript.CompilationUnit("def f(x):\n    x[0] += 1\n    return x, x[1]").f, up(X)
    for call in CALLS:
        same, row = f(x)
        assert same is x and row.data_ptr() == x.data_ptr() + 16 and x._version == call + 1
    assert down(x)[0].tolist() == [3, 4, 5, 6] and down(row).tolist() == [4, 5, 6, 7]


def test_one_function_serves_both_devices():
    f = opscript.CompilationUnit("def f(x): return x + 1, (x + 2).cpu()").f
    for _ in CALLS:
        assert all(each.is_cpu for each in f(torch.from_numpy(X)))
        there, here = f(up(X))
        assert (down(there) == X + 1).all() and (here.numpy() == X + 2).all()


def test_devices_do_not_mix_and_gradients_are_refused():
    f, x = opscript.CompilationUnit("def f(x, y): return x + y").f, up(X)
    for _ in CALLS:
        f(x, x)
        with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
            f(x, torch.from_numpy(X))
        with pytest.raises(TypeError, match="needs a gradient"):
            f(x, x.detach().requires_grad_())


@pytest.mark.skipif(not on_gpu.IS_SIMULATED, reason="only the stand-in counts calls")
def test_a_result_is_freed_with_its_tensor():
    import libcuda

    f, x = opscript.CompilationUnit("def f(x): return x + 1").f, up(X)
    f(x)
    before, count = libcuda.counts(), sys.getrefcount(x)
    for _ in range(5):
        f(x)
    assert libcuda.counts() - before == {"launches": 5, "allocations": 5, "frees": 5} and sys.getrefcount(x) == count


@pytest.mark.parametrize("prepare", [opscript.script, opscript.jit.freeze])
def test_a_module_whose_weights_are_there(prepare):
    layer = torch.nn.Linear(4, 3).eval()
    layer.weight, layer.bias = (torch.nn.Parameter(up(each), requires_grad=False) for each in (X, X[:, 0]))
    scripted = prepare(layer)
    for _ in CALLS:
        assert (down(scripted(up(X))) == X @ X.T + X[:, 0]).all()


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.LSTM(4, 5)

    def forward(self, x):
        return self.cell(x[:, None])[0].to(x.device) + torch.arange(5, device=x.device)


@pytest.mark.parametrize("form", ["script", "trace", "export", "onnx"])
def test_a_file_that_was_saved_on_the_cpu_runs_there(form):
    model, x, file = Recurrent().eval(), torch.from_numpy(X / 12), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if form == "export":
            torch.export.save(torch.export.export(model, (x,)), file)
        elif form == "onnx":
            torch.onnx.export(model, (x,), file, dynamo=False)
        else:
            torch.jit.save(torch.jit.script(model) if form == "script" else torch.jit.trace(model, x), file)
        want = model(x).numpy()
    loaded = opscript.load(io.BytesIO(file.getvalue())).cuda()
    np.testing.assert_allclose(down(loaded(up(X / 12))), want, 1e-5, 1e-6)
    assert "host" not in loaded.explain(up(X / 12))
