"""Point compiled code at the user's source, so that tracebacks, profilers and warnings name their lines."""

from __future__ import annotations

import itertools
from types import CodeType
from typing import NamedTuple

from opscript.errors import Span

_LONG_FORM = 0x80 | 14 << 3  # an entry of `co_linetable` with a line, an end line and both columns
_LONGEST_RUN = 8  # code units to an entry


class Places(NamedTuple):
    """The source behind generated text. Columns count bytes, as in code objects."""

    lines: dict[int, Span]
    expressions: dict[tuple[int | None, int | None, int | None], Span]  # by line, start and end


def relocate(code: CodeType, places: Places, name: str) -> CodeType:
    runs = [
        (places.expressions.get((line, start, end)) or places.lines.get(line or 0), len(list(units)))
        for (line, _, start, end), units in itertools.groupby(code.co_positions())
    ]
    first = next((span for span, _ in runs if span), None)
    if first is None:
        return code
    table, line = bytearray(), first.line
    for span, length in _merged(runs, first):
        columns = (len(span.text[:column].encode(errors="replace")) + 1 for column in (span.column, span.end_column))
        rest = b"\0" + b"".join(map(_varint, columns))
        for done in range(0, length, _LONGEST_RUN):
            step, line = span.line - line, span.line
            table.append(_LONG_FORM | min(length - done, _LONGEST_RUN) - 1)
            table += _varint(-step << 1 | 1 if step < 0 else step << 1) + rest
    inner = tuple(relocate(each, places, name) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(
        co_filename=first.filename,
        co_firstlineno=first.line,
        co_linetable=bytes(table),
        co_consts=inner,
        co_name=name,
        co_qualname=name,
    )


def _merged(runs: list[tuple[Span | None, int]], first: Span) -> list[tuple[Span, int]]:
    """A code object has one file. What has no span, or was inlined from another file, extends the run before it."""
    merged = [(first, 0)]
    for span, length in runs:
        if span is None or span is merged[-1][0] or span.filename != first.filename:
            merged[-1] = merged[-1][0], merged[-1][1] + length
        else:
            merged.append((span, length))
    return merged


def _varint(number: int) -> bytes:
    """Six bits to a byte, the lowest first."""
    return bytes([number]) if number < 64 else bytes([64 | number & 63]) + _varint(number >> 6)
