"""Every operator family against torch, on the samples of torch's own operator database.

A few samples of each operator run by default, in the interpreter and in native code. OPSCRIPT_OPINFO=full takes more
samples, more dtypes and every backend.
"""

import itertools
import math
import os
import random
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import opscript
from opscript import types
from opscript.ops.core import naming
from opscript.ops.eager import tiers
from opscript.ops.eager.tensor import unwrap
from opscript.types import sizes

FULL = os.environ.get("OPSCRIPT_OPINFO") == "full"
SAMPLES = 8 if FULL else 2
DTYPES = [torch.float32, torch.int64, *[torch.bool, torch.uint8, torch.float64, torch.complex64] * FULL]
BACKENDS = ["interpreter", *["python"] * FULL, "native"]

# Their shapes and dtypes are compared, but not their values.
NOT_UNIQUE = {
    *("kthvalue", "mode", "topk"),  # the index among equal values
    *("svd", "linalg.svd", "linalg.eig", "linalg.eigh", "linalg.eigvals"),  # signs, phases and order
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}
SKIPPED = {
    "histogramdd",  # the edges of its bins are not sorted
    "nn.functional.batch_norm.without_cudnn",  # it has no samples for the CPU
    *("nn.functional.linear_cross_entropy.chunked", "nn.functional.linear_cross_entropy.chunked_none"),  # no `options`
}
# Where a sample's arguments are not in the order of torch's function, or that is not what is called.
SPELLINGS = {
    "einsum": "torch.einsum({1}, {0})",
    "polygamma": "torch.polygamma({1}, {0})",
    "special.polygamma": "torch.special.polygamma({1}, {0})",
    "where": "torch.where({1}, {0}, {2})",
    "nn.functional.embedding": "torch.nn.functional.embedding({1}, {0}, {keywords})",
    "normal.in_place": "{0}.normal_({1}, {2})",
    "mT": "{0}.mT",
    "mH": "{0}.mH",
}
# The last takes an object that has no literal, and its default serves.
DROPPED_KEYWORDS = {"requires_grad", "layout", "distance_function"}
# With no elements they skip checks, as in torch, so samples that would otherwise be refused run and cannot be inferred.
LAX_WHEN_EMPTY = {"gather", "linalg.pinv", "nn.functional.local_response_norm"}


def home(name):
    """Whether opscript has the operator as a function, as a method, or not at all."""
    module, _, member = name.rpartition(".")
    if module in naming.MODULES and naming.find_member(module, member) and (module or hasattr(torch, name)):
        return "function"
    return "method" if not module and hasattr(torch.Tensor, name) and naming.find_member("Tensor", name) else None


INFOS = [info for info in op_db if home(info.name) and info.full_name not in SKIPPED]


class Case:
    """One sample, as the source of a function of its tensors."""

    def __init__(self, info, sample):
        self.tensors = []
        given = list(map(self.literal, (sample.input, *sample.args)))
        keywords = [f"{key}={self.literal(each)}" for key, each in sample.kwargs.items() if key not in DROPPED_KEYWORDS]
        if spelling := SPELLINGS.get(info.full_name, SPELLINGS.get(info.name)):
            call = spelling.format(*given, keywords=", ".join(keywords))
        elif home(info.name) == "function":
            call = f"torch.{info.name}({', '.join(given + keywords)})"
        else:
            call = f"{given[0]}.{info.name}({', '.join(given[1:] + keywords)})"
        self.parameters = [f"t{index}" for index in range(len(self.tensors))]
        self.source = f"def f({', '.join(self.parameters)}):\n    return {call}\n"
        scope = {"torch": torch}
        exec(self.source, scope)
        self.arrays()
        before = torch.get_rng_state()
        self.expected = as_numpy(scope["f"](*(tensor.clone() for tensor in self.tensors)))
        self.has_one_answer = info.name not in NOT_UNIQUE and torch.equal(before, torch.get_rng_state())

    def literal(self, value):
        match value:
            case torch.Tensor():
                self.tensors.append(value)
                return f"t{len(self.tensors) - 1}"
            case list() | tuple():
                return f"[{', '.join(map(self.literal, value))}]"
            case float() if not math.isfinite(value):
                return f"float('{value}')"
        if type(value) not in (type(None), bool, int, float, complex, str, torch.dtype, torch.memory_format):
            raise TypeError(f"a {type(value).__name__} has no literal")
        return repr(value)

    def arrays(self):
        return [as_numpy(tensor.clone()) for tensor in self.tensors]

    def script(self, backend):
        return opscript.CompilationUnit(self.source, backend=backend).f

    def __str__(self):
        return f"{self.source.split('return ')[1].strip()} on {[(a.dtype.name, a.shape) for a in self.arrays()]}"


