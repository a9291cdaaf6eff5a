"""How values cross into C and back. The structures here mirror those of the generated header."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
from collections.abc import Callable, Container, Sequence
from ctypes import POINTER, Structure, addressof, c_bool, c_double, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from opscript import types
from opscript.ops.library.conformance import KernelError
from opscript.types import Array, GenericType, TupleType, Type, dtypes

# DLPack's code and width in bits, by the name of the dtype.
DLPACK_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
}
_DTYPE_NAMES = {(code, bits, 1): name for name, (code, bits) in DLPACK_DTYPES.items()}
_CPU = 1
_DATA_OFFSET = object.__basicsize__  # NumPy's ABI puts an array's data pointer straight after the object's header


class DLDataType(Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Scalar(Structure):
    _fields_ = (("real", c_double), ("integer", c_int64), ("is_integer", c_bool))


class _List(Structure):
    _fields_ = (("items", c_void_p), ("size", c_int64))


class Boxes:
    """What one call keeps alive, and the array behind each DLTensor that the kernel has seen."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alive: list[object] = []
        self.arrays: dict[int, Array] = {}
        self.copies: list[tuple[Array, Array]] = []  # arguments that the kernel writes through a contiguous copy
        self.writing = False

    def address_of(self, value: ctypes.Array[Any]) -> int:
        self.alive.append(value)
        return addressof(value)

    def box_tensor(self, array: Array) -> int:
        plain, flags = array, array.flags
        if self.writing and not flags.writeable:
            raise ValueError(f"{self.name} cannot write to a read-only array")
        if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
            plain = np.array(array, array.dtype.newbyteorder("="), order="C")
            self.copies += [(array, plain)] * self.writing
        template = _template(plain.dtype, plain.shape)
        tensor = _copy_tensor(template)
        tensor.data = _pointer_at(id(plain) + _DATA_OFFSET)  # a quarter of the cost of `plain.ctypes.data`
        self.alive += (tensor, template, plain)
        self.arrays[address := addressof(tensor)] = array
        return address

    def unbox_tensor(self, address: int | None) -> Array | None:
        if address and address not in self.arrays:
            raise KernelError(f"{self.name} returned a tensor that is neither from opscript_empty nor an argument")
        return self.arrays[address] if address else None


_copy_tensor, _pointer_at = DLTensor.from_buffer_copy, c_void_p.from_address


@functools.lru_cache(maxsize=1024)
def _template(dtype: dtypes.DType, shape: tuple[int, ...]) -> DLTensor:
    """A contiguous DLTensor with no data. It owns the sizes and strides that its copies point to."""
    sizes = c_int64 * len(shape)
    strides = list(itertools.accumulate(shape[:0:-1], int.__mul__, initial=1))[: len(shape)][::-1]
    return DLTensor(None, _CPU, 0, len(shape), _box_dtype(dtype), sizes(*shape), sizes(*strides))


@functools.cache
def _box_dtype(dtype: dtypes.DType) -> DLDataType:
    if dtype.name not in DLPACK_DTYPES:
        raise TypeError(f"a C kernel cannot take the dtype {dtype}")
    return DLDataType(*DLPACK_DTYPES[dtype.name], 1)


def unbox_dtype(boxed: DLDataType) -> dtypes.DType:
    if (name := _DTYPE_NAMES.get((boxed.code, boxed.bits, boxed.lanes))) is None:
        raise KernelError(f"no dtype has the code {boxed.code}, {boxed.bits} bits and {boxed.lanes} lanes")
    return dtypes.named(name)


