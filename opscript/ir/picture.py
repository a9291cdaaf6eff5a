"""A graph as a picture: Graphviz's dot language, and SVG through its `dot` program.

Operators are boxes that show their constant arguments, and values are arrows that show their types.
Blocks, fused regions and callees are frames.
"""

from __future__ import annotations

import html
import itertools
import shutil
import subprocess
from collections.abc import Sequence

from opscript.errors import Error
from opscript.ir.editing import Steps, descend
from opscript.ir.graph import Block, Graph, Node, Value
from opscript.ir.kinds import Kind
from opscript.ir.literals import describe, write_literal
from opscript.types import TupleType, Type

MAX_INLINE_NODES = 400  # a larger graph takes `dot` too long for a notebook, and shows as text
_LABEL_WIDTH = 64
_BLOCK_TITLES: dict[str, tuple[str, ...]] = {
    Kind.IF: ("then", "else"),
    Kind.TRY: ("try", "except"),
    Kind.FINALLY: ("try", "finally"),
}
_STYLE = """\
graph [fontname="Helvetica" fontsize=11 labeljust=l style=rounded color="#9aa0a6" nodesep=0.3 ranksep=0.3]
node [fontname="Helvetica" fontsize=11 shape=box style="rounded,filled" color="#5f6368" fillcolor=white height=0.3]
edge [fontname="Helvetica" fontsize=9 color="#5f6368" fontcolor="#1a4d8f" arrowsize=0.6]"""
_ENTRY, _EXIT, _CONTROL, _FUSED = "#e3f0ff", "#e4f6e4", "#f1e8fb", "#fff3d6"


def to_dot(graph: Graph) -> str:
    """The graph and its callees in Graphviz's dot language."""
    drawing = _Drawing()
    called = (n.attributes.get("callee") for g in graph.callees() for n in g.nodes() if n.kind != Kind.COMPOSITE)
    for each in dict.fromkeys([graph, *filter(None, called)]):
        descend(drawing.frame(each, each.name))
    return "\n".join(["digraph {", _STYLE, *drawing.shapes, *drawing.arrows, "}", ""])


