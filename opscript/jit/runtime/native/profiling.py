"""`profile`: where a call's time goes, by line and by kernel."""

from __future__ import annotations

import collections
import contextvars
import sys
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from attrs import frozen

from opscript.codegen.native.cpu.timing import TIMERS, Timer
from opscript.errors import Span
from opscript.ir import Graph

if TYPE_CHECKING:
    from _typeshed import TraceFunction

_CALLS = 5  # after the one that compiles
_ROWS_SHOWN = 20
_TEXT_WIDTH = 90
_Line: TypeAlias = tuple[str, int]


class Row(NamedTuple):
    seconds: float
    place: str
    text: str


@frozen(repr=False)
class Profile:
    """Rows come slowest first. Printing shows the first of them."""

    name: str
    seconds: float
    lines: list[Row]
    kernels: list[Row]

    def __repr__(self) -> str:
        parts = [f"{self.name}: {self.seconds * 1e3:.3f} ms a call"]
        for title, rows in (("by line", self.lines), ("by kernel", self.kernels)):
            shown, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
            shown += [Row(sum(row.seconds for row in rest), "", f"{len(rest)} more")] * bool(rest)
            width = max((len(row.place) for row in shown), default=0)
            parts += [f"{title}:"] * bool(shown)
            for seconds, place, text in shown:
                figures = f"{seconds * 1e3:9.3f} ms {seconds / self.seconds:4.0%}"
                parts.append(f"{figures}  {place:{width}}  {text[:_TEXT_WIDTH]}")
        return "\n".join(parts)


class _Stopwatch:
    """For one call, the nanoseconds in each kernel, and those outside kernels on each line that runs as Python."""

    def __init__(self, timers: list[Timer], lines: Mapping[_Line, Span]) -> None:
        self._timers, self._lines, self._files = timers, lines, {name for name, _ in lines}
        self._line: _Line | None = None
        self._started = self._in_kernels = 0
        self.spent: collections.Counter[int | _Line | None] = collections.Counter()

    def run(self, call: Callable[[], object]) -> None:
        for timer in self._timers:
            timer.nanoseconds[0] = 0
        tracer, self._started = sys.gettrace(), time.perf_counter_ns()
        sys.settrace(self._trace)
        try:
            call()
        finally:
            sys.settrace(tracer)
        self._turn_to(None)
        self.spent.update({number: int(timer.nanoseconds[0]) for number, timer in enumerate(self._timers)})

    def _trace(self, frame: FrameType, event: str, _: object) -> TraceFunction | None:
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line in self._lines:
            self._turn_to(line)
        return self._trace if line[0] in self._files else None

    def _turn_to(self, line: _Line | None) -> None:
        elapsed = time.perf_counter_ns() - self._started
        in_kernels = sum(int(timer.nanoseconds[0]) for timer in self._timers)
        self.spent[self._line] += max(elapsed - (in_kernels - self._in_kernels), 0)
        self._line, self._in_kernels, self._started = line, in_kernels, time.perf_counter_ns()


def measure(graph: Graph, call: Callable[[], object]) -> Profile:
    """`call` must compile the graph anew. Each figure is the least of a few calls."""
    timers: list[Timer] = []
    spans = {(node.span.filename, node.span.line): node.span for node in graph.nodes() if node.span}
    context = contextvars.copy_context()
    context.run(TIMERS.set, timers)
    context.run(call)
    watches = [_Stopwatch(timers, spans) for _ in range(_CALLS)]
    for watch in watches:
        context.run(watch.run, call)
    by_line: dict[_Line | None, float] = collections.defaultdict(float)
    kernels = []
    for key in watches[-1].spent:
        if not (seconds := min(watch.spent[key] for watch in watches) / 1e9):
            continue
        if not isinstance(key, int):
            by_line[key] += seconds
            continue
        shares = [(span and (span.filename, span.line), share) for span, share in timers[key].shares]
        for line, share in shares:
            by_line[line if line in spans else None] += seconds * share
        kernels.append(Row(seconds, _place(max(shares, key=lambda pair: pair[1])[0]), timers[key].kernel))
    lines = [
        Row(seconds, _place(line), spans[line].text.strip() if line else "calling, and native code on numbers")
        for line, seconds in by_line.items()
    ]
    return Profile(graph.name, sum(by_line.values()), sorted(lines, reverse=True), sorted(kernels, reverse=True))


def _place(line: _Line | None) -> str:
    return f"{line[0]}:{line[1]}" if line else ""
