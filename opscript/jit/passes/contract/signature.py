"""Flat inputs and outputs, with a record of the tuples and lists that they came in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import frozen

from opscript.errors import Span, VerifyError
from opscript.ir import Block, Exit, Graph, Kind, Value
from opscript.ir.editing import copy_graph, replace_uses
from opscript.ir.kinds import SEQUENCE_CONSTRUCTS
from opscript.jit.passes.infer_shapes import read_input_types
from opscript.types import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    NONE,
    GenericType,
    TensorType,
    TupleType,
    Type,
    join,
    members,
    tuple_class,
    tuple_of,
)

NUMBERS = (BOOL, INT, FLOAT)


@frozen
class Structure:
    """One value if it has no class; otherwise None, or a list or a tuple of that class."""

    cls: Any = None
    items: tuple[Structure, ...] = ()

    def build(self, leaves: Iterator[object]) -> object:
        if self.cls is None:
            return next(leaves)
        items = [item.build(leaves) for item in self.items]
        return None if self.cls is type(None) else items if self.cls is list else tuple.__new__(self.cls, items)

    def flatten(self, value: Any) -> Iterator[object]:
        if self.cls is None:
            yield value
        elif self.cls is not type(None):
            if len(value) != len(self.items):
                raise ValueError(f"expected {len(self.items)} values, not {len(value)}")
            for item, part in zip(self.items, value):
                yield from item.flatten(part)


def _is_list(type_: Type) -> bool:
    return isinstance(type_, GenericType) and type_.name == "List"


def _as_tuples(type_: Type) -> Type:
    """The items of a list are given as those of a tuple are."""
    return tuple_of(_as_tuples(type_.children[0])) if _is_list(type_) else type_.map(_as_tuples)


def flatten_inputs(graph: Graph, input_types: Sequence[str | Type | None]) -> tuple[Graph, Structure]:
    """A copy that takes tensors and numbers, and builds its old inputs from them."""
    flat, start = copy_graph(graph), Block()
    accepted = [Value(join(value.type, _as_tuples(value.type)), value.name) for value in graph.inputs]
    read = read_input_types(Graph(accepted, name=graph.name), input_types)
    types = [value.type if given is None else type_ for value, given, type_ in zip(graph.inputs, input_types, read)]

    def build(type_: Type, declared: Type, path: str, name: str) -> tuple[Value, Structure]:
        if type_ is NONE:
            return start.constant(None), Structure(type(None))
        if not isinstance(type_, TupleType):
            _check_input(type_, path, graph)
            start.parameters.append(Value(type_, name))
            return start.parameters[-1], Structure()
        count = len(type_.items)
        fitting = (t for t in members(declared) if isinstance(t, GenericType) or len(t.children) == count)
        container = next((t for t in fitting if isinstance(t, GenericType | TupleType)), type_)
        inner = container.items if isinstance(container, TupleType) else container.children * count
        parts = [build(*pair, f"{path}[{i}]", f"{name}_{i}") for i, pair in enumerate(zip(type_.items, inner))]
        values, structures = [value for value, _ in parts], tuple(structure for _, structure in parts)
        if _is_list(container):
            return start.add(Kind.LIST_CONSTRUCT, values, [container]).output, Structure(list, structures)
        named = container if isinstance(container, TupleType) and container.fields else type_
        return start.add(Kind.TUPLE_CONSTRUCT, values, [named]).output, Structure(tuple_class(named), structures)

    built = [build(type_, value.type, value.name, value.name) for type_, value in zip(types, flat.inputs)]
    replace_uses(flat, {old: new for old, (new, _) in zip(flat.inputs, built)})
    flat.parameters, flat.body = start.parameters, start.body + flat.body
    return flat, Structure(tuple, tuple(structure for _, structure in built))


def _check_input(type_: Type, path: str, graph: Graph) -> None:
    if type_ in NUMBERS or (isinstance(type_, TensorType) and type_.dtype is not None and type_.shape is not None):
        return
    if isinstance(type_, TensorType):
        advice = "give its dtype and rank in input_types, as in 'Float(n, 32)'"
    elif isinstance(type_, GenericType) and type_.name in ("List", "Tuple"):
        advice = "give one type for each item in input_types, as in '(Float(n), Float(n))'"
    elif len(members(type_)) > 1:
        advice = "give one of its alternatives in input_types, such as 'None' or 'Float(n, 32)'"
    else:
        advice = "pass tensors, numbers or tuples of them instead, or make it a constant of the function"
    raise VerifyError(f"the backend contract cannot take parameter '{path}' of {graph.name}, a {type_}", None, advice)


def check_results(graph: Graph) -> None:
    """Refuse a result that no knowledge of the inputs could make acceptable."""

    def check(type_: Type, path: str, span: Span | None) -> None:
        if isinstance(type_, TupleType):
            for index, item in enumerate(type_.items):
                check(item, f"{path}[{index}]", span)
        elif isinstance(type_, GenericType) and type_.name in ("List", "Tuple"):
            check(type_.arguments[0], f"{path}[0]", span)
        elif len(members(type_)) == 1 and not isinstance(type_, TensorType) and type_ not in (*NUMBERS, NONE, ANY):
            raise _bad_result(type_, path, span)

    for block in graph.walk():
        for value in block.results if block.exit is Exit.RETURN else ():
            check(value.type, "result", block.exit_span)


def _bad_result(type_: Type, path: str, span: Span | None) -> VerifyError:
    what = "a list whose length is not known" if _is_list(type_) else f"a {type_}"
    advice = "return tensors, numbers, None, and tuples or lists of them; stack a list whose length varies"
    return VerifyError(f"the backend contract cannot return '{path}', {what}", span, advice)


def flatten_outputs(graph: Graph) -> Structure:
    """Make every `return` of a specialised graph give tensors and numbers."""
    _, *inner = graph.walk()
    returns = [block for block in (*inner, graph) if block.exit is Exit.RETURN]
    if len(returns) > 1 and all(value.node and value.node.kind == Kind.UNINITIALIZED for value in graph.outputs):
        returns.pop().close(Exit.UNREACHABLE)  # every path has returned before the end
    structures = []
    for block in returns:
        leaves: list[Value] = []
        parts = tuple(_take_apart(value, "result", leaves, block.exit_span) for value in block.results)
        structures.append(parts[0] if len(parts) == 1 else Structure(tuple, parts))
        if structures[-1] != structures[0]:
            message = "this 'return' gives a result of another structure than an earlier one does"
            raise VerifyError(message, block.exit_span, "return the same tuples, lists and Nones on every path")
        block.results = leaves
    return structures[0]


def _take_apart(value: Value, path: str, leaves: list[Value], span: Span | None) -> Structure:
    if value.node and value.node.kind in SEQUENCE_CONSTRUCTS:
        cls = tuple_class(value.type) if isinstance(value.type, TupleType) else list
        items = (_take_apart(item, f"{path}[{i}]", leaves, span) for i, item in enumerate(value.node.inputs))
        return Structure(cls, tuple(items))
    if value.type is NONE:
        return Structure(type(None))
    if not isinstance(value.type, TensorType) and value.type not in NUMBERS:
        raise _bad_result(value.type, path, span)
    leaves.append(value)
    return Structure()
