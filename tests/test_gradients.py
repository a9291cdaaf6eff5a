"""Gradients with no torch, against finite differences."""

import math
import pickle
import random
import runpy
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import opscript
from opscript import Tensor, func, nn
from opscript.jit.runtime.gradients.recording import GraphTape

BACKENDS = ("interpreter", "python", "native")
RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((4, 3)), RANDOM.standard_normal((3, 3)) / 2


def differences(function, arguments, position, step=1e-6):
    found = np.zeros_like(arguments[position])
    for index in np.ndindex(found.shape):
        for direction in (1, 1j) if found.dtype.kind == "c" else (1,):
            for sign in (1, -1):
                moved = [np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
                moved[position][index] += sign * direction * step
                found[index] += sign * direction * float(function(*moved)) / (2 * step)
    return found


def check(function, *arguments, backends=BACKENDS):
    plain = opscript.script(function, backend="python")
    argnums = tuple(at for at, each in enumerate(arguments) if isinstance(each, np.ndarray))
    want = [differences(plain, arguments, at) for at in argnums]
    for backend in backends:
        given = [np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
        got = func.grad(opscript.script(function, backend=backend), argnums)(*given)
        for mine, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6, err_msg=backend)


@pytest.fixture
def no_tape(monkeypatch):
    monkeypatch.delattr(GraphTape, "run")


def recurrence(x: Tensor, w: Tensor):
    h, out = opscript.zeros_like(x[0]), opscript.zeros_like(x)
    for t in range(x.size(0)):
        h = (x[t] + h @ w).tanh()
        out[t] = h if h.sum() > 0 else h * h
    return (out * x).sum()


def until_small(x: Tensor, w: Tensor):
    steps = [x]
    while steps[-1].norm() > 0.3:
        steps.append(0.5 * (steps[-1] @ w).sin())
    steps[0] = steps[0] * steps[-1]
    return opscript.stack(steps, 1).square().sum() + opscript.cat(steps, 1).cos().sum()


def leaves_early(x: Tensor, w: Tensor):
    for step in range(1_000_000):
        if step == 1:
            continue
        x = (x @ w).sin()
        if x.abs().max() < 0.2:
            break
        if step > 20:
            return x.sum()
    return x.exp().sum()


def nested(x: Tensor, w: Tensor):
    total = x.new_zeros(())
    for i in range(4):
        for j in range(i % 4):
            total = (total + x[i, j] * w[j, j]).sin()
            while total > 0.1:
                total = total * w[0, 0].sigmoid()
    return total


def grows(x: Tensor, w: Tensor):
    while x.size(0) < 7:
        x = opscript.cat([x, (x[-1:] @ w).tanh()])
    return x.square().sum()


def writes(x: Tensor, w: Tensor):
    y = x @ w
    row = y[1]
    y[:, 1].mul_(x[:, 0])
    y[1:] += y[:1].clone()
    y.t()[0].sin_()
    y[y > 0.5] = 0.0
    y.index_add_(0, opscript.tensor([0, 0]), w[:2])
    x.mul_(y)
    return (row * x).sum()


def from_zero(x: Tensor, w: Tensor):
    total = 0
    for i in range(40):
        total += (x[i % 4] @ w * i).sin().sum() / 40
    return total


def masks(x: Tensor, w: Tensor):
    chosen = x[x > 0]
    return (chosen.cumsum(0) * chosen).sum() * w.max(1).values.prod()


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


def _both(x: Tensor, w: Tensor) -> Pair:
    if x.sum() > 0:
        return Pair(x @ w, x)
    return Pair(x.exp(), x @ w)


def containers(x: Tensor, w: Tensor):
    named = {"pair": _both(x, w).first}
    named["other"] = _both(-x, w).second
    both = OrderedDict()
    for name, value in named.items():
        both[name] = value.sin()
    return sum([each.sum() for each in both.values()]) + sum(
        [part.square().sum() for part in (named["pair"] * named["other"]).unbind()]
    )


def complex_numbers(x: Tensor, w: Tensor):
    z = opscript.complex(x, x @ w)
    return (opscript.fft.fft(z.exp() * z.conj()) / (z + 3j)).abs().sum() + z.angle().sum() + z.sgn().real.sum()


def in_numpy(x: np.ndarray, w: np.ndarray):
    y = np.tanh(x @ w)
    for i in range(len(y)):
        y[i, 0] = y[i, 1] * np.linalg.norm(x[i])
    return np.sum(y**2) + np.where(y > 0, y, x).std()


@pytest.mark.parametrize(
    "function",
    [
        recurrence,
        until_small,
        leaves_early,
        nested,
        grows,
        writes,
        from_zero,
        masks,
        containers,
        complex_numbers,
        in_numpy,
    ],
)
def test_the_pass_and_the_tape_agree_with_differences(function, monkeypatch):
    check(function, X, W, backends=BACKENDS[:1])
    monkeypatch.delattr(GraphTape, "run")
    check(function, X, W, backends=BACKENDS[1:])


class Accumulator:
    def __init__(self, start: Tensor):
        self.total = start

    def add(self, x: Tensor):
        self.total = self.total * x.sum()


def objects(x: Tensor, w: Tensor):
    accumulator = Accumulator(w)
    for row in x:
        accumulator.add(row)
    return accumulator.total.sin().sum()


def _power(w: Tensor, count: int) -> Tensor:
    return w if count == 1 else w @ _power(w, count - 1)


def recursion(x: Tensor, w: Tensor):
    try:
        x = x @ x
    except RuntimeError:
        x = x @ _power(w, 3)
    return x.sin().sum()


def aliases(x: Tensor, w: Tensor):
    first, second = x * 2, x @ w
    either = first if x.sum() > 0 else second
    either.reshape(-1)[2:5] *= w[0]
    items = [first, second]
    items.pop().exp_()
    return (first * second).sum()


def over_rows(x: np.ndarray, w: np.ndarray):
    best, seen = x[0, 0], {}
    for at, (row, other) in enumerate(zip(x, w)):
        for value in row:
            best = max(best, value * other[0]) if float(value) > -1 else best
        seen[at] = best
    return best * sum(list(seen.values())) + sum(w[0])


@pytest.mark.parametrize("function", [objects, recursion, aliases, over_rows])
def test_what_types_do_not_show_is_recorded(function):
    check(function, X, W, backends=["native"])


_STATEMENTS = (
    "{a} = ({b} * {c}).sin()",
    "{a} = ({b} @ w).tanh() + {c}[{i}]",
    "{a} = {b}.softmax(1) * {c}.mean(0)",
    "{a} = {b}.clone()\n{a}[{i}] = {c}[{j}].cos()",
    "{a}[:, {j}].mul_({b}[:, {i}].sigmoid())",
    "{a} += {b}.flip(0).atan()",
    "{a}[{i}, {j}] = ({b}[{j}, {i}] * w[{i}, {j}]).tanh()",
    "{a} = {b}",
    "kept.append({b}.cos())",
    "{a} = kept[-1] * {b}.sigmoid()",
)
_HEADERS = ("if {a}[{i}, {j}] > 0.1:", "for _ in range({i} + 1):", "for _ in range(count):", "while count > len(kept):")


def _random_block(draw, depth, in_loop):
    for _ in range(draw.randint(2, 3)):
        names = {name: draw.choice("pqr") for name in "abc"} | {name: draw.randrange(3) for name in "ij"}
        if depth and draw.random() < 0.5:
            yield (header := draw.choice(_HEADERS).format(**names))
            first = ["kept.append(q.sin())"] if header.startswith("while") else []
            inner = _random_block(draw, depth - 1, in_loop or not header.startswith("if"))
            yield from ("    " + line for line in (*first, *inner))
        elif in_loop and draw.random() < 0.2:
            yield f"if {names['a']}.sum() > 1: {draw.choice(['break', 'continue', 'return p.sin().sum()'])}"
        else:
            yield from draw.choice(_STATEMENTS).format(**names).splitlines()


def random_program(seed):
    lines = ["p, q, r, kept = x * 1, x.cos(), x @ w, [x.sin()]", *_random_block(random.Random(seed), 2, False)]
    lines.append("return (p * q).sum() + r.sin().sum() + torch.stack(kept).square().sum()")
    source = "def f(x, w, count: int):\n" + "".join(f"    {line}\n" for line in lines)
    return source + "def slope(x, w, count: int):\n    return torch.func.grad(f)(x, w, count).sin().sum()\n"


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    unit = opscript.CompilationUnit(random_program(seed))
    check(unit.f, X, W, 3, backends=BACKENDS[: 3 if seed % 6 == 0 else 2])


@pytest.mark.parametrize("seed", range(100, 106))
def test_second_derivatives_of_random_programs(seed):
    check(opscript.CompilationUnit(random_program(seed)).slope, X[:3], W, 3, backends=BACKENDS[:2])


def test_sizes_and_numbers_may_vary(no_tape):
    def total(x: Tensor, dim: int, scale: float):
        return (x.cumsum(dim) * scale).square().sum()

    gradient = func.grad(opscript.script(total, backend="python"))
    for rows in range(1, 40):
        x, dim, scale = RANDOM.standard_normal((rows, 2)), rows % 2, rows / 7
        want = np.flip(np.flip(2 * scale**2 * x.cumsum(dim), dim).cumsum(dim), dim)
        np.testing.assert_allclose(gradient(x, dim, scale), want)


@opscript.no_grad()
def _size(x: Tensor):
    return x.abs().max()


def stopped(x: Tensor, keep: bool):
    y = x * 1
    with opscript.no_grad():
        y *= 2
        with opscript.enable_grad():
            square = x * x
    with opscript.set_grad_enabled(keep):
        cube = x**3
    cut = x.exp()
    cut.detach_()
    return (y + square + cube + cut + x.detach() * x + x * _size(x)).sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("keep", [False, True])
def test_modes_stop_gradients(backend, keep, tmp_path):
    opscript.save(opscript.script(stopped), tmp_path / "f")
    for function in (stopped, opscript.load(tmp_path / "f")):
        got = func.grad(opscript.script(function, backend=backend))(X, keep)
        np.testing.assert_allclose(got, 1 + 2 * X + 3 * X**2 * keep + X + np.abs(X).max())


def test_containers_come_back_as_they_went_in(no_tape):
    def loss(parameters, pair: Pair, x):
        return (x @ parameters["w"] * parameters["unused"].size(0)).sum() + pair.first.sum(), pair.second * 2

    parameters = {"w": W, "unused": X}
    (of_parameters, of_pair), (value, aux) = func.grad_and_value(loss, (0, 1), True)(parameters, Pair(X, W), X)
    assert list(of_parameters) == ["w", "unused"] and not of_parameters["unused"].any()
    assert type(of_pair) is Pair and (of_pair.first == 1).all() and (aux == 2 * W).all()
    np.testing.assert_allclose(value, 4 * (X @ W).sum() + X.sum())


@pytest.mark.parametrize("backend", BACKENDS)
def test_vjp_keeps_what_it_needs(backend):
    def pair(x: Tensor, y: Tensor):
        return (x * y).exp(), x

    x = X.copy()
    (result, _), pull = func.vjp(opscript.script(pair, backend=backend), x, x)
    x[:] = result[:] = 0
    for _ in range(2):
        np.testing.assert_allclose(pull((np.ones_like(X), X)), [X * np.exp(X * X) + X, X * np.exp(X * X)])
    with pytest.raises(RuntimeError, match=r"shape \[3, 3\] does not fit"):
        pull((W, X))


def _doubles_between_reads(x: Tensor, written: Tensor, read: Tensor):
    before = (read.exp() * x).sum()
    written.mul_(2)
    return before + (read * x).sum()


def test_a_write_that_reaches_another_argument():
    def inside(x: Tensor, both: Tensor):
        return func.grad(_doubles_between_reads)(x, both, both[:])

    for gradient in (
        lambda x, both: func.grad(_doubles_between_reads)(x, both, both[:]),
        lambda x, both: func.vjp(_doubles_between_reads, x, both, both[:])[1](1.0)[0],
        opscript.script(inside),
    ):
        np.testing.assert_allclose(gradient(np.ones(3), both := np.ones(3)), np.full(3, np.e + 2))
        assert both.tolist() == [2, 2, 2]


def _loss(w: Tensor, x: Tensor, y: Tensor):
    return (x @ w - y).square().mean()


def descend(x: Tensor, y: Tensor, steps: int):
    w = x.new_zeros(x.size(1))
    for _ in range(steps):
        w -= 0.2 * func.grad(_loss)(w, x, y)
    return w


def test_a_descent_is_one_native_loop_that_can_be_saved(tmp_path):
    x = RANDOM.standard_normal((40, 3))
    opscript.save(scripted := opscript.script(descend), tmp_path / "f")
    for function in (scripted, opscript.load(tmp_path / "f"), pickle.loads(pickle.dumps(scripted))):
        np.testing.assert_allclose(function(x, x @ [1, 2, 3], 300), [1, 2, 3], atol=1e-6)
    assert "python " not in scripted.explain(x, x[:, 0].copy(), 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_closures_and_vjp_in_a_script(backend):
    def inner(x: Tensor):
        result, pull = func.vjp(lambda a: a.sin() * x, x)
        return (func.grad(lambda a: (a * x).square().sum())(x) + pull(result)[0]).sum()

    check(inner, X, backends=[backend])
    np.testing.assert_allclose(func.grad(func.grad(func.grad(lambda x: x.sin())))(np.array(0.5)), -np.cos(0.5))


def test_a_module_has_gradients_by_name(no_tape):
    def loss(model, x):
        return model(x).square().sum()

    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    found = func.grad(loss)(model, X)
    assert list(found) == ["0.weight", "0.bias"]

    def by_hand(w, b, c):
        return np.square(np.tanh(X @ w.T + b) @ w.T + c).sum()

    values = [np.asarray(each) for each in (model[0].weight, model[0].bias, model[2].bias)]
    for position, gradient in enumerate(found.values()):
        np.testing.assert_allclose(gradient, differences(by_hand, values, position), atol=1e-6)


def test_a_users_derivative_is_compiled_in(no_tape):
    @opscript.op("derivatives::scaled(Tensor x, float by) -> Tensor", pure=True)
    def scaled(x, by):
        return x * x * by

    def remember(ctx, inputs, output):
        ctx.x, ctx.by = inputs

    scaled.register_fake(lambda x, by: x.new_empty(x.shape))
    scaled.register_autograd(lambda ctx, g: (2 * ctx.by * ctx.x * g, None), setup_context=remember)
    check(lambda x: scaled(x.sin(), 3.0).sum(), X, backends=BACKENDS[1:])


@opscript.jit.ignore
def _in_python(x: Tensor) -> Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: (opscript.igamma(x.abs(), x * x) + x).sum(), opscript.GradientError, "igamma.*respect to 'self'"),
        (lambda x: (opscript.geqrf(x)[0] + x).sum(), opscript.GradientError, "(?s)test_gradients.py.*aten::geqrf"),
        (lambda x: (_in_python(x) + x).sum(), opscript.GradientError, "_in_python.* left to Python"),
        (lambda x: x.sin(), TypeError, r"rank 0.*shape \[4, 3\]"),
        (lambda x: (x.sum(), x), TypeError, "rank 0"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        func.grad(function)(X)


def test_numpy_code_loses_no_gradient_unseen():
    def through_python(x: np.ndarray):
        return x.sum() + math.exp(x[0, 0])

    def through_a_kernel(x: np.ndarray):
        return x.sum() + np.percentile(x, 30)

    with pytest.raises(opscript.GradientError, match="one of Python's numbers"):
        func.grad(through_python)(X)
    with pytest.raises(opscript.GradientError, match="percentile has no derivative"):
        func.grad(through_a_kernel)(X)


def test_only_inexact_tensors_have_gradients():
    with pytest.raises(TypeError, match="not a tensor of dtype int64"):
        func.grad(_loss)(np.arange(3), X, X[:, 0])
    with pytest.raises(opscript.ScriptError, match="argnums 3"):
        func.grad(_loss, 3)(W[0], X, X[:, 0])


def test_the_example_learns(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/fit_spirals.py", run_name="__main__")
    assert "accuracy: 100%" in capsys.readouterr().out
