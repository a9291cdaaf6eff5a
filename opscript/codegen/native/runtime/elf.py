"""Loading x86-64 ELF objects. LLVM's linker could too, but loading LLVM would add a fifth to a cached start."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opscript.codegen.native.expressions import Unsupported
from opscript.types.memory import rounded_up

_HEADER = struct.Struct("<4s14xH20xQ12xH")  # the magic, the machine, where the sections are, and how many
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<IBxHQ8x"), struct.Struct("<QIIq")
_WORD, _DISTANCE = struct.Struct("<Q"), struct.Struct("<i")
_MAGIC, _X86_64 = b"\x7fELF", 62
_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8  # kinds of section
_WRITABLE, _LOADED = 1, 2  # their flags
_ABSOLUTE, _RELATIVE, _CALL, _THROUGH_TABLE = 1, 2, 4, (9, 41, 42)  # kinds of relocation

# What the process defines may be too far away for 32 bits. A stub is a jump through the address that follows it.
_STUB = struct.Struct("<8sQ")
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int  # 0 if it is undefined
    offset: int


class _Object:
    def __init__(self, data: bytes) -> None:
        *_, table, count = _HEADER.unpack_from(data)
        self.data = data
        self.sections = [_Section(*_SECTION.unpack_from(data, table + at * _SECTION.size)) for at in range(count)]
        self.symbols = list(self._read_symbols())
        self.places: dict[int, int] = {}  # of the loaded sections, by their numbers

    def contents(self, section: _Section) -> bytes:
        return b"" if section.kind == _ZEROS else self.data[section.start : section.start + section.size]

    def _read_symbols(self) -> Iterator[_Symbol]:
        for table in (each for each in self.sections if each.kind == _SYMBOL_TABLE):
            names = self.contents(self.sections[table.link])
            for start, info, section, offset in _SYMBOL.iter_unpack(self.contents(table)):
                yield _Symbol(names[start : names.index(0, start)].decode(), info >> 4 != 0, section, offset)

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """The place, the kind, the symbol and the addend of each."""
        for table in (each for each in self.sections if each.kind == _RELOCATIONS and each.info in self.places):
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self.contents(table)):
                yield self.places[table.info] + offset, kind, self.symbols[symbol], addend


def can_load(data: bytes) -> bool:
    return _HEADER.unpack_from(data)[:2] == (_MAGIC, _X86_64)


class Image:
    """Objects side by side in memory, which is freed with this. `address_of` gives what none of them defines."""

    def __init__(self, objects: Sequence[bytes], address_of: Callable[[str], int]) -> None:
        parsed = list(map(_Object, objects))
        shared = [(each, symbol) for each in parsed for symbol in each.symbols if symbol.is_global]
        stubs = {name: at * _STUB.size for at, name in enumerate({symbol.name for _, symbol in shared})}
        code_size = rounded_up(_lay_out(parsed, _LOADED, len(stubs) * _STUB.size), mmap.PAGESIZE)
        memory = self._memory = mmap.mmap(-1, _lay_out(parsed, _LOADED | _WRITABLE, code_size), mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        self._defined = {s.name: base + each.places[s.section] + s.offset for each, s in shared if s.section}
        addresses = {name: self._defined.get(name) or address_of(name) for name in stubs}
        for name, place in stubs.items():
            _STUB.pack_into(memory, place, _JUMP, addresses[name])
        for each in parsed:
            for number, place in each.places.items():
                contents = each.contents(each.sections[number])
                memory[place : place + len(contents)] = contents
            for place, kind, (name, is_global, section, offset), addend in each.relocations():
                address = addresses[name] if is_global else base + each.places[section] + offset
                if kind == _ABSOLUTE:
                    _WORD.pack_into(memory, place, address + addend)
                    continue
                if kind in _THROUGH_TABLE:
                    address = base + stubs[name] + len(_JUMP)
                elif kind == _CALL and is_global and name not in self._defined:
                    address = base + stubs[name]
                elif kind not in (_CALL, _RELATIVE):
                    raise NotImplementedError(f"a relocation of kind {kind}")
                _DISTANCE.pack_into(memory, place, address + addend - (base + place))
        _make_executable(base, code_size)

    def __getitem__(self, name: str) -> int:
        return self._defined[name]


def _lay_out(objects: Sequence[_Object], flags: int, end: int) -> int:
    """Place the sections that have these flags from `end` onwards. Returns the new end."""
    for each in objects:
        for number, section in enumerate(each.sections):
            if section.flags & (_LOADED | _WRITABLE) == flags:
                each.places[number] = rounded_up(end, max(section.alignment, 1))
                end = each.places[number] + section.size
    return end


_protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, use_errno=True)


def _make_executable(start: int, size: int) -> None:
    if _protect(("mprotect", ctypes.CDLL(None)))(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise Unsupported(f"this process may not run new code ({os.strerror(ctypes.get_errno())})")
