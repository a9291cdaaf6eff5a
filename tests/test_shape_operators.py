"""Views, copies, joining, splitting, indexing and factories: run, and decomposed for sizes that are not known."""

import numpy as np
import pytest

import opscript
from opscript import jit, parse_type
from opscript.jit.passes.specialize import specialize
from opscript.types import TensorType, sizes

BACKENDS = ("interpreter", "python", "native")


def inputs():
    """x is a matrix, c a cube, i an index and m a mask of x."""
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    return {"x": x, "c": np.arange(24).reshape(2, 3, 4), "i": np.array([2, 0, 2]), "m": x % 3 == 0}


def scripted(body, backend="interpreter", parameters="x, c, i, m"):
    *statements, last = body.split("; ")
    lines = "".join(f"    {line}\n" for line in [*statements, f"return {last}"])
    return opscript.CompilationUnit(f"def f({parameters}):\n{lines}", backend=backend).f


def decomposed(body):
    """The function as primitives, for inputs whose every size is a symbol."""
    types = [
        TensorType(array.dtype, tuple(sizes.symbol(f"{name}{dim}") for dim in range(array.ndim)))
        for name, array in inputs().items()
    ]
    return jit.from_graph(specialize(scripted(body).graph, types), backend="interpreter")


def every_way(body):
    return [*(scripted(body, backend) for backend in BACKENDS), decomposed(body)]


def assert_same(got, want):
    if isinstance(want, list | tuple):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair)
    elif isinstance(want, np.ndarray):
        assert type(got) is np.ndarray
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert (type(got), got) == (type(want), want)


def f32(values):
    return np.array(values, np.float32)


x, c, i, m = inputs().values()

VIEWS = {
    "c.view(-1, 4)": c.reshape(6, 4),
    "c.flatten(1).unflatten(1, (2, -1))": c.reshape(2, 2, 6),
    "c.permute(2, 0, 1)": c.transpose(2, 0, 1),
    "c.movedim(0, -1).mT": c.transpose(1, 0, 2),
    "x[:1].expand(2, 3, -1)": np.broadcast_to(x[:1], (2, 3, 4)),
    "x.unsqueeze(1).squeeze()": x,
    "x.narrow(1, -3, 2)": x[:, 1:3],
    "x.diagonal(1)": f32([1, 6, 11]),
    "x.t().diagonal(-2)": f32([2, 7]),
    "x[0].unfold(0, 2, 2)": f32([[0, 1], [2, 3]]),
    "x[1].as_strided([2, 2], [4, 1], 1)": x[:2, 1:3],
    "x[1, 2]": f32(6),
    "c[None, ..., 1:100:2]": c[None, ..., 1::2],
    "c[i[1]]": c[0],
    "x.float().to('cpu').type_as(x).contiguous()": x,
    "x.split(3, 1)": [x[:, :3], x[:, 3:]],
    "x.split([1, 2])": [x[:1], x[1:]],
    "x.chunk(3, 1)": [x[:, :2], x[:, 2:]],
    "x.tensor_split(3, 1)": [x[:, :2], x[:, 2:3], x[:, 3:]],
    "x.tensor_split([1, -1], 1)": [x[:, :1], x[:, 1:3], x[:, 3:]],
    "i.unbind()": [np.array(2), np.array(0), np.array(2)],
    "torch.meshgrid(i, c[0, 0], indexing='xy')": np.meshgrid(i, c[0, 0]),
}

