"""A pointwise formula as straight-line calls of NumPy, for small arrays that need no cast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opscript.ops.core.generated import define
from opscript.ops.core.layouts import POINTWISE, follow
from opscript.ops.core.math import MANY, NUMPY, NumpyMath
from opscript.ops.core.pointwise import Dtypes, Pointwise, Promotion, Role
from opscript.ops.core.rules import limits
from opscript.types import Array
from opscript.types.dtypes import DType

Kernel = Callable[..., Any]

_KERNEL = """
def kernel({names}):
    if {guard}:
        try:
            {steps}
        except (ValueError, MemoryError):
            pass  # nothing is written yet, and the long way says what is wrong
    return otherwise({names})
"""


class _Untraceable(Exception):
    pass


class _Symbol(NDArrayOperatorsMixin):
    """A variable of the generated code: the argument `v0`, the number `v0` as the array `n0`, or the step `t0`.

    `sample` has its dtype. `number` is the value to expect of a number.
    """

    size = 1

    def __init__(self, trace: _Trace, name: str, sample: Array, number: object = None) -> None:
        self.trace, self.name, self.sample, self.dtype, self.number = trace, name, sample, sample.dtype, number

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **_: object) -> _Symbol:
        return self.trace.step(ufunc, *operands)


class _Trace(NumpyMath):
    def __init__(self) -> None:
        self.scope: dict[str, object] = {}
        self.guards: list[str] = []
        self.steps: list[tuple[Kernel, list[str]]] = []

    def step(self, function: Kernel, *operands: Any) -> _Symbol:
        samples = [each.sample if isinstance(each, _Symbol) else each for each in operands]
        dtype, names = np.result_type(*samples), []
        for operand in operands:
            names.append(operand.name if isinstance(operand, _Symbol) else f"constant{len(self.scope)}")
            if not isinstance(operand, _Symbol):
                self.scope[names[-1]] = np.array(operand, dtype)  # which NumPy takes twice as fast as a number
        self.steps.append((function, names))
        return _Symbol(self, f"t{len(self.steps) - 1}", function(*samples))

    def known(self, x: Any, number: float) -> bool:
        is_equal = x.number is not None and bool(x.number == number)
        if x.number is not None:
            self.guards.append(f"v{x.name[1:]} {'==' if is_equal else '!='} {number}")
        return is_equal

    def where(self, condition: object, x: object, y: object) -> _Symbol:
        return self.step(np.where, condition, x, y)

    def power(self, x: object, y: object) -> _Symbol:
        return self.step(NUMPY.power, x, y)

    def erf(self, x: object) -> _Symbol:
        return self.step(NUMPY.erf, x)

    def __getattr__(self, name: str) -> np.ufunc:
        function = super().__getattr__(name)
        if not isinstance(function, np.ufunc) or function.nout != 1:
            raise _Untraceable
        return function

    def cast(self, *_: object) -> NoReturn:
        raise _Untraceable

    def checked(self, *_: object) -> NoReturn:
        raise _Untraceable


def _receive(trace: _Trace, family: Pointwise, dtype: DType, index: int, value: object) -> object:
    """What the formula is given for an argument."""
    name, role, default = f"v{index}", family.roles[index], family.arguments[index].default_value
    if role is Role.OPTION:
        trace.guards.append(f"{name} == {value!r}")
    if role is Role.OPTION or value is None:
        return value
    if type(value) is np.ndarray:
        if value.dtype != (bool if role is Role.MASK else dtype):
            raise _Untraceable
        return _Symbol(trace, name, np.ones(1, value.dtype))
    if type(value) is complex and dtype.kind != "c":
        raise _Untraceable
    if type(value) is float and Promotion.NO_OVERFLOW in family.promotion:
        trace.guards.append(f"abs({name}) <= {limits(dtype).max}")
    elif type(value) is int:  # NumPy refuses what torch wraps
        span = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
        trace.guards.append(f"{span.min} <= {name} <= {span.max}")
    return _Symbol(trace, f"n{index}", np.ones(1, dtype), value if default is None else default)


def traced_kernel(
    family: Pointwise, dtypes: Dtypes, example: Sequence[Any], otherwise: Kernel, in_place: bool
) -> Kernel | None:
    """A kernel for arguments like `example`, if the formula can be traced. Any others go to `otherwise`."""
    dtype, trace = dtypes.arithmetic, _Trace()
    ranked = [index for index, value in enumerate(example) if type(value) is np.ndarray and value.ndim]
    if not ranked or dtype.kind == "V" or (in_place and example[0].dtype != dtypes.result):
        return None
    try:
        given = [_receive(trace, family, dtype, index, value) for index, value in enumerate(example)]
        with np.errstate(all="ignore"):
            result = family.formula(trace, *given)
    except _Untraceable:
        return None
    if result.name != f"t{len(trace.steps) - 1}" or result.dtype != dtypes.result:
        return None
    last, operands = trace.steps[-1]
    is_one_pass = len(trace.steps) == 1 and (in_place or not hasattr(NumpyMath, last.__name__))
    if not is_one_pass:
        trace.guards += [f"v{index}.size < {MANY}" for index in ranked]
    if in_place:
        if not isinstance(last, np.ufunc):
            return None
        # NumPy 2.4 and older misread an input of some strides when `negative` has a strided `out`.
        trace.guards.append("v0.flags.forc" if last is np.negative else "0 not in v0.strides")
        operands.append("out=v0")
    read = {name for _, given in trace.steps for name in given}
    lines = [f"n{index} = array(v{index}, dtype)" for index in range(len(example)) if f"n{index}" in read]
    for position, (function, inputs) in enumerate(trace.steps):
        trace.scope[f"f{position}"] = function
        lines.append(f"t{position} = f{position}({', '.join(inputs)})")
    names, returned = ", ".join(f"v{index}" for index in range(len(example))), result.name
    matrices = [index for index in ranked if example[index].ndim > 1]
    # One ufunc lays its result out as its only operand with an order. Between several, NumPy decides otherwise.
    is_settled = is_one_pass and len(matrices) == 1 and isinstance(last, np.ufunc) and family.layout is POINTWISE
    if matrices and not in_place and not is_settled:
        # Of two matrices, the first decides if it has an order. If it has none, NumPy too follows the second.
        is_pair = is_one_pass and isinstance(last, np.ufunc) and [example[index].ndim for index in matrices] == [2, 2]
        deciding = matrices[:1] if is_pair and family.layout is POINTWISE else matrices
        are_contiguous = " and ".join(f"v{index}.flags.c_contiguous" for index in deciding)
        returned += f" if {are_contiguous} else follow(layout, {result.name}, ({names},))"
    source = _KERNEL.format(
        names=names,
        guard=" and ".join(trace.guards) or "True",
        steps="; ".join([*lines, f"return {returned}"]),
    )
    return define(
        source, otherwise=otherwise, array=np.array, dtype=dtype, follow=follow, layout=family.layout, **trace.scope
    )
