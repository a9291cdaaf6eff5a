"""The transformer layers that onnxruntime's optimiser fuses into one node.

Inside, queries, keys and values have the shape (batch, heads, length, depth).
"""

from collections.abc import Sequence
from typing import Any

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import add_optional, along, extremes, item, pad_constant, positions
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.operands import Pair, Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, proved, require
from opscript.types.dtypes import INT32, INT64

_MASKING = "int num_heads, float scale=0.0, float mask_filter_value=-10000.0, bool unidirectional=False"


def _by_head(x: Tensor, heads: int) -> Tensor:
    require(x.ndim == 3, "expected the shape (batch, length, features), not {}", x.shape)
    require(heads > 0, "the number of heads must be positive, not {}", heads)
    return aten.transpose(aten.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def _joined(x: Tensor) -> Tensor:
    return aten.flatten(aten.transpose(x, 1, 2), 2)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    return aten.mul(aten.matmul(widened(query), aten.transpose(widened(key), -1, -2)), scale or query.shape[-1] ** -0.5)


def _mixed(scores: Tensor, seen: Tensor | None, value: Tensor) -> Tensor:
    scores = scores if seen is None else aten.where(seen, scores, extremes(scores.dtype)[0])
    return cast(aten.matmul(aten.softmax(scores, -1), widened(value)), value.dtype)


def _unmasked(mask: Tensor, batch: int, length: int) -> Tensor:
    """A mask is a flag for each key, or for each query and key, or where each sequence ends and then may start."""
    require(1 <= mask.ndim <= 3, "a mask of shape {} is not supported", mask.shape)
    if mask.ndim > 1:
        return aten.unsqueeze(aten.gt(mask if mask.ndim == 3 else aten.unsqueeze(mask, 1), 0), 1)
    require((mask.size == batch) | (mask.size == 2 * batch), "a mask of shape {} is not supported", mask.shape)
    bounds = aten.slice(pad_constant(mask, [0], [batch]), 0, 0, 2 * batch)
    ends, starts = (along(aten.narrow(bounds, 0, first, batch), 0, 4) for first in (0, batch))
    return aten.logical_and(aten.lt(positions(length), ends), aten.ge(positions(length), starts))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Sequence[Tensor] | None,
    *options: Any,
) -> Triple:
    """The result, and the keys and values with those of the past before them."""
    scale, penalty, is_causal = options
    earlier = 0 if past is None else past[0].shape[2]
    if past is not None:
        key, value = aten.cat([past[0], key], 2), aten.cat([past[1], value], 2)
    scores, seen = add_optional(_scores(query, key, scale), bias), None
    if mask is not None:
        scores = aten.where(_unmasked(mask, query.shape[0], key.shape[2]), scores, aten.add(scores, penalty))
    if is_causal and query.shape[2] != 1:
        seen = aten.le(positions(key.shape[2]), aten.unsqueeze(aten.add(positions(query.shape[2]), earlier), 1))
    return _joined(_mixed(scores, seen, value)), key, value


_SELF_ATTENTION = (
    "(Tensor input, Tensor weights, Tensor? bias=None, Tensor? mask_index=None, Tensor? past=None, "
    f"Tensor? attention_bias=None, *, int[]? qkv_hidden_sizes=None, {_MASKING})"
)


