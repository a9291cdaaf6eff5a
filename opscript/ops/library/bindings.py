"""What a generated Python module calls while it is imported."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from opscript.ops.core.registry import get_overloads
from opscript.ops.eager.calls import eager
from opscript.ops.library import places
from opscript.ops.library.definitions import define_operator
from opscript.schema import FunctionSchema, parse_schema
from opscript.types import named_tuple_class


class Overload(NamedTuple):
    schema: FunctionSchema
    kernels: dict[str, str]
    method: bool
    place: places.Place


class Bindings:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def result_class(self, *fields: str) -> Any:
        return named_tuple_class(fields)

    def overload(self, schema: str, *, method: bool = False, **kernels: str) -> Overload:
        """A schema, and the dotted path of its kernel for each dispatch key."""
        return Overload(parse_schema(schema), kernels, method, places.caller())

    def function(self, *overloads: Overload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Register an operator. It takes the place of the function decorated, with its signature and docstring."""
        return functools.partial(functools.update_wrapper, self.register(overloads))

    def register(self, overloads: tuple[Overload, ...]) -> Callable[..., Any]:
        for schema, kernels, method, place in overloads:
            define_operator(schema, place, kernels=kernels, method=method)
        return eager(get_overloads(schema.name))
