"""Find the ways in which a pattern lies over the nodes of one block."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from opscript.ir import Block, Node, Value
from opscript.jit.passes.fusion.patterns import Rule
from opscript.jit.passes.fusion.terms import Term, literal_key, terms_of
from opscript.types import is_consistent

# Some patterns have several results that only a wildcard connects. Trying just the nearest of that
# wildcard's users keeps the search linear.
_NEIGHBOURS = 8


class Match(NamedTuple):
    values: dict[Value, Value]  # the graph's for the pattern's
    terms: dict[Term, Term]
    nodes: dict[Node, None]


class Matcher:
    def __init__(self, block: Block, uses: Counter[Value]) -> None:
        self.uses = uses
        terms = terms_of(block.body)
        self.order = {term: index for index, term in enumerate(terms)}
        self.producers = {value: term for term in terms for value in term.outputs}
        self.terms_in: dict[Node, list[Term]] = defaultdict(list)
        self.index: dict[Hashable, list[Term]] = defaultdict(list)  # the terms that are still free, in order
        for term in terms:
            self.terms_in[term.node].append(term)
            for key in _index_keys(term):
                self.index[key].append(term)

    def anchors(self, rule: Rule) -> list[Term]:
        return list(self.index.get(rule.terms[-1].key, ()))

    def remove(self, node: Node) -> None:
        """Keep a node out of later matches."""
        for term in self.terms_in.pop(node, ()):
            for key in _index_keys(term):
                del self.index[key][bisect.bisect_left(self.index[key], self.order[term], key=self.order.__getitem__)]

    def matches(self, rule: Rule, anchor: Term) -> Iterator[Match]:
        """The matches in which `anchor` is the pattern's last step."""
        return self._extend(rule, Match({}, {}, {}), rule.terms[-1], anchor, anchor)

    def _extend(self, rule: Rule, before: Match, wanted: Term, found: Term, anchor: Term) -> Iterator[Match]:
        match = Match(dict(before.values), dict(before.terms), dict(before.nodes))
        if not self._unify(rule, match, wanted, found):
            return
        if not (missing := [term for term in rule.terms if term not in match.terms]):
            yield match
            return
        connected = (
            (term, (term.key, position, match.values[value]))
            for term in missing
            for position, value in enumerate(term.operands)
            if value in match.values and literal_key(match.values[value], self.uses) is None
        )
        wanted, key = next(connected, (missing[-1], missing[-1].key))
        candidates, centre = self.index.get(key, []), self.order[anchor]
        at = bisect.bisect_left(candidates, centre, key=self.order.__getitem__)
        near = candidates[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        for candidate in sorted(near, key=lambda term: abs(self.order[term] - centre)):
            if candidate not in match.terms.values():
                yield from self._extend(rule, match, wanted, candidate, anchor)

    def _unify(self, rule: Rule, match: Match, wanted: Term, found: Term) -> bool:
        """Add two terms to the match, and all that they are computed from. A wildcard ends the descent."""
        pending = [(wanted, found)]
        while pending:
            wanted, found = pending.pop()
            if match.terms.get(wanted) is found:
                continue
            if wanted.key != found.key or found.node not in self.terms_in:
                return False
            if wanted in match.terms and not wanted.is_item:  # a graph may well take one item twice
                return False
            match.terms[wanted], match.nodes[found.node] = found, None
            match.values.update(zip(wanted.outputs, found.outputs))
            for expected, value in zip(wanted.operands, found.operands):
                if source := rule.producers.get(expected):
                    producer = self.producers.get(value)
                    if producer is None or producer.outputs.index(value) != source.outputs.index(expected):
                        return False
                    pending.append((source, producer))
                elif not self._bind(rule, match, expected, value):
                    return False
        return True

    def _bind(self, rule: Rule, match: Match, expected: Value, value: Value) -> bool:
        literal = literal_key(value, self.uses)
        if expected.node is not None:
            return literal is not None and literal == literal_key(expected, rule.uses)
        bound = match.values.setdefault(expected, value)
        same = bound is value or (literal is not None and literal == literal_key(bound, self.uses))
        return same and is_consistent(value.type, expected.type)


def _index_keys(term: Term) -> list[Hashable]:
    return [term.key, *((term.key, position, value) for position, value in enumerate(term.operands))]
