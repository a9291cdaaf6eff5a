"""The builtins that take an iterable, and their relatives in `itertools`, `functools`, `heapq` and `bisect`."""

import bisect
import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from opscript.ops.builtin.python.declaring import REAL, SHARES, WHOLE, declare
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten

CALLS = Effect.EXTERNAL | SHARES  # runs a function that it is given

declare("py::list", list, "list({0})", SHARES, default="(Iterable(t) items) -> t[]")
declare("py::tuple", tuple, "tuple({0})", SHARES, default="(Iterable(t) items) -> ((t, ...))")
declare("py::set", set, "set({0})", default="(Iterable(t) items) -> Set(t)")
declare("py::frozenset", frozenset, default="(Iterable(t) items) -> Set(t)")
declare(
    "py::dict",
    dict,
    "dict({0})",
    SHARES,
    default="(Dict(k, v) items) -> Dict(k, v)",
    pairs="(Iterable((k, v)) items) -> Dict(k, v)",
    rows="(Iterable(t[]) items) -> Dict(t, t)",
)
declare("py::ordered", collections.OrderedDict, None, SHARES, default="(Dict(k, v) items) -> Dict(k, v)")
declare("py::any", any, default="(Iterable(Any) items) -> bool")
declare("py::all", all, default="(Iterable(Any) items) -> bool")

declare("py::iter", iter, "iter({0})", SHARES, default="(Iterable(t) items) -> Iterator(t)")
declare(
    "py::next",
    next,
    None,
    CALLS,
    default="(Iterator(t)(a!) items) -> t",
    fallback="(Iterator(t)(a!) items, u default) -> Union(t, u)",
)
declare("py::reversed", reversed, "reversed({0})", SHARES, default="(Iterable(t) items) -> Iterator(t)")
declare(
    "py::enumerate",
    enumerate,
    "enumerate({0}, {1})",
    SHARES,
    default="(Iterable(t) iterable, int start=0) -> Iterator((int, t))",
)


def _over_each_arity(ending: str = "") -> dict[str, str]:
    """Signatures that take 1 to 8 iterables and give tuples of their items."""
    signatures = {}
    for count in range(1, 9):
        names = "abcdefgh"[:count]
        arguments = ", ".join(f"Iterable({name}) {name}" for name in names)
        signatures[f"of{count}"] = f"({arguments}{ending}) -> Iterator(({', '.join(names)}))"
    return signatures


declare("py::zip", zip, None, SHARES, **_over_each_arity())
declare(
    "py::zip",
    lambda *values: zip(*values[:-1], strict=values[-1]),
    None,
    SHARES,
    **{f"strict_{name}": text for name, text in _over_each_arity(", *, bool strict").items()},
)
declare(
    "py::unzip", lambda rows: zip(*rows), None, SHARES, default="(Iterable(Iterable(t)) rows) -> Iterator((t, ...))"
)
declare(
    "py::map",
    map,
    None,
    CALLS,
    default="(Callable(t, r) function, Iterable(t) items) -> Iterator(r)",
    two="(Callable(t, u, r) function, Iterable(t) first, Iterable(u) second) -> Iterator(r)",
)
declare("py::filter", filter, None, CALLS, default="(Callable(t, Any) function, Iterable(t) items) -> Iterator(t)")
declare("py::filter", filter, None, SHARES, true="(None function, Iterable(t?) items) -> Iterator(t)")
declare(
    "py::flat_map",
    lambda function, items: itertools.chain.from_iterable(map(function, items)),
    None,
    CALLS,
    default="(Callable(t, Iterable(r)) function, Iterable(t) items) -> Iterator(r)",
)

declare(
    "py::sorted",
    lambda items, reverse: sorted(items, reverse=reverse),
    None,
    SHARES,
    default="(Iterable(t) items, *, bool reverse=False) -> t[]",
)
declare(
    "py::sorted",
    lambda items, key, reverse: sorted(items, key=key, reverse=reverse),
    None,
    CALLS,
    key="(Iterable(t) items, *, Callable(t, Any)? key, bool reverse=False) -> t[]",
)


