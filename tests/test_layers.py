"""Products, convolution, pooling, normalisation, attention, recurrence and losses, against their definitions."""

import numpy as np
import pytest

import opscript
from opscript import jit
from opscript.ops import aten, functional


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape)


@pytest.fixture(params=["interpreter", "python", "native"])
def run(request):
    def scripted(call, **inputs):
        source = f"def f({', '.join(inputs)}):\n    return {call.replace('F.', 'torch.nn.functional.')}"
        return opscript.CompilationUnit(source, backend=request.param).f(*inputs.values())

    return scripted


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11, strict=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bki", [(2, 3, 4), (2, 4, 5)]),
        ("ii", [(3, 3)]),
        ("...a,ba,c...", [(2, 1, 3), (4, 3), (5, 2, 6)]),
        ("ij,ij->i", [(1, 3), (4, 3)]),
        ("i,j", [(2,), (3,)]),
    ],
)
def test_einsum(run, normal, equation, shapes):
    operands = {f"x{at}": normal(*shape) for at, shape in enumerate(shapes)}
    close(
        run(f"torch.einsum('{equation}', {', '.join(operands)})", **operands), np.einsum(equation, *operands.values())
    )


def test_a_zero_beta_ignores_nans(run):
    got = run("torch.addmm(c, a, a, beta=0, alpha=2)", c=np.full(2, np.nan), a=np.ones((2, 2)))
    close(got, np.full((2, 2), 4.0))


