"""The function behind `nn.MultiheadAttention`."""

import math
from typing import Any

from opscript.ops.builtin.aten.attention import merge_heads, scores, split_heads
from opscript.ops.core.accumulation import cast
from opscript.ops.core.checks import require_rank, require_shape
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types import dtypes
from opscript.types.dtypes import DType


def _additive(mask: Tensor, dtype: DType, extra_keys: int) -> Tensor:
    """A bool mask says which keys to leave out."""
    if mask.dtype == dtypes.BOOL:
        mask = cast(aten.where(mask, -math.inf, 0.0), dtype)
    require(dtypes.is_floating(mask.dtype), "a mask must be bool or floating, not {}", mask.dtype, error=AssertionError)
    return aten.constant_pad_nd(mask, [0, extra_keys]) if extra_keys else mask


def _keys(x: Tensor, heads: int, bias: Tensor | None, static: Tensor | None, add_zero: bool) -> Tensor:
    """Projected keys or values, as (batch, heads, length, width), with those that the layer adds."""
    batch, _, features = x.shape
    if bias is not None:
        require(static is None, "bias_k and bias_v do not go with static keys or values", error=AssertionError)
        x = aten.cat([x, aten.expand(bias, [batch, 1, features])], 1)
    x = split_heads(x, heads) if static is None else aten.unflatten(static, 0, [batch, heads])
    return aten.constant_pad_nd(x, [0, 0, 0, 1]) if add_zero else x


@composite(
    "functional::multi_head_attention_forward(Tensor query, Tensor key, Tensor value, int embed_dim_to_check,"
    " int num_heads, Tensor? in_proj_weight, Tensor? in_proj_bias, Tensor? bias_k, Tensor? bias_v, bool add_zero_attn,"
    " float dropout_p, Tensor out_proj_weight, Tensor? out_proj_bias, bool training=True,"
    " Tensor? key_padding_mask=None, bool need_weights=True, Tensor? attn_mask=None,"
    " bool use_separate_proj_weight=False, Tensor? q_proj_weight=None, Tensor? k_proj_weight=None,"
    " Tensor? v_proj_weight=None, Tensor? static_k=None, Tensor? static_v=None, bool average_attn_weights=True,"
    " bool is_causal=False) -> (Tensor, Tensor?)",
    effects=Effect.RANDOM,
    traits=Trait.MULTI_PASS,
)
def multi_head_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, features: int, heads: int, *rest: Any
) -> object:
    weight, bias, bias_k, bias_v, add_zero, dropout, out_weight, out_bias, training, padding, need_weights = rest[:11]
    mask, separate, *matrices, static_k, static_v, average, causal = rest[11:]
    require_rank("multi-head attention", query, 2, 3, error=AssertionError)
    require(
        query.shape[-1] == features, "expected {} features, not shape {}", features, query.shape, error=AssertionError
    )
    require(mask is not None or not causal, "is_causal is only a hint: give the attn_mask too")
    require((bias_k is None) == (bias_v is None), "give both bias_k and bias_v, or neither", error=AssertionError)
    batched = query.ndim == 3
    inputs = [aten.transpose(x, 0, 1) if batched else aten.unsqueeze(x, 0) for x in (query, key, value)]
    biases = [None] * 3 if bias is None else aten.chunk(bias, 3)
    q, k, v = map(aten.linear, inputs, matrices if separate else aten.chunk(weight, 3), biases)
    (batch, length, _), extra = q.shape, (bias_k is not None) + bool(add_zero)
    q, k, v = (
        split_heads(q, heads),
        _keys(k, heads, bias_k, static_k, add_zero),
        _keys(v, heads, bias_v, static_v, add_zero),
    )

    causal = bool(causal and padding is None and not need_weights)
    masks, source = [], k.shape[2] - extra
    if mask is not None and not causal:
        require_shape("attn_mask", mask, (length, source) if mask.ndim == 2 else (batch * heads, length, source))
        masks.append(mask if mask.ndim == 2 else aten.unflatten(mask, 0, [batch, heads]))
    if padding is not None:
        require_shape("key_padding_mask", padding, (batch, source) if batched else (source,), AssertionError)
        masks.append(aten.reshape(padding, [batch, 1, 1, source]))
    masks = [_additive(each, q.dtype, extra) for each in masks]
    mask = aten.add(*masks) if len(masks) == 2 else masks[0] if masks else None

    dropout, weights = dropout if training else 0.0, None
    if need_weights:
        weights = aten.dropout(aten.softmax(scores(q, k, mask), -1), dropout, True)
        mixed, weights = aten.matmul(weights, v), aten.mean(weights, [1]) if average else weights
        weights = weights if batched else aten.select(weights, 0, 0)
    else:
        mixed = aten.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    merged = merge_heads(mixed)
    return aten.linear(
        aten.transpose(merged, 0, 1) if batched else aten.select(merged, 0, 0), out_weight, out_bias
    ), weights
