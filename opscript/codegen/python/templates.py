"""What an `Operator.inline` template implies: where parentheses go, and in which order operands are evaluated."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscript.codegen.python.tree import Binding, Expression, Part

_BINDINGS: dict[type, Binding] = {
    ast.IfExp: Binding.ANY,
    ast.Lambda: Binding.ANY,
    ast.Or: Binding.OR,
    ast.And: Binding.AND,
    ast.Not: Binding.NOT,
    ast.Compare: Binding.COMPARISON,
    ast.BitOr: Binding.BIT_OR,
    ast.BitXor: Binding.BIT_XOR,
    ast.BitAnd: Binding.BIT_AND,
    **dict.fromkeys((ast.LShift, ast.RShift), Binding.SHIFT),
    **dict.fromkeys((ast.Add, ast.Sub), Binding.SUM),
    **dict.fromkeys((ast.Mult, ast.MatMult, ast.Div, ast.FloorDiv, ast.Mod), Binding.PRODUCT),
    **dict.fromkeys((ast.UAdd, ast.USub, ast.Invert), Binding.SIGN),
    ast.Pow: Binding.POWER,
    ast.Constant: Binding.NUMBER,
}
_SLOT = re.compile(r"__slot(\d+)__")


class Template(NamedTuple):
    pieces: list[str]  # text and slot numbers, in turn
    binding: Binding
    needs: dict[int, Binding]  # how tightly each operand must bind
    order: list[int]  # the operands that are evaluated exactly once and before any work is done, in that order
    names: frozenset[str]  # the globals that it reads

    def fill(self, operands: Sequence[Expression]) -> list[Part]:
        return [
            operands[int(piece)].within(self.needs[int(piece)]) if index % 2 else piece
            for index, piece in enumerate(self.pieces)
            if piece
        ]


@functools.lru_cache(maxsize=2048)
def template(text: str, count: int) -> Template:
    """Analyse a template over `count` operands."""
    source = text.format(*(f"__slot{index}__" for index in range(count)))
    (statement,) = ast.parse(source).body
    root = statement.value if isinstance(statement, ast.Expr) else statement
    needs: dict[int, Binding] = {}
    for parent in ast.walk(statement):
        for child in ast.iter_child_nodes(parent):
            if (slot := _slot(child)) is not None:
                needs[slot] = max(needs.get(slot, Binding.ANY), _needed(parent, child))
    pieces, order = _SLOT.split(source), []
    for slot in _evaluation(root):
        if slot is None:
            break
        order += [slot] * (pieces[1::2].count(str(slot)) == 1)
    names = frozenset(node.id for node in ast.walk(root) if isinstance(node, ast.Name) and _slot(node) is None)
    binding = needs[slot] if (slot := _slot(root)) is not None else _binding(root)
    return Template(pieces, binding, needs, order, names)


def _slot(node: ast.AST) -> int | None:
    found = _SLOT.fullmatch(node.id) if isinstance(node, ast.Name) else None
    return int(found[1]) if found else None


def _binding(node: ast.AST) -> Binding:
    return _BINDINGS.get(type(getattr(node, "op", node)), Binding.ATOM)


def _needed(parent: ast.AST, child: ast.AST) -> Binding:
    match parent:
        case ast.BinOp(left, ast.Pow()):
            return Binding.NUMBER if child is left else Binding.SIGN
        case ast.BinOp(left):
            return Binding(_binding(parent) + (child is not left))
        case ast.UnaryOp():
            return _binding(parent)
        case ast.Compare() | ast.BoolOp() | ast.IfExp():
            return Binding(_binding(parent) + 1)
        case ast.Call(head) | ast.Subscript(head):
            return Binding.ATOM if child is head else Binding.ANY
        case ast.List() | ast.Tuple() | ast.Slice() | ast.keyword() | ast.Assign() | ast.Expr():
            return Binding.ANY
    return Binding.ATOM


def _evaluation(node: ast.AST) -> Iterator[int | None]:
    """The slots as Python reaches them, and None wherever it does work or may skip what follows."""
    match node:
        case ast.Name():
            yield from [slot] if (slot := _slot(node)) is not None else []
        case ast.Assign(targets, value):
            for child in (value, *targets):
                yield from _evaluation(child)
        case ast.BoolOp(_, [first, *_]) | ast.IfExp(first) | ast.Compare(first, [_, _, *_]):
            yield from _evaluation(first)
            yield None
        case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp() | ast.Dict():
            yield None
        case ast.expr() | ast.stmt() | ast.keyword():
            for part in ast.iter_child_nodes(node):
                yield from _evaluation(part)
            if not isinstance(node, ast.Attribute | ast.Constant | ast.Slice | ast.Tuple | ast.List | ast.keyword):
                yield None