def test_grouped_convolution(run, normal):
    x, weight, bias = normal(2, 4, 9), normal(6, 2, 3), normal(6)
    padded, want = np.pad(x, [(0, 0), (0, 0), (1, 1)]), np.empty((2, 6, 4))
    for image, channel, at in np.ndindex(want.shape):
        window = padded[image, channel // 3 * 2 :, 2 * at :: 2][:2, :3]
        want[image, channel, at] = (window * weight[channel]).sum() + bias[channel]
    close(run("F.conv1d(x, w, b, stride=2, padding=1, dilation=2, groups=2)", x=x, w=weight, b=bias), want)


def test_transposed_convolution_is_the_adjoint(run, normal):
    x, weight, y = normal(2, 4, 8, 7), normal(6, 2, 3, 2), normal(2, 6, 4, 3)
    forward = run("F.conv2d(x, w, None, (2, 3), 1, (1, 2), 2)", x=x, w=weight)
    backward = run("F.conv_transpose2d(y, w, None, (2, 3), 1, (1, 0), 2, (1, 2))", y=y, w=weight)
    close(np.vdot(forward, y), np.vdot(x, backward))


@pytest.mark.parametrize(
    ("call", "want"),
    [
        ("F.max_pool1d(x, 2, ceil_mode=True)", [4, 4, 5]),
        ("F.max_pool1d(x, 3, 1, 1, return_indices=True)[1].double()", [1, 1, 1, 4, 4]),
        ("F.avg_pool1d(x, 2, 2, 1, count_include_pad=False)", [1, 4, 3.5]),
        ("F.avg_pool1d(x, 2, 2, 1)", [0.5, 4, 3.5]),
        ("F.adaptive_avg_pool1d(x, 2)", [3, 11 / 3]),
        ("F.pad(x, (2, -1), 'reflect')", [4, 4, 1, 4, 4, 2]),
        ("F.pad(x, (1, 2), 'circular')", [5, 1, 4, 4, 2, 5, 1, 4]),
        ("F.pad(x, (0, 2), 'replicate')", [1, 4, 4, 2, 5, 5, 5]),
        ("F.interpolate(x, 3)", [1, 4, 2]),
        ("F.interpolate(x, 9, mode='linear', align_corners=True)", [1, 2.5, 4, 4, 4, 3, 2, 3.5, 5]),
    ],
)
def test_along_one_dimension(run, call, want):
    close(run(call, x=np.array([[[1.0, 4, 4, 2, 5]]])), np.array([[want]], float))


def test_an_identity_grid_samples_the_image(run, normal):
    x = normal(1, 2, 3, 4)
    close(run("F.grid_sample(x, F.affine_grid(theta, [1, 2, 3, 4]))", x=x, theta=np.eye(2, 3)[None]), x)


def test_normalisations_agree(run, normal):
    x = normal(2, 3, 5)
    want = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    for got in run("F.layer_norm(x, [5]), F.group_norm(x, 3), F.instance_norm(x)", x=x):
        close(got, want)


def test_batch_norm_writes_its_statistics_even_if_its_result_is_unused(run, normal):
    x, mean, var = normal(6, 2), np.zeros(2), np.ones(2)
    run("F.batch_norm(x, mean, var, training=True, momentum=0.5).dim()", x=x, mean=mean, var=var)
    close(mean, x.mean(0) / 2)
    close(var, (1 + x.var(0, ddof=1)) / 2)


def test_flags_decide_what_is_written(run):
    x = np.array([-1.0, 2])
    assert run("F.dropout(x, training=False)", x=x) is x
    close(run("F.relu(x, inplace=False)", x=x), np.array([0.0, 2]))
    assert x[0] == -1
    assert run("F.relu(x, inplace=True)", x=x) is x
    assert x[0] == 0


def test_dropout_keeps_the_mean():
    opscript.manual_seed(0)
    kept = functional.dropout(np.ones(20_000), 0.75)
    assert set(kept) == {0, 4}
    assert kept.mean() == pytest.approx(1, abs=0.05)


def test_attention_gives_zeros_for_a_query_that_sees_nothing(run, normal):
    q, k, v, mask = normal(3, 4), normal(3, 4), normal(3, 2), np.tri(3, k=-1, dtype=bool)
    weights = np.exp(q @ k.T / 2) * mask
    want = weights @ v / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    close(run("F.scaled_dot_product_attention(q, k, v, mask)", q=q, k=k, v=v, mask=mask), want)


def test_lstm(run, normal):
    x, h, c, w, u = normal(50, 2, 3), normal(1, 2, 4), normal(1, 2, 4), normal(16, 3), normal(16, 4)
    got = run("torch.lstm(x, (h, c), [w, u], False, 1, 0.0, False, False, False)", x=x, h=h, c=c, w=w, u=u)
    for time, row in enumerate(x):
        admit, keep, news, show = np.split(row @ w.T + h @ u.T, 4, -1)
        c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(news)
        h = sigmoid(show) * np.tanh(c)
        close(got[0][time], h[0])
    close(got[2], c)


def test_cross_entropy_skips_the_ignored_class(run, normal):
    x, weight = normal(3, 4), np.arange(1.0, 5)
    logs = x - np.log(np.exp(x).sum(1, keepdims=True))
    got = run("F.cross_entropy(x, t, w)", x=x, t=np.array([2, -100, 0]), w=weight)
    close(got, np.array(-(3 * logs[0, 2] + logs[2, 0]) / 4))


def test_ctc_sums_over_alignments():
    logs = np.log(np.array([[0.6, 0.4], [0.3, 0.7]]))
    close(aten.ctc_loss(logs, np.array([1]), [2], [1]), np.array(-np.log(1 - 0.6 * 0.3)))


def test_an_empty_bag_is_zero(run):
    got = run("F.embedding_bag(i, w, at)", i=np.array([0, 2, 1]), w=np.eye(3), at=np.array([0, 2, 2]))
    close(got, np.array([[0.5, 0, 0.5], [0, 0, 0], [0, 1, 0]]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("x @ x", RuntimeError, "cannot be multiplied"),
        ("F.linear(x, x[0].float())", RuntimeError, "one dtype"),
        ("F.conv1d(x, x[:, :2])", RuntimeError, "does not fit an input"),
        ("F.max_pool1d(x, 5)", RuntimeError, "does not fit in size"),
        ("F.layer_norm(x, [3])", RuntimeError, "normalized_shape"),
        ("F.pad(x, (4, 0), 'reflect')", RuntimeError, "reflecting 4"),
        ("F.interpolate(x)", ValueError, "either size or scale_factor"),
        ("F.mse_loss(x, x, reduction='all')", ValueError, "reduction must be"),
        ("F.nll_loss(x[0], torch.tensor([0, 4, 1]))", IndexError, "range"),
        ("torch.einsum('ij->k', x[0])", RuntimeError, "no operand has"),
    ],
)
def test_bad_input(run, call, error, message):
    with pytest.raises(error, match=message):
        run(call, x=np.ones((2, 3, 4)))


def test_shapes_stay_symbolic():
    source = "def f(x, w):\n    return torch.max_pool2d(torch.conv2d(x, w, padding=1), 2).flatten(1)"
    typed = jit.infer_shapes(opscript.CompilationUnit(source).f.graph, ["Float(n, 3, 8, 8)", "Float(5, 3, 3, 3)"])
    assert str(typed.outputs[0].type) == "Float(n, 80)"
