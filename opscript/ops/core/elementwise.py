"""Running a pointwise formula on arrays.

On a small array the work is a fifth of a microsecond, so whatever the dtypes decide is decided once, and
what remains of a call is generated code with no loop in it. On a large array the formula runs a block at a
time, so that its temporaries stay in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opscript import types
from opscript.errors import OutOfMemory
from opscript.ops.core.generated import define
from opscript.ops.core.layouts import POINTWISE, follow
from opscript.ops.core.math import NUMPY, cast_number
from opscript.ops.core.pointwise import Dtypes, Pointwise, Promotion, Role
from opscript.ops.core.rules import fitted
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.tracing import Kernel, traced_kernel
from opscript.types import Array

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


def elementwise_kernel(family: Pointwise, in_place: Kernel | None = None) -> Kernel:
    """The kernel of a pointwise operator, or, given the general way to do it, that of its in-place variant."""
    key = ""
    for index, argument in enumerate(family.arguments):
        tensor = f"v{index}.dtype, v{index}.ndim, "
        if argument.type == types.TENSOR:
            key += tensor
        elif types.TENSOR in types.members(argument.type):
            key += f"None if v{index} is None else ({tensor}), "
        elif family.roles[index] is not Role.OPTION:
            key += f"type(v{index}), "

    def prepare(*example: object) -> Kernel:
        dtypes = family.dtypes(example)
        general = in_place or _general(family, dtypes, example)
        return traced_kernel(family, dtypes, example, general, in_place is not None) or general

    runners: dict[Hashable, Kernel] = {}
    names = ", ".join(f"v{index}" for index in range(len(family.arguments)))
    return define(_DISPATCH.format(names=names, key=key), runners=runners, prepare=prepare)


def _general(family: Pointwise, dtypes: Dtypes, example: Sequence[Any]) -> Kernel:
    """The kernel for any arguments with the dtypes of `example`."""
    common, arithmetic, result = dtypes
    formula, layout, block = family.formula, family.layout, _BLOCK_BYTES // max(arithmetic.itemsize, 2)
    ranked = [index for index, value in enumerate(example) if type(value) is np.ndarray and value.ndim]
    is_led = layout is POINTWISE and 0 in ranked  # the first operand decides the layout wherever it has one

    def wrapping(number: object) -> object:
        return cast_number(number, arithmetic)

    def exponent(number: object) -> object:
        family.check_number(number, common)
        return cast_number(number, arithmetic)

    def exact(number: object) -> object:
        return cast_number(fitted(number, common), arithmetic)

    casts: list[tuple[int, Callable[[Any], Any]]] = []
    for index, (role, value) in enumerate(zip(family.roles, example)):
        if role in (Role.OPERAND, Role.PARAMETER) and value is not None:
            if type(value) is not np.ndarray:
                checked = exponent if Promotion.EXPONENT in family.promotion else wrapping
                casts.append((index, exact if Promotion.NO_OVERFLOW in family.promotion else checked))
            elif value.dtype != arithmetic:
                casts.append((index, lambda x: x.astype(common, copy=False).astype(arithmetic, copy=False)))

    def evaluate(values: list[Any]) -> object:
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

    def run(*arguments: Any) -> object:
        try:
            for index in ranked:
                if arguments[index].size > block * _MANY_BLOCKS:
                    return follow(layout, in_blocks(arguments), arguments)
            out = evaluate([*arguments])
        except ValueError:
            broadcast_shapes(*(arguments[index].shape for index in ranked))  # says which shapes
            raise
        except MemoryError as error:
            raise OutOfMemory(str(error)) from None
        if type(out) is not np.ndarray or out.dtype != result or not ranked:
            out = np.array(out, result)
        for index in ranked:
            if out is arguments[index]:
                out = out.copy("K")
        is_like_first = is_led and out.strides == arguments[0].strides and out.shape == arguments[0].shape
        return out if is_like_first or out.ndim < 2 else follow(layout, out, arguments)

    return run
