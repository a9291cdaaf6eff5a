"""Source spans, the error classes, and the one renderer that prints them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

_EXCERPT_WIDTH = 160


class Span(NamedTuple):
    """A stretch of one source line. Lines count from 1, columns from 0 and in characters."""

    filename: str
    line: int
    column: int
    end_column: int
    text: str

    @classmethod
    def at_offset(cls, filename: str, source: str, offset: int, length: int = 1) -> Span:
        start = source.rfind("\n", 0, offset) + 1
        text = source[start:].partition("\n")[0].rstrip("\r")
        return cls(filename, source.count("\n", 0, offset) + 1, offset - start, offset - start + length, text)

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}:{self.column + 1}"

    def excerpt(self) -> str:
        """The line, or a window on a very long one, with carets under the span."""
        start = max(0, self.column - _EXCERPT_WIDTH // 2) if len(self.text) > _EXCERPT_WIDTH else 0
        shown = self.text[start : start + _EXCERPT_WIDTH]
        indent = "".join(c if c == "\t" else " " for c in self.text[start : self.column])
        carets = "^" * max(1, min(self.end_column, start + len(shown)) - self.column)
        return f"{self.line:5} | {shown}\n      | {indent}{carets}"


class Error(Exception):
    """Base of the errors that opscript reports about a schema, a script, a graph or a file."""

    def __init__(self, message: str, span: Span | None = None, help: str | None = None) -> None:
        super().__init__(message)
        self.message, self.span, self.help = message, span, help

    def __str__(self) -> str:
        headline, _, details = self.message.partition("\n")
        lines = [f"{self.span}: error: {headline}", self.span.excerpt()] if self.span else [headline]
        return "\n".join(filter(None, [*lines, details, self.help and f"help: {self.help}"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.span, self.help)


class SchemaError(Error):
    """A schema, a type or a listing of schemas is malformed."""


class ScriptError(Error):
    """A function cannot be scripted."""


class VerifyError(Error):
    """A graph is malformed, its shapes cannot work, or it cannot meet the backend contract."""


class GradientError(Error, RuntimeError):
    """A gradient is asked for that cannot be computed."""


class FormatError(Error):
    """A file cannot be loaded or saved."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str | None:
    import difflib

    close = difflib.get_close_matches(word, list(candidates), n=1)
    return f"did you mean '{close[0]}'?" if close else None


class OutOfMemory(MemoryError, RuntimeError):
    """A tensor is too large to allocate. torch raises a RuntimeError for that, and NumPy a MemoryError."""
