"""One overload that a user defined: its schema, its kernels by dispatch key, and the `Operator` made of them."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np
from attrs import define, field

from opscript.errors import SchemaError, did_you_mean
from opscript.ir import Graph
from opscript.ops.core.operator import Effect, Operator, Trait
from opscript.ops.core.registry import BUILTIN_NAMESPACES, names_in, register
from opscript.ops.eager.calls import Function, forget
from opscript.ops.eager.functions import add_method, expose_namespace
from opscript.ops.eager.tensor import unwrap, wrap
from opscript.ops.library import conformance, inlining, shape_rules
from opscript.ops.library.derivatives import FORMULAS
from opscript.ops.library.places import Place
from opscript.schema import FunctionSchema
from opscript.types.containers import leaves, refill
from opscript.types.dtypes import DType
from opscript.types.values import python_name

# A function, or its dotted path, which is imported at the first call.
Kernel: TypeAlias = Function | str


class Key(Enum):
    CPU = "kernel"  # takes and returns arrays
    COMPOSITE = "composite"  # takes Tensors, and calls other operators on them
    META = "shape rule"  # takes Tensors, and returns ones of the results' dtypes and shapes


Slot: TypeAlias = tuple[Key, str | None]  # with a dtype's name, for a kernel that serves only that one

_KEYS = {
    **dict.fromkeys(("", "CPU", "cpu", "default"), Key.CPU),
    **dict.fromkeys(("Meta", "meta"), Key.META),
    **dict.fromkeys(("Composite", "composite", "CompositeImplicitAutograd"), Key.COMPOSITE),
    **dict.fromkeys(("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"), Key.COMPOSITE),
}
# torch's keys for devices, layouts and gradients that never occur here.
_UNREACHED = re.compile(
    r"(?i:CUDA|HIP|MPS|XPU|XLA|MTIA|HPU|IPU|Lazy|Vulkan|Metal|PrivateUse\d)|Generic|ScalarOnly|ZeroTensor"
    r"|(Autograd|Autocast|Sparse|Quantized|Nested|Mkldnn|FuncTorch|Functionalize|ADInplace|Composite\w+Nested)\w*"
)


def dispatch_key(name: str) -> Key | None:
    """What one of torch's dispatch keys means here: None for one that no call can reach."""
    if name not in _KEYS and not _UNREACHED.fullmatch(name):
        hint = did_you_mean(name, _KEYS) or "use CPU, Meta or Composite"
        raise SchemaError(f"there is no dispatch key {name!r}", help=hint)
    return _KEYS.get(name)


@functools.cache
def check_namespace(namespace: str) -> None:
    if not (namespace.isascii() and namespace.isidentifier()) or namespace.startswith("__"):
        raise SchemaError(
            f"{namespace!r} cannot be a namespace", help="use an ASCII name that does not start with two underscores"
        )
    if namespace == "torchvision":  # it is another library's, so users may add to ours or replace them
        names_in(namespace)
    elif namespace in BUILTIN_NAMESPACES:
        raise SchemaError(f"the namespace '{namespace}' is opscript's own", help="choose another name")


def check_schema(schema: FunctionSchema) -> None:
    """Refuse what parses but cannot be the schema of a Python function."""
    if schema.is_vararg or schema.is_varret:
        raise SchemaError(f"{schema.full_name} cannot have '...'", help="use a list, such as Tensor[]")
    names: set[str] = set()
    for name in (python_name(argument.name) for argument in schema.arguments):
        if name in names:
            raise SchemaError(f"{schema.full_name} has two arguments called '{name}'")
        if not name.isidentifier() or name == "__debug__":
            raise SchemaError(f"{schema.full_name} cannot have an argument called '{name}'")
        names.add(name)


class Implementation(NamedTuple):
    kernel: Kernel
    place: Place


