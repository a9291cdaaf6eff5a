"""Reductions, scans, sorting and statistics."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opscript
from opscript.ops import aten
from opscript.types import dtypes

inf, nan = math.inf, math.nan
BACKENDS = ["interpreter", "python", "native"]


def floats(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize(("shape", "dim"), [((2**20, 2), 0), ((2, 2**20), 1), ((1000, 2000), 1), ((3, 2**18, 2), 1)])
@pytest.mark.parametrize("order", "CF")
def test_sums_are_accurate_along_any_dimension(shape, dim, order):
    x = np.full(shape, 0.1, "float32", order)
    assert_allclose(aten.sum(x, dim), shape[dim] * float(x.flat[0]), rtol=4e-6)
    assert_allclose(aten.mean(x), 0.1, rtol=4e-6)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_float32(name):
    x = np.ones((8192, 2), dtypes.named(name))
    assert aten.sum(x, 0).dtype == x.dtype
    assert aten.sum(x, 0).tolist() == aten.cumsum(x, 0)[-1].tolist() == [8192, 8192]
    assert aten.mean(aten.mul(x, 64)) == 64


@pytest.mark.parametrize("shape", [(3, 4, 5), (500, 3, 4), (4, 300, 12), (131, 2, 40), (2, 3, 2100)])
def test_every_way_through_a_reduction_agrees_with_numpy(shape):
    whole = np.random.default_rng(0).integers(-9, 9, shape)
    subsets = [dims for count in (1, 2, 3) for dims in itertools.combinations(range(3), count)]
    layouts = [whole, whole.astype("float32"), whole.astype("float64").T, whole.astype("float32")[::-1, :, ::2]]
    for x, dims, keep in itertools.product(layouts, subsets, (False, True)):
        assert_array_equal(aten.sum(x, dims, keep), x.sum(dims, keepdims=keep), strict=True)
        assert_array_equal(aten.amin(x, dims, keep), x.min(dims, keepdims=keep), strict=True)
        assert_array_equal(aten.any(x > 7, dims, keep), (x > 7).any(dims, keepdims=keep), strict=True)
        assert_array_equal(aten.count_nonzero(x, dims), np.count_nonzero(x, dims))
        assert_array_equal(aten.cumsum(x, dims[0]), x.cumsum(dims[0]), strict=True)


def test_variance_is_not_spoilt_by_a_large_mean():
    assert aten.var(floats(1, 2, 3) + 1e6) == 1


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: aten.sum(np.full(3, 100, "int8")), 300),
        (lambda: aten.sum(floats(0.7, 0.7), dtype=dtypes.INT64), 0),
        (lambda: aten.sum(np.array(2.0), 0), 2),
        (lambda: aten.mean(np.zeros((0, 2)), 0), [nan, nan]),
        (lambda: aten.nanmean(floats(1, nan, 3)), 2),
        (lambda: aten.var(floats(1, 3), 0, 0), 1),
        (lambda: aten.var(floats(1)), nan),
        (lambda: aten.any(np.eye(2), []), [[True, False], [False, True]]),
        (lambda: aten.max(floats(1, nan, 3, nan), 0), [nan, 1]),
        (lambda: aten.min(floats(2, 1, 1), 0), [1, 1]),
        (lambda: aten.softmax(floats(1000, 1000, -inf), 0), [0.5, 0.5, 0]),
        (lambda: aten._safe_softmax(floats(-inf, -inf), 0), [0, 0]),
        (lambda: aten.logsumexp(floats([-inf, -inf], [inf, 1], [1000, -inf]), 1), [-inf, inf, 1000]),
        (lambda: aten.linalg_vector_norm(floats(3, -4), -inf), 3),
        (lambda: aten.cummax(floats(1, 1, nan, 5), 0), [[1, 1, nan, nan], [0, 1, 2, 2]]),
        (lambda: aten.diff(np.array([1, 4, 9, 16]), 2), [2, 2]),
        (lambda: aten.trapezoid(floats(1, 3, 3), floats(0, 1, 3)), 8),
        (lambda: aten.gradient(floats(0, 1, 9), spacing=[floats(0, 1, 3)], edge_order=2), [[0, 2, 6]]),
        (lambda: aten.sort(floats(1, nan, 1, 2), descending=True), [[nan, 2, 1, 1], [1, 3, 0, 2]]),
        (lambda: aten.median(floats(4, 1, 3, 2), 0), [2, 3]),
        (lambda: aten.median(floats(4, nan, 3), 0), [nan, 1]),
        (lambda: aten.nanmedian(floats(4, nan, 3)), 3),
        (lambda: aten.mode(np.array([3, 1, 3, 1, 2])), [1, 3]),
        (lambda: aten.quantile(floats(0, 4, 8), floats(0.25, 1)), [2, 8]),
        (lambda: aten.nanquantile(floats(0, nan, 8), 0.5, interpolation="higher"), 8),
        (lambda: aten.searchsorted(floats([1, 2, 2], [5, 6, 7]), floats([2], [2]), right=True), [[3], [0]]),
        (lambda: aten.bucketize(1.5, np.array([1, 2])), 1),
        (lambda: aten.histc(floats(0, 1, 2, 4, 9), 2, 0, 4), [2, 2]),
        (lambda: aten.unique_consecutive(np.array([1, 1, 2, 1]), False, True)[::2], [[1, 2, 1], [2, 1, 1]]),
        (lambda: aten.cov(floats([0, 1, 2], [2, 1, 0])), [[1, -1], [-1, 1]]),
    ],
)
def test_values(call, expected):
    assert_array_equal(call(), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: aten.sum(np.ones(2), 1), IndexError, "out of range"),
        (lambda: aten.sum(np.ones(2), [0, -1]), RuntimeError, "twice"),
        (lambda: aten.mean(np.ones(2, int)), RuntimeError, "floating-point"),
        (lambda: aten.max(np.ones(0)), RuntimeError, "empty"),
        (lambda: aten.max(np.ones(0), 0), IndexError, "empty"),
        (lambda: aten.topk(np.ones(2), 3), RuntimeError, "3 of 2"),
        (lambda: aten.sort(np.ones(2, complex)), RuntimeError, "no order"),
        (lambda: aten.bincount(np.array([-1])), RuntimeError, "negative"),
        (lambda: aten.quantile(np.ones(2), 1.5), RuntimeError, "between 0 and 1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "uint32"])
@pytest.mark.parametrize("length", [9, 900])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_with_nan_largest(dtype, length, descending):
    pool = [-inf, -1, -0.0, 0.0, 2, inf, nan, -nan] if "float" in dtype else [-1, 0, 7, 2**40]
    x = np.random.default_rng(1).choice(pool, length).astype(dtype)
    keys = [(each != each, each if each == each else 0) for each in x.tolist()]
    expected = sorted(range(length), key=keys.__getitem__, reverse=descending)
    assert aten.sort(x, 0, descending).indices.tolist() == expected
    values, indices = aten.topk(np.stack([x, x], 1), 4, 0, descending)
    assert indices[:, 1].tolist() == expected[:4]
    assert_array_equal(values[:, 0], x[expected[:4]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_flags_of_unique_decide_the_type_of_its_result(backend):
    source = """
