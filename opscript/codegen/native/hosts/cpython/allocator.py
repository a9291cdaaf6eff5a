"""A NumPy memory handler for large results, which keeps the last few freed blocks.

The C library gives large blocks back to the system, so each call would pay a fault for every page of its results.
NumPy holds the GIL when it makes or drops an array, and that guards the blocks.
"""

from __future__ import annotations

import sys

from opscript.codegen.native.llvm import NULL, TRUE, Function, Module, Val, i32, i64

LARGE_BYTES = 1 << 16
HANDLER = "opscript.handler"
_KEPT_BLOCKS, _KEPT_BYTES = 16, 128 << 20
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14

_BLOCKS, _TURN, _TOTAL = (Val("ptr", f"@kept.{name}") for name in ("blocks", "turn", "total"))
_BLOCK = "{ptr, i64}"


def define_handler(module: Module) -> None:
    for place, type_ in ((_BLOCKS, f"[{_KEPT_BLOCKS} x {_BLOCK}]"), (_TURN, "i64"), (_TOTAL, "i64")):
        module.declarations[place.text] = f"{place.text} = internal global {type_} zeroinitializer"
    functions = ", ".join(f"ptr @{define(module)}" for define in (_malloc, _calloc, _realloc, _free))
    name, layout = "opscript".ljust(127, "\0").replace("\0", "\\00"), "{[127 x i8], i8, ptr, ptr, ptr, ptr, ptr}"
    fields = f'[127 x i8] c"{name}", i8 1, ptr null, {functions}'  # a PyDataMem_Handler of version 1
    module.declarations[HANDLER] = f"@{HANDLER} = global {layout} {{{fields}}}"


def _rounded(f: Function, size: Val) -> Val:
    """Up by at most an eighth, so that near sizes share blocks."""
    slack = f.binary("lshr", i64(2**60 - 1), f.intrinsic("ctlz", f.binary("or", size, 64), TRUE))
    return f.binary("or", size, slack)


def _add_to_total(f: Function, how: str, size: Val) -> None:
    f.store(f.binary(how, f.load("i64", _TOTAL), size), _TOTAL)


def _take(f: Function, block: Val) -> Val:
    found = f.load("ptr", block)
    _add_to_total(f, "sub", f.load("i64", block, 8))
    f.store(Val(_BLOCK, "zeroinitializer"), block)
    return found


def _malloc(module: Module) -> str:
    f = Function(module, "ptr")
    _, size = f.parameter("ptr"), _rounded(f, f.parameter("i64"))
    with f.count(i64(0), i64(_KEPT_BLOCKS)) as age:  # the newest first, which may still be in cache
        block = f.offset(_BLOCKS, f.binary("urem", f.binary("sub", f.load("i64", _TURN), age), _KEPT_BLOCKS), _BLOCK)
        with f.when(f.compare("eq", f.load("i64", block, 8), size)):
            f.finish(f"ret {_take(f, block)}")
    place, is_huge = f.slot("ptr"), f.compare("uge", size, 2 * _HUGE_PAGE)
    with f.when(
        f.compare("ne", f.call("i32", "posix_memalign", place, f.select(is_huge, i64(4096), i64(64)), size), 0)
    ):
        f.finish(f"ret {NULL}")
    if sys.platform == "linux":  # as NumPy's own handler does
        with f.when(is_huge):
            f.call("i32", "madvise", f.load("ptr", place), size, i32(_MADV_HUGEPAGE))
    f.do(f"ret {f.load('ptr', place)}")
    return module.add(f)


def _calloc(module: Module) -> str:
    f = Function(module, "ptr")
    _, size = f.parameter("ptr"), f.binary("mul", f.parameter("i64"), f.parameter("i64"))
    f.do(f"ret {f.call('ptr', 'calloc', _rounded(f, size), i64(1))}")
    return module.add(f)


def _realloc(module: Module) -> str:
    f = Function(module, "ptr")
    _, old, size = map(f.parameter, ("ptr", "ptr", "i64"))
    f.do(f"ret {f.call('ptr', 'realloc', old, _rounded(f, size))}")
    return module.add(f)


def _free(module: Module) -> str:
    f = Function(module)
    _, memory, size = f.parameter("ptr"), f.parameter("ptr"), _rounded(f, f.parameter("i64"))
    with f.when(f.compare("ugt", size, _KEPT_BYTES // 2)):
        f.call("void", "free", memory)
        f.finish("ret void")
    with f.forever():  # drop the oldest blocks until this one fits
        f.store(turn := f.binary("add", f.load("i64", _TURN), 1), _TURN)
        block = f.offset(_BLOCKS, f.binary("urem", turn, _KEPT_BLOCKS), _BLOCK)
        f.call("void", "free", _take(f, block))
        with f.when(f.compare("ule", f.binary("add", f.load("i64", _TOTAL), size), _KEPT_BYTES)):
            f.store(memory, block)
            f.store(size, block, 8)
            _add_to_total(f, "add", size)
            f.finish("ret void")
    f.do("unreachable")
    return module.add(f)
