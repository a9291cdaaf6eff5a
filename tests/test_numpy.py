"""Scripts of NumPy's arrays, held against NumPy itself."""

import collections
import functools
import inspect
import io
import pickle
import re

import numpy as np
import pytest
import random_numpy

import opscript
from opscript import CompilationUnit, ScriptError, Tensor
from opscript.jit.runtime.function import BACKENDS
from opscript.ops.core.registry import get_overloads, names_in
from opscript.platforms import HAS_NATIVE_CODE

_rng = np.random.default_rng(0)
VALUES = {
    "a": _rng.standard_normal((4, 6)),
    "b": _rng.standard_normal((4, 6)).astype("float32"),
    "c": _rng.standard_normal((2, 3, 4)),
    "s": _rng.standard_normal((4, 4)) + 4 * np.eye(4),
    "v": _rng.standard_normal(6),
    "g": np.array([1.5, np.nan, -2.5, np.inf, 0.5, -0.0]),
    "z": _rng.standard_normal(6) + 1j * _rng.standard_normal(6),
    "i": np.array([3, -1, 0, 2, 2, 1]),
    "u": np.array([250, 3, 128, 0, 77, 255], "uint8"),
    "m": _rng.random((4, 6)) > 0.5,
    "e": np.float32(1.5),
    "o": np.array(2.0),
    "n": 3,
    "t": 0.25,
}

# The bodies of functions, with `;` between statements and `|` for a new line. The last is what they return.
NATIVE = """
a.std(), b.var(0, ddof=1), a.max(0), i.repeat(2), i / 3, a.size, a.shape, a.dtype == np.float64
u + 10, u * t, b * t + n, b + v[0], e * n, e + v, i // 0, i % 0, -u, m + m, u < 300, u > -n
a[1, 2], a[::-1], a[::-2, 4:0:-1], c[0, :, [0, 3]], c[[0, 1], :, [1, 2]], a[m], a[None, ..., 1], a[i[0]]
x = v[0]; v[0] = 5; x += 1; v[1], v[2] = v[2], v[1]; x
a[:, ::-1] += a; b += a; v[i] += 1; a[m] = a[m] * 2; np.add.at(v, i, 1.0); a
np.sign(g), np.fmax(g, 0), np.maximum(g, 0), np.nan_to_num(g), np.round(g), g % -2, np.abs(g) ** 1.5, np.sort(g)
np.max(g), np.argmax(g), np.median(g), np.median(v), np.median(a[:3], axis=0), np.nanmean(g[:3])
np.searchsorted(np.sort(g), g), np.searchsorted(np.sort(g), g, side='right'), np.bincount(u), np.histogram(v, n)
a[m].mean(), b[m].sum(), i[i > 0].mean(), v[i].sum(), a[1].mean(), np.count_nonzero(m, axis=0)
np.linalg.inv(s), np.linalg.det(s), np.linalg.solve(s, s[0]), np.linalg.cholesky(s @ s.T), np.linalg.norm(a, 1, 1)
np.cov(a), np.corrcoef(a), np.cross(v[:3], v[3:]), np.convolve(v, v[:4], 'same'), np.einsum('ij,j', a, v)
np.arange(n), np.arange(0, 1, t), np.linspace(0, t, 4), np.eye(n, k=1), np.array([[1, t], [e, v[0]]])
np.finfo(b.dtype).eps, np.iinfo(u.dtype).max, np.float32(t), b.dtype.type(n), np.result_type(b, t) == b.dtype
max(v[0], v[1]), min(0, v[0], i[0]), sum(v), round(v[0]), int(v[0]), isinstance(v[0], float), math.sqrt(i[0])
y = np.full_like(a.T, t); total = sum(a); np.add.at(total, i, 1); np.hstack([y, y]), total
np.concatenate([np.full_like(a, t), np.zeros_like(a)])
for k in range(6):|  v[k] = np.where(g[k] > 0, v[k], t) * 2; np.cbrt(g), np.cbrt(i**3) == i
np.array([k * k for k in range(i[0])]), np.mean([k * t for k in range(i[0])])
y = a * 2; y.shape = (2, 12); y
y = np.empty(4); for k in range(4):|  total = 0|  for j in range(k):|    total += b[k, j]|  y[k] = total; y
for _ in range(n):|  last = v * 2|  v += 1; last
peaks: list[float] = []; for x in a.flat:|  if x > 0:|    peaks.append(x); np.array(peaks), peaks
for (k, j), x in np.ndenumerate(a):|  b[k, j] = x * j; for k, x in enumerate(v):|  v[k - 3] = x + 1; v
""".strip().splitlines()
OTHERS = """
u + 300
u + -n
i ** -1
i[:0] ** -i[:1]
i += t; i
m - m
a + v[:4]
a[4]
a[i * 2]
a[m] = a[~m][:1].repeat(2); a
i[0] = g[1]; i
u[0] = 100 * n; u
np.max(v[: n - 3])
bool(v > 0)
x, y = v; x
a.sum(axis=2)
np.linalg.inv(np.zeros((n, n)))
np.concatenate([b, b], dtype=np.float64), np.stack([i, i], dtype=np.float64), np.vstack([b, b], dtype=np.float64)
b.std(dtype=np.float64), b.var(0, dtype=float), np.nanmean(b, dtype=np.float64), np.hstack([i, i], dtype=float)
np.einsum('ij,ij->i', b, b, dtype=np.float64), np.add.reduce(b, dtype=np.float64), np.add.accumulate(u, dtype=float)
np.hstack([v[k] for k in range(i[0])]), np.vstack([v[k] for k in range(i[0])])
o += 1; o, o + 1, np.where(e > 0, 1, 2), np.asarray(e), a[0, 0, ...], v[:1].reshape(())
np.linalg.slogdet(s), np.linalg.eigh(s + s.T).eigenvalues, np.linalg.svd(a, compute_uv=False), np.linalg.qr(s).R
np.unique(i, return_counts=True), np.unique_counts(i), np.isin(i, [2, 3]), np.quantile(a, t, axis=0), np.gradient(a)
np.fft.irfft(np.fft.rfft(v)), np.fft.fft2(c), np.fft.fft2(c, axes=None), z * z.conj() + 1j, 1j * v[0], abs(z)
np.multiply(a, 2, out=a, where=m); np.nan_to_num(g, copy=False); v.sort(); np.r_[v, 1], np.ogrid[:2, :n]
counts = {}; for k in i:|  counts[k] = counts.get(k, 0) + 1; counts[i[3]], len(set(i)), {2: 1}[i[3]], [0] * i[0]
with np.errstate(divide='ignore'):|  y = 1 / g; y, f'{v[0]:.2f}', v.tolist()[0], sorted(v)[0], 2 in i
r = np.random.default_rng(n); r.shuffle(v); r.normal(size=2), r.integers(5), r.random(), r.uniform(0, v * v)
np.random.seed(n); np.random.rand(2, n), np.random.randn(), np.random.randint(9), np.random.choice(v, 2)
""".strip().splitlines()


