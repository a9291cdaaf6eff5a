"""The tensor primitives, as views and loop nests. Their shape rules have already checked the arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, Unsupported, cast, of_size
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.complex_math import ComplexMath
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import Cause, Check, Failure
from opscript.ops.core.memory import memory_order
from opscript.ops.core.pointwise import Dtypes, Pointwise, Role
from opscript.ops.core.shapes import wrap_dim, wrap_dims
from opscript.types import dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size


class Result(NamedTuple):
    """What inference says of a primitive's first result."""

    dtype: DType
    shape: tuple[Size, ...]


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register `rule(recorder, result, *arguments)` for these operators."""

    def register(rule: Rule) -> Rule:
        RULES.update({f"aten::{name}": rule for name in names})
        return rule

    return register


def spread(r: Recorder, x: View, shape: Sequence[Size]) -> View:
    """Broadcast. A size that is not known to be 1 is taken not to be."""
    for have, want in zip(reversed(x.shape), reversed(shape)):
        if have != 1:
            r.check_equal(have, want)
    return views.broadcast(x, shape)


def pointwise(r: Recorder, result: Result, family: Pointwise, kinds: Dtypes, arguments: Sequence[Any]) -> View:
    operands = [spread(r, each, result.shape) if isinstance(each, View) else each for each in arguments]
    checks: list[Check] = []

    def element(role: Role, operand: Any, index: Index) -> object:
        if operand is None or role is Role.OPTION:
            if isinstance(operand, Expr | sizes.Sym):
                raise Unsupported("one of its options is known only at run time")
            return operand
        if not isinstance(operand, View):
            return r.number(operand, kinds.arithmetic)
        value = r.read(operand, index)
        return value if role is Role.MASK else cast(cast(value, kinds.common), kinds.arithmetic)

    def formula(index: Index) -> Expr:
        math = ComplexMath() if kinds.arithmetic.kind == "c" else NativeMath()
        value = family.formula(math, *(element(*pair, index) for pair in zip(family.roles, operands)))
        checks.extend(Check(holds, Failure(Cause.ERROR, message, r.place)) for holds, message in math.conditions)
        return value if isinstance(value, Expr) else expressions.constant(value, result.dtype)

    order = r.order_like(result.shape, *(each for each in operands if isinstance(each, View)))
    return r.compute(result.dtype, result.shape, formula, order, checks)


def wrapped(index: Size, size: Size) -> Size:
    low, high = sizes.bounds(index)
    return index if low >= 0 else index + size * (1 if high < 0 else sizes.minimum(sizes.maximum(-index, 0), 1))


@lowers("permute")
def _permute(r: Recorder, result: Result, x: View, dims: list[int]) -> View:
    return views.permute(x, dims)


@lowers("expand")
def _expand(r: Recorder, result: Result, x: View, *_: object) -> View:
    return spread(r, x, result.shape)


@lowers("select.int")
def _select(r: Recorder, result: Result, x: View, dim: int, index: Size) -> View:
    dim = wrap_dim(dim, len(x.shape))
    return views.select(x, dim, wrapped(index, x.shape[dim]))


@lowers("slice.Tensor")
def _slice(r: Recorder, result: Result, x: View, dim: int, start: Size | None, end: Any, step: Size) -> View:
    dim = wrap_dim(dim, len(x.shape))
    first = sizes.minimum(sizes.maximum(wrapped(start or 0, x.shape[dim]), 0), x.shape[dim])
    return views.narrow(x, dim, first, result.shape[dim], step)


@lowers("_reversed")
def _reversed(r: Recorder, result: Result, x: View, dims: list[int]) -> View:
    return views.flip(x, dims)


@lowers("unsqueeze", "squeeze.dims", "alias")
def _same_elements(r: Recorder, result: Result, x: View, *_: object) -> View:
    found = views.reshape(x, result.shape)
    assert found is not None
    return found


@lowers("view")
def _view(r: Recorder, result: Result, x: View, *_: object) -> View:
    if (found := _viewed(r, x, result.shape)) is None:
        raise Unsupported("its strides may allow no view")
    return found


@lowers("reshape")
def _reshape(r: Recorder, result: Result, x: View, *_: object) -> View:
    return reshaped(r, x, result.shape)


def reshaped(r: Recorder, x: View, shape: Sequence[Size]) -> View:
    if (found := _viewed(r, x, shape)) is not None:
        return found
    copy = _in_order(r, x)
    # With other sizes or strides it might be a view after all, and Python would then share the memory.
    if any(not isinstance(each, int) for each in (*x.shape, *x.strides)):
        r.perhaps_shared(x, copy)
    return reshaped(r, copy, shape)


def _viewed(r: Recorder, x: View, shape: Sequence[Size]) -> View | None:
    found, twin = views.reshape(x, shape), r.as_computed(x)
    if found is not None and twin is not x and (alike := views.reshape(twin, shape)) is not None:
        r.add_twin(found, alike)
    return found


def _in_order(r: Recorder, x: View, order: Sequence[int] | None = None) -> View:
    """A copy in that order. An image also keeps its channels last, for the readers that do not mind."""
    source = r.as_computed(x)
    if len(x.shape) < 4 or (image_order := r.image_order(source)) is None:
        return r.copy(source, order)
    r.add_twin(copy := r.copy(source := r.copy(source, image_order), order), source)
    return copy


@lowers("unfold")
def _unfold(r: Recorder, result: Result, x: View, dim: int, size: Size, step: Size) -> View:
    return views.unfold(x, result.shape, wrap_dim(dim, len(x.shape)), step)


@lowers("diagonal")
def _diagonal(r: Recorder, result: Result, x: View, offset: Size, *dims: int) -> View:
    return views.diagonal(x, result.shape, offset, *(wrap_dim(dim, len(x.shape)) for dim in dims))


@lowers("contiguous")
def _contiguous(r: Recorder, result: Result, x: View, memory_format: str) -> View:
    order = memory_order(memory_format, len(x.shape))
    if views.is_contiguous(x if order is None else views.permute(x, order)):
        return x
    copy = _in_order(r, x, order)
    if any(not isinstance(each, int) for each in (*x.shape, *x.strides)):
        r.perhaps_shared(x, copy)
    return copy


@lowers("clone", "_to_copy")
def _copy(r: Recorder, result: Result, x: View, *options: Any) -> View:
    keeps_order = options[-1] in (None, "preserve_format")
    order = r.order_like(x.shape, x) if keeps_order else memory_order(options[-1], len(x.shape))
    return r.copy(x, order, result.dtype)


@lowers("flip")
def _flip(r: Recorder, result: Result, x: View, dims: list[int]) -> View:
    return r.copy(views.flip(x, wrap_dims(dims, len(x.shape)) if dims else ()), r.order_like(x.shape, x))


@lowers("copy_")
def _write(r: Recorder, result: Result, target: View, source: View, *_: object) -> View:
    while len(source.shape) > len(target.shape):
        source = views.select(source, 0, 0)
    r.write(target, spread(r, source, target.shape))
    return target


def _place(r: Recorder, target: View, source: View) -> None:
    r.fill(target, functools.partial(r.read, spread(r, source, target.shape)))


@lowers("cat")
def _cat(r: Recorder, result: Result, parts: list[View], dim: int) -> View:
    joined = r.allocate(*result, next(filter(None, map(r.image_order, _counted(parts, len(result.shape)))), None))
    join_into(r, joined, parts, dim)
    return joined


def _counted(parts: Sequence[View], rank: int) -> list[View]:
    return [part for part in parts if len(part.shape) == rank and part.shape != (0,)]


def join_into(r: Recorder, joined: View, parts: Sequence[View], dim: int, start: Size = 0) -> None:
    for part in _counted(parts, len(joined.shape)):
        dim = wrap_dim(dim, len(joined.shape))
        _place(r, views.narrow(joined, dim, start, part.shape[dim]), part)
        start = start + part.shape[dim]


@lowers("stack")
def _stack(r: Recorder, result: Result, parts: list[View], dim: int) -> View:
    keeps_channels = wrap_dim(dim, len(result.shape)) > 1 and len(result.shape) > 4 and r.image_order(parts[0])
    joined = r.allocate(*result, views.channels_last(len(result.shape)) if keeps_channels else None)
    for position, part in enumerate(parts):
        _place(r, views.select(joined, wrap_dim(dim, len(result.shape)), position), part)
    return joined


@lowers("constant_pad_nd")
def _pad(r: Recorder, result: Result, x: View, amounts: list[Size], value: Any) -> View:
    dims = range(len(x.shape) - 1, -1, -1)
    return padded(r, x, dict(zip(dims, zip(amounts[::2], amounts[1::2]))), value, r.image_order(x))


def padded(
    r: Recorder, x: View, amounts: dict[int, tuple[Size, Size]], value: Any, order: Sequence[int] | None
) -> View:
    shape = [size + sum(amounts.get(dim, ())) for dim, size in enumerate(x.shape)]
    whole = inside = r.allocate(x.dtype, shape, order)
    is_plain = all(isinstance(amount, int) and amount >= 0 for pair in amounts.values() for amount in pair)
    # Margins that are filled last let the nest that computes `x` store it here. Short rows are quicker filled whole.
    margins = _margins(whole, amounts) if is_plain and order else None
    if margins is None:
        r.fill(whole, lambda _: r.number(value, x.dtype))
    for dim, (before, after) in amounts.items():
        cut = sizes.maximum(-before, 0)
        kept = sizes.maximum(x.shape[dim] - cut - sizes.maximum(-after, 0), 0)
        x, inside = views.narrow(x, dim, cut, kept), views.narrow(inside, dim, sizes.maximum(before, 0), kept)
    _place(r, inside, x)
    for margin in margins or ():
        r.fill(margin, lambda _: r.number(value, x.dtype))
    return whole


def _margins(whole: View, amounts: dict[int, tuple[Size, Size]]) -> list[View]:
    found = []
    for dim, (before, after) in amounts.items():
        end = whole.shape[dim] - after
        if before == after:  # both as one view
            found.append(views.unfold(whole, [*views.narrow(whole, dim, 0, 2).shape, before], dim, end))
        else:
            found += [views.narrow(whole, dim, 0, before), views.narrow(whole, dim, end, after)]
    return found


@lowers("frexp.Tensor")
def _frexp(r: Recorder, result: Result, x: View) -> tuple[View, ...]:
    def part(which: int, dtype: DType) -> View:
        return r.compute(dtype, x.shape, lambda i: NativeMath().frexp(r.read(x, i))[which], r.order_like(x.shape, x))

    return part(0, x.dtype), part(1, dtypes.INT32)


@lowers("full")
def _full(r: Recorder, result: Result, shape: Any, value: Any, *_: object) -> View:
    element = r.number(value, result.dtype)
    return r.compute(*result, lambda _: element)


@lowers("empty.memory_format")
def _empty(r: Recorder, result: Result, *options: Any) -> View:
    return r.allocate(*result, memory_order(options[-1], len(result.shape)))


@lowers("arange.start_step")
def _arange(r: Recorder, result: Result, start: Any, end: Any, step: Any, *_: object) -> View:
    if all(isinstance(each, int | sizes.Sym) for each in (start, step)):
        return r.compute(*result, lambda index: of_size(start + index[0] * step))
    first, stride = (r.number(each, dtypes.FLOAT64) for each in (start, step))
    return r.compute(*result, lambda index: first + cast(of_size(index[0]), dtypes.FLOAT64) * stride)
