"""Give each value a local variable. Values that a move connects share one, unless both are live at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from opscript.codegen.python.tree import Assign, Function, If, Leave, Loop, Move, Statement, Try, walk
from opscript.ir import Value
from opscript.ir.names import Names
from opscript.types import contains_tensor


def assign_variables(function: Function, taken: Set[str], frees: bool) -> Variables:
    statements = list(walk(function.body))
    # Python unbinds the name of an exception when its handler ends.
    unshared = {value for each in statements if isinstance(each, Try) for value in each.targets}
    moves = [
        (target, source.variable)
        for move in statements
        if isinstance(move, Move)
        for target, source in zip(move.targets, move.sources)
        if source.variable and source.variable not in unshared
    ]
    groups = _Groups()
    if not function.has_cleanup:  # a cleanup runs between an exit and where it leads
        assigned = {value for each in statements for value in each.targets} - unshared if frees else set()
        tensors = {value for value in assigned if contains_tensor(value.type)}
        liveness = _Liveness(moves, tensors)
        live = liveness.before(function.body, set(), _Exits())
        liveness.define(function.parameters, live)
        groups.conflicts = liveness.conflicts
        for target, source in reversed(moves):  # a loop's later moves run more often than its first
            groups.merge(target, source)
    return Variables(groups, taken, function.parameters)


class Variables:
    def __init__(self, groups: _Groups, taken: Set[str], parameters: Sequence[Value]) -> None:
        self._groups, self._taken, self._fresh = groups, taken, Names()
        self._names: dict[Value, str] = {}
        for value in parameters:
            self._names[groups.of(value)[0]] = self._new(value.name)

    def _new(self, hint: str) -> str:
        while (name := self._fresh.fresh(hint or "t")) in self._taken:
            pass
        return name

    def __getitem__(self, value: Value) -> str:
        group = self._groups.of(value)
        if group[0] not in self._names:
            self._names[group[0]] = self._new(next((each.name for each in group if each.name), ""))
        return self._names[group[0]]


class _Groups:
    """Disjoint sets of values. Each is a list whose first item stands for it."""

    def __init__(self) -> None:
        self._groups: dict[Value, list[Value]] = {}
        self.conflicts: dict[Value, set[Value]] = {}

    def of(self, value: Value) -> list[Value]:
        return self._groups.get(value) or self._groups.setdefault(value, [value])

    def merge(self, one: Value, other: Value) -> None:
        small, large = sorted((self.of(one), self.of(other)), key=len)
        if small is large or any(self.of(rival) is large for each in small for rival in self.conflicts.get(each, ())):
            return
        large += small
        self._groups.update(dict.fromkeys(small, large))


class _Exits(NamedTuple):
    """What is live where each way out leads."""

    continued: Set[Value] = frozenset()
    broken: Set[Value] = frozenset()
    raised: Set[Value] = frozenset()


class _Liveness:
    """One backward walk, over only the values that could share a variable or be freed."""

    def __init__(self, moves: Sequence[tuple[Value, Value]], tensors: set[Value]) -> None:
        connected = _Groups()
        for target, source in moves:
            connected.merge(target, source)
        moved = {value for move in moves for value in move}
        webs = {first: set(connected.of(first)) for first in {connected.of(value)[0] for value in moved}}
        self.webs = {value: webs[connected.of(value)[0]] for value in moved}
        self.tensors, self.tracked = tensors, moved | tensors
        self.conflicts: dict[Value, set[Value]] = defaultdict(set)

    def define(self, targets: Sequence[Value], live: set[Value]) -> None:
        live.update(targets)  # even a dead value overwrites its variable
        for target in targets:
            for rival in self.webs.get(target, set()) & live - {target}:
                self.conflicts[target].add(rival)
                self.conflicts[rival].add(target)
        live.difference_update(targets)

    def before(self, body: Sequence[Statement], live: set[Value], exits: _Exits) -> set[Value]:
        """What is live before the statements. It uses up `live`, which holds what is live after them."""
        following: Statement | None = None
        for statement in reversed(body):
            reads = self.tracked.intersection(statement.reads())
            dying: Iterable[Value] = ()
            if isinstance(statement, Leave):
                live = {*{"continue": exits.continued, "break": exits.broken}.get(statement.keyword, ()), *exits.raised}
            elif isinstance(statement, Assign | Move):
                dying = reads.union(statement.targets if isinstance(statement, Assign) else ()) - live
                self.define(statement.targets, live)
            else:
                after, live = live, self._before_compound(statement, live, exits)
                dying = (live | reads) - after
            if following and not (
                isinstance(following, Leave) and following.keyword == "return" and _is_cheap(following)
            ):
                statement.frees = list(self.tensors.intersection(dying))
            live |= reads
            following = statement
        return live

    def _before_compound(self, statement: Statement, live: set[Value], exits: _Exits) -> set[Value]:
        first, second = statement.bodies
        if isinstance(statement, If):
            return self.before(first, set(live), exits) | self.before(second, set(live), exits)
        if isinstance(statement, Try):
            handler = self.before(second, set(live), exits) - set(statement.targets)
            return self.before(first, live | handler, exits._replace(raised=handler | exits.raised)) | handler
        assert isinstance(statement, Loop)
        inside = list(walk(first))
        head = live.union(self.tracked.intersection(value for each in inside for value in each.reads()))
        head.difference_update(statement.targets, (value for each in inside + second for value in each.targets))
        head.update(self.tracked.intersection(statement.carried))
        self.before(second, set(live), exits)
        self.define(statement.targets, self.before(first, set(), _Exits(head, live, exits.raised)))
        return head


def _is_cheap(statement: Statement) -> bool:
    return statement.expression is None or statement.expression.is_leaf
