"""Operators that take indices. The dialect's do not check them, so a check is written before each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opscript.codegen.mlir import numbers
from opscript.codegen.mlir.formulas import DialectMath, Elements
from opscript.codegen.mlir.text import Known, Operand, TextWriter
from opscript.types import BOOL, INT, TensorType, dtypes

# An operator of the dialect, and its arguments.
Call: TypeAlias = tuple[str, Sequence[Known]]
_OUT_OF_RANGE = "index out of range"


def _size(out: TextWriter, x: Elements, dim: int) -> Known:
    size = x.shape[dim] if x.shape else 1
    return size if isinstance(size, int) else out.call("aten.size.int", x.operand, dim, result=INT)


def _checked(out: TextWriter, tensor: Known, dim: Known, index: Known, *, from_end: bool = False) -> Operand:
    """The indices, counted from the start. A wrong one becomes 0, since a backend may run ahead of a check."""
    math = DialectMath(out)
    x, places = Elements(math, out.operand(tensor)), math.tensor(index, dtypes.INT64)
    size = math.tensor(_size(out, x, out.fixed(dim, "a dimension")), dtypes.INT64)
    if from_end:
        places = math.where(places < 0, places + size, places)
    is_inside = (places >= 0) & (places < size)
    math.require(is_inside, _OUT_OF_RANGE)
    return math.where(is_inside, places, 0).operand


def _along(name: str) -> Callable[..., Call]:
    return lambda out, x, dim, index, *rest: (name, [x, dim, _checked(out, x, dim, index), *rest])


def _advanced(name: str) -> Callable[..., Call]:
    def rewrite(out: TextWriter, x: Known, indices: Sequence[Known], *rest: Known) -> Call:
        dim, checked = 0, list[Known]()
        for index in indices:
            elements = None if index is None else Elements(DialectMath(out), out.operand(index))
            is_mask = elements is not None and elements.dtype in (dtypes.BOOL, dtypes.UINT8)
            checked.append(index if elements is None or is_mask else _checked(out, x, dim, index, from_end=True))
            dim += len(elements.shape) if elements is not None and is_mask else 1
        return name, [x, checked, *rest]

    return rewrite


def _check_place(out: TextWriter, tensor: Known, dim: Known, index: Known) -> None:
    size = _size(out, Elements(DialectMath(out), out.operand(tensor)), out.fixed(dim, "a dimension"))
    if not (isinstance(size, int) and isinstance(index, int) and -size <= index < size):
        out.check(numbers.compute(out, "py::lt", [index, size], BOOL), _OUT_OF_RANGE)
        from_start = numbers.compute(out, "py::add", [index, size], INT)
        out.check(numbers.compute(out, "py::ge", [from_start, 0], BOOL), _OUT_OF_RANGE)


def _select(out: TextWriter, tensor: Known, dim: Known, index: Known) -> Call:
    _check_place(out, tensor, dim, index)
    return "aten::select.int", [tensor, dim, index]


def _select_scatter(out: TextWriter, tensor: Known, source: Known, dim: Known, index: Known) -> Call:
    _check_place(out, tensor, dim, index)
    return "aten::select_scatter", [tensor, source, dim, index]


def _put_slices(out: TextWriter, x: Known, dim: Known, index: Known, source: Known, accumulates: bool) -> Call:
    math = DialectMath(out)
    rank, places = len(Elements(math, out.operand(x)).shape), Elements(math, _checked(out, x, dim, index))
    row = places.operand
    if not places.shape:
        row = out.call("aten.unsqueeze", row, 0, result=TensorType(dtypes.INT64, (1,)))
    if not rank:
        raise out.lacks("writing by index to a tensor of rank 0")
    return "aten::index_put", [x, [*[None] * (out.fixed(dim, "a dimension") % rank), row], source, accumulates]


def _index_add(out: TextWriter, x: Known, dim: Known, index: Known, source: Known, alpha: Known) -> Call:
    if alpha != 1:
        added = Elements(math := DialectMath(out), out.operand(source))
        source = (added * math.tensor(alpha, added.dtype)).operand
    return _put_slices(out, x, dim, index, source, accumulates=True)


def _kthvalue(out: TextWriter, x: Known, *rest: Known) -> Call:
    if not Elements(DialectMath(out), out.operand(x)).shape:
        raise out.lacks("aten::kthvalue for a tensor of rank 0")
    return "aten::kthvalue", [x, *rest]


def _counting(name: str) -> Callable[..., Call]:
    def rewrite(out: TextWriter, counts: Known, *rest: Known) -> Call:
        (math := DialectMath(out)).require(math.tensor(counts, dtypes.INT64) >= 0, f"{name} takes no negative numbers")
        return name, [counts, *rest]

    return rewrite


_ALONG = ("gather", "index_select", "scatter.src", "scatter.value", "scatter.reduce", "scatter_add")
_ADVANCED = ("index.Tensor", "index_put", "index_put.hacked_twin", "_index_put_impl")

# Each takes the writer and an operator's arguments, writes the checks, and gives the call to print.
REWRITES: dict[str, Callable[..., Call]] = {
    **{f"aten::{name}": _along(f"aten::{name}") for name in _ALONG},
    **{f"aten::{name}": _advanced(f"aten::{name}") for name in _ADVANCED},
    **{name: _counting(name) for name in ("aten::bincount", "aten::repeat_interleave.Tensor")},
    "aten::select.int": _select,
    "aten::select_scatter": _select_scatter,
    "aten::kthvalue": _kthvalue,
    "aten::index_add": _index_add,
    "aten::index_copy": functools.partial(_put_slices, accumulates=False),
}
