"""Exits into flags.

Afterwards a branch always yields, a `prim::For` always continues, and only the graph's own block returns.
A `prim::Loop` has one `break`, in a `prim::If` that is the last node of its body.

A node that could leave its block gets more outputs: a flag that says how it ended, and the values of each exit.
Each stretch of nodes after it runs under a test of that flag. The stretches follow one another instead of
nesting, so a thousand early returns make a thousand tests, one level deep.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.errors import Span
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph, escaping_blocks, replace_uses
from opscript.types import ANY, BOOL, INT, Type, join

_FLAGS = {Exit.YIELD: 0, Exit.CONTINUE: 1, Exit.BREAK: 2, Exit.RETURN: 3}


class _Ending(NamedTuple):
    flag: Value | int | None  # None for a block that raises
    values: dict[Exit, list[Value]]  # for each exit that is possible


def remove_exits(graph: Graph) -> None:
    ending = _convert(graph, Exit.BREAK)
    if ending.flag is not None:
        graph.close(Exit.RETURN, ending.values[Exit.RETURN], graph.exit_span)


def _convert(block: Block, broken: Exit) -> _Ending:
    """Rewrite a block's nodes; the caller closes it. The values of a `break` are filed under `broken`."""
    stretches = [Block()]
    for node in block.body:
        stretches[-1].body.append(node)
        if any(escaping_blocks(node)):
            stretches.append(Block())
    stretches[-1].close(block.exit, block.results, block.exit_span)
    if len(stretches) > 1 and not stretches[-1].body and block.exit is Exit.UNREACHABLE:
        stretches.pop()
    last_read = {value: index for index, each in enumerate(stretches) for value in _reads(each)}
    renamed: dict[Value, Value] = {}
    block.body, ending = [], _Ending(None, {})
    for index, stretch in enumerate(stretches):
        replace_uses(stretch, renamed)
        needed = [v for node in stretch.body for v in node.outputs if last_read.get(v, 0) > index]
        nodes, stretch.body = stretch.body, []
        for node in nodes:
            inner = _convert_node(node, stretch, broken)
        if nodes and inner.values:
            inner = _Ending(
                inner.flag, {**inner.values, Exit.YIELD: needed} if stretch is not stretches[-1] else inner.values
            )
        elif stretch.exit in _FLAGS:
            inner = _Ending(
                _FLAGS[stretch.exit], {broken if stretch.exit is Exit.BREAK else stretch.exit: stretch.results}
            )
        else:
            inner = _Ending(None, {})
        if index == 0:
            block.body, ending = stretch.body, inner
        else:
            skipped = _Ending(ending.flag, {k: v for k, v in ending.values.items() if k is not Exit.YIELD})
            span = nodes[0].span if nodes else block.exit_span
            ending = _choose(block, _is(block, ending.flag, Exit.YIELD), [stretch, Block()], [inner, skipped], span)
            renamed.update(zip(needed, ending.values.get(Exit.YIELD, ())))
    return ending


def _reads(block: Block) -> list[Value]:
    return [*(value for node in block.body for value in node.reads()), *block.results]


def _convert_node(node: Node, block: Block, broken: Exit) -> _Ending:
    """Append the node without its exits. The ending has values only for the exits that left it."""
    if node.kind == Kind.FOR:
        return _convert_for(node, block)
    if node.kind == Kind.LOOP:
        return _convert_loop(node, block)
    endings = [_convert(inner, broken) for inner in node.blocks]
    if any(ending.values.keys() - {Exit.YIELD} for ending in endings):
        ending = _choose(block, node.inputs[0], node.blocks, endings, node.span, node.outputs)
        return _Ending(ending.flag, {k: v for k, v in ending.values.items() if k is not Exit.YIELD})
    block.body.append(node)
    return _Ending(None, {})


