"""What the MLIR printer checks and refuses. IREE's view of the same is in against_torch."""

import pytest

import opscript
from opscript import jit
from opscript.errors import VerifyError


def printed(body):
    unit = opscript.CompilationUnit(f"def f(x, i, n: int):\n    return {body}")
    return jit.to_mlir(unit.f.graph, ["Float(4, 4)", "Long(2)", None])


@pytest.mark.parametrize("body", ["x[i]", "x[n]", "x.gather(0, i[None])", "i // i", "i**n", "n % n", "math.log(n)"])
def test_what_can_fail_is_checked(body):
    assert "torch.runtime.assert" in printed(body)


@pytest.mark.parametrize("body", ["x[-1]", "i // 2", "i**2", "x / x", "n % 3"])
def test_what_cannot_fail_is_not(body):
    assert "torch.runtime.assert" not in printed(body)


@pytest.mark.parametrize("body", ["x.lgamma()", "x.cummax(1)[0]", "torch.linalg.inv(x)"])
def test_what_the_dialect_lacks_is_refused_at_its_line(body):
    with pytest.raises(VerifyError, match="no counterpart of aten::") as caught:
        printed(body)
    assert caught.value.span.line == 2
