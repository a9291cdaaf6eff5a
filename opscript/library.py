"""Define your own operators, as with `torch.library`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from attrs import evolve
from numpy.typing import DTypeLike

from opscript import ops
from opscript.errors import SchemaError, did_you_mean
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import meta
from opscript.ops.eager.functions import Function
from opscript.ops.library import derivatives, places
from opscript.ops.library.conformance import KernelError
from opscript.ops.library.definitions import (
    DEFINITIONS,
    Definition,
    Kernel,
    check_namespace,
    define_operator,
    dispatch_key,
)
from opscript.ops.library.inference import infer_schema
from opscript.ops.library.opcheck import opcheck
from opscript.schema import FunctionSchema, parse_schema
from opscript.types.values import python_name

__all__ = [
    "CustomOp",
    "KernelError",
    "Library",
    "custom_op",
    "define",
    "impl",
    "infer_schema",
    "load_library",
    "meta",
    "op",
    "opcheck",
    "register_autograd",
    "register_fake",
]

Named: TypeAlias = str | Callable[..., object]  # an operator, or its name
DTypes: TypeAlias = DTypeLike | Sequence[DTypeLike] | None
Body = TypeVar("Body", bound=Callable[..., object])


class Library:
    """The operators of one namespace. Any number of libraries may share it, so `kind` makes no difference."""

    def __init__(self, ns: str, kind: str = "DEF", dispatch_key: str = "") -> None:
        check_namespace(ns)
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key

    def __repr__(self) -> str:
        return f"Library({self.ns!r})"

    def define(self, schema: str, *, tags: object = (), pure: bool = False) -> str:
        """Add an overload, and return its name. `pure` promises that it depends on nothing but its arguments."""
        parsed = parse_schema(schema)
        parsed = evolve(parsed, name=self._qualified(parsed.name))
        define_operator(parsed, places.caller(), pure=pure)
        return parsed.full_name.partition("::")[2]

    def impl(self, op_name: Named, fn: Kernel | None = None, dispatch_key: str = "", *, dtype: DTypes = None) -> Any:
        """Give an overload a kernel: "CPU" (the default), "Composite" or "Meta". Without `fn` it is a decorator.

        A CPU kernel with a `dtype`, or several, runs when the first tensor has that dtype.
        """
        name = self._qualified(op_name) if isinstance(op_name, str) else op_name
        return impl(name, dispatch_key or self.dispatch_key, fn, dtype=dtype)

    def register_fake(self, op_name: Named, fn: Kernel | None = None) -> Any:
        """Give an overload a shape rule. Without `fn` it is a decorator."""
        return self.impl(op_name, fn, "Meta")

    def _qualified(self, name: str) -> str:
        namespace, _, short = name.rpartition("::")
        if namespace not in ("", self.ns):
            raise SchemaError(f"{name} does not belong in the library '{self.ns}'")
        return f"{self.ns}::{short}"


def define(qualname: str, schema: str, *, lib: Library | None = None, tags: object = (), pure: bool = False) -> None:
    """`define("ns::name", "(Tensor x) -> Tensor")`"""
    (lib or Library(qualname.partition("::")[0])).define(qualname + schema, pure=pure)


def impl(op: Named, types: str | Iterable[str] = "", func: Kernel | None = None, *, dtype: DTypes = None) -> Any:
    """As `Library.impl`, for an operator or its full name. `types` holds one dispatch key or several."""
    definition, place = _definition(op), places.caller()
    keys = {dispatch_key(name) for name in ([types] if isinstance(types, str) else types)}
    given: Sequence[Any] = dtype if isinstance(dtype, list | tuple) else [dtype]
    dtypes = [np.dtype(each) for each in given if each is not None]

    def register(kernel: Kernel) -> Kernel:
        for key in filter(None, keys):
            definition.implement(key, kernel, place, dtypes)
        return kernel

    return register if func is None else register(func)


def register_fake(op: Named, func: Kernel | None = None) -> Any:
    """As `Library.register_fake`, for an operator or its full name."""
    return impl(op, "Meta", func)


def register_autograd(
    op: Named, backward: Callable[..., object], /, *, setup_context: Callable[..., object] | None = None
) -> None:
    """Give an operator a derivative, here and in the bindings that were generated for torch.

    `backward(ctx, *gradients)` takes Tensors, and returns a gradient or None for each positional argument.
    `setup_context(ctx, inputs, output)` puts on `ctx` what that needs.
    """
    name, formula = _name_of(op), derivatives.Formula(backward, setup_context)
    definition = None if name in derivatives.IN_TORCH and name not in DEFINITIONS else _definition(op)
    if definition and any(argument.is_write for argument in definition.schema.arguments):
        raise SchemaError(f"{name} writes to an argument, and so cannot have a derivative")
    derivatives.FORMULAS[name] = formula
    if definition:
        definition.publish()
    if name in derivatives.IN_TORCH:
        derivatives.IN_TORCH[name](formula)


def _name_of(op: Named) -> str:
    return (op if isinstance(op, str) else vars(op)["__opscript_overloads__"].name).removesuffix(".default")


def _definition(op: Named) -> Definition:
    if (name := _name_of(op)) not in DEFINITIONS:
        raise SchemaError(f"{name} has not been defined", help=did_you_mean(name, DEFINITIONS))
    return DEFINITIONS[name]


class CustomOp(Function):
    """What `op` returns: the operator, under the name and docstring of its kernel."""

    def __get__(self, instance: object, owner: type | None = None) -> CustomOp:
        return self  # this makes `help` show it as a function; from Python 3.13 on it shows the `repr`

    def __repr__(self) -> str:
        return f"<operator {self.__opscript_overloads__.operators[0].schema}>"

    def register_fake(self, function: Body) -> Body:
        """Decorate a shape rule."""
        register_fake(self, function)
        return function

    def register_autograd(
        self, backward: Callable[..., object], /, *, setup_context: Callable[..., object] | None = None
    ) -> None:
        register_autograd(self, backward, setup_context=setup_context)

    def register_kernel(self, types: str = "CPU", fn: Kernel | None = None, *, dtype: DTypes = None) -> Any:
        """Add a kernel, as `Library.impl` does."""
        return impl(self, types, fn, dtype=dtype)


@overload
def op(schema: Callable[..., object], /) -> CustomOp: ...
@overload
def op(
    schema: str = "", /, *, mutates_args: Iterable[str] = (), composite: bool = False, pure: bool = False
) -> Callable[[Callable[..., object]], CustomOp]: ...
def op(
    schema: str | Callable[..., object] = "",
    /,
    *,
    mutates_args: Iterable[str] = (),
    composite: bool = False,
    pure: bool = False,
) -> Any:
    """Make a function the kernel of a new operator. It takes and returns NumPy arrays.

    Given only "ns::name", or nothing, the schema comes from the annotations and `mutates_args`. The
    namespace defaults to the function's package. A `composite` takes Tensors and calls other operators,
    and is inlined where it is scripted.
    """
    if callable(schema):
        return op(mutates_args=mutates_args, composite=composite, pure=pure)(schema)

    def decorate(function: Callable[..., object]) -> CustomOp:
        text = schema
        if "(" not in text:
            text = infer_schema(function, mutates_args=mutates_args, op_name=text or function.__name__)
        parsed = parse_schema(text)
        namespace = parsed.name.rpartition("::")[0] or _package_of(function)
        library = Library(namespace)
        name = library.define(text, pure=pure)
        library.impl(name, function, "Composite" if composite else "CPU")
        custom = CustomOp(get_overloads(f"{namespace}::{name}" + ".default" * ("." not in name)))
        functools.update_wrapper(custom, function, updated=())
        custom.__doc__ = function.__doc__ or str(parsed)
        vars(custom)["__signature__"] = _signature(parsed)
        if inspect.isfunction(function) and function.__globals__.get(function.__qualname__) is not function:
            function.__qualname__ += ".__wrapped__"  # where pickle will find it once the operator has its name
        return custom

    return decorate


def _signature(schema: FunctionSchema) -> inspect.Signature:
    """The schema has the defaults, which the kernel need not repeat."""
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                python_name(argument.name),
                parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default else parameter.empty,
            )
            for argument in schema.arguments
        ]
    )


def _package_of(function: Callable[..., object]) -> str:
    package = (function.__module__ or "main").partition(".")[0]
    return "main" if package == "__mp_main__" else package.strip("_")


def custom_op(
    name: str, fn: Callable[..., object] | None = None, /, *, mutates_args: Iterable[str] = (), schema: str = ""
) -> Any:
    """`op`, as torch spells it."""
    decorate = op(name + schema, mutates_args=mutates_args)
    return decorate if fn is None else decorate(fn)


def load_library(path: str | os.PathLike[str]) -> Any:
    """Define the operators of a shared library built from the `c` target, and return their namespace, `ops.ns`."""
    from opscript.ops.library import c_kernels

    return getattr(ops, c_kernels.load(os.path.abspath(path)))