def program(line):
    arguments = {name: value for name, value in VALUES.items() if re.search(rf"(?<![\w.'\"]){name}\b(?!=[^=])", line)}
    kinds = (f"{name}: {type(x).__name__ if name in 'nt' else 'np.ndarray'}" for name, x in arguments.items())
    *statements, last = line.replace("|", "\n ").split("; ")
    body = "\n ".join([*statements, f"return {last}"])
    return f"import math\nimport numpy as np\ndef f({', '.join(kinds)}):\n {body}\n", arguments


@pytest.mark.parametrize("line", NATIVE + OTHERS)
def test_same_as_numpy(line):
    random_numpy.check_source(*program(line))


@pytest.mark.skipif(not HAS_NATIVE_CODE, reason="there is no native code here")
@pytest.mark.parametrize("line", NATIVE)
def test_is_native(line):
    source, arguments = program(line)
    report = CompilationUnit(source).f.explain(*random_numpy.copies(arguments).values())
    assert "  native  " in report and "  python  " not in report, report


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    random_numpy.check(seed)


@pytest.mark.parametrize("backend", BACKENDS)
def test_errors_keep_their_class_where_sizes_vary(backend):
    source = "import numpy as np\ndef f(a, b, m):\n a[m] = b\n return np.dot(a[1:], b)"
    f = CompilationUnit(source, backend=backend).f
    for size in (3, 4, 5):
        assert f(np.ones(size), np.ones(size - 1), np.arange(size) > 0) == size - 1
    for mask in (np.arange(5) > 1, np.arange(5) > -1):
        with pytest.raises(ValueError):
            f(np.ones(5), np.ones(4), mask)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return np.loadtxt('file')", "np.loadtxt cannot be called"),
        ("return np.sum(a, axes=0)", "did you mean 'axis'"),
        ("return a.meen()", "did you mean 'mean'"),
        ("return a.relu()", "to make it a tensor"),
        ("return a.tobytes()", "cannot use an ndarray's 'tobytes'"),
        ("return np.exp(t)", "takes arrays, not tensors"),
        ("a.shape = 3", "only of a new array with one name"),
        ("b = a + 1; c = b; b.shape = 3; return c", "only of a new array with one name"),
        ("with np.errstate(all='raise'): return a / 0", "can only ignore"),
    ],
)
def test_what_is_not_known_is_refused_at_its_line(body, message):
    with pytest.raises(ScriptError, match=f"(?s)<string>:3:.*{message}"):
        CompilationUnit(f"import numpy as np\ndef f(a: np.ndarray, t: Tensor):\n {body}")


