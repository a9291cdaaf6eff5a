"""Fitting a plan to a GPU. `schedule` is the way in."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import TypeAlias

from attrs import Factory, define

from opscript.codegen.native import expressions
from opscript.codegen.native.cuda import grouping, loops, products, splitting
from opscript.codegen.native.cuda.kernels import Kernel, kernel_of
from opscript.codegen.native.cuda.products import Product
from opscript.codegen.native.cuda.target import Context
from opscript.codegen.native.expressions import Refused, Unsupported
from opscript.codegen.native.plan import (
    Branch,
    Check,
    Compute,
    Foreign,
    Home,
    ListResult,
    Map,
    Move,
    Nest,
    Plan,
    Put,
    Return,
    Scope,
    Step,
    Storage,
    all_steps,
    bodies,
    touched,
)
from opscript.codegen.native.plan.steps import ListDestination, scalar_roots
from opscript.codegen.native.plan.values import leaves
from opscript.types import dtypes
from opscript.types.sizes import Symbol


@define(eq=False)
class OnHost:
    """A map over lists of numbers, which are the host's."""

    nest: Nest

    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(access.storage for access in self.nest.accesses()))


@define(eq=False)
class Group:
    """Nests that are to be one kernel."""

    nests: list[Nest]

    def storages(self) -> list[Storage]:
        """What the host reads after a failure counts twice, and so is never the kernel's own."""
        accessed = dict.fromkeys(access.storage for nest in self.nests for access in nest.accesses())
        return [*accessed, *(storage for nest in self.nests for storage in nest.evidence())]


Launch: TypeAlias = Kernel | Product | OnHost


@define
class Schedule:
    launches: dict[Compute, list[Launch]] = Factory(dict)
    on_host: set[Storage] = Factory(set)


def schedule(context: Context) -> Schedule:
    """The plan gains the steps and the guards that the schedule needs."""
    for step in all_steps(context.plan.steps):
        if isinstance(step, Foreign):
            raise Refused(step.node, "its kernel is for the CPU")
    scheduler = _Scheduler(context)
    scheduler.fit(context.plan.steps)
    return scheduler.finish()


def _lists_of_numbers(plan: Plan) -> set[Storage]:
    steps, nests = list(all_steps(plan.steps)), [nest for compute in plan.computes() for nest in compute.nests]
    used = [nest.reads() | nest.writes() for nest in nests]
    lists = {each for storages in (*used, *map(touched, steps)) for each in storages if each.home is Home.LIST}
    lists.update(each.items for each in plan.arguments if isinstance(each, ListDestination))
    of_tensors = {each for storages in used if not storages <= lists for each in storages}
    results = (leaf for step in steps if isinstance(step, Return) for leaf in leaves(step.value))
    of_tensors.update(leaf.storage for leaf in results if isinstance(leaf, ListResult) and leaf.item_shape is not None)
    for step in steps:
        loaded = {each.data.storage for each in expressions.walk(scalar_roots(step)) if each.op == "load"}
        if (touched(step) if isinstance(step, Put | Move) else loaded) & lists & of_tensors:
            raise Unsupported("a kernel reads or writes a list of numbers")
    return lists - of_tensors


class _Scheduler:
    def __init__(self, context: Context) -> None:
        self.context, self.found = context, Schedule(on_host=_lists_of_numbers(context.plan))
        self._work: dict[Compute, list[Group | Launch]] = {}
        self._fresh: dict[Compute, set[Storage]] = {}  # in the step that this one is, or is a piece of
        self._known = {s for compute in context.plan.computes() for nest in compute.nests for s in nest.writes()}
        self._serial = itertools.count()

    def fit(self, steps: list[Step]) -> None:
        steps[:] = [piece for step in steps for piece in self._fitted(step)]

    def _fitted(self, step: Step) -> list[Step]:
        if isinstance(step, Compute):
            return self._pieces(step)
        if (
            isinstance(step, Scope)
            and step.again
            and (kernel := loops.loop_kernel(step, self.found.on_host, self.context))
        ):
            return self._in_one_kernel(step, kernel)
        for body in bodies(step):
            self.fit(body)
        return [step]

    def _in_one_kernel(self, loop: Scope, kernel: Kernel) -> list[Step]:
        inside, has_run = list(all_steps(loop.steps)), Symbol(f"$ran{next(self._serial)}")
        fresh = [storage for step in inside if isinstance(step, Compute) for storage in step.fresh]
        fresh += [step.target for step in inside if isinstance(step, Move)]  # one that has memory already keeps it
        (scalars,) = loops.without_tensors([loop])
        assert isinstance(scalars, Scope)
        rehearsal = loops.Rehearsal(fresh=list(dict.fromkeys(fresh)), loop=scalars, has_run=has_run)
        self._work[rehearsal] = [kernel]
        if not any(isinstance(step, Check) for step in inside):
            return [rehearsal]
        self.fit(loop.steps)
        return [rehearsal, Branch(expressions.variable(has_run, dtypes.BOOL), [], [loop])]

    def _pieces(self, compute: Compute) -> list[Step]:
        """The step, cut wherever a nest needs scalar steps of its own."""
        items = [item for nest in compute.nests for item in self._expanded(nest)]
        made = {storage for item in items for storage in _written_by(item)} - self._known - set(compute.fresh)
        compute.fresh += sorted(made, key=lambda storage: storage.serial)
        self._known.update(made)
        pieces: list[Step] = [compute]
        self._work[compute], self._fresh[compute] = [], set(compute.fresh)
        for item in self._grouped(items):
            if not isinstance(item, Group | Product | OnHost):
                pieces += self._fitted(item)
                continue
            if not isinstance(last := pieces[-1], Compute):
                pieces.append(last := Compute())
                self._work[last], self._fresh[last] = [], self._fresh[compute]
            self._work[last].append(item)
        return pieces

    def _expanded(self, nest: Nest) -> list[Nest | Step | Product | OnHost]:
        if not self.found.on_host.isdisjoint(nest.reads() | nest.writes()):
            if not isinstance(nest, Map) or len(nest.loops) > 1 or nest.checks:
                raise Unsupported("it does more than fill or copy a list of numbers")
            return [OnHost(nest)]
        return [*(products.as_product(nest, self.context) or splitting.split(nest, self.context))]

    def _grouped(self, items: list[Nest | Step | Product | OnHost]) -> Iterator[Group | Step | Product | OnHost]:
        nests: list[Nest] = []
        for item in items:
            if isinstance(item, Nest):
                nests.append(item)
                continue
            yield from map(Group, grouping.form_groups(nests, self.context))
            yield item
            nests = []
        yield from map(Group, grouping.form_groups(nests, self.context))

    def finish(self) -> Schedule:
        """Only now is it known which temporaries a kernel has to itself."""
        users = collections.Counter(storage for step in all_steps(self.context.plan.steps) for storage in touched(step))
        users.update(storage for work in self._work.values() for item in work for storage in item.storages())
        for compute, work in self._work.items():
            local = {s for s in self._fresh.get(compute, ()) if users[s] == 1 and s.home is Home.TEMPORARY}
            self.found.launches[compute] = [
                kernel_of(item.nests, local, self.context) if isinstance(item, Group) else item for item in work
            ]
        return self.found


def _written_by(item: object) -> set[Storage]:
    return item.writes() if isinstance(item, Nest) else {item.c.start.storage} if isinstance(item, Product) else set()