def f(x):
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    return x.unique(return_counts=False) + values, inverse, counts
"""
    results = opscript.CompilationUnit(source, backend=backend).f(np.array([5, 2, 5]))
    assert [each.tolist() for each in results] == [[4, 10], [1, 0, 1], [1, 2]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_scripted_reductions_of_nothing(backend):
    source = "def f(x):\n    return x.softmax(1), x.logsumexp(1), x.mean(1), x.all(1)"
    f = opscript.CompilationUnit(source, backend=backend).f
    assert f(floats([0, 0]))[0].tolist() == [[0.5, 0.5]]
    softmax, *others = f(np.zeros((1, 0), "float32"))
    assert softmax.shape == (1, 0)
    assert_array_equal(others, [[-inf], [nan], [True]])


@pytest.mark.parametrize(
    ("call", "given", "expected"),
    [
        ("x.sum()", "Float(...)", "Float()"),
        ("x.sum(1)", "Bool(...)", "Long(...)"),
        ("x.mean()", "Half(...)", "Half()"),
        ("x.std()", "ComplexFloat(...)", "Float()"),
        ("x.argmax()", "Tensor", "Long()"),
        ("x.any()", "Float(...)", "Bool()"),
        ("x.norm()", "Float(...)", "Float()"),
        ("x.softmax(0)", "Float(n, 3)", "Float(n, 3)"),
        ("x.logsumexp(0)", "Long(n, m)", "Float(m)"),
        ("x.var(0, keepdim=True)", "Float(n, m)", "Float(1, m)"),
        ("x.topk(2).indices", "Float(n, 5)", "Long(n, 2)"),
        ("x.diff()", "Float(n, 5)", "Float(n, 4)"),
        ("x > 0", "Tensor", "Bool(...)"),
    ],
)
def test_shapes(call, given, expected):
    graph = opscript.CompilationUnit(f"def f(x):\n    return {call}").f.graph
    assert str(opscript.jit.infer_shapes(graph, [given]).outputs[0].type) == expected


def test_a_complex_logcumsumexp_takes_the_branches_of_a_sum_in_order():
    terms = np.random.default_rng(0).uniform(-9, 9, (40, 3, 2)).view(complex)[..., 0]
    assert_allclose(aten.logcumsumexp(terms, 0), list(itertools.accumulate(terms, aten.logaddexp)))
