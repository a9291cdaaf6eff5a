"""Running a shape rule on torch's symbolic sizes, so that `torch.compile` and `torch.export` keep them symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opscript import types
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import Staged, StagedNumber, StagedTensor, Undecided, staged_size
from opscript.types import TensorType, Type, sizes
from opscript.types.containers import map_leaves
from opscript.types.sizes import Size


class _Symbolic(StagedNumber):
    """A SymBool or a SymFloat. A SymInt needs no class of its own, because it has a formula."""

    __slots__ = ("number",)
    number: object


class SymbolicStage:
    """A stage that builds no graph. torch does the arithmetic on sizes, and records a guard for each question."""

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.symbols: dict[str, Size] = {}  # by torch's text for the size
        self.numbers: dict[sizes.Atom, object] = {}
        self.functions: dict[str, Callable[..., object]] = {"min": torch.sym_min, "max": torch.sym_max}
        self.functions["not_"] = torch.sym_not

    def size(self, number: object) -> Size:
        if isinstance(number, int):
            return number
        if (text := str(number)) not in self.symbols:
            self.symbols[text] = sizes.symbol(name := f"s{len(self.symbols)}", float("-inf"))
            self.numbers[sizes.Symbol(name, float("-inf"))] = number
        return self.symbols[text]

    def staged(self, value: object) -> object:
        """One of torch's symbolic numbers as a rule sees it. Any other value stays as it is."""
        if isinstance(value, self.torch.SymInt):
            return staged_size(self.size(value))
        if isinstance(value, self.torch.SymBool | self.torch.SymFloat):
            staged = _Symbolic(None, types.BOOL if isinstance(value, self.torch.SymBool) else types.FLOAT)
            staged.number = value
            return staged
        return value

    def fixed(self, value: object) -> object:
        """A symbolic number's present value, under a guard. Any other value stays as it is."""
        return self.decide(staged) if isinstance(staged := self.staged(value), Staged) else value

    def evaluate(self, size: Size | None) -> Any:
        """The size in torch's terms. None stands for one that depends on the data."""
        if size is None:
            return self.torch.library.get_ctx().new_dynamic_size()
        total = 0
        for monomial, term in sizes.terms(size).items():
            for atom in monomial:
                if isinstance(atom, sizes.Apply):
                    term *= self._apply(atom.name, self.evaluate(atom.left), self.evaluate(atom.right))
                else:
                    term *= self.numbers[atom]  # type: ignore[operator]
            total += term
        return total

    def _apply(self, name: str, *operands: object) -> Any:
        return (self.functions.get(name) or getattr(operator, name))(*operands)

    def _number(self, value: object) -> object:
        if isinstance(value, _Symbolic):
            return value.number
        if isinstance(value, StagedNumber) and value.size is not None:
            return self.evaluate(value.size)
        if isinstance(value, Staged):
            raise Undecided("the contents of a tensor")
        return value

    def _lifted(self, result: object) -> object:
        if not isinstance(result, TensorType):
            return Staged(None, result) if isinstance(result, Type) else result
        if result.shape is not None:
            known = (self.size(self.evaluate(None)) if size is None else size for size in result.shape)
            result = TensorType(result.dtype, tuple(known))
        return StagedTensor(None, result)

    def call(self, operator: Operator, arguments: Sequence[object]) -> object:
        if (rule := operator.decomposition or operator.shape_rule) is None:
            raise Undecided(f"{operator.full_name}, which has no shape rule")
        return map_leaves(self._lifted, rule(*arguments))

    def scalar(self, name: str, *operands: object) -> Any:
        return self.staged(self._apply(name, *map(self._number, operands)))

    def decide(self, scalar: Staged) -> object:
        classes: dict[Type, type] = {types.BOOL: bool, types.INT: int}
        return classes.get(scalar.type, float)(self._number(scalar))

    def contents_of(self, tensor: object) -> None:
        return None

    def is_input(self, value: object) -> bool:
        return False

    def check(self, condition: Staged, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        self.torch._check_with(error, self._number(condition), lambda: message.format(*details))

    def scan(self, *_: object) -> NoReturn:
        raise Undecided("a loop")
