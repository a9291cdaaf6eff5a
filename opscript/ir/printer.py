"""A graph and its callees as text, which `parse_ir` reads back."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from opscript.ir.graph import Block, Graph, Node, Value
from opscript.ir.kinds import CustomBackward
from opscript.ir.literals import classes_in, describe, quote, write_literal
from opscript.types import Type

_MAX_INDENT = 80  # an `elif` chain nests once for each arm, and its text should still grow linearly


def print_graph(graph: Graph, objects: list[object] | None = None) -> str:
    """The text of a graph.

    Given `objects`, each class and each constant that can be written to is appended to it, and the text
    refers to it by index; `parse_ir` then rebuilds the very same graph from both. Without it, small arrays,
    lists and dicts are written out, and other objects are only described.
    """
    printer, graphs = _Printer(objects), graph.callees()
    is_recursive = any(node.attributes.get("callee") is graph for each in graphs for node in each.nodes())
    named = graphs if is_recursive or objects is not None else graphs[1:]
    headers = {each: f"graph {printer.graphs.spell(each, each.name)}" for each in named}
    return "\n\n".join("\n".join(printer.lines(each, headers.get(each, "graph"))) for each in graphs)


class Spellings:
    """Unique names: `%x`, `%x.1`, `%"odd name"`, and `%0` where there is no hint."""

    def __init__(self, sigil: str) -> None:
        self._sigil = sigil
        self._known: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()

    def spell(self, named: Hashable, hint: str) -> str:
        if named not in self._known:
            count = self._counts[hint]
            self._counts[hint] += 1
            stem = hint if hint.isidentifier() and hint.replace("_", "a").isalnum() else quote(hint)
            self._known[named] = self._sigil + (str(count) if not hint else f"{stem}.{count}" if count else stem)
        return self._known[named]


class _Printer:
    def __init__(self, objects: list[object] | None) -> None:
        self.objects = objects
        self.indices = {id(each): index for index, each in enumerate(objects or ())}
        self.graphs, self.values = Spellings("@"), Spellings("%")
        self.type = functools.cache(self._type)

    def lines(self, graph: Graph, header: str) -> Iterator[str]:
        self.values = Spellings("%")
        pending: list[tuple[int, Block | Node | tuple[Block]]] = [(0, graph)]
        while pending:
            depth, item = pending.pop()
            if isinstance(item, Block):
                text = f"{header if item is graph else 'block'}({self.definitions(item.parameters)}):"
                pending += [(depth + 2, (item,)), *((depth + 2, node) for node in reversed(item.body))]
            elif isinstance(item, Node):
                text = self.node(item)
                pending += [(depth + 2, block) for block in reversed(item.blocks)]
            else:
                text = f"{item[0].exit} ({self.uses(item[0].results)})"
            yield " " * min(depth, _MAX_INDENT) + text

    def node(self, node: Node) -> str:
        outputs = f"{self.definitions(node.outputs)} = " if node.outputs else ""
        attributes = ", ".join(f"{name}={self.attribute(name, value)}" for name, value in node.attributes.items())
        return f"{outputs}{node.full_name}{attributes and f'[{attributes}]'}({self.uses(node.inputs)})"

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.values.spell(value, value.name)} : {self.type(value.type)}" for value in values)

    def uses(self, values: Iterable[Value]) -> str:
        return ", ".join(self.values.spell(value, value.name) for value in values)

    def _type(self, type_: Type) -> str:
        classes = [] if self.objects is None else list(classes_in(type_))
        return f"{type_} @[{', '.join(map(self.literal, classes))}]" if any(classes) else str(type_)

    def attribute(self, name: str, value: object) -> str:
        value = str(value) if isinstance(value, CustomBackward) else value
        return self.graphs.spell(value, value.name) if isinstance(value, Graph) else self.literal(value)

    def literal(self, value: object) -> str:
        return write_literal(value, self.refer, shared=self.objects is not None)

    def refer(self, value: object) -> str:
        if self.objects is None:
            return f"object({quote(describe(value))})"
        if id(value) not in self.indices:
            self.indices[id(value)] = len(self.objects)
            self.objects.append(value)
        return f"object({self.indices[id(value)]})"
