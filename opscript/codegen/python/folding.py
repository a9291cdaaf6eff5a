"""Nodes to statements. A temporary that the very next step uses, and nothing else, becomes part of its expression.

Only the latest statement is ever taken back, and operands are taken from the last evaluated to the
first, so folding cannot change the order of anything.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.python import idioms, spellings
from opscript.codegen.python.scope import Scope
from opscript.codegen.python.templates import template
from opscript.codegen.python.tree import (
    Assign,
    Binding,
    Expression,
    Function,
    If,
    Leave,
    Loop,
    Move,
    Part,
    Statement,
    Try,
    is_exit,
    negated,
    separated,
)
from opscript.errors import Span
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import uses
from opscript.ir.kinds import LOOPS, UNPACKS
from opscript.ir.names import is_plain_name
from opscript.ops.core.registry import find_operator
from opscript.types import ANY, TupleType, tuple_class

_MAX_DEPTH = 40  # of an expression; CPython stops at 200 parentheses
_NEW_TUPLE = tuple.__new__


class _Targets(NamedTuple):
    """The variables that each exit assigns."""

    yielded: Sequence[Value] = ()
    continued: Sequence[Value] = ()
    broken: Sequence[Value] = ()


def fold(graph: Graph, name: str, scope: Scope) -> Function:
    folder = _Folder(graph, scope)
    return Function(name, graph.inputs, folder.has_cleanup, folder.block(graph, _Targets()))


class _Folder:
    def __init__(self, graph: Graph, scope: Scope) -> None:
        self.scope = scope
        self.body: list[Statement] = []
        self.same: dict[Value, Value] = {}  # refining a type takes no code
        self.uses = Counter(uses(graph))
        self.has_cleanup = False
        for node in graph.nodes():
            self.has_cleanup |= node.kind == Kind.FINALLY
            if node.kind == Kind.REFINE:
                source = self.same[node.output] = self.same.get(node.inputs[0], node.inputs[0])
                self.uses[source] += self.uses[node.output] - 1
        self.cells = _local_cells(graph, self.uses)

    def block(self, block: Block, targets: _Targets) -> list[Statement]:
        outer, self.body = self.body, []
        for node in block.body:
            if node.kind == Kind.IF:
                self.branch(node, targets)
            elif node.kind in LOOPS:
                self.loop(node)
            elif node.blocks:
                self.attempt(node, targets)
            elif node.kind not in (Kind.CONSTANT, Kind.UNINITIALIZED, Kind.REFINE):
                self.step(node)
        self.leave(block, targets)
        body, self.body = self.body, outer
        return body

    def plain(self, value: Value) -> Expression:
        value = self.same.get(value, value)
        if value.is_constant:
            return self.scope.constant(value.constant, value.name)
        return Expression(["None" if value.node and value.node.kind == Kind.UNINITIALIZED else value])

    def take(self, value: Value, body: list[Statement]) -> Expression:
        """The expression for a use of the value, which takes the last statement back if that computes it."""
        value = self.same.get(value, value)
        match body[-1:]:
            case [Assign(expression=Expression() as found, targets=[target], unpacks=False)] if target is value:
                if self.uses[value] == 1 and not value.name and found.depth < _MAX_DEPTH:
                    body.pop()
                    return found
        return self.plain(value)

    def operands(self, values: Sequence[Value], order: Sequence[int] | None = None) -> list[Expression]:
        taken = {i: self.take(values[i], self.body) for i in reversed(range(len(values)) if order is None else order)}
        return [taken.get(index) or self.plain(value) for index, value in enumerate(values)]

    def step(self, node: Node) -> None:
        if node.kind in (Kind.LIST_CONSTRUCT, "py::store") and (cell := (*node.outputs, *node.inputs)[0]) in self.cells:
            self.body.append(Assign(node.span, self.take(node.inputs[-1], self.body), [self.cells[cell]]))
            return
        expression = self.expression(node)
        unpacks = len(node.outputs) > 1 or node.kind in UNPACKS
        targets = node.outputs if unpacks or any(self.uses[value] for value in node.outputs) else ()
        self.body.append(Assign(node.span, expression, targets, unpacks=unpacks))

    def expression(self, node: Node) -> Expression:
        name = node.attributes.get("name", "")
        match node.kind:
            case Kind.TUPLE_UNPACK | Kind.LIST_UNPACK:
                return self.take(node.inputs[0], self.body)
            case Kind.TUPLE_CONSTRUCT:
                return self.tuple(node)
            case Kind.LIST_CONSTRUCT:
                items = self.operands(node.inputs)
                return Expression(["[", *separated(items), "]"], Binding.ATOM, node.span, node.kind, items)
            case Kind.DICT_CONSTRUCT:
                items = self.operands(node.inputs)
                pairs = [Expression([key, ": ", item]) for key, item in zip(items[::2], items[1::2])]
                return Expression(["{", *separated(pairs), "}"], span=node.span)
            case Kind.TUPLE_INDEX:
                return self.inline(node, "{0}[{1}]")
            case Kind.GET_ATTR if is_plain_name(name):
                owner = self.take(node.inputs[0], self.body).within(Binding.ATOM)
                return Expression([owner, f".{name}"], span=node.span)
            case Kind.SET_ATTR if is_plain_name(name):
                owner, value = self.operands(node.inputs, [1, 0])
                return Expression([owner.within(Binding.ATOM), f".{name} = ", value], span=node.span)
            case Kind.GET_ATTR | Kind.SET_ATTR:
                owner, *rest = self.operands(node.inputs)
                self.scope.reserve(["getattr", "setattr"])
                return _call("setattr" if rest else "getattr", [owner, repr(str(name)), *rest], node.span)
            case Kind.CALL_FUNCTION | Kind.COMPOSITE:
                return _call(self.scope.function(node.attributes["callee"]), self.operands(node.inputs), node.span)
            case Kind.CLOSURE:
                callee, partial = self.scope.function(node.attributes["callee"]), functools.partial
                captured = self.operands(node.inputs)
                return (
                    _call(self.scope.reference(partial, "partial"), [callee, *captured]) if captured else _name(callee)
                )
            case Kind.CALL_VALUE:
                function, *arguments = self.operands(node.inputs)
                return _call(function.within(Binding.ATOM), arguments, node.span)
        return self.operator(node)

    def operator(self, node: Node) -> Expression:
        operator = find_operator(node.kind, node.overload)
        if node.kind == "py::load" and node.inputs[0] in self.cells:
            return Expression([Expression([self.cells[node.inputs[0]]])])  # not a `variable`: it changes
        if node.kind == "py::load":  # the kernel is there to raise for an empty cell
            return self.inline(node, f"{{0}}[0] if {{0}} else {self.scope.reference(operator.kernel, 'load')}({{0}})")
        if text := spellings.template_for(node, operator):
            spelled = self.inline(node, text)
            if node.kind in ("py::min", "py::max"):
                return self.extreme(spelled)
            return spellings.f_string(spelled) if node.kind == "str::join" else spelled
        hint = node.kind if node.overload in ("", "Tensor", "Scalar") else node.full_name
        arguments = self.operands(node.inputs)
        call = _call(self.scope.reference(operator.kernel, hint.replace("::", "_")), arguments, node.span)
        call.kind, call.operands = node.kind, arguments
        return call

    def extreme(self, outer: Expression) -> Expression:
        """`min(a, b, c)` for `min(min(a, b), c)`, where `c` is at hand before the first comparison."""
        inner, *last = outer.operands
        is_nested = inner.parts[0] == outer.parts[0] and inner.kind == outer.kind and len(inner.operands) > 1
        if not is_nested or len(last) != 1 or not last[0].is_leaf:
            return outer
        operands = [*inner.operands, *last]
        if all(each.is_leaf for each in operands):
            operands = [self.take(each.variable, self.body) if each.variable else each for each in operands[::-1]][::-1]
        return Expression([outer.parts[0], *separated(operands), ")"], Binding.ATOM, outer.span, outer.kind, operands)

    def inline(self, node: Node, text: str) -> Expression:
        form = template(text, len(node.inputs))
        self.scope.reserve(form.names)
        operands = self.operands(node.inputs, form.order)
        if node.kind in ("py::getitem", "py::setitem", "py::delitem"):
            operands[1] = spellings.subscript(operands[1])
        return Expression(form.fill(operands), form.binding, node.span, node.kind, operands)

    def tuple(self, node: Node) -> Expression:
        assert isinstance(node.output.type, TupleType)
        source = node.inputs[0].node if len(node.inputs) > 1 else None
        match self.body[-1:]:
            case [Assign(expression=Expression() as items, targets=targets)] if (
                source and targets == node.inputs and source.kind not in UNPACKS
            ) and all(self.uses[value] == 1 for value in targets):
                self.body.pop()  # several results are a tuple already
            case _:
                items = _display(self.operands(node.inputs))
        if (cls := tuple_class(node.output.type)) is tuple:
            return items
        return _call(self.scope.reference(_NEW_TUPLE, "named"), [self.scope.constant(cls), items], node.span)

    def move(self, targets: Sequence[Value], sources: Sequence[Value], span: Span | None) -> list[Statement]:
        return [Move(span, None, targets, sources=list(map(self.plain, sources)))] if targets else []

    def leave(self, block: Block, targets: _Targets) -> None:
        span, exit = block.exit_span, block.exit
        if exit in (Exit.RETURN, Exit.RAISE):
            results = self.operands(block.results)
            self.body.append(Leave(span, results[0] if len(results) == 1 else _display(results), keyword=exit.value))
        elif exit is Exit.YIELD:
            self.body += self.move(targets.yielded, block.results, span)
        elif exit is Exit.UNREACHABLE:
            self.body.append(Leave(span))
        else:
            self.body += self.move(targets.broken if exit is Exit.BREAK else targets.continued, block.results, span)
            self.body.append(Leave(span, keyword=exit.value))

    def branch(self, node: Node, targets: _Targets) -> None:
        then, otherwise = bodies = [self.block(each, targets._replace(yielded=node.outputs)) for each in node.blocks]
        arms = [self.as_expression(body) for body in bodies] if len(node.outputs) == 1 else []
        test = self.same.get(node.inputs[0], node.inputs[0])
        if len(arms) == 2 and arms[0] and arms[1]:
            repeated = [arm.variable is test for arm in arms if arm]
            self.uses[test] -= repeated.count(True) == 1  # `a and b` spells it once
            choice = idioms.choice(self.take(test, self.body), arms[0], arms[1], repeated)
            self.body.append(Assign(node.span, choice, node.outputs))
            return
        condition = idioms.condition(self.take(test, self.body))
        # A branch that leaves becomes a guard, and the other one follows it at the same level.
        leaves = [bool(body) and isinstance(body[-1], Leave) for body in bodies]
        if leaves[1] and (not leaves[0] or is_exit(otherwise[-1], "break")):
            self.body += [If(node.span, negated(condition), bodies=[otherwise, []]), *then]
        elif leaves[0]:
            self.body += [If(node.span, condition, bodies=[then, []]), *otherwise]
        else:
            self.body.append(If(node.span, condition, bodies=bodies))

    def as_expression(self, body: list[Statement]) -> Expression | None:
        """What a branch yields, if it does nothing else."""
        match body:
            case [Move(sources=[source])]:
                return source
            case [Assign() as first, Move(sources=[Expression(variable=Value() as value)])]:
                rest: list[Statement] = [first]
                taken = self.take(value, rest)
                return None if rest else taken
        return None

    def loop(self, node: Node) -> None:
        (block,), heads = node.blocks, int(node.kind == Kind.FOR)
        carried: Sequence[Value] = block.parameters[heads:]
        start = []
        if self.has_cleanup:  # a cleanup runs after `continue` has assigned, and may read the old values
            carried = [Value(value.type, value.name) for value in carried]
            start = self.move(block.parameters[heads:], carried, node.span)
        body = start + self.block(block, _Targets((), carried, node.outputs))
        iterable = self.iterable(node.inputs[0]) if heads else None
        exhausted = self.move(node.outputs, carried, node.span) if heads else []
        loop = Loop(node.span, iterable, block.parameters[:heads], [body, exhausted], carried=carried)
        match body[0]:
            case Assign(expression=Expression(variable=item), targets=items, unpacks=True) if [item] == loop.targets:
                if self.uses[loop.targets[0]] == 1:
                    loop.targets, loop.unpacks = items, True
                    del body[0]
        if self.body and (collected := idioms.comprehension(self.body[-1], loop)):
            self.body[-1].expression = collected
            self.uses[self.body[-1].targets[0]] -= 1
        else:
            self.body += [*self.move(carried, node.inputs[heads:], node.span), loop]

    def iterable(self, value: Value) -> Expression:
        """Making the empty list that the loop will fill has no effect, so the iterable may fold past it."""
        if not (self.body and idioms.is_empty_list(self.body[-1]) and self.uses[self.body[-1].targets[0]]):
            return self.take(value, self.body)
        empty = self.body.pop()
        found = self.take(value, self.body)
        self.body.append(empty)
        return found

    def attempt(self, node: Node, targets: _Targets) -> None:
        body, second = node.blocks
        outputs = node.outputs if node.kind == Kind.TRY else ()
        bodies = [self.block(body, targets._replace(yielded=node.outputs))]
        bodies.append(self.block(second, targets._replace(yielded=outputs)))
        self.body.append(Try(node.span, None, second.parameters, bodies))


def _local_cells(graph: Graph, uses: Counter[Value]) -> dict[Value, Value]:
    """A variable for each cell that starts full and is only loaded and stored, as those of a `try` are."""
    accesses = Counter(node.inputs[0] for node in graph.nodes() if node.kind in ("py::load", "py::store"))
    return {
        cell: Value(ANY, cell.name or cell.node.inputs[0].name)
        for cell, count in accesses.items()
        if count == uses[cell] and cell.node and cell.node.kind == Kind.LIST_CONSTRUCT and len(cell.node.inputs) == 1
    }


def _name(name: str) -> Expression:
    return Expression([name])


def _call(function: Part, arguments: Sequence[Part], span: Span | None = None) -> Expression:
    return Expression([function, "(", *separated(arguments), ")"], span=span)


def _display(items: Sequence[Expression]) -> Expression:
    return Expression(
        ["(", *separated(items), ",)" if len(items) == 1 else ")"], kind=Kind.TUPLE_CONSTRUCT, operands=items
    )
