"""The generated torch bindings, against the rules that torch.library sets for operators."""

import importlib
import shutil

import pytest
import torch
from operator_package import build_package

import opscript

LISTING = """\
- {func: twice(Tensor x) -> Tensor, dispatch: {Meta: like}}
- {func: taught(Tensor x) -> Tensor, dispatch: {CPU: twice, Meta: like}}
- {func: "pool(Tensor x, SymInt window) -> (Tensor low, Tensor high)", dispatch: {Meta: pooled}}
- {func: pool.all(Tensor x) -> Tensor, dispatch: {CPU: twice, Meta: like}}
- {func: positive(Tensor x) -> Tensor, dispatch: {Meta: some}}
- {func: "repeated(Tensor x) -> (Tensor, Tensor, Tensor?)", dispatch: {Meta: three}}
- {func: "gram(Tensor[] xs) -> Tensor", dispatch: {Composite: gram}}
- {func: rows(Tensor x) -> Tensor, dispatch: {CPU: twice, Meta: by_rows}}
- func: scale_(Tensor(a!) x, float by=2) -> Tensor(a!)
- func: add_into(Tensor! out, Tensor x) -> ()
- func: twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)
- func: tail(Tensor(a) x) -> Tensor(a)
"""
KERNELS = """\
import opscript
def twice(x): return x * 2
def like(x): return opscript.empty_like(x)
def pool(x, window):
    groups = x[: len(x) // window * window].reshape(-1, window, x.shape[1])
    return groups.min(1), groups.max(1)
def pooled(x, window): return [x.new_empty(x.size(0) // window, x.shape[1])] * 2
def positive(x): return x[x > 0]
def some(x): return opscript.library.meta(x.dtype, [None])
def repeated(x): return (y := x + 1), y, None
def three(x): return x, x.softmax(-1), None
def gram(xs): return (x := opscript.cat(xs)) @ x.t()
def by_rows(x): return opscript.stack(x.unbind(0))
def scale_(x, by): x *= by; return x
def add_into(out, x): out += x
def twice_out(x, *, out): out[...] = x * 2; return out
def tail(x): return x[1:]
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    (folder / "ops.yaml").write_text(LISTING)
    (folder / "rules_kernels.py").write_text(KERNELS)
    opscript.generate(folder / "ops.yaml", "torch", folder, namespace="rules_lab", kernels="rules_kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("rules_lab")


def test_opcheck(lab):
    ops, x = torch.ops.rules_lab, torch.randn(4, 6).t()
    for op, args, kwargs in [
        (ops.twice.default, (x,), {}),
        (ops.pool.default, (x, 2), {}),
        (ops.positive.default, (x,), {}),
        (ops.repeated.default, (x,), {}),
        (ops.gram.default, ([x, x[:2]],), {}),
        (ops.rows.default, (x,), {}),
        (ops.scale_.default, (x,), {}),
        (ops.add_into.default, (x.clone(), x), {}),
        (ops.twice.out, (x,), {"out": x.clone()}),
    ]:
        torch.library.opcheck(op, args, kwargs)
    torch.library.opcheck(ops.tail.default, (x,), test_utils="test_schema")
    torch.library.opcheck(ops.twice.default, (x.requires_grad_(),), test_utils="test_autograd_registration")


@pytest.mark.parametrize(
    "use",
    [
        lambda lab, x: lab.twice(x).add_(1),
        lambda lab, x: lab.gram([x[None]]),
        lambda lab, x: lab.scale_(x * 1),
        lambda lab, x: (lab.scale_((y := x * 1)[1:]), y)[1],
        lambda lab, x: (lab.add_into(out := torch.ones(2), x), out)[1],
        lambda lab, x: lab.twice(x, out=torch.ones(2)),
        lambda lab, x: lab.tail(x),
    ],
)
def test_a_gradient_is_never_dropped(lab, use):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no derivative"):
        (use(lab, x).sum() + x.sum()).backward()
    with torch.no_grad():
        use(lab, x)


def test_forward_mode_and_writes_to_leaves_are_refused(lab):
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lab.twice, (torch.ones(2),), (torch.ones(2),))
    with pytest.raises(RuntimeError, match="leaf"):
        lab.scale_(x := torch.ones(2, requires_grad=True))
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("write", [lambda lab, x: lab.scale_(x), lambda lab, x: lab.tail(x).zero_()])
def test_a_write_to_a_saved_tensor_is_noticed(lab, write):
    loss = (torch.ones(2, requires_grad=True) * (saved := torch.ones(2))).sum()
    write(lab, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        write(lab, torch.ones(2))


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_derivative_can_be_registered(lab):
    torch.library.register_autograd("rules_lab::taught", lambda context, gradient: gradient * 2)
    assert torch.autograd.grad(lab.taught(x := torch.ones(1, requires_grad=True)), x)[0] == 2


def test_sizes_stay_symbolic_and_results_keep_their_names(lab):
    class Model(torch.nn.Module):
        def forward(self, x):
            return (
                lab.pool(x, 2).high,
                lab.pool(x, window=x.size(0)).low,
                lab.pool(x),
                lab.gram([x, x]),
                lab.positive(x),
            )

    graphs = []
    compiled = torch.compile(Model(), backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    rows = torch.export.Dim("rows", min=4, max=99)
    exported = torch.export.export(Model(), (torch.randn(8, 3),), dynamic_shapes=({0: rows},)).module()
    for x in (torch.randn(6, 3), torch.randn(11, 3)):
        torch.testing.assert_close(compiled(x), Model()(x))
        torch.testing.assert_close(exported(x), Model()(x))
    assert len(graphs) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_inductor_keeps_writes_in_order(lab):
    def f(x):
        y = lab.twice(x.t()).reshape(-1) + 1
        lab.scale_(y)
        lab.add_into(total := torch.zeros_like(y), y)
        return lab.twice(total, out=y).sin()

    torch.testing.assert_close(torch.compile(f, fullgraph=True)(x := torch.randn(4, 6)), f(x))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_one_listing_takes_kernels_in_c_to_torch(tmp_path, monkeypatch):
    build_package(tmp_path, "both", ["c", "python", "torch"])
    monkeypatch.syspath_prepend(tmp_path)
    both, x = importlib.import_module("both.both_torch"), torch.arange(6.0).reshape(2, 3)
    assert torch.equal(both.twice(x.t()), x.t() * 2) and torch.equal(both.twice(x.long()), x.long() * 2)
    assert importlib.import_module("both.both").twice(x.numpy())[1, 2] == 10
    torch.library.opcheck(torch.ops.both.step.default, (x, 0))
    both.negate8(out := torch.empty(2, 3, dtype=torch.float8_e4m3fn), x.to(torch.float8_e4m3fn))
    assert torch.equal(out.float(), -x) and both.schedules(None, [x], []).names == ["a", "bc"]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_casts_to_float8_round_and_overflow_as_in_torch(name):
    x = torch.tensor([0.3, -1.7, 464, 470, -1e9, torch.inf, torch.nan, 1e-3, 1e-9])
    ours, dtype = opscript.from_numpy(x.numpy()), getattr(opscript, name)
    for cast in (ours.to(dtype), opscript.empty(len(x), dtype=dtype).copy_(ours)):
        expected = x.to(getattr(torch, name)).float()
        torch.testing.assert_close(torch.from_numpy(cast.float().numpy()), expected, rtol=0, atol=0, equal_nan=True)
