"""Scripted code inside torch's autograd."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import opscript


@pytest.fixture(params=["interpreter", "native"])
def script(request):
    return lambda function: opscript.script(function, backend=request.param)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True)


def same_gradients(scripted, plain, *arguments):
    tensors = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    found = []
    for function in (scripted, scripted, plain):
        result = function(*arguments)
        weights = torch.linspace(1, 2, result.numel()).view(result.shape).to(result.dtype)
        found.append((result, torch.autograd.grad(result, tensors, weights, materialize_grads=True)))
    assert_close(found[:2], [found[2]] * 2, equal_nan=True)


KINKS = """
x.abs(); x.relu(); x.clamp(-1, 1); x.clamp_min(0); x.clamp_max(0); x.clamp(y, y + 1); F.relu6(x); F.hardtanh(x)
F.leaky_relu(x); F.elu(x); F.selu(x); F.hardswish(x); F.hardsigmoid(x); F.softshrink(x, 1.0); F.hardshrink(x, 1.0)
F.logsigmoid(x); F.softplus(x); F.silu(x); F.mish(x); x.sigmoid(); F.gelu(x); F.threshold(x, 0.0, 2.0); x.sinc()
torch.maximum(x, y); torch.minimum(x, y); torch.fmax(x, y); torch.logaddexp(x, y); torch.atan2(x, y); y.max(); y.amin(0)
y.median(); y.max(0).values; y.cummax(0).values; (y * 0).norm(); y.norm(1); y.norm(3); y.norm(float('inf'))
(y * 0).std()
y.prod(); y.cumprod(0); y.abs().pow(x.clamp(0, 2)); torch.xlogy(y, x.abs() + 1); F.normalize(y * 0, dim=0); x.softmax(0)
F.max_pool1d(y[None], 2); F.adaptive_max_pool1d(y[None], 2); F.l1_loss(x, y); F.smooth_l1_loss(x, y); F.huber_loss(x, y)
F.binary_cross_entropy_with_logits(x, y.abs()); F.binary_cross_entropy(y.abs(), y.abs().flip(0).detach())
x.logsumexp(0)
F.soft_margin_loss(x / 99, y.detach()); torch.cdist(y[:, None], y[:, None]); F.cosine_similarity(y * 0, x, 0)
F.margin_ranking_loss(x, y, y.detach()); F.kl_div(x, y.abs().detach(), reduction='sum')
(y[:3, None] * y[:3] + y[4:7]).det()
F.gaussian_nll_loss(x, y, y.abs()); torch.tensor([y[1], y[2]]) * x[:2]
F.softsign(x); F.scaled_dot_product_attention(y[:, None], y[:, None], x[:, None], y[:, None] > y)
"""


@pytest.mark.parametrize("text", [each.strip() for line in KINKS.strip().splitlines() for each in line.split(";")])
def test_kinks_ties_and_extremes_follow_torch(text):
    x = torch.tensor([0, 0, 1, -1, 3, -3, 6, 1000, -1000], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([0, 1, 1, -1, -1, 0, 1, 1, 0], dtype=torch.float64, requires_grad=True)
    source = f"import torch.nn.functional as F\ndef f(x, y): return {text}"
    exec(source, scope := {"torch": torch})
    same_gradients(opscript.CompilationUnit(source, backend="python").f, scope["f"], x, y)


def test_complex_numbers():
    def spectrum(z: Tensor, w: Tensor):
        return torch.linalg.solve(w, torch.fft.ifft(z.tanh() @ w.mH).T).prod(0) * torch.linalg.svdvals(w).sum()

    same_gradients(
        opscript.script(spectrum), spectrum, leaf(4, 3, dtype=torch.cdouble), leaf(3, 3, dtype=torch.cdouble)
    )


def test_an_unused_result_adds_no_nans(script):
    def both(x: Tensor):
        return x * 2, (x * 0).sqrt(), x.argmax(), x

    function, x = script(both), leaf(3)
    for used in (0, 0, 3, 0):
        results = function(x)
        assert not results[2].requires_grad and results[3] is x
        assert torch.autograd.grad(results[used].sum(), x)[0].tolist() == [1 if used else 2] * 3


def test_a_write_to_an_argument_is_recorded(script):
    def update(state: Tensor, out: Tensor, x: Tensor):
        state.mul_(x)
        out[1] = x.sum()

    def through(function):
        def run(x):
            state, out = x.exp() * 1, torch.ones(3, dtype=x.dtype)
            function(state, out, x)
            return state * out

        return run

    same_gradients(through(script(update)), through(update), leaf(3))


def test_writes_to_views_leaves_and_shared_arguments():
    def scale(a: Tensor, b: Tensor):
        return a.mul_(b) * 2

    def through(function):
        def run(x):
            whole = x * 1
            return function(whole[0], x[1]) + whole

        return run

    function, x = opscript.script(scale), leaf(2, 3)
    same_gradients(through(function), through(scale), x)
    with pytest.raises(RuntimeError, match="a leaf"):
        function(x, x * 1)
    with pytest.raises(RuntimeError, match="shares memory"):
        function(hidden := x * 1, hidden)
    assert_close(x, leaf(2, 3))


class Normalising(nn.Module):
    def forward(self, x: Tensor):
        with torch.no_grad():
            size = x.abs().max()
        return x / size


def test_no_grad_survives_files_and_traces(tmp_path):
    module, example = Normalising(), (leaf(3).detach(),)
    torch.jit.script(module).save(tmp_path / "f.pt")
    torch.export.save(torch.export.export(module, example), tmp_path / "f.pt2")
    for function in (*map(opscript.load, tmp_path.iterdir()), opscript.jit.trace(module, example)):
        same_gradients(function, module, leaf(3))


def test_results_can_be_written_to(script):
    def layer(x: Tensor, w: Tensor):
        return (x @ w).view(-1)

    function = script(layer)
    same_gradients(lambda *given: function(*given).relu_(), lambda *given: layer(*given).relu(), leaf(4, 3), leaf(3, 3))


def test_saved_tensors_obey_their_versions():
    x = leaf(3) * 1
    result = opscript.script(lambda x: x.sin())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_gradients_share_no_memory(script):
    x, y = leaf(3), leaf(3)
    function = script(lambda x, y: (x + y) * 2)
    for _ in range(3):
        function(x, y).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [6] * 3


def test_nothing_outlives_the_backward_pass(script):
    hidden = leaf(3) * 2
    result, alive = script(lambda x: x.sin() * x)(hidden).sum(), weakref.ref(hidden)
    del hidden
    result.backward()
    gc.collect()
    assert alive() is None
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()


def test_elementwise_work_is_done_again_and_not_saved():
    def gelu(x: Tensor, bias: Tensor):
        y = x + bias
        return 0.5 * y * (1 + (0.8 * (y + 0.04 * y * y * y)).tanh())

    x, bias = leaf(8, 4), leaf(4)
    result = opscript.script(gelu)(x, bias)
    assert [each.data_ptr() for each in result.grad_fn.saved_tensors] == [x.data_ptr(), bias.data_ptr()]


def test_explain_tells_how_gradients_are_found():
    function, x = opscript.script(lambda x: x.sin()), leaf(3)
    assert "gradients: " not in function.explain(x)
    function(x)
    assert "gradients: one compiled" in function.explain(x)


def test_second_derivatives_draw_the_same_numbers():
    def noisy(x: Tensor):
        return F.dropout(x, 0.5) ** 2

    x = leaf(64)
    result = opscript.script(noisy)(x)
    (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert_close(first, 2 * result / x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 8.0 * (result != 0).double())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient * ctx.saved_tensors[0], None


class Noise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * torch.rand_like(x)


@torch.no_grad()
def _norm(x: Tensor):
    return x.norm()


def test_custom_functions_and_decorators_are_honoured(script):
    def reversed_(x: Tensor):
        return Reverse.apply(x * 2, 3.0).sin() + x / _norm(x)

    same_gradients(script(reversed_), reversed_, leaf(5))
    with pytest.raises(RuntimeError, match="backward of Noise"):
        script(lambda x: Noise.apply(x) + x)(leaf(3)).sum().backward()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(9, 4, padding_idx=0), nn.Conv1d(4, 4, 3, 2, 1, groups=2)
        self.norm, self.recurrent, self.last = nn.BatchNorm1d(4), nn.GRU(4, 4), torch.zeros(())

    def forward(self, tokens: Tensor):
        x = self.norm(self.convolution(self.table(tokens).mT)).relu_()
        return {"states": self.recurrent(x.permute(2, 0, 1))[0], "tokens": tokens}


def test_a_module_trains_on_batches_of_any_size(script):
    torch.manual_seed(0)
    plain = Network().double()
    modules = [script(copy.deepcopy(plain)), plain]
    optimisers = [torch.optim.SGD(module.parameters(), 0.1, 0.9) for module in modules]
    for batch in (3, 3, 4, 5):
        tokens = torch.randint(9, (batch, 7))
        for module, optimiser in zip(modules, optimisers):
            optimiser.zero_grad()
            module(tokens)["states"].square().sum().backward()
            optimiser.step()
    assert_close(modules[0].state_dict(), plain.state_dict())
    assert not modules[0].norm.running_mean.requires_grad


def test_func_takes_torchs_tensors_and_can_be_differentiated():
    def energy(x: Tensor):
        return x.sin().prod()

    same_gradients(opscript.func.grad(energy), torch.func.grad(energy), leaf(3))
    x = leaf(3).detach()
    assert_close(opscript.func.vjp(energy, x)[1](x[0]), torch.func.vjp(energy, x)[1](x[0]))
