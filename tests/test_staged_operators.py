"""Operators whose NumPy kernel and whose decomposition are separate code: both agree, and the second is all native."""

import numpy as np
import pytest

import opscript

CALLS = [
    "F.one_hot(i, 9)",
    "F.embedding_bag(i[0], x, torch.tensor([0, 2, 2, 8]))",
    "F.embedding_bag(i[0], x, torch.tensor([0, 3]), mode='sum', per_sample_weights=x[0])",
    "F.fold(x.view(4, 16), [6, 6], 2, 1, 1, 2)",
    "F.group_norm(x.view(2, 4, 8), 2, x[0, :4], x[1, :4])",
    "torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5]), right=True)",
    "torch.searchsorted(i.cumsum(1), i * 3, out_int32=True)",
    "torch.isin(i, i[0, :3], invert=True)",
    "torch.linspace(-1, 2, x.size(0)) + torch.logspace(0, 1, x.size(0)) + x",
    "x.index_fill(1, i[0, :3] - 4, 7)",
    "x.scatter_reduce(1, i, x, 'mean', include_self=False)",
    "i.scatter_reduce(0, i, i - 4, 'mean')",
    "x.masked_scatter(i[0] > 3, x.t())",
]


def scripted(call, backend="native"):
    return opscript.CompilationUnit(
        f"def f(x, i): return {call.replace('F.', 'torch.nn.functional.')}", backend=backend
    ).f


@pytest.fixture
def arguments():
    random = np.random.default_rng(0)
    return random.standard_normal((8, 8), "float32"), random.integers(8, size=(8, 8))


@pytest.mark.parametrize("call", CALLS)
def test_native_code_gives_what_the_kernel_does(call, arguments):
    assert "  python" not in scripted(call).explain(*arguments)
    expected = scripted(call, "interpreter")(*arguments)
    np.testing.assert_allclose(scripted(call)(*arguments), expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "call", ["F.one_hot(i, 3)", "F.embedding_bag(i[0], x, torch.tensor([0, 5, 2]))", "x.masked_scatter(i >= 0, x[0])"]
)
def test_bad_values_are_still_refused(call, arguments):
    with pytest.raises(RuntimeError):
        scripted(call)(*arguments)
