"""The types, classes and objects of a TorchScript archive."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from opscript import types
from opscript.errors import FormatError
from opscript.formats.pickles import PickledEnum, PickledObject
from opscript.jit.loading import classes
from opscript.jit.loading.torchscript.archive import ClassSource, FunctionSource, TorchScriptArchive
from opscript.jit.loading.torchscript.packed import PACKED_CLASSES
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import Compiled, Module, ScriptObject, complete_class, declare_class
from opscript.jit.runtime.function import ScriptFunction
from opscript.types import ClassType, GenericType, TupleType, Type

# Only `isinstance` names these.
ANY_CONTAINERS: dict[str, Type] = {
    "list": types.list_of(types.ANY),
    "tuple": types.tuple_of(types.ANY),
    "dict": types.dict_of(types.ANY, types.ANY),
}
_SIMPLE_TYPES: dict[str, Type] = {
    "Tensor": types.TENSOR,
    "int": types.INT,
    "float": types.FLOAT,
    "complex": types.COMPLEX,
    "bool": types.BOOL,
    "str": types.STR,
    "number": types.SCALAR,
    "Scalar": types.SCALAR,
    "None": types.NONE,
    "NoneType": types.NONE,
    "Device": types.DEVICE,
    "Generator": types.GENERATOR,
    "torch.Generator": types.GENERATOR,
    "Any": types.ANY,
    **ANY_CONTAINERS,
}
_TYPE_CONSTRUCTORS: dict[str, Callable[..., Type]] = {
    "List": types.list_of,
    "Dict": types.dict_of,
    "Optional": types.optional,
    "Union": types.join,
    "Tuple": lambda *items: TupleType(items),
    "Future": lambda result: result,  # forked work runs at once
    "Await": lambda result: result,
}
NAMED_NUMBERS = {"inf": float("inf"), "nan": float("nan"), "infj": complex("infj"), "nanj": complex("nanj")}


def dotted_name(tree: ast.AST) -> str:
    """`a.b.c` as text; "" for any other expression."""
    parts = []
    while isinstance(tree, ast.Attribute):
        parts.append(tree.attr)
        tree = tree.value
    return ".".join([tree.id, *parts[::-1]]) if isinstance(tree, ast.Name) else ""


def _python_name(name: str) -> str:
    """Where the class `__torch__.a.b.C` came from: `a.b:C`."""
    module, _, short = re.sub(r"^__torch__|\.___torch_mangle_\d+", "", name).rpartition(".")
    return f"{module.lstrip('.') or '__main__'}:{short}"


class Definitions:
    """Makes each class when it is first named. `compile` turns the source of a function into a graph."""

    def __init__(self, archive: TorchScriptArchive, model: Model, compile: Callable[[FunctionSource], Compiled]):
        self.archive, self.model, self._compile = archive, model, compile
        self._types: dict[str, Type] = {}
        self._built: dict[object, tuple[object, object]] = {}

    @functools.cached_property
    def constants(self) -> tuple[object, ...]:
        return tuple(self.build(each, types.ANY) for each in self.archive.constants)

    def type_of(self, tree: ast.expr) -> Type:
        """The type that an annotation spells."""
        if isinstance(tree, ast.Subscript):
            inner = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
            construct = _TYPE_CONSTRUCTORS.get(dotted_name(tree.value))
            return construct(*map(self.type_of, inner)) if construct else types.ANY
        return self.type_named(dotted_name(tree) or ast.unparse(tree))

    def type_named(self, name: str) -> Type:
        if name in _SIMPLE_TYPES:
            return _SIMPLE_TYPES[name]
        if name in PACKED_CLASSES:
            return PACKED_CLASSES[name].type
        if name.startswith("__torch__.torch.classes.") or not name.startswith("__torch__."):
            return types.ANY  # a C++ class, a stream or the like: only operators that are missing could make one
        if name not in self._types:
            self._define(self.class_source(name))
        return self._types[name]

    def classes(self) -> list[type]:
        """Those that have been made so far."""
        return [each.cls for each in self._types.values() if isinstance(each, ClassType) and each.cls]

    def class_source(self, name: str) -> ClassSource:
        if not isinstance(source := self.archive.definitions.get(name), ClassSource):
            raise FormatError(f"the archive uses the class {name[:200]}, which its code does not define")
        return source

    def class_named(self, name: str) -> Any:
        type_ = self.type_named(name)
        if not isinstance(type_, ClassType):
            raise FormatError(f"the archive uses {name[:200]} as a class, and it is none")
        return type_.cls

    def _define(self, source: ClassSource) -> None:
        name = source.name
        if source.base == "NamedTuple":
            items = tuple(map(self.type_of, source.attributes.values()))
            self._types[name] = TupleType(items, tuple(source.attributes))
        elif source.base == "Enum":
            members = tuple((key, self.literal(value)) for key, value in source.assigned.items())
            self._types[name] = types.class_type(classes.enumeration(_python_name(name), "Enum", members))
        elif source.base.endswith("Interface"):
            interface = classes.Interface(name.rpartition(".")[2], (), {"implementations": []})
            self._types[name] = ClassType(name, interface)
            interface.implementations += map(self.class_named, self.implementations(source))
        else:
            cls = declare_class(name, self.model, Module if source.base == "Module" else ScriptObject)
            self._types[name] = cls.__layout__.type
            self._fill(cls, source)

    def implementations(self, interface: ClassSource) -> list[str]:
        """The classes that have every method of an interface, with the same parameters."""

        def shape(method: FunctionSource) -> list[str]:
            return [parameter.arg for parameter in method.tree.args.args[1:]]

        return [
            name
            for name, other in self.archive.definitions.items()
            if isinstance(other, ClassSource) and other.base in ("Module", "")
            if all(
                key in other.methods and shape(other.methods[key]) == shape(m) for key, m in interface.methods.items()
            )
        ]

    def _fill(self, cls: type[ScriptObject], source: ClassSource) -> None:
        def listed(key: str) -> list[str]:
            return list(map(str, self.literal(source.assigned[key]))) if key in source.assigned else []

        layout = cls.__layout__
        layout.attributes = {name: self.type_of(tree) for name, tree in source.attributes.items()}
        layout.parameters, layout.buffers = listed("__parameters__"), listed("__buffers__")
        layout.pre_hooks, layout.hooks = listed("__forward_pre_hooks__"), listed("__forward_hooks__")
        layout.constants = {name: self.literal(value) for name, (_, value) in source.constants.items()}
        layout.methods = {name: functools.partial(self._compile, method) for name, method in source.methods.items()}
        if "forward__0" in layout.methods:  # the first overload of an RNN's forward is the one that takes a tensor
            layout.methods.setdefault("forward", layout.methods["forward__0"])
        complete_class(cls)

    def literal(self, tree: ast.expr) -> Any:
        """The value of a default or a constant."""
        match tree:
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(tree, ast.Tuple) else list)(map(self.literal, items))
            case ast.Dict(keys, values):
                return {self.literal(key): self.literal(value) for key, value in zip(keys, values) if key}
            case ast.UnaryOp(ast.USub(), operand):
                return -self.literal(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
                return complex(self.literal(left)) + complex(self.literal(right)) * (1, -1)[isinstance(sign, ast.Sub)]
            case ast.Call(ast.Name("annotate"), [_, value]):
                return self.literal(value)
            case ast.Call(function) if dotted_name(function) == "torch.device":
                return "cpu"
            case ast.Call(function, items):
                return self.build(tuple(map(self.literal, items)), self.type_of(function))
            case ast.Constant(value):
                return value
        return self.named_constant(dotted_name(tree))

    def named_constant(self, name: str) -> object:
        """`inf`, `CONSTANTS.c0` or a member of an enum. Raises KeyError for any other name."""
        owner, _, last = name.rpartition(".")
        if owner == "CONSTANTS":
            return self.constants[int(last.removeprefix("c"))]
        if getattr(self.archive.definitions.get(owner), "base", None) == "Enum":
            return self.class_named(owner)[last]
        return NAMED_NUMBERS[name]

    def build_root(self, pickled: PickledObject) -> ScriptObject:
        root = self._object(pickled)
        self._built.clear()  # or it would keep each weight after the model has replaced it
        return root

    def build(self, pickled: object, type_: Type) -> object:
        """A pickled value as the code will see it. Only its declared type tells a NamedTuple from a tuple."""
        if isinstance(pickled, PickledEnum):
            return classes.member(self.class_named(pickled.class_name), pickled.value)
        if not isinstance(pickled, PickledObject | tuple | list | dict):
            return pickled
        key = id(pickled) if isinstance(pickled, PickledObject) else (id(pickled), type_)
        if key not in self._built:
            if not isinstance(pickled, PickledObject):
                made = self._container(pickled, type_)
            elif pickled.class_name in PACKED_CLASSES:
                made = PACKED_CLASSES[pickled.class_name].from_state(pickled.state)
            else:
                made = self._object(pickled)
            self._built[key] = pickled, made  # holding the original keeps its id from being used again
        return self._built[key][1]

    def _container(self, pickled: Any, type_: Type) -> object:
        kind = TupleType if isinstance(pickled, tuple) else GenericType
        option = next((each for each in types.members(type_) if isinstance(each, kind)), types.ANY)
        if isinstance(option, TupleType) and len(option.items) == len(pickled):
            return tuple.__new__(types.tuple_class(option), map(self.build, pickled, option.items))
        item_type = option.children[-1] if option.children else types.ANY
        if isinstance(pickled, dict):
            return {self.build(key, types.ANY): self.build(item, item_type) for key, item in pickled.items()}
        return type(pickled)(self.build(item, item_type) for item in pickled)

    def _object(self, pickled: PickledObject) -> ScriptObject:
        cls = self.class_named(pickled.class_name)
        instance: ScriptObject = object.__new__(cls)
        layout = instance.__layout__
        if "__setstate__" in layout.methods:
            graph, signature = layout.methods["__setstate__"]()
            vars(instance).update(dict.fromkeys(layout.attributes))
            ScriptFunction(graph, signature, "interpreter")(instance, self.build(pickled.state, graph.inputs[1].type))
        else:
            for name, type_ in layout.attributes.items():
                vars(instance)[name] = self.build(pickled.state[name], type_)
        return instance
