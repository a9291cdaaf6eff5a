"""Cutting a module into parts that LLVM can compile side by side. No call that it would inline crosses a cut."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from opscript.codegen.native.llvm import Effort, Module

_SHORT_MODULE = 100_000  # characters: about a tenth of a second's work, with every pass
_LEAST_WORK, _MOST_WORK = 15_000, 40_000  # in a part
_SHARES = {Effort.NONE: 0.1, Effort.LIGHT: 0.4, Effort.FULL: 1.0}
_INTERNAL = "define internal "
_NAME = re.compile(r"@([\w.]+)")


class Part(NamedTuple):
    text: str
    effort: Effort

    def work(self) -> float:
        return len(self.text) * _SHARES[self.effort]


def parts_of(module: Module) -> list[Part]:
    lines = module.declarations
    if any(line[0] == "@" and not re.match(r"\S+ = (private|external) ", line) for line in lines.values()):
        return [Part(str(module), module.effort)]  # its functions share variables
    efforts = _efforts(module)
    functions = {name: Part(lines[name], effort) for name, effort in efforts.items()}
    most = min(max(sum(map(Part.work, functions.values())) / 2, _LEAST_WORK), _MOST_WORK)
    parts: list[Part] = []
    for effort in Effort:
        groups, work = list[list[str]](), math.inf
        for name in (name for name, theirs in efforts.items() if theirs is effort):
            if work + functions[name].work() / 2 > most:
                groups.append([])
                work = 0
            groups[-1].append(name)
            work += functions[name].work()
        parts += (Part(_part(module, group, set(efforts)), effort) for group in groups)
    return parts


def _efforts(module: Module) -> dict[str, Effort]:
    """For each function that is not inlined. In a long module, kernels get light effort unless it says otherwise."""
    lines = module.declarations
    is_short = module.effort is Effort.FULL and sum(map(len, lines.values())) < _SHORT_MODULE
    called = {name for line in lines.values() for name in re.findall(r"@(\w+)\(", line.partition("\n")[2])}
    efforts: dict[str, Effort] = {}
    for name, line in lines.items():
        if line.startswith(_INTERNAL) and (name not in called or module.is_noinline(name)):
            efforts[name] = Effort.FULL if is_short else module.efforts.get(name, Effort.LIGHT)
        elif line.startswith("define") and not line.startswith(_INTERNAL):
            efforts[name] = module.effort if is_short else module.efforts.get(name, module.effort)
    return efforts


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
