import copy
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest

import opscript as torch
import opscript.nn.functional as F
from opscript import Tensor


@pytest.fixture
def x():
    return torch.from_numpy(np.arange(6, dtype=np.float32).reshape(2, 3))


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_importing_the_package_loads_nothing():
    code = "import sys, opscript; sys.exit('numpy' in sys.modules or 'lark' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("function", [torch.add, torch.ops.aten.add, torch.ops.aten.add.Tensor])
def test_results_are_of_the_kind_given(function, x):
    array = x.numpy()
    for _ in range(2):  # the second call takes a shortcut
        assert type(function(x, x)) is type(function(array, x)) is Tensor
        assert type(function(array, array)) is type(function(Foreign(array), array)) is np.ndarray
        assert function(Foreign(array), other=x).tolist() == (2 * array).tolist()


def test_factories_give_tensors_under_torchs_names_only():
    assert type(torch.zeros(2, 3)) is type(torch.arange(3)) is type(torch.tensor([1, 2])) is Tensor
    assert type(torch.ops.aten.zeros([2])) is np.ndarray


def test_lists_and_named_results(x):
    best = torch.cat([x, x.numpy()]).max(dim=1)
    assert best._fields == ("values", "indices") and best.indices.tolist() == [2] * 4
    assert [type(part) for part in x.split(1)] == [Tensor, Tensor]
    assert pickle.loads(pickle.dumps(best)).values.tolist() == [2, 5, 2, 5]


def test_operators_promote_as_torch_does(x):
    counts = torch.arange(3)
    assert (counts / 2).dtype == (counts + x).dtype == (counts.numpy() * x).dtype == torch.float32
    assert (1 - x)[0].tolist() == [1, 0, -1] and (2**counts).tolist() == [1, 2, 4]
    assert (np.float64(2) * x).dtype == (x * np.float64(2)).dtype == torch.float32
    assert (x @ x.T).tolist() == [[5, 14], [14, 50]] and (~(x > 0) | (x == 5)).sum().item() == 2
    assert (x == None) is False  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "text"


def test_writes_keep_the_object_and_reach_the_array(x):
    array, same = x.numpy(), x
    x += 1
    x[0, x[0] > 2] = torch.tensor(0.0)
    assert x is same and x.mul_(2) is x and torch.neg(x, out=x) is x
    assert array.tolist() == [[-2, -4, 0], [-8, -10, -12]]


def test_a_tensor_may_change_shape_but_its_array_may_not(x):
    array = x.numpy()
    assert x.unsqueeze_(0) is x and x.shape == (1, 2, 3) and array.shape == (2, 3)
    assert x.squeeze_().t_().swapaxes_(0, 1).shape == (2, 3)
    assert x.resize_(2, 2).tolist() == [[0, 1], [2, 3]] and np.shares_memory(x.numpy(), array)
    assert x.resize_as_(torch.ones(9))[:4].tolist() == [0, 1, 2, 3] and array.shape == (2, 3)


def test_out_resizes_a_tensor_but_not_an_array(x):
    for _ in range(2):
        out, places = torch.empty(0, dtype=torch.float64), torch.empty(0, dtype=torch.int64)
        assert torch.neg(x, out=out) is out and out.tolist() == (-x).tolist() and out.dtype == torch.float64
        assert torch.max(x, 1, out=(out, places)).indices is places and out.tolist() == [2, 5]
    assert torch.cat([x] * 20, out=out).shape == (40, 3)
    with pytest.raises(RuntimeError, match="never resized"):
        torch.neg(x, out=np.ones(0))
    with pytest.raises(RuntimeError, match="dtype"):
        torch.neg(x, out=places)
    assert places.shape == (2,)


def test_python_protocols(x):
    assert len(x) == 2 and [row.tolist() for row in x] == x.tolist() and 4 in x and 7 not in x
    assert (int(x[1, 1]), float(x.sum()), bool(x[0, 0]), f"{x.mean():.2f}") == (4, 15.0, False, "2.50")
    assert "abc"[torch.tensor(1)] == "b" and x[:, : torch.tensor(1)].shape == (2, 1) and {x: 1}[x] == 1
    assert np.shares_memory(np.asarray(x), x.numpy()) and np.shares_memory(np.from_dlpack(x), x.numpy())
    assert not np.shares_memory(copy.deepcopy(x).numpy(), x.numpy())
    assert repr(x[0].double()) == "tensor([0., 1., 2.], dtype=float64)"
    with pytest.raises(RuntimeError):
        bool(x)
    with pytest.raises(TypeError, match="rank 0"):
        iter(x.sum())


def test_sizes_devices_and_limits(x):
    assert x.size() == x.shape == torch.Size([2, 3]) and x.shape[1:].numel() == x.size(-1) == 3
    assert x.device.type == "cpu" and x.to(torch.device("cpu"), torch.int8).dtype == np.int8
    assert torch.zeros(x.shape, device=x.device, dtype=np.int16).dtype == torch.int16
    assert torch.finfo(torch.bfloat16).eps == 2**-7 and torch.iinfo(torch.int8).min == -128
    with torch.no_grad(), pytest.raises(RuntimeError, match="mps"):
        torch.device("mps")


def test_submodules(x):
    assert F.relu(x - 4).sum().item() == 1 and torch.linalg.vector_norm(x[1, :2]).item() == 5
    assert torch.special.expit(x)[0, 0].item() == 0.5 and torch.fft.rfft(x).shape == (2, 2)
    assert "gelu" in dir(F) and "softmax" in dir(x) and "float32" in dir(torch)


def test_floating_point_warnings_stay_off_inside_only(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert (x / 0).isnan().sum().item() == 1 and torch.ops.aten.log(x.numpy())[0, 0] == -np.inf
        with pytest.raises(RuntimeWarning):
            x.numpy() / 0


def test_mistakes_get_suggestions(x):
    for action, hint in [(lambda: x.sofmax, "softmax"), (lambda: torch.form_numpy, "from_numpy"), (lambda: F.gleu, "")]:
        with pytest.raises(AttributeError, match=f"did you mean '{hint}"):
            action()
    with pytest.raises(TypeError, match="did you mean 'keepdim'"):
        x.sum(1, keepdin=True)
    with pytest.raises(TypeError, match="masked"):
        torch.neg(np.ma.masked_less(x.numpy(), 3))


def test_functions_pickle(x):
    for function in (torch.neg, F.relu, torch.ops.aten.neg, torch.ops.aten.neg.default):
        assert pickle.loads(pickle.dumps(function))(x).tolist() == function(x).tolist()
