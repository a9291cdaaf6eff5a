"""Declaring a derivative, and applying one. Like composites, rules work on arrays and on staged values alike.

A rule takes the gradient of the result, the result, and the operator's arguments. It gives an entry for each argument
up to the last that has a derivative: a tensor, a list of them, None for zero, or a function that computes one of
those when it is needed. An entry may still be broadcast, or have a wider dtype. Where an operator has several results,
so have the first two parameters, with None for a result that nothing has used.

Of a complex number, the gradient is the conjugate of the derivative, as in torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from opscript.errors import GradientError
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import BUILTIN_NAMESPACES, aten, find_operator, get_overloads
from opscript.ops.core.staged import proved
from opscript.ops.derivatives.duals import from_formula

Gradient: TypeAlias = Tensor | Sequence[Tensor | None] | None
Gradients: TypeAlias = Sequence[Gradient | Callable[[], Gradient]]
Rule = TypeVar("Rule", bound=Callable[..., Gradients])


def derivative(*names: str) -> Callable[[Rule], Rule]:
    """The rule of aten operators. `name.*` stands for all the overloads that write nothing."""

    def declare(rule: Rule) -> Rule:
        for name, _, overload in (each.partition(".") for each in names):
            if overload != "*":
                find_operator(f"aten::{name}", overload).derivative = rule
                continue
            for operator in get_overloads(f"aten::{name}").operators:
                if not operator.is_out_form:
                    operator.derivative = rule
        return rule

    return declare


def of_first_result(rule: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """For an operator whose other results are indices or flags: the rule gets one gradient, and all the results."""
    return lambda gradients, *rest: rule(gradients[0], *rest)


def constant(gradient: object, result: object, *arguments: object) -> Gradients:
    """The rule of an operator whose results need no gradient, whatever its arguments are."""
    return [None] * len(arguments)


def rule_of(operator: Operator) -> Callable[..., Gradients] | None:
    if operator.derivative is None and operator.pointwise is not None:
        return functools.partial(from_formula, operator.pointwise)
    return operator.derivative


def missing_rule(operator: Operator) -> GradientError:
    is_builtin = operator.name.partition("::")[0] in BUILTIN_NAMESPACES
    advice = None if is_builtin else "give it one with opscript.library.register_autograd"
    return GradientError(f"{operator.name} has no derivative", help=advice)


def pull_back(
    operator: Operator, wanted: Sequence[int], gradient: object, result: object, *arguments: Any
) -> list[Gradient]:
    """The gradients of the arguments at the `wanted` positions, each with its argument's dtype and shape."""
    if (rule := rule_of(operator)) is None:
        raise missing_rule(operator)
    entries, found = rule(gradient, result, *arguments), list[Gradient]()
    for position in wanted:
        try:
            if position >= len(entries):
                raise NotImplementedError
            entry: Any = entries[position]
            entry = entry() if callable(entry) else entry
        except NotImplementedError:
            name = operator.schema.arguments[position].name
            raise GradientError(f"{operator.name} has no derivative with respect to '{name}'") from None
        is_list = isinstance(entry, list | tuple)
        found.append(list(map(fitted, entry, arguments[position])) if is_list else fitted(entry, arguments[position]))
    return found


def fitted(gradient: Tensor | None, argument: Tensor) -> Tensor | None:
    """Undo the broadcasting and the promotion of an argument."""
    if gradient is None:
        return None
    if gradient.dtype.kind == "c" and argument.dtype.kind != "c":
        gradient = aten.real(gradient)
    shape = argument.shape
    if (added := gradient.ndim - len(shape)) < 0:
        return aten.expand(cast(gradient, argument.dtype), shape)
    differing = [dim for dim, size in enumerate(shape, added) if not proved(size == gradient.shape[dim])]
    stretched = [dim for dim in differing if proved(shape[dim - added] == 1)]
    if added or stretched:
        gradient = aten.sum(gradient, [*range(added), *stretched], True)
        gradient = aten.squeeze(gradient, list(range(added))) if added else gradient
    gradient = cast(gradient, argument.dtype)
    is_settled = all(dim in stretched or proved(shape[dim - added] > 1) for dim in differing)
    return gradient if is_settled else aten.sum_to_size(gradient, shape)


def zeros(like: Tensor) -> Tensor:
    """Unlike `zeros_like`, it reads only the sizes, so the tensor need not be kept."""
    return aten.full(like.shape, 0, dtype=like.dtype)


def conjugate(x: Tensor) -> Tensor:
    return aten._conj_physical(x) if x.dtype.kind == "c" else x


def adjoint(x: Tensor) -> Tensor:
    return conjugate(aten.transpose(x, -2, -1))