def _choose(
    block: Block,
    test: Value,
    branches: Sequence[Block],
    endings: Sequence[_Ending],
    span: Span | None,
    yielded: Sequence[Value] | None = None,
) -> _Ending:
    """Append a `prim::If` whose outputs say how the branch that ran has ended."""
    node = block.add(Kind.IF, [test], [], span, blocks=branches)
    values = {} if yielded is None else {Exit.YIELD: list(yielded)}
    for exit in _FLAGS:
        if exit not in values and (given := [ending.values[exit] for ending in endings if exit in ending.values]):
            values[exit] = [Value(join(*(each.type for each in same)), same[0].name) for same in zip(*given)]
    flags = {ending.flag for ending in endings} - {None}
    varies = len(flags) > 1 or any(isinstance(flag, Value) for flag in flags)
    flag = Value(INT, "exit") if varies else next(iter(flags), None)
    _adopt(node, [*[flag] * varies, *(value for each in values.values() for value in each)])
    for branch, ending in zip(branches, endings):
        if ending.flag is not None:
            results = [_flag_value(branch, ending.flag)] if varies else []
            for exit, outputs in values.items():
                results += ending.values.get(exit) or _unset(branch, [value.type for value in outputs])
            branch.close(Exit.YIELD, results, branch.exit_span)
    return _Ending(flag, values)


def _convert_for(node: Node, block: Block) -> _Ending:
    """Once it has been left, the loop runs on and does nothing."""
    (body,), stops = node.blocks, _stops(node)
    parameters, ending = body.parameters, _convert(body, Exit.CONTINUE)
    if not stops:
        if ending.flag is not None:
            body.close(Exit.CONTINUE, ending.values[Exit.CONTINUE], body.exit_span)
        block.body.append(node)
        return _Ending(None, {})

    returned = [Value(value.type, value.name) for value in ending.values.get(Exit.RETURN, ())]
    flag, body.parameters = Value(INT, "exit"), []
    guard = Block([*parameters, flag, *returned])
    idle = _Ending(flag, {Exit.CONTINUE: parameters[1:], Exit.RETURN: returned})
    after = _choose(guard, _is(guard, flag, Exit.CONTINUE), [body, Block()], [ending, idle], node.span)
    guard.close(
        Exit.CONTINUE, [*after.values[Exit.CONTINUE], _flag_value(guard, after.flag), *after.values[Exit.RETURN]]
    )
    node.blocks = [guard]
    node.inputs += [block.constant(_FLAGS[Exit.CONTINUE]), *_unset(block, [value.type for value in returned])]
    return _finish_loop(node, block, ending)


def _convert_loop(node: Node, block: Block) -> _Ending:
    (body,) = node.blocks
    ending = _convert(body, Exit.BREAK)

    def values(exit: Exit, like: Sequence[Value]) -> list[Value]:
        return ending.values.get(exit) or _unset(body, [value.type for value in like])

    leaving = [*values(Exit.BREAK, node.outputs), _flag_value(body, ending.flag), *values(Exit.RETURN, ())]
    staying, test = values(Exit.CONTINUE, body.parameters), _is(body, ending.flag, Exit.CONTINUE)
    if ending.flag is not None:
        body.add(Kind.IF, [test], [], node.span, blocks=[Block(), Block(exit=Exit.BREAK, results=leaving)])
        body.close(Exit.CONTINUE, staying, body.exit_span)
    return _finish_loop(node, block, ending)


def _finish_loop(node: Node, block: Block, ending: _Ending) -> _Ending:
    """Append a loop that also gives its last flag, and the values of its `return`."""
    flag, returned = Value(INT, "exit"), [Value(value.type, value.name) for value in ending.values.get(Exit.RETURN, ())]
    _adopt(node, [*node.outputs, flag, *returned])
    block.body.append(node)
    if Exit.RETURN not in ending.values:
        return _Ending(None, {})
    outcomes = [_Ending(_FLAGS[exit], {}) for exit in (Exit.RETURN, Exit.YIELD)]
    outer = _choose(block, _is(block, flag, Exit.RETURN), [Block(), Block()], outcomes, node.span)
    return _Ending(outer.flag, {Exit.RETURN: returned})


