"""IR text to a graph. Reading resolves names and nothing more: `verify` says whether the graph is sound."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from opscript.errors import SchemaError, Span, VerifyError, did_you_mean
from opscript.ir.collector import collector_paused
from opscript.ir.graph import Block, Exit, Graph, Node, Value
from opscript.ir.literals import CONSTRUCTORS, MAX_DEPTH, WORDS, Missing, with_classes
from opscript.schema import parse_type
from opscript.types import Type

_FILENAME = "<ir>"
_TERMINALS = {
    "$END": "the end",
    "EXIT": "an exit such as 'return (...)'",
    "GRAPH_NAME": "@name",
    "KIND": "an operator",
    "NUMBER": "a number",
    "STRING": "a string",
    "TYPE": "a type, then '=' or '):'",
    "VALUE": "%name",
    "WORD": "a name",
}


@collector_paused()
def parse_ir(text: str, objects: Sequence[object] = ()) -> Graph:
    """Read what `str(graph)` or `print_graph(graph, objects)` wrote, importing nothing. Raises `VerifyError`."""
    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        raise _syntax_error(error, text) from None
    return _Reader(text, objects).module(tree.children)


@functools.cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")


def _syntax_error(error: UnexpectedInput, text: str) -> VerifyError:
    assert isinstance(error, UnexpectedCharacters | UnexpectedToken)
    names = error.allowed if isinstance(error, UnexpectedCharacters) else error.accepts or error.expected
    expected = sorted(_TERMINALS.get(name) or f"'{_parser().get_terminal(name).pattern.value}'" for name in names)
    at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    offset = len(text.rstrip()) if at_end else error.pos_in_stream or 0
    return VerifyError(f"expected {' or '.join(expected)}", Span.at_offset(_FILENAME, text, offset))


class _Reader:
    def __init__(self, text: str, objects: Sequence[object]) -> None:
        self.lines, self.objects = text.split("\n"), objects
        self.graphs: dict[str, Graph] = {}
        self.values: dict[str, Value] = {}
        self.types: dict[tuple[str, tuple[type | None, ...]], Type] = {}

    def span(self, token: Any) -> Span:
        return Span(_FILENAME, token.line, token.column - 1, token.column - 1 + len(token), self.lines[token.line - 1])

    def module(self, trees: list[Any]) -> Graph:
        graphs = [Graph() for _ in trees]
        for graph, tree in zip(graphs, trees):
            if (name := tree.children[0]) is not None:
                if self.graphs.setdefault(name, graph) is not graph:
                    raise VerifyError(f"{name} is defined twice", self.span(name))
                graph.name = self.hint(name)
        for graph, tree in zip(graphs, trees):
            self.values = {}
            self.fill(graph, *tree.children[1:])
        return graphs[0]

    def fill(self, graph: Graph, parameters: object, body: object) -> None:
        pending: list[tuple[Block, Any]] = [(graph, Tree("block", [parameters, body]))]
        while pending:
            block, tree = pending.pop()
            if tree.data == "block":
                parameters, body = tree.children
                block.parameters = [self.define(each, None) for each in parameters.children]
                pending += [(block, each) for each in reversed(body.children)]
            elif tree.data == "exit":
                word, values = tree.children
                block.close(Exit(word), self.uses(values), self.span(word))
            else:
                block.body.append(node := self.node(*tree.children))
                pending += reversed(list(zip(node.blocks, tree.children[4:])))

    def node(self, outputs: Any, name: Token, attributes: Any, inputs: object, *blocks: object) -> Node:
        kind, _, overload = name.partition(".")
        node = Node(kind, self.uses(inputs), [], self.span(name), overload, {}, [Block() for _ in blocks])
        for attribute in attributes.children if attributes else ():
            key, literal = attribute.children
            value = node.attributes[str(key)] = self.literal(literal, key)
            if isinstance(value, Graph) != (key == "callee"):
                raise VerifyError("'callee', and no other attribute, takes the @name of a graph", self.span(key))
        if node.attributes.get("frozen") is True and isinstance(array := node.attributes.get("value"), np.ndarray):
            array.flags.writeable = False
        node.outputs = [self.define(each, node) for each in outputs.children]
        return node

    def uses(self, values: Any) -> list[Value]:
        for name in values.children:
            if name not in self.values:
                raise VerifyError(f"{name} is not defined", self.span(name), did_you_mean(name, self.values))
        return [self.values[name] for name in values.children]

    def define(self, definition: Any, node: Node | None) -> Value:
        name, text, listed = definition.children
        if name in self.values:
            raise VerifyError(f"{name} is defined twice", self.span(name), "each value of a graph needs its own name")
        classes = tuple(self.literal(each, text) for each in listed.children) if listed else ()
        if not all(each is None or isinstance(each, type) for each in classes):
            raise VerifyError("only classes and None may follow a type", self.span(text))
        if (text, classes) not in self.types:
            self.types[text, classes] = with_classes(self.type(text), classes)
        value = self.values[name] = Value(self.types[text, classes], self.hint(name), node)
        return value

    def type(self, text: Token) -> Type:
        try:
            return parse_type(str(text))
        except SchemaError as error:
            whole, part = self.span(text), error.span
            span = (
                whole._replace(column=whole.column + part.column, end_column=whole.column + part.end_column)
                if part
                else whole
            )
            raise VerifyError(error.message, span, error.help) from None

    def hint(self, name: Token) -> str:
        stem = re.sub(r"\.[0-9]+$", "", name[1:])
        return self.string(stem, name) if stem[0] == '"' else "" if stem.isdigit() else stem

    def string(self, text: str, near: Token) -> str:
        try:
            return str(json.loads(text, strict=False))
        except ValueError:
            raise VerifyError("this string has an escape that JSON lacks", self.span(near)) from None

    def literal(self, tree: Any, near: Token, depth: int = 0) -> Any:
        if isinstance(tree, Token):
            return self.atom(tree, depth)
        if depth >= MAX_DEPTH:
            raise VerifyError(f"this constant nests past the limit of {MAX_DEPTH} levels", self.span(near))
        is_call = tree.data == "call"
        near = tree.children[0] if is_call else near
        items = [self.literal(each, near, depth + 1) for each in tree.children[is_call:]]
        if is_call and near not in (known := {**CONSTRUCTORS, "object": self.referred}):
            raise VerifyError(
                f"there is no constant of the form {near}(...)", self.span(near), did_you_mean(near, known)
            )
        try:
            if is_call:
                return known[near](*items)
            if tree.data == "dict":
                return dict(zip(items[::2], items[1::2]))
            return items if tree.data == "list" else tuple(items)
        except (TypeError, ValueError, OverflowError) as error:
            raise VerifyError(f"this constant is malformed: {error}", self.span(near)) from None

    def atom(self, token: Token, depth: int) -> object:
        if token.type == "STRING":
            return self.string(token, token)
        if token.type == "NUMBER":
            if len(token) > 4000 and "x" not in token:
                raise VerifyError("this number is over the limit of 4,000 digits", self.span(token), "write it in hex")
            return int(token, 16) if "x" in token else int(token) if token.lstrip("-").isdigit() else float(token)
        known: Mapping[str, object] = self.graphs if token.type == "GRAPH_NAME" and not depth else {**WORDS, "...": ...}
        if token not in known:
            raise VerifyError(f"{token} is not defined", self.span(token), did_you_mean(token, known))
        return known[token]

    def referred(self, key: object) -> object:
        if isinstance(key, str):
            return Missing(key)
        if type(key) is not int or not 0 <= key < len(self.objects):
            raise ValueError(f"it must be a description, or an index into the table of {len(self.objects)} objects")
        return self.objects[key]
