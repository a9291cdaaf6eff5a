"""Decide whether a match can become one node without changing what the block does, and put that node in."""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict

from opscript.errors import Span, VerifyError
from opscript.ir import Block, Builder, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_node, escaping_blocks, free_values, replace_uses
from opscript.jit.passes.effects import Effects, acts_itself
from opscript.jit.passes.fusion.literals import Literals, is_literal
from opscript.jit.passes.fusion.matching import Match, Matcher
from opscript.jit.passes.fusion.patterns import Rule, result_leaves
from opscript.jit.passes.fusion.terms import Terms
from opscript.ops.core.overloads import Overloads
from opscript.schema import NoMatch
from opscript.types import TupleType, contains_tensor, erase_shapes, is_consistent


class BlockRewriter:
    """Each node has a place, which is a number. A match takes one between its inputs and its first outside use."""

    def __init__(self, block: Block, literals: Literals, effects: Effects) -> None:
        self.block, self.literals, self.effects = block, literals, effects
        self.terms = Terms(block, literals)
        self.matcher = Matcher(self.terms)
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
        """Where the nodes are that nothing may cross. One that only raises is none, since any node may raise."""
        acting = (each for each in enumerate(self.block.body) if self.effects(each[1]))
        return [index for index, node in acting if node not in self.terms.harmless and not _only_raises(node)]

    def apply(self, rule: Rule) -> None:
        for anchor in self.matcher.anchors(rule):
            for match in self.matcher.matches(rule, anchor):
                if (reason := self._take(rule, match)) is None:
                    break
                self.matcher.miss(anchor, match, reason)

    def finish(self) -> None:
        in_order = sorted(self.block.body, key=self.places.__getitem__)
        self.block.body = [new for node in in_order for new in self.replaced.get(node, [node])]

    def _take(self, rule: Rule, match: Match) -> str | None:
        """Says why not, if the match cannot be taken."""
        inputs = [match.values[value] for value in rule.wildcards]
        results = [match.values[value] for value in rule.results]
        if any(value.node in match.nodes for value in inputs):
            return "the match would need one of its own values as an input"
        if any(value.node not in match.nodes for value in results):
            return "the graph does not compute every result of the pattern"
        # Only taking items from a wildcard is cheap enough to do both inside and outside.
        items = {term.node for term in match.terms.values() if term.is_item and term.operands[0] in inputs}
        items.difference_update(value.node for value in results)
        checks: dict[Node, None] = {}
        for value in (value for node in match.nodes if node not in items for value in node.outputs):
            if value not in results and not self._is_only_checked(value, match, checks):
                return f"the result of {value.node and value.node.full_name} is also used outside the match"
        shared = [node for node in items if any(u not in match.nodes for v in node.outputs for u in self.users[v])]
        match.nodes.update(checks)
        nodes = sorted(match.nodes, key=self.places.__getitem__)

        if (place := self._place(nodes, inputs, results, match)) is None:
            return "one of its inputs is computed after one of its results is used"
        if barrier := self._barrier(rule, nodes, match):
            return f"{barrier.full_name}, which has an effect, lies between its nodes"
        if reason := self._objection(rule, match, inputs):
            return reason

        added = self._replacement(rule, nodes, inputs, results)
        taken = [node for node in nodes if node not in shared]
        self.places.update(dict.fromkeys([*taken, *added], place))
        for node in taken:
            self.matcher.remove(node)
            self.replaced[node] = added if node is taken[-1] else []
        return None

    def _is_only_checked(self, value: Value, match: Match, checks: dict[Node, None]) -> bool:
        """Whether all that its uses outside the match can do is raise, as a layer's test of its input's rank does.

        Those uses are added to `checks`, and go with the match.
        """
        pending = [value]
        while pending:
            for user in self.users[pending.pop()]:
                if user not in match.nodes and user not in checks:
                    if user is None or user not in self.matcher.free or not _only_raises(user):
                        return False
                    checks[user] = None
                    pending += user.outputs
        outer = (each for node in checks for each in free_values(node))
        return all(each.node in match.nodes or each.node in checks or each in self.literals for each in outer)

    def _objection(self, rule: Rule, match: Match, inputs: list[Value]) -> str | None:
        """What the pattern's options have against a match."""
        if rule.replacement and any(term.may_change_dtype for term in match.terms.values()):
            return "the graph works in place, and only known dtypes can show that this changes none: infer shapes first"
        if rule.check and not rule.check(*(value.type for value in inputs)):
            return "its check said no"
        known = (self.literals.read(value) if self.literals.is_fixed(value) else value.type for value in inputs)
        return "its 'where' said no" if rule.where and not rule.where(*known) else None

    def _place(self, nodes: list[Node], inputs: list[Value], results: list[Value], match: Match) -> float | None:
        """There is none if an input comes after a use of a result, which covers every cycle."""
        computed = [value.node for value in inputs if value.node and value not in self.literals]
        earliest = max([self.places[nodes[0]], *(self.places.get(node, -1) for node in computed)])
        outside = (user for value in results for user in self.users[value] if user and user not in match.nodes)
        first_use, last = min(map(self.places.__getitem__, outside), default=math.inf), self.places[nodes[-1]]
        return last if last < first_use else (earliest + first_use) / 2 if earliest < first_use else None

    def _barrier(self, rule: Rule, nodes: list[Node], match: Match) -> Node | None:
        """A node with an effect that the match would have to cross."""
        first, last = int(self.places[nodes[0]]), int(self.places[nodes[-1]])
        start, stop = bisect.bisect_left(self.barriers, first), bisect.bisect_right(self.barriers, last)
        if start == stop:
            return None
        # A pattern may have effects of its own, if the graph does the same steps in the same order and nothing else.
        order = [self.places[match.terms[term].node] for term in rule.terms if not term.is_item]
        between = (self.block.body[index] for index in range(first, last))
        is_alone = order == sorted(order) and all(node in match.nodes or is_literal(node) for node in between)
        return None if is_alone else self.block.body[self.barriers[start]]

    def _replacement(self, rule: Rule, nodes: list[Node], inputs: list[Value], results: list[Value]) -> list[Node]:
        added, span = Block(), nodes[-1].span
        arguments = [self._with_literals(value, added, {}) for value in inputs]
        if rule.replacement is None:
            body = self._body(rule, nodes, inputs, results)
            types = [value.type for value in results]
            outputs = added.add(Kind.COMPOSITE, arguments, types, span, name=rule.name, callee=body).outputs
        else:
            outputs = _call(rule.replacement, rule.name, arguments, results, added, nodes[-1])
        # The old values become the new outputs, so every use outside follows.
        for result, output in dict(zip(results, outputs)).items():
            assert output.node is not None
            result.node, output.node.outputs[output.node.outputs.index(output)] = output.node, result
        replace_uses(added, dict(zip(outputs, results)))
        return added.body

    def _body(self, rule: Rule, nodes: list[Node], inputs: list[Value], results: list[Value]) -> Graph:
        """The graph's own nodes, so that their checks and their source lines stay."""
        body = Graph([Value(value.type, named.name) for value, named in zip(inputs, rule.wildcards)], name=rule.name)
        copies = dict(zip(inputs, body.inputs))
        for node in nodes:
            for value in free_values(node):
                self._with_literals(value, body, copies)
            body.body.append(copy_node(node, copies))
        body.results = [copies[value] for value in results]
        return body

    def _with_literals(self, value: Value, block: Block, copies: dict[Value, Value]) -> Value:
        """The value for use in another block, which gets its own copy of a literal."""
        if value not in copies and value.node and value in self.literals:
            for item in value.node.inputs:
                self._with_literals(item, block, copies)
            block.body.append(copy_node(value.node, copies))
        return copies.get(value, value)


