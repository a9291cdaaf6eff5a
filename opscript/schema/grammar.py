"""The whole grammar, by way of lark. Importing and building it takes as long as all the rest of a first call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lark import Lark, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from opscript.schema.builder import Builder, Mistake

_WORDS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end"}


class _Callbacks:
    """lark passes a rule's children as one list."""

    def __getattr__(self, rule: str) -> Callable[[Sequence[object]], object]:
        build = getattr(Builder(), rule)
        return lambda children: build(*children)


def parse(text: str, start: str) -> object:
    """Raises `Mistake`."""
    try:
        return _parser().parse(text, start)
    except UnexpectedInput as error:
        raise _describe(error, text) from None


@functools.cache
def _parser() -> Lark:
    starts = ["schema", "type", "literal"]
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", start=starts, transformer=_Callbacks())


def _describe(error: UnexpectedInput, text: str) -> Mistake:
    if isinstance(error, UnexpectedCharacters):
        return Mistake(f"unexpected character {error.char!r}", error.pos_in_stream or 0)
    assert isinstance(error, UnexpectedToken)
    names = set(error.accepts or error.expected)
    if "TENSOR" in names:
        expected = ["a type"]
    else:
        expected = sorted(_WORDS.get(name) or f"'{_parser().get_terminal(name).pattern.value}'" for name in names)
    if error.token.type == "$END":
        return Mistake(f"the text ends where {' or '.join(expected)} should follow", len(text.rstrip()))
    return Mistake(f"expected {' or '.join(expected)}, not '{error.token[:30]}'", error.token)
