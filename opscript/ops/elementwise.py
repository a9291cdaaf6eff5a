"""Running a pointwise formula on arrays.

On a small array the work is a fifth of a microsecond, so whatever the dtypes decide is decided once, and
what remains of a call is generated code with no loop in it. On a large array the formula runs a block at a
time, so that its temporaries stay in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opscript import types
from opscript.ops.math import MANY, NUMPY, NumpyMath, cast_number
from opscript.ops.pointwise import Dtypes, Pointwise, Promotion, Role
from opscript.ops.rules import fitted, limits
from opscript.ops.shapes import broadcast_shapes
from opscript.types import Array
from opscript.types.dtypes import DType

Kernel = Callable[..., Any]

_BLOCK_BYTES = 1 << 17
_MANY_BLOCKS = 2  # with fewer, the temporaries fit in the cache as they are

_DISPATCH = """
def kernel({names}):
    try:
        runner = runners[{key}]
    except KeyError:
        runner = runners[{key}] = prepare({names})
    return runner({names})
"""
_SHORTCUT = """
def kernel({names}):
    if {guard}:
        try:
            return ufunc({operands})
        except ValueError:
            pass  # nothing is written yet, and the long way says what is wrong
    return otherwise({names})
"""


def elementwise_kernel(family: Pointwise, in_place: Kernel | None = None) -> Kernel:
    """The kernel of a pointwise operator, or, given the general way to do it, that of its in-place variant."""
    key = ""
    for index, argument in enumerate(family.arguments):
        tensor = f"v{index}.dtype, not v{index}.ndim, "
        if argument.type == types.TENSOR:
            key += tensor
        elif types.TENSOR in types.members(argument.type):
            key += f"None if v{index} is None else ({tensor}), "
        elif family.roles[index] is not Role.OPTION:
            key += f"type(v{index}), "

    def prepare(*example: Any) -> Kernel:
        dtypes = family.dtypes(example)
        general = in_place or _general(family, dtypes, example)
        return _shortcut(family, dtypes, example, general, in_place is not None) or general

    runners: dict[Hashable, Kernel] = {}
    return _define(_DISPATCH.format(names=_names(family), key=key), runners=runners, prepare=prepare)


def _names(family: Pointwise) -> str:
    return ", ".join(f"v{index}" for index in range(len(family.arguments)))


@functools.cache
def _compile(source: str) -> Any:
    return compile(source, "<pointwise kernel>", "exec").co_consts[0]


def _define(source: str, **scope: Any) -> Kernel:
    # Each gets its own copy of the code, because CPython specialises code for the globals that it runs with.
    return FunctionType(_compile(source).replace(), scope)


def _general(family: Pointwise, dtypes: Dtypes, example: Sequence[Any]) -> Kernel:
    """The kernel for any arguments with the dtypes of `example`."""
    common, arithmetic, result = dtypes
    formula, block = family.formula, _BLOCK_BYTES // max(arithmetic.itemsize, 2)
    ranked = [index for index, value in enumerate(example) if type(value) is np.ndarray and value.ndim]

    def wrapping(number: Any) -> Any:
        return cast_number(number, arithmetic)

    def exact(number: Any) -> Any:
        return cast_number(fitted(number, common), arithmetic)

    casts: list[tuple[int, Callable[[Any], Any]]] = []
    for index, (role, value) in enumerate(zip(family.roles, example)):
        if role in (Role.OPERAND, Role.PARAMETER) and value is not None:
            if type(value) is not np.ndarray:
                casts.append((index, exact if Promotion.NO_OVERFLOW in family.promotion else wrapping))
            elif value.dtype != arithmetic:
                casts.append((index, lambda x: x.astype(common, copy=False).astype(arithmetic, copy=False)))

    def evaluate(values: list[Any]) -> Any:
        for index, cast in casts:
            values[index] = cast(values[index])
        return formula(NUMPY, *values)

    def in_blocks(arguments: Sequence[Any]) -> Array:
        flags: Any = [["readonly"]] * len(ranked) + [["writeonly", "allocate"]]
        arrays, values = [arguments[index] for index in ranked], list(arguments)
        kinds = [*(array.dtype for array in arrays), result]
        with np.nditer(
            [*arrays, None], ["external_loop", "buffered", "zerosize_ok"], flags, kinds, buffersize=block
        ) as blocks:
            for *parts, target in blocks:
                for index, part in zip(ranked, parts):
                    values[index] = part
                target[...] = evaluate(values.copy())
            return blocks.operands[-1]

    def run(*arguments: Any) -> Any:
        try:
            for index in ranked:
                if arguments[index].size > block * _MANY_BLOCKS:
                    return in_blocks(arguments)
            out = evaluate([*arguments])
        except ValueError:
            broadcast_shapes(*(arguments[index].shape for index in ranked))  # says which shapes
            raise
        if type(out) is not np.ndarray or out.dtype != result or not ranked:
            return np.array(out, result)
        for index in ranked:
            if out is arguments[index]:
                return out.copy("K")
        return out

    return run


class _Symbol(NDArrayOperatorsMixin):
    """Stands for a value in a formula, to learn whether that does nothing but hand its arguments to one ufunc."""

    def __init__(self, dtype: DType, index: int | None = None, default: Any = None) -> None:
        self.dtype, self.index, self.default = dtype, index, default
        self.ufunc: np.ufunc | None = None
        self.operands: Sequence[Any] = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> _Symbol:
        if any(isinstance(operand, _Symbol) and operand.ufunc for operand in operands):
            raise _NotOneUfunc
        applied = _Symbol(self.dtype)
        applied.ufunc, applied.operands = ufunc, operands
        return applied


class _NotOneUfunc(Exception):
    pass


class _Probe:
    """A `Math` that has only NumPy's ufuncs, and to which each parameter has its default."""

    def known(self, x: _Symbol, number: float) -> bool:
        if x.default is None:
            raise _NotOneUfunc
        return bool(x.default == number)

    def __getattr__(self, name: str) -> np.ufunc:
        function = getattr(np, name, None)
        if not isinstance(function, np.ufunc) or function.nout != 1:
            raise _NotOneUfunc
        return function


