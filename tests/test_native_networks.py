"""Convolutions with frozen weights: channels last, fused epilogues, and Winograd's transforms."""

import numpy as np
import pytest
import random_networks
from random_networks import tuned, with_weights

from opscript.codegen.native.cpu import tasks
from opscript.codegen.native.cpu.device import Cpu
from opscript.codegen.native.llvm import Effort
from opscript.codegen.native.runtime import objects, weights
from opscript.jit.runtime.native import compilation
from opscript.jit.runtime.native.signatures import Description, History

NUMBERS = np.random.default_rng(0)
LAYER = "def f(x, w):\n    return torch.conv2d(x, w, None, 1, 1)"


def normal(*shape):
    return NUMBERS.normal(size=shape).astype(np.float32)


@pytest.fixture
def launched(monkeypatch):
    """The groups of what is compiled, but for Winograd's fallbacks."""
    groups, compute = [], Cpu.compute

    def record(cpu, step):
        groups.extend([] if step.is_rare else cpu.schedule.groups[step])
        compute(cpu, step)

    monkeypatch.setattr(Cpu, "compute", record)
    return groups


@pytest.mark.parametrize("seed", [*range(12), 178])  # the last packs an empty part of its weights
def test_random_networks_agree_with_the_interpreter(seed):
    random_networks.check(seed)


def test_winograd_is_accurate_and_spreads_nothing():
    x, weight = normal(1, 64, 30, 27), normal(64, 64, 3, 3) / 24
    native, exact = with_weights(LAYER, [weight]), with_weights(LAYER, [weight.astype(float)], "interpreter")
    assert not any("over 3x" in row.text for row in native.profile(x).kernels)
    assert abs(native(x) - exact(x.astype(float))).max() < 2e-5
    for outlier in (np.inf, -np.inf, np.nan, 1e12, 3e38):
        x[0, 5, 12, 26] = outlier
        np.testing.assert_allclose(native(x), exact(x.astype(float)), 1e-5, 1e-5)


def test_winograds_fallback_keeps_no_weights_of_its_own():
    weight, before = normal(64, 64, 3, 3), weights.names_by_id()
    (function := with_weights(LAYER, [weight]))(normal(1, 64, 28, 28))
    (version,) = function._dispatcher.versions
    packed = [each.nbytes for each in version.objects if id(each) in weights.names_by_id().keys() - before.keys()]
    assert packed == [4 * weight.nbytes]


@pytest.mark.parametrize("cores", [2, 4])
@pytest.mark.parametrize(("batch", "side", "channels"), [(1, 7, 232), (1, 14, 116), (4, 13, 96), (3, 11, 120)])
def test_layers_that_run_together_leave_no_core_idle(launched, cores, batch, side, channels):
    source = """def f(x, w):
        y = torch.conv2d(x.permute(0, 3, 1, 2), w).relu()
        return torch.conv2d(y, w).relu().contiguous(), torch.max_pool2d(y, 2)"""
    with tuned(cores=cores):
        with_weights(source, [normal(channels, channels, 1, 1)]).profile(normal(batch, side, side, channels))
    large = [group for group in launched if group.cycles > 50_000]
    assert large and all(tasks.task_count(group) >= cores for group in large)


def test_a_transposition_with_a_short_side_has_many_tasks(launched):
    x = normal(200, 200, 21)
    function = with_weights("def f(x, w):\n    return x.permute(2, 0, 1).contiguous()", [normal(1)])
    function.profile(x)
    assert np.array_equal(function(x), x.transpose(2, 0, 1)) and tasks.task_count(launched[0]) >= 16


@pytest.mark.parametrize("batch", [1, 3])
def test_a_deep_depthwise_convolution(batch):
    source = "def f(x, w):\n    return torch.conv2d(x.permute(0, 3, 1, 2), w, None, 1, 2, 1, 384).relu()"
    x, weight = normal(batch, 7, 6, 384), normal(384, 1, 5, 5)
    np.testing.assert_allclose(*(with_weights(source, [weight], way)(x) for way in ("native", "python")), atol=1e-4)


def test_a_long_model_agrees_with_the_interpreter_though_little_is_optimised(monkeypatch):
    layers = "".join(f"    x = (x @ w + {n}).layer_norm([96]).tanh()\n" for n in range(12))
    source = f"def f(x, w):\n{layers}    for _ in range(x.size(0) // 100):\n        x = (x @ w).tanh()\n    return x"
    efforts, emit = set(), objects._emit
    monkeypatch.setattr(objects, "_emit", lambda *arguments: efforts.add(arguments[-1]) or emit(*arguments))
    weight = normal(96, 96) / 30
    native, exact = with_weights(source, [weight]), with_weights(source, [weight], "interpreter")
    for rows in 300, 217, 1:
        np.testing.assert_allclose(native(x := normal(rows, 96)), exact(x), atol=1e-4)
    assert efforts == set(Effort)


def test_a_hot_scalar_loop_in_a_long_model_is_optimised():
    source = "def f(x, n: int, w):\n" + "    x = (x @ w).softmax(0)\n" * 12
    source += "    for i in range(n):\n        n = n * 5 % 1009\n    return x, n"
    graph = with_weights(source, [normal(96, 96)]).graph
    program = compilation.program_for_cpu(graph, Description([normal(300, 96), 3], History()))
    assert program.module.effort is Effort.FULL


def test_a_chain_of_convolutions_transposes_only_its_ends():
    source = """def f(x, w):
        for _ in (0, 1, 2):
            x = torch.conv2d(x, w).relu_()
        return x"""
    kernels = with_weights(source, [normal(32, 32, 1, 1)]).profile(normal(1, 32, 20, 20)).kernels
    assert sum(row.text.count("map") for row in kernels) == 1


def test_a_write_reaches_readers_of_a_tensor_in_either_layout():
    source = """def f(x, w):
        y = torch.conv2d(x, w)
        z = y.relu()
        y.view(-1)[::2].fill_(7.0)
        z.add_(y)
        y[:, 0].zero_()
        return torch.conv2d(y, w), torch.conv2d(z, w), y"""
    x, weights = normal(2, 16, 5, 5), [normal(16, 16, 1, 1)]
    for got, want in zip(with_weights(source, weights)(x), with_weights(source, weights, "interpreter")(x)):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("source", "x", "weight"),
    [
        ("def f(x, w):\n    return x @ w", (128, 768), (768, 768)),
        ("def f(x, w):\n    return x @ w", (1, 1024), (1024, 4096)),
        (LAYER, (1, 64, 56, 56), (64, 64, 3, 3)),
        (LAYER, (1, 256, 14, 14), (256, 256, 3, 3)),
        ("def f(x, w):\n    return x.relu() @ w", (2, 14, 14, 320), (320, 1280)),
        ("def f(x, w):\n    return torch.conv2d(x.permute(0, 3, 1, 2), w).relu()", (2, 56, 56, 80), (320, 80, 1, 1)),
    ],
)
def test_a_large_product_has_a_task_for_each_of_many_cores(launched, source, x, weight):
    with tuned(cores=64):
        with_weights(source, [normal(*weight)]).profile(normal(*x))
    large = [group for group in launched if group.cycles > 200_000]
    assert large and all(tasks.task_count(group) >= 64 for group in large)
