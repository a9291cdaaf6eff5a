"""Where each temporary lives: on the stack, or in a numbered block of the arena that others use before and after."""

from __future__ import annotations

from collections.abc import Iterable

from attrs import Factory, define

from opscript.codegen.native.cpu.scheduler import Schedule
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.plan import Compute, Home, Move, Plan, Scope, Step, Storage, bodies, touched
from opscript.codegen.native.plan.steps import ListDestination

ARENA_BLOCKS = 512
_STACK_ITEM = 8192
_STACK_TOTAL = 65536


@define
class Layout:
    on_stack: set[Storage] = Factory(set)
    block: dict[Storage, int] = Factory(dict)
    used: set[Storage] = Factory(set)


class _Lifetimes:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.time = schedule, 0
        self.spans: dict[Storage, list[int]] = {}
        self.moves: list[Move] = []
        self.private: set[Storage] = set()
        self._declared: dict[Storage, int] = {}

    def touch(self, storages: Iterable[Storage]) -> None:
        self.time += 1
        for storage in storages:
            self.spans.setdefault(storage, [self._declared.get(storage, self.time), 0])[1] = self.time

    def visit(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Compute):
                for group in self.schedule.groups[step]:
                    self.touch(group.storages())
                    self.private.update(group.private)
                self.time += 1
                self._declared.update((storage, self.time) for storage in step.fresh if storage not in self.spans)
                continue
            self.touch(sorted(touched(step), key=lambda storage: storage.serial))
            if isinstance(step, Move):
                self.moves.append(step)
            start = self.time
            for body in bodies(step):
                self.visit(body)
            if isinstance(step, Scope) and step.again:
                self.time += 1
                for span in self.spans.values():
                    if span[0] <= start < span[1]:  # the next pass needs it too
                        span[1] = self.time


def lay_out(plan: Plan, schedule: Schedule) -> Layout:
    lifetimes = _Lifetimes(schedule)
    lifetimes.touch(
        each.items for each in plan.arguments if isinstance(each, ListDestination)
    )  # lists are copied in on entry
    lifetimes.visit(plan.steps)
    layout = Layout(used=set(lifetimes.spans))

    def static_bytes(storage: Storage) -> float:
        count = storage.count
        return (
            count * storage.dtype.itemsize if isinstance(count, int) and storage.home is not Home.LIST else float("inf")
        )

    # A move between blocks swaps them, so its two sides must be of a kind.
    partner = {side: move.target for move in lifetimes.moves for side in (move.source, move.target)}
    stack_bytes = 0.0
    free_at: list[int] = []  # for each block, when its tenant is done
    sizes: list[int] = []
    for storage, (start, end) in sorted(lifetimes.spans.items(), key=lambda item: item[1][0]):
        if storage.home not in (Home.TEMPORARY, Home.MERGED, Home.LIST):
            continue
        needed = static_bytes(partner.get(storage, storage))
        fits = needed <= 1024 if storage in partner else needed <= _STACK_ITEM and stack_bytes + needed <= _STACK_TOTAL
        if fits and storage not in lifetimes.private:
            layout.on_stack.add(storage)
            stack_bytes += needed
            continue
        size = plan.example(storage.count) * storage.dtype.itemsize
        free = [block for block, time in enumerate(free_at) if time < start]
        if not free:
            free, free_at, sizes = [len(free_at)], [*free_at, 0], [*sizes, 0]
        block = layout.block[storage] = min(free, key=lambda each: (abs(sizes[each] - size), -free_at[each]))
        free_at[block], sizes[block] = end, max(sizes[block], size)
    if len(free_at) > ARENA_BLOCKS:
        raise Unsupported(f"it keeps more than {ARENA_BLOCKS} large tensors at once")
    return layout
