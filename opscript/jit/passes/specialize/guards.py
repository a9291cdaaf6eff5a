"""Questions that types cannot answer, settled by an example call under guards that later calls must pass."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from opscript.ir import Value
from opscript.jit.passes.specialize.values import fold, formula
from opscript.ops.core.registry import maker_of
from opscript.ops.core.staged import Staged, Undecided
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

Shape = tuple[Size | None, ...]

OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


class Guards:
    """With no examples, every question is `Undecided`."""

    def __init__(self, formulas: Mapping[Value, Size]) -> None:
        self.examples: dict[Symbol, int] = {}
        self.example_floats: dict[Value, float] = {}
        self.comparisons: dict[tuple[str, Size], None] = {}  # with 0
        self.pinned: dict[Value, float] = {}  # inputs that must have these values
        self._formulas = formulas
        self._fixed: dict[Size, int] = {}  # formulas, less their constant terms, that a guard leaves one value

    def settled(self, size: Size) -> Size:
        """A formula, given what the guards have fixed."""
        if not self._fixed or isinstance(size, int):
            return size
        constant = size.terms.get((), 0)
        fixed = self._fixed.get(size - constant)
        return size if fixed is None else fixed + constant

    def settled_shape(self, shape: Shape) -> Shape:
        return tuple(size and self.settled(size) for size in shape) if self._fixed else shape

    def example(self, size: Size) -> int | None:
        try:
            found = sizes.substitute(size, self.examples)
        except ZeroDivisionError:  # on a path that the example does not take
            return None
        return found if isinstance(found, int) else None

    def compare(self, relation: str, size: Size) -> bool:
        """Compare with 0 as the example does, and require the same of every call."""
        example = self._required_example(size)
        holds: bool = getattr(operator, relation)(example, 0)
        if not isinstance(size, int):
            relation = relation if holds else OPPOSITES[relation]
            self.comparisons[relation, size] = None
            if relation == "eq":
                constant = size.terms.get((), 0)
                self._fixed.update({size - constant: -constant, constant - size: constant})
        return holds

    def decide(self, scalar: Staged, may_pin: bool = True) -> object:
        """The value of a number or a condition. Unless it `may_pin`, no guard fixes a number outright."""
        if (size := formula(scalar)) is not None:
            return self._pin(size)
        assert scalar.value is not None
        return self._value_of(scalar.value, may_pin)

    def _required_example(self, size: Size) -> int:
        if (example := self.example(size)) is None:
            raise Undecided("a size that is known only at run time")
        return example

    def _pin(self, size: Size) -> int:
        example = self._required_example(size)
        self.compare("eq", size - example)
        return example

    def _value_of(self, value: Value, may_pin: bool) -> object:
        if value.is_constant:
            return value.constant
        if may_pin and value in self._formulas:
            return self._pin(self._formulas[value])
        if may_pin and value in self.example_floats:
            return self.pinned.setdefault(value, self.example_floats[value])
        node, maker = value.node, maker_of(value)
        if node is None or maker is None or maker.namespace not in ("py", "math"):
            raise Undecided("a number that is computed at run time")
        if node.kind == "py::bool" and node.inputs[0] in self._formulas:
            return self.compare("ne", self._formulas[node.inputs[0]])
        if (relation := node.kind.removeprefix("py::")) in OPPOSITES:
            left, right = (formula(v.constant) if v.is_constant else self._formulas.get(v) for v in node.inputs)
            if left is not None and right is not None:
                return self.compare(relation, left - right)
        return fold(maker, [self._value_of(each, may_pin) for each in node.inputs])
