"""Loops over elements that become nests, on a GPU."""

import copy

import numpy as np
import on_gpu
import pytest
import random_loops
from native_programs import assert_same, outcome, script

from opscript.codegen.native.passes import loops


def outcome_on_gpu(function, arguments):
    arguments = on_gpu.up(copy.deepcopy(arguments))
    try:
        result = on_gpu.down(function(*arguments))
    except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
        result = type(error)
    return result, on_gpu.down(arguments)


@pytest.mark.parametrize("seed", range(10))
def test_random_loops_agree_with_the_interpreter(seed, monkeypatch):
    monkeypatch.setattr(loops, "_WORTH_A_NEST", 0)
    source, arguments = random_loops.program(seed), next(random_loops.calls(seed))
    assert_same(outcome_on_gpu(script(source), arguments), outcome(script(source, "interpreter"), arguments))


def test_a_triple_loop_is_one_kernel_that_adds_in_order():
    source = """
        def f(a, b, out):
            for i in range(len(a)):
                for j in range(b.shape[1]):
                    for k in range(len(b)):
                        out[i, j] += a[i, k] * b[k, j]
    """
    rng = np.random.default_rng(0)
    arguments = tuple(rng.standard_normal(shape, np.float32) for shape in ((9, 13), (13, 17), (9, 17)))
    assert_same(outcome_on_gpu(f := script(source), arguments), outcome(script(source, "interpreter"), arguments))
    assert "1 kernel" in f.explain(*on_gpu.up(arguments))


def test_complex_arithmetic():
    z = np.exp(1j * np.arange(70.0)).reshape(7, 10)
    f = script("def f(z): return ((z * z - 1j) / (z + 2)).abs().sum(1)")
    np.testing.assert_allclose(on_gpu.down(f(*on_gpu.up((z,)))), np.abs((z * z - 1j) / (z + 2)).sum(1), 1e-13)


@pytest.mark.parametrize("factor", [1, 1000])
def test_a_cache_grows_on_the_gpu_and_can_be_handed_to_the_interpreter(factor):
    source = """
        def f(k, x, n: int, factor: int):
            count = 1
            for i in range(n):
                k = torch.cat([k, x + i], 1)
                x.copy_((x + k.amax(1, True)) % 7)
                count *= factor
            return k, count
    """
    arguments = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.ones((2, 1, 4), np.float32), 25, factor
    assert_same(outcome_on_gpu(script(source), arguments), outcome(script(source, "interpreter"), arguments))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("factor", [1, 10**6])
def test_pieces_of_differing_lengths_are_joined_on_the_gpu(dim, factor):
    source = f"""
        def f(x, seen, n: int, factor: int):
            out, count = [], 1
            for i in range(0, x.size({dim}), n):
                out.append(x.narrow({dim}, i, min(n, x.size({dim}) - i)) * 2 + seen)
                seen += 1
                count *= factor
            return torch.cat(out, {dim}), count
    """
    arguments = np.arange(19 * 23, dtype=np.float32).reshape(19, 23), np.ones(1, np.float32), 4, factor
    assert_same(outcome_on_gpu(script(source), arguments), outcome(script(source, "interpreter"), arguments))