COPIES = {
    "x.t().reshape(-1)": x.T.ravel(),
    "x.long()": x.astype(np.int64),
    "x.to(x.dtype, copy=True)": x,
    "torch.cat([x, c[0], torch.zeros(0)])": np.concatenate([x, f32(c[0])]),
    "torch.stack([x, x], -1)": np.stack([x, x], -1),
    "torch.block_diag(i, i[:1])": np.array([[2, 0, 2, 0], [0, 0, 0, 2]]),
    "x.flip(0, 1)": x[::-1, ::-1],
    "x.roll((1, -5), (0, 1))": np.roll(x, (1, -5), (0, 1)),
    "x.roll(5)": np.roll(x, 5),
    "x.rot90(3)": np.rot90(x, 3),
    "x.repeat(2, 1, 2)": np.tile(x, (2, 1, 2)),
    "x.repeat_interleave(2, 1)": x.repeat(2, 1),
    "x.repeat_interleave(i, 0)": x.repeat(i, 0),
    "c.tril(1)": np.tril(c, 1),
    "x.triu(-1)": np.triu(x, -1),
    "i.diag(-1)": np.diag(i, -1),
    "torch.constant_pad_nd(x, [1, -2], 7)": f32([[7, 0, 1], [7, 4, 5], [7, 8, 9]]),
    "x[0].slice_scatter(i[:2], 0, 1, None, 2)": f32([0, 2, 2, 0]),
    "x[:2, :2].select_scatter(i[:2], 1, -1)": f32([[0, 2], [4, 0]]),
    "x[:2].diagonal_scatter(i[:1], 3)": f32([[0, 1, 2, 2], [4, 5, 6, 7]]),
    "x[m]": f32([0, 3, 6, 9]),
    "x[:, [-1, 0]]": x[:, [3, 0]],
    "c[0, :, i]": c[0][:, i],  # NumPy would put the index's dimension first
    "c[i[1:2], :, i]": c[[0], :, i],
    "c[:, m]": c[:, m],
    "x[True]": x[None],
    "x.index_select(1, i)": x[:, i],
    "x.gather(0, i[None])": f32([[8, 1, 10]]),
    "x.take_along_dim(-i[:, None], 1)": f32([[2], [4], [10]]),
    "torch.embedding(x, i[None])": x[i[None]],
    "m.nonzero(as_tuple=False)": np.argwhere(m),
    "m.nonzero(as_tuple=True)": m.nonzero(),
    "i.scatter_add(0, i, c[0, 1])": np.array([7, 0, 12]),
    "i.scatter_reduce(0, i, c[0, 1], 'mean', include_self=False)": np.array([5, 0, 5]),
    "x[0].index_add(0, i, x[1, :3], alpha=2)": f32([10, 1, 22, 3]),
    "x[0].index_put((i,), x[1, :3], accumulate=True)": f32([5, 1, 12, 3]),
    "x[0].masked_scatter(m[0], x[2])": f32([8, 1, 2, 9]),
    "torch.LongTensor([1, 2]).to(torch.device('cpu'))": np.array([1, 2]),
    "torch.zeros(torch.Size([1, 2]))": f32([[0, 0]]),
    "torch.bartlett_window(4)": f32([0, 0.5, 1, 0.5]),
    "x.trace()": f32(15),
    "torch.hash_tensor(c[0, 1, 1:])": np.array(5 ^ 6 ^ 7, np.uint64),
    "torch.tensor([[1, 2.5]])": f32([[1, 2.5]]),
    "torch.tensor([x.size(0), 7])": np.array([3, 7]),
    "torch.arange(x.size(1), 0, -3)": np.array([4, 1]),
    "torch.arange(0, 1, 0.25)": f32([0, 0.25, 0.5, 0.75]),
    "torch.linspace(-1, 1, x.size(0))": f32([-1, 0, 1]),
    "torch.eye(2, x.size(0))": f32(np.eye(2, 3)),
    "torch.full_like(i, 2.9)": np.array([2, 2, 2]),
    "torch.full((2,), -1, dtype=torch.uint8)": np.array([255, 255], np.uint8),
    "c.new_ones(x.shape, requires_grad=False)": np.ones((3, 4), np.int64),
}


@pytest.mark.parametrize("body", [*VIEWS, *COPIES])
def test_values_and_aliasing(body):
    for function in every_way(body):
        given = inputs()
        got = function(*given.values())
        assert_same(got, (VIEWS | COPIES)[body])
        for piece in got if isinstance(got, list | tuple) else [got]:
            assert any(np.shares_memory(piece, array) for array in given.values()) == (body in VIEWS)
            assert piece.flags.writeable


QUERIES = {
    "x.size()[:-1] + (2, c.size(-1))": (3, 2, 4),
    "x.size() == x.shape, x.numel(), len(c), c.dim()": (True, 12, 2, 3),
    "x.t().stride(), x[1:].storage_offset(), x.t().is_contiguous()": ((1, 4), 4, False),
    "x[0, 1].item(), int(x[0, 1] / 2), float(i[0]), bool(m[0, 1])": (1.0, 0, 2.0, False),
    "torch.result_type(i, 1.0) == torch.float32, x.is_floating_point()": (True, True),
}

