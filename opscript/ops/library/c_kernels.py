"""Loading and calling kernels written in C, by the convention of the generated header."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from ctypes import POINTER, Structure, addressof, c_bool, c_char_p, c_int32, c_int64, c_void_p
from typing import NoReturn

import numpy as np

from opscript.errors import FormatError
from opscript.ops.core.generated import define
from opscript.ops.library.c_types import Boxes, CType, DLDataType, c_type, unbox_dtype
from opscript.ops.library.definitions import Kernel, define_operator
from opscript.ops.library.places import Place
from opscript.schema import Argument, FunctionSchema, parse_schema
from opscript.types.values import python_name

TABLE_SYMBOL = "opscript_operators_1"  # the number changes with the calling convention

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int32, POINTER(c_int64))
_Boxed = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p)


class _TableRow(Structure):
    _fields_ = (("schema", c_char_p), ("kernel", c_void_p), ("shape_rule", c_char_p), ("method", c_bool))


class _CallState(Structure):
    _fields_ = (("allocate", _Allocate), ("message", ctypes.c_char * 256))


class _Frame(Boxes):
    """The memory of one call. It is used again, since laying it out costs more than a small kernel does.

    An argument that is a pointer stands in `pointers` itself. Any other has a cell, to which its entry points.
    """

    def __init__(self, name: str, arguments: list[CType], returns: list[CType]) -> None:
        super().__init__(name)
        self.failure: BaseException | None = None
        self.state = _CallState(_Allocate(self._allocate))
        self.cells = [(kind.storage * 1)() for kind in arguments]
        self.results = [(kind.storage * 1)() for kind in returns]
        self.pointers = (c_void_p * len(arguments))(*map(addressof, self.cells))
        self.passed = ctypes.byref(self.state), self.pointers, (c_void_p * len(returns))(*map(addressof, self.results))

    def _allocate(self, state: int, dtype: int, ndim: int, shape: ctypes.Array[c_int64]) -> int | None:
        try:
            return self.box_tensor(np.empty(shape[:ndim], unbox_dtype(DLDataType.from_address(dtype))))
        except BaseException as error:  # it cannot pass through C, so it waits for the kernel to return
            self.failure = error
            return None

    def write_back(self) -> None:
        while self.copies:
            array, written = self.copies.pop(0)
            array[...] = written

    def fail(self, status: int) -> NoReturn:
        message = self.state.message.decode(errors="replace") or f"failed with {status}"
        raise self.failure or RuntimeError(f"{self.name}: {message}")

    def reset(self) -> None:
        """Ready it for the next call after one that failed."""
        self.copies, self.writing, self.failure, self.state.message = [], False, None, b""


_CALL = """
def call({parameters}):
 try: frame = idle.pop()
 except IndexError: frame = new_frame()
 try:
  {boxing}
  status = function(*frame.passed)
  if frame.copies: frame.write_back()
  if status or frame.failure: frame.fail(status)
  return {results}
 except BaseException:
  frame.reset()
  raise
 finally:
  frame.alive.clear(); frame.arrays.clear(); idle.append(frame)
"""


def _c_type(item: Argument) -> CType:
    if (found := c_type(item.type)) is None:
        raise FormatError(f"a C kernel cannot take or return the type {item.declared.spelling}")
    return found


def _caller(schema: FunctionSchema, address: int) -> Callable[..., object]:
    """A function of every argument by position, written out so that it has no loop."""
    arguments, returns = list(map(_c_type, schema.arguments)), list(map(_c_type, schema.returns))
    scope: dict[str, object] = {}
    boxing, results = ["pass"], []
    for index, (argument, kind) in enumerate(zip(schema.arguments, arguments)):
        scope[f"box{index}"] = kind.box
        place = f"frame.pointers[{index}]" if kind.is_pointer else f"frame.cells[{index}][0]"
        line = f"{place} = box{index}(frame, a{index})"
        boxing.append(f"frame.writing = True; {line}; frame.writing = False" if argument.is_write else line)
    for index, kind in enumerate(returns):
        scope[f"unbox{index}"], scope[f"zero{index}"] = kind.unbox, (kind.storage * 1)()[0]
        boxing.append(f"frame.results[{index}][0] = zero{index}")
        results.append(f"unbox{index}(frame, frame.results[{index}][0])")
    parameters = ", ".join(f"a{index}" for index in range(len(arguments)))
    source = _CALL.format(parameters=parameters, boxing="\n  ".join(boxing), results=", ".join(results))
    new_frame = functools.partial(_Frame, schema.full_name, arguments, returns)
    return define(source, function=_Boxed(address), idle=[], new_frame=new_frame, **scope)


class CKernel:
    """A boxed C function, callable as a kernel written in Python is."""

    def __init__(self, schema: FunctionSchema, address: int, library: str) -> None:
        self.schema, self.boxed_address, self.library = schema, address, library
        _BY_ADDRESS[address] = self
        self._keywords = [python_name(argument.name) for argument in schema.arguments if argument.kwarg_only]

    def __reduce__(self) -> tuple[object, ...]:
        return _find_kernel, (self.library, self.schema.full_name)

    @functools.cached_property
    def _call(self) -> Callable[..., object]:
        return _caller(self.schema, self.boxed_address)

    def __call__(self, /, *positional: object, **keywords: object) -> object:
        if keywords:
            return self._call(*positional, *map(keywords.get, self._keywords))
        return self._call(*positional)


_BY_ADDRESS: dict[int, CKernel] = {}  # libraries are never unloaded


def kernel_at(address: int) -> CKernel:
    return _BY_ADDRESS[address]


def _read_table(path: str) -> list[tuple[CKernel, _TableRow]]:
    library = ctypes.CDLL(path)  # never unloaded
    if not hasattr(library, TABLE_SYMBOL):
        raise FormatError(f"{path} holds no opscript operators", help="compile NS_glue.c into it, newly generated")
    table = ctypes.pointer(_TableRow.in_dll(library, TABLE_SYMBOL))
    rows = itertools.takewhile(lambda row: row.schema, map(table.__getitem__, itertools.count()))
    return [(CKernel(parse_schema(row.schema.decode()), row.kernel, path), row) for row in rows]


def kernels_in(path: str) -> dict[str, CKernel]:
    """A shared library's kernels, by `ns::name.overload`."""
    return {kernel.schema.full_name: kernel for kernel, _ in _read_table(path)}


def _find_kernel(path: str, name: str) -> CKernel:
    return kernels_in(path)[name]


def load(path: str) -> str:
    """Define the operators of a shared library, and return the name of their namespace."""
    if not (table := _read_table(path)):
        raise FormatError(f"{path} holds no kernels", help="import the module that was generated with it")
    for line, (kernel, row) in enumerate(table, 1):
        kernels: dict[str, Kernel] = {"CPU": kernel} | ({"Meta": row.shape_rule.decode()} if row.shape_rule else {})
        define_operator(kernel.schema, Place(path, line, path), kernels=kernels, method=row.method)
    return kernel.schema.name.partition("::")[0]
