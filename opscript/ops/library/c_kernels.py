"""Loading and calling kernels written in C. The structures here mirror those of the generated header."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from opscript import types
from opscript.errors import FormatError
from opscript.ops.library.contract import KernelError, joined
from opscript.ops.library.definitions import Kernel, define_operator
from opscript.ops.library.places import Place
from opscript.schema import FunctionSchema, parse_schema
from opscript.types import Array, Type, dtypes
from opscript.types.values import python_name

TABLE_SYMBOL = "opscript_operators_1"  # the number changes with the calling convention
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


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


_Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(DLDataType), c_int32, POINTER(c_int64))
_Boxed = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p)


class _TableRow(Structure):
    _fields_ = (("schema", c_char_p), ("kernel", c_void_p), ("shape_rule", c_char_p), ("method", c_bool))


class _CallState(Structure):
    _fields_ = (("allocate", _Allocate), ("message", ctypes.c_char * 256), ("call", ctypes.py_object))


class _Call:
    """One call: what it keeps alive, and the array behind each DLTensor that the kernel has seen."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alive: list[Any] = []
        self.arrays: dict[int, Array] = {}
        self.copies: list[tuple[Array, Array]] = []  # arguments that the kernel writes through a contiguous copy
        self.writing = False
        self.failure: BaseException | None = None

    def address_of(self, value: Any) -> int:
        self.alive.append(value)
        return ctypes.addressof(value)

    def box_tensor(self, array: Array) -> int:
        if self.writing and not array.flags.writeable:
            raise ValueError(f"{self.name} cannot write to a read-only array")
        plain = array
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            plain = np.array(array, array.dtype.newbyteorder("="), order="C")
            self.alive.append(plain)
            self.copies += [(array, plain)] * self.writing
        sizes = c_int64 * plain.ndim
        strides = list(itertools.accumulate(plain.shape[:0:-1], int.__mul__, initial=1))[: plain.ndim][::-1]
        tensor = DLTensor(
            plain.ctypes.data, 1, 0, plain.ndim, _box_dtype(plain.dtype), sizes(*plain.shape), sizes(*strides)
        )
        self.arrays[address := self.address_of(tensor)] = array
        return address

    def unbox_tensor(self, address: int | None) -> Array | None:
        if address and address not in self.arrays:
            raise KernelError(f"{self.name} returned a tensor that is neither from opscript_empty nor an argument")
        return self.arrays[address] if address else None


def _allocate(state: int, dtype: Any, ndim: int, shape: Any) -> int | None:
    call: _Call = _CallState.from_address(state).call
    try:
        return call.box_tensor(np.empty(shape[:ndim], _unbox_dtype(dtype.contents)))
    except BaseException as error:  # it cannot pass through C, so it waits for the kernel to return
        call.failure = error
        return None


_ALLOCATE = _Allocate(_allocate)
_BOXED_DTYPES: dict[dtypes.DType, DLDataType] = {}


def _box_dtype(dtype: dtypes.DType) -> DLDataType:
    if dtype not in _BOXED_DTYPES:
        if dtype.name not in dtypes.SPELLINGS:
            raise TypeError(f"a C kernel cannot take the dtype {dtype}")
        _BOXED_DTYPES[dtype] = DLDataType(_TYPE_CODES[dtype.name.rstrip("0123456789")], dtype.itemsize * 8, 1)
    return _BOXED_DTYPES[dtype]


def _unbox_dtype(boxed: DLDataType) -> dtypes.DType:
    kind = next((kind for kind, code in _TYPE_CODES.items() if code == boxed.code), "")
    name = kind if kind == "bool" else f"{kind}{boxed.bits}"
    if name not in dtypes.SPELLINGS or boxed.lanes != 1:
        raise KernelError(f"no dtype has the code {boxed.code}, {boxed.bits} bits and {boxed.lanes} lanes")
    return dtypes.named(name)


