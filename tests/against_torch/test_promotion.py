"""Promotion against torch's, for every pair of dtypes and every way to hold an operand."""

import itertools

import torch

from opscript.types import dtypes

UNPROMOTED = ("uint16", "uint32", "uint64", "float8")  # torch refuses to mix these with others
NAMES = [name for name in dtypes.SPELLINGS if not name.startswith(UNPROMOTED)]


def theirs(left, right):
    name = str(torch.result_type(left, right)).removeprefix("torch.")
    return "complex64" if name == "complex32" else name  # NumPy has no complex32


def test_two_tensors():
    for left, right, ranks in itertools.product(NAMES, NAMES, [(1, 1), (1, 0), (0, 0)]):
        tensors = [torch.zeros((2,) * rank, dtype=getattr(torch, name)) for name, rank in zip((left, right), ranks)]
        groups = [[dtypes.named(name) for name, rank in zip((left, right), ranks) if rank == kept] for kept in (1, 0)]
        assert dtypes.result_type(*groups).name == theirs(*tensors), (left, right, ranks)


def test_a_tensor_and_a_number():
    for name, rank, number in itertools.product(NAMES, (0, 1), (True, 2, 2.5, 2j)):
        dtype = dtypes.named(name)
        ours = dtypes.result_type([dtype] * rank, [dtype] * (1 - rank), [type(number)])
        assert ours.name == theirs(torch.zeros((2,) * rank, dtype=getattr(torch, name)), number), (name, rank, number)


def test_which_results_may_be_written_where():
    for source, target in itertools.product(NAMES, NAMES):
        expected = torch.can_cast(getattr(torch, source), getattr(torch, target))
        assert dtypes.can_cast(dtypes.named(source), dtypes.named(target)) == expected, (source, target)
