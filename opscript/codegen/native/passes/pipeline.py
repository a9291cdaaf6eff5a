"""The passes over a plan, in their order."""

from __future__ import annotations

from opscript.codegen.native.passes.counters import remove_checks_on_counters
from opscript.codegen.native.passes.fusion import fuse
from opscript.codegen.native.passes.variables import remove_unread_variables
from opscript.codegen.native.plan import Plan, Scope, all_steps


def optimise(plan: Plan, may_guard: bool) -> None:
    """If it `may_guard`, the plan may come to suit only calls that are like the example."""
    fuse(plan)
    if any(isinstance(step, Scope) and step.again for step in all_steps(plan.steps)):
        from opscript.codegen.native.passes.loops import improve_loops  # long to import

        remove_checks_on_counters(plan)
        improve_loops(plan, may_guard)
        remove_unread_variables(plan)
        fuse(plan)
