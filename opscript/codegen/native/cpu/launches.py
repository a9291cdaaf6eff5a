"""Whether the code between a plan's kernels runs too little to be worth optimising, as a model's does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.native.cpu.scheduler import Schedule
from opscript.codegen.native.cpu.tuning import Tuning
from opscript.codegen.native.plan import Compute, Plan, Scope, Step, all_steps, bodies


class _Cycles(NamedTuple):
    in_kernels: int
    between: int  # if that code is not optimised


def only_launches(plan: Plan, schedule: Schedule, tuning: Tuning) -> bool:
    """The more kernels there are, the more compiling is saved, and the more of each call may be given up for that."""

    def count(steps: Sequence[Step]) -> _Cycles:
        in_kernels = between = 0
        for step in steps:
            groups = schedule.groups[step] if isinstance(step, Compute) and not step.is_rare else []
            inner, passes = count([each for body in bodies(step) for each in body]), _fixed_passes(step) or 1
            in_kernels += sum(plan.example(group.cycles) for group in groups) + inner.in_kernels * passes
            between += tuning.unoptimised_step + tuning.unoptimised_launch * len(groups) + inner.between * passes
        return _Cycles(in_kernels, between)

    if (launches := len(schedule.all_groups())) < tuning.many_launches:
        return False
    share = min(launches * tuning.share_per_launch, tuning.most_unoptimised_share)
    open_loops = [step.steps for step in all_steps(plan.steps) if isinstance(step, Scope) and not _fixed_passes(step)]
    return all(cycles.between <= share * cycles.in_kernels for cycles in map(count, [plan.steps, *open_loops]))


def _fixed_passes(step: Step) -> int | None:
    """None for a loop that may run any number of times."""
    if not isinstance(step, Scope) or step.again is None:
        return 1
    return step.counter.extent if step.counter and isinstance(step.counter.extent, int) else None
