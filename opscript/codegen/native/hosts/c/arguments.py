"""Reading the arguments that C gives, and the state in a handle. An argument that does not fit gets a message."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from opscript import types
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.frame import Device, Frame
from opscript.codegen.native.hosts.c import state
from opscript.codegen.native.hosts.c.host import CHost, Message
from opscript.codegen.native.llvm import NULL, TRUE, UNLIKELY, Val, i64
from opscript.codegen.native.plan import Plan, Storage
from opscript.codegen.native.plan.steps import Destination, ListDestination
from opscript.codegen.native.signature import MAX_SIZE, ArraySpec, ListSpec, NumberSpec, SequenceSpec, Spec
from opscript.ops.library.c_types import field_offsets
from opscript.types import Type, sizes
from opscript.types.sizes import Size, Symbol

Expect = Callable[[Val, Message], None]
_NUMBERS = {bool: "i8", int: "i64", float: "double"}


class Arguments:
    def __init__(self, plan: Plan, frame: Frame, host: CHost, function: str) -> None:
        self.plan, self.f, self.frame, self.host, self.function = plan, frame.f, frame, host, function
        self.mismatch = self.f.label()  # another version may fit
        self.destinations: Iterator[Destination] = iter(plan.arguments)
        self._bound: set[Symbol] = set()
        self._equalities: list[tuple[Val, Size, Expect, str]] = []
        self._names: dict[Storage, str] = {}
        self._lists: list[tuple[Val, ListDestination]] = []

    def require(self, condition: Val, message: Message) -> None:
        with self.f.when(self.f.binary("xor", condition, TRUE), UNLIKELY):
            self.host.complain([f"{self.function}: ", *message])

    def _prefer(self, condition: Val, _: Message) -> None:
        self.f.jump_unless(condition, self.mismatch)

    def receive(self, name: str, type_: Type, spec: Spec, value: Val) -> None:
        """`value` is a tensor's own pointer, or the address of anything else."""
        f = self.f
        self.require(f.compare("ne", value, NULL), [f"'{name}' is NULL"])
        match spec:
            case ArraySpec():
                self._names[self._tensor(f"'{name}'", spec, value, self.require)] = name
            case NumberSpec(cls):
                self._number(cls, value)
            case ListSpec():
                items, count = f.load("ptr", value), f.load("i64", value, 8)
                is_there = f.binary("or", f.compare("ne", items, NULL), f.compare("eq", count, 0))
                self.require(f.binary("and", is_there, f.compare("ult", count, MAX_SIZE)), [f"'{name}' is no list"])
                destination = next(self.destinations)
                assert isinstance(destination, ListDestination)
                self.frame.set(destination.length, count)
                self._lists.append((items, destination))
            case SequenceSpec(_, items_specs):
                assert isinstance(type_, types.TupleType)
                for position, (item, offset) in enumerate(zip(items_specs, field_offsets(type_))):
                    field = f.load("ptr", value, offset) if isinstance(item, ArraySpec) else f.offset(value, offset)
                    self.receive(f"{name}[{position}]", type_.items[position], item, field)

    def receive_state(self, spec: Spec, slot: Val) -> Storage | None:
        f = self.f
        cls = np.ndarray if isinstance(spec, ArraySpec) else spec.cls if isinstance(spec, NumberSpec) else type(None)
        self._prefer(f.compare("eq", f.load("i64", slot), state.KINDS.index(cls)), [])
        if isinstance(spec, NumberSpec):
            self._number(cls, f.offset(slot, state.VALUE))
        return (
            self._tensor("", spec, f.load("ptr", slot, state.VALUE), self._prefer)
            if isinstance(spec, ArraySpec)
            else None
        )

    def _number(self, cls: type, address: Val) -> None:
        symbol, number = next(self.destinations), self.f.load(_NUMBERS[cls], address)
        assert isinstance(symbol, Symbol)
        self.frame.set(symbol, self.f.compare("ne", number, 0) if cls is bool else number)

    def _tensor(self, name: str, spec: ArraySpec, tensor: Val, expect: Expect) -> Storage:
        f, storage, rank = self.f, next(self.destinations), len(spec.shape)
        assert isinstance(storage, Storage)
        expect(f.compare("eq", f.load("i32", tensor, dlpack.DEVICE), dlpack.CPU), [f"{name} must be on the CPU"])
        dtype, has_rank = f.load("i32", tensor, dlpack.DTYPE), f.load("i32", tensor, dlpack.RANK)
        expect(f.compare("eq", dtype, dlpack.packed_dtype(spec.dtype)), [f"{name} must have the dtype {spec.dtype}"])
        expect(f.compare("eq", has_rank, rank), [f"{name} must have rank {rank}, not ", has_rank])
        shape, strides = (f.load("ptr", tensor, at) for at in (dlpack.SHAPE, dlpack.STRIDES))
        if rank:
            expect(f.compare("ne", shape, NULL), [f"{name} has no shape"])
        count = i64(1)
        for dim in reversed(range(rank)):
            extent = f.load("i64", shape, 8 * dim)
            self._match(extent, spec.shape[dim], expect, f"size {dim} of {name}")
            with f.when(f.binary("and", f.compare("ne", strides, NULL), f.compare("sgt", extent, 1))):
                is_dense = f.compare("eq", f.load("i64", strides, 8 * dim), count)
                expect(
                    TRUE if 0 in spec.shape else is_dense,
                    [f"{name} must be contiguous"],
                )
            pair = f.call("{i64, i1}", "llvm.umul.with.overflow.i64", count, extent)
            count = f.op("i64", f"extractvalue {pair}, 0")
            fits = f.binary(
                "and", f.compare("ult", count, MAX_SIZE), f.compare("eq", f.op("i1", f"extractvalue {pair}, 1"), 0)
            )
            expect(fits, [f"{name} has a negative size, or is too large"])
        start = f.load("ptr", tensor, dlpack.DATA)
        expect(f.binary("or", f.compare("ne", start, NULL), f.compare("eq", count, 0)), [f"{name} has no data"])
        data = f.offset(start, f.load("i64", tensor, dlpack.BYTE_OFFSET))
        low_bits = f.binary("and", f.convert("ptrtoint", data, "i64"), spec.dtype.alignment - 1)
        expect(f.compare("eq", low_bits, 0), [f"the data of {name} are not aligned"])
        self.frame.set(storage, data)
        return storage

    def _match(self, found: Val, wanted: Size, expect: Expect, what: str) -> None:
        symbol = sizes.as_symbol(wanted)
        if symbol is None or symbol in self._bound:
            self._equalities.append((found, wanted, expect, what))
            return
        self._bound.add(symbol)
        self.frame.set(symbol, found)
        least = int(symbol.low)
        expect(self.f.compare("sge", found, least), [f"{what} must be at least {least}, not ", found])

    def settle(self, device: Device) -> None:
        """The checks that need every argument to have been seen. Then the device is opened."""
        f, frame, emitter = self.f, self.frame, self.frame.emitter()
        for found, wanted, expect, what in self._equalities:
            size, formula = emitter.size(wanted), "" if isinstance(wanted, int) else f"{wanted} = "
            expect(f.compare("eq", found, size), [f"{what} must be {formula}", size, ", not ", found])
        for guard in self.plan.guards:
            self._prefer(emitter.value(guard), [])
        for one, other in itertools.combinations(self._names, 2):
            if one.is_written or other.is_written:
                message = f"'{self._names[one]}' and '{self._names[other]}' overlap, and one of them is written to"
                self.require(f.binary("xor", frame.overlap(one, other), TRUE), [message])
        device.open()
        for items, (storage, length) in self._lists:
            size = f.binary("mul", frame.symbol(length, "i64"), storage.dtype.itemsize)
            device.reserve(storage, size)
            f.copy(frame.pointer(storage), items, size)
