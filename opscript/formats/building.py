"""Adding operator calls and checks to a graph that is read from a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opscript import ir
from opscript.ir import Value
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads

# An array never changes its shape in place, so a model gets the view that has the new shape.
RESHAPING_IN_PLACE = {
    f"aten::{name}_": f"aten::{name}" for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")
}


def missing_operator(name: str) -> NotImplementedError:
    """What a model raises when it reaches an operator that is not defined."""
    return NotImplementedError(f"the model needs the operator {name}; define it with opscript.op before loading")


class Builder(ir.Builder):
    """A builder that finds operators by name."""

    def call(self, name: str, *positional: object) -> Value:
        """The one result of an operator."""
        return self.call_overloads(get_overloads(name), positional, {})[0]

    def call_overloads(
        self, overloads: Overloads, positional: Sequence[object], keywords: Mapping[str, object]
    ) -> list[Value]:
        """Every result of the overload that fits. Raises `NoMatch`."""
        given = [self.value(item) for item in (*positional, *keywords.values())]
        types = [value.type for value in given]
        _, plan = overloads.match(types[: len(positional)], list(zip(keywords, types[len(positional) :])))
        return self.follow(plan, given)