def as_numpy(value):
    if isinstance(value, list | tuple):
        return [as_numpy(item) for item in value]
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return value.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def cases(info):
    """Samples that torch accepts and that have a spelling. There is always one."""
    found = []
    supported = [dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")] or [torch.complex64]
    with warnings.catch_warnings(action="ignore"):
        for dtype in supported:
            torch.manual_seed(0)
            samples = list(info.sample_inputs("cpu", dtype))
            random.Random(0).shuffle(samples)
            found += itertools.islice(accepted(info, samples), SAMPLES)
    assert found, f"no sample of {info.full_name} can be tried"
    return found


def accepted(info, samples):
    for sample in samples:
        try:
            yield Case(info, sample)
        except (TypeError, RuntimeError, IndexError, ValueError):
            continue


def assert_same(got, expected, compare_values):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, compare_values)
    elif not isinstance(expected, np.ndarray):
        assert type(got) is type(expected) and got == pytest.approx(expected, nan_ok=True)
    else:
        assert (type(got), got.dtype, got.shape) == (np.ndarray, expected.dtype, expected.shape)
        if compare_values and expected.dtype.kind in "fc":
            tolerance = {2: 2e-2, 4: 1e-3, 8: 1e-6}[expected.real.itemsize]
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance / 4)
        elif compare_values:
            np.testing.assert_array_equal(got, expected)


def assert_describes(type_, value, symbols):
    """A type may know less than the value shows, but what it says must be so."""
    match type_:
        case types.TensorType(dtype, shape):
            assert dtype is None or dtype == value.dtype
            for size, actual in zip(value.shape if shape is None else shape, value.shape, strict=True):
                size = None if size is None else sizes.substitute(size, symbols)
                assert not isinstance(size, int) or size == actual, f"{type_} for the shape {value.shape}"
        case types.TupleType(items):
            for item_type, item in zip(items, value, strict=True):
                assert_describes(item_type, item, symbols)
        case types.GenericType("List" | "Tuple", (item_type,)):
            for item in value:
                assert_describes(item_type, item, symbols)


def descriptions(arrays):
    """The arguments' types with exact sizes, with a symbol for each size, and with unknown ranks."""
    symbolic = [[sizes.symbol(f"n{i}_{dim}") for dim in range(array.ndim)] for i, array in enumerate(arrays)]
    symbols = {sizes.as_symbol(s): size for names, a in zip(symbolic, arrays) for s, size in zip(names, a.shape)}
    for shapes in ([array.shape for array in arrays], list(map(tuple, symbolic)), [None] * len(arrays)):
        yield [str(types.TensorType(array.dtype, shape)) for array, shape in zip(arrays, shapes)], symbols


@pytest.mark.skipif(not FULL, reason="it compiles every operator")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_eager_calls_in_native_code(info, monkeypatch):
    monkeypatch.setattr(tiers, "HOT", 0)
    monkeypatch.setattr(tiers, "LARGE", 0)
    for case in cases(info):
        scope = {"torch": opscript}
        exec(case.source, scope)
        for _ in range(2):
            result = scope["f"](*map(opscript.from_numpy, case.arrays()))
            assert_same(unwrap(result, []), case.expected, case.has_one_answer)


def test_nearly_all_of_the_database_is_covered():
    assert len({info.name for info in INFOS}) >= 530


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_operator(info):
    for case in cases(info):
        try:
            for backend in BACKENDS:
                function = case.script(backend)
                result = function(*case.arrays())
                assert_same(result, case.expected, case.has_one_answer)
            if info.name in LAX_WHEN_EMPTY and not all(tensor.numel() for tensor in case.tensors):
                continue
            for input_types, symbols in descriptions(case.arrays()):
                inferred = opscript.jit.infer_shapes(function.graph, input_types)
                assert_describes(inferred.outputs[0].type, result, symbols)
        except Exception as error:
            error.add_note(str(case))
            raise
