"""Writing a kernel once for all the nests that differ only in their storages, as the layers of a model do."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import attrs

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.kernels import Kernel, emit_kernel
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.plan import Check, Nest, Storage

# For each module, by a nest's outline: the kernel, and the storages of the nest that it was written for.
_WRITTEN: weakref.WeakKeyDictionary[Module, dict[Hashable, tuple[Kernel, list[Storage]]]] = weakref.WeakKeyDictionary()


def kernel_for(module: Module, member: BlockedNest, target: Target, depth: int = 0, is_aligned: bool = True) -> Kernel:
    outline = _Outline(member.nest)
    written, key = _WRITTEN.setdefault(module, {}), (outline.key, member.blocking, depth, is_aligned)
    if key not in written:
        kernel = emit_kernel(module, member, target, depth, is_aligned)
        if module.is_noinline(kernel.name):  # once inlined, what it says of its memory holds of these storages alone
            written[key] = kernel, list(outline.storages)
        return kernel
    kernel, theirs = written[key]
    ours = dict(zip(theirs, outline.storages))
    return Kernel(kernel.name, [ours[each] if isinstance(each, Storage) else each for each in kernel.parameters])


class _Outline:
    """A nest with numbers in place of its storages and its expressions."""

    def __init__(self, nest: Nest) -> None:
        self.storages: dict[Storage, int] = {}
        self._numbers: dict[Expr, int] = {}
        self._expressions: list[Hashable] = []
        fields = attrs.asdict(nest, recurse=False, filter=attrs.filters.exclude("span", "_walked"))
        parts = self._part(list(fields.values()))
        identity = attrs.filters.exclude("array", "serial")
        facts = [attrs.astuple(each, recurse=False, filter=identity) for each in self.storages]
        self.key = type(nest).__name__, parts, *self._expressions, *facts

    def _part(self, part: object) -> Hashable:
        match part:
            case Expr():
                for expr in expressions.walk([part], lambda each: each not in self._numbers):
                    if expr not in self._numbers:
                        self._add(expr)
                return "expression", self._numbers[part]
            case Access(storage, address):
                return self.storages.setdefault(storage, len(self.storages)), address
            case Check(condition):
                return self._part(condition)
            case list() | tuple():
                return tuple(map(self._part, part))
        return part

    def _add(self, expr: Expr) -> None:
        data = repr(expr.data) if expr.op == "const" else self._part(expr.data)  # 0.0 is not -0.0
        self._expressions.append((expr.op, expr.dtype, data, *map(self._numbers.__getitem__, expr.args)))
        self._numbers[expr] = len(self._numbers)
