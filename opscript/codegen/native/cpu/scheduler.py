"""Fitting a plan to the CPU. `schedule` is the way in."""

from __future__ import annotations

import collections

from attrs import Factory, define

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu import grouping, integers, packing, products, winograd, words
from opscript.codegen.native.cpu.analysis import Analysis, Context
from opscript.codegen.native.cpu.blocking import BlockedNest, Blocking, choose_blocking
from opscript.codegen.native.cpu.grouping import Group
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.expressions import Access, Unsupported, of_size
from opscript.codegen.native.passes import fusion
from opscript.codegen.native.plan import (
    Borrow,
    Compute,
    Fold,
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
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.types import dtypes, sizes


@define
class Schedule:
    groups: dict[Compute, list[Group]] = Factory(dict)
    once: list[BlockedNest] = Factory(list)  # these fill frozen storages before the first call

    def all_groups(self) -> list[Group]:
        return [group for groups in self.groups.values() for group in groups]


def schedule(plan: Plan, target: Target) -> Schedule:
    """The plan gains the nests that pack operands, and the guards that the schedule relies on."""
    if not target.has_half and _uses_half(plan):
        raise Unsupported("this processor cannot convert float16")
    context = Context(target, plan.example, lambda _: False)
    winograd.rewrite(plan.steps, context)
    scheduler = _Scheduler(plan, target)
    scheduler.fit(plan.steps, None)
    groups = {compute: grouping.form_groups(scheduler.members[compute], context) for compute in plan.computes()}
    found = Schedule(groups, [grouping.coalesced(member, 0)[0] for member in scheduler.once])
    _find_private_storages(plan, found)
    return found


def _uses_half(plan: Plan) -> bool:
    roots = [root for compute in plan.computes() for nest in compute.nests for root in nest.roots]
    roots += [root for step in all_steps(plan.steps) for root in scalar_roots(step)]
    return any(expr.dtype == dtypes.FLOAT16 for expr in expressions.walk(roots))


class _Scheduler:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.writers = collections.Counter(s for c in plan.computes() for nest in c.nests for s in nest.writes())
        self.moved = {s for step in all_steps(plan.steps) if isinstance(step, Move | Foreign) for s in touched(step)}
        self.packed: dict[object, Access] = {}
        self.members: dict[Compute, list[BlockedNest]] = collections.defaultdict(list)
        self.once: list[BlockedNest] = []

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
            is_invariant = storage.home is Home.FROZEN or (loop is not None and storage not in loop[1])
            return is_invariant and not compute.is_rare

        def add(member: BlockedNest, origin: Nest) -> None:
            member.nest.span = origin.span
            fresh = [storage for storage in member.nest.writes() if storage not in self.writers]
            compute.fresh += fresh
            self.writers.update(fresh)
            if loop is not None:
                loop[1].update(fresh)
            if compute.is_rare or not self._moves_out(member, compute, loop):
                self.members[compute].append(member)

        context = Context(self.target, self.plan.example, is_settled)
        self.packed = {key: access for key, access in self.packed.items() if access.storage.home is Home.FROZEN}
        for original in compute.nests:
            if any(storage.is_written for storage in original.writes()):
                self.packed = {}
            *pieces, last = integers.in_words(original, context, self.packed)
            *widening, last = packing.widen_factors(words.in_pairs(last, self.target), context)
            pieces += widening + packing.split_reduction(last, context, self._may_be_long(original))
            for piece in (part for each in pieces for part in packing.split_epilogue(each, context)):
                blocked = products.reordered(BlockedNest(piece, choose_blocking(Analysis(piece, context))), context)
                *packers, blocked = packing.pack_operands(blocked, context, self.packed)
                for packer in packers:
                    add(packer, original)
                add(products.by_panels(blocked, context), original)
        compute.nests = [member.nest for member in self.members[compute]]

    def _may_be_long(self, nest: Nest) -> bool:
        """Whether a sum's length is open. One that is short now and that the arguments fix is kept short by a guard."""
        length = sizes.product(loop.extent for loop in nest.inner)
        if isinstance(length, int) or isinstance(nest, Fold) or fusion.is_contraction(nest):
            return False
        chunk = self.target.tuning.sum_chunk
        if sizes.symbols(length) <= self.plan.inputs and self.plan.example(length) <= chunk:
            self.plan.guards.append(of_size(length) <= 4 * chunk)
            return False
        return True

    def _moves_out(self, member: BlockedNest, compute: Compute, loop: tuple[Compute, set[Storage]] | None) -> bool:
        """Run a nest before the first call, or before the loop around it, if it would give the same each time."""
        nest = member.nest
        made = nest.writes()
        is_plain = all(s.home is Home.TEMPORARY and self.writers[s] == 1 and not s.is_written for s in made)
        is_static = not nest.free_symbols() and all(isinstance(storage.count, int) for storage in made)
        if nest.checks or not is_plain or not is_static or made & self.moved or not made <= set(compute.fresh):
            return False
        reads = nest.reads()
        if reads and all(storage.home is Home.FROZEN for storage in reads):
            is_small = sum(self.plan.example(storage.count) for storage in made) < self.target.tuning.unblocked_elements
            self.once.append(BlockedNest(nest, Blocking(*member.blocking[:2])) if is_small else member)
            for storage in made:
                storage.home = Home.FROZEN
        elif loop is not None and reads.isdisjoint(loop[1]):
            loop[0].nests.append(nest)
            self.members[loop[0]].append(member)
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
        elif isinstance(step, Borrow):
            found.add(step.item)
        else:
            found.update(
                storage
                for storage in touched(step)
                if isinstance(step, Foreign) or storage.home in (Home.MERGED, Home.LIST)
            )
    return found


def _find_private_storages(plan: Plan, found: Schedule) -> None:
    groups = found.all_groups()
    users = collections.Counter(storage for group in groups for storage in group.storages())
    users.update(storage for group in groups for nest in group.nests for storage in nest.evidence())
    users.update(storage for step in all_steps(plan.steps) for storage in touched(step))
    fresh = {group: set(compute.fresh) for compute, groups in found.groups.items() for group in groups}
    for group in groups:
        for storage in group.storages() if group.loops else ():
            if users[storage] == 1 and storage.home is Home.TEMPORARY and storage in fresh[group]:
                if (steps := grouping.row_sizes(storage, group.unjoined, group.loops)) is not None:
                    group.private[storage] = steps
