"""A function or a model, and all that it refers to, as a table of plain entries."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.errors import FormatError
from opscript.ir import Graph, Value
from opscript.ir.literals import describe
from opscript.ir.printer import print_graph
from opscript.jit.loading import classes
from opscript.jit.loading.saved.container import write_container
from opscript.jit.loading.saved.reader import CONTAINERS, NAME_LISTS, Entry, check_attribute_names
from opscript.jit.modules.live import LiveFunction
from opscript.jit.modules.module import Layout, Method, Module, ScriptObject
from opscript.jit.modules.snapshots import snapshot_function
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import GenericFunction
from opscript.types import Array, dtypes
from opscript.types.containers import fields_of
from opscript.types.values import NamedResult


class Writer:
    """Gathers everything before a byte is written.

    For a pickle, `outside` gathers what has no entry, such as Python functions, for pickle itself to carry.
    """

    def __init__(self, root: ScriptFunction | ScriptObject, outside: list[object] | None = None) -> None:
        self.outside = outside
        self.entries: list[Entry] = []
        self.arrays: list[Array] = []
        self.texts: dict[str, str] = {}
        self.kinds: set[str] = set()  # of every node
        self.user_classes: list[type] = []
        self._places: dict[int, tuple[object, int]] = {}
        self._missing: set[str] = set()
        try:
            self._root = self.value(root)
        except RecursionError:
            raise FormatError("the objects to save nest past the limit that Python's stack sets") from None

    def write(self, file: IO[bytes], extra_files: Mapping[str, str | bytes] | None = None) -> None:
        manifest = {"root": self._root, "objects": self.entries, "missing_operators": sorted(self._missing)}
        extras = {f"extra/{name}": content for name, content in (extra_files or {}).items()}
        write_container(file, manifest, {**self.texts, **extras}, self.arrays)

    def value(self, value: object) -> object:
        """What JSON can hold exactly stands as itself; anything else is `[index]` into the table."""
        cls = type(value)
        if cls in (type(None), bool, str) or (
            cls in (int, float) and isinstance(value, int | float) and abs(value) < 2**53
        ):
            return value
        if id(value) not in self._places:
            self._places[id(value)] = value, len(self.entries)
            self.entries.append(entry := {})
            entry.update(self._class(value) if isinstance(value, type) else self._entry(value))
        return [self._places[id(value)][1]]

    def values(self, values: Iterable[object]) -> list[object]:
        return [self.value(each) for each in values]

    def _fields(self, fields: dict[str, object]) -> dict[str, object]:
        return dict(zip(fields, self.values(fields.values())))

    def _entry(self, value: object) -> Entry:
        match value:
            case enum.Enum():
                return {"kind": "member", "class": self.value(type(value)), "value": self.value(value.value)}
            case CudaArray():
                return self._entry(value.download())  # a file does not say where its tensors were
            case np.ndarray() if value.dtype.name in dtypes.SPELLINGS:
                self.arrays.append(value)
                return {"kind": "array", "index": len(self.arrays) - 1}
            case np.dtype() if value.name in dtypes.SPELLINGS:
                return {"kind": "dtype", "name": value.name}
            case int():
                return {"kind": "int", "text": hex(value)}
            case float():
                return {"kind": "float", "text": repr(float(value))}
            case complex():
                return {"kind": "complex", "items": self.values((value.real, value.imag))}
            case slice() | range():
                return {"kind": type(value).__name__, "items": self.values((value.start, value.stop, value.step))}
            case tuple() if hasattr(value, "_fields"):
                return {"kind": "record", "class": self.value(type(value)), "items": self.values(value)}
            case dict() if not hasattr(value, "__missing__"):
                return {"kind": "dict", "keys": self.values(value), "items": self.values(value.values())}
            case list() | tuple() | set() | frozenset():
                kind = next(name for name, cls in CONTAINERS.items() if isinstance(value, cls))
                return {"kind": kind, "items": self.values(value)}
            case Method():
                return {"kind": "method", "owner": self.value(value.__self__), "name": value.attribute}
            case LiveFunction():
                return self._entry(snapshot_function(value))
            case ScriptFunction():
                doc = vars(value).get("__doc__")
                entry = {"kind": "function", "doc": doc, **self._function(value.graph, value.signature)}
                if isinstance(value, GenericFunction):
                    variants = [self._function(graph, value.signature) for graph in value.graphs_to_save()]
                    entry["generic"] = {
                        "open": value.open_names,
                        "means_arrays": value.means_arrays,
                        "variants": variants,
                    }
                return entry
            case ScriptObject():
                held = {name: vars(value)[name] for name in value.__layout__.attributes if name in vars(value)}
                return {"kind": "instance", "class": self.value(type(value)), "fields": self._fields(held)}
        if value is ...:
            return {"kind": "ellipsis"}
        is_ours = type(value).__module__.startswith("opscript.")
        if classes.is_plain(type(value)) and not is_ours and not isinstance(value, BaseException):
            return {"kind": "instance", "class": self.value(type(value)), "fields": self._fields(fields_of(value))}
        return self._outside(value)

    def _outside(self, value: object) -> Entry:
        if self.outside is None:
            raise FormatError(
                f"cannot save {describe(value)}: only Python can make it again",
                help="script it or pass it as an argument, or pickle the function in place of saving it",
            )
        self.outside.append(value)
        return {"kind": "outside", "index": len(self.outside) - 1}

    def _class(self, cls: Any) -> Entry:
        cls = type if issubclass(cls, type) else cls  # the type of a constant that is a class
        name = classes.name_of(cls)
        if classes.builtin(short := cls.__name__) is cls:
            return {"kind": "builtin_class", "name": short}
        if issubclass(cls, NamedResult):
            return {"kind": "result_class", "fields": cls._fields}
        if issubclass(cls, ScriptObject):
            return self._script_class(cls.__layout__, issubclass(cls, Module))
        if isinstance(cls, classes.Interface):
            return {"kind": "interface", "name": cls.__name__, "implementations": self.values(cls.implementations)}
        entry: Entry
        if issubclass(cls, enum.Enum):
            members = self._fields(dict(classes.members_of(cls)))
            entry = {"kind": "enum_class", "name": name, "base": classes.enum_base(cls), "members": members}
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            entry = {"kind": "record_class", "name": name, "fields": cls._fields}
        elif classes.is_plain(cls):
            bases = [base for base in cls.__bases__ if base.__module__ not in ("abc", "typing")] or [object]
            entry = {"kind": "class", "name": name, "bases": self.values(bases), **classes.traits_of(cls)._asdict()}
        else:
            return self._outside(cls)
        classes.trust(cls)
        self.user_classes.append(cls)
        return entry

    def _script_class(self, layout: Layout, is_module: bool) -> Entry:
        compiled = {}
        for name, compile in layout.methods.items():
            with contextlib.suppress(FormatError):  # a method that cannot be called is no reason to lose the others
                compiled[name] = compile()
        methods = {name: self._function(*each) for name, each in compiled.items()}
        self._missing |= layout.model.missing_operators
        return {
            "kind": "script_class",
            "name": layout.name,
            "is_module": is_module,
            "attributes": list(layout.attributes),
            "types": self._graph(Graph([Value(type_) for type_ in layout.attributes.values()])),
            "constants": self._fields(layout.constants),
            "methods": methods,
            **{key: getattr(layout, key) for key in NAME_LISTS},
        }

    def _function(self, graph: Graph, signature: inspect.Signature) -> Entry:
        check_attribute_names(graph)
        for node in (node for callee in graph.callees() for node in callee.nodes()):
            self.kinds.add(node.kind)
            if node.kind == "py::call" and self.outside is None:
                raise FormatError("cannot save a call back to Python", node.span, "pickle the function in its place")
        parameters = [
            {"name": each.name, "kind": each.kind.name.lower()}
            | ({} if each.default is each.empty else {"default": self.value(each.default)})
            for each in signature.parameters.values()
        ]
        return {"graph": self._graph(graph), "parameters": parameters}

    def _graph(self, graph: Graph) -> Entry:
        objects: list[object] = []
        member = f"graphs/{len(self.texts)}.ir"
        self.texts[member] = print_graph(graph, objects) + "\n"
        return {"member": member, "objects": self.values(objects)}