def _box_int(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise OverflowError(f"a C kernel cannot take {number}, which does not fit in 64 bits")
    return number


def _box_scalar(number: Any) -> _Scalar:
    if isinstance(number, complex):
        raise TypeError("a C kernel cannot take a complex Scalar")
    return _Scalar(number, _box_int(number), True) if isinstance(number, int) else _Scalar(number, 0, False)


def _box_string(call: _Call, text: str) -> int:
    if "\0" in text:
        raise ValueError("a C kernel cannot take a string with a null character")
    return call.address_of(ctypes.create_string_buffer(text.encode()))


class CType(NamedTuple):
    """How values of one type cross into C. A pointer is boxed as itself, and anything else as its address."""

    spelling: str
    storage: Any
    box: Callable[[_Call, Any], Any]  # gives what `storage` holds
    unbox: Callable[[_Call, Any], Any]  # takes the same

    @property
    def is_pointer(self) -> bool:
        return self.storage is c_void_p


def _list_type(spelling: str, item: CType) -> CType:
    def box(call: _Call, values: Sequence[Any]) -> _List:
        items = (item.storage * len(values))(*[item.box(call, value) for value in values])
        return _List(call.address_of(items), len(values))

    def unbox(call: _Call, boxed: _List) -> list[Any] | None:
        if boxed.size < 0 or (boxed.size and not boxed.items):
            return None
        return [item.unbox(call, each) for each in (item.storage * boxed.size).from_address(boxed.items or 0)]

    return CType(spelling, _List, box, unbox)


C_TYPES: dict[Type, CType] = {
    types.TENSOR: CType("DLTensor", c_void_p, _Call.box_tensor, _Call.unbox_tensor),
    types.BOOL: CType("bool", c_bool, lambda _, flag: flag, lambda _, flag: flag),
    types.INT: CType("int64_t", c_int64, lambda _, number: _box_int(number), lambda _, number: number),
    types.FLOAT: CType("double", c_double, lambda _, number: number, lambda _, number: number),
    types.STR: CType("char", c_void_p, _box_string, lambda _, address: address and ctypes.string_at(address).decode()),
    types.DTYPE: CType("DLDataType", DLDataType, lambda _, dtype: _box_dtype(dtype), lambda _, c: _unbox_dtype(c)),
    types.SCALAR: CType(
        "opscript_scalar", _Scalar, lambda _, x: _box_scalar(x), lambda _, c: c.integer if c.is_integer else c.real
    ),
}
for _item, _plural in {types.TENSOR: "tensors", types.BOOL: "bools", types.INT: "ints", types.FLOAT: "floats"}.items():
    C_TYPES[types.list_of(_item)] = _list_type(f"opscript_{_plural}", C_TYPES[_item])


def c_type(type_: Type) -> CType | None:
    return C_TYPES.get(types.without(type_, types.NONE))


class CKernel:
    """A boxed C function, callable as a kernel written in Python is."""

    def __init__(self, schema: FunctionSchema, address: int, library: str) -> None:
        self.schema, self.boxed_address, self.library = schema, address, library
        self._function = _Boxed(address)
        self._arguments = [C_TYPES[types.without(argument.type, types.NONE)] for argument in schema.arguments]
        self._returns = [C_TYPES[types.without(item.type, types.NONE)] for item in schema.returns]
        self._keywords = [python_name(argument.name) for argument in schema.arguments if argument.kwarg_only]

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_kernel, (self.library, self.schema.full_name)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        call, pointers = _Call(self.schema.full_name), []
        values = (*positional, *map(keywords.get, self._keywords))
        for argument, kind, value in zip(self.schema.arguments, self._arguments, values):
            call.writing = argument.is_write
            boxed = None if value is None else kind.box(call, value)
            pointers.append(boxed if value is None or kind.is_pointer else call.address_of((kind.storage * 1)(boxed)))
        call.writing = False
        slots = [(kind.storage * 1)() for kind in self._returns]
        state = _CallState(_ALLOCATE, b"", call)
        results = (c_void_p * len(slots))(*map(ctypes.addressof, slots))
        status = self._function(ctypes.addressof(state), (c_void_p * len(pointers))(*pointers), results)
        for array, written in call.copies:
            array[...] = written
        if call.failure is not None:
            raise call.failure
        if status:
            raise RuntimeError(f"{call.name}: {state.message.decode(errors='replace') or f'failed with {status}'}")
        return joined([kind.unbox(call, slot[0]) for kind, slot in zip(self._returns, slots)])


def _read_table(path: str) -> list[tuple[CKernel, _TableRow]]:
    library = ctypes.CDLL(path)  # never unloaded
    if not hasattr(library, TABLE_SYMBOL):
        raise FormatError(f"{path} holds no opscript operators", help="compile NS_glue.c into it, newly generated")
    table = ctypes.pointer(_TableRow.in_dll(library, TABLE_SYMBOL))
    rows = itertools.takewhile(lambda row: row.schema, map(table.__getitem__, itertools.count()))
    return [(CKernel(parse_schema(row.schema.decode()), row.kernel, path), row) for row in rows]


def _find_kernel(path: str, name: str) -> CKernel:
    return next(kernel for kernel, _ in _read_table(path) if kernel.schema.full_name == name)


def load(path: str) -> str:
    """Define the operators of a shared library, and return the name of their namespace."""
    for line, (kernel, row) in enumerate(_read_table(path), 1):
        kernels: dict[str, Kernel] = {"CPU": kernel} | ({"Meta": row.shape_rule.decode()} if row.shape_rule else {})
        define_operator(kernel.schema, Place(path, line, path), kernels=kernels, method=row.method)
    return kernel.schema.name.partition("::")[0]