def to_svg(graph: Graph) -> str:
    """The picture as SVG. Needs Graphviz."""
    if shutil.which("dot") is None:
        raise Error("drawing a graph needs Graphviz's `dot` program", help="install graphviz, or use to_dot")
    done = subprocess.run(["dot", "-Tsvg"], input=to_dot(graph), capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise Error(f"dot could not draw {graph.name}: {done.stderr.strip()}")
    return done.stdout


def notebook_svg(graph: Graph) -> str | None:
    nodes = (node for each in graph.callees() for node in each.nodes() if node.kind != Kind.CONSTANT)
    return to_svg(graph) if shutil.which("dot") and sum(1 for _ in nodes) <= MAX_INLINE_NODES else None


def _text(text: str) -> str:
    shown = text if len(text) <= _LABEL_WIDTH else f"{text[: _LABEL_WIDTH - 1]}…"
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return html.escape(printable).replace("\\", "&#92;&#92;") or " "


def _literal(value: Value) -> str | None:
    """How a constant, or a list of constants, is shown inside the box that uses it."""
    if value.is_constant:
        return write_literal(value.constant, describe, shared=True)
    if value.node and value.node.kind == Kind.LIST_CONSTRUCT and value.node.inputs and not value.name:
        items = [_literal(item) if item.is_constant else None for item in value.node.inputs]
        return f"[{', '.join(filter(None, items))}]" if all(items) else None
    return None


def _title(node: Node) -> str:
    if node.kind == Kind.TUPLE_INDEX and node.inputs[1].is_constant:
        type_, index = node.inputs[0].type, node.inputs[1].constant
        return f".{type_.fields[index]}" if isinstance(type_, TupleType) and type_.fields else f"[{index}]"
    if "callee" in node.attributes:
        return f"{'closure' if node.kind == Kind.CLOSURE else 'call'} {node.attributes['callee'].name}"
    return f"{node.full_name} {node.attributes.get('name', '')}".strip()


class _Drawing:
    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.arrows: list[str] = []
        self.sources: dict[Value, str] = {}
        self.types: dict[Value, Type] = {}  # of a fused region's parameters, as they are known outside it
        self.serial = itertools.count()

    def box(self, title: str, inputs: Sequence[Value], style: str = "", arguments: bool = True) -> str:
        name, literals = f"n{next(self.serial)}", [None if v in self.sources else _literal(v) for v in inputs]
        shown = ", ".join(text or "·" for text in literals) if arguments and any(literals) else ""
        detail = f'<br/><font point-size="9" color="#5f6368">{_text(shown)}</font>' if shown else ""
        self.shapes.append(f"{name} [label=<{_text(title)}{detail}> {style}]")
        for value in inputs:
            if value in self.sources:
                type_ = self.types.get(value, value.type)
                label = f"{value.name}: {type_}" if value.name else str(type_)
                self.arrows.append(f"{self.sources[value]} -> {name} [label=< {_text(label)} >]")
        return name

    def open(self, title: str, style: str = "") -> None:
        self.shapes.append(f"subgraph cluster_{next(self.serial)} {{ graph [label=<{_text(title)}> {style}]")

    def frame(self, block: Block, title: str, holder: str = "", ends: list[str] | None = None) -> Steps:
        self.open(title)
        first = len(self.shapes)
        for value in block.parameters:
            self.sources[value] = self.box(
                value.name or ("input" if isinstance(block, Graph) else "·"), (), f'fillcolor="{_ENTRY}"'
            )
        yield from self.nodes(block)
        end = self.box(block.exit, block.results, f'fillcolor="{_EXIT}"')
        if holder:
            entry = next(self.shapes[i] for i in itertools.count(first) if self.shapes[i][0] == "n").partition(" ")[0]
            self.arrows.append(f"{holder} -> {entry} [style=dashed arrowhead=none]")
        if ends is not None and block.exit not in ("return", "raise", "unreachable"):
            ends.append(end)
        self.shapes.append("}")

    def nodes(self, block: Block) -> Steps:
        for node in block.body:
            if node.kind == Kind.COMPOSITE:
                yield self.fused(node)
            elif node.blocks:
                name, ends = self.box(node.kind, node.inputs, f'fillcolor="{_CONTROL}"'), list[str]()
                for inner, title in zip(node.blocks, _BLOCK_TITLES.get(node.kind, ("body",))):
                    yield self.frame(inner, title, name, ends)
                if node.outputs:
                    merged = self.box("", (), "shape=point width=0.08 fillcolor=black")
                    self.arrows += [f"{end} -> {merged} [style=dashed arrowhead=none]" for end in ends or [name]]
                    self.sources.update(dict.fromkeys(node.outputs, merged))
            elif len(node.outputs) != 1 or _literal(node.output) is None:
                name = self.box(_title(node), node.inputs, arguments=not _title(node).startswith((".", "[")))
                self.sources.update(dict.fromkeys(node.outputs, name))

    def fused(self, node: Node) -> Steps:
        """The region is drawn in place, around the nodes that it stands for."""
        body: Graph = node.attributes["callee"]
        self.open(node.attributes["name"], f'style="rounded,filled" fillcolor="{_FUSED}" color="#c9962b"')
        for parameter, value in zip(body.inputs, node.inputs):
            self.types[parameter] = value.type
            self.sources[parameter] = self.sources.get(value) or self.box(_literal(value) or "", (), "shape=plain")
        yield from self.nodes(body)
        for output, result in zip(node.outputs, body.outputs):
            self.sources[output] = self.sources.get(result) or self.box(_literal(result) or "", (), "shape=plain")
        self.shapes.append("}")
