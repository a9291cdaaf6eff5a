"""Native code copies a tensor where paths merge and where a list takes it. This decides when that could show."""

from __future__ import annotations

from typing import NamedTuple

from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.plan import Home, Storage


class _Copy(NamedTuple):
    origin: Storage
    time: int
    loop_start: int | None  # of the outermost loop around it that the origin is older than
    is_last_use: bool


class Aliasing:
    def __init__(self) -> None:
        self.time = 0
        self.loop_starts: list[int] = []
        self._born: dict[Storage, int] = {}
        self._written: dict[Storage, int] = {}
        self._copies: dict[Storage, list[_Copy]] = {}

    def tick(self) -> int:
        self.time += 1
        return self.time

    def born(self, storage: Storage) -> None:
        self._born[storage] = self.tick()

    def written(self, storage: Storage) -> None:
        storage.is_written = True
        self._written[storage] = self.tick()

    def copied(self, origin: Storage, copy: Storage, is_last_use: bool = False) -> None:
        """Python would have shared `origin` where we have `copy`."""
        start = next((time for time in self.loop_starts if time > self._born.get(origin, 0)), None)
        self._copies.setdefault(copy, []).append(_Copy(origin, self.tick(), start, is_last_use and start is None))

    def direct(self, storage: Storage) -> set[Storage]:
        return {copy.origin for copy in self._copies.get(storage, ())}

    def origins(self, storage: Storage) -> set[Storage]:
        found, pending = set(), [storage]
        while pending:
            for copy in self._copies.get(pending.pop(), ()):
                if copy.origin not in found:
                    found.add(copy.origin)
                    pending.append(copy.origin)
        return found

    def verify(self) -> None:
        for storage, copies in self._copies.items():
            for origin, time, loop_start, is_last_use in copies:
                since = time if loop_start is None else loop_start
                sources = {origin} | self.origins(origin)
                changes_later = origin is not storage and any(self._written.get(s, -1) > since for s in sources)
                is_moved = is_last_use and all(source.home not in (Home.ARGUMENT, Home.SHARED) for source in sources)
                if changes_later or (storage.is_written and not is_moved and origin is not storage):
                    raise Unsupported("a tensor that has two names is written to")
