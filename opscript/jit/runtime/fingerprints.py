"""All that the compiler can learn from a graph and some specs, written down so that it can key the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from enum import Enum

import attrs
import numpy as np

from opscript.codegen.native.runtime import cache, keys, weights
from opscript.codegen.native.runtime.parallel import parallel_map
from opscript.codegen.native.signature import Spec
from opscript.ir import Block, Graph, Node, Value
from opscript.ir.collector import collector_paused
from opscript.jit.runtime.stored import NotStorable, dtype_name
from opscript.ops.core import registry
from opscript.types import Array, Type, sizes
from opscript.types.dtypes import DType
from opscript.types.memory import address_of, owner_of

_LITERALS = frozenset({type(None), bool, int, float, complex, str, bytes, type(Ellipsis)})
_OWN_MODULES = ("builtins", "numpy", "opscript")
_BYTES_WORTH_THREADS = 4 << 20


def is_built_in(graph: Graph) -> bool:
    """Whether all its operators are, and those of what it calls."""
    kinds = {node.kind for callee in graph.callees() for node in callee.nodes() if node.is_operator}
    return all(map(registry.is_built_in, kinds))


def fingerprint_of(graph: Graph, specs: Sequence[Spec] = ()) -> Fingerprint | None:
    """None if there is no cache, or the graph holds something that only this process knows."""
    if keys.key_for() and is_built_in(graph):
        with contextlib.suppress(NotStorable, RecursionError), collector_paused():
            return Fingerprint(graph, specs)
    return None


class Fingerprint:
    """Source lines are left out: no code depends on them. Raises `NotStorable`."""

    def __init__(self, graph: Graph, specs: Sequence[Spec]) -> None:
        # Equal fingerprints have like objects at each place here: the constants, and the nodes.
        self.objects: list[object] = []
        self._frozen: list[Array] = []  # whose contents count
        self._numbers: dict[int, int] = {}  # by id, in the order of first sight
        self._owners: dict[int, Array] = {}  # by the id of an owner of memory, the first array that was seen in it
        self._types: dict[Type, int] = {}
        self._type_records: list[object] = []
        outline = self._describe(tuple(specs)), self._describe(graph, is_callee=True)
        self.outline = keys.digest(outline, self._type_records)

    def contents(self) -> list[str]:
        """A name for the bytes of each array whose contents the compiler may rely on."""
        owners = list({id(owner): owner for owner in map(owner_of, self._frozen)}.values())
        if sum(owner.nbytes for owner in owners) < _BYTES_WORTH_THREADS:
            names = list(map(cache.settle, owners))
        else:
            names = parallel_map(cache.settle, owners)
        settled = dict(zip(map(id, owners), names))
        return [weights.name_of(array, settled[id(owner_of(array))]) for array in self._frozen]

    def _number(self, value: object) -> int:
        return self._numbers.setdefault(id(value), len(self._numbers))

    def _block(self, block: Block) -> object:
        parameters = list(map(self._definition, block.parameters))
        return parameters, list(map(self._node, block.body)), str(block.exit), list(map(self._number, block.results))

    def _node(self, node: Node) -> object:
        self.objects.append(node)
        is_frozen = bool(node.attributes.get("frozen"))
        return (
            str(node.kind),
            node.overload,
            list(map(self._number, node.inputs)),
            list(map(self._definition, node.outputs)),
            [(name, self._describe(value, is_frozen, name == "callee")) for name, value in node.attributes.items()],
            list(map(self._block, node.blocks)),
        )

    def _definition(self, value: Value) -> object:
        return self._number(value), value.name, self._type(value.type)

    def _type(self, type_: Type) -> int:
        if (number := self._types.get(type_)) is None:
            self._type_records.append(self._record(type_))
            number = self._types[type_] = len(self._types)
        return number

    def _dtype(self, dtype: DType) -> object:
        if not dtype.names:
            return dtype_name(dtype)
        self.objects.append(dtype)  # native code tells a quantized one by its address
        return dtype_name(dtype), self._number(dtype)

    def _record(self, record: object) -> object:
        if not attrs.has(cls := type(record)):
            raise NotStorable
        return cls.__name__, *(self._part(getattr(record, field.name)) for field in attrs.fields(cls))

    def _part(self, part: object) -> object:
        """Of a type, a spec or a size. Whether two of them are one object does not matter."""
        if type(part) in _LITERALS:
            return part
        match part:
            case Type():
                return "type", self._type(part)
            case sizes.Sym():
                return "size", *(self._part(term) for term in sizes.terms(part).items())
            case frozenset():
                return "set", *map(self._part, sorted(part, key=str))
            case np.dtype():
                return "dtype", self._dtype(part)
            case tuple():
                return "tuple", *map(self._part, part)
        return self._describe(part)

    def _describe(self, value: object, is_frozen: bool = False, is_callee: bool = False) -> object:
        if type(value) in _LITERALS:
            return value
        if isinstance(value, np.ndarray | list | dict | type | Graph):
            if type(value) is np.ndarray and is_frozen:
                self._frozen.append(value)
            if id(value) in self._numbers and not (is_frozen and isinstance(value, list | dict)):
                return "again", self._number(value)
            self._number(value)
        self.objects.append(value)
        match value:
            case Graph() if is_callee:
                return "graph", self._block(value)
            case np.ndarray() if type(value) is np.ndarray:
                first = self._owners.setdefault(id(owner_of(value)), value)
                place = self._number(first), address_of(value) - address_of(first)
                return "array", self._dtype(value.dtype), value.shape, value.strides, place, value.flags.aligned
            case np.generic():
                return "scalar", dtype_name(value.dtype), value.tobytes()
            case Enum():
                return "member", self._describe(type(value)), value.name, self._describe(value.value)
            case np.dtype() | Type():
                return self._part(value)
            case tuple() | list():
                return self._describe(type(value)), *(self._describe(item, is_frozen) for item in value)
            case dict():
                return "dict", *(self._describe(item, is_frozen) for pair in value.items() for item in pair)
            case range() | slice():
                return type(value).__name__, *map(self._describe, (value.start, value.stop, value.step))
            case Exception() if type(value).__module__ == "builtins":
                return "error", type(value).__name__, *map(self._describe, value.args)
            case type():
                return self._class(value)
        if not isinstance(value, Spec):
            raise NotStorable
        fields = attrs.astuple(value, recurse=False)
        self.objects += fields  # native code tells a fixed value by its address
        return type(value).__name__, *map(self._part, fields)

    def _class(self, cls: type) -> object:
        names = tuple(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
        if issubclass(cls, Enum):
            return "enum", names, *((name, self._describe(member.value)) for name, member in cls.__members__.items())
        if issubclass(cls, tuple | Exception) or cls.__module__.partition(".")[0] in _OWN_MODULES:
            return "class", names, getattr(cls, "_fields", None)
        raise NotStorable
