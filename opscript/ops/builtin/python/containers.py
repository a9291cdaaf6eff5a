"""The methods of lists, tuples, dicts and sets."""

import sys

from opscript.ops.builtin.python.declaring import SHARES, declare, declare_methods
from opscript.ops.core.operator import Effect

_SEARCH = f"Any value, int start=0, int stop={sys.maxsize}) -> int"

declare_methods(
    "list",
    list,
    SHARES,
    append="(t[](a!) self, t item) -> ()",
    extend="(t[](a!) self, Iterable(t) items) -> ()",
    insert="(t[](a!) self, int index, t item) -> ()",
    pop="(t[](a!) self, int index=-1) -> t",
    remove="(t[](a!) self, Any value) -> ()",
    clear="(t[](a!) self) -> ()",
    reverse="(t[](a!) self) -> ()",
    copy="(t[] self) -> t[]",
    count="(t[] self, Any value) -> int",
    index=f"(t[] self, {_SEARCH}",
)
declare(
    "list::sort",
    lambda items, reverse: items.sort(reverse=reverse),
    default="(t[](a!) self, *, bool reverse=False) -> ()",
)
declare(
    "list::sort",
    lambda items, key, reverse: items.sort(key=key, reverse=reverse),
    None,
    Effect.EXTERNAL,
    key="(t[](a!) self, *, Callable(t, Any)? key, bool reverse=False) -> ()",
)
declare_methods("tuple", tuple, count="((t, ...) self, Any value) -> int", index=f"((t, ...) self, {_SEARCH}")

declare_methods(
    "dict",
    dict,
    SHARES,
    keys="(Dict(k, v) self) -> Iterable(k)",
    values="(Dict(k, v) self) -> Iterable(v)",
    items="(Dict(k, v) self) -> Iterable((k, v))",
    pop="(Dict(k, v)(a!) self, k key) -> v",
    popitem="(Dict(k, v)(a!) self) -> (k, v)",
    setdefault="(Dict(k, v)(a!) self, k key, v default) -> v",
    update="(Dict(k, v)(a!) self, Dict(k, v) other) -> ()",
    clear="(Dict(k, v)(a!) self) -> ()",
    copy="(Dict(k, v) self) -> Dict(k, v)",
)
declare(
    "dict::get",
    dict.get,
    "{0}.get({1}, {2})",
    SHARES,
    default="(Dict(k, v) self, Any key, None default=None) -> v?",
    fallback="(Dict(k, v) self, Any key, u default) -> Union(v, u)",
)
declare("dict::pop", dict.pop, None, SHARES, fallback="(Dict(k, v)(a!) self, Any key, u default) -> Union(v, u)")
declare("dict::update", dict.update, None, SHARES, pairs="(Dict(k, v)(a!) self, Iterable((k, v)) other) -> ()")
declare("dict::fromkeys", dict.fromkeys, None, SHARES, default="(Iterable(k) keys, v value) -> Dict(k, v)")
declare("dict::fromkeys", dict.fromkeys, none="(Iterable(k) keys) -> Dict(k, None)")

_COMBINED = "(Set(t) self, Iterable(u) other) -> Set(Union(t, u))"
_FILTERED = "(Set(t) self, Iterable(Any) other) -> Set(t)"
_COMPARED = "(Set(t) self, Iterable(Any) other) -> bool"
_THINNED = "(Set(t)(a!) self, Iterable(Any) other) -> ()"
_UPDATED = "(Set(t)(a!) self, Iterable(t) other) -> ()"
declare_methods(
    "set",
    set,
    add="(Set(t)(a!) self, t item) -> ()",
    discard="(Set(t)(a!) self, Any item) -> ()",
    remove="(Set(t)(a!) self, Any item) -> ()",
    pop="(Set(t)(a!) self) -> t",
    clear="(Set(t)(a!) self) -> ()",
    update=_UPDATED,
    symmetric_difference_update=_UPDATED,
    intersection_update=_THINNED,
    difference_update=_THINNED,
)
# These serve a frozenset too, so they look the method up.
for _name, _signature in {
    "union": _COMBINED,
    "symmetric_difference": _COMBINED,
    "intersection": _FILTERED,
    "difference": _FILTERED,
    "issubset": _COMPARED,
    "issuperset": _COMPARED,
    "isdisjoint": _COMPARED,
    "copy": "(Set(t) self) -> Set(t)",
}.items():
    declare(f"set::{_name}", lambda items, *rest, name=_name: getattr(items, name)(*rest), default=_signature)
