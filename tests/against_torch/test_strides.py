"""Strides, and which results share memory with an argument, against torch on its own samples laid out afresh."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from against_torch.test_opinfo import FULL, INFOS, accepted, as_numpy
from torch.utils._pytree import tree_map

# Some of torch's layouts for these are by-products of the kernel that it picks. docs/differences.md lists them.
OTHER_LAYOUTS = {"nn.functional.conv_transpose3d", "fft.ihfft2", "fft.ihfftn", "linalg.lstsq", "unravel_index"}
OTHER_LAYOUTS |= {"empty_strided", "new_empty_strided"}  # native code returns a small constant without its gaps


def shuffled(tensor, rng):
    """The same values with the dimensions in another order. Sizes of 1 keep their places, as NumPy has them."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return tensor
    order = list(range(tensor.ndim))
    if tensor.ndim in (4, 5) and rng.random() < 0.5:
        order.append(order.pop(1))
    elif 1 not in tensor.shape:
        rng.shuffle(order)
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def describe(results, arguments):
    arrays = [each for each in leaves(results) if isinstance(each, np.ndarray) and each.size]
    strides = [[step for step, size in zip(array.strides, array.shape) if size > 1] for array in arrays]
    return strides, [[np.may_share_memory(array, argument) for argument in arguments] for array in arrays]


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_layouts_and_views(info):
    rng, dtype = (
        random.Random(0),
        next(d for d in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(d, "cpu")),
    )
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype))
        rng.shuffle(samples)
        samples.sort(key=lambda sample: getattr(sample.input, "ndim", 2) < 2)
        for sample in samples[:12]:
            sample.input, sample.args = tree_map(lambda each: shuffled(each, rng), (sample.input, sample.args))
        for number, case in enumerate(itertools.islice(accepted(info, samples), 12 if FULL else 4)):
            scope, tensors = {"torch": torch}, [tensor.clone() for tensor in case.tensors]
            exec(case.source, scope)
            strides, sharing = describe(as_numpy(scope["f"](*tensors)), as_numpy(tensors))
            for backend in ["python", *["native"] * (FULL or number == 0)]:
                arrays = case.arrays()
                found = describe(case.script(backend)(*arrays), arrays)
                assert found[1] == sharing, f"{case} on {backend}"
                assert found[0] == strides or info.name in OTHER_LAYOUTS, (
                    f"{case} {[a.strides for a in arrays]} on {backend}"
                )
