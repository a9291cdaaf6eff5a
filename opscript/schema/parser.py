"""Text to schemas and types, with errors that point at the fault."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

from opscript.errors import SchemaError, Span
from opscript.schema import defaults, usual
from opscript.schema.builder import MAX_ARGUMENTS, Mistake
from opscript.schema.model import Argument, Declared, FunctionSchema
from opscript.types import Type

MAX_LENGTH = 1 << 20
MAX_NESTING = 100

_PYTHON_SPELLINGS = [
    (r"\b[Ll]ist\[(\w+)\]", r"write \1[]"),
    (r"\bOptional\[(\w+)\]", r"write \1?"),
    (r"\b[Tt]uple\[([^\]]*)\]", r"write (\1)"),
    (r"\b[Dd]ict\[([^\]]*)\]", r"write Dict(\1)"),
    (r"\bUnion\[([^\]]*)\]", r"write Union(\1)"),
    (r"[(,]\s*(\w+)\s*:\s*(\w+)", r"the type comes first: write \2 \1"),
]
_SCHEMA_MISTAKES = [
    (r"^\s*(\w+):(\w+)", r"write \1::\2"),
    (r"^\s*\w+::\w+::", "namespaces do not nest"),
    (r"->\s*(\w[^()]*,[^()]*)$", r"several returns need parentheses: write -> (\1)"),
    (r"(?s)^(?!.*->).*\)", "a schema ends with '->' and what it returns; write '-> ()' for nothing"),
]


def parse_schema(text: str) -> FunctionSchema:
    """Read `ns::name.overload(arguments) -> returns`. Raises `SchemaError`."""
    schema: FunctionSchema = _assemble(text) or _parse(text, "schema")
    return schema


def parse_type(text: str) -> Type:
    """Read a type, such as `Tensor?[]`, `Float(2, n, *)` or `(Tensor values, Tensor indices)`."""
    return _declared(text).type


def _parse(text: str, start: str) -> Any:
    from opscript.schema import grammar

    try:
        _check_limits(text, MAX_NESTING + (start == "schema"))  # its own parentheses do not count
        return grammar.parse(text, start)
    except Mistake as mistake:
        fault = mistake
    mistakes = _PYTHON_SPELLINGS + (_SCHEMA_MISTAKES if start == "schema" else [])
    hints = (found.expand(hint) for pattern, hint in mistakes if (found := re.search(pattern, text[:999])))
    span = Span.at_offset(f"<{start}>", text, fault.offset, fault.length)
    raise SchemaError(fault.message, span, next(hints, None) or fault.help)


def _check_limits(text: str, max_depth: int) -> None:
    if len(text) > MAX_LENGTH:
        raise Mistake(f"the text is over the limit of {MAX_LENGTH:,} characters", 0)
    depths = [0]  # for each open bracket, the depth of the deepest type that has ended inside it
    current = 0
    for found in re.finditer(r"""\[\s*\d*\s*\]|[][(),]|"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#.*""", text):
        mark = found[0]
        if mark in "([":
            depths.append(0)
            current = 0
        elif mark in ")]" and len(depths) > 1:
            current = max(depths.pop(), current) + 1
        elif mark == ",":
            depths[-1], current = max(depths[-1], current), 0
        elif mark[0] == "[":
            current += 1
        if len(depths) - 1 + current > max_depth:
            raise Mistake(f"types nest past the limit of {MAX_NESTING} levels", found.start())


# Thousands of schemas share some hundred spellings of types and defaults. So a schema in the usual
# layout is cut into those pieces, and each spelling is read once. Anything else, and
# every mistake, goes through the grammar whole.
_NAME = r"[A-Za-z_]\w*"
_LAYOUT = re.compile(rf"((?:{_NAME}::)?{_NAME})(?:\.(?!default\b)({_NAME}))?\((.*)\) -> (?:\((.*)\)|([^(].*))", re.A)
_PIECE = re.compile(rf"([^#= ]+|[^#=]+?)(?: ({_NAME})(?:=([^#]+))?)?", re.A)  # a type without spaces is quicker
_COMMA = re.compile(r", (?=[A-Za-z_*.])")


@functools.lru_cache(maxsize=4096)
def _declared(text: str) -> Declared:
    with contextlib.suppress(Mistake):
        if found := usual.read_type(text):
            return found
    declared: Declared = _parse(text, "type")
    return declared


@functools.lru_cache(maxsize=4096)
def _literal(text: str) -> defaults.Literal:
    with contextlib.suppress(Mistake):
        if found := usual.read_literal(text):
            return found
    literal: defaults.Literal = _parse(text, "literal")
    return literal


@functools.lru_cache(maxsize=16384)
def _piece(text: str, kwarg_only: bool) -> Argument:
    if not (found := _PIECE.fullmatch(text)):
        raise ValueError(text)
    declared, name, default = _declared(found[1]), found[2] or "", found[3]
    if default is None:
        return Argument(name, declared, None, None, kwarg_only)
    literal = _literal(default)
    return Argument(name, declared, literal.text, defaults.interpret(literal, declared), kwarg_only)


def _pieces(text: str) -> list[str]:
    if "(" in text and text.count("(") > text.count("Tensor("):
        return usual.split(text)
    return _COMMA.split(text) if text else []


@functools.lru_cache(maxsize=4096)
def _returns(text: str) -> tuple[Argument, ...]:
    returns = tuple(_piece(piece, False) for piece in _pieces(text))
    names = [item.name for item in returns if item.name]
    if "=" in text or len(set(names)) < len(names):
        raise ValueError(text)
    return returns


def _assemble(text: str) -> FunctionSchema | None:
    found = _LAYOUT.fullmatch(text) if len(text) < MAX_ARGUMENTS else None
    if not found or ("," in (found[5] or "") and len(usual.split(found[5])) > 1):
        return None
    arguments: list[Argument] = []
    starred = defaulted = False
    pieces = _pieces(found[3])
    is_vararg = found[3].endswith("...") and pieces[-1] == "..." and "=" not in text
    try:
        for piece in pieces[:-1] if is_vararg else pieces:
            if piece == "*" and not starred:
                starred = True
                continue
            argument = _piece(piece, starred)
            if not argument.name or (defaulted and not starred and argument.default_text is None):
                return None
            defaulted = argument.default_text is not None
            arguments.append(argument)
        return FunctionSchema(found[1], found[2] or "", tuple(arguments), _returns(found[5] or found[4]), is_vararg)
    except (SchemaError, ValueError):
        return None
