"""The usual spellings of types and defaults, read without the grammar. What these decline goes through that."""

from __future__ import annotations

import re
from collections.abc import Iterator

from opscript.schema.builder import Builder
from opscript.schema.defaults import Literal
from opscript.schema.model import Declared

_NAME = re.compile(r"(?!\w+\()[A-Za-z]\w*|Tensor(?=\()", re.A)
_NESTING = re.compile(r"(Dict|Union|Set|Iterator|Iterable|Callable)?\(")
_BRACKETS = re.compile(r"[][()]|, ")
_SUFFIXES = re.compile(r"\[([0-9]{0,3})\]|(\?)|\(([a-z*])(!)?(?: -> ([a-z*]))?\)")
_STRING = r""""(?:[\w' ]|\\["'\\ntfv])*"|'(?:[\w"]|\\["'\\])*\'"""
_PLAIN = re.compile(rf"(-?)([0-9]{{1,19}}(?:\.[0-9]*)?(?:e-?[0-9]+)?|[A-Za-z]\w*|{_STRING})", re.A)
_MAX_SUFFIXES = 4
_MAX_BRACKETS = 12


def split(text: str) -> list[str]:
    """At each ", " that is outside all brackets."""
    cuts = [found.start() for found, depth in _marks(text) if not depth and found[0] == ", "]
    return [text[start + 2 : end] for start, end in zip([-2, *cuts], [*cuts, len(text)])]


def _marks(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each bracket and comma, with the depth after it."""
    depth = 0
    for found in _BRACKETS.finditer(text):
        depth += (found[0] in "([") - (found[0] in ")]")
        yield found, depth


def _read_head(text: str) -> tuple[Declared, int] | None:
    """A name, a generic type or a tuple without names, and where it ends."""
    if found := _NAME.match(text):
        return Builder().named(found[0]), found.end()
    if not (found := _NESTING.match(text)) or text.count("(") > _MAX_BRACKETS:
        return None
    end = next((mark.end() for mark, depth in _marks(text) if not depth and mark[0] == ")"), 0)
    pieces = split(text[found.end() : end - 1]) if end else [""]
    dots = [pieces.pop()] if len(pieces) > 1 and pieces[-1] == "..." and not found[1] else []
    if len(inner := list(filter(None, map(read_type, pieces)))) < len(pieces):
        return None
    if found[1]:
        return Builder().generic(found[1], *inner), end
    return Builder().tuple_type(*(Builder().member(each, None) for each in inner), *dots), end


def read_type(text: str) -> Declared | None:
    """A head, and then lists, `?` and alias notes. Raises `Mistake`."""
    if not (head := _read_head(text)):
        return None
    build, (declared, end) = Builder(), head
    for _ in range(_MAX_SUFFIXES):
        if end == len(text):
            return declared
        if not (found := _SUFFIXES.match(text, end)):
            return None
        end = found.end()
        size, optional, before, write, after = found.groups()
        if before:
            declared = build.aliased(declared, [before], write, [after] if after else None)
        else:
            declared = build.optional_type(declared) if optional else build.list_type(declared, size or None)
    return None


def read_literal(text: str) -> Literal | None:
    """A number, a word or a plain string, or a list of such. Raises `Mistake`."""
    if text.startswith("[") and text.endswith("]"):
        items = [_read_plain(item) for item in re.split(", ?", text[1:-1])] if text != "[]" else []
        return None if None in items else Builder().list_literal(*filter(None, items))
    return _read_plain(text)


def _read_plain(text: str) -> Literal | None:
    if not (found := _PLAIN.fullmatch(text)):
        return None
    return Builder().negative(found[2]) if found[1] else Builder().plain(found[2])
