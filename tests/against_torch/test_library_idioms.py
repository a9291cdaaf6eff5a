"""Functions that lean on torch's own Python code and objects, against eager torch."""

from typing import Optional

import pytest
import torch
import torch.nn.functional as F
from torch._jit_internal import BroadcastingList2

import opscript

X = torch.linspace(-2, 2, 24).reshape(1, 2, 3, 4)


@torch.library.custom_op("library_idioms::shifted", mutates_args=())
def _shifted(x: torch.Tensor, by: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    return x + by, x - by


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor = 2
        return x * 2


@torch.jit.unused
def _is_compiling() -> bool:
    return torch.compiler.is_compiling()


def operator_of_an_extension(x):
    up, down = torch.ops.library_idioms.shifted(x.relu(), by=3)
    return up * down


def autograd_function(x):
    return _Doubled.apply(x) + 1


def python_helper_of_torch(x):
    return x * torch.nn.init._calculate_fan_in_and_fan_out(x)[0]


def questions_about_the_run(x):
    with torch.autocast("cpu", enabled=False):
        return x * 0 if _is_compiling() or x.is_pinned() or isinstance(x, torch.nn.Module) else x + 1


def torchscript_annotations(
    x,
    size: BroadcastingList2[int] = 2,
    dtype: Optional[int] = None,  # noqa: UP045
    layout: torch.layout = torch.strided,
):
    return F.avg_pool2d(x, size).softmax(1, dtype=dtype) + torch.ones(1, layout=layout)


def sizes_that_may_be_tensors(x):
    return x.new_ones((x.argmax() if x.sum() < 1 else 2,))


def forked(x):
    futures = [torch.jit.fork(torch.add, x, n) for n in range(3)]
    return torch.stack([torch.jit.wait(future) for future in futures])


@pytest.mark.parametrize(
    "function",
    [
        operator_of_an_extension,
        autograd_function,
        python_helper_of_torch,
        questions_about_the_run,
        torchscript_annotations,
        sizes_that_may_be_tensors,
        forked,
        F.softmax,
        F.normalize,
        F.local_response_norm,
    ],
    ids=lambda function: function.__name__,
)
def test_same_as_eager(function):
    rest = {F.softmax: [1], F.local_response_norm: [2]}.get(function, [])
    found = opscript.script(function)(X.numpy(), *rest)
    torch.testing.assert_close(torch.as_tensor(found), function(X, *rest))
