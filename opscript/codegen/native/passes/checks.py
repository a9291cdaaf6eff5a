"""Where each check goes, and what its failure hands over.

A check between two nests keeps them from fusing, so checks move ahead of nests wherever that cannot show.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, Refused
from opscript.codegen.native.plan import (
    Cause,
    Check,
    Compute,
    Failure,
    Foreign,
    Let,
    Plan,
    Result,
    Scope,
    Step,
    all_steps,
    bodies,
)
from opscript.codegen.native.plan.values import storages_in
from opscript.ir import Value

Capture = Callable[[Failure], dict[Value, Result]]

_MAY_TRAP = ("quotient", "rest")  # only after their own checks


class Progress(IntEnum):
    """The most that a call may have done by some step."""

    NOTHING = 0
    WORK = 1
    WRITES = 2  # that the caller can see


def place_checks(plan: Plan, capture: Capture) -> None:
    """Raises `Refused` for an assumption that can be tested only after a write."""
    if _progress(all_steps(plan.steps)) is Progress.WRITES:
        _move_invariants_to_the_start(plan)
    _Placer(capture).arrange(plan.steps, Progress.NOTHING)


def _progress(steps: Iterable[Step]) -> Progress:
    found = Progress.NOTHING
    for step in steps:
        match step:
            case Compute(nests) if any(nest.writes_outside for nest in nests):
                return Progress.WRITES
            case Foreign(is_pure=False):
                return Progress.WRITES
            case Compute() | Foreign():
                found = Progress.WORK
            case Scope() if step.again:
                found = Progress.WORK
    return found


def _has(root: Expr, *operations: str) -> bool:
    return any(expr.op in operations for expr in expressions.walk([root]))


def _move_invariants_to_the_start(plan: Plan) -> None:
    """A limit that the arguments settle is tested first, even if the call might not reach it."""
    known = set(plan.inputs)
    first: list[Step] = []

    def remove_from(steps: list[Step]) -> None:
        kept: list[Step] = []
        for step in steps:
            match step:
                case Let(symbol, value) if value.symbols <= known and not _has(value, "load", *_MAY_TRAP):
                    known.add(symbol)
                    first.append(step)
                case Check(condition, failure) if (
                    failure.cause is not Cause.ERROR
                    and condition.op != "const"
                    and condition.symbols <= known
                    and not _has(condition, "load", *_MAY_TRAP)
                ):
                    first.append(step)
                case _:
                    kept.append(step)
                    for body in bodies(step):
                        remove_from(body)
        steps[:] = kept

    remove_from(plan.steps)
    plan.steps[:0] = first


class _Placer:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture

    def arrange(self, steps: list[Step], progress: Progress) -> Progress:
        arranged: list[Step] = []
        waiting: Compute | None = None  # the latest nests, which scalar steps may still pass
        before = progress  # the waiting nests
        for step in steps:
            if isinstance(step, Compute):
                if waiting is None:
                    waiting, before = Compute(), progress
                waiting.nests += step.nests
                waiting.fresh += step.fresh
                for check in (check for nest in step.nests for check in nest.checks):
                    check.failure.state = self.capture(check.failure)
                progress = max(progress, _progress([step]))
            elif waiting and self._passes(step, waiting, before):
                arranged.append(step)
            else:
                arranged += [waiting, step] if waiting else [step]
                waiting, progress = None, self._settle(step, progress)
        steps[:] = [*arranged, waiting] if waiting else arranged
        return progress

    def _passes(self, step: Step, compute: Compute, before: Progress) -> bool:
        """Whether a step may run ahead of nests. If so, a check's failure is settled for that place."""
        if isinstance(step, Let):
            return not _has(step.value, "load")
        if not isinstance(step, Check) or _has(step.condition, "load"):
            return False
        is_unseen = not any(nest.checks or nest.writes_outside for nest in compute.nests)
        if step.failure.cause is Cause.ERROR and before is not Progress.NOTHING and is_unseen:
            state = self.capture(step.failure)
            if all(storage.is_external for result in state.values() for storage in storages_in(result)):
                step.failure.state = state
                return True
        return before is not Progress.WRITES

    def _settle(self, step: Step, progress: Progress) -> Progress:
        """Decide how a step that stays where it is fails. Returns the progress after it."""
        if isinstance(step, Check):
            failure = step.failure
            if failure.cause is Cause.ASSUMPTION and progress is Progress.WRITES:
                raise Refused(failure.place.node, f"it could find only after a write that {failure.reason}")
            if progress is Progress.WRITES or (progress is Progress.WORK and failure.cause is Cause.ERROR):
                failure.state = self.capture(failure)
        if isinstance(step, Scope) and step.again:
            progress = max(progress, _progress(all_steps([step])))
        return max([progress, _progress([step]), *(self.arrange(body, progress) for body in bodies(step))])
