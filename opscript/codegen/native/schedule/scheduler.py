"""From a plan as it was lowered to one that is ready to emit."""

from __future__ import annotations

import collections

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, of_size
from opscript.codegen.native.plan import (
    Compute,
    Foreign,
    Home,
    Move,
    Nest,
    Plan,
    Scope,
    Step,
    Storage,
    all_steps,
    bodies,
    touched,
)
from opscript.codegen.native.schedule import fusion, grouping, packing
from opscript.codegen.native.schedule.blocking import Analysis, Context
from opscript.codegen.native.schedule.memory import storages_of
from opscript.codegen.native.target import Target
from opscript.types import sizes

_SHORT = 1 << 14


def schedule(plan: Plan, target: Target) -> None:
    fusion.remove_dead_stores(plan)
    for compute in fusion.computes(plan):
        fusion.merge_neighbours(compute)
    fusion.remove_dead_stores(plan)
    scheduler = _Scheduler(plan, target)
    scheduler.fit(plan.steps, None)
    context = Context(target, plan.example, lambda _: False)
    for compute in fusion.computes(plan):
        compute.groups = grouping.form_groups(compute.nests, context)
    plan.once = [grouping.coalesced(nest, 0)[0] for nest in plan.once]
    _find_private_storages(plan)


class _Scheduler:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.writers = collections.Counter(s for c in fusion.computes(plan) for nest in c.nests for s in nest.writes())
        self.moved = {s for step in all_steps(plan.steps) if isinstance(step, Move | Foreign) for s in touched(step)}
        self.packed: dict[object, Access] = {}

    def fit(self, steps: list[Step], loop: tuple[Compute, set[Storage]] | None) -> None:
        """`loop` is where the invariant work of the loop around goes, and the storages that change in that loop."""
        for step in list(steps):
            if isinstance(step, Compute):
                self._fit_nests(step, loop)
            elif isinstance(step, Scope) and step.again:
                before = Compute()
                self.fit(step.steps, (before, _changed(step.steps)))
                steps.insert(steps.index(step), before)
            else:
                for body in bodies(step):
                    self.fit(body, None)

    def _fit_nests(self, compute: Compute, loop: tuple[Compute, set[Storage]] | None) -> None:
        def is_settled(storage: Storage) -> bool:
            return storage.home is Home.FROZEN or (loop is not None and storage not in loop[1])

        context, nests = Context(self.target, self.plan.example, is_settled), []
        self.packed = {key: access for key, access in self.packed.items() if access.storage.home is Home.FROZEN}
        for original in compute.nests:
            if any(storage.is_written for storage in original.writes()):
                self.packed = {}
            pieces = packing.split_reduction(original, context, self._may_be_long(original))
            for piece in pieces:
                piece.blocking = Analysis(piece, context).choose()
                for nest in packing.pack_operands(_reordered(piece, context), context, self.packed):
                    fresh = [storage for storage in nest.writes() if storage not in self.writers]
                    compute.fresh += fresh
                    self.writers.update(fresh)
                    if loop is not None:
                        loop[1].update(fresh)
                    if not self._moves_out(nest, compute, loop):
                        nests.append(nest)
        compute.nests = nests

    def _may_be_long(self, nest: Nest) -> bool:
        """Whether a sum's length is open. One that is short now and that the arguments fix is kept short by a guard."""
        length = sizes.product(loop.extent for loop in nest.inner)
        if isinstance(length, int) or fusion.is_contraction(nest):
            return False
        if sizes.symbols(length) <= self.plan.inputs and self.plan.example(length) <= _SHORT:
            self.plan.guards.append(of_size(length) <= 4 * _SHORT)
            return False
        return True

    def _moves_out(self, nest: Nest, compute: Compute, loop: tuple[Compute, set[Storage]] | None) -> bool:
        """Run a nest before the first call, or before the loop around it, if it would give the same each time."""
        made = nest.writes()
        is_plain = all(s.home is Home.TEMPORARY and self.writers[s] == 1 and not s.is_written for s in made)
        is_static = not nest.free_symbols() and all(isinstance(storage.count, int) for storage in made)
        if nest.conditions or not is_plain or not is_static or made & self.moved or not made <= set(compute.fresh):
            return False
        reads = nest.reads()
        if reads and all(storage.home is Home.FROZEN for storage in reads):
            self.plan.once.append(nest)
            for storage in made:
                storage.home = Home.FROZEN
        elif loop is not None and reads.isdisjoint(loop[1]):
            loop[0].nests.append(nest)
            loop[0].fresh += made
            loop[1].difference_update(made)
        else:
            return False
        compute.fresh = [storage for storage in compute.fresh if storage not in made]
        return True


def _changed(steps: list[Step]) -> set[Storage]:
    found: set[Storage] = set()
    for step in all_steps(steps):
        if isinstance(step, Compute):
            found.update(step.fresh, *(nest.writes() for nest in step.nests))
        else:
            found.update(
                storage
                for storage in touched(step)
                if isinstance(step, Foreign) or storage.home in (Home.MERGED, Home.LIST)
            )
    return found


def _reordered(nest: Nest, context: Context) -> Nest:
    """A product with the loops of its vector operand outermost, so that a tile is a few of that operand's panels."""
    vector, jam = nest.blocking.vector, nest.blocking.jam
    products = [expr for expr in expressions.walk(nest.roots) if expr.op == "reduce" and expr.data == "dot"]
    if len(products) != 1 or jam is None or vector not in [loop.index for loop in nest.loops]:
        return nest
    wide, other = sorted(products[0].args, key=lambda factor: jam in factor.symbols)
    batch = [loop for loop in nest.loops if loop.index in wide.symbols & other.symbols]
    columns = [loop for loop in nest.loops if loop.index in wide.symbols and loop not in batch]
    rows = [loop for loop in nest.loops if loop.index not in wide.symbols]
    assert vector is not None
    panels = context.example(sizes.product(loop.extent for loop in columns)) / nest.blocking.step(vector)
    blocks = context.example(sizes.product(loop.extent for loop in rows)) / nest.blocking.rows
    order = [*batch, *columns, *rows] if panels >= min(2 * context.target.cores, blocks) else [*batch, *rows, *columns]
    return packing.renumbered(nest, order, nest.inner)


def _find_private_storages(plan: Plan) -> None:
    groups = [group for compute in fusion.computes(plan) for group in compute.groups]
    users = collections.Counter(storage for group in groups for storage in storages_of(group))
    users.update(storage for step in all_steps(plan.steps) for storage in touched(step))
    fresh = {group: set(compute.fresh) for compute in fusion.computes(plan) for group in compute.groups}
    for group in groups:
        for storage in storages_of(group) if group.loops else ():
            if users[storage] == 1 and storage.home is Home.TEMPORARY and storage in fresh[group]:
                if (steps := grouping.row_sizes(storage, group.unjoined, group.loops)) is not None:
                    group.private[storage] = steps
