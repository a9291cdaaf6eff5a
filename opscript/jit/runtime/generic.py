"""A scripted function that has a graph for each combination of types that its unannotated parameters are given."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np

from opscript import types
from opscript.cuda.arrays import CudaArray
from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.retargetable import FUNCTIONS, Function
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.types import DTYPE, NDARRAY, SCALAR, TENSOR, GenericType, TupleType, Type, dtypes
from opscript.types.checking import LEAF_CLASSES

if TYPE_CHECKING:
    from opscript.jit.runtime.devices import MakeRunner
    from opscript.jit.runtime.foreign import ForeignCalls
    from opscript.jit.runtime.native import Profile
    from opscript.jit.runtime.native.declared import Declaration

Found = Mapping[str, Type | Function | None]  # None stands for a value of no type that scripts have
Compile = Callable[[Mapping[str, Type | Function]], Graph]

_CONTAINERS = (tuple, list, dict, set, frozenset)


class GenericFunction(ScriptFunction):
    """Its own graph is that of its first call, and until then a guess. One that was loaded can compile no more."""

    open_names: tuple[str, ...]
    means_arrays: bool
    variants: dict[Hashable, ScriptFunction]
    _compile: Compile | None
    _refusal: ScriptError | None  # of the guess
    _guess: Graph | None
    _routes: dict[Hashable, ScriptFunction]

    @classmethod
    def of(
        cls,
        plain: ScriptFunction,
        open_names: Sequence[str],
        means_arrays: bool,
        compile: Compile | None = None,
        refusal: ScriptError | None = None,
    ) -> GenericFunction:
        """With a `refusal`, the graph of `plain` is only a placeholder."""
        self = cls(plain.graph, plain.signature, plain.backend, vars(plain).get("__wrapped__"))
        assert isinstance(self, GenericFunction)
        self.open_names, self.means_arrays, self._compile, self._refusal = (
            tuple(open_names),
            means_arrays,
            compile,
            refusal,
        )
        self.variants, self._routes, self._guess = {}, {}, None if refusal else plain.graph
        if refusal:
            del self.graph
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "graph":
                raise self._refusal
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __repr__(self) -> str:
        return super().__repr__() if "graph" in vars(self) else f"<scripted function {self.__name__}{self.signature}>"

    def with_backend(self, backend: str) -> GenericFunction:
        plain = ScriptFunction(
            self._guess or Graph(name=self.__name__), self.signature, backend, vars(self).get("__wrapped__")
        )
        made = self.of(plain, self.open_names, self.means_arrays, self._compile, self._refusal)
        made.variants = {
            key: ScriptFunction(each.graph, self.signature, backend) for key, each in self.variants.items()
        }
        return made

    def for_types(self, found: Found) -> ScriptFunction:
        """The function for arguments of these types. An argument that is itself a function is compiled in."""
        guessed = (
            dict(zip(self.signature.parameters, (value.type for value in self._guess.inputs))) if self._guess else {}
        )
        given = {
            name: type_
            for name, type_ in found.items()
            if type_ is not None and not (name in guessed and _suits(type_, guessed[name]))
        }
        if self._compile is None:
            return next((each for each in (self, *self.variants.values()) if self._takes(each, found)), self)
        key = tuple(given.items())
        with self._lock:
            if key not in self.variants:
                graph = self._guess if self._guess and not given else self._compile(given)
                self.variants[key] = ScriptFunction(graph, self.signature, self.backend)
        variant = self.variants[key]
        return self if variant.graph is vars(self).get("graph") else variant

    def _takes(self, function: ScriptFunction, found: Found) -> bool:
        declared = dict(zip(self.signature.parameters, (value.type for value in function.graph.inputs)))
        return all(type_ is None or _suits(type_, declared[name]) for name, type_ in found.items())

    def graphs_to_save(self) -> list[Graph]:
        """Those besides its own. A file cannot compile, so it gets one whose ndarrays may also be numbers."""
        if self._compile is not None and self._guess is not None:
            self.for_types({})
            declared = zip(self.signature.parameters, self._guess.inputs)
            loose = [name for name, value in declared if name in self.open_names and value.type == NDARRAY]
            with contextlib.suppress(ScriptError):  # it needs arrays
                self.for_types(dict.fromkeys(loose, types.join(NDARRAY, SCALAR)))
        graphs = (each.graph for each in self.variants.values())
        return [graph for graph in graphs if graph is not self.graph and not self._has_functions(graph)]

    def _has_functions(self, graph: Graph) -> bool:
        declared = zip(self.signature.parameters, graph.inputs)
        return any(name in self.open_names and value.type is types.ANY for name, value in declared)

    def _for_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ScriptFunction:
        key = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        if (function := self._routes.get(key)) is not None:
            return function
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            if "graph" in vars(self):
                return self  # it says what is wrong in Python's own words
            raise TypeError(f"{self.__name__}(): {error}") from None
        bound.apply_defaults()
        values = {name: bound.arguments[name] for name in self.open_names}
        found = {
            name: each if isinstance(each, FUNCTIONS) else type_of_argument(each, self.means_arrays)
            for name, each in values.items()
        }
        function = self.for_types(found)
        if not any(isinstance(value, (*_CONTAINERS, *FUNCTIONS, type)) for value in values.values()):
            self._routes[key] = function
        return function

    def _first_call(self, /, *args: object, **kwargs: object) -> object:
        chosen = self._adopt(args, kwargs)
        return super()._first_call(*args, **kwargs) if "graph" in vars(self) else chosen(*args, **kwargs)

    def _adopt(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ScriptFunction:
        """The function for a call. If that is the first, its graph becomes our own."""
        with self._lock:
            chosen = self._for_call(args, kwargs)
            # Native code tells no tensor from an ndarray, so the graph that calls go to first must not confuse them.
            is_confusable = self.means_arrays and any(_holds_tensors(value.type) for value in chosen.graph.inputs)
            is_first = chosen is not self and self._adapter is None and self._compile is not None
            if is_first and not is_confusable and not self._has_functions(chosen.graph):
                self.graph, self._routes = chosen.graph, {}
        return chosen

    def _adapt(self, run: Function, make_runner: MakeRunner) -> tuple[Function, ForeignCalls]:
        adapter, foreign = super()._adapt(run, make_runner)

        def route(*args: object, **kwargs: object) -> object:
            chosen = self._for_call(args, kwargs)
            return (adapter if chosen is self else chosen)(*args, **kwargs)

        return hide_from_tracers(route), foreign

    def explain(self, /, *args: object, **kwargs: object) -> str:
        chosen = self._for_call(args, kwargs)
        return super().explain(*args, **kwargs) if chosen is self else chosen.explain(*args, **kwargs)

    def prepare_for(self, declared: Declaration, /, *args: object, **kwargs: object) -> None:
        self._adopt(args, kwargs)
        chosen = self._for_call(args, kwargs)
        ScriptFunction.prepare_for(chosen, declared, *args, **kwargs)

    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        chosen = self._for_call(args, kwargs)
        return super().profile(*args, **kwargs) if chosen is self else chosen.profile(*args, **kwargs)


def type_of_argument(value: object, means_arrays: bool) -> Type | None:
    if type(value) in LEAF_CLASSES or isinstance(value, np.dtype | Enum):
        return types.type_of(value)
    if isinstance(value, np.ndarray | np.generic):
        return NDARRAY if means_arrays else TENSOR if isinstance(value, np.ndarray) else None
    if isinstance(value, tuple):
        items = [type_of_argument(item, means_arrays) or TENSOR for item in value]
        shape = types.type_of(tuple.__new__(type(value), [None] * len(value)))
        return shape.map(lambda _: items.pop(0)) if isinstance(shape, TupleType) else None
    if isinstance(value, dict):
        return types.dict_of(_type_of_items(value, means_arrays), _type_of_items(value.values(), means_arrays))
    if isinstance(value, list | set | frozenset):
        return GenericType("List" if isinstance(value, list) else "Set", (_type_of_items(value, means_arrays),))
    if isinstance(value, type):
        return DTYPE if issubclass(value, np.generic) or (means_arrays and value in dtypes.OF_NUMBER) else None
    if hasattr(type(value), "__dlpack__") or isinstance(value, CudaArray):
        return TENSOR
    return types.GENERATOR if isinstance(value, np.random.Generator) else None


def _type_of_items(items: Iterable[object], means_arrays: bool) -> Type:
    examples = {id(item) if isinstance(item, _CONTAINERS) else type(item): item for item in items}
    return types.join(*{type_of_argument(item, means_arrays) or TENSOR for item in examples.values()})


def _holds_tensors(type_: Type) -> bool:
    return types.contains(type_, lambda part: part == TENSOR)


def _suits(found: Type | Function, declared: Type) -> bool:
    """Whether a value can go in as it is. An empty container suits any of its kind."""
    if isinstance(found, GenericType) and types.NEVER in found.arguments:
        return any(isinstance(each, GenericType) and each.name == found.name for each in types.members(declared))
    return isinstance(found, Type) and types.is_assignable(found, declared)
