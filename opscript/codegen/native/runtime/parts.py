"""Cutting a large module into parts that LLVM can compile side by side. No call that it would inline crosses a cut."""

from __future__ import annotations

import re

from opscript.codegen.native.llvm import Module

_PART_LENGTH = 100_000  # characters: about a tenth of a second's work
_INTERNAL = "define internal "
_NAME = re.compile(r"@([\w.]+)")


def parts_of(module: Module) -> list[str]:
    lines = module.declarations
    has_state = any(line[0] == "@" and not re.match(r"\S+ = (private|external) ", line) for line in lines.values())
    if has_state or sum(map(len, lines.values())) < 2 * _PART_LENGTH:
        return [str(module)]
    called = {name for line in lines.values() for name in re.findall(r"@(\w+)\(", line.partition("\n")[2])}
    exported = [name for name, line in lines.items() if line.startswith("define") and not line.startswith(_INTERNAL)]
    internal = (name for name, line in lines.items() if line.startswith(_INTERNAL))
    never_inlined = [name for name in internal if name not in called or module.is_noinline(name)]
    groups, length = [exported], _PART_LENGTH
    for name in never_inlined:
        if length >= _PART_LENGTH:
            groups.append([])
            length = 0
        groups[-1].append(name)
        length += len(lines[name])
    return [_part(module, group, {*exported, *never_inlined}) for group in groups]


def _part(module: Module, own: list[str], apart: set[str]) -> str:
    """Each part has a copy of whatever is small enough to be inlined."""
    texts = {name: _exported(module.declarations[name]) for name in own}
    pending = list(texts.values())
    while pending:
        for name in dict.fromkeys(_NAME.findall(pending.pop())):
            if name not in texts and (line := module.declarations.get(name)):
                texts[name] = _exported(_header(line)).replace("define", "declare", 1)[:-1] if name in apart else line
                pending.append(texts[name])
    return "\n".join([*texts.values(), module.loop_metadata])


def _header(definition: str) -> str:
    return definition[: definition.index("\n")]


def _exported(definition: str) -> str:
    return definition.replace(_INTERNAL, "define ", 1)