def _declare_extreme(pick: Callable[..., object]) -> None:
    name, key = f"py::{pick.__name__}", "Callable(t, Any) key"
    two = {"int": "(int a, int b) -> int", "float": "(float a, float b) -> float"}
    declare(name, pick, f"{pick.__name__}({{0}}, {{1}})", **two)
    declare(name, pick, f"{pick.__name__}({{0}}, {{1}})", SHARES, two="(t a, u b) -> Union(t, u)")
    declare(name, pick, f"{pick.__name__}({{0}})", SHARES, items="(Iterable(t) items) -> t")
    declare(name, lambda items, key: pick(items, key=key), None, CALLS, key=f"(Iterable(t) items, *, {key}) -> t")
    declare(
        name,
        lambda items, default: pick(items, default=default),
        None,
        SHARES,
        fallback="(Iterable(t) items, *, u default) -> Union(t, u)",
    )
    declare(
        name,
        lambda items, key, default: pick(items, key=key, default=default),
        None,
        CALLS,
        key_fallback=f"(Iterable(t) items, *, {key}, u default) -> Union(t, u)",
    )


_declare_extreme(min)
_declare_extreme(max)


def _sum_tensors(items: Iterable[Any], start: Any) -> object:
    return functools.reduce(aten.add, items, start)


declare(
    "py::sum",
    sum,
    "sum({0}, {1})",
    int=f"(Iterable({WHOLE}) items, {WHOLE} start=0) -> int",
    float=f"(Iterable({REAL}) items, {REAL} start=0) -> float",
    complex="(Iterable(complex) items, Scalar start=0) -> complex",
    Scalar="(Iterable(Scalar) items, Scalar start=0) -> Scalar",
)
declare(
    "py::sum",
    sum,
    None,
    SHARES,
    lists="(Iterable(t[]) items, u[] start) -> Union(t, u)[]",
    tuples="(Iterable((t, ...)) items, (u, ...) start) -> ((Union(t, u), ...))",
)
declare(
    "py::sum",
    _sum_tensors,
    None,
    SHARES,
    onto_Tensor="(Iterable(Tensor) items, Tensor start) -> Tensor",
    Tensor="(Iterable(Tensor) items, int start=0) -> Union(Tensor, int)",
    Tensor_float="(Iterable(Tensor) items, float start) -> Union(Tensor, float)",
)

declare(
    "py::chain",
    itertools.chain,
    None,
    SHARES,
    two="(Iterable(a) a, Iterable(b) b) -> Iterator(Union(a, b))",
    three="(Iterable(a) a, Iterable(b) b, Iterable(c) c) -> Iterator(Union(a, b, c))",
)
declare("py::product", itertools.product, None, SHARES, **_over_each_arity())
declare(
    "py::product",
    lambda items, repeat: itertools.product(items, repeat=repeat),
    None,
    SHARES,
    repeat="(Iterable(t) items, *, int repeat) -> Iterator((t, ...))",
)
declare(
    "py::zip_longest",
    lambda first, second, fill: itertools.zip_longest(first, second, fillvalue=fill),
    None,
    SHARES,
    default="(Iterable(a) a, Iterable(b) b, *, None fillvalue=None) -> Iterator((a?, b?))",
    filled="(Iterable(a) a, Iterable(b) b, *, u fillvalue) -> Iterator((Union(a, u), Union(b, u)))",
)
declare(
    "py::groupby",
    itertools.groupby,
    None,
    CALLS,
    default="(Iterable(t) items) -> Iterator((t, Iterator(t)))",
    key="(Iterable(t) items, Callable(t, k) key) -> Iterator((k, Iterator(t)))",
)
declare(
    "py::repeat",
    itertools.repeat,
    None,
    SHARES,
    default="(t object) -> Iterator(t)",
    times="(t object, int times) -> Iterator(t)",
)
declare("py::pairwise", itertools.pairwise, None, SHARES, default="(Iterable(t) items) -> Iterator((t, t))")
declare("py::count", itertools.count, default="(int start=0, int step=1) -> Iterator(int)")
declare("py::cycle", itertools.cycle, None, SHARES, default="(Iterable(t) items) -> Iterator(t)")
declare(
    "py::islice",
    itertools.islice,
    None,
    SHARES,
    default="(Iterable(t) items, int? stop) -> Iterator(t)",
    step="(Iterable(t) items, int? start, int? stop, int? step=None) -> Iterator(t)",
)
declare(
    "py::accumulate",
    itertools.accumulate,
    int="(Iterable(int) items) -> Iterator(int)",
    float="(Iterable(float) items) -> Iterator(float)",
)
for _function in (itertools.combinations, itertools.permutations):
    declare(
        f"py::{_function.__name__}", _function, None, SHARES, default="(Iterable(t) items, int r) -> Iterator((t, ...))"
    )

