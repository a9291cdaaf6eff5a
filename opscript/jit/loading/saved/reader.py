"""The table of a saved file, made into objects again. It builds only data, graphs and empty classes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opscript.errors import FormatError
from opscript.formats.archive import Archive, expecting
from opscript.formats.building import missing_operator
from opscript.formats.detect import MANIFEST
from opscript.ir import Graph, Kind
from opscript.ir.parser import parse_ir
from opscript.jit.loading import classes
from opscript.jit.loading.saved.container import read_container
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import Compiled, Module, ScriptObject, complete_class, declare_class, is_special
from opscript.jit.passes.verifier import verify
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import GenericFunction
from opscript.ops.core.registry import find_overloads
from opscript.types import dtypes, named_tuple_class

Entry = dict[str, Any]  # of the manifest

CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
NAME_LISTS = ("parameters", "buffers", "non_persistent_buffers", "pre_hooks", "hooks")

_BY_PARTS: dict[str, type] = {"complex": complex, "slice": slice, "range": range}
_PARAMETER_KINDS = {kind.name.lower(): kind for kind in inspect._ParameterKind}
_HARMLESS_SPECIALS = ("__name__", "__cause__", "__context__")
_LARGEST_KEY = 1000


def read_saved(archive: Archive, model: Model, outside: Sequence[object] = ()) -> object:
    with expecting(MANIFEST):
        reader = _Reader(archive, model, outside)
        return reader.read()


def check_attribute_names(graph: Graph) -> None:
    """Special attributes lead from any object to the whole interpreter."""
    for node in (node for callee in graph.callees() for node in callee.nodes()):
        name = node.attributes["name"] if node.kind in (Kind.GET_ATTR, Kind.SET_ATTR) else ""
        if is_special(name) and name not in _HARMLESS_SPECIALS:
            raise FormatError(f"a saved function may not use the attribute {name}", node.span)


def _hashable(key: object) -> object:
    """Hashing walks a tuple in C, with no limit on depth or time."""
    parts = [key]
    for part in parts:
        parts += part if isinstance(part, tuple) else ()
        if len(parts) > _LARGEST_KEY:
            raise FormatError(f"a key is over the limit of {_LARGEST_KEY} parts")
    return key


class _Reader:
    def __init__(self, archive: Archive, model: Model, outside: Sequence[object]) -> None:
        self.archive, self.model, self.outside = archive, model, outside
        self.manifest, self.arrays = read_container(archive)
        self.made: dict[int, object] = {}
        self.method_constants: list[object] = []
        self.unfinished: list[Callable[[], object]] = []
        self.parsers: list[Callable[[], Graph]] = []
        self.text = functools.cache(archive.text)

    def read(self) -> object:
        root = self.manifest["root"]
        entry = self.manifest["objects"][root[0]]
        loaded = self.value(entry["owner"] if entry["kind"] == "method" else root)
        while self.unfinished:
            self.unfinished.pop()()
        self.model.missing_operators.update(map(str, self.manifest["missing_operators"]))
        self.model.find_missing = functools.partial(_undefined_operators, self.parsers)
        if objects := [each for each in self.made.values() if isinstance(each, ScriptObject)]:
            self.model.freeze(*objects, *(each for each in self.method_constants if isinstance(each, np.ndarray)))
            if isinstance(loaded, ScriptFunction):
                self.model.track(loaded)
        if not isinstance(loaded, ScriptFunction | ScriptObject):
            raise ValueError("its root is neither a function nor a model")
        if entry["kind"] == "method" and entry["name"] not in loaded.__layout__.methods:  # type: ignore[union-attr]
            raise ValueError("its root is a method that does not exist")
        return getattr(loaded, entry["name"]) if entry["kind"] == "method" else loaded

    def value(self, written: object) -> Any:
        if not isinstance(written, list | dict):
            return written
        (index,) = written
        if index not in self.made:
            entry = self.manifest["objects"][index]
            self.made[index] = self._make(entry["kind"], entry)
        return self.made[index]

    def values(self, written: Iterable[object]) -> list[Any]:
        return [self.value(each) for each in written]

    def _keys(self, written: Iterable[object]) -> list[object]:
        return [_hashable(self.value(each)) for each in written]

    def _later(self, made: object, fill: Callable[[], object]) -> object:
        """What can change is filled afterwards, so that it may hold itself."""
        self.unfinished.append(fill)
        return made

    def _make(self, kind: str, entry: Entry) -> object:
        made: Any
        match kind:
            case "array":
                return self.arrays[entry["index"]]
            case "outside":
                return self.outside[entry["index"]]
            case "int":
                return int(entry["text"], 16)
            case "float":
                return float(entry["text"])
            case "ellipsis":
                return ...
            case "dtype" if entry["name"] in dtypes.SPELLINGS:
                return dtypes.named(entry["name"])
            case "complex" | "slice" | "range":
                return _BY_PARTS[kind](*self.values(entry["items"]))
            case "tuple":
                return tuple(self.values(entry["items"]))
            case "set" | "frozenset":
                return CONTAINERS[kind](self._keys(entry["items"]))
            case "list":
                return self._later(made := [], lambda: made.extend(self.values(entry["items"])))
            case "dict":
                keys, items = entry["keys"], entry["items"]
                return self._later(
                    made := {}, lambda: made.update(zip(self._keys(keys), self.values(items), strict=True))
                )
            case "record":
                return tuple.__new__(self.value(entry["class"]), self.values(entry["items"]))
            case "member":
                return classes.member(self.value(entry["class"]), _hashable(self.value(entry["value"])))
            case "instance":
                return self._instance(self.value(entry["class"]), entry["fields"])
            case "function":
                made = ScriptFunction(*self._function(entry)(), self.model.backend)
                if generic := entry.get("generic"):
                    names = [name for name in made.signature.parameters if name in generic["open"]]
                    made = GenericFunction.of(made, names, bool(generic["means_arrays"]))
                    for index, variant in enumerate(generic["variants"]):
                        made.variants[index] = ScriptFunction(*self._function(variant)(), self.model.backend)
                made.__doc__ = entry["doc"]
                return made
        return self._class(kind, entry)

    def _class(self, kind: str, entry: Entry) -> object:
        match kind:
            case "builtin_class" if cls := classes.builtin(entry["name"]):
                return cls
            case "result_class":
                return named_tuple_class(tuple(entry["fields"]))
            case "record_class":
                return classes.named_tuple(entry["name"], tuple(entry["fields"]))
            case "enum_class":
                members = tuple(zip(entry["members"], self._keys(entry["members"].values())))
                return classes.enumeration(entry["name"], entry["base"], members)
            case "class":
                traits = classes.Traits(tuple(entry["fields"]), tuple(entry["special_methods"]))
                return classes.plain_class(entry["name"], tuple(self.values(entry["bases"])), traits)
            case "interface":
                interface = classes.Interface(entry["name"], (), {"implementations": []})
                return self._later(
                    interface, lambda: interface.implementations.extend(self.values(entry["implementations"]))
                )
            case "script_class":
                cls = declare_class(entry["name"], self.model, Module if entry["is_module"] else ScriptObject)
                return self._later(cls, functools.partial(self._fill_class, cls, entry))
        raise ValueError(f"an object has the unknown kind {kind!r}, or an unknown name")

    def _instance(self, cls: Any, fields: Entry) -> object:
        if not classes.is_plain(cls) or any(map(is_special, fields)):
            raise ValueError("an instance has a class or a field that cannot be saved")
        instance = object.__new__(cls)

        def fill() -> None:
            for name, value in zip(fields, self.values(fields.values())):
                if isinstance(instance, ScriptObject):
                    vars(instance)[name] = value
                else:
                    object.__setattr__(instance, name, value)

        # What is hashed by its fields cannot hold itself, and may be needed whole as a key.
        if cls.__hash__ in (None, object.__hash__):
            return self._later(instance, fill)
        fill()
        return instance

    def _fill_class(self, cls: type[ScriptObject], entry: Entry) -> None:
        layout = cls.__layout__
        types = (value.type for value in self._graph(entry["types"])().inputs)
        layout.attributes = dict(zip(entry["attributes"], types, strict=True))
        layout.constants = dict(zip(entry["constants"], self.values(entry["constants"].values())))
        layout.methods = {name: self._function(method) for name, method in entry["methods"].items()}
        for method in entry["methods"].values():
            self.method_constants += self.values(method["graph"]["objects"])
        for key in NAME_LISTS:
            setattr(layout, key, list(map(str, entry.get(key, ()))))
        complete_class(cls)

    def _graph(self, entry: Entry) -> Callable[[], Graph]:
        """The text is read and its checksum verified now; it is parsed when the graph is needed."""
        return functools.partial(parse_ir, self.text(entry["member"]), self.values(entry["objects"]))

    def _function(self, entry: Entry) -> Callable[[], Compiled]:
        parameters = [
            inspect.Parameter(each["name"], _PARAMETER_KINDS[each["kind"]]).replace(
                default=self.value(each["default"]) if "default" in each else inspect.Parameter.empty
            )
            for each in entry["parameters"]
        ]
        parse, signature = functools.cache(self._graph(entry["graph"])), inspect.Signature(parameters)
        self.parsers.append(parse)
        return functools.cache(functools.partial(_compiled, parse, signature, entry["graph"]["member"]))


def _undefined_operators(parsers: Iterable[Callable[[], Graph]]) -> set[str]:
    with expecting("a graph"):
        nodes = [node for parse in parsers for callee in parse().callees() for node in callee.nodes()]
    return {node.kind for node in nodes if node.is_operator and not find_overloads(node.kind)}


def _compiled(parse: Callable[[], Graph], signature: inspect.Signature, member: str) -> Compiled:
    with expecting(member):
        graph = parse()
        if undefined := _undefined_operators([parse]):
            raise FormatError(str(missing_operator(min(undefined))))
        verify(graph)
        check_attribute_names(graph)
        if len(signature.parameters) != len(graph.inputs):
            raise ValueError("its signature does not fit its graph")
    return Compiled(graph, signature)
