"""`verify`: a graph's structure, then each operator against its schema and its shape rule."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable

from opscript.errors import VerifyError
from opscript.ir import Graph, Kind, Node, Value
from opscript.ir.editing import copy_node, count_uses
from opscript.ir.verifier import verify_structure
from opscript.jit.passes.specialize import specialize
from opscript.jit.passes.specialize.values import is_constant
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import find_operator
from opscript.schema import Conversion, NoMatch, match
from opscript.types import TENSOR, TensorType, Type, contains, erase_shapes, is_consistent


def verify(graph: Graph, *, checks_shapes: bool = True) -> None:
    """Raise `VerifyError`, at the node's line, if the graph or one of its callees is malformed."""
    verify_structure(graph)
    passed: set[Hashable] = set()
    for each in graph.callees():
        uses = count_uses(each)
        always_run = set(itertools.takewhile(lambda node: not node.blocks, each.body)) if each is graph else set()
        for node in each.nodes():
            if node.is_operator:
                key = (node.full_name, *(_key(value, uses) for value in node.inputs), *(v.type for v in node.outputs))
                if (key, len(node.inputs)) not in passed:
                    operator = _operator(node)
                    _check_schema(node, operator)
                    if checks_shapes and (operator.decomposition or operator.shape_rule):
                        _check_shapes(node, uses, node in always_run)
                    passed.add((key, len(node.inputs)))


def _operator(node: Node) -> Operator:
    try:
        return find_operator(node.kind, node.overload)
    except AttributeError as error:
        raise VerifyError(str(error), node.span) from None


def _check_schema(node: Node, operator: Operator) -> None:
    schema, given = operator.schema, [erase_shapes(value.type) for value in node.inputs]
    count, results = len(schema.arguments), len(schema.returns)
    if len(given) < count or (len(given) > count and not schema.is_vararg):
        message = f"{node.full_name} has {len(given)} inputs, and must have {count}"
        raise VerifyError(message, node.span, f"a node passes every argument of {schema}")
    if len(node.outputs) < results or (len(node.outputs) > results and not schema.is_varret):
        message = f"{node.full_name} has {len(node.outputs)} outputs, and must have {results}"
        raise VerifyError(message, node.span, f"its schema is {schema}")

    keywords = [(a.name, type_) for a, type_ in zip(schema.arguments, given) if a.kwarg_only]
    positional = [type_ for a, type_ in itertools.zip_longest(schema.arguments, given) if not (a and a.kwarg_only)]
    try:
        found = match([schema], positional, keywords)
    except NoMatch as error:
        raise VerifyError(str(error), node.span) from None
    for argument, source, type_ in zip(schema.arguments, found.sources, given):
        if source.conversion is not Conversion.NONE:
            message = f"{node.full_name}: argument '{argument.name}' must be {argument.type}, not {type_}"
            raise VerifyError(message, node.span)
    for returned, value in zip(found.returns, node.outputs):
        if not _overlap(returned, value.type):
            raise VerifyError(f"{node.full_name} returns {returned}, but {value.type} is declared", node.span)


def _overlap(one: Type, other: Type) -> bool:
    """A declaration may know more than a schema does, or less."""
    return is_consistent(one, other) or is_consistent(other, one)


def _source(value: Value, uses: Counter[Value]) -> Node | None:
    """The node that shows what an argument is: a constant, or a tuple or a list that nothing else can change."""
    node = value.node
    if node is None or (value.is_constant and not is_constant(value.constant)):
        return None
    is_private = node.kind == Kind.LIST_CONSTRUCT and uses[value] == 1
    return node if is_private or node.kind in (Kind.CONSTANT, Kind.TUPLE_CONSTRUCT) else None


def _key(value: Value, uses: Counter[Value], depth: int = 0) -> Hashable:
    if depth > 1 or (node := _source(value, uses)) is None:
        return value.type
    if value.is_constant:
        return repr(value.constant) if not isinstance(value.constant, int) else (value.constant, value.type)
    return value.type, *(_key(item, uses, depth + 1) for item in node.inputs)


def _is_shaped(value: Value) -> bool:
    return contains(value.type, lambda part: isinstance(part, TensorType) and part != TENSOR)


def _check_shapes(node: Node, uses: Counter[Value], always_runs: bool) -> None:
    """Infer the node's results from the declared types of its inputs alone, and compare."""
    claims = any(map(_is_shaped, node.outputs))
    if not claims and not (always_runs and any(map(_is_shaped, node.inputs))):
        return
    alone, copies = Graph(), dict[Value, Value]()

    def bring(value: Value, depth: int) -> None:
        if value in copies:
            return
        if depth > 1 or (source := _source(value, uses)) is None:
            alone.parameters.append(copies.setdefault(value, Value(value.type)))
            return
        for item in source.inputs:
            bring(item, depth + 1)
        alone.body.append(copy_node(source, copies))

    for value in node.inputs:
        bring(value, 0)
    alone.body.append(twin := copy_node(node, copies))
    for value in twin.outputs:
        value.type = erase_shapes(value.type)
    alone.results = twin.outputs
    inferred = specialize(alone, [None] * len(alone.inputs), keep=lambda _: True)
    for found, value in zip(inferred.outputs, node.outputs):
        if not _overlap(found.type, value.type):
            given = ", ".join(str(each.type) for each in node.inputs)
            raise VerifyError(f"{node.full_name}({given}) gives {found.type}, but {value.type} is declared", node.span)
