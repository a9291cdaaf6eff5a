"""Attention, and the fused layers that torch's transformer modules call."""

import math
from collections.abc import Sequence
from typing import Any

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import require_rank, require_same_dtype, require_shape
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS, LIKE_INPUT, Layout
from opscript.ops.core.memory import Order, Shape, Strided
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import proved, require
from opscript.types import dtypes


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, length, heads * width) as (batch, heads, length, width)."""
    batch, length, features = x.shape
    require(features % heads == 0, "{} features do not divide into {} heads", features, heads)
    return aten.permute(aten.reshape(x, [batch, length, heads, features // heads]), [0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return aten.reshape(aten.permute(x, [0, 2, 1, 3]), [batch, length, heads * width])


def scores(
    query: Tensor, key: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """What softmax turns into attention weights. A bool mask says which keys take part."""
    if scale is None:
        scale = 1.0 if proved(query.shape[-1] == 0) else query.shape[-1] ** -0.5
    out = aten.matmul(aten.mul(query, scale), aten.transpose(key, -1, -2))
    if causal:
        rows, columns = map(aten.arange, out.shape[-2:])
        out = aten.where(aten.ge(aten.unsqueeze(rows, 1), columns), out, -math.inf)
    if mask is None:
        return out
    bias = aten.where(mask, 0.0, -math.inf) if mask.dtype == dtypes.BOOL else mask
    return aten.add(out, aten.expand(bias, out.shape))


def _attention_order(shape: Shape, query: Strided, key: Strided, value: Strided) -> Order:
    """Where torch takes its flash kernel, the result is laid out like the query."""
    are_rows_dense = all(
        len(x.shape) == 4 and x.strides[-1] == min(filter(None, x.strides), default=0) for x in (query, key, value)
    )
    is_flash = are_rows_dense and query.shape == shape and query.shape[0] == key.shape[0] == value.shape[0]
    return LIKE_INPUT.rule(shape, query) if is_flash else CONTIGUOUS.rule(shape)


def _shared_heads(x: Tensor, heads: int) -> Tensor:
    *batch, groups, length, width = x.shape
    require(heads % groups == 0, "{} query heads cannot share {} key or value heads", heads, groups)
    repeated = aten.expand(aten.unsqueeze(x, -3), [*batch, groups, heads // groups, length, width])
    return aten.reshape(repeated, [*batch, heads, length, width])


@composite(
    "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None,"
    " float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
    effects=Effect.RANDOM,
    traits=Trait.MULTI_PASS,
    layout=Layout(_attention_order, (0, 1, 2)),
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    require_same_dtype("attention", query, key, value)
    require(dtypes.is_floating(query.dtype), "attention needs floating tensors, not {}", query.dtype)
    require(min(query.ndim, key.ndim, value.ndim) >= 2, "attention needs tensors of rank 2 or more")
    if mask is not None:
        fits = mask.dtype in (dtypes.BOOL, dtypes.FLOAT32, query.dtype)
        require(fits, "attn_mask must be bool, float32 or {}, not {}", query.dtype, mask.dtype)
    if gqa:
        key, value = _shared_heads(key, query.shape[-3]), _shared_heads(value, query.shape[-3])
    logits = scores(widened(query), widened(key), mask, causal, scale)
    weights = (aten.softmax if mask is None else aten._safe_softmax)(logits, -1)
    return cast(aten.matmul(aten.dropout(weights, dropout, True), widened(value)), query.dtype)


@composite(
    "aten::_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float dropout_p=0.0,"
    " bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, Tensor logsumexp)",
    layout=(LIKE_INPUT, None),
)
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, mask: Tensor | None, scale: float | None
) -> Pair:
    require(dropout == 0, "flash attention has no dropout")
    require_rank("flash attention", query, 4)
    key, value = _shared_heads(key, query.shape[1]), _shared_heads(value, query.shape[1])
    logits = scores(widened(query), widened(key), mask, causal, scale)
    out = aten.matmul(aten._safe_softmax(logits, -1), widened(value))
    total = aten.logsumexp(logits, [-1])
    return cast(out, query.dtype), aten.where(aten.eq(total, -math.inf), 0.0, total)


_PROJECTIONS = "Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias"
_PADDING_MASK = 1  # the `mask_type` of a (batch, length) mask


def _multi_head(
    inputs: list[Tensor],
    features: int,
    heads: int,
    parameters: Sequence[Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> Pair:
    """The output and the weights. Here the mask says which keys to leave out, whatever its dtype."""
    weight, bias, out_weight, out_bias = parameters
    require_shape("qkv_weight", weight, (3 * features, features))
    for x in inputs:
        require_rank("multi-head attention", x, 3)
    if inputs[0] is inputs[1] is inputs[2]:
        projected = aten.chunk(aten.linear(inputs[0], weight, bias), 3, -1)
    else:
        projected = list(map(aten.linear, inputs, aten.chunk(weight, 3), aten.chunk(bias, 3)))
    query, key, value = (split_heads(x, heads) for x in projected)
    if mask is not None:
        if mask.ndim == 2 and mask_type in (None, _PADDING_MASK):
            mask = aten.unsqueeze(aten.unsqueeze(mask, 1), 1)
        mask = aten.eq(mask, 0)
    weights = aten.softmax(scores(query, key, mask), -1)
    return aten.linear(merge_heads(aten.matmul(weights, value)), out_weight, out_bias), weights


@composite(
    f"aten::_native_multi_head_attention(Tensor query, Tensor key, Tensor value, int embed_dim, int num_head,"
    f" {_PROJECTIONS}, Tensor? mask=None, bool need_weights=True, bool average_attn_weights=True,"
    " int? mask_type=None) -> (Tensor, Tensor)"
)
def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, features: int, heads: int, *rest: Any) -> Pair:
    *parameters, mask, need_weights, average, mask_type = rest
    out, weights = _multi_head([query, key, value], features, heads, parameters, mask, mask_type)
    if not need_weights:
        return out, aten.zeros([0], dtype=out.dtype)
    return out, aten.mean(weights, [1]) if average else weights


@composite(
    f"aten::_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, {_PROJECTIONS}, bool use_gelu,"
    " bool norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, Tensor norm_bias_2,"
    " Tensor ffn_weight_1, Tensor ffn_bias_1, Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None,"
    " int? mask_type=None) -> Tensor"
)
def encoder_layer(x: Tensor, features: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, widen, narrow = zip(rest[7:15:2], rest[8:15:2])

    def attend(x: Tensor) -> Tensor:
        return _multi_head([x, x, x], features, heads, projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return aten.linear((aten.gelu if use_gelu else aten.relu)(aten.linear(x, *widen)), *narrow)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = aten.add(x, block(aten.layer_norm(x, [features], *norm, eps)))
        else:
            x = aten.layer_norm(aten.add(x, block(x)), [features], *norm, eps)
    return x
