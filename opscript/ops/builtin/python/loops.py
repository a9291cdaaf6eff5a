"""Python's operators that hide a loop, decomposed so that native code needs only to index, append and pop."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TypeGuard

from opscript import types
from opscript.ops.builtin.python import containers, iteration, mathematics, numbers, sequences
from opscript.ops.core.loops import NUMBER_LISTS, build_list, choose, for_each, lists, native_decomposition, py, repeat
from opscript.ops.core.operands import Operand
from opscript.ops.core.registry import Namespace, aten
from opscript.ops.core.staged import Staged, StagedTensor, assume, greatest, known_to_hold, least, require
from opscript.types import Type

assert containers and iteration and mathematics and numbers and sequences  # they declare the operators

math = Namespace("math")


def _is_number(value: object) -> TypeGuard[int]:
    return types.type_of(value) in (types.BOOL, types.INT, types.FLOAT)


def _item_type(items: Staged) -> Type:
    return items.type.children[0]


def _on_numbers(*full_names: str) -> Callable[[Callable[..., object]], None]:
    """For a list of numbers, with further arguments that are numbers or lists of the same type."""

    def declare(body: Callable[..., object]) -> None:
        @native_decomposition(*full_names)
        def suited(items: object, *rest: object) -> object:
            if not isinstance(items, Staged) or items.type not in NUMBER_LISTS:
                return NotImplemented
            fits = all(_is_number(each) or (isinstance(each, Staged) and each.type == items.type) for each in rest)
            return body(items, *rest) if fits else NotImplemented

    return declare


def _clamped(index: int, length: int, low: int, high: int) -> int:
    return least(greatest(choose(index < 0, index + length, index), low), high)


@native_decomposition("py::getitem.list_slice")
def _slice(items: Staged, part: slice | Staged) -> object:
    if items.type not in NUMBER_LISTS or not isinstance(part, slice):
        return NotImplemented
    if not all(each is None or _is_number(each) for each in (part.start, part.stop, part.step)):
        return NotImplemented
    length, step = py.len(items), 1 if part.step is None else part.step
    is_backwards = isinstance(step, int) and step < 0
    assume(is_backwards or step > 0, "a step that is known only at run time is positive")
    low, high = (-1, length - 1) if is_backwards else (0, length)
    first, last = (high, low) if is_backwards else (low, high)
    first = first if part.start is None else _clamped(part.start, length, low, high)
    last = last if part.stop is None else _clamped(part.stop, length, low, high)
    distance, stride = (first - last, -step) if is_backwards else (last - first, step)
    count = greatest((distance + stride - 1) // stride, 0)
    return build_list(_item_type(items), count, lambda index: py.getitem(items, first + index * step))


def _append_all(items: Staged, more: Staged) -> Staged:
    for_each(py.len(more), lambda index: lists.append(items, py.getitem(more, index)))
    return items


_on_numbers("py::iadd.list", "list::extend")(_append_all)


@_on_numbers("py::add.list")
def _concatenate(first: Staged, second: Staged) -> Staged:
    return _append_all(build_list(_item_type(first), py.len(first), functools.partial(py.getitem, first)), second)


def _move(items: Staged, source: int, target: int) -> None:
    py.setitem(items, target, py.getitem(items, source))


@_on_numbers("list::insert")
def _insert(items: Staged, index: int, item: int) -> None:
    length = py.len(items)
    place = _clamped(index, length, 0, length)
    lists.append(items, item)
    for_each(length - place, lambda moved: _move(items, length - moved - 1, length - moved))
    py.setitem(items, place, item)


@_on_numbers("list::pop")
def _pop(items: Staged, index: int) -> object:
    length = py.len(items)
    require(length > 0, "pop from empty list", error=IndexError)
    require((index >= -length) & (index < length), "pop index out of range", error=IndexError)
    place = choose(index < 0, index + length, index)
    item = py.getitem(items, place)
    for_each(length - 1 - place, lambda moved: _move(items, place + moved + 1, place + moved))
    lists.pop(items)
    return item


@_on_numbers("list::reverse")
def _reverse(items: Staged) -> None:
    def swap(index: int) -> None:
        item = py.getitem(items, index)
        _move(items, -1 - index, index)
        py.setitem(items, -1 - index, item)

    for_each(py.len(items) // 2, swap)


@_on_numbers("py::contains.list")
def _contains(items: Staged, wanted: int) -> object:
    if not _is_number(wanted):
        return NotImplemented
    assume(wanted == wanted, "it is no NaN, which is found by its identity")
    return repeat(py.len(items), lambda at, _: [py.getitem(items, at) == wanted], False, until=lambda found: found)[0]


def _extreme(pick: Callable[[int, int], int], name: str, items: Staged) -> int:
    argument = "iterable argument is empty" if sys.version_info >= (3, 12) else "arg is an empty sequence"
    require(py.len(items) > 0, "{}() {}", name, argument, error=ValueError)
    first: int = py.getitem(items, 0)
    return repeat(py.len(items), lambda index, best: [pick(best, py.getitem(items, index))], first)[0]


_on_numbers("py::min.items")(functools.partial(_extreme, least, "min"))
_on_numbers("py::max.items")(functools.partial(_extreme, greatest, "max"))


@_on_numbers("py::sum.int")
def _sum_ints(items: Staged, start: int) -> int:
    return repeat(py.len(items), lambda index, total: [total + py.getitem(items, index)], start)[0]


@_on_numbers("py::sum.float")
def _sum_floats(items: Staged, start: float) -> float:
    length = py.len(items)
    assume(length > 0, "the sum is a float, as that of an empty list need not be")
    total: float = start + py.getitem(items, 0)
    if sys.version_info < (3, 12) or types.type_of(total) is types.INT:
        return repeat(length - 1, lambda index, total: [total + py.getitem(items, index + 1)], total)[0]

    def add(index: int, total: float, lost: float) -> tuple[float, float]:
        """Neumaier's compensation, as Python has it."""
        item = py.getitem(items, index + 1)
        rounded = total + item
        return rounded, lost + choose(abs(total) >= abs(item), total - rounded + item, item - rounded + total)

    assume(start == 0, "the first addition loses nothing")
    total, lost = repeat(length - 1, add, total, py.float(0))
    return choose((lost != 0) & math.isfinite(lost), total + lost, total)


