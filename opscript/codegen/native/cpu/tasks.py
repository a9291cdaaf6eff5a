"""A tiled group as a function of a task's number, for any thread to call."""

from __future__ import annotations

from opscript.codegen.native.cpu.grouping import Group
from opscript.codegen.native.cpu.kernels import BEGIN, END, Kernel
from opscript.codegen.native.cpu.reuse import kernel_for
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.emit.emitter import Emitter
from opscript.codegen.native.llvm import UNLIKELY, Function, Module, Val
from opscript.codegen.native.plan import Storage, as_size
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_TASK, _THREAD = Symbol("$task"), Symbol("$thread")


def _tiles(group: Group) -> Size:
    return (group.loops[-1].extent + group.tile - 1) // group.tile


def task_count(group: Group) -> Size:
    return sizes.product(loop.extent for loop in group.loops[:-1]) * _tiles(group)


def tile_bytes(group: Group, storage: Storage) -> Size:
    return (group.private[storage][-1] * group.tile * storage.element.itemsize + 127) // 128 * 128


class _Shared:
    """The words that the launcher fills in. The first is set if a check fails."""

    def __init__(self, f: Function) -> None:
        self.f, self.words = f, f.parameter("ptr")
        self.parameters: list[Storage | tuple[Symbol, str]] = []
        self.known: dict[object, Val] = {_TASK: f.parameter("i64"), _THREAD: f.parameter("i64")}

    def _word(self, key: object, parameter: Storage | tuple[Symbol, str], type_: str) -> Val:
        if key in self.known:
            return self.known[key]
        if parameter not in self.parameters:
            self.parameters.append(parameter)
        return self.f.load(type_, self.words, 8 * (self.parameters.index(parameter) + 1))

    def symbol(self, symbol: Symbol, type_: str) -> Val:
        return self._word(symbol, (symbol, type_), type_)

    def pointer(self, storage: Storage) -> Val:
        return self._word(storage, storage, "ptr")


def emit_task(module: Module, group: Group, target: Target) -> Kernel:
    f = Function(module)
    shared = _Shared(f)
    emitter = Emitter(f, shared)
    *outer, tiled = group.loops
    rest, begin = as_size(_TASK) // _tiles(group), as_size(_TASK) % _tiles(group) * group.tile
    if not outer:
        begin = as_size(_TASK) * group.tile
    for position, loop in reversed(list(enumerate(outer))):
        shared.known[loop.index] = emitter.size(rest % loop.extent if position else rest)
        rest = rest // loop.extent
    corner = [*(as_size(loop.index) for loop in outer), begin]
    for storage, steps in group.private.items():
        # Kernels index the whole tensor, so they get the place where it would start.
        first = sum(index * step for index, step in zip(corner, steps))
        own = as_size(_THREAD) * tile_bytes(group, storage) - first * storage.element.itemsize
        shared.known[storage] = f.offset(shared.pointer(storage), emitter.size(own))
    for member, scale in zip(group.members, group.scales):
        step = member.blocking.step(member.nest.loops[len(outer)].index)
        kernel = kernel_for(module, member, target, len(group.loops), scale == 1 or group.tile * scale % step == 0)
        shared.known[BEGIN] = emitter.size(begin * scale)
        shared.known[END] = emitter.size(sizes.minimum(begin + group.tile, tiled.extent) * scale)
        arguments = [
            shared.pointer(each) if isinstance(each, Storage) else shared.symbol(*each) for each in kernel.parameters
        ]
        with f.when(f.call("i1", kernel.name, *arguments), UNLIKELY):
            f.do(f"store atomic i64 1, {shared.words} monotonic, align 8")
    f.do("ret void")
    return Kernel(module.add(f), shared.parameters)