def _self_attend(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *options: Any,
) -> Triple:
    widths, heads, *rest = options
    projected = add_optional(aten.matmul(x, weight), bias)
    parts = aten.split_with_sizes(projected, widths or [weight.shape[1] // 3] * 3, -1)
    require(len(parts) == 3, "qkv_hidden_sizes must have 3 items")
    query, key, value = (_by_head(part, heads) for part in parts)
    halves = None if past is None else [aten.select(past, 0, index) for index in range(2)]
    return _attend(query, key, value, mask, score_bias, halves, *rest)


@onnx_op(f"microsoft_Attention{_SELF_ATTENTION} -> Tensor")
def self_attention(*arguments: Any) -> Tensor:
    return _self_attend(*arguments)[0]


@onnx_op(f"microsoft_Attention.full{_SELF_ATTENTION} -> (Tensor output, Tensor present)")
def self_attention_with_cache(*arguments: Any) -> Pair:
    result, *present = _self_attend(*arguments)
    return result, aten.stack(present)


@onnx_op(
    "microsoft_MultiHeadAttention(Tensor query, Tensor key, Tensor value, Tensor? bias=None, "
    "Tensor? key_padding_mask=None, Tensor? attention_bias=None, Tensor? past_key=None, Tensor? past_value=None, *, "
    f"{_MASKING}) -> (Tensor output, Tensor present_key, Tensor present_value)"
)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    score_bias: Tensor | None,
    *rest: Any,
) -> Triple:
    past_key, past_value, heads, *options = rest
    require((past_key is None) == (past_value is None), "past keys and past values go together")
    width = query.shape[-1]
    biases = [None] * 3 if bias is None else aten.split_with_sizes(bias, [width, width, bias.size - 2 * width])
    query = _by_head(add_optional(query, biases[0]), heads)
    if key.ndim == 3:  # those of rank 4 come from a cache, which has its bias already
        key, value = (_by_head(add_optional(*pair), heads) for pair in zip((key, value), biases[1:]))
    return _attend(query, key, value, mask, score_bias, None if past_key is None else (past_key, past_value), *options)


def _rotated(x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """`places` has the shape (batch, length). Features beyond the tables' reach stay as they are."""
    cos, sin = (aten.unsqueeze(aten.embedding(table, cast(places, INT64)), 1) for table in (cosines, sines))
    half = cosines.shape[1]
    axis, layout = (-1, [half, 2]) if interleaved else (-2, [2, half])
    pairs = aten.reshape(aten.narrow(x, -1, 0, 2 * half), [*x.shape[:-1], *layout])
    real, imaginary = aten.select(pairs, axis, 0), aten.select(pairs, axis, 1)
    turned = [
        aten.sub(aten.mul(real, cos), aten.mul(imaginary, sin)),
        aten.add(aten.mul(real, sin), aten.mul(imaginary, cos)),
    ]
    result = aten.flatten(aten.stack(turned, axis), -2)
    return result if proved(x.shape[-1] == 2 * half) else aten.cat([result, aten.slice(x, -1, 2 * half)], -1)


@onnx_op(
    "microsoft_RotaryEmbedding(Tensor input, Tensor position_ids, Tensor cos_cache, Tensor sin_cache, *, "
    "int num_heads=0, int rotary_embedding_dim=0, bool interleaved=False, float scale=1.0) -> Tensor",
    scale=(1.0,),
)
def rotary_embedding(x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, *options: Any) -> Tensor:
    heads, reach, interleaved, _ = options
    require(reach == 0 or reach == 2 * cosines.shape[1], "rotary_embedding_dim does not suit the tables")
    split = x if x.ndim == 4 else _by_head(x, heads or x.shape[-1] // (2 * cosines.shape[1]))
    if places.ndim < 2:
        places = aten.unsqueeze(aten.add(positions(split.shape[2]), item(places)), 0)
    result = _rotated(split, places, cosines, sines, interleaved)
    return result if x.ndim == 4 else _joined(result)


def _cached(past: Tensor | None, new: Tensor, places: Tensor, length: int) -> Tensor:
    """A cache of so many places that holds the past, then what is new, then zeros."""
    if past is None:
        cache = aten.full([*new.shape[:2], length, new.shape[3]], 0, dtype=new.dtype)
    else:
        is_earlier = aten.lt(along(positions(past.shape[2]), 2, 4), along(aten.select(places, 1, 0), 0, 4))
        cache = pad_constant(aten.where(is_earlier, past, 0), [0, 0], [length - past.shape[2], 0])
    return aten.scatter(cache, 2, aten.expand(aten.unsqueeze(aten.unsqueeze(places, 1), 3), new.shape), new)


@onnx_op(
    "microsoft_GroupQueryAttention(Tensor query, Tensor? key, Tensor? value, Tensor? past_key, Tensor? past_value, "
    "Tensor seqlens_k, Tensor total_sequence_length, Tensor? cos_cache=None, Tensor? sin_cache=None, *, int num_heads, "
    "int kv_num_heads, float scale=0.0, float softcap=0.0, int local_window_size=-1, bool do_rotary=False, "
    "bool rotary_interleaved=False) -> (Tensor output, Tensor present_key, Tensor present_value)"
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    *rest: Any,
) -> Triple:
    lasts, total, cosines, sines, heads, groups, scale, cap, window, rotates, interleaved = rest
    require(groups > 0 and heads % groups == 0, "{} heads do not form {} groups", heads, groups)
    require((key is None) == (value is None), "keys and values go together")
    if key is None or value is None:
        query, key, value = aten.split_with_sizes(_by_head(query, heads + 2 * groups), [heads, groups, groups], 1)
    else:
        query, key, value = _by_head(query, heads), _by_head(key, groups), _by_head(value, groups)
    batch, _, count, depth = query.shape
    # A first prompt may be padded at its end, so that its last place is less than its length.
    lasts = aten.reshape(cast(lasts, INT64), [batch, 1])
    places = aten.add(aten.clamp(aten.sub(lasts, count - 1), 0, None), positions(count))
    if rotates:
        require(cosines is not None and sines is not None, "do_rotary needs cos_cache and sin_cache")
        query, key = (_rotated(each, places, cosines, sines, interleaved) for each in (query, key))
    length = greatest(item(total), 0 if past_key is None else past_key.shape[2])
    key, value = _cached(past_key, key, places, length), _cached(past_value, value, places, length)

    grouped = aten.reshape(query, [batch, groups, heads // groups, count, depth])
    scores = _scores(grouped, aten.unsqueeze(key, 2), scale)
    scores = aten.mul(aten.tanh(aten.div(scores, cap)), cap) if cap else scores
    age = aten.sub(aten.reshape(aten.minimum(places, lasts), [batch, 1, 1, count, 1]), positions(length))
    seen = aten.logical_and(aten.ge(age, 0), aten.lt(age, window)) if window > 0 else aten.ge(age, 0)
    return _joined(aten.flatten(_mixed(scores, seen, aten.unsqueeze(value, 2)), 1, 2)), key, value


@onnx_op(
    "microsoft_EmbedLayerNormalization(Tensor input_ids, Tensor? segment_ids, Tensor word_embedding, "
    "Tensor position_embedding, Tensor? segment_embedding, Tensor gamma, Tensor beta, Tensor? mask=None, "
    "Tensor? position_ids=None, *, float epsilon=1e-12, int mask_index_type=1)"
    " -> (Tensor output, Tensor mask_index, Tensor embedding_sum)",
    mask_index_type=(0, 1),
)
def embed_and_normalise(
    words: Tensor, segments: Tensor | None, word_table: Tensor, place_table: Tensor, *rest: Any
) -> Triple:
    segment_table, scale, shift, mask, places, epsilon, _ = rest
    require(words.ndim == 2, "expected the shape (batch, length), not {}", words.shape)
    require((segments is None) == (segment_table is None), "segments and their embedding go together")
    places = positions(words.shape[1]) if places is None else places
    total = aten.add(aten.embedding(word_table, words), aten.embedding(place_table, places))
    total = total if segments is None else aten.add(total, aten.embedding(segment_table, segments))
    lengths = aten.full(words.shape[:1], 0, dtype=INT32) if mask is None else aten.sum(mask, [1], dtype=INT32)
    return aten.layer_norm(total, total.shape[-1:], scale, shift, epsilon), lengths, total
