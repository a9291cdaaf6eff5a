"""Which eager calls leave NumPy for native code, and when.

A call must give the same bits every time. So only an operator whose two forms agree may change over once it has become
hot. For any other the arguments alone decide: large ones are always native, and small ones never.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import opscript
from opscript.ops.core.generated import QUIET
from opscript.ops.core.operator import Operator
from opscript.ops.core.overloads import Overloads
from opscript.platforms import HAS_NATIVE_CODE
from opscript.types import Array
from opscript.types.containers import arrays_in

Function = Callable[..., Any]

LARGE = 1 << 15  # elements, in any one argument
HOT = 5_000  # calls on small tensors, which together take about as long as one compilation
_LOADING = 8  # compilations that loading the compiler is worth
_ELEMENTS_PER_CALL = 2048  # as many take as long as a call does
_CALLS_PER_COMPOSITE = 4
_MAX_UNSEEN = 64

# The operators that give the same bits in native code. A test holds each to that.
EXACT = frozenset(
    """
    add sub rsub mul div neg abs square sqrt rsqrt reciprocal addcmul addcdiv lerp sign floor ceil trunc frac
    floor_divide remainder eq ne lt le gt ge isnan isinf isfinite isclose nan_to_num maximum minimum clamp clip
    clamp_min clamp_max where masked_fill bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or
    logical_xor logical_not relu relu6 leaky_relu prelu hardtanh hardsigmoid hardswish hardshrink softshrink softsign
    threshold max min amax amin aminmax argmax argmin any all count_nonzero topk diff gather index_select
    embedding take_along_dim scatter cat concat stack hstack vstack flip roll repeat tile tril triu pad
    pixel_shuffle pixel_unshuffle max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d outer
    cross linalg_cross unfold interpolate grid_sample channel_shuffle repeat_interleave
    one_hot cummax cummin searchsorted bucketize isin index_fill masked_scatter sort argsort median kthvalue
    zeros ones full eye zeros_like ones_like full_like new_zeros new_ones new_full
    """.split()  # noqa: SIM905
)
# The families, and the other operators, that take NumPy several passes over a large tensor. `sum` and `mean` take one,
# and are the more accurate there.
_SLOW_FAMILIES = frozenset(
    """
    activations attention convolution distances grids images layers losses moments normalization pooling recurrent
    resizing scans softmax
    """.split()  # noqa: SIM905
)
_SLOW = frozenset({"prod", "cumsum", "cumprod", "convolution", "norm", "cdist", "scatter_add"}) | {
    *("sigmoid", "special_expit", "erf", "special_erf", "logit", "logaddexp", "xlogy")
}


def _base_name(operator: Operator) -> str:
    return operator.name.partition("::")[2].removesuffix("_")


def _may_be_native(operator: Operator) -> bool:
    if operator.name.partition("::")[0] not in ("aten", "torch", "tensor", "functional"):
        return False
    is_view = any(each.alias_info and not each.is_write for each in operator.schema.returns)
    return not is_view and not operator.is_out_form and HAS_NATIVE_CODE


def is_exact(operator: Operator) -> bool:
    return _base_name(operator) in EXACT and _may_be_native(operator)


def is_slow_when_large(operator: Operator) -> bool:
    is_in_family = operator.module.rpartition(".")[2] in _SLOW_FAMILIES
    is_slow = _base_name(operator) in _SLOW or (is_in_family and bool(operator.decomposition or operator.pointwise))
    return is_slow and _may_be_native(operator)


class Handover:
    """The calls of an operator with values of certain classes. `install` is given the way into their native code."""

    is_compiler_loaded: ClassVar[bool] = False

    def __init__(
        self, overloads: Overloads, names: Sequence[str], run: Function, install: Callable[[Function], None]
    ) -> None:
        self._overloads, self._names, self._run, self._install = overloads, names, run, install
        self._heat = 0

    def _in_numpy(self, *values: Any) -> Any:
        return QUIET.copy().run(self._run, *values)

    @functools.cached_property
    def _versions(self) -> Any:
        Handover.is_compiler_loaded = True
        return opscript._native_versions(self._overloads, self._names, self._miss, self._in_numpy)

    def _compile(self, values: Sequence[Any]) -> bool:
        if is_new := self._versions.add(values):
            self._install(self._versions.entry)
        return bool(is_new)

    def at_once(self) -> Function:
        """A function that compiles for whatever it is given."""

        def compile_and_call(*values: Any) -> Any:
            return (self._versions.entry if self._compile(values) else self._in_numpy)(*values)

        self._miss = compile_and_call
        return compile_and_call

    def when_hot(self, operator: Operator) -> Function:
        """A function that runs in NumPy until that has cost as much as compiling does. It weighs a few of its calls."""
        run, quiet, left = self._run, QUIET.copy, 1
        cost = _CALLS_PER_COMPOSITE if operator.kernel is operator.decomposition else 1

        def count_and_call(*values: Any) -> Any:
            nonlocal left
            result = quiet().run(run, *values)
            left -= 1
            if left <= 0:
                left = self._weigh(values, arrays_in([values, result]), cost)
            return result

        self._miss = count_and_call
        return count_and_call

    def _weigh(self, values: Sequence[Any], arrays: Sequence[Array], cost: int) -> int:
        """Returns how many calls are taken to be like this one."""
        if not all(array.flags.c_contiguous for array in arrays):
            return _MAX_UNSEEN  # native code might lay the result out in another order
        if self._heat >= HOT * (1 if Handover.is_compiler_loaded else _LOADING):
            self._heat = 0
            self._compile(values)
            return 1
        weight = cost + max((array.size for array in arrays), default=0) // _ELEMENTS_PER_CALL
        count = max(_MAX_UNSEEN // weight, 1)
        self._heat += weight * count
        return count
