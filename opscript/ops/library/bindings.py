"""What a generated Python module calls while it is imported."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from opscript.errors import FormatError
from opscript.ops.core.registry import get_overloads
from opscript.ops.eager.calls import Function, eager
from opscript.ops.library import places
from opscript.ops.library.definitions import Kernel, define_operator
from opscript.schema import FunctionSchema, parse_schema
from opscript.types import named_tuple_class


class Overload(NamedTuple):
    schema: FunctionSchema
    kernels: dict[str, Kernel]
    by_dtype: dict[str, Kernel]
    method: bool
    place: places.Place


class Bindings:
    """The operators of one module. `c_library` is a path from the folder of the file `beside`."""

    IN_C = "<in C>"  # in place of a dotted path

    def __init__(self, namespace: str, *, c_library: str = "", beside: str = "") -> None:
        self.namespace = namespace
        self.c_library = os.path.abspath(os.path.join(os.path.dirname(beside), c_library))

    def result_class(self, *fields: str) -> type[tuple[object, ...]]:
        result: type[tuple[object, ...]] = named_tuple_class(fields)
        return result

    def overload(
        self, schema: str, *, method: bool = False, by_dtype: Mapping[str, str] | None = None, **kernels: str
    ) -> Overload:
        """A schema, and the dotted path of its kernel for each dispatch key, and for any dtypes that have their own."""
        parsed = parse_schema(schema)

        def resolved(paths: Mapping[str, str]) -> dict[str, Kernel]:
            return {key: self._c_kernel(parsed) if path == self.IN_C else path for key, path in paths.items()}

        return Overload(parsed, resolved(kernels), resolved(by_dtype or {}), method, places.caller())

    def _c_kernel(self, schema: FunctionSchema) -> Kernel:
        kernel = self._c_kernels.get(str(schema))
        if kernel is None:
            message = f"{self.c_library} has no kernel for {schema}"
            raise FormatError(message, help=f"compile it again, with the {self.namespace}_glue.c of this listing")
        return kernel

    @functools.cached_property
    def _c_kernels(self) -> dict[str, Kernel]:
        from opscript.ops.library.c_kernels import kernels_in

        return {str(kernel.schema): kernel for kernel in kernels_in(self.c_library).values()}

    def function(self, *overloads: Overload) -> Callable[[Function], Function]:
        """Register an operator. It takes the place of the function decorated, with its signature and docstring."""
        return functools.partial(functools.update_wrapper, self.register(overloads))

    def register(self, overloads: tuple[Overload, ...]) -> Function:
        for schema, kernels, by_dtype, method, place in overloads:
            define_operator(schema, place, kernels=kernels, by_dtype=by_dtype, method=method)
        return eager(get_overloads(schema.name))
