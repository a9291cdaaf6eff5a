"""Adding up gradients, from the last call to the first. Both the graph pass and the tape go through here.

Most tensors' gradients are plain sums. A tensor that is written to, or read in a loop, has a *buffer* instead. The
gradient of its view is the same view of that buffer: a read adds to it, and a write takes out what it holds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.ops.core.declare import call_operator
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.registry import aten
from opscript.ops.derivatives.rules import pull_back


class Call(NamedTuple):
    """Its tensors are arrays, or values of a graph. For a write, the operator is the one that returns a new tensor."""

    operator: Operator
    arguments: Sequence[Any]
    results: Sequence[Any]
    # The same, as they were at the time: with copies of those that have been written to since.
    old_arguments: list[Any]
    old_results: list[Any]
    is_write: bool = False


class Adjoints:
    """Tensors are told apart by their ids, so whoever fills the tables keeps them alive."""

    def __init__(self) -> None:
        self.views: dict[int, Call] = {}  # that lead to a buffer
        self.buffers: dict[int, Any] = {}
        self.sums: dict[int, Any] = {}

    def is_active(self, tensor: object) -> bool:
        """Whether it needs a gradient."""
        raise NotImplementedError

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a function of operators on tensors."""
        raise NotImplementedError

    def buffer_of(self, tensor: object) -> Any:
        """None for a tensor with no buffer, and for a view that cannot be taken of one."""
        if (view := self.views.get(id(tensor))) is None:
            return self.buffers.get(id(tensor))
        if not self.can_follow(view) or (base := self.buffer_of(view.arguments[0])) is None:
            return None
        return self.run(functools.partial(call_operator, view.operator), base, *view.arguments[1:])

    def can_follow(self, view: Call) -> bool:
        """Buffers are contiguous, whatever their tensors are, and a write to a view of one must reach it."""
        operator = view.operator
        if Trait.OVERLAPS in operator.traits or not operator.is_primitive:
            return False
        base = self.views.get(id(view.arguments[0]))
        needs_order = bool(operator.traits & (Trait.MAY_COPY | Trait.MAY_FAIL))
        while needs_order and base is not None:
            if Trait.KEEPS_ORDER not in base.operator.traits:
                return False
            base = self.views.get(id(base.arguments[0]))
        return True

    def add(self, tensor: object, gradient: Any) -> None:
        if gradient is None or not self.is_active(tensor):
            return
        if (buffer := self.buffer_of(tensor)) is not None:
            self.run(aten.add_, buffer, gradient)
        elif (view := self.views.get(id(tensor))) is not None:
            self._pull(view, gradient, [0])
        elif (earlier := self.sums.get(id(tensor))) is not None:
            self.sums[id(tensor)] = self.run(aten.add, earlier, gradient)
        else:
            self.sums[id(tensor)] = gradient

    def take(self, tensor: object) -> Any:
        """The whole gradient of a tensor that is no view, or None for zero."""
        return self.buffers.pop(id(tensor), None) if id(tensor) in self.buffers else self.sums.pop(id(tensor), None)

    def reverse(self, call: Call) -> None:
        """Pass the gradients of a call's results on to its arguments."""
        wanted = [at for at, each in enumerate(call.arguments) if any(map(self.is_active, _items(each)))]
        if call.is_write:
            self._reverse_write(call, wanted)
            return
        gradients = tuple(map(self.take, call.results))
        if wanted and any(each is not None for each in gradients):
            self._pull(call, gradients if len(gradients) > 1 else gradients[0], wanted)

    def _reverse_write(self, call: Call, wanted: Sequence[int]) -> None:
        buffer = self.buffer_of(call.arguments[0])
        gradient = self.run(aten.clone, buffer)
        overwritten, *others = self._gradients(call, gradient, wanted)
        if overwritten is None:
            self.run(aten.zero_, buffer)
        elif overwritten is not gradient:
            self.run(aten.copy_, buffer, overwritten)
        self._add_all(call, wanted[1:], others)

    def _pull(self, call: Call, gradient: object, wanted: Sequence[int]) -> None:
        self._add_all(call, wanted, self._gradients(call, gradient, wanted))

    def _gradients(self, call: Call, gradient: object, wanted: Sequence[int]) -> Any:
        result = tuple(call.old_results) if len(call.old_results) > 1 else next(iter(call.old_results), None)
        return self.run(functools.partial(pull_back, call.operator, wanted), gradient, result, *call.old_arguments)

    def _add_all(self, call: Call, positions: Sequence[int], gradients: Sequence[Any]) -> None:
        for position, gradient in zip(positions, gradients):
            for tensor, part in zip(_items(call.arguments[position]), _items(gradient)):
                self.add(tensor, part)


def _items(argument: object) -> Sequence[object]:
    return argument if isinstance(argument, list | tuple) else [argument]