@define(eq=False)
class Definition:
    schema: FunctionSchema
    place: Place
    pure: bool = False
    implementations: dict[Slot, Implementation] = field(factory=dict)

    def publish(self) -> None:
        """Make this the operator of its name. Code that is compiled already keeps the kernel and rule it has."""
        DEFINITIONS[self.schema.full_name] = self
        register(UserOperator(self))
        forget(self.schema.name)
        expose_namespace(self.schema.name.partition("::")[0])

    def implement(self, key: Key, kernel: Kernel, place: Place, dtypes: Sequence[DType] = ()) -> None:
        if not callable(kernel) and not isinstance(kernel, str):
            raise TypeError(f"the {key.value} of {self.schema.full_name} must be a function or its dotted path")
        if dtypes and key is not Key.CPU:
            raise SchemaError(f"only a CPU kernel can be chosen by dtype, not a {key.value}")
        slots: list[Slot] = [(key, dtype.name) for dtype in dtypes] or [(key, None)]
        for earlier in filter(None, map(self.implementations.get, slots)):
            if not place.may_replace(earlier.place):
                raise SchemaError(f"{self.schema.full_name} gets a {key.value} twice: at {earlier.place} and {place}")
        self.implementations.update(dict.fromkeys(slots, Implementation(kernel, place)))
        self.publish()


DEFINITIONS: dict[str, Definition] = {}  # by `ns::name.overload`


def implementations_of(
    kernels: Mapping[str, Kernel], place: Place, by_dtype: Mapping[str, Kernel]
) -> dict[Slot, Implementation]:
    slots: dict[Slot, Kernel] = {(_KEYS[key], None): kernel for key, kernel in kernels.items()}
    slots |= {(Key.CPU, dtype): kernel for dtype, kernel in by_dtype.items()}
    return {slot: Implementation(kernel, place) for slot, kernel in slots.items()}


def define_operator(
    schema: FunctionSchema,
    place: Place,
    *,
    pure: bool = False,
    kernels: Mapping[str, Kernel] | None = None,
    by_dtype: Mapping[str, Kernel] | None = None,
    method: bool = False,
) -> None:
    """Add an overload, with any kernels by dispatch key. A `method` can also be called as `x.name(...)`."""
    check_schema(schema)
    if (earlier := DEFINITIONS.get(schema.full_name)) and not place.may_replace(earlier.place):
        hint = f"give one of them an overload name, as in {schema.name}.other(...)"
        raise SchemaError(f"{schema.full_name} is defined twice: at {earlier.place} and at {place}", help=hint)
    Definition(schema, place, pure, implementations_of(kernels or {}, place, by_dtype or {})).publish()
    if method:
        add_method(schema.name)


