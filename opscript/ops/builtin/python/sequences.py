"""Python's operators on strings, tuples, lists, dicts and sets, and ranges and slices."""

import operator

from opscript.ops.builtin.python.declaring import SHARES, WHOLE, declare

declare(
    "py::len",
    len,
    "len({0})",
    list="(Any[] items) -> int",
    tuple="((Any, ...) items) -> int",
    str="(str items) -> int",
    dict="(Dict(Any, Any) items) -> int",
    set="(Set(Any) items) -> int",
    range="(Range items) -> int",
    view="(Iterable(Any) items) -> int",
)
declare(
    "py::contains",
    operator.contains,
    "{1} in {0}",
    str="(str items, str item) -> bool",
    list="(Any[] items, Any item) -> bool",
    tuple="((Any, ...) items, Any item) -> bool",
    dict="(Dict(Any, Any) items, Any item) -> bool",
    set="(Set(Any) items, Any item) -> bool",
    range="(Range items, Any item) -> bool",
    iterator="(Iterator(Any)(a!) items, Any item) -> bool",
    view="(Iterable(Any) items, Any item) -> bool",
)
declare(
    "py::getitem",
    operator.getitem,
    "{0}[{1}]",
    SHARES,
    list="(t[] items, int index) -> t",
    list_slice="(t[] items, Slice index) -> t[]",
    tuple="((t, ...) items, int index) -> t",
    tuple_slice="((t, ...) items, Slice index) -> ((t, ...))",
    dict="(Dict(k, v) items, k key) -> v",
    str="(str items, Union(int, Slice) index) -> str",
    range="(Range items, int index) -> int",
    range_slice="(Range items, Slice index) -> Range",
)
declare(
    "py::setitem",
    operator.setitem,
    None,
    SHARES,
    list="(t[](a!) items, int index, t value) -> ()",
    list_slice="(t[](a!) items, Slice index, Iterable(t) value) -> ()",
    dict="(Dict(k, v)(a!) items, k key, v value) -> ()",
)
declare(
    "py::delitem",
    operator.delitem,
    list="(t[](a!) items, Union(int, Slice) index) -> ()",
    dict="(Dict(k, v)(a!) items, k key) -> ()",
)

declare("py::add", operator.add, "{0} + {1}", str="(str a, str b) -> str")
declare(
    "py::add",
    operator.add,
    "{0} + {1}",
    SHARES,
    list="(t[] a, u[] b) -> Union(t, u)[]",
    tuple="((t, ...) a, (u, ...) b) -> ((Union(t, u), ...))",
)
declare("py::mul", operator.mul, "{0} * {1}", str=f"(str a, {WHOLE} n) -> str", by_str=f"({WHOLE} n, str a) -> str")
declare(
    "py::mul",
    operator.mul,
    "{0} * {1}",
    SHARES,
    list=f"(t[] a, {WHOLE} n) -> t[]",
    by_list=f"({WHOLE} n, t[] a) -> t[]",
    tuple=f"((t, ...) a, {WHOLE} n) -> ((t, ...))",
    by_tuple=f"({WHOLE} n, (t, ...) a) -> ((t, ...))",
)

_COMBINED = "(Set(t) a, Set(u) b) -> Set(Union(t, u))"
_FILTERED = "(Set(t) a, Set(Any) b) -> Set(t)"
declare("py::sub", operator.sub, "{0} - {1}", set=_FILTERED)
declare("py::and_", operator.and_, "{0} & {1}", set=_FILTERED)
declare("py::xor", operator.xor, "{0} ^ {1}", set=_COMBINED)
declare("py::or_", operator.or_, "{0} | {1}", set=_COMBINED)
declare(
    "py::or_", operator.or_, "{0} | {1}", SHARES, dict="(Dict(k, v) a, Dict(l, w) b) -> Dict(Union(k, l), Union(v, w))"
)

# Only what can change has an augmented form: `n += 1` is `py::add`.
_UPDATED = "(Set(t)(a!) a, Set(t) b) -> Set(t)(a!)"
_THINNED = "(Set(t)(a!) a, Set(Any) b) -> Set(t)(a!)"
declare("py::iadd", operator.iadd, None, SHARES, list="(t[](a!) a, Iterable(t) b) -> t[](a!)")
declare("py::imul", operator.imul, list="(t[](a!) a, int n) -> t[](a!)")
declare("py::ior", operator.ior, None, SHARES, set=_UPDATED, dict="(Dict(k, v)(a!) a, Dict(k, v) b) -> Dict(k, v)(a!)")
declare("py::ixor", operator.ixor, set=_UPDATED)
declare("py::iand", operator.iand, set=_THINNED)
declare("py::isub", operator.isub, set=_THINNED)

declare("py::range", range, "range({0})", default="(int stop) -> Range")
declare("py::range", range, "range({0}, {1}, {2})", step="(int start, int stop, int step=1) -> Range")
declare("py::slice", slice, "slice({0}, {1}, {2})", default="(int? start, int? stop, int? step=None) -> Slice")
declare("py::slice", slice, "slice({0})", stop="(int? stop) -> Slice")
for _name in ("start", "stop", "step"):
    declare(f"range::get_{_name}", operator.attrgetter(_name), default="(Range self) -> int")
declare("range::index", range.index, default="(Range self, int value) -> int")
declare("range::count", range.count, default="(Range self, int value) -> int")
