"""The message of a failure, worked out ahead as far as it can be, since no interpreter stands by."""

from __future__ import annotations

import re
from collections.abc import Mapping

from opscript import types
from opscript.codegen.native.expressions import Expr, of_size
from opscript.codegen.native.hosts.c.host import Message
from opscript.codegen.native.lower.failures import native_length
from opscript.codegen.native.plan import Cause, Failure
from opscript.ir import Node, Value
from opscript.jit.runtime.interpreter import evaluate
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_MARK = "\ue000"  # of Unicode's private area


class _Hole:
    """Stands in text for a value that is known only at run time. Where native code has no number for it, it is `?`."""

    def __init__(self, position: int | None = None) -> None:
        self._text = "?" if position is None else f"{_MARK}{position}{_MARK}"

    def __repr__(self) -> str:
        return self._text

    def __format__(self, spec: str) -> str:
        return self._text


def describe(failure: Failure, formulas: Mapping[Value, Size]) -> Message:
    span, (block, index) = failure.place.span, failure.place
    place = f"{span.filename}:{span.line}: " if span else ""
    if failure.cause is not Cause.ERROR:
        return [f"{place}the library cannot go on, because {failure.reason}"]
    if index < native_length(block):
        return [place + failure.reason]
    span = block.exit_span or span
    numbers: list[Expr] = []
    unknown: set[Symbol] = set()  # the symbols that only the rest of the block would have given values
    values: dict[Value, object] = {}

    def known(value: Value) -> object:
        if value.is_constant or value in values:
            return value.constant if value.is_constant else values[value]
        captured = (failure.state or {}).get(value)
        if isinstance(captured, Expr) or (value in formulas and unknown.isdisjoint(sizes.symbols(formulas[value]))):
            numbers.append(captured if isinstance(captured, Expr) else of_size(formulas[value]))
            return _Hole(len(numbers) - 1)
        return _Hole()

    for node in block.body[index:]:
        if _makes_text(node):
            values.update(zip(node.outputs, _attempt(node, list(map(known, node.inputs)))))
        elif node.kind != "aten::size":
            unknown.update(filter(None, (sizes.as_symbol(formulas.get(value)) for value in node.outputs)))
    error = known(block.results[0])
    text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else "an exception is raised"
    parts = re.split(f"{_MARK}([0-9]+){_MARK}", (f"{span.filename}:{span.line}: " if span else "") + text)
    return [numbers[int(part)] if position % 2 else part for position, part in enumerate(parts)]


def _makes_text(node: Node) -> bool:
    """Whether a node may be a step in making an exception: it gives no number and no tensor, and prints nothing."""
    results = [value.type for value in node.outputs]
    is_data = any(types.contains_tensor(each) or types.is_subtype(each, types.SCALAR) for each in results)
    return not node.blocks and not is_data and any(each is not types.NONE for each in results)


def _attempt(node: Node, arguments: list[object]) -> list[object]:
    try:
        return list(evaluate(node, arguments))
    except (TypeError, AttributeError, ValueError):  # it asks more of a hole than its text
        return [_Hole() for _ in node.outputs]
