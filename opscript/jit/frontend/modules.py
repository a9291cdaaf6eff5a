"""Live modules. Which module is called, and how it was configured, is settled while compiling.

Its tensors, its mode and whatever its methods assign are read from the module itself, which is a constant of the graph.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import field

from opscript.errors import did_you_mean
from opscript.ir import Graph, Kind, Value
from opscript.jit.frontend import (
    callbacks,
    classes,
    constants,
    flow,
    narrowing,
    python_objects,
    sequences,
    torch_names,
    type_annotations,
)
from opscript.jit.frontend.assumptions import Assumptions, Live, Slot, base_class, is_module, named_modules, slot_of
from opscript.jit.frontend.definitions import annotations_of
from opscript.jit.frontend.environment import Path
from opscript.jit.frontend.inference import has_holes, is_container, noted_or, substitute, unify, widen
from opscript.jit.frontend.items import Arguments, Group, Intrinsic, Item, Partial, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.session import Site
from opscript.ops.core.registry import find_operator
from opscript.types import ANY, BOOL, INT, NEVER, NONE, TENSOR, Type, is_assignable, type_of
from opscript.types.containers import leaves, map_leaves

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

SCRIPTS_ITS_BASE = "__scripts_its_base__"  # marks the classes whose methods only stand for those of their base
# The library's own methods that only list what a module holds. They are run while compiling.
_LISTINGS = {"keys", "values", "items", "get_submodule", "get_parameter", "get_buffer"}
_LISTINGS |= {prefix + name for name in ("children", "modules", "parameters", "buffers") for prefix in ("", "named_")}


class Traced:
    """A `forward` that has no source to script, and gives a graph in its place."""

    def compile(self, module: Live, name: str, assumptions: Assumptions) -> tuple[Graph, inspect.Signature]:
        """A new graph for `forward`, or for `__call__`."""
        raise NotImplementedError


def find_member(module: Live, name: str, after: type | None = None) -> tuple[type | None, Any]:
    """The class that provides a member, and the member as it is written there."""
    bases = type(module).__mro__
    candidates = (
        base for base in bases[bases.index(after) + 1 if after else 0 :] if SCRIPTS_ITS_BASE not in vars(base)
    )
    return next(((base, vars(base)[name]) for base in candidates if name in vars(base)), (None, None))


def overloads_of(method: types.FunctionType) -> Sequence[Any]:
    """The signatures that are declared for a method, with `typing.overload` or with torch's own decorator."""
    *_, owner, name = ["", *method.__qualname__.split(".")]
    declared: Any = torch_names.in_torch("_jit_internal._overloaded_methods") or {}
    return typing.get_overloads(method) or declared.get(
        f"__torch__.{method.__module__}.{name}".replace("__main__.", ""), {}
    ).get(owner, ())


def _is_from_library(module: Live, name: str) -> bool:
    provider = find_member(module, name)[0]
    return provider is not None and provider.__module__.partition(".")[0] in torch_names.PACKAGES


def _is_tensor(thing: object) -> bool:
    return hasattr(type(thing), "__dlpack__")


def _is_data(thing: object) -> bool:
    """Whether it is made only of tensors, numbers and strings."""
    return all(_is_tensor(leaf) or isinstance(leaf, int | float | complex | str | None) for leaf in leaves(thing))


def _outline(thing: object) -> object:
    """Data with an empty array for each tensor. A tensor need not be on the CPU until it is used."""
    return map_leaves(lambda leaf: np.empty(0) if _is_tensor(leaf) else leaf, thing)