def _shortcut(family: Pointwise, dtypes: Dtypes, example: Sequence[Any], otherwise: Kernel, in_place: bool) -> Any:
    """A kernel that goes straight to a ufunc, if the formula is one and NumPy would choose the same dtypes."""
    dtype, tensors = dtypes.arithmetic, [value for value in example if type(value) is np.ndarray]
    plain = all(x.dtype == dtype for x in tensors) and dtype.kind != "V" and Role.OPTION not in family.roles
    if not plain or not any(x.ndim for x in tensors) or (in_place and dtypes.result != dtype):
        return None
    symbols, guards = [], ["0 not in v0.strides" if in_place else "True"]
    for index, (value, argument) in enumerate(zip(example, family.arguments)):
        symbols.append(None if value is None else _Symbol(dtype, index, argument.default_value))
        if argument.default_value is not None:
            guards.append(f"v{index} == {argument.default_value!r}")
        elif type(value) is float and Promotion.NO_OVERFLOW in family.promotion:
            guards.append(f"abs(v{index}) <= {limits(dtype).max}")
        elif type(value) is int:  # NumPy refuses what torch wraps
            span = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
            guards.append(f"{span.min} <= v{index} <= {span.max}")
    try:
        found = family.formula(_Probe(), *symbols)
    except _NotOneUfunc:
        return None
    if found.ufunc is None or any(getattr(operand, "default", None) is not None for operand in found.operands):
        return None
    scope, operands = {"ufunc": found.ufunc, "otherwise": otherwise}, []
    for position, operand in enumerate(found.operands):
        operands.append(f"v{operand.index}" if isinstance(operand, _Symbol) else f"constant{position}")
        if not isinstance(operand, _Symbol):
            scope[operands[-1]] = np.array(operand, dtype)  # which NumPy takes twice as fast as a number
    if in_place:
        operands.append("out=v0")
    elif hasattr(NumpyMath, found.ufunc.__name__):
        guards += [f"v{index}.size < {MANY}" for index, value in enumerate(example) if type(value) is np.ndarray]
    source = _SHORTCUT.format(names=_names(family), guard=" and ".join(guards), operands=", ".join(operands))
    return _define(source, **scope)