def _only_raises(node: Node) -> bool:
    """Whether a node gives no tensor, and has no effect but to raise."""
    if any(contains_tensor(value.type) for value in node.outputs) or any(escaping_blocks(node)):
        return False
    inside = [node, *(inner for block in node.blocks for inner in block.nodes())]
    return not any(acts_itself(each) or "callee" in each.attributes for each in inside)


def _call(
    callee: Overloads | Graph, name: str, arguments: list[Value], results: list[Value], block: Block, origin: Node
) -> list[Value]:
    """Call the user's operator or function, and unpack what it returns into one value for each of the results."""
    span, problem = origin.span, f"{callee.name} cannot stand for the pattern '{name}'"
    if isinstance(callee, Graph):
        given, wanted = ([value.type for value in values] for values in (arguments, callee.inputs))
        if len(given) != len(wanted) or not all(map(is_consistent, given, wanted)):
            raise VerifyError(f"{problem}: it takes {TupleType(tuple(wanted))}, not {TupleType(tuple(given))}", span)
        returned = _inlined(callee, arguments, block, span)
    else:
        try:
            _, plan = callee.match([erase_shapes(value.type) for value in arguments])
        except NoMatch as error:
            raise VerifyError(f"{problem}: {error}", span) from None
        returned = Builder(block, span).follow(plan, arguments)

    def leaves(value: Value) -> list[Value]:
        if not isinstance(value.type, TupleType) or any(is_consistent(value.type, result.type) for result in results):
            return [value]
        items = block.add(Kind.TUPLE_UNPACK, [value], value.type.items, span).outputs
        return [leaf for item in items for leaf in leaves(item)]

    outputs = [leaf for value in returned for leaf in leaves(value)]
    if len(outputs) != len(results) or not all(is_consistent(new.type, old.type) for new, old in zip(outputs, results)):
        found, expected = (", ".join(str(value.type) for value in each) for each in (returned, results))
        raise VerifyError(f"{problem}: it returns {found}, and the pattern's results are {expected}", span)
    return outputs


def _inlined(callee: Graph, arguments: list[Value], block: Block, span: Span | None) -> list[Value]:
    """A function's nodes, where its results are distinct new values; else a call of it."""
    results = [leaf for value in callee.outputs for leaf in result_leaves(value, set())]
    is_plain = len(set(results)) == len(results) and all(value.node for value in results)
    if not is_plain or any(inner.exit is Exit.RETURN for inner in callee.walk() if inner is not callee):
        return block.add(Kind.CALL_FUNCTION, arguments, callee.result_types(), span, callee=callee).outputs
    copies = dict(zip(callee.inputs, arguments))
    block.body += [copy_node(node, copies) for node in callee.body]
    return [copies[value] for value in results]
