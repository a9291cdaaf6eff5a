"""Pooling, resizing and sampling, where the Python function differs from the operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opscript.ops.builtin.aten.grids import INTERPOLATIONS, PADDINGS
from opscript.ops.builtin.aten.resizing import interpolate, scaled_size
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import Namespace, aten
from opscript.ops.core.staged import require
from opscript.ops.primitives.sliding import per_dim
from opscript.types import TENSOR, TupleType, Type, dtypes

_TORCH = Namespace("torch")


def _result(return_indices: bool) -> Type:
    return TupleType((TENSOR, TENSOR)) if return_indices else TENSOR


def _with_indices_flag(
    name: str, parameters: str, both: Callable[..., Any], values: Callable[..., Any] | None = None, rest: str = ""
) -> None:
    """Declare `name(..., return_indices=False)`, and `name_with_indices`, which ignores the flag."""
    flagged = f"Tensor input, {parameters}, bool return_indices=False{rest}"
    effects, at = (Effect.RANDOM, -2) if rest else (Effect.NONE, -1)

    def only_values(*arguments: object) -> object:
        return values(*arguments) if values else both(*arguments)[0]

    def without_flag(
        arguments: Sequence[Tensor | bool | list[int | None] | None],
    ) -> list[Tensor | bool | list[int | None] | None]:
        return [*arguments[:at], *arguments[at:][1:]]

    @composite(
        f"functional::{name}({flagged}) -> Union(Tensor, (Tensor, Tensor))",
        effects=effects,
        result=_result,
        traits=Trait.MULTI_PASS if rest else Trait.SAME_BITS,
    )
    def either(*arguments: Any) -> object:
        return (both if arguments[at] else only_values)(*without_flag(arguments))

    @composite(
        f"functional::{name}_with_indices({flagged}) -> (Tensor, Tensor)", effects=effects, traits=Trait.MULTI_PASS
    )
    def with_indices(*arguments: Any) -> object:
        return both(*without_flag(arguments))


def _kept_where_none(x: Tensor, sizes: Sequence[int | None]) -> list[int]:
    require(x.ndim > len(sizes), "shape {} has too few dimensions for output_size {}", x.shape, sizes, error=ValueError)
    return [have if want is None else want for have, want in zip(x.shape[-len(sizes) :], sizes)]


def _declare_pools(n: int) -> None:
    def max_pool(suffix: str) -> Callable[..., object]:
        return lambda x, taps, stride, *rest: aten[f"max_pool{n}d{suffix}"](x, taps, stride or [], *rest)

    def adaptive(kind: str) -> Callable[..., object]:
        return lambda x, sizes: aten[f"adaptive_{kind}_pool{n}d"](x, _kept_where_none(x, sizes))

    def maxima(x: Tensor, sizes: list[int]) -> Tensor:
        require(len(sizes) == n, "output_size must have {} items, not {}", n, sizes)
        found: Tensor = _TORCH._adaptive_maxima(x, _kept_where_none(x, sizes))
        return found

    window = f"int[{n}] kernel_size, int[{n}]? stride=None"
    dilated = f"{window}, int[{n}] padding=0, int[{n}] dilation=1, bool ceil_mode=False"
    _with_indices_flag(f"max_pool{n}d", dilated, max_pool("_with_indices"), max_pool(""))
    _with_indices_flag(f"adaptive_max_pool{n}d", f"int?[{n}] output_size", adaptive("max"), maxima)
    composite(
        f"functional::adaptive_avg_pool{n}d(Tensor input, int?[{n}] output_size) -> Tensor", traits=Trait.MULTI_PASS
    )(adaptive("avg"))

    @composite(
        f"functional::lp_pool{n}d(Tensor input, float norm_type, {window}, bool ceil_mode=False) -> Tensor",
        traits=Trait.MULTI_PASS,
    )
    def lp_pool(x: Tensor, p: float, taps: list[int], stride: list[int] | None, ceil_mode: bool) -> Tensor:
        means = aten[f"avg_pool{n}d"](aten.pow(x, p), taps, stride or [], [0], ceil_mode)
        return aten.pow(aten.mul(means, math.prod(per_dim(taps, n, "kernel_size"))), 1.0 / p)

    @composite(
        f"functional::max_unpool{n}d(Tensor input, Tensor indices, {window}, int[{n}] padding=0,"
        " int[]? output_size=None) -> Tensor",
        traits=Trait.MULTI_PASS,
    )
    def max_unpool(
        x: Tensor,
        indices: Tensor,
        taps: list[int],
        stride: list[int] | None,
        padding: list[int],
        sizes: list[int] | None,
    ) -> Tensor:
        taps, padding = per_dim(taps, n, "kernel_size"), per_dim(padding, n, "padding")
        stride = per_dim(stride or taps, n, "stride")
        usual = [(size - 1) * s + k - 2 * p for size, k, s, p in zip(x.shape[-n:], taps, stride, padding)]
        sizes = usual if sizes is None else sizes
        require(len(sizes) in (n, n + 2), "output_size must have {} or {} items", n, n + 2, error=ValueError)
        for size, near, step in zip(sizes[-n:], usual, stride):
            fits = (size > near - step) & (size < near + step) & (size >= 0)
            require(fits, "output_size {} must be within a stride of {}", sizes, usual, error=ValueError)
        if n == 1:
            column = aten.max_unpool2d(aten.unsqueeze(x, -1), aten.unsqueeze(indices, -1), [sizes[-1], 1])
            return aten.contiguous(aten.select(column, -1, 0))
        return aten.max_unpool2d(x, indices, sizes[-2:]) if n == 2 else aten.max_unpool3d(x, indices, sizes[-3:], 1, 0)

    def fractional(
        x: Tensor, taps: list[int], sizes: list[int] | None, ratios: list[float] | None, samples: Tensor | None
    ) -> object:
        require(sizes is not None or ratios is not None, "give output_size or output_ratio", error=ValueError)
        sizes = sizes or list(map(scaled_size, x.shape[-n:], per_dim(ratios or [], n, "output_ratio")))
        samples = aten.rand([*[1, *x.shape[:-n]][-2:], n], dtype=x.dtype) if samples is None else samples
        return aten[f"fractional_max_pool{n}d"](x, taps, sizes, samples)

    if n > 1:
        sized = f"int[{n}] kernel_size, int[{n}]? output_size=None, float[{n}]? output_ratio=None"
        _with_indices_flag(f"fractional_max_pool{n}d", sized, fractional, rest=", Tensor? _random_samples=None")


for _count in (1, 2, 3):
    _declare_pools(_count)


def _declare_resizing(name: str, options: str, fixed: tuple[Any, ...]) -> None:
    """`size` and `scale_factor` are each one number for all dimensions, or a list."""
    forms = {
        "": ("int", "float"),
        ".size_list": ("int[]", "float"),
        ".scale_list": ("int", "float[]"),
        ".lists": ("int[]", "float[]"),
    }

    @composite(
        *(
            f"functional::{name}{form}(Tensor input, {size}? size=None, {scale}? scale_factor=None{options}) -> Tensor"
            for form, (size, scale) in forms.items()
        ),
        traits=Trait.SAME_BITS,
    )
    def resize(*arguments: Any) -> Tensor:
        return interpolate(*arguments, *fixed)


_MODE = ', str mode="nearest", bool? align_corners=None'
_declare_resizing("interpolate", f"{_MODE}, bool? recompute_scale_factor=None, bool antialias=False", ())
_declare_resizing("upsample", _MODE, (None, False))
_declare_resizing("upsample_nearest", "", ("nearest", None, None, False))
_declare_resizing("upsample_bilinear", "", ("bilinear", True, None, False))


@composite(
    'functional::grid_sample(Tensor input, Tensor grid, str mode="bilinear", str padding_mode="zeros",'
    " bool? align_corners=None) -> Tensor",
    traits=Trait.SAME_BITS,
)
def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool | None) -> Tensor:
    require(mode in INTERPOLATIONS, "mode must be one of {}, not {!r}", INTERPOLATIONS, mode, error=ValueError)
    require(padding in PADDINGS, "padding_mode must be one of {}, not {!r}", PADDINGS, padding, error=ValueError)
    return aten.grid_sampler(x, grid, INTERPOLATIONS.index(mode), PADDINGS.index(padding), bool(align_corners))


@composite(
    "functional::affine_grid(Tensor theta, int[] size, bool? align_corners=None) -> Tensor", traits=Trait.MULTI_PASS
)
def affine_grid(theta: Tensor, size: list[int], align_corners: bool | None) -> Tensor:
    require(dtypes.is_floating(theta.dtype), "theta must be floating, not {}", theta.dtype, error=ValueError)
    return aten.affine_grid_generator(theta, size, bool(align_corners))
