import numpy as np
import pytest
from native_programs import script, story

from opscript.types import dtypes

BFLOAT16 = dtypes.named("bfloat16")
X, Y = np.random.default_rng(0).normal(size=(2, 37, 70)).astype(BFLOAT16)
EXACT = [
    "x * y + 0.3", "(x - y) / y", "-x.abs()", "x > y", "x.bool()", "(x * 9).int()", "x.double()", "x.half()",
    "torch.where(x > 0, x, 1.5)", "x.maximum(y)", "x.t().contiguous()", "x[:, ::2].flip(0) + 1", "x.max(1)", "x.amin()",
    "x.sort(stable=True)", "x.topk(3).values", "x.median(0).values", "x.cummax(1)", "torch.cat([x, y.float()])",
    "F.pad(x, (1, 2), value=-0.7)", "x[y > 0]", "x.nonzero()", "x[0, 0].item() * 2", "x.clone().mul_(y)",
    "torch.arange(700).to(x.dtype)", "torch.full_like(x, x.size(0) / 7)", "x.masked_fill(y > 0, -float('inf'))",
]  # fmt: skip
ROUNDED = [
    "x.exp().tanh()", "F.gelu(x)", "x.sum(0)", "x.mean()", "x.cumsum(1)", "x.softmax(1)", "F.layer_norm(x, [70])",
    "x @ y.t()", "x.t() @ y", "F.linear(x, y, y[:, 0])", "F.conv1d(x[None], y.reshape(14, 37, 5), padding=1)",
    "x.var(1)",
]  # fmt: skip


@pytest.mark.parametrize("expression", EXACT + ROUNDED)
def test_native_code_agrees_with_the_interpreter(expression):
    source = f"def f(x, y):\n    F = torch.nn.functional\n    return {expression}"
    native, tolerance = script(source), 0 if expression in EXACT else 2**-6
    got, want = (
        each if isinstance(each, tuple) else [each] for each in (native(X, Y), script(source, "interpreter")(X, Y))
    )
    assert "native" in story(native) and "python" not in story(native)
    for mine, theirs in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert mine.dtype == theirs.dtype
        np.testing.assert_allclose(mine.astype(float), theirs.astype(float), tolerance, tolerance / 8)


def test_rounding_is_to_the_nearest_even_and_keeps_a_nan():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            script("def f(x): return x.bfloat16().float()")(x), x.astype(BFLOAT16).astype("f")
        )


def test_an_error_shows_its_bfloat16_values():
    source = """
        def f(x):
            y = x.add_(1) + 0.5
            if y[0] > 0:
                raise ValueError(f"{y[0].item()} in {y}")
            return y
    """
    with pytest.raises(ValueError, match=r"2\.5 in"):
        script(source)(np.ones(3, BFLOAT16))
