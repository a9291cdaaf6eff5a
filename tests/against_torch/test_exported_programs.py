"""Exported programs with higher-order operators, derived sizes and pickled weights, held against torch."""

import io
import zipfile

import numpy as np
import pytest
import torch
from saved_by_torch import arrays, assert_same, load, saved
from torch import Tensor, nn
from torch._export.serde.serialize import serialize
from torch._higher_order_ops import hints_wrapper
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim

import opscript

pytestmark = pytest.mark.filterwarnings("ignore")


@torch.library.custom_op("exports::bump", mutates_args=["x", "others"])
def bump(x: Tensor, others: list[Tensor], step: int) -> Tensor:
    x += step
    for other in others:
        other *= 2
    return x * 3


bump.register_fake(lambda x, others, step: torch.empty_like(x))


@opscript.op("exports::bump(Tensor(a!) x, Tensor(b!)[] others, int step) -> Tensor")
def our_bump(x, others, step):
    x += step
    for other in others:
        other *= 2
    return x * 3


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def writes_to_views(x):
    y, z = x * 2, x + 1
    return y, z, bump(y[1], [z, y[2:]], 2)


def autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        product = x @ x
        return product.float(), product + x


def nested_vmap(x):
    return torch.vmap(lambda row: torch.vmap(torch.dot, in_dims=(0, None))(x, row), in_dims=1, out_dims=1)(x * 2)


FUNCTIONS = [
    writes_to_views,
    autocast,
    nested_vmap,
    lambda x: torch.vmap(torch.dot)(x, x + 1),
    lambda x: hints_wrapper(lambda a: a + 1, (x,), {}, hints={"tile": 1}),
    lambda x: out_dtype(torch.ops.aten.mm.default, torch.int32, (x * 99).char(), (x * 99).char()),
    lambda x: torch.linalg.inv(x + torch.eye(4)),
]


@pytest.mark.parametrize("how", ["export", "core"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_higher_order_operators(function, how):
    x = torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    loaded = load(saved(how, Calling(function), x), "python")
    assert not loaded.missing_operators
    assert_same(loaded(arrays(x)), function(x))


def test_the_first_form_of_auto_functionalized():
    x = torch.rand(4, 4)
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        function = lambda x: (y := x * 2, z := x + 1, bump(y, [z], 2))  # noqa: E731
        assert_same(load(saved("core", Calling(function), x), "python")(arrays(x)), function(x))


class Pair(nn.Module):
    def forward(self, a, b):
        return torch.cat([a, b]).view(-1, 2).sum(1)


SIZE = Dim("size", min=3, max=10)


@pytest.mark.parametrize(
    ("first", "second", "example", "right", "wrong"),
    [
        (SIZE + 2, SIZE, (6, 4), (9, 7), [(2, 8), (8, 8), (13, 11)]),
        (2 * SIZE + 1, 2 * SIZE + 3, (9, 11), (7, 9), [(8, 10), (7, 11), (23, 25), (3, 5)]),
        (Dim.AUTO, Dim.AUTO, (4, 6), (3, 5), [(3, 4)]),
    ],
)
def test_derived_sizes_are_checked(first, second, example, right, wrong):
    program = torch.export.export(Pair(), tuple(map(torch.ones, example)), dynamic_shapes=({0: first}, {0: second}))
    torch.export.save(program, file := io.BytesIO())
    loaded = load(file.getvalue(), "python")
    assert loaded(*map(np.ones, right)).tolist() == [2] * (sum(right) // 2)
    for sizes in wrong:
        with pytest.raises(RuntimeError, match="export|must be at"):
            loaded(*map(np.ones, sizes))


def test_pickled_weights_may_have_attributes_new_dtypes_and_lazy_signs():
    model, x = nn.Linear(3, 2), torch.ones(1, 3)
    model.scale, model.weight.is_initialized = nn.Buffer(torch.ones(2)), True
    model.register_buffer("wide", torch.tensor([60000], dtype=torch.uint16))
    model.register_buffer("mirrored", torch.tensor([1 + 2j]).conj())
    parts = serialize(torch.export.export(model, (x,)))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("serialized_exported_program.json", parts.exported_program)
        archive.writestr("serialized_state_dict.pt", parts.state_dict)
    loaded = load(file.getvalue(), "python")
    assert_same(loaded(arrays(x)), model(x))
    assert (loaded.wide.tolist(), loaded.mirrored.tolist()) == ([60000], [1 - 2j])


def test_a_fused_graph_can_be_saved():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(1, 2)
    patterns = {"dense": lambda x, weight, bias: nn.functional.linear(x, weight, bias).relu()}
    fused = opscript.jit.fuse_by_pattern(load(saved("export", model, x)).graph, patterns)
    opscript.save(opscript.jit.from_graph(fused), file := io.BytesIO())
    assert_same(load(file.getvalue())(arrays(x)), model(x))


@pytest.mark.parametrize("shapes", [[(8, 4), (2, 4, 8)], [(2, 4, 4), (4, 8)], [(4, 8), (8, 4)]])
def test_the_grouped_products_of_a_mixture_of_experts(shapes):
    (a, b), ends = map(torch.rand, shapes), torch.tensor([4, 8], dtype=torch.int32)
    assert_same(np.asarray(opscript.ops.aten._grouped_mm(*arrays((a, b, ends)))), torch._grouped_mm(a, b, ends))
