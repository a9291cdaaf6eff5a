"""A pass that reads what the last one stored has to wait for it. So that is what it uses last, where it may choose."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, select
from opscript.codegen.native.plan import Compute, Loop, Step, Store, as_size
from opscript.types import sizes


def shorten_recurrences(counter: Loop, steps: list[Step]) -> None:
    """The least or the greatest of several ints is the same in any order, as in an edit distance."""
    last_pass = {counter.index: as_size(counter.index) - 1}
    for nest in (nest for step in steps if isinstance(step, Compute) for nest in step.nests if not nest.loops):
        for position, (target, value) in enumerate(nest.stores):
            if relation := _relation(value):
                awaited = expressions.load_part(target.storage, sizes.substitute(target.address, last_pass))
                operands = sorted(_operands(value, relation), key=functools.partial(_depends_on, awaited))
                nest.stores[position] = Store(target, functools.reduce(functools.partial(_extreme, relation), operands))


def _depends_on(part: Expr, expr: Expr) -> bool:
    return any(each is part for each in expressions.walk([expr]))


def _relation(expr: Expr) -> str | None:
    """For the least of two ints "lt", and for the greatest "gt"."""
    if expr.op != "select" or expr.dtype.kind not in "iu":
        return None
    test, then, otherwise = expr.args
    is_extreme = test.op in ("lt", "gt") and test.args[0] is then and test.args[1] is otherwise
    return test.op if is_extreme else None


def _operands(expr: Expr, relation: str) -> Iterator[Expr]:
    if _relation(expr) == relation:
        for side in expr.args[1:]:
            yield from _operands(side, relation)
    else:
        yield expr


def _extreme(relation: str, one: Expr, other: Expr) -> Expr:
    return select(expressions.binary(relation, one, other), one, other)
