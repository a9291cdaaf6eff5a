"""When each storage is in use, and which temporaries can therefore take turns in one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from opscript.codegen.native.plan import Compute, Home, Move, Plan, Scope, Step, Storage, bodies, touched
from opscript.codegen.native.plan.steps import ListDestination


class Lifetimes:
    """`launches` gives, for each piece of work that a step is run as, the storages that it needs all at once."""

    def __init__(self, plan: Plan, launches: Callable[[Compute], Iterable[Iterable[Storage]]]) -> None:
        self._plan, self._launches, self._time = plan, launches, 0
        self.spans: dict[Storage, list[int]] = {}
        self.moves: list[Move] = []
        self._declared: dict[Storage, int] = {}
        self._touch(each.items for each in plan.arguments if isinstance(each, ListDestination))  # copied in on entry
        self._visit(plan.steps)

    def _touch(self, storages: Iterable[Storage]) -> None:
        self._time += 1
        for storage in storages:
            self.spans.setdefault(storage, [self._declared.get(storage, self._time), 0])[1] = self._time

    def _visit(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Compute):
                for storages in self._launches(step):
                    self._touch(storages)
                self._time += 1
                self._declared.update((storage, self._time) for storage in step.fresh if storage not in self.spans)
                continue
            self._touch(sorted(touched(step), key=lambda storage: storage.serial))
            if isinstance(step, Move):
                self.moves.append(step)
            start = self._time
            for body in bodies(step):
                self._visit(body)
            if isinstance(step, Scope) and step.again:
                self._time += 1
                for span in self.spans.values():
                    if span[0] <= start < span[1]:  # the next pass needs it too
                        span[1] = self._time

    def temporaries(self) -> list[Storage]:
        """The storages that the target finds memory for, in the order in which they begin."""
        own = [storage for storage in self.spans if storage.home in (Home.TEMPORARY, Home.MERGED, Home.LIST)]
        return sorted(own, key=lambda storage: self.spans[storage][0])

    def blocks(self, storages: Iterable[Storage]) -> dict[Storage, int]:
        """A numbered block for each of some of the `temporaries`. Of those that are free, the nearest in size."""
        found: dict[Storage, int] = {}
        free_at: list[int] = []  # for each block, when its tenant is done
        sizes: list[int] = []
        for storage in storages:
            (start, end), size = self.spans[storage], self._plan.example(storage.count) * storage.dtype.itemsize
            free = [block for block, time in enumerate(free_at) if time < start]
            if not free:
                free, free_at, sizes = [len(free_at)], [*free_at, 0], [*sizes, 0]
            block = found[storage] = min(free, key=lambda each: (abs(sizes[each] - size), -free_at[each]))
            free_at[block], sizes[block] = end, max(sizes[block], size)
        return found
