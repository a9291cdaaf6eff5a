"""Find the ways in which a pattern lies over the nodes of one block, and note where it does not."""

from __future__ import annotations

import bisect
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from opscript.errors import Span
from opscript.ir import Node, Value
from opscript.jit.passes.effects import operator_of
from opscript.jit.passes.fusion.patterns import Rule
from opscript.jit.passes.fusion.terms import Term, Terms
from opscript.types import is_consistent

# Some patterns have several results that only a wildcard connects. Trying just the nearest of that
# wildcard's users keeps the search linear.
_NEIGHBOURS = 8


class Match(NamedTuple):
    values: dict[Value, Value]  # the graph's for the pattern's
    terms: dict[Term, Term]
    nodes: dict[Node, None]

    def copy(self) -> Match:
        return Match(dict(self.values), dict(self.terms), dict(self.nodes))


class Miss(NamedTuple):
    """Why a pattern did not match at a node that does its last step."""

    span: Span | None
    reason: str
    steps: int  # how many of the pattern's steps had a counterpart

    def __str__(self) -> str:
        return f"{self.span.filename}:{self.span.line}: {self.reason}" if self.span else self.reason


class Matcher:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.literals = terms, terms.literals
        self.free = dict(terms.of_node)  # the nodes that are in no match yet
        self.misses: dict[Node, Miss] = {}  # by the anchor's node: the attempt that came nearest
        self.order: dict[Term, int] = {}
        self.index: dict[Hashable, list[Term]] = defaultdict(list)  # the free nodes' terms, in order
        # A node's canonical spelling is tried first, since its arguments are the most explicit.
        for term in (term for each in terms.of_node.values() for term in reversed(each)):
            self.order[term] = len(self.order)
            for key in _index_keys(term):
                self.index[key].append(term)

    def anchors(self, rule: Rule) -> list[Term]:
        return list(self.index.get(rule.terms[-1].key, ()))

    def remove(self, node: Node) -> None:
        """Keep a node out of later matches."""
        for term in self.free.pop(node, ()):
            for key in _index_keys(term):
                del self.index[key][bisect.bisect_left(self.index[key], self.order[term], key=self.order.__getitem__)]

    def matches(self, rule: Rule, anchor: Term) -> Iterator[Match]:
        """The matches in which `anchor` is the pattern's last step."""
        return _Search(self, rule, anchor).extend(Match({}, {}, {}), rule.terms[-1], anchor)

    def miss(self, anchor: Term, match: Match, reason: str, node: Node | None = None) -> None:
        known = self.misses.get(anchor.nodes[0])
        if known is None or len(match.terms) >= known.steps:
            self.misses[anchor.nodes[0]] = Miss((node or anchor.node).span, reason, len(match.terms))


class _Search:
    def __init__(self, matcher: Matcher, rule: Rule, anchor: Term) -> None:
        self.matcher, self.rule, self.anchor, self.literals = matcher, rule, anchor, matcher.literals

    def extend(self, before: Match, wanted: Term, found: Term) -> Iterator[Match]:
        for match in self._unify(before.copy(), [(wanted, [found])]):
            if missing := [term for term in self.rule.terms if term not in match.terms]:
                yield from self._find_others(match, missing)
            else:
                yield match

    def _find_others(self, match: Match, missing: list[Term]) -> Iterator[Match]:
        connected = (
            (term, (term.key, position, match.values[value]))
            for term in missing
            for position, value in enumerate(term.operands)
            if value in match.values and match.values[value] not in self.literals
        )
        wanted, key = next(connected, (missing[-1], missing[-1].key))
        order, candidates = self.matcher.order, self.matcher.index.get(key, [])
        centre = order[self.anchor]
        at = bisect.bisect_left(candidates, centre, key=order.__getitem__)
        near = candidates[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        self.matcher.miss(self.anchor, match, f"nothing nearby does the pattern's {wanted} on the same values")
        for candidate in sorted(near, key=lambda term: abs(order[term] - centre)):
            if candidate not in match.terms.values():
                yield from self.extend(match, wanted, candidate)

    def _unify(self, match: Match, pending: list[tuple[Term, list[Term]]]) -> Iterator[Match]:
        """Pair each term with one of its candidates, and so on for what they are computed from, up to the wildcards."""
        while pending:
            wanted, (found, *others) = pending.pop()
            if others:
                yield from self._unify(match.copy(), [*pending, (wanted, [found])])
                pending.append((wanted, others))
                continue
            if match.terms.get(wanted) is not found and (reason := self._pair(match, wanted, found, pending)):
                self.matcher.miss(self.anchor, match, reason, found.node)
                return
        yield match

    def _pair(self, match: Match, wanted: Term, found: Term, pending: list[tuple[Term, list[Term]]]) -> str | None:
        """Says why not, if they cannot be paired."""
        if any(node not in self.matcher.free for node in found.nodes):
            return f"{found} is part of an earlier match"
        if wanted in match.terms and not wanted.is_item:  # a graph may well take one item twice
            return f"the pattern uses one {wanted} twice, where the graph has two"
        match.terms[wanted] = found
        match.nodes.update(dict.fromkeys(found.nodes))
        match.values.update(zip(wanted.outputs, found.outputs))
        for position, (expected, value) in enumerate(zip(wanted.operands, found.operands)):
            if source := self.rule.producers.get(expected):
                producers, index = self.matcher.terms.producing.get(value, []), source.outputs.index(expected)
                fitting = [each for each in producers if each.key == source.key and each.outputs.index(value) == index]
                if not fitting:
                    return f"{_argument(found, position)} comes from {_origin(value, producers)}, not from {source}"
                pending.append((source, fitting[::-1]))
            elif reason := self._bind(match, expected, value):
                return f"{_argument(found, position)} {reason}"
        return None

    def _bind(self, match: Match, expected: Value, value: Value) -> str | None:
        literal, own = self.literals.key(value), self.rule.literals
        if expected.node is not None:
            # ONNX stores its floats in 32 bits.
            if literal is not None and literal in (own.key(expected), own.key(expected, in_float32=True)):
                return None
            found = "computed" if literal is None else reprlib.repr(self.literals.read(value))
            return f"is {found}, where the pattern has {reprlib.repr(own.read(expected))}"
        bound = match.values.setdefault(expected, value)
        if bound is not value and (literal is None or literal != self.literals.key(bound)):
            return f"is not the value that '{expected.name}' stands for elsewhere"
        if not is_consistent(value.type, expected.type):
            return f"is {value.type}, where the pattern's '{expected.name}' is {expected.type}"
        return None


def _argument(term: Term, position: int) -> str:
    operator = None if term.is_item else operator_of(term.call)
    arguments = operator.schema.arguments if operator else ()
    return f"'{arguments[position].name}' of {term}" if position < len(arguments) else f"input {position} of {term}"


def _origin(value: Value, producers: list[Term]) -> str:
    if not producers:
        return "outside the block" if value.node is None or value.node.is_operator else value.node.kind
    position = producers[-1].outputs.index(value)
    return f"result {position} of {producers[-1]}" if position else str(producers[-1])


def _index_keys(term: Term) -> list[Hashable]:
    return [term.key, *((term.key, position, value) for position, value in enumerate(term.operands))]
