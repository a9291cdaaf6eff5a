"""The order to translate nodes in. The standard asks for sorted graphs, but common tools write others."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator

from opscript.formats.onnx.protos import GraphProto, NodeProto


def when_ready(nodes: Iterable[NodeProto], defined: Container[str]) -> Iterator[NodeProto]:
    """The nodes in their own order, except that each waits for what it reads.

    The caller adds a node's outputs to `defined` before it takes the next. Nodes that wait in vain come last.
    """
    waiting: defaultdict[str, list[tuple[NodeProto, list[str]]]] = defaultdict(list)
    for next_in_file in nodes:
        candidates = deque([(next_in_file, _reads(next_in_file))])
        while candidates:
            node, needs = candidates.popleft()
            while needs and needs[-1] in defined:
                needs.pop()
            if needs:
                waiting[needs[-1]].append((node, needs))
                continue
            yield node
            for name in node.output:
                candidates.extend(waiting.pop(name, ()))
    for stuck in waiting.values():
        yield from (node for node, _ in stuck)


def _reads(node: NodeProto) -> list[str]:
    captured = [name for attribute in node.attribute if attribute.HasField("g") for name in _captured(attribute.g)]
    return [name for name in (*node.input, *captured) if name]


def _captured(graph: GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    own = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    used = [*(name for node in graph.node for name in _reads(node)), *(port.name for port in graph.output)]
    return [name for name in used if name not in own]
