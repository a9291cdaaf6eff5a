"""The script's own loops: choosing, from the outside in, which lose their checks and which become nests."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.passes.hoisting import Hoister
from opscript.codegen.native.passes.ranges import Ranges, as_test
from opscript.codegen.native.passes.variables import set_by
from opscript.codegen.native.plan import Branch, Compute, Plan, Scope, Step, all_steps, bodies
from opscript.types import sizes
from opscript.types.sizes import Size

_MAX_COPIED_STEPS = 400


def improve_loops(plan: Plan, may_guard: bool) -> None:
    def may_assume(premise: Size) -> bool:
        return may_guard and sizes.symbols(premise) <= plan.inputs and plan.example(premise) >= 0

    # What the arguments settle becomes a guard of the whole plan, and so needs no second version of any loop.
    hoister = Hoister(follows_example=True)
    plan.steps = hoister.steps(plan.steps, Ranges(plan.formulas, may_assume))
    plan.guards += _tests(hoister.premises)
    for storage, (shape, strides) in hoister.shapes.items():
        storage.shape, storage.strides = shape, strides
    _version_loops(plan, plan.steps)


def _version_loops(plan: Plan, steps: list[Step]) -> None:
    for position, step in enumerate(steps):
        if isinstance(step, Scope) and step.counter and _is_scalar(step):
            changing = {symbol for each in all_steps([step]) for symbol in set_by(each)}

            def may_assume(premise: Size, changing: set[sizes.Symbol] = changing) -> bool:
                symbols = sizes.symbols(premise)
                return symbols.isdisjoint(changing) and (not symbols <= plan.inputs or plan.example(premise) >= 0)

            hoister = Hoister(follows_example=False)
            (fast,) = hoister.steps([step], Ranges(plan.formulas, may_assume))
            if hoister.premises:
                steps[position] = Branch(_conjunction(_tests(hoister.premises)), [fast], [step])
                step = fast
        for body in bodies(step):
            _version_loops(plan, body)


def _is_scalar(loop: Scope) -> bool:
    """Whether a loop's checks are a real part of its work, and a second version of it is quick to compile."""
    steps = list(all_steps(loop.steps))
    nests = [nest for step in steps if isinstance(step, Compute) for nest in step.nests]
    return len(steps) <= _MAX_COPIED_STEPS and not any(nest.loops or nest.inner for nest in nests)


def _tests(premises: Iterable[Size]) -> list[Expr]:
    """Of premises that differ only in their constants, the strictest stands for all."""
    strictest: dict[Size, int] = {}
    for premise in premises:
        fixed = sizes.terms(premise).get((), 0)
        strictest[premise - fixed] = min(fixed, strictest.get(premise - fixed, fixed))
    return [as_test(rest + fixed) for rest, fixed in strictest.items()]


def _conjunction(tests: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, tests)