WRITES = {
    "x[1:, ::2] = -1; x[:, 0]": f32([0, -1, -1]),
    "c[0, 0, 0] = 2.9; c[0, 0]": np.array([2, 1, 2, 3]),
    "x[0] = c[:1, :1]; x[0]": f32([0, 1, 2, 3]),
    "x[m] = 0; x[0]": f32([0, 1, 2, 0]),
    "x[m] = x[2][None, None]; x[0]": f32([8, 1, 2, 9]),
    "x[i[:2], i[1:]] = x[1, :2]; x[:, ::2]": f32([[0, 5], [4, 6], [4, 10]]),
    "i[1:] = i[:-1]; i": np.array([2, 2, 0]),
    "x[:1].expand(3, 4)[2].add_(1); x[0]": f32([1, 2, 3, 4]),
    "x[:, :1].expand(3, 4).fill_(7); x[0]": f32([7, 1, 2, 3]),
    "x.diagonal().zero_(); x[1]": f32([4, 0, 6, 7]),
    "x.t().index_fill_(0, -i, 5); x[0]": f32([5, 1, 5, 3]),
    "x.fill_diagonal_(-1).scatter_(1, i[:, None], 0); x[1]": f32([0, -1, 6, 7]),
}


@pytest.mark.parametrize("body", [*QUERIES, *WRITES])
def test_queries_and_writes(body):
    for function in every_way(body):
        assert_same(function(*inputs().values()), (QUERIES | WRITES)[body])


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("x.t().view(-1)", RuntimeError),
        ("x.view(5, -1)", RuntimeError),
        ("x.reshape(-2, 4)", RuntimeError),
        ("x.expand(3, 5)", RuntimeError),
        ("x.as_strided([4, 4], [4, 1])", RuntimeError),
        ("x[3]", IndexError),
        ("x[::-1]", ValueError),
        ("x[i + 1]", IndexError),
        ("c[m]", IndexError),
        ("x.index_select(0, -i)", IndexError),
        ("x.gather(0, -i[None])", RuntimeError),
        ("x.split([1, 1])", RuntimeError),
        ("torch.cat([x, x.t()])", RuntimeError),
        ("x.item()", RuntimeError),
        ("i.byte().fill_(256)", RuntimeError),
        ("x[:1].expand(3, 4).add_(1)", RuntimeError),
        ("x[i] = c[0]; x", RuntimeError),
        ("x.index_copy_(0, i + 1, -x)", IndexError),
    ],
)
def test_errors_have_torchs_class_and_change_nothing(body, error):
    for backend in BACKENDS:
        given = inputs()
        with pytest.raises(error):
            scripted(body, backend)(*given.values())
        assert_same(given["x"], x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("write", ["x[0] = 1", "x[m] = 1", "x[i] = x", "x.t().zero_()", "x.index_add_(0, i, x)"])
def test_a_read_only_array_is_never_written(write, backend):
    given = inputs()
    given["x"].flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        scripted(f"{write}; x", backend)(*given.values())
    assert_same(given["x"], x)


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        ("a, b, c = x.chunk(3); c", "Float(3*n)", "Float(n)"),
        ("x.tensor_split(3)[1]", "Float(3*n)", "Float(n)"),
        ("x.split([2, 3])[1]", "Float(n, 7)", "Float(3, 7)"),
        ("x.flatten().view(-1, 2)", "Long(n, 6)", "Long(3*n, 2)"),
        ("x.roll(2, 0).repeat(2, 1).tril()", "Half(n, k)", "Half(2*n, k)"),
        ("x[:, None, 0].expand(-1, 5)", "Float(n, 4)", "Float(n, 5)"),
        ("x.narrow(0, 1, 2)", "Float(n)", "Float(2)"),
        ("x[x > 0].dim()", "Float(n, 4)", "int"),
        ("torch.rand_like(x).diag()", "Double(n)", "Double(n, n)"),
        ("x.unsqueeze(0).flip(0)", "Float(...)", "Float(...)"),
        ("x.transpose(0, 1)[0].flatten()", "Float(...)", "Float(...)"),
    ],
)
def test_inferred_types(body, given, expected):
    graph = jit.infer_shapes(scripted(body, parameters="x").graph, [given])
    assert graph.outputs[0].type == parse_type(expected)


def test_a_script_cannot_reshape_the_callers_array():
    with pytest.raises(opscript.ScriptError, match=r"x = x\.unsqueeze\("):
        scripted("x.unsqueeze_(0)")


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_gathers_and_scatters_agree_with_numpy(dim, order):
    rng = np.random.default_rng(0)
    table = np.asarray(rng.integers(0, 9, (90, 80)), order=order)
    index = rng.integers(0, 70, table.shape, np.int32)
    assert_same(opscript.gather(table, dim, index), np.take_along_axis(table, index, dim))
    where = list(np.indices(table.shape))
    where[dim] = index
    summed = table.copy()
    np.add.at(summed, tuple(where), table)
    assert_same(opscript.scatter_add(table, dim, index, table), summed)
