"""The usual spellings of types and defaults, read without the grammar. What these decline goes through that."""

from __future__ import annotations

import re

from opscript.schema.builder import Builder
from opscript.schema.defaults import Literal
from opscript.schema.model import Declared

_TYPE = re.compile(r"(?!\w+\()([A-Za-z]\w*)|(Tensor)(?=\()", re.A)
_SUFFIXES = re.compile(r"\[([0-9]{0,3})\]|(\?)|\(([a-z*])(!)?(?: -> ([a-z*]))?\)")
_STRING = r""""(?:[\w']|\\["'\\])*"|'(?:[\w"]|\\["'\\])*\'"""
_PLAIN = re.compile(rf"(-?)([0-9]{{1,18}}(?:\.[0-9]*)?(?:e-?[0-9]+)?|[A-Za-z]\w*|{_STRING})", re.A)
_MAX_SUFFIXES = 4


def read_type(text: str) -> Declared | None:
    """A name, and then lists, `?` and alias notes. Raises `Mistake`."""
    if not (found := _TYPE.match(text)):
        return None
    build, declared = Builder(), Builder().named(found[0])
    for _ in range(_MAX_SUFFIXES):
        if found.end() == len(text):
            return declared
        if not (found := _SUFFIXES.match(text, found.end())):
            return None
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
