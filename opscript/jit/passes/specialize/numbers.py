"""Python's operators on staged numbers: formulas for ints, and proofs from their bounds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from opscript import types
from opscript.jit.passes.specialize.checks import Checks
from opscript.jit.passes.specialize.guards import OPPOSITES
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, formula, is_constant
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import Staged, staged_size
from opscript.types import Type, sizes
from opscript.types.sizes import Size

# (name, number of operands) -> the formula of the result
_FORMULAS: dict[tuple[str, int], Callable[..., Size]] = {
    **{(name, 2): getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    ("min", 2): sizes.minimum,
    ("max", 2): sizes.maximum,
    ("neg", 1): operator.neg,
    ("int", 1): lambda size: size,
    ("pos", 1): lambda size: size,
}
_NEVER_RAISING = {*OPPOSITES, "and_", "or_", "not_"}
_EXAMPLES: dict[Type, object] = {types.BOOL: True, types.INT: 3, types.FLOAT: 0.5, types.COMPLEX: 0.5j}
_MAX_FORMULA_LENGTH = 200
DIVMOD = "py::divmod"  # it becomes a division and a remainder


class Numbers:
    def __init__(self, residual: Residual, checks: Checks) -> None:
        self.residual, self.guards, self.checks = residual, residual.guards, checks

    def scalar(self, name: str, *operands: Known) -> Known:
        """The operator `py::name`, for staged Python code."""
        if (shortcut := self._simplify(name, operands)) is not None:
            return shortcut
        chosen, found = get_overloads(f"py::{name}").match([types.type_of(operand) for operand in operands])
        defaults = [argument.default_value for argument in chosen.schema.arguments[len(operands) :]]
        return self.apply(chosen, [*operands, *defaults], found.result)

    def apply(self, chosen: Operator, operands: Sequence[Known], declared: Type) -> Known:
        residual, name = self.residual, chosen.name.removeprefix("py::")
        if all(map(is_constant, operands)):
            return chosen.kernel(*operands)
        shortcut = self._simplify(name, operands)
        size = formula(shortcut)
        needs_node = shortcut is None or (isinstance(shortcut, Staged) and shortcut.value is None)
        if not needs_node:
            return shortcut
        if chosen.name == DIVMOD:
            return self.scalar("floordiv", *operands), self.scalar("mod", *operands)
        if declared == types.SCALAR and residual.mode is Mode.INFER and name != "pow":  # its operands may be known now
            chosen, found = get_overloads(chosen.name).match([types.type_of(operand) for operand in operands])
            declared = found.result
        inputs = [residual.materialize(operand) for operand in operands]
        result = types.INT if size is not None else self._exact_type(chosen, operands) or declared
        emit = residual.emit_safe if size is not None or name in _NEVER_RAISING else residual.emit
        output = emit(chosen.name, inputs, [result], chosen.overload_name).output
        if size is not None and len(str(size)) > _MAX_FORMULA_LENGTH:
            size = residual.scopes.fresh_symbol(*sizes.bounds(size))
        return residual.lift(output, size)

    def _exact_type(self, chosen: Operator, operands: Sequence[Known]) -> Type | None:
        """The class of the result, where the classes of the operands are certain and settle it."""
        kinds = {types.type_of(operand) for operand in operands} - {types.NONE}
        if self.residual.mode is not Mode.NATIVE or not kinds <= _EXAMPLES.keys():
            return None
        if chosen.name in ("py::min", "py::max"):
            return types.join(*kinds)
        examples = [_EXAMPLES[each.type] if isinstance(each, Staged) else each for each in operands]
        try:
            return types.type_of(chosen.kernel(*examples))
        except (ArithmeticError, ValueError, TypeError):
            return None

    def _simplify(self, name: str, operands: Sequence[Known]) -> Known:
        """The result, if it needs no node of its own; otherwise None."""
        formulas = [self.guards.settled(size) for size in map(formula, operands) if size is not None]
        if len(formulas) < len(operands):
            return _simplify_logic(name, operands)
        if name in OPPOSITES:
            return _compare(name, formulas[0] - formulas[1])
        if name == "bool":
            return _compare("ne", formulas[0])
        if name in ("floordiv", "mod") and not self._make_positive(formulas[1]):
            return None
        rule = _FORMULAS.get((name, len(formulas)))
        return rule and staged_size(rule(*formulas))

    def _make_positive(self, divisor: Size) -> bool:
        """Make sure that a divisor is positive, where that is its usual sign, so that the quotient has a formula."""
        low, high = sizes.bounds(divisor)
        if low > 0:
            return True
        if (example := self.guards.example(divisor)) is not None:
            return example > 0 and self.guards.compare("gt", divisor)
        if low < 0 or high == 0:
            return False
        self.checks.check(self.scalar("ne", staged_size(divisor), 0), "division by zero", ZeroDivisionError)
        return True


def _simplify_logic(name: str, operands: Sequence[Known]) -> Known:
    if name not in ("bool", "and_", "or_") or any(types.type_of(each) is not types.BOOL for each in operands):
        return None
    if name == "bool":
        return operands[0]
    for known, other in (operands, operands[::-1]):
        if isinstance(known, bool):
            return other if known == (name == "and_") else known
    return None


def _compare(relation: str, size: Size) -> bool | None:
    """`size <relation> 0`, if the bounds prove it one way or the other."""
    low, high = sizes.bounds(size)
    test = getattr(operator, relation)
    outcomes: set[bool] = {test(each, 0) for each in (low, high, min(max(0, low), high)) if not math.isnan(each)}
    return outcomes.pop() if len(outcomes) == 1 else None
