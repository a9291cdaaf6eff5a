"""What operators meant in older archives, where the difference depends on dtypes."""

from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Scalar, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import is_tensor
from opscript.types import BOOL, INT, dtypes, type_of


def _is_whole(operand: Tensor | Scalar) -> bool:
    return not dtypes.is_inexact(operand.dtype) if is_tensor(operand) else type_of(operand) in (BOOL, INT)


@composite(
    "torchscript::old_div.Tensor(Tensor self, Tensor other) -> Tensor",
    "torchscript::old_div.Scalar(Tensor self, Scalar other) -> Tensor",
    variants=("inplace", "out"),
)
def old_div(x: Tensor, y: Tensor | Scalar) -> Tensor:
    """Up to version 3, dividing integers truncates."""
    return aten.div(x, y, rounding_mode="trunc") if _is_whole(x) and _is_whole(y) else aten.div(x, y)


@composite("torchscript::old_steps(int? steps=None) -> int")
def old_steps(steps: int | None) -> int:
    """`linspace` and `logspace` had a default."""
    return 100 if steps is None else steps
