"""The types, as frozen values. Each prints in the spelling that `parse_type` reads."""

from __future__ import annotations

import enum
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from attrs import evolve, field, frozen

from opscript.types.dtypes import SPELLINGS, DType
from opscript.types.sizes import Size

Shape: TypeAlias = tuple[Size | None, ...]


class Type:
    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    @property
    def children(self) -> tuple[Type, ...]:
        return ()

    def map(self, change: Callable[[Type], Type]) -> Type:
        """This type with `change` applied to each of its children."""
        return self


@frozen(repr=False, eq=False)
class AtomicType(Type):
    """A type with no parts. There is one object for each, so they compare by identity."""

    name: str

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return _atomic, (self.name,)


ATOMIC_TYPES: dict[str, AtomicType] = {}


def _atomic(name: str) -> AtomicType:
    return ATOMIC_TYPES.setdefault(name, AtomicType(name))


ANY, NEVER, NONE = _atomic("Any"), _atomic("Never"), _atomic("NoneType")
BOOL, INT, FLOAT, COMPLEX, STR = map(_atomic, ("bool", "int", "float", "complex", "str"))
RANGE, SLICE, ELLIPSIS = _atomic("Range"), _atomic("Slice"), _atomic("Ellipsis")
# At run time: a NumPy dtype; "cpu"; "strided"; "contiguous_format" and the like; a NumPy generator.
DTYPE, DEVICE, LAYOUT, MEMORY_FORMAT, GENERATOR = map(
    _atomic, ("ScalarType", "Device", "Layout", "MemoryFormat", "Generator")
)
for _name in ("Storage", "Stream", "QScheme", "Dimname", "AnyEnumType", "AnyClassType"):
    _atomic(_name)


def _dtype_key(dtype: DType | None) -> object:
    """NumPy reads `dtype == None` as `dtype == float64`, and gives all quantized dtypes one number."""
    if dtype is None:
        return None
    return (dtype.names, dtype[0].num) if dtype.names else dtype.num


@frozen(repr=False, cache_hash=True)
class TensorType(Type):
    dtype: DType | None = field(default=None, eq=_dtype_key)
    shape: Shape | None = None  # None for an unknown rank
    device: str | None = None  # "cpu" or "cuda:N"; None for any

    if not TYPE_CHECKING:

        def __getattr__(self, name):  # stored pickles may have no device
            return None if name == "device" else object.__getattribute__(self, name)

    def __str__(self) -> str:
        name = "Tensor" if self.dtype is None else "Quantized" if self.dtype.names else SPELLINGS[self.dtype.name][0]
        if self == TENSOR:
            return name
        parts = ["..."] if self.shape is None else ["*" if size is None else str(size) for size in self.shape]
        sizes = ", ".join([*parts, f"device={self.device}"] if self.device else parts)
        return f"Shaped({sizes})" if self.dtype is None else f"{name}({sizes})"  # Tensor(a) is an alias note


@frozen(repr=False, cache_hash=True)
class ArrayType(TensorType):
    """An array or a scalar with NumPy's meaning. Inference gives a scalar its dtype, and an array a `TensorType`."""

    def __str__(self) -> str:
        return "ndarray" if self.dtype is None else f"numpy.{self.dtype.name}"


@frozen(repr=False, cache_hash=True)
class TupleType(Type):
    items: tuple[Type, ...]
    fields: tuple[str, ...] | None = None  # None for an unnamed tuple
    cls: type | None = None  # the user's own NamedTuple class

    def __str__(self) -> str:
        if self.fields is None:
            return f"({', '.join(map(str, self.items))})"
        return f"({', '.join(f'{item} {name}' for item, name in zip(self.items, self.fields))})"

    @property
    def children(self) -> tuple[Type, ...]:
        return self.items

    def map(self, change: Callable[[Type], Type]) -> Type:
        return evolve(self, items=tuple(map(change, self.items)))


@frozen(repr=False, cache_hash=True)
class GenericType(Type):
    """`List`, `Dict`, `Set`, `Iterator`, `Callable` (parameters, then the result), `Tuple` (of any length)..."""

    name: str
    arguments: tuple[Type, ...]

    def __str__(self) -> str:
        inner = ", ".join(map(str, self.arguments))
        return {"List": f"{inner}[]", "Tuple": f"({inner}, ...)"}.get(self.name) or f"{self.name}({inner})"

    @property
    def children(self) -> tuple[Type, ...]:
        return self.arguments

    def map(self, change: Callable[[Type], Type]) -> Type:
        return GenericType(self.name, tuple(map(change, self.arguments)))


@frozen(repr=False, cache_hash=True)
class UnionType(Type):
    """Two or more alternatives. Build one with `join`, which keeps it canonical."""

    members: frozenset[Type]

    def __str__(self) -> str:
        members = self.members - {NONE}
        if members >= SCALAR.members:
            names = ["Scalar", *sorted(map(str, members - SCALAR.members))]
        else:
            names = sorted(map(str, members))
        text = names[0] if len(names) == 1 else f"Union({', '.join(names)})"
        return f"{text}?" if NONE in self.members else text

    @property
    def children(self) -> tuple[Type, ...]:
        return tuple(sorted(self.members, key=str))

    def map(self, change: Callable[[Type], Type]) -> Type:
        from opscript.types.lattice import join

        return join(*map(change, self.members))


@frozen(repr=False, cache_hash=True)
class ClassType(Type):
    """Instances of a class, an enum or an exception. `cls` is None where only the name is known."""

    name: str
    cls: type | None = None

    @property
    def is_enum(self) -> bool:
        return isinstance(self.cls, enum.EnumType)

    def __str__(self) -> str:
        dotted = "." in self.name and all(part.isidentifier() for part in self.name.split("."))
        return self.name if dotted else f"Class({json.dumps(self.name, ensure_ascii=False)})"


@frozen(repr=False, cache_hash=True)
class TypeVariable(Type):
    name: str

    def __str__(self) -> str:
        return self.name


TENSOR, NDARRAY = TensorType(), ArrayType()
SCALAR = UnionType(frozenset({BOOL, INT, FLOAT, COMPLEX}))


def list_of(item: Type) -> GenericType:
    return GenericType("List", (item,))


def dict_of(key: Type, value: Type) -> GenericType:
    return GenericType("Dict", (key, value))


def tuple_of(item: Type) -> GenericType:
    """`tuple[item, ...]`"""
    return GenericType("Tuple", (item,))


def members(type_: Type) -> tuple[Type, ...]:
    """The alternatives of a union; any other type is its own only alternative."""
    return type_.children if isinstance(type_, UnionType) else () if type_ is NEVER else (type_,)


def contains(type_: Type, test: Callable[[Type], bool]) -> bool:
    return test(type_) or any(contains(child, test) for child in type_.children)


def contains_tensor(type_: Type) -> bool:
    return contains(type_, lambda part: isinstance(part, TensorType))


def contains_ndarray(type_: Type) -> bool:
    return contains(type_, lambda part: isinstance(part, ArrayType))


def erase_shapes(type_: Type) -> Type:
    return type(type_)() if isinstance(type_, TensorType) else type_.map(erase_shapes)