declare("py::heappush", heapq.heappush, None, SHARES, default="(t[](a!) heap, t item) -> ()")
declare("py::heappop", heapq.heappop, None, SHARES, default="(t[](a!) heap) -> t")
for _name in ("heappushpop", "heapreplace"):
    declare(f"py::{_name}", getattr(heapq, _name), None, SHARES, default="(t[](a!) heap, t item) -> t")
for _name in ("nlargest", "nsmallest"):
    declare(
        f"py::{_name}",
        getattr(heapq, _name),
        None,
        CALLS,
        default="(int n, Iterable(t) iterable, Callable(t, Any)? key=None) -> t[]",
    )
declare("py::heapify", heapq.heapify, default="(t[](a!) heap) -> ()")
for _name in ("bisect_left", "bisect_right"):
    declare(f"py::{_name}", getattr(bisect, _name), default="(t[] a, Any x, int lo=0, int? hi=None) -> int")


def _unpack_starred(iterable: Iterable[object], before: int, after: int) -> tuple[list[object], ...]:
    items = list(iterable)
    if len(items) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {len(items)})")
    return items[:before], items[before : len(items) - after], items[len(items) - after :]


def _arguments(items: list[Any], count: int) -> list[object]:
    if len(items) != count:
        raise TypeError(f"the call needs {count} starred arguments, not {len(items)}")
    return list(items)


def _first_to_reduce(items: Iterable[object]) -> object:
    for item in items:
        return item
    raise TypeError("reduce() of empty iterable with no initial value")


# `name_starred` stands for `name(*items)`, where that takes any number of arguments.
_ROWS = "(Iterable(t)[] rows) -> Iterator((t, ...))"
declare("py::zip_starred", lambda rows: zip(*rows), None, SHARES, default=_ROWS)
declare("py::product_starred", lambda rows: itertools.product(*rows), None, SHARES, default=_ROWS)
declare(
    "py::chain_starred",
    lambda rows: itertools.chain(*rows),
    None,
    SHARES,
    default="(Iterable(t)[] rows) -> Iterator(t)",
)

# What unpacking, starred arguments and `functools.reduce` are compiled to.
declare(
    "py::unpack_starred",
    _unpack_starred,
    None,
    SHARES,
    default="(Iterable(t) items, int before, int after) -> (t[], t[], t[])",
)
declare("py::arguments", _arguments, None, SHARES, default="(t[] items, int count) -> t[]")
declare("py::first_to_reduce", _first_to_reduce, None, CALLS, default="(Iterator(t)(a!) items) -> t")
declare(
    "py::flatten", itertools.chain.from_iterable, None, SHARES, default="(Iterable(Iterable(t)) items) -> Iterator(t)"
)
