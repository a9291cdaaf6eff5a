"""Union splitting: a node that takes a `Variant` is evaluated for each alternative, under a test of the tag.

So `max(0.0, x[i])`, or a `best` that starts as None, stays in native code with exactly Python's types.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from opscript import types
from opscript.ir import Exit, Kind, Node
from opscript.jit.passes.specialize.branches import Branches
from opscript.jit.passes.specialize.jumps import Outcome
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.numbers import Numbers
from opscript.jit.passes.specialize.values import Known, Variant, is_number, known_type, tuple_like
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import StagedTensor
from opscript.types import Type, dtypes

_MAX_COPIES = 16  # of one node
_WINS_IF = {"py::min": "lt", "py::max": "gt"}  # how the second operand must compare with the first

Step = Callable[..., Outcome]


class Variants:
    def __init__(self, branches: Branches, numbers: Numbers, step: Step) -> None:
        self.residual, self.branches, self.numbers, self._plain_step = branches.residual, branches, numbers, step

    def step(self, node: Node, *arguments: Known) -> Outcome:
        """A node that is not control flow, whose arguments may be variants."""
        if self.residual.mode is not Mode.NATIVE or node.kind in _ONLY_MOVING:
            return self._plain_step(node, *arguments)
        if not any(True for _ in _variants_in(arguments)):
            return self._single(node, *arguments)
        if node.kind == Kind.REFINE:
            return Outcome(Exit.YIELD, [_narrowed(arguments[0], node.output.type)])
        if _takes_numbers_as_floats(node, arguments):  # one copy will do, and it can still fuse with its neighbours
            arguments = tuple(map(self._as_float, arguments))
        return self.split(arguments, functools.partial(self._single, node))

    def split(self, values: Sequence[Known], use: Step) -> Outcome:
        """Evaluate `use(*values)` with each variant among the values as each of its alternatives."""
        variants = list(dict.fromkeys(_variants_in(values)))
        if not variants:
            return use(*values)
        first = variants[0]
        if math.prod(len(each.alternatives) for each in variants) > _MAX_COPIES:
            return self.split(_replaced(values, first, self.residual.lift(self.residual.materialize(first))), use)

        def among(tags: list[int]) -> Outcome:
            if len(tags) == 1:
                return self.split(_replaced(values, first, first.alternatives[tags[0]]), use)
            is_first = self.residual.lift(self.residual.has_tag(first, tags[0]))
            return self.branches.fork(is_first, lambda: among(tags[:1]), lambda: among(tags[1:]))

        return among(list(first.alternatives))

    def _single(self, node: Node, *arguments: Known) -> Outcome:
        """`min` and `max` of two classes of number make a variant."""
        if node.kind in _WINS_IF and all(map(is_number, arguments)) and len(set(map(known_type, arguments))) == 2:
            first, second = arguments
            wins = self.numbers.scalar(_WINS_IF[node.kind], second, first)
            return self.branches.fork(wins, lambda: Outcome(Exit.YIELD, [second]), lambda: Outcome(Exit.YIELD, [first]))
        return self._plain_step(node, *arguments)

    def _as_float(self, value: Known) -> Known:
        if not isinstance(value, Variant):
            return value
        return self.split([value], lambda number: Outcome(Exit.YIELD, [self.numbers.scalar("float", number)])).values[0]


_ONLY_MOVING = (Kind.CONSTANT, Kind.TUPLE_CONSTRUCT, Kind.TUPLE_INDEX, Kind.TUPLE_UNPACK)


def _variants_in(values: Sequence[Known]) -> Iterator[Variant]:
    for value in values:
        if isinstance(value, Variant):
            yield value
        elif isinstance(value, tuple):
            yield from _variants_in(value)


def _replaced(values: Sequence[Known], old: Variant, new: Known) -> list[Known]:
    return [
        tuple_like(value, _replaced(value, old, new)) if isinstance(value, tuple) else new if value is old else value
        for value in values
    ]


def _narrowed(value: Known, type_: Type) -> Known:
    """Drop the alternatives that a test has ruled out. The class of a number may be only a claim, so all stay."""
    if not isinstance(value, Variant):
        return value
    if types.meet(type_, types.SCALAR) is not types.NEVER:
        type_ = types.join(type_, types.SCALAR)
    kept = {tag: each for tag, each in value.alternatives.items() if types.is_subtype(known_type(each), type_)}
    return next(iter(kept.values())) if len(kept) == 1 else Variant(value.tag, kept or value.alternatives)


def _takes_numbers_as_floats(node: Node, arguments: Sequence[Known]) -> bool:
    """Whether it is pointwise on floating tensors, where an int counts for the same as the float that equals it."""
    tensors = [each.type for each in arguments if isinstance(each, StagedTensor)]
    if not tensors or not all(each.dtype is not None and dtypes.is_floating(each.dtype) for each in tensors):
        return False
    are_numbers = all(each.type == types.join(types.INT, types.FLOAT) for each in _variants_in(arguments))
    return are_numbers and node.is_operator and find_operator(node.kind, node.overload).pointwise is not None
