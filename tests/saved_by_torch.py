"""Saving models with torch, and comparing results with torch's. Only the tests against torch import this."""

import io

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import opscript

SAVERS = {
    "script": lambda model, inputs, file: torch.jit.save(torch.jit.script(model), file),
    "trace": lambda model, inputs, file: torch.jit.save(torch.jit.trace(model, inputs, check_trace=False), file),
    "freeze": lambda model, inputs, file: torch.jit.save(torch.jit.freeze(torch.jit.script(model)), file),
    "export": lambda model, inputs, file: torch.export.save(torch.export.export(model, inputs), file),
    "core": lambda model, inputs, file: torch.export.save(
        torch.export.export(model, inputs).run_decompositions(), file
    ),
}


def saved(how, model, *inputs):
    SAVERS[how](model, inputs, file := io.BytesIO())
    return file.getvalue()


def load(data, backend="native"):
    return opscript.load(io.BytesIO(data), backend=backend)


def arrays(value):
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().numpy().copy(), value)


def assert_same(found, expected):
    if isinstance(expected, Tensor):
        np.testing.assert_allclose(found, expected.detach().numpy(), rtol=4e-4, atol=1e-4, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert isinstance(found, list) == isinstance(expected, list) and len(found) == len(expected)
        assert getattr(expected, "_fields", None) in (None, getattr(found, "_fields", None))
        for pair in zip(found, expected):
            assert_same(*pair)
    else:
        assert type(found) is type(expected) and found == expected
