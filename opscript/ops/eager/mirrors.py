"""Running NumPy code on tensors that lie on a GPU, by way of copies on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opscript.cuda import arrays, driver
from opscript.cuda.arrays import CudaArray, address_of, byte_bounds, device_arrays
from opscript.cuda.driver import Stream
from opscript.ops.core.devices import CPU, placed
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.registry import get_overloads
from opscript.ops.eager import compiler
from opscript.types import Array, GenericType, TensorType, Type, members
from opscript.types.containers import arrays_in, leaves, map_leaves

_ALIGNMENT = 64


class _Stretch(NamedTuple):
    """Some of a device's memory, and its copy."""

    start: int
    copy: Array
    owners: list[CudaArray]


class Mirror:
    """The copies overlap just as the arrays do. Unless it `reads`, they are blank, which is enough to make views."""

    def __init__(self, given: Iterable[CudaArray], reads: bool = True) -> None:
        self._stretches: list[_Stretch] = []
        self._copies: dict[int, Array] = {}
        self._originals: dict[int, tuple[Array, Array | CudaArray]] = {}  # by the id of what the host has
        for low, high, owners in arrays.overlapping(given):
            for other in owners[1:]:
                owners[0].stream.wait_for(other.stream)
            room = np.empty(high - low + _ALIGNMENT, np.uint8)
            start = address_of(room) + (low - address_of(room)) % _ALIGNMENT
            if reads:
                arrays.copy_bytes(start, low, high - low, owners[0].stream)
            self._stretches.append(_Stretch(low - (start - address_of(room)), room, owners))
            for array in owners:
                layout = array.layout
                copy = arrays.view_at(start + address_of(layout) - low, layout, room, layout.flags.writeable)
                self._copies[id(array)], self._originals[id(copy)] = copy, (copy, array)

    def copy_of(self, array: CudaArray) -> Array:
        return self._copies[id(array)]

    def enter(self, value: object) -> object:
        return self.copy_of(value) if isinstance(value, CudaArray) else value

    def write_back(self, array: CudaArray) -> None:
        if array.layout.flags.writeable:
            write(array, self._copies[id(array)])

    def original(self, value: Array) -> Array | CudaArray | None:
        """The array that this is the copy of, or the view of one that it stands for."""
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        for start, copy, owners in self._stretches:
            if 0 <= (offset := address_of(value) - address_of(copy)) < copy.size:
                layouts = [each.layout for each in owners]
                return arrays.on_stream(
                    arrays.view_at(start + offset, value, layouts, value.flags.writeable), owners[0].stream
                )
        return None

    def leave(self, value: object, stream: Stream) -> object:
        """What NumPy code has given, on a stream's device."""
        if not isinstance(value, np.ndarray):
            return value
        found = self.original(value)
        if not (isinstance(found, CudaArray) and found.stream.gpu is stream.gpu):
            found = arrays.upload(value, stream)
        self._originals[id(value)] = value, found
        return found


def write(target: CudaArray, values: Array) -> None:
    """Nothing between the target's elements is touched."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in target.layout.strides)
    layout, values = target.layout[(*once, ...)], values[(*once, ...)]
    low, high = byte_bounds(layout)
    if layout.strides == values.strides and (high - low <= layout.nbytes):
        return arrays.copy_bytes(low, byte_bounds(values)[0], high - low, target.stream)
    words = np.dtype(f"u{min(layout.itemsize, 8)}")
    source = arrays.upload(values, target.stream)
    pair = [arrays.on_stream(each[..., None].view(words), target.stream) for each in (layout, source.layout)]
    compiler.load().call_on_a_gpu(get_overloads("aten::copy_"), (), pair, target.device)


def as_view(operator: Operator, run: Callable[..., object], arguments: Sequence[object]) -> object:
    """What an operator gives, if that is only views of its one tensor. Otherwise NotImplemented."""
    tensors = device_arrays(arguments)
    if not operator.is_view or len(tensors) != 1 or arrays_in(arguments):
        return NotImplemented
    mirror = Mirror(tensors, reads=False)
    with placed(tensors[0].device, may_move=True) as placement, np.errstate(all="ignore"):
        result = run(*map_leaves(mirror.enter, arguments))
    if placement.requested not in (None, tensors[0].device) or any(
        mirror.original(x) is None for x in arrays_in(result)
    ):
        return NotImplemented
    return map_leaves(lambda leaf: mirror.leave(leaf, tensors[0].stream), result)


def _takes_indices(type_: Type) -> bool:
    """As in torch, indices may come from the host. They are the tensors that no plain parameter, or list, declares."""
    options = [each.children[0] if isinstance(each, GenericType) else each for each in members(type_)]
    return not any(isinstance(each, TensorType) for each in options)


def _device_of(operator: Operator, arguments: Sequence[object], home: str, literals: Sequence[int]) -> str:
    """Where the results go, unless the kernel says otherwise."""
    formal = [argument.type for argument in operator.schema.arguments]
    found: list[str] = []
    is_on_host = False
    for position, argument in enumerate(arguments):
        for leaf in leaves(argument) if position not in literals else ():
            if isinstance(leaf, CudaArray):
                found.append(leaf.device)
            elif isinstance(leaf, np.ndarray):
                is_on_host = True
                is_index = leaf.dtype.kind in "biu" and position < len(formal) and _takes_indices(formal[position])
                found += [CPU] * (Trait.CROSSES_DEVICES in operator.traits or (leaf.ndim > 0 and not is_index))
    if len(set(found)) > 1 and Trait.CROSSES_DEVICES not in operator.traits:
        names = " and ".join(dict.fromkeys(found))
        raise RuntimeError(
            f"{operator.name} needs its tensors on one device, but they are on {names}; move them with .to()"
        )
    return found[-1] if found else CPU if is_on_host else home


def through_host(operator: Operator, home: str, literals: Sequence[int], *arguments: object) -> object:
    """Run a kernel. With no tensors it makes its own at `home`. The `literals` are constants, which go anywhere."""
    if (views := as_view(operator, operator.kernel, arguments)) is not NotImplemented:
        return views
    device, tensors = _device_of(operator, arguments, home, literals), device_arrays(arguments)
    mirror = Mirror(tensors)
    copies = map_leaves(mirror.enter, arguments)
    writes = [each for each in operator.writes if each.condition is None or arguments[each.condition]]
    written = [leaf for each in writes for leaf in leaves(arguments[each.argument])]
    try:
        with placed(device, may_move=True) as placement, np.errstate(all="ignore"):
            result = operator.kernel(*copies)
    finally:
        for array in device_arrays(written):
            mirror.write_back(array)
    device = placement.requested or device
    stream = None if device == CPU else next((t.stream for t in tensors if t.device == device), None)
    stream = stream or (None if device == CPU else driver.gpu_named(device).default_stream)

    def leave(leaf: object) -> object:
        for target in written:
            if leaf is mirror.enter(target):
                return target
        return mirror.leave(leaf, stream) if stream else leaf

    return map_leaves(leave, result)
