"""`is` on tensors, with which attention layers choose their path. Compiling can usually tell the answer."""

from opscript.ir import Value
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import maker_of
from opscript.ops.core.staged import Staged, Undecided, current


def _is_new(value: Value) -> bool:
    """Whether it comes from an operator that never returns one of its arguments."""
    operator = maker_of(value)
    if operator is None or operator.namespace != "aten":  # no other schemas promise to note every alias
        return False
    return not operator.may_alias or operator.name == "aten::permute"


@composite("torchscript::is_surely_same(Tensor a, Tensor b) -> bool")
def is_surely_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (isinstance(a, Staged) and isinstance(b, Staged) and a.value is not None and a.value is b.value)


@composite("torchscript::is_same(Tensor a, Tensor b) -> bool")
def is_same(a: Tensor, b: Tensor) -> bool:
    if is_surely_same(a, b) or not (isinstance(a, Staged) or isinstance(b, Staged)):
        return is_surely_same(a, b)
    values = [each.value for each in (a, b) if isinstance(each, Staged) and each.value]
    if any(map(_is_new, values)) and all(_is_new(v) or v.is_constant or current().is_input(v) for v in values):
        return False
    raise Undecided("whether two tensors are one")
