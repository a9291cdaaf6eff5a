"""The tensor workloads of held_out.py, as a JAX user would write them."""

import jax.numpy as jnp
from jax import lax, nn


def quaternion_turn(q, v):
    twice = 2 * jnp.cross(q[1:], v)
    return v + q[0] * twice + jnp.cross(q[1:], twice)


def kalman_levels(readings, noise):
    def step(state, reading):
        level, variance = state
        gain = (variance + noise) / (variance + noise + 1)
        level = level + gain * (reading - level)
        return (level, (1 - gain) * (variance + noise)), level

    return lax.scan(step, (readings[0], jnp.ones_like(readings[0])), readings)[1]


def route_tokens(scores):
    weights, experts = lax.top_k(nn.softmax(scores), 2)
    return weights / weights.sum(-1, keepdims=True), experts.astype(jnp.int64)


def drawdown(prices):
    losses = 1 - prices / lax.cummax(prices, 1)
    return losses.max(1), losses.argmax(1)


def decode_boxes(deltas, anchors):
    sizes = anchors[:, 2:] - anchors[:, :2]
    centres = anchors[:, :2] + sizes * (0.5 + deltas[:, :2])
    half = 0.5 * sizes * jnp.exp(jnp.minimum(deltas[:, 2:], 4.0))
    return jnp.concatenate([centres - half, centres + half], 1)


def distillation(student, teacher, temperature):
    wanted = nn.log_softmax(teacher / temperature)
    return (jnp.exp(wanted) * (wanted - nn.log_softmax(student / temperature))).sum(1)


def edge_strength(image):
    across = image[:, 1:-1, 2:] - image[:, 1:-1, :-2]
    down = image[:, 2:, 1:-1] - image[:, :-2, 1:-1]
    return jnp.sqrt((across * across + down * down).sum(0))


def squeeze_excite(x, down, up):
    return x * nn.sigmoid(nn.silu(x.mean((2, 3)) @ down) @ up)[:, :, None, None]


def similarity(a, b):
    a, b = (x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in (a, b))
    return 10 * a @ b.T


def bilinear_pool(left, right):
    return nn.relu(jnp.einsum("bnc,bnd->bcd", jnp.tanh(left), right))
