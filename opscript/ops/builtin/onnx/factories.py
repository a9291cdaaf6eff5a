"""Tensors made from numbers: constant, counted and random."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import item, items, positions
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Aten, Pair, Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import Namespace, aten
from opscript.ops.core.staged import greatest, meta, proved, require
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

onnx: Aten = Namespace("onnx")


@onnx_op("ConstantOfShape(Tensor input, *, Tensor? value=None) -> Tensor")
def constant_of_shape(shape: Tensor, value: Tensor | None) -> Tensor:
    return aten.full(items(shape), item(value, 0), dtype=dtypes.FLOAT32 if value is None else value.dtype)


@onnx_op("Range(Tensor start, Tensor limit, Tensor delta, *, ScalarType stash_type=float) -> Tensor")
def range_(start: Tensor, limit: Tensor, delta: Tensor, stash: DType) -> Tensor:
    dtype = start.dtype
    if not dtypes.is_floating(dtype):
        first, step = item(start), item(delta)
        require(step != 0, "Range needs a step other than 0")
        steps = positions(greatest(-((first - item(limit)) // step), 0), dtype)
        return steps if proved(first == 0) and proved(step == 1) else aten.add(aten.mul(steps, step), first)
    wide = stash if dtype.itemsize < 4 else dtype
    start, limit, delta = (aten.reshape(cast(bound, wide), []) for bound in (start, limit, delta))
    count = item(cast(aten.ceil(aten.div(aten.sub(limit, start), delta)), dtypes.INT64))
    return cast(aten.add(aten.mul(positions(greatest(count, 0), wide), delta), start), dtype)


@onnx_op("EyeLike(Tensor input, *, ScalarType? dtype=None, int k=0) -> Tensor")
def eye_like(x: Tensor, dtype: DType | None, diagonal: int) -> Tensor:
    require(x.ndim == 2, "EyeLike needs a matrix")
    columns = aten.unsqueeze(aten.add(positions(x.shape[0]), diagonal), 1)
    return cast(aten.eq(columns, positions(x.shape[1])), _dtype_or_own(dtype, x))


def _dtype_or_own(dtype: DType | None, x: Tensor) -> DType:
    return x.dtype if dtype is None else dtype


@kernel(
    "onnx::seeded_draw(int[] shape, bool normal, float seed) -> Tensor",
    shape=lambda shape, *_: meta(dtypes.FLOAT64, shape),
)
def seeded_draw(shape: list[int], normal: bool, seed: float) -> Array:
    """A node with a seed gives the same numbers at every call."""
    generator = np.random.default_rng(np.float64(seed).view(np.uint64))
    return generator.standard_normal(shape) if normal else generator.random(shape)


def _draw(shape: Sequence[int], dtype: DType, seed: float | None, normal: bool = False) -> Tensor:
    if seed is None:
        return (aten.randn if normal else aten.rand)(list(shape), dtype=dtype)
    return cast(onnx.seeded_draw(list(shape), normal, seed), dtype)


_NORMAL, _UNIFORM = (
    "float mean=0.0, float scale=1.0, float? seed=None",
    "float low=0.0, float high=1.0, float? seed=None",
)


@onnx_op(f"RandomNormal(*, int[] shape, ScalarType dtype=float, {_NORMAL}) -> Tensor", effects=Effect.RANDOM)
def random_normal(shape: Sequence[int], dtype: DType, mean: float, scale: float, seed: float | None) -> Tensor:
    return aten.add(aten.mul(_draw(shape, dtype, seed, normal=True), scale), mean)


@onnx_op(f"RandomNormalLike(Tensor input, *, ScalarType? dtype=None, {_NORMAL}) -> Tensor", effects=Effect.RANDOM)
def random_normal_like(x: Tensor, dtype: DType | None, *options: Any) -> Tensor:
    return random_normal(x.shape, _dtype_or_own(dtype, x), *options)


@onnx_op(f"RandomUniform(*, int[] shape, ScalarType dtype=float, {_UNIFORM}) -> Tensor", effects=Effect.RANDOM)
def random_uniform(shape: Sequence[int], dtype: DType, low: float, high: float, seed: float | None) -> Tensor:
    return aten.add(aten.mul(_draw(shape, dtype, seed), high - low), low)


@onnx_op(f"RandomUniformLike(Tensor input, *, ScalarType? dtype=None, {_UNIFORM}) -> Tensor", effects=Effect.RANDOM)
def random_uniform_like(x: Tensor, dtype: DType | None, *options: Any) -> Tensor:
    return random_uniform(x.shape, _dtype_or_own(dtype, x), *options)


@onnx_op("Bernoulli(Tensor input, *, ScalarType? dtype=None, float? seed=None) -> Tensor", effects=Effect.RANDOM)
def bernoulli(chance: Tensor, dtype: DType | None, seed: float | None) -> Tensor:
    return cast(aten.lt(_draw(chance.shape, dtypes.FLOAT64, seed), chance), _dtype_or_own(dtype, chance))


@onnx_op(
    "Multinomial(Tensor input, *, ScalarType dtype=int, int sample_size=1, float? seed=None) -> Tensor",
    effects=Effect.RANDOM,
)
def multinomial(logits: Tensor, dtype: DType, count: int, seed: float | None) -> Tensor:
    require(logits.ndim == 2, "Multinomial needs a matrix")
    bounds = aten.slice(aten.cumsum(aten.softmax(cast(logits, dtypes.FLOAT64), 1), 1), 1, 0, -1)
    draws = _draw([logits.shape[0], count, 1], dtypes.FLOAT64, seed)
    return aten.sum(aten.ge(draws, aten.unsqueeze(bounds, 1)), [2], dtype=dtype)


@onnx_op(
    "Dropout(Tensor data, Tensor? ratio=None, Tensor? training_mode=None, *, int? seed=None)"
    " -> (Tensor output, Tensor mask)",
    effects=Effect.RANDOM | Effect.ALIASES,
)
def dropout(x: Tensor, ratio: Tensor | None, training: Tensor | None, seed: int | None) -> Pair:
    if not item(training, False):
        return x, aten.full(x.shape, True, dtype=dtypes.BOOL)
    share = item(ratio, 0.5)
    kept = aten.ge(_draw(x.shape, dtypes.FLOAT64, seed), share)
    return aten.div(aten.mul(x, kept), 1 - share), kept


@onnx_op("Dropout.until11(Tensor data, *, float ratio=0.5) -> (Tensor output, Tensor mask)")
def dropout_by_attribute(x: Tensor, _: float) -> Pair:
    return dropout(x, None, None, None)


@onnx_op("Dropout.until9(Tensor data, *, float ratio=0.5) -> (Tensor output, Tensor mask)")
def dropout_with_numeric_mask(x: Tensor, _: float) -> Pair:
    return x, aten.full(x.shape, 1, dtype=x.dtype)
