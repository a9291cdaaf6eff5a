"""An int that starts small and only ever moves by small steps would take years to outgrow 64 bits."""

from __future__ import annotations

from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.passes.magnitudes import MAX_PASSES, Magnitudes
from opscript.codegen.native.passes.variables import set_by
from opscript.codegen.native.plan import Assign, Check, Let, Plan, Scope, all_steps, bodies
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.types import dtypes, sizes
from opscript.types.sizes import Symbol

_MAX_STEP = 32


def remove_checks_on_counters(plan: Plan) -> None:
    steps = list(all_steps(plan.steps))
    counters = _counters(plan)
    for body in (plan.steps, *(body for step in steps for body in bodies(step))):
        body[:] = [step for step in body if not (isinstance(step, Check) and _only_counts(step.condition, counters))]


def _counters(plan: Plan) -> set[Symbol]:
    """The largest set of variables that get only small numbers, and each other's values give or take a step."""
    steps = list(all_steps(plan.steps))
    values = [
        pair for step in steps if isinstance(step, Let | Assign) for pair in zip(set_by(step), scalar_roots(step))
    ]
    found = {symbol for step in steps if isinstance(step, Let | Assign | Scope) for symbol in set_by(step)}
    found = (found - plan.inputs) | {symbol for symbol in plan.inputs if symbol.low >= 0}  # those are sizes
    while lost := {symbol for symbol, value in values if symbol in found and not _is_counted(value, found)}:
        found -= lost
    return found


def _is_counted(value: Expr, counters: set[Symbol]) -> bool:
    if value.dtype != dtypes.INT64:
        return False
    match value.op:
        case "variable":
            return value.data in counters
        case "size" if abs(fixed := sizes.terms(value.data).get((), 0)) <= _MAX_STEP:
            return sizes.as_symbol(value.data - fixed) in counters
        case "add" | "sub":
            return _is_a_step(value, counters)
        case "select":
            return all(_is_counted(side, counters) for side in value.args[1:])
    return Magnitudes().of(value) <= MAX_PASSES


def _is_a_step(arithmetic: Expr, counters: set[Symbol]) -> bool:
    orders = arithmetic.args, arithmetic.args[::-1]
    return any(_is_small(step) and _is_counted(start, counters) for start, step in orders)


def _is_small(step: Expr) -> bool:
    return (
        abs(step.data) <= _MAX_STEP if step.op == "const" else step.op == "cast" and step.args[0].dtype == dtypes.BOOL
    )


def _only_counts(condition: Expr, counters: set[Symbol]) -> bool:
    if condition.op != "xor" or (overflow := condition.args[0]).op != "overflows":
        return False
    return overflow.data in ("add", "sub") and _is_a_step(overflow, counters)