@record
class LiveModule(Static):
    module: Any = field(eq=id)

    def __str__(self) -> str:
        return type(self.module).__name__

    def python_class(self) -> type:
        return type(self.module)

    def is_true(self) -> bool:
        return bool(self.module)

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return b.call(self.member(b, "__call__"), arguments)

    # Members of the class

    def member(self, b: FunctionBuilder, name: str, after: type | None = None) -> Item:
        module = self.module
        provider, found = find_member(module, name, after)
        if provider is None:
            known = [*dir(type(module)), *vars(module), *module._parameters, *module._buffers, *module._modules]
            raise b.error(f"{self} has no attribute '{name}'", did_you_mean(name, known))
        if name == "__call__" and provider is base_class(module):
            from opscript.jit.frontend import hooks

            return Partial(Intrinsic(hooks.call_with_hooks), (self,))
        if isinstance(found, Traced):
            graph, signature = found.compile(module, name, b.session.assumptions)
            return callbacks.Scripted(types.SimpleNamespace(graph=graph, signature=signature))
        if name in _LISTINGS and _is_from_library(module, name):
            return _ListingMethod(self, name)
        if name == "__class__":
            return python_objects.PythonObject(find_member(module, "__module__")[0])
        if isinstance(found, types.FunctionType) and callbacks.marked(found):
            return callbacks.LeftToPython(types.MethodType(found, module))
        if isinstance(found, functools.cached_property):  # its value is one of the module's attributes from now on
            getattr(module, name)
            return self.attribute(b, name)
        if isinstance(found, types.FunctionType) and overloads_of(found):  # its own annotations speak for only one
            definition = b.session.definition(found, provider)
            b.session.annotations |= {(definition, each, False): None for each in definition.signature.parameters}
        if _is_parametrisation(provider, name):
            return Partial(Intrinsic(_parametrised), (self,))
        return classes.member(b, provider, name, self)

    # Attributes of the instance

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        slot, assumptions = Slot(self.module, name), b.session.assumptions
        if type(slot.value) is torch_names.in_torch("jit.Attribute"):  # it only stands for its value until scripting
            slot.table[name] = slot.value.value
        if name in (self.module._modules.get("parametrizations") or ()):
            return b.call(
                sequences.subscript(b, self.attribute(b, "parametrizations"), b.constant(name)), Arguments([])
            )
        if self._is_assigned(b, name):
            return self._read(b, slot, self._type(b, slot))
        if not slot.exists or isinstance(find_member(self.module, name)[1], property):
            assumptions.fix(slot)
            return self.member(b, name)
        value = slot.value
        if _is_tensor(value) and hasattr(value, "materialize"):
            raise b.error(f"'{name}' of {self} has no shape yet", "call a lazy module once before you script it")
        if name == "training":
            return self._read(b, slot, BOOL)
        if _is_data(value) and (any(map(_is_tensor, leaves(value))) or type(value) in (list, dict)):
            assumptions.present.add(slot)
            return self._read(b, slot, self._type(b, slot))
        if slot in assumptions.varying and isinstance(value, int | float):
            assumptions.present.add(slot)
            return self._read(b, slot, type_of(value))
        assumptions.fix(slot)
        if type(value) is float and not self._is_final(name):  # so that it can still be assigned after saving
            return self._read(b, slot, type_of(value))
        if not isinstance(value, list | dict):
            return python_objects.lift(b, value, name)
        assumptions.fix_contents(value)
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return Group(tuple(python_objects.lift(b, item) for item in value.values()), tuple(value))
        return python_objects.lift(b, value, name)

    def has_attribute(self, b: FunctionBuilder, name: str) -> Value:
        slot = Slot(self.module, name)
        if self._is_assigned(b, name) and not slot.exists:  # None stands for its absence
            return narrowing.is_none(b, b.value(self.attribute(b, name)), negated=True)
        if not slot.exists:
            b.session.assumptions.fix(slot)
        elif not self._is_assigned(b, name):
            b.session.assumptions.present.add(slot)
        return b.constant(slot.exists or find_member(self.module, name)[0] is not None)

    def set_attribute(self, b: FunctionBuilder, name: str, item: Item) -> None:
        slot, (provider, found) = Slot(self.module, name), find_member(self.module, name)
        if isinstance(found, property) and found.fset:
            b.call(python_objects.function_of(b, found.fset, provider), Arguments([self, item]))
            return
        if isinstance(found, property) or self._is_final(name) or is_module(slot.value) or isinstance(item, LiveModule):
            raise b.unsupported(f"a script cannot assign the attribute '{name}' of {self}")
        value = b.value(item, self._declared(b, name))
        if _is_written_in_place(value, slot):  # as in `self.total += x`
            return
        b.session.note(self._key("assigned", name), True)
        if not is_assignable(value.type, type_ := self._type(b, slot)) and not widen(b.session, value, type_):
            b.session.note(self._key("type", name), unify([type_, value.type]), b.span)
        b.add(Kind.SET_ATTR, [b.constant(self.module, ANY), value], name=name)
        b.forget(name)
        b.record(self._path(b, name), value)

    def _key(self, what: str, name: str) -> tuple[str, type, str]:
        """What is learnt of one instance holds for its class, so that a deep model takes no more passes."""
        return what, type(self.module), name

    def _is_assigned(self, b: FunctionBuilder, name: str) -> bool:
        return self._key("assigned", name) in b.session.notes

    def _is_final(self, name: str) -> bool:
        annotations = (annotations_of(base).get(name) for base in type(self.module).__mro__)
        is_annotated = any(typing.Final in (each, typing.get_origin(each)) for each in annotations)
        return is_annotated or name in getattr(self.module, "__constants__", ())

    def _declared(self, b: FunctionBuilder, name: str) -> Type | None:
        return type_annotations.field_types(b.session, type(self.module)).get(name)

    def _type(self, b: FunctionBuilder, slot: Slot) -> Type:
        """That of its present value, widened by all that scripts put in it."""
        if _is_tensor(slot.value) and not self._is_assigned(b, slot.name):
            return TENSOR
        found = python_objects.type_of_data(b, _outline(slot.value))
        declared, noted = self._declared(b, slot.name), b.session.notes.get(self._key("type", slot.name))
        if declared is not None and has_holes(found):
            found = declared
        return found if noted is None else noted_or(noted, found) if is_container(noted) else unify([noted, found])

    def _path(self, b: FunctionBuilder, name: str) -> Path:
        return Path(b.session.anchors.setdefault(id(self.module), Value(NONE)), name)

    def _read(self, b: FunctionBuilder, slot: Slot, type_: Type) -> Value:
        loaded = b.emit(Kind.GET_ATTR, [b.constant(self.module, ANY)], type_, name=slot.name)
        if is_container(type_):
            session, key = b.session, self._key("type", slot.name)
            session.sites[loaded] = Site(key)
            if has_holes(type_):
                session.at_end.append(lambda: session.note(key, substitute(type_, {NEVER: ANY})))
        return b.recall(self._path(b, slot.name), loaded)

    # Containers

    def elements(self, b: FunctionBuilder) -> list[Item] | None:
        if _is_from_library(self.module, "__iter__") or _is_from_library(self.module, "__getitem__"):
            return [self.item_for(b, each) for each in self.module]
        return None

    def subscript(self, b: FunctionBuilder, index: Item) -> Item:
        if not _is_from_library(self.module, "__getitem__"):
            return b.call(self.member(b, "__getitem__"), Arguments([index]))
        if (key := constants.evaluated(index)) is constants.UNKNOWN:
            constants.unroll_loops_behind(b, index)
            return self._chosen_at_run_time(b, b.value(index))
        # A slice is a new module, which has to be the same one in every pass.
        if (name := (id(self.module), repr(key))) not in b.session.slices:
            try:
                b.session.slices[name] = self.module[key]
            except (LookupError, AttributeError, TypeError) as error:
                raise b.error(f"{self} has no item {key!r}: {error}") from None
        return self.item_for(b, b.session.slices[name])

    def _chosen_at_run_time(self, b: FunctionBuilder, index: Value) -> Item:
        items, has_keys = self.elements(b) or [], hasattr(self.module, "keys")
        options = [self.subscript(b, key) for key in items] if has_keys else items
        positions = dict(zip(self.module, range(len(items)))) if has_keys else tuple(range(len(items)))
        position = b.refine(sequences.subscript(b, b.constant(positions), index), INT)  # type: ignore[arg-type]
        if statics := tuple(each for each in options if isinstance(each, Static)):
            return flow.Choice(position, statics)
        return sequences.subscript(b, b.make_list(list(map(b.value, options))), position)

    def item_for(self, b: FunctionBuilder, thing: object) -> Item:
        """Something that the module has handed out while compiling, as a script sees it."""
        for registry in ("_modules", "_parameters"):
            b.session.assumptions.fix_contents(b.session.assumptions.fix(Slot(self.module, registry)))
        if isinstance(thing, Iterator | KeysView | ValuesView | ItemsView):
            return Listed(self, tuple(thing))
        if isinstance(thing, list | tuple):
            return sequences.tuple_of_items(b, [self.item_for(b, each) for each in thing])
        if _is_tensor(thing):
            slot = next(slot for slot in _tensor_slots(self.module) if slot.value is thing)
            return LiveModule(slot.module).attribute(b, slot.name)
        return python_objects.lift(b, thing)


