"""Unique identifiers from name hints, which may be any text."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Iterable


def is_plain_name(text: str) -> bool:
    """Whether Python reads this text as a name, and as this very name."""
    reserved = keyword.iskeyword(text) or text == "__debug__"
    return text.isidentifier() and not reserved and (text.isascii() or unicodedata.is_normalized("NFKC", text))


class Names:
    """Hands out `x`, `x_1`, `x_2`... Each is a valid Python name."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def copy(self) -> Names:
        return Names(self._counts)

    def fresh(self, hint: str) -> str:
        stem = hint if is_plain_name(hint) else re.sub(r"\W", "_", hint, flags=re.ASCII)
        if not is_plain_name(stem):
            stem = f"{stem}_" if stem.isidentifier() else f"_{stem}"
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem.rstrip('_')}_{self._counts[stem]}"
        self._counts[name] = 0
        return name
