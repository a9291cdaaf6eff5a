"""A builtin that lets a function on arrays take and give another library's tensors, through DLPack's C exchange API.

It handles the usual call. Any other goes on with its arguments as they were, and is converted, or refused, in Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.hosts.cpython.cuda import ORDINAL, slot_offset, stream_word
from opscript.codegen.native.llvm import NULL, Function, Module, Val, i32, i64
from opscript.cuda.arrays import CudaArray, Layout
from opscript.cuda.driver import Stream, gpu_at
from opscript.ops.eager import dlpack
from opscript.ops.eager.frameworks import Exchange
from opscript.types import dtypes

# The builtin's `self` is a list: the function on arrays; None, or what to hand that and the converted arguments to;
# what converts a result in Python; a bit for each argument that may be written; the tensors that the function holds;
# and then constants.
TARGET, _AROUND, _WRAP_IN_PYTHON, _WRITTEN, _CAPTURED = range(5)
MAX_ARGUMENTS = 63
_MAX_PAIRS, _MAX_RANK, _MAX_DEPTH = 256, 16, 8
_DTYPES = [*(np.dtype(code) for code in "flde?ibhBHIL"), dtypes.named("bfloat16")]
_WRAP, _READ, _CURRENT_STREAM = 32, 40, 48  # in a DLPackExchangeAPI
_CPU, _CUDA, _OWNS_DATA, _ARRAY_BASE = 1, 2, 0x4, 48
_ORDINAL_BITS = 8  # a stream's handle and its device's number make one int
_BYTES_DATA = bytes.__basicsize__ - 1

# A call has a table of pairs: what the caller passed, what stands in for it (owned), and whether it may be written.
_PAIR, _PAIR_BYTES, _THEIRS, _OURS, _IS_WRITTEN = "{ptr, ptr, i64}", 24, 0, 8, 16


def make_context(
    constants: Sequence[object],
    around: Callable[..., object] | None,
    wrap_in_python: Callable[[object], object],
    written: Sequence[int],
    captured: Sequence[object],
) -> list[object]:
    return [None, around, wrap_in_python, sum(1 << position for position in written), tuple(captured), *constants]


def emit_bridge(exchange: Exchange) -> tuple[Module, list[object]]:
    """A module whose `entry` is the builtin, and the constants for its context. Tensors call into it when they die."""
    writer = _Bridge(exchange)
    for define in (writer.read, writer.enter, writer.release, writer.wrap, writer.leave, writer.entry):
        define()
    return writer.module, writer.constants


@functools.lru_cache(maxsize=256)
def _stream_for(key: int) -> Stream:
    handle, ordinal = divmod(key, 1 << _ORDINAL_BITS)
    return gpu_at(ordinal).stream(handle)


def _code_of(dtype: np.dtype[np.generic]) -> int:
    """A DLDataType, as one word."""
    return (dlpack.EXTRA_CODES.get(dtype.name) or dlpack.CODES[dtype.kind]) | dtype.itemsize * 8 << 8 | 1 << 16


class _Bridge:
    """Each function takes the context and the call's table first. One that gives null has set no exception."""

    f: Function
    context: Val
    table: Val

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.module = exchange, Module()
        self.constants: list[object] = []
        self.api = bytes(ctypes.c_void_p(exchange.table))

    @contextlib.contextmanager
    def _define(self, name: str) -> Iterator[Function]:
        self.module.declarations[name] = ""  # it may call itself
        with self.module.define(name, "ptr") as self.f:
            self.context, self.table = self.f.parameter("ptr"), self.f.parameter("ptr")
            yield self.f

    def _call_own(self, name: str, *arguments: Val) -> Val:
        return self.f.call("ptr", name, self.context, self.table, *arguments)

    def _item(self, position: int) -> Val:
        return self.f.load("ptr", self.f.load("ptr", self.context, py.LIST_ITEMS), 8 * position)

    def _constant(self, value: object) -> Val:
        if not any(value is each for each in self.constants):
            self.constants.append(value)
        return self._item(_CAPTURED + 1 + [id(each) for each in self.constants].index(id(value)))

    def _is(self, one: Val, other: Val) -> Val:
        return self.f.compare("eq", one, other)

    def _is_one_of(self, value: Val, classes: Sequence[type]) -> Val:
        cls, found = self.f.load("ptr", value, py.TYPE), Val("i1", "false")
        for each in classes:
            found = self.f.binary("or", found, self._is(cls, self._constant(each)))
        return found

    def _decline_if(self, condition: Val) -> None:
        with self.f.when(condition):
            self.f.call("void", "PyErr_Clear")
            self.f.finish(f"ret {NULL}")

    def _answers(self, function: object, expected: object, *arguments: Val) -> Val:
        """Whether a Python function gives this very object."""
        f = self.f
        call = "PyObject_CallOneArg" if arguments else "PyObject_CallNoArgs"
        f.call("void", "Py_DecRef", answer := f.call("ptr", call, self._constant(function), *arguments))
        return self._is(answer, self._constant(expected))

    def _api_function(self, at: int) -> Val:
        return self.f.load("ptr", self.f.load("ptr", self._constant(self.api), _BYTES_DATA), at)

    def _pair(self, index: Val) -> Val:
        return self.f.offset(self.f.offset(self.table, 8), index, _PAIR)

    @contextlib.contextmanager
    def _each_pair(self) -> Iterator[Val]:
        with self.f.count(i64(0), self.f.load("i64", self.table)) as index:
            yield self._pair(index)

    def _slots_of(self, sequence: Val) -> Val:
        """The address of the items of a list or a tuple."""
        f, slots = self.f, self.f.variable(self.f.offset(sequence, py.TUPLE_ITEMS))
        with f.when(self._is_one_of(sequence, [list])):
            slots.set(f.load("ptr", sequence, py.LIST_ITEMS))
        return slots.get()

    def _is_shared(self, value: Val) -> Val:
        return self.f.compare("ne", self.f.load("i32", value), 1)

    def read(self) -> None:
        """A new array on a tensor's memory, with the tensor as its base."""
        with self._define("read") as f:
            tensor, view = f.parameter("ptr"), f.slot(f"[{dlpack.TENSOR_BYTES // 8} x i64]")
            self._decline_if(f.compare("ne", f.call("i32", self._api_function(_READ), tensor, view), 0))
            is_on_gpu = f.compare("eq", device := f.load("i32", view, dlpack.DEVICE), _CUDA)
            self._decline_if(f.select(is_on_gpu, Val("i1", "false"), f.compare("ne", device, _CPU)))
            rank, data = f.load("i32", view, dlpack.RANK), f.load("ptr", view, dlpack.DATA)
            self._decline_if(f.binary("or", f.compare("ugt", rank, _MAX_RANK), self._is(data, NULL)))
            self._decline_if(f.compare("eq", self._answers(self.exchange.is_lazy, False, tensor), 0))
            code, dtype = f.load("i32", view, dlpack.CODE), NULL
            for each in _DTYPES:
                dtype = f.select(f.compare("eq", code, _code_of(each)), self._constant(each), dtype)
            self._decline_if(self._is(dtype, NULL))
            itemsize = f.convert("zext", f.binary("lshr", f.load("i8", view, dlpack.CODE + 1), 3), "i64")
            strides = f.slot(f"[{_MAX_RANK} x i64]")
            with f.count(i64(0), f.convert("zext", rank, "i64")) as dim:
                stride = f.load("i64", f.offset(f.load("ptr", view, dlpack.STRIDES), dim, "i64"))
                f.store(f.binary("mul", stride, itemsize), f.offset(strides, dim, "i64"))
            f.call("void", "Py_IncRef", dtype)
            layout = (
                rank,
                f.load("ptr", view, dlpack.SHAPE),
                strides,
                f.offset(data, f.load("i64", view, dlpack.BYTE_OFFSET)),
            )
            cls = f.select(is_on_gpu, self._constant(Layout), self._constant(np.ndarray))
            array = f.call("ptr", "PyArray_NewFromDescr", cls, dtype, *layout, i32(py.WRITEABLE), NULL)
            self._decline_if(self._is(array, NULL))
            f.call("void", "Py_IncRef", tensor)
            f.store(tensor, array, _ARRAY_BASE)
            with f.when(is_on_gpu):
                f.finish(f"ret {self._on_current_stream(array, f.load('i32', view, dlpack.DEVICE + 4))}")
            f.finish(f"ret {array}")

    def _current_stream(self, ordinal: Val) -> Val:
        """A new reference to the Stream that the library queues its work on, or null."""
        f, handle, found = self.f, self.f.slot("i64"), self.f.variable(NULL)
        with f.when(
            f.compare("eq", f.call("i32", self._api_function(_CURRENT_STREAM), i32(_CUDA), ordinal, handle), 0)
        ):
            key = f.binary(
                "or", f.binary("shl", f.load("i64", handle), _ORDINAL_BITS), f.convert("zext", ordinal, "i64")
            )
            with f.when(f.compare("ne", number := f.call("ptr", "PyLong_FromLongLong", key), NULL)):
                found.set(f.call("ptr", "PyObject_CallOneArg", self._constant(_stream_for), number))
                f.call("void", "Py_DecRef", number)
        return found.get()

    def _on_current_stream(self, layout: Val, ordinal: Val) -> Val:
        """A new CudaArray, which takes over the reference to its layout."""
        f, stream, array = self.f, self._current_stream(ordinal), self.f.variable(NULL)
        with f.when(f.compare("ne", stream, NULL)):
            array.set(f.call("ptr", "PyType_GenericAlloc", self._constant(CudaArray), i64(0)))
        with f.when(self._is(array.get(), NULL)):
            f.call("void", "Py_DecRef", layout)
            f.call("void", "Py_DecRef", stream)
            self._decline_if(Val("i1", "true"))
        f.store(layout, array.get(), slot_offset(CudaArray, "layout"))
        f.store(stream, array.get(), slot_offset(CudaArray, "stream"))
        return array.get()

    def enter(self) -> None:
        """What stands in for an argument, borrowed. It is the argument itself if that holds no tensor."""
        with self._define("enter") as f:
            value, is_written, depth = map(f.parameter, ("ptr", "i64", "i64"))
            is_tensor, made = self._is_one_of(value, self.exchange.classes), f.variable(NULL)
            with f.when(f.compare("eq", f.binary("or", is_tensor, self._is_one_of(value, [tuple, list])), 0)):
                f.finish(f"ret {value}")
            with self._each_pair() as pair, f.when(f.binary("and", is_tensor, self._is(f.load("ptr", pair), value))):
                f.store(f.binary("or", f.load("i64", pair, _IS_WRITTEN), is_written), pair, _IS_WRITTEN)
                f.finish(f"ret {f.load('ptr', pair, _OURS)}")
            with f.when(is_tensor):
                made.set(self._call_own("read", value))
            with f.when(f.compare("eq", is_tensor, 0)):
                made.set(self._enter_sequence(value, is_written, depth))
            count = f.load("i64", self.table)
            with f.when(f.binary("or", self._is(made.get(), NULL), f.compare("eq", count, _MAX_PAIRS))):
                f.call("void", "Py_DecRef", made.get())
                self._decline_if(Val("i1", "true"))
            f.call("void", "Py_IncRef", value)  # another thread may take it out of its list
            for at, field in ((_THEIRS, value), (_OURS, made.get()), (_IS_WRITTEN, is_written)):
                f.store(field, self._pair(count), at)
            f.store(f.binary("add", count, 1), self.table)
            f.finish(f"ret {made.get()}")

    def _enter_sequence(self, sequence: Val, is_written: Val, depth: Val) -> Val:
        """A new list or tuple of what stands in for the items. It returns at once if they all stand for themselves."""
        f, length, items = self.f, self.f.load("i64", sequence, py.LENGTH), self.f.slot(f"[{_MAX_PAIRS} x ptr]")
        self._decline_if(f.compare("eq", depth, _MAX_DEPTH))
        with f.when(f.compare("sgt", length, _MAX_PAIRS)):  # most likely of numbers; if not, Python sees to it
            f.finish(f"ret {sequence}")
        has_changed = f.variable(Val("i1", "false"))
        with f.count(i64(0), length) as index:
            item = f.load("ptr", f.offset(self._slots_of(sequence), index, "ptr"))
            found = self._call_own("enter", item, is_written, f.binary("add", depth, 1))
            self._decline_if(
                f.binary("or", self._is(found, NULL), f.compare("ne", f.load("i64", sequence, py.LENGTH), length))
            )
            f.store(found, f.offset(items, index, "ptr"))
            has_changed.set(f.binary("or", has_changed.get(), f.compare("ne", found, item)))
        with f.when(f.compare("eq", has_changed.get(), 0)):
            f.finish(f"ret {sequence}")
        made = f.variable(NULL)
        for cls, create in ((list, "PyList_New"), (tuple, "PyTuple_New")):
            with f.when(self._is_one_of(sequence, [cls])):
                made.set(f.call("ptr", create, length))
        self._decline_if(self._is(made.get(), NULL))
        with f.count(i64(0), length) as index:
            f.call("void", "Py_IncRef", item := f.load("ptr", f.offset(items, index, "ptr")))
            f.store(item, f.offset(self._slots_of(made.get()), index, "ptr"))
        return made.get()

    def release(self) -> None:
        """The deleter of a DLManagedTensorVersioned, which any thread may call, at any time."""
        with self.module.define("release") as f:
            managed = f.parameter("ptr")
            with f.when(f.compare("ne", f.call("i32", "Py_IsInitialized"), 0)):
                state = f.call("i32", "PyGILState_Ensure")
                f.call("void", "Py_DecRef", f.load("ptr", managed, dlpack.OWNER))
                f.call("void", "PyGILState_Release", state)
            f.call("void", "free", managed)

    def wrap(self) -> None:
        """A new tensor on an array that nothing else can reach."""
        with self._define("wrap") as f:
            given = f.parameter("ptr")
            struct, device, wanted = f.variable(given), f.variable(i64(_CPU)), py.WRITEABLE | py.ALIGNED
            self._decline_if(self._is_shared(given))
            with f.when(is_on_gpu := self._is_one_of(given, [CudaArray])):
                struct.set(f.load("ptr", given, slot_offset(CudaArray, "layout")))
                device.set(self._device_of_result(given, struct.get()))
            with f.when(f.compare("eq", is_on_gpu, 0)):
                base = f.load("ptr", given, _ARRAY_BASE)
                owner = f.select(self._is(base, NULL), given, base)
                self._decline_if(f.compare("eq", self._is_one_of(owner, [np.ndarray]), 0))
                self._decline_if(self._is_shared(owner))
                self._decline_if(f.compare("eq", f.binary("and", f.load("i32", owner, py.ARRAY_FLAGS), _OWNS_DATA), 0))
            array = struct.get()
            self._decline_if(f.compare("ne", f.binary("and", f.load("i32", array, py.ARRAY_FLAGS), wanted), wanted))
            dtype, code = f.load("ptr", array, py.ARRAY_DESCR), i32(0)
            for each in _DTYPES:
                code = f.select(self._is(dtype, self._constant(each)), i32(_code_of(each)), code)
            rank = f.convert("zext", f.load("i32", array, py.ARRAY_RANK), "i64")
            self._decline_if(f.compare("eq", code, 0))
            itemsize = f.convert("zext", f.binary("and", f.binary("lshr", code, 11), 31), "i64")
            with f.count(i64(0), rank) as dim:
                self._decline_if(f.compare("slt", self._stride(array, dim), 0))

            header = dlpack.TENSOR + dlpack.TENSOR_BYTES
            managed = f.call("ptr", "malloc", f.binary("add", f.binary("mul", rank, 8), header))
            self._decline_if(self._is(managed, NULL))
            strides = f.offset(managed, header)
            with f.count(i64(0), rank) as dim:
                f.store(f.binary("udiv", self._stride(array, dim), itemsize), f.offset(strides, dim, "i64"))
            f.call("void", "Py_IncRef", array)
            fields = {0: i64(1), dlpack.OWNER: array, dlpack.DELETER: Val("ptr", "@release"), dlpack.FLAGS: i64(0)}
            for at, field in fields.items():
                f.store(field, managed, at)
            fields = {dlpack.DATA: f.load("ptr", array, py.ARRAY_DATA), dlpack.DEVICE: device.get(), dlpack.CODE: code}
            fields |= {dlpack.RANK: f.convert("trunc", rank, "i32"), dlpack.SHAPE: f.load("ptr", array, py.ARRAY_SHAPE)}
            for at, field in (fields | {dlpack.STRIDES: strides, dlpack.BYTE_OFFSET: i64(0)}).items():
                f.store(field, managed, dlpack.TENSOR + at)
            tensor = f.slot("ptr")
            self._decline_if(f.compare("ne", f.call("i32", self._api_function(_WRAP), managed, tensor), 0))
            f.finish(f"ret {f.load('ptr', tensor)}")

    def _device_of_result(self, array: Val, layout: Val) -> Val:
        """Its DLDevice, as one word. It must be memory that native code has just allocated, on the library's stream."""
        f, stream = self.f, self.f.load("ptr", array, slot_offset(CudaArray, "stream"))
        is_new = self._is_one_of(f.load("ptr", layout, _ARRAY_BASE), [type(datetime.datetime_CAPI)])  # a capsule
        self._decline_if(f.binary("or", self._is_shared(layout), f.compare("eq", is_new, 0)))
        ordinal = f.convert("ptrtoint", stream_word(f, stream, ORDINAL), "i64")
        f.call("void", "Py_DecRef", current := self._current_stream(f.convert("trunc", ordinal, "i32")))
        self._decline_if(f.compare("ne", current, stream))
        return f.binary("or", f.binary("shl", ordinal, 32), _CUDA)

    def _stride(self, array: Val, dim: Val) -> Val:
        return self.f.load("i64", self.f.offset(self.f.load("ptr", array, py.ARRAY_STRIDES), dim, "i64"))

    def leave(self) -> None:
        """A new reference to what the caller gets for a result. A list or tuple that is ours alone changes in place."""
        with self._define("leave") as f:
            value = f.parameter("ptr")
            with self._each_pair() as pair, f.when(self._is(f.load("ptr", pair, _OURS), value)):
                f.call("void", "Py_IncRef", theirs := f.load("ptr", pair, _THEIRS))
                f.finish(f"ret {theirs}")
            with f.when(self._is_one_of(value, [np.ndarray, CudaArray])):
                f.finish(f"ret {self._call_own('wrap', value)}")
            with f.when(f.compare("eq", self._is_one_of(value, [int, float, bool, str, type(None)]), 0)):
                is_tuple = f.call("i32", "PyType_IsSubtype", f.load("ptr", value, py.TYPE), self._constant(tuple))
                is_sequence = f.binary("or", f.compare("ne", is_tuple, 0), self._is_one_of(value, [list]))
                self._decline_if(f.binary("or", f.compare("eq", is_sequence, 0), self._is_shared(value)))
                with f.count(i64(0), f.load("i64", value, py.LENGTH)) as index:
                    item = f.load("ptr", slot := f.offset(self._slots_of(value), index, "ptr"))
                    self._decline_if(self._is(found := self._call_own("leave", item), NULL))
                    f.store(found, slot)
                    f.call("void", "Py_DecRef", item)
            f.call("void", "Py_IncRef", value)
            f.finish(f"ret {value}")

    def entry(self) -> None:
        with self.module.define("entry", "ptr") as f:
            self.f = f
            self.context, given, count, keywords = map(f.parameter, ("ptr", "ptr", "i64", "ptr"))
            self.table = f.slot(f"[{1 + _MAX_PAIRS * _PAIR_BYTES // 8} x i64]")
            f.store(i64(0), self.table)
            arguments, as_given = f.variable(given), f.label()
            converted = f.offset(f.slot(f"[{1 + MAX_ARGUMENTS} x ptr]"), 8)
            self._convert_arguments(given, count, keywords, converted, as_given)
            self._check_modes(as_given)
            with self._each_pair() as pair, f.when(f.compare("ne", f.load("i64", pair, _IS_WRITTEN), 0)):
                self._note_write(f.load("ptr", pair, _THEIRS), as_given)
            arguments.set(converted)
            f.place(as_given)
            f.call("void", "PyErr_Clear")
            f.call("void", "Py_IncRef", target := self._item(TARGET))
            is_converted, around = f.compare("ne", arguments.get(), given), self._item(_AROUND)
            goes_around = f.binary("and", is_converted, f.compare("ne", around, self._constant(None)))
            f.store(target, with_target := f.offset(converted, -8))
            call = [f.select(goes_around, *pair) for pair in ((around, target), (with_target, arguments.get()))]
            length = f.binary("add", count, f.convert("zext", goes_around, "i64"))
            result = f.variable(f.call("ptr", "PyObject_Vectorcall", *call, length, keywords))
            f.call("void", "Py_DecRef", target)
            with f.when(f.binary("and", is_converted, f.compare("ne", result.get(), NULL))):
                result.set(self._call_own("leave", raw := result.get()))
                with f.when(self._is(result.get(), NULL)):
                    result.set(f.call("ptr", "PyObject_CallOneArg", self._item(_WRAP_IN_PYTHON), raw))
                f.call("void", "Py_DecRef", raw)
            self._drop_pairs(f.compare("ne", result.get(), NULL))
            f.finish(f"ret {result.get()}")

    def _convert_arguments(self, given: Val, count: Val, keywords: Val, converted: Val, declined: str) -> None:
        f, total = self.f, self.f.variable(count)
        written = f.call("i64", "PyLong_AsLongLong", self._item(_WRITTEN))
        with f.when(f.compare("ne", keywords, NULL)):
            f.jump_if(f.compare("ne", written, 0), declined)  # the bits go by position
            total.set(f.binary("add", count, f.load("i64", keywords, py.LENGTH)))
        f.jump_if(f.compare("sgt", total.get(), MAX_ARGUMENTS), declined)
        with f.count(i64(0), total.get()) as index:
            is_written = f.binary("and", f.binary("lshr", written, index), 1)
            found = self._call_own("enter", f.load("ptr", f.offset(given, index, "ptr")), is_written, i64(0))
            f.jump_if(self._is(found, NULL), declined)
            f.store(found, f.offset(converted, index, "ptr"))
        f.jump_if(f.compare("eq", f.load("i64", self.table), 0), declined, "")

    def _check_modes(self, declined: str) -> None:
        f, exchange = self.f, self.exchange
        for question, answer in exchange.usual_modes:
            f.jump_unless(self._answers(question, answer), declined)
        with f.when(f.compare("eq", self._answers(exchange.records_gradients, False), 0)):
            with self._each_pair() as pair, f.when(self._is_one_of(tensor := f.load("ptr", pair), exchange.classes)):
                f.jump_unless(self._answers(exchange.needs_gradient, False, tensor), declined)
            with f.count(i64(0), f.load("i64", captured := self._item(_CAPTURED), py.LENGTH)) as index:
                tensor = f.load("ptr", f.offset(self._slots_of(captured), index, "ptr"))
                f.jump_unless(self._answers(exchange.needs_gradient, False, tensor), declined)

    def _note_write(self, value: Val, declined: str) -> None:
        f = self.f
        with f.when(self._is_one_of(value, self.exchange.classes)):
            f.jump_if(self._is(single := f.call("ptr", "PyTuple_New", i64(1)), NULL), declined)
            f.call("void", "Py_IncRef", value)
            f.store(value, single, py.TUPLE_ITEMS)
            is_noted = self._answers(self.exchange.note_writes, None, single)
            f.call("void", "Py_DecRef", single)
            f.jump_unless(is_noted, declined)

    def _drop_pairs(self, has_succeeded: Val) -> None:
        """The last first, so that a list lets go of its arrays before they are looked at."""
        f, count = self.f, self.f.load("i64", self.table)
        with f.count(i64(0), count) as age:
            pair = self._pair(f.binary("sub", f.binary("sub", count, 1), age))
            ours = f.load("ptr", pair, _OURS)
            is_kept = f.binary("and", self._is_shared(ours), self._is_one_of(ours, [np.ndarray]))
            with f.when(f.binary("and", is_kept, has_succeeded)):
                self._answers(self.exchange.keep_memory, None, ours)
                f.call("void", "PyErr_Clear")
            f.call("void", "Py_DecRef", ours)
            f.call("void", "Py_DecRef", f.load("ptr", pair, _THEIRS))
