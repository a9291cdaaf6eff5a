"""Functions that a script calls without compiling them: those already scripted, and those left to Python."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol, cast

from attrs import field

from opscript.cuda.arrays import as_if_on_the_host, map_tensors
from opscript.errors import SchemaError, ScriptError
from opscript.ir import Graph, Kind, Value
from opscript.jit.frontend import arrays, functions, python_objects, sequences, type_annotations
from opscript.jit.frontend.definitions import annotations_of, resolver, signature_of
from opscript.jit.frontend.inference import substitute
from opscript.jit.frontend.items import Arguments, Item, Spread, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.session import ANYTHING
from opscript.ops.eager.frameworks import Framework, framework_of
from opscript.ops.eager.tensor import wrap as wrap_tensors
from opscript.schema import NoMatch, match, parse_schema
from opscript.types import (
    ANY,
    BOOL,
    DTYPE,
    GENERATOR,
    LAYOUT,
    MEMORY_FORMAT,
    NDARRAY,
    NONE,
    TENSOR,
    TupleType,
    Type,
    contains,
    contains_ndarray,
    contains_tensor,
    optional,
    type_of,
)
from opscript.types.checking import has_type

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

MARK = "__opscript_mark__"  # "ignore" or "unused"


class Compiled(Protocol):
    """A function that is already scripted or loaded."""

    graph: Graph
    signature: inspect.Signature


def marked(function: object) -> str | None:
    """How opscript's or torch's decorator has marked a function."""
    by_torch = str(getattr(function, "_torchscript_modifier", "")).partition(" ")[0]
    return getattr(function, MARK, by_torch if by_torch in ("ignore", "unused") else None)


def static_for(function: object) -> Static | None:
    if hasattr(function, "for_types") or (hasattr(function, "graph") and hasattr(function, "signature")):
        return Scripted(cast(Compiled, function))
    return LeftToPython(function) if callable(function) and marked(function) else None


def _bind(b: FunctionBuilder, name: str, signature: inspect.Signature, arguments: Arguments) -> inspect.BoundArguments:
    positional = arguments.positional
    if any(isinstance(item, Spread) for item in positional):
        free = [each for each in signature.parameters.values() if each.name not in arguments.keywords]
        if any(each.default is not each.empty or each.kind is each.VAR_POSITIONAL for each in free):
            raise b.error(f"cannot tell which parameters of '{name}' a starred list fills", "unpack it first")
        positional = sequences.spread_over(b, positional, len(free))
    try:
        return signature.bind(*positional, **arguments.keywords)
    except TypeError as error:
        raise b.error(f"'{name}' cannot take these arguments: {error}") from None


@record
class Scripted(Static):
    function: Compiled = field(eq=id)

    def __str__(self) -> str:
        return f"'{getattr(self.function, '__name__', None) or self.function.graph.name}'"

    def _graph_for(self, given: Mapping[str, object]) -> Graph:
        """An unannotated parameter takes the type of its argument."""
        function: Any = self.function
        if not hasattr(function, "for_types"):
            return self.function.graph
        changes: dict[Type, Type] = {} if function.means_arrays else {NDARRAY: TENSOR}
        values = {name: item for name in function.open_names if isinstance(item := given.get(name), Value)}
        chosen: Compiled = function.for_types({name: substitute(each.type, changes) for name, each in values.items()})
        return chosen.graph

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        signature = self.function.signature
        given, values = _bind(b, str(self).strip("'"), signature, arguments).arguments, []
        graph = self._graph_for(given)
        for (name, parameter), declared in zip(signature.parameters.items(), graph.inputs):
            if parameter.kind is parameter.VAR_POSITIONAL:
                item: Item = b.make_tuple([b.value(each) for each in given.get(name, ())])
            else:
                item = given.get(name) or python_objects.lift(b, parameter.default)
            if isinstance(item, Value) and arrays.is_array(item) and not contains_tensor(declared.type):
                item = arrays.converted(b, item, [declared.type]) or item
            values.append(b.coerce(item, declared.type, f"the argument '{name}' of {self}"))
        b.forget(ANYTHING)
        outputs = b.add(Kind.CALL_FUNCTION, values, graph.result_types(), callee=graph).outputs
        b.session.sources.update((output, []) for output in outputs)
        result = outputs[0] if len(outputs) == 1 else b.make_tuple(outputs)
        passed = [item for item in given.values() if isinstance(item, Value)]
        return arrays.as_arrays(b, result) if arrays.gives_arrays(graph.name, passed) else result


@record
class LeftToPython(Static):
    function: Callable[..., object] = field(eq=id)

    def __str__(self) -> str:
        return f"'{self.function.__name__}'"

    def _constant_result(self, b: FunctionBuilder) -> Value | None:
        """Libraries mark questions such as `is_compiling()` as unused. In a script those have a fixed answer."""
        try:
            instance = functions.entry(b.session, b.session.definition(cast(FunctionType, self.function)))
        except ScriptError:
            return None
        is_fixed = len(instance.returned) == 1 and all(node.kind == Kind.CONSTANT for node in instance.graph.body)
        return b.constant(instance.returned[0].constant) if is_fixed and instance.result is BOOL else None

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        function = self.function
        if marked(function) == "unused":
            if not arguments.positional and not arguments.keywords and (answer := self._constant_result(b)):
                return answer
            b.fail(RuntimeError, f"{self} is marked as unused, and cannot be called from a script")
        signature = signature_of(function)
        bound = _bind(b, function.__name__, signature, arguments)
        result = type_annotations.type_with(b, resolver(inspect.unwrap(function)), signature.return_annotation)
        callback = b.constant(Callback(function, result), ANY)
        values = [b.value(item) for item in (*bound.args, *bound.kwargs.values())]
        b.forget(ANYTHING)
        return b.emit("py::call", [callback, b.constant(tuple(bound.kwargs)), *values], result or TENSOR)


@record
class TorchOperator(Static):
    """An operator that only the loaded torch has, such as one from an extension. torch runs it."""

    packet: Any = field(eq=id)

    def __str__(self) -> str:
        return f"torch.ops.{self.packet}"

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        values = [b.value(item) for item in (*arguments.positional, *arguments.keywords.values())]
        types, split = [value.type for value in values], len(arguments.positional)
        try:
            schemas = [parse_schema(str(getattr(self.packet, name)._schema)) for name in self.packet.overloads()]
            found = match(schemas, types[:split], list(zip(arguments.keywords, types[split:])))
        except (SchemaError, NoMatch) as error:
            raise b.unsupported(str(error)) from None
        if any(contains(type_, lambda part: part in (DTYPE, LAYOUT, MEMORY_FORMAT, GENERATOR)) for type_ in types):
            raise b.unsupported(f"a script can pass only tensors and Python's own values to {self}")
        result = TupleType(found.returns) if len(found.returns) > 1 else found.result
        callback = b.constant(_TorchCallback(self.packet, result), ANY)
        b.forget(ANYTHING)
        return b.emit("py::call", [callback, b.constant(tuple(arguments.keywords)), *values], result)


@record
class Logs(Static):
    """A method of a logger."""

    method: Callable[..., None]

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        values = map(b.value, [*arguments.positional, *arguments.keywords.values()])
        return b.emit("py::call", [b.constant(self.method, ANY), b.constant(tuple(arguments.keywords)), *values], NONE)


@record
class Callback:
    """Calls plain Python, with tensors of the kind that it was written for, and checks what comes back."""

    function: Callable[..., object]
    result: Type | None

    def __call__(self, *positional: object, **keywords: object) -> object:
        given, framework = [*positional, *keywords.values()], self._framework()
        wrap = framework.wrapper() if framework else (lambda array: array) if self._takes_arrays() else wrap_tensors
        passed = [map_tensors(wrap, value) for value in given]
        run = functools.partial(
            self.function, *passed[: len(positional)], **dict(zip(keywords, passed[len(positional) :]))
        )
        try:
            result = framework.call_back(run, self.function.__name__) if framework else run()
        finally:
            for original, copy in zip(given, passed):
                if copy is not original and isinstance(original, list | dict):
                    original.clear()
                    (original.extend if isinstance(original, list) else original.update)(python_objects.as_data(copy))
        result = result if self.result and contains_ndarray(self.result) else python_objects.as_data(result)
        if not has_type(as_if_on_the_host(result), self.result or optional(TENSOR)):
            message = f"'{self.function.__name__}' returned {type_of(result)}, but is declared to return"
            raise TypeError(f"{message} {self.result or 'a Tensor, since it has no annotation'}")
        return result

    def _takes_arrays(self) -> bool:
        return "ndarray" in str(annotations_of(inspect.unwrap(self.function))).lower()

    def _framework(self) -> Framework | None:
        if owners := framework_of(getattr(self.function, "__self__", None)):
            return owners
        torch, names = sys.modules.get("torch"), inspect.unwrap(self.function).__globals__
        uses_torch = torch is not None and any(each is torch or each is torch.Tensor for each in names.values())
        return framework_of(torch.float32) if torch and uses_torch and not self._takes_arrays() else None


class _TorchCallback(Callback):
    def _framework(self) -> Framework | None:
        return framework_of(sys.modules["torch"].float32)