def _stops(loop: Node) -> bool:
    inside = Node(Kind.IF, [], [], blocks=loop.blocks)
    return any(block.exit is not Exit.CONTINUE for block in escaping_blocks(inside))


def _adopt(node: Node, outputs: Sequence[object]) -> None:
    node.outputs = [value for value in outputs if isinstance(value, Value)]
    for value in node.outputs:
        value.node = node


def _flag_value(block: Block, flag: Value | int | None) -> Value:
    return flag if isinstance(flag, Value) else block.constant(flag or 0)


def _is(block: Block, flag: Value | int | None, exit: Exit) -> Value:
    if not isinstance(flag, Value):
        return block.constant(flag == _FLAGS[exit])
    return block.add("py::eq", [flag, block.constant(_FLAGS[exit])], [BOOL]).output


def _unset(block: Block, types: Sequence[Type]) -> list[Value]:
    return [block.add(Kind.UNINITIALIZED, [], [type_]).output for type_ in types]


def remove_raises(graph: Graph) -> None:
    """Turn each `raise` of a graph that has no other exits into a `py::check`."""
    for block in list(graph.walk()):
        nodes, block.body = block.body, []
        for node in nodes:
            exits = [inner.exit for inner in node.blocks if inner.body == [] or inner.exit is Exit.RAISE]
            if (
                node.kind == Kind.IF
                and not node.outputs
                and exits in ([Exit.YIELD, Exit.RAISE], [Exit.RAISE, Exit.YIELD])
            ):
                failing = node.blocks[exits.index(Exit.RAISE)]
                if not any(inner.blocks for inner in failing.body):
                    test = node.inputs[0]
                    _check(
                        block, test if exits[1] is Exit.RAISE else block.add("py::not_", [test], [BOOL]).output, failing
                    )
                    continue
            block.body.append(node)
            for inner in node.blocks:
                if inner.exit in (Exit.RAISE, Exit.UNREACHABLE):
                    if inner.exit is Exit.RAISE:
                        _check(inner, inner.constant(False), inner)
                    carried = inner.parameters[node.kind == Kind.FOR :]
                    exit, like = (Exit.YIELD, node.outputs) if node.kind == Kind.IF else (Exit.CONTINUE, carried)
                    inner.close(exit, _unset(inner, [value.type for value in like]))


def _check(block: Block, holds: Value, failing: Block) -> None:
    """A message that is computed at run time gives way to the line of the `raise`."""
    (error,), span = failing.results, failing.exit_span
    known = [value.constant for value in error.node.inputs if value.is_constant] if error.node else []
    if error.is_constant:
        known = [error.constant] if isinstance(error.constant, type) else [type(error.constant), str(error.constant)]
    cls = next((each for each in known if isinstance(each, type)), RuntimeError)
    message = next((each for each in known if isinstance(each, str)), span.text.strip() if span else "a check failed")
    block.add("py::check", [holds, block.constant(cls, ANY), block.constant(message)], [], span)


def prepare_callees(graph: Graph) -> None:
    """Make each call one that the partial evaluator inlines: a plain call of a function with one `return`."""
    copies = {callee: copy_graph(callee) for callee in graph.callees()[1:]}
    for each in (graph, *copies.values()):
        for node in each.nodes():
            if "callee" in node.attributes:
                node.attributes["callee"] = copies[node.attributes["callee"]]
                node.kind = Kind.CALL_FUNCTION if node.kind == Kind.COMPOSITE else node.kind
        returns_early = any(block.exit is Exit.RETURN for block in each.walk() if block is not each)
        if each is not graph and returns_early and not any(n.kind in (Kind.TRY, Kind.FINALLY) for n in each.nodes()):
            remove_exits(each)