def is_live(item: Item) -> bool:
    return any(map(is_live, item.options)) if isinstance(item, flow.Choice) else isinstance(item, LiveModule)


def _tensor_slots(root: Live) -> Iterator[Slot]:
    for _, module in named_modules(root):
        yield from (Slot(module, name) for name in (*module._parameters, *module._buffers, *vars(module)))


def _is_written_in_place(value: Value, slot: Slot) -> bool:
    """Whether it is the very object that the attribute holds."""
    if (node := value.node) is None or not node.is_operator or not find_operator(node.kind, node.overload).is_in_place:
        return False
    read = node.inputs[0].node
    return read is not None and not node.inputs[0].name and slot_of(read) == slot


@record
class Listed(Static):
    """The result of `parameters()` and the like. A tensor in it is read only if it is used."""

    owner: LiveModule
    things: tuple[object, ...] = field(eq=lambda things: tuple(map(id, leaves(things))))

    def elements(self, b: FunctionBuilder) -> list[Item]:
        return [self.owner.item_for(b, each) for each in self.things]

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        return b.make_tuple(list(map(b.value, self.elements(b))))


@record
class _ListingMethod(Static):
    owner: LiveModule
    name: str

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        positional = list(map(constants.evaluated, arguments.positional))
        keywords = {name: constants.evaluated(item) for name, item in arguments.keywords.items()}
        if constants.UNKNOWN in (*positional, *keywords.values()):
            raise b.unsupported(f"'{self.name}' takes only constants in a script")
        for _, module in named_modules(self.owner.module):
            b.session.assumptions.fix_contents(module._modules)
        return self.owner.item_for(b, getattr(self.owner.module, self.name)(*positional, **keywords))


def _is_parametrisation(provider: type, name: str) -> bool:
    """torch's own `forward` for these refuses to be scripted."""
    return name == "forward" and (provider.__module__, provider.__name__) == _PARAMETRISATIONS


_PARAMETRISATIONS = ("torch.nn.utils.parametrize", "ParametrizationList")


def _parametrised(b: FunctionBuilder, arguments: Arguments) -> Item:
    (chain,) = arguments.positional
    assert isinstance(chain, LiveModule)
    names = ["original"] if chain.module.is_tensor else [f"original{i}" for i in range(chain.module.ntensors)]
    tensors = [chain.attribute(b, name) for name in names]
    for step in chain.elements(b) or ():
        tensors = [b.call(step, Arguments(tensors))]
    return tensors[0]