@native_decomposition("py::sum.Tensor", "py::sum.Tensor_float", "py::sum.onto_Tensor")
def _sum_tensors(items: object, start: Operand) -> object:
    if not isinstance(items, Staged) or items.type != types.list_of(types.TENSOR):
        return NotImplemented
    length = py.len(items)
    assume(length > 0, "the sum has the type of the items")
    total = aten.add(start, py.getitem(items, 0))
    return repeat(length - 1, lambda index, total: [aten.add(total, py.getitem(items, index + 1))], total)[0]


@native_decomposition("py::index")
def _index(x: object) -> object:
    if not isinstance(x, StagedTensor) or x.dtype.kind not in "biu" or not known_to_hold(x.size == 1):
        return NotImplemented
    return aten.Int(x)


@native_decomposition("py::pow.int", "py::pow.Scalar")
def _power(base: int, exponent: int) -> object:
    if type(exponent) is int or {types.type_of(base), types.type_of(exponent)} != {types.INT}:
        return NotImplemented
    assume(exponent >= 0, "the power is an int")

    def square(_: int, result: int, base: int, exponent: int) -> tuple[int, int, int]:
        rest = py.rshift(exponent, 1)
        # The last square is left out, since it might overflow where the result does not.
        return result * choose((exponent & 1) != 0, base, 1), base * choose(rest != 0, base, 1), rest

    return repeat(sys.maxsize, square, 1, base, exponent, until=lambda _, base, exponent: exponent == 0)[0]


@native_decomposition("py::pow.modulo")
def _modular_power(base: int, exponent: int, modulus: int) -> object:
    if set(map(types.type_of, (base, exponent, modulus))) != {types.INT}:
        return NotImplemented
    assume((exponent >= 0) & (modulus > 0), "the exponent is not negative, and the modulus is positive")

    def square(_: int, result: int, base: int, exponent: int) -> tuple[int, int, int]:
        return result * choose((exponent & 1) != 0, base, 1) % modulus, base * base % modulus, py.rshift(exponent, 1)

    return repeat(sys.maxsize, square, 1 % modulus, base % modulus, exponent, until=lambda *state: state[2] == 0)[0]


@native_decomposition("math::comb")
def _combinations(n: int, k: int) -> object:
    assume((n >= 0) & (k >= 0), "neither count is negative")
    steps = greatest(least(k, n - k), 0)
    return repeat(steps, lambda at, count: [count * (n - at) // (at + 1)], choose(k > n, 0, 1))[0]


@native_decomposition("py::contains.tuple")
def _is_among(items: object, wanted: int) -> object:
    """A float might be a NaN, which is found by its identity."""
    if not isinstance(items, tuple) or not all(map(_is_number, items)) or types.type_of(wanted) is not types.INT:
        return NotImplemented
    return functools.reduce(py.or_, [item == wanted for item in items], False)