class UserOperator(Operator):
    """A definition as it stands at one moment. Nothing is imported or generated before the first call."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.schema = definition, definition.schema
        self._kernels = {slot: each.kernel for slot, each in definition.implementations.items()}
        # A kernel may count, print, draw random numbers or keep what it returns, and its schema would not say.
        effects = Effect.ALIASES if definition.pure else Effect.ALIASES | Effect.EXTERNAL
        super().__init__(str(self.schema), lambda *arguments: self._compiled_kernel(*arguments), effects=effects)
        self.traits = Trait.MAY_COPY  # an alias note permits a kernel to return its argument, and does not oblige it
        if all(dtype is None for _, dtype in self._kernels):
            self.address = getattr(self._kernels.get((Key.CPU, None)), "boxed_address", None)
        if (Key.META, None) in self._kernels:
            self.shape_rule = functools.partial(shape_rules.predicted, self.schema, self.on_tensors(Key.META))
        if (Key.COMPOSITE, None) in self._kernels and not any(key is Key.CPU for key, _ in self._kernels):
            self.decomposition = self._decompose
        if formula := FORMULAS.get(self.schema.full_name):
            self.derivative = functools.partial(formula.rule, self.schema)

    def definitions_to_pickle(self) -> object:
        from opscript.ops.library.pickling import Carried

        return Carried(self.name)

    @functools.cached_property
    def eager_kernel(self) -> Function:
        """The kernel, held to the schema."""
        names = [name for key, name in self._kernels if key is Key.CPU]
        held = {name: conformance.held_to(self.schema, self.function(Key.CPU, name)) for name in names}
        if None not in held and (Key.COMPOSITE, None) in self._kernels:
            held[None] = conformance.held_to(self.schema, self.function(Key.COMPOSITE), may_alias=True)
        return held[None] if list(held) == [None] else functools.partial(self._by_dtype, held)

    @functools.cached_property
    def _compiled_kernel(self) -> Function:
        if self.shape_rule is None:
            return self.eager_kernel
        return shape_rules.held_to_rule(self.schema, self.eager_kernel, self.on_tensors(Key.META))

    def function(self, key: Key, dtype: str | None = None) -> Function:
        """The user's function, made to take arrays. Keyword-only arguments go to it by keyword."""
        function = self._imported((key, dtype))
        return function if key is Key.CPU else functools.partial(_call_on_tensors, function)

    def _imported(self, slot: Slot) -> Function:
        kernel = self._kernels[slot]
        return _import_kernel(kernel, slot[0], self.full_name) if isinstance(kernel, str) else kernel

    @property
    def kernel_graph(self) -> Graph | None:
        if any(dtype for _, dtype in self._kernels) or (slot := self.select(())) is None:
            return None
        try:
            function = self._imported(slot)
        except NotImplementedError:  # the call will say so, if it is reached
            return None
        graph, arguments = getattr(function, "graph", None), self.schema.arguments
        if not isinstance(graph, Graph) or len(graph.inputs) != len(arguments):
            return None
        names = inspect.signature(function).parameters
        return graph if all(python_name(a.name) == name for a, name in zip(arguments, names) if a.kwarg_only) else None

    def has(self, key: Key) -> bool:
        return (key, None) in self._kernels

    def select(self, arguments: Sequence[object]) -> Slot | None:
        """Which implementation runs: the dtype of the first tensor decides."""
        slots = [(Key.CPU, _first_dtype(arguments)), (Key.CPU, None), (Key.COMPOSITE, None)]
        return next((slot for slot in slots if slot in self._kernels), None)

    def _by_dtype(self, held: dict[str | None, Function], *arguments: object) -> object:
        dtype = _first_dtype(arguments)
        if (kernel := held.get(dtype) or held.get(None)) is not None:
            return kernel(*arguments)
        if self.definition.implementations.keys() - self._kernels.keys():  # one came after this was compiled
            return UserOperator(self.definition).kernel(*arguments)
        known = f" for {dtype}, only for {', '.join(map(str, held))}" if held else ""
        raise NotImplementedError(f"{self.full_name} has no kernel{known} (it is defined at {self.definition.place})")

    def on_tensors(self, key: Key) -> Function:
        return lambda *arguments: call_by_schema(self.schema, self.function(key), arguments)

    def _decompose(self, *arguments: object) -> object:
        return inlining.inlined(self.schema, self.on_tensors(Key.COMPOSITE), arguments)


def _call_on_tensors(function: Callable[..., object], /, *positional: object, **keywords: object) -> object:
    """Wrapping a list or a dict of arrays copies it, so what the function does to the copy is carried back."""
    given = (*positional, *keywords.values())
    wrapped = wrap(given)
    copies = [
        (original, copy, conformance.snapshot(copy))
        for original, copy in zip(given, wrapped)
        if isinstance(original, list | dict) and copy is not original
    ]
    result = function(*wrapped[: len(positional)], **dict(zip(keywords, wrapped[len(positional) :])))
    for original, copy, before in copies:
        if conformance.has_changed(copy, before):
            refill(original, unwrap(copy, []))
    return unwrap(result, [])


def call_by_schema(schema: FunctionSchema, function: Function, arguments: Sequence[object]) -> object:
    keywords = {python_name(a.name): value for a, value in zip(schema.arguments, arguments) if a.kwarg_only}
    return function(*arguments[: len(arguments) - len(keywords)], **keywords)


def _first_dtype(arguments: Sequence[object]) -> str | None:
    return next((leaf.dtype.name for leaf in leaves(arguments) if isinstance(leaf, np.ndarray)), None)


def _import_kernel(paths: str, key: Key, operator: str) -> Function:
    """The function at a dotted path, or at the first of several: "kernels.add_Scalar or kernels.add"."""
    for path in paths.split(" or "):
        try:
            function: Function = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
        except (ImportError, AttributeError, ValueError) as error:
            cause = error
        else:
            return function
    raise NotImplementedError(f"cannot import {paths}, the {key.value} of {operator}: {cause}") from cause
