"""Staged numbers: formulas for ints, proofs from their bounds, and guards where an example decides."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from opscript import types
from opscript.ir import Block, Exit, Kind, Value
from opscript.jit.passes.specialize.builder import Builder
from opscript.jit.passes.specialize.values import formula, is_constant
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import find_operator, get_overloads
from opscript.ops.core.staged import Staged, StagedNumber, Undecided, staged_size
from opscript.types import Type, sizes
from opscript.types.sizes import Size

_ARITHMETIC: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    "iadd": operator.add,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "int": lambda size: size,
    "pos": lambda size: size,
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_EXAMPLES: dict[Type, Any] = {types.BOOL: True, types.INT: 3, types.FLOAT: 0.5}
_MAX_FORMULA_LENGTH = 200


class NumberStage(Builder):
    def scalar(self, name: str, *operands: Any) -> Any:
        if (shortcut := self._simplify(name, operands)) is not None:
            return shortcut
        chosen, found = get_overloads(f"py::{name}").match([types.type_of(operand) for operand in operands])
        defaults = [argument.default_value for argument in chosen.schema.arguments[len(operands) :]]
        return self.on_numbers(chosen, [*operands, *defaults], found.result)

    def on_numbers(self, chosen: Operator, operands: Sequence[Any], declared: Type) -> Any:
        """One of Python's operators, at least one of whose operands is a staged number."""
        name = chosen.name.removeprefix("py::")
        if all(map(is_constant, operands)):
            return chosen.kernel(*operands)
        shortcut = self._simplify(name, operands)
        size = formula(shortcut)
        if shortcut is not None and (size is None or isinstance(size, int) or shortcut.value is not None):
            return shortcut
        if name == "divmod":
            return self.scalar("floordiv", *operands), self.scalar("mod", *operands)
        inputs = [self.materialize(operand) for operand in operands]
        result = types.INT if size is not None else self._exact_type(chosen, operands) or declared
        emit = self.emit_safe if size is not None or name in (*_OPPOSITES, "and_", "or_", "not_") else self.emit
        output = emit(chosen.name, inputs, [result], overload=chosen.overload_name).output
        if size is not None and len(str(size)) > _MAX_FORMULA_LENGTH:
            size = self.fresh_symbol(*sizes.bounds(size))
        return self.lift(output, size)

    def _exact_type(self, chosen: Operator, operands: Sequence[Any]) -> Type | None:
        """The class of the result, where the classes of the operands are certain and settle it."""
        kinds = {types.type_of(operand) for operand in operands} - {types.NONE}
        if not self.is_exact or not kinds <= _EXAMPLES.keys():
            return None
        if chosen.name in ("py::min", "py::max"):
            return types.join(*kinds)
        examples = [_EXAMPLES[each.type] if isinstance(each, Staged) else each for each in operands]
        try:
            return types.type_of(chosen.kernel(*examples))
        except (ArithmeticError, ValueError, TypeError):
            return None

    def _simplify(self, name: str, operands: Sequence[Any]) -> Any:
        """The result, if it needs no node of its own."""
        kinds = [types.type_of(operand) for operand in operands]
        if kinds == [types.BOOL] * 2 and name in ("and_", "or_"):
            for known, other in (operands, operands[::-1]):
                if isinstance(known, bool):
                    return other if known == (name == "and_") else known
        if kinds == [types.BOOL] and name == "bool":
            return operands[0]
        formulas = [formula(operand) for operand in operands]
        if any(each is None for each in formulas):
            return None
        formulas = [self.settled(each) for each in formulas]
        if name in _OPPOSITES:
            return _compare(name, formulas[0] - formulas[1])
        if name == "bool":
            return _compare("ne", formulas[0])
        if name in ("floordiv", "mod") and not _compare("gt", formulas[1]) and not self._assume_positive(formulas[1]):
            return None
        if name in _ARITHMETIC and len(formulas) == (1 if name in ("neg", "int", "pos") else 2):
            return staged_size(_ARITHMETIC[name](*formulas))
        return None

    def _assume_positive(self, divisor: Size) -> bool:
        """Make sure that a divisor is positive, where that is its usual sign, so that the quotient has a formula."""
        example = sizes.substitute(divisor, self.hints)
        if isinstance(example, int):
            return example > 0 and self._guard("gt", divisor)
        low, high = sizes.bounds(divisor)
        if low < 0 or high == 0:
            return False
        self.check(self.scalar("ne", staged_size(divisor), 0), "division by zero", ZeroDivisionError)
        return True

    def decide(self, scalar: Staged, may_pin: bool = True) -> Any:
        if (size := formula(scalar)) is None:
            assert scalar.value is not None
            return self._decide_value(scalar.value, may_pin)
        example = self._example(size)
        self._guard("eq", size - example)
        self.fixed[size] = example
        return example

    def _decide_value(self, value: Value, may_pin: bool) -> Any:
        """Unless it `may_pin`, no guard fixes a number outright."""
        if value.is_constant:
            return value.constant
        if may_pin and value in self.result.sizes:
            return self.decide(StagedNumber(value, types.INT, self.result.sizes[value]))  # type: ignore[arg-type]
        if may_pin and value in self.hints:
            self.result.pinned[value] = self.hints[value]
            return self.hints[value]
        node = value.node
        if node is None or not node.kind.startswith(("py::", "math::")):
            raise Undecided("a number that is computed at run time")
        name = node.kind.removeprefix("py::")
        formulas = [each.constant if each.is_constant else self.result.sizes.get(each) for each in node.inputs]
        if name in _OPPOSITES and all(type(each) in (int, sizes.Sym) for each in formulas):
            return self._guard(name, formulas[0] - formulas[1])  # type: ignore[operator]
        return find_operator(node.kind, node.overload).kernel(
            *(self._decide_value(each, may_pin) for each in node.inputs)
        )

    def _example(self, size: Size) -> int:
        example = sizes.substitute(size, self.hints)
        if not isinstance(example, int):
            raise Undecided("a size that is known only at run time")
        return example

    def _guard(self, relation: str, size: Size) -> bool:
        """Compare with 0 as the example does, and require the same of every call."""
        holds: bool = getattr(operator, relation)(self._example(size), 0)
        guard = (relation if holds else _OPPOSITES[relation], size)
        if not isinstance(size, int) and guard not in self.result.guards:
            self.result.guards.append(guard)
        return holds

    def check(self, condition: Any, message: str, error: type[Exception]) -> None:
        if not isinstance(condition, Staged):
            if not condition:
                raise error(message)
            return
        test = self.materialize(self.scalar("bool", condition))
        with self.inside(Block()) as failure:
            failure.close(Exit.RAISE, [] if self.is_exact else [self.materialize(error(message))], self.span)
        self.emit(Kind.IF, [test], [], blocks=[Block(), failure])


def _compare(relation: str, size: Size) -> bool | None:
    """`size <relation> 0`, if the bounds prove it one way or the other."""
    low, high = sizes.bounds(size)
    test = getattr(operator, relation)
    outcomes = {test(each, 0) for each in (low, high, min(max(0, low), high)) if not math.isnan(each)}
    return outcomes.pop() if len(outcomes) == 1 else None
