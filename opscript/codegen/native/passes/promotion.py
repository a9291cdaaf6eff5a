"""Keeping in a variable the element that a loop updates. It is still stored on each pass, since a check may fail."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.passes import addresses
from opscript.codegen.native.passes.ranges import Ranges
from opscript.codegen.native.passes.variables import is_variable, set_by
from opscript.codegen.native.plan import (
    Assign,
    Check,
    Compute,
    Foreign,
    Move,
    Nest,
    Scope,
    Step,
    Store,
    all_steps,
    bodies,
    touched,
)
from opscript.types import sizes
from opscript.types.sizes import Symbol


def with_elements_promoted(loop: Scope, ranges: Ranges) -> list[Step]:
    """Without a check in the loop, LLVM does this by itself."""
    steps = list(all_steps([loop]))
    nests = [nest for step in steps if isinstance(step, Compute) for nest in step.nests]
    is_innermost = sum(isinstance(step, Scope) and step.again is not None for step in steps) == 1
    has_checks = any(isinstance(step, Check) for step in steps)
    if not is_innermost or not has_checks or any(nest.loops or nest.inner or nest.checks for nest in nests):
        return [loop]
    changing = {symbol for step in steps for symbol in set_by(step)}
    stored = dict.fromkeys(store.target for nest in nests for store in nest.stores)
    before: list[Step] = []
    for element in stored:
        is_alone = sum(other.storage is element.storage for other in stored) == 1
        if is_alone and not is_variable(element.storage) and changing.isdisjoint(sizes.symbols(element.address)):
            if _is_only_written_by_nests(element, steps) and addresses.is_in_span(element, ranges) == ():
                held = Symbol(f"$held{len(before)}_{element.storage.element}")
                before.append(Assign({held: expressions.load_part(*element)}))
                _promote(loop.steps, element, held)
    return [*before, loop]


def _is_only_written_by_nests(element: Access, steps: Sequence[Step]) -> bool:
    is_plain = all(not isinstance(step, Foreign | Move) or element.storage not in touched(step) for step in steps)
    return is_plain and not any(isinstance(step, Compute) and element.storage in step.fresh for step in steps)


def _promote(steps: list[Step], element: Access, held: Symbol) -> None:
    variable = expressions.variable(held, element.storage.element)
    following = expressions.variable(held._replace(name=f"{held.name}'"), variable.dtype)

    def promoted(nest: Nest) -> list[Step]:
        nest = nest.with_roots(expressions.replace(nest.roots, {expressions.load_part(*element): variable}))
        value = dict(nest.stores).get(element)
        if value is None:
            return [Compute([nest])]
        nest.stores = [Store(target, following if target == element else each) for target, each in nest.stores]
        return [Assign({following.data: value}), Compute([nest]), Assign({held: following})]

    rewritten: list[Step] = []
    for step in steps:
        for body in bodies(step):
            _promote(body, element, held)
        if isinstance(step, Compute) and any(element in nest.accesses() for nest in step.nests):
            rewritten += [Compute([], step.fresh), *(each for nest in step.nests for each in promoted(nest))]
        else:
            rewritten.append(step)
    steps[:] = rewritten