def _box_int(_: Boxes, number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise OverflowError(f"a C kernel cannot take {number}, which does not fit in 64 bits")
    return number


def _box_scalar(boxes: Boxes, number: complex) -> _Scalar:
    if isinstance(number, complex):
        raise TypeError("a C kernel cannot take a complex Scalar")
    return _Scalar(number, _box_int(boxes, number), True) if isinstance(number, int) else _Scalar(number, 0, False)


def _box_string(boxes: Boxes, text: str) -> int:
    if "\0" in text:
        raise ValueError("a C kernel cannot take a string with a null character")
    return boxes.address_of(ctypes.create_string_buffer(text.encode()))


def _unbox_string(_: Boxes, address: int | None) -> str | None:
    return ctypes.string_at(address).decode() if address else None


def _unchanged(_: Boxes, value: object) -> object:
    return value


class CType(NamedTuple):
    """How values of one type cross into C."""

    word: str  # its part in the names of the structs that hold it
    spelling: str  # ready for a name to follow
    storage: Any  # the ctypes class that holds one value
    box: Callable[[Boxes, Any], object]  # gives what `storage` holds
    unbox: Callable[[Boxes, Any], object]  # takes the same
    structs: tuple[tuple[str, str], ...] = ()  # the name and fields of each struct that a header must define for it

    @property
    def is_pointer(self) -> bool:
        return self.storage is c_void_p


_STRING = CType("str", "const char *", c_void_p, _box_string, _unbox_string)
ATOMS: dict[Type, CType] = {
    types.TENSOR: CType("tensor", "const DLTensor *", c_void_p, Boxes.box_tensor, Boxes.unbox_tensor),
    types.BOOL: CType("bool", "bool ", c_bool, _unchanged, _unchanged),
    types.INT: CType("int", "int64_t ", c_int64, _box_int, _unchanged),
    types.FLOAT: CType("float", "double ", c_double, _unchanged, _unchanged),
    types.DTYPE: CType("dtype", "DLDataType ", DLDataType, lambda _, x: _box_dtype(x), lambda _, c: unbox_dtype(c)),
    types.SCALAR: CType(
        "scalar", "opscript_scalar ", _Scalar, _box_scalar, lambda _, c: c.integer if c.is_integer else c.real
    ),
    **dict.fromkeys((types.STR, types.DEVICE, types.LAYOUT, types.MEMORY_FORMAT), _STRING),
}
_LISTS_IN_RUNTIME = ("tensor", "bool", "int", "float")


@functools.cache
def c_type(type_: Type) -> CType | None:
    """None for a type that C cannot take."""
    match type_:
        case _ if type_ in ATOMS:
            return ATOMS[type_]
        case types.UnionType(members) if types.NONE in members:
            return (present := c_type(types.without(type_, types.NONE))) and _optional(present)
        case GenericType("List", (item_type,)):
            return (item := c_type(item_type)) and _list(item)
        case TupleType(item_types, fields) if item_types:
            items = [item for item in map(c_type, item_types) if item]
            return _tuple(items, fields) if len(items) == len(item_types) else None
    return None


def field_offsets(type_: TupleType) -> list[int]:
    found = c_type(type_)
    assert found is not None
    return [getattr(found.storage, name).offset for name, _ in found.storage._fields_]


def _pointer_to(item: CType) -> str:
    return f"{item.spelling}const *" if item.is_pointer else f"const {item.spelling}*"


def _optional(present: CType) -> CType:
    """A pointer, which is NULL for None."""
    if present.is_pointer:
        return present._replace(box=lambda boxes, value: None if value is None else present.box(boxes, value))
    holder = present.storage * 1

    def box(boxes: Boxes, value: object) -> int | None:
        return None if value is None else boxes.address_of(holder(present.box(boxes, value)))

    def unbox(boxes: Boxes, address: int | None) -> object:
        return present.unbox(boxes, holder.from_address(address)[0]) if address else None

    return CType(f"optional_{present.word}", _pointer_to(present), c_void_p, box, unbox, present.structs)


def _list(item: CType) -> CType:
    def box(boxes: Boxes, values: Sequence[object]) -> _List:
        items = (item.storage * len(values))(*[item.box(boxes, value) for value in values])
        return _List(boxes.address_of(items), len(values))

    def unbox(boxes: Boxes, boxed: _List) -> list[object] | None:
        if boxed.size < 0 or (boxed.size and not boxed.items):
            return None
        return [item.unbox(boxes, each) for each in (item.storage * boxed.size).from_address(boxed.items or 0)]

    name = f"opscript_{item.word}s"
    own = () if item.word in _LISTS_IN_RUNTIME else ((name, f"{_pointer_to(item)}items; int64_t size;"),)
    return CType(f"{item.word}s", f"{name} ", _List, box, unbox, (*item.structs, *own))


def _tuple(items: Sequence[CType], fields: Sequence[str] | None) -> CType:
    names = [c_name(name) for name in fields] if fields else [f"item{index}" for index in range(len(items))]
    storage = type("Tuple", (Structure,), {"_fields_": [(name, item.storage) for name, item in zip(names, items)]})

    def box(boxes: Boxes, values: Sequence[object]) -> object:
        return storage(*[item.box(boxes, value) for item, value in zip(items, values)])

    def unbox(boxes: Boxes, boxed: Structure) -> tuple[object, ...]:
        return tuple(item.unbox(boxes, getattr(boxed, name)) for name, item in zip(names, items))

    word = "_".join(["tuple", *(item.word for item in items), *(fields or ()), "t"])
    own = f"opscript_{word}", " ".join(f"{item.spelling}{name};" for name, item in zip(names, items))
    return CType(word, f"{own[0]} ", storage, box, unbox, (*(each for item in items for each in item.structs), own))


# The words of C and C++, and the names that their usual headers and the prototypes themselves take.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval
    constexpr constinit const_cast continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
    union unsigned using virtual void volatile while xor xor_eq complex imaginary errno linux unix stdin stdout stderr
    I NULL EOF BUFSIZ NAN INFINITY DLTensor DLDataType call""".split()  # noqa: SIM905
)


def c_name(name: str, taken: Container[str] = ()) -> str:
    """The name, with underscores added until it is free in C."""
    while name in taken or name in _RESERVED or re.fullmatch(r"\w+_t|opscript_\w*[^_]", name):
        name += "_"
    return name