@pytest.mark.parametrize("backend", BACKENDS)
def test_arrays_and_tensors_meet(backend):
    @opscript.script(backend=backend)
    def f(t: Tensor, a: np.ndarray):
        opscript.from_numpy(a).add_(1)
        return t.std(), t.numpy().std(), np.cumsum(a), opscript.from_numpy(a) / 2, t * a, opscript.exp(a).std()

    a = np.arange(3)
    unbiased, biased, sums, halves, product, spread = f(opscript.tensor([0.0, 1.0, 2.0]), a)
    assert a.tolist() == [1, 2, 3]
    assert [type(each) for each in (unbiased, halves, product)] == [Tensor] * 3
    assert (type(biased), type(sums), type(spread)) == (np.float32, np.ndarray, np.float32)
    assert (unbiased.item(), biased, spread) == pytest.approx((1, np.std([0, 1, 2]), np.exp(a).std()))
    assert halves.dtype == opscript.float32


WEIGHTS, SCALE = np.arange(3), np.float32(0.5)


def weighted(a: np.ndarray, rng: np.random.Generator) -> float:
    WEIGHTS[0] += 1
    return (a * WEIGHTS / 2).std() * SCALE + rng.random()


@pytest.mark.parametrize("backend", BACKENDS)
def test_globals_are_shared_and_a_generator_moves_on(backend):
    outcomes = []
    for function in (weighted, opscript.script(weighted, backend=backend)):
        WEIGHTS[0], rng = 0, np.random.default_rng(1)
        outcomes.append([function(np.ones(3), rng), function(np.ones(3), rng), WEIGHTS[0], rng.random()])
    random_numpy.assert_same(*outcomes)


@pytest.mark.parametrize("line", NATIVE + OTHERS)
def test_saving_and_pickling_keep_the_meaning(line):
    source, arguments = program(line)
    f, file = CompilationUnit(source, backend="python").f, io.BytesIO()
    opscript.save(f, file)
    file.seek(0)
    for copy in (opscript.load(file, backend="python"), pickle.loads(pickle.dumps(f))):
        random_numpy.assert_same(*(random_numpy.outcome(each, arguments) for each in (copy, f)))


def test_shapes_are_inferred():
    source = "import numpy as np\ndef f(a, v): return (a.T[::-1] @ v) / 2, np.concatenate([v, v]), a.sum()"
    graph = opscript.jit.infer_shapes(CompilationUnit(source).f.graph, ["Int(n, 3)", "Float(n)"])
    assert str(graph.outputs[0].type) == "(Double(3), Float(2*n), numpy.int64)"
    assert str(opscript.jit.parse_ir(str(graph))) == str(graph)
    total = opscript.jit.from_graph(graph)(np.ones((2, 3), np.int32), np.ones(2, np.float32))[2]
    assert (type(total), total) == (np.int64, 6)


def test_the_contract_keeps_a_write_through_a_negative_step():
    f = CompilationUnit("import numpy as np\ndef f(a):\n b = np.exp(a)\n b[::-1][0] = 5\n return b, a[::-2] * 1").f
    lowered = opscript.jit.from_graph(opscript.jit.lower_to_contract(f.graph, ["Double(n)"]).graph, "interpreter")
    assert [each.tolist() for each in lowered(np.zeros(3))] == [[1, 1, 5], [0, 0]]
    assert "aten.flip" in opscript.jit.to_mlir(f.graph, ["Double(n)"])


def test_optional_arguments_have_the_names_and_places_of_numpys():
    checked = 0
    for operator in (get_overloads(f"numpy::{name}").operators[0] for name in names_in("numpy")):
        function = functools.reduce(lambda owner, name: getattr(owner, name, None), operator.path.split("."), np)
        if type(function) is type(np.sum) and inspect.isfunction(function.__wrapped__) and not operator.has_own_kernel:
            theirs = list(inspect.signature(function).parameters)
            for position, argument in enumerate(operator.schema.arguments):
                if argument.has_default and "kwargs" not in theirs:
                    assert argument.name in (theirs if argument.kwarg_only else theirs[position:][:1]), operator.text
                    checked += 1
    assert checked > 300


class Body:
    def __init__(self, place):
        self.place = place


Pair = collections.namedtuple("Pair", "first second")
TABLES, BODY = {"rows": [np.arange(4)], "more": []}, Body(np.arange(5))
SCALES = np.arange(3), np.float32(2)


def test_arrays_in_untyped_fields_and_in_global_containers_are_ndarrays():
    def f(pair: Pair, body: Body, dtype=np.float32):
        held = TABLES["rows"][0], BODY.place, SCALES[0], SCALES[1], pair.first, body.place
        return [(each / 3).std() for each in held], np.ones(2, dtype)

    for dtype in [(), (int,)]:
        arguments = Pair(np.arange(6), np.arange(2)), BODY, *dtype
        random_numpy.assert_same(opscript.script(f)(*arguments), f(*arguments))
