"""`explain`: what ran natively, and why the rest did not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opscript.ir import Graph, Kind, Node
from opscript.jit.runtime.native.dispatch import Dispatcher
from opscript.jit.runtime.native.outcomes import size


def describe(dispatcher: Dispatcher) -> Iterator[str]:
    place, count = _lines(dispatcher.graph.body), size(dispatcher.graph.body)
    other = f"{dispatcher.fallback:6}"
    for compiled in dispatcher.versions:
        yield f"native  {place}: {count} operation{'s' * (count != 1)} as {compiled.summary}"
        for failure in compiled.limits:
            yield f"{other}  {failure.place.span}: the rest of the call, because {failure.reason}"
    broken = [each for compiled in dispatcher.versions for each in compiled.broken_assumptions()]
    for span, reason in broken:
        yield f"{other}  {span or place}: the whole call, because {reason}"
    if dispatcher.failures and not broken:
        yield f"{other}  {place}: the whole call, because of an error, an overflow or tensors that share memory"
    yield from _excuses(dispatcher)
    for split in dispatcher.splits.values():
        for part in split.parts:
            if isinstance(part, Dispatcher):
                yield from describe(part)
            elif part.node is None:
                yield f"{other}  {place}: {part.reason}"
            else:
                yield f"{other}  {_lines([part.node])}: {part.node.kind}: {part.reason}"


def _excuses(dispatcher: Dispatcher) -> Iterator[str]:
    for excuse in dispatcher.versions.excuses():
        yield f"{dispatcher.fallback:6}  {_lines(dispatcher.graph.body)}: any call that fits no version: {excuse}"


def _dispatchers(dispatcher: Dispatcher) -> Iterator[Dispatcher]:
    yield dispatcher
    for part in (part for split in dispatcher.splits.values() for part in split.parts):
        yield from _dispatchers(part) if isinstance(part, Dispatcher) else ()


def _lines(nodes: Sequence[Node]) -> str:
    spans = [node.span for node in Graph(body=list(nodes)).nodes() if node.span and node.kind != Kind.CONSTANT]
    if not spans:
        return "graph"
    lines = [span.line for span in spans if span.filename == spans[0].filename]
    return f"{spans[0].filename}:{min(lines)}" + f"-{max(lines)}" * (max(lines) > min(lines))


def report(name: str, dispatcher: Dispatcher, in_use: Dispatcher | None) -> str:
    """`dispatcher` has had one call. The one `in_use` has had the function's others, which may have filled it."""
    past = (line for each in (_dispatchers(in_use) if in_use else ()) for line in _excuses(each))
    lines = list(dict.fromkeys([*describe(dispatcher), *past])) or ["python  this call reached no compiled code"]
    return "\n".join([f"{name}:", *(f"  {line}" for line in lines)])
