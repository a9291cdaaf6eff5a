"""Native code copies a tensor where paths merge and where a list takes it. This decides when that could show."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opscript.codegen.native.expressions import Expr, Unsupported, of_size
from opscript.codegen.native.plan import Home, Storage

_TIMES = 1 << 24  # more than any graph takes to lower


class _Copy(NamedTuple):
    origin: Storage
    time: int
    loop_starts: tuple[int, ...]  # of the loops around it, outermost first
    is_last_use: bool


class _Loop(NamedTuple):
    start: int
    passes: Expr  # so far in this call


class Aliasing:
    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._loops: list[_Loop] = []
        self._born: dict[Storage, int] = {}
        self._born_in: dict[Storage, _Loop] = {}
        self._written: dict[Storage, int] = {}
        self._copies: dict[Storage, list[_Copy]] = {}
        self.merged_identities: dict[Storage, Expr] = {}  # variables, which each path sets

    @contextlib.contextmanager
    def in_loop(self, passes: Expr) -> Iterator[None]:
        self._loops.append(_Loop(next(self._clock), passes))
        yield
        self._loops.pop()

    def born(self, storage: Storage) -> None:
        self._born[storage] = next(self._clock)
        if self._loops:
            self._born_in[storage] = self._loops[-1]

    def written(self, storage: Storage) -> None:
        storage.is_written = True
        self._written[storage] = next(self._clock)

    def copied(self, origin: Storage, copy: Storage, is_last_use: bool = False) -> None:
        """Python would have shared `origin` where we have `copy`."""
        copied = _Copy(origin, next(self._clock), tuple(loop.start for loop in self._loops), is_last_use)
        self._copies.setdefault(copy, []).append(copied)

    def _repeated_since(self, copy: _Copy, source: Storage) -> int | None:
        """The start of the outermost loop around a copy that `source` is older than."""
        return next((start for start in copy.loop_starts if start > self._born.get(source, 0)), None)

    def sources(self, storage: Storage) -> set[Storage]:
        """The storage, and all that it may be a copy of."""
        found, pending = {storage}, [storage]
        while pending:
            for copy in self._copies.get(pending.pop(), ()):
                if copy.origin not in found:
                    found.add(copy.origin)
                    pending.append(copy.origin)
        return found

    def identity(self, storage: Storage) -> Expr:
        """A number for the memory that Python would have. It is 0 for the caller's, and a list's items lose theirs."""
        if storage in self.merged_identities:
            return self.merged_identities[storage]
        if storage in self._copies and storage.home is not Home.LIST:
            return self.identity(self._copies[storage][0].origin)
        if storage.is_external:
            return of_size(0)
        number = of_size(self._born.setdefault(storage, -len(self._born) - 1))  # a constant is older than everything
        return self._born_in[storage].passes * _TIMES + number if storage in self._born_in else number

    def _shows_from(self, storage: Storage, copy: _Copy, source: Storage) -> int:
        """The time after which a write to `source` would show. What outlives a pass sees all of the next one."""
        loop_start = self._repeated_since(copy, source) if storage.home in (Home.MERGED, Home.LIST) else None
        return copy.time if loop_start is None else loop_start

    def verify(self) -> None:
        for storage, copies in self._copies.items():
            for copy in (each for each in copies if each.origin is not storage):
                sources = self.sources(copy.origin)
                changes_later = any(self._written.get(s, -1) > self._shows_from(storage, copy, s) for s in sources)
                is_last_use = copy.is_last_use and not self._repeated_since(copy, copy.origin)
                is_moved = is_last_use and not any(source.is_external for source in sources)
                if changes_later or (storage.is_written and not is_moved):
                    raise Unsupported("a tensor that has two names is written to")

    def apart(self, results: Iterable[Storage]) -> Iterator[Expr]:
        """Conditions under which Python, too, would give these results memory of their own."""
        sources = {result: self.sources(result) for result in results}
        listed = {result for result, found in sources.items() if any(each.home is Home.LIST for each in found)}
        sharers = collections.defaultdict(list)
        for result, found in sources.items():
            if result in self._copies and any(each.is_external for each in found):
                yield _differ(self.identity(result), of_size(0), result in listed, "one of the caller's")
            if result.home is Home.LIST and any(self._repeats(each) for each in found if each.home is Home.LIST):
                raise Unsupported("it returns a list that may hold one tensor twice")
            for each in found:
                sharers[each].append(result)
        pairs = {pair for group in sharers.values() for pair in itertools.combinations(group, 2)}
        for one, other in sorted(pairs, key=lambda pair: [each.serial for each in pair]):
            is_unknown = one in listed or other in listed
            yield _differ(self.identity(one), self.identity(other), is_unknown, "another of its results")

    def _repeats(self, items: Storage) -> bool:
        copies = self._copies.get(items, [])
        sources = [each for copy in copies for each in self.sources(copy.origin)]
        is_repeated = any(self._repeated_since(copy, each) for copy in copies for each in self.sources(copy.origin))
        return items in sources or len(sources) > len(set(sources)) or is_repeated


def _differ(one: Expr, other: Expr, is_unknown: bool, what: str) -> Expr:
    if is_unknown or one is other:
        raise Unsupported(f"it returns a tensor that may be {what}")
    return one != other
