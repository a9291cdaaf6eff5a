"""Where each temporary lives: on the stack, or in a numbered block of the arena that others use before and after."""

from __future__ import annotations

from attrs import Factory, define

from opscript.codegen.native.cpu.arena import ARENA_BLOCKS
from opscript.codegen.native.cpu.scheduler import Schedule
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.passes.lifetimes import Lifetimes
from opscript.codegen.native.plan import Home, Plan, Storage

_STACK_ITEM = 8192
_STACK_TOTAL = 65536


@define
class Layout:
    on_stack: set[Storage] = Factory(set)
    block: dict[Storage, int] = Factory(dict)
    used: set[Storage] = Factory(set)


def lay_out(plan: Plan, schedule: Schedule) -> Layout:
    lifetimes = Lifetimes(plan, lambda compute: (group.storages() for group in schedule.groups[compute]))
    private = {storage for group in schedule.all_groups() for storage in group.private}
    layout = Layout(used=set(lifetimes.spans))

    def static_bytes(storage: Storage) -> float:
        count = storage.count
        return (
            count * storage.dtype.itemsize if isinstance(count, int) and storage.home is not Home.LIST else float("inf")
        )

    # A move between blocks swaps them, so its two sides must be of a kind.
    partner = {side: move.target for move in lifetimes.moves for side in (move.source, move.target)}
    stack_bytes = 0.0
    for storage in lifetimes.temporaries():
        needed = static_bytes(partner.get(storage, storage))
        fits = needed <= 1024 if storage in partner else needed <= _STACK_ITEM and stack_bytes + needed <= _STACK_TOTAL
        if fits and storage not in private:
            layout.on_stack.add(storage)
            stack_bytes += needed
    layout.block = lifetimes.blocks(each for each in lifetimes.temporaries() if each not in layout.on_stack)
    if max(layout.block.values(), default=0) >= ARENA_BLOCKS:
        raise Unsupported(f"it keeps more than {ARENA_BLOCKS} large tensors at once")
    return layout
