"""Decide whether a match can become one node without changing what the block does, and put that node in."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter, defaultdict

from opscript.errors import VerifyError
from opscript.ir import Block, Builder, Graph, Kind, Node, Value
from opscript.ir.editing import copy_node
from opscript.jit.passes.effects import Effects
from opscript.jit.passes.fusion.matching import Match, Matcher
from opscript.jit.passes.fusion.patterns import Rule
from opscript.jit.passes.fusion.terms import is_literal, literal_key
from opscript.ops.core.overloads import Overloads
from opscript.schema import NoMatch
from opscript.types import TupleType, erase_shapes, is_consistent


class BlockRewriter:
    """Each node has a place, which is a number. A match takes one between its inputs and its first outside use."""

    def __init__(self, block: Block, uses: Counter[Value], effects: Effects) -> None:
        self.block, self.uses, self.effects = block, uses, effects
        self.matcher = Matcher(block, uses)
        self.places: dict[Node, float] = {node: index for index, node in enumerate(block.body)}
        self.replaced: dict[Node, list[Node]] = {}

    @functools.cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """The nodes of this block that use a value, or hold a use. None stands for the block's exit."""
        found: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.block.body:
            for value in node.reads():
                found[value].append(node)
        for value in self.block.results:
            found[value].append(None)
        return found

    @functools.cached_property
    def barriers(self) -> list[int]:
        return [index for index, node in enumerate(self.block.body) if self.effects(node)]

    def apply(self, rule: Rule) -> None:
        for anchor in self.matcher.anchors(rule):
            for match in self.matcher.matches(rule, anchor):
                if self._take(rule, match):
                    break

    def finish(self) -> None:
        in_order = sorted(self.block.body, key=self.places.__getitem__)
        self.block.body = [new for node in in_order for new in self.replaced.get(node, [node])]

    def _take(self, rule: Rule, match: Match) -> bool:
        inputs = [match.values[value] for value in rule.wildcards]
        results = [match.values[value] for value in rule.results]
        if any(value.node in match.nodes for value in inputs):
            return False  # the node would need its own output
        nodes = sorted(match.nodes, key=self.places.__getitem__)
        shared = [node for node in nodes if self._is_needed_outside(node, results, match)]
        # Only taking items from a wildcard is cheap enough to do both inside and outside.
        items = {term.node for term in match.terms.values() if term.is_item and term.operands[0] in inputs}
        if not items.issuperset(shared) or any(value.node in shared for value in results):
            return False
        place = self._place(nodes, inputs, results, match)
        if place is None or not self._keeps_effects(rule, nodes, match):
            return False
        if rule.check and not rule.check(*(value.type for value in inputs)):
            return False

        added = self._replacement(rule, nodes, inputs, results)
        taken = [node for node in nodes if node not in shared]
        self.places.update(dict.fromkeys([*taken, *added], place))
        for node in taken:
            self.matcher.remove(node)
            self.replaced[node] = added if node is taken[-1] else []
        return True

    def _is_needed_outside(self, node: Node, results: list[Value], match: Match) -> bool:
        inner = (value for value in node.outputs if value not in results)
        return any(user not in match.nodes for value in inner for user in self.users[value])

    def _place(self, nodes: list[Node], inputs: list[Value], results: list[Value], match: Match) -> float | None:
        """There is none if an input comes after a use of a result, which covers every cycle."""
        computed = [value.node for value in inputs if value.node and literal_key(value, self.uses) is None]
        earliest = max([self.places[nodes[0]], *(self.places.get(node, -1) for node in computed)])
        outside = (user for value in results for user in self.users[value] if user and user not in match.nodes)
        first_use, last = min(map(self.places.__getitem__, outside), default=math.inf), self.places[nodes[-1]]
        return last if last < first_use else (earliest + first_use) / 2 if earliest < first_use else None

    def _keeps_effects(self, rule: Rule, nodes: list[Node], match: Match) -> bool:
        first, last = int(self.places[nodes[0]]), int(self.places[nodes[-1]])
        if bisect.bisect_left(self.barriers, first) == bisect.bisect_right(self.barriers, last):
            return True
        # A pattern may have effects of its own, if the graph does the same steps in the same order and nothing else.
        order = [self.places[match.terms[term].node] for term in rule.terms if not term.is_item]
        between = (self.block.body[index] for index in range(first, last))
        return order == sorted(order) and all(node in match.nodes or is_literal(node) for node in between)

    def _replacement(self, rule: Rule, nodes: list[Node], inputs: list[Value], results: list[Value]) -> list[Node]:
        added, span = Block(), nodes[-1].span
        arguments = [self._with_literals(value, added, {}) for value in inputs]
        if rule.operator is None:
            body = self._body(rule, nodes, inputs, results)
            types = [value.type for value in results]
            outputs = added.add(Kind.COMPOSITE, arguments, types, span, name=rule.name, callee=body).outputs
        else:
            outputs = _call(rule.operator, rule.name, arguments, results, added, nodes[-1])
        # The old values become the new outputs, so every use outside follows.
        for result, output in dict(zip(results, outputs)).items():
            assert output.node is not None
            result.node, output.node.outputs[output.node.outputs.index(output)] = output.node, result
        return added.body

    def _body(self, rule: Rule, nodes: list[Node], inputs: list[Value], results: list[Value]) -> Graph:
        """The graph's own nodes, so that their checks and their source lines stay."""
        body = Graph([Value(value.type, named.name) for value, named in zip(inputs, rule.wildcards)], name=rule.name)
        copies = dict(zip(inputs, body.inputs))
        for node in nodes:
            for value in node.inputs:
                self._with_literals(value, body, copies)
            body.body.append(copy_node(node, copies))
        body.results = [copies[value] for value in results]
        return body

    def _with_literals(self, value: Value, block: Block, copies: dict[Value, Value]) -> Value:
        """The value for use in another block, which gets its own copy of a literal."""
        if value not in copies and value.node and literal_key(value, self.uses) is not None:
            for item in value.node.inputs:
                self._with_literals(item, block, copies)
            block.body.append(copy_node(value.node, copies))
        return copies.get(value, value)


def _call(
    overloads: Overloads, name: str, arguments: list[Value], results: list[Value], block: Block, origin: Node
) -> list[Value]:
    """Call the user's operator, and unpack what it returns into one value for each of the pattern's results."""
    span, problem = origin.span, f"{overloads.name} cannot stand for the pattern '{name}'"
    try:
        _, found = overloads.match([erase_shapes(value.type) for value in arguments])
    except NoMatch as error:
        raise VerifyError(f"{problem}: {error}", span) from None

    def leaves(value: Value) -> list[Value]:
        if not isinstance(value.type, TupleType) or any(is_consistent(value.type, result.type) for result in results):
            return [value]
        items = block.add(Kind.TUPLE_UNPACK, [value], value.type.items, span).outputs
        return [leaf for item in items for leaf in leaves(item)]

    outputs = [leaf for value in Builder(block, span).follow(found, arguments) for leaf in leaves(value)]
    if len(outputs) != len(results) or not all(is_consistent(new.type, old.type) for new, old in zip(outputs, results)):
        expected = ", ".join(str(value.type) for value in results)
        raise VerifyError(f"{problem}: it returns {found.result}, and the pattern's results are {expected}", span)
    return outputs
