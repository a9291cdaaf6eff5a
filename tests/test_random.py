import numpy as np
import pytest

import opscript

SOURCE = """
def seeded(seed: int):
    torch.manual_seed(seed)
    return torch.rand(3), torch.randn(2), torch.randint(10, (4,))

def twice(x):
    return torch.rand_like(x) - torch.rand_like(x)

def own_generator(seed: int):
    source = torch.Generator().manual_seed(seed)
    return torch.rand(3, generator=source)
"""


@pytest.fixture(params=["interpreter", "python", "native"])
def unit(request):
    return opscript.CompilationUnit(SOURCE, backend=request.param)


def test_a_seed_gives_torchs_numbers(unit):
    for _ in range(2):
        uniform, normal, whole = unit.seeded(0)
        np.testing.assert_allclose(uniform, [0.4963, 0.7682, 0.0885], atol=1e-4)
        np.testing.assert_allclose(normal, [0.3643, 0.1344], atol=1e-4)
        assert whole.tolist() == [3, 7, 3, 1]


def test_draws_are_neither_merged_nor_folded(unit):
    first, second = (unit.twice(np.zeros(8)) for _ in range(2))
    assert first.all() and (first != second).all()


def test_a_generator_leaves_the_default_one_alone(unit):
    opscript.manual_seed(0)
    drawn = unit.own_generator(0)
    np.testing.assert_array_equal(drawn, opscript.rand(3))


@pytest.mark.parametrize(
    ("method", "parameters", "mean", "std"),
    [
        ("uniform_", (2, 5), 3.5, 0.866),
        ("normal_", (1, 3), 1, 3),
        ("exponential_", (4,), 0.25, 0.25),
        ("log_normal_", (0, 0.5), 1.133, 0.604),
        ("geometric_", (0.5,), 2, 1.414),
        ("bernoulli_", (0.2,), 0.2, 0.4),
        ("random_", (-3, 4), 0, 2),
    ],
)
def test_moments(method, parameters, mean, std):
    opscript.manual_seed(1)
    values = getattr(opscript.empty(20_001), method)(*parameters).numpy()
    assert values.mean() == pytest.approx(mean, abs=0.03 * std)
    assert values.std() == pytest.approx(std, rel=0.04)


def test_choices():
    opscript.manual_seed(2)
    weights = np.array([[0, 1, 3, 0]], np.float32)
    assert np.bincount(opscript.multinomial(weights, 4000, True)[0]) / 4000 == pytest.approx([0, 0.25, 0.75], abs=0.03)
    assert sorted(opscript.multinomial(weights, 2)[0]) == [1, 2]
    assert sorted(opscript.randperm(50).tolist()) == list(range(50))
    with pytest.raises(RuntimeError, match="not negative"):
        opscript.multinomial(-weights, 1)
