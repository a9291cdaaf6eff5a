"""The tensor workloads of assorted.py, as a JAX user would write them."""

import jax.numpy as jnp
from jax import lax, nn


def huber(error, delta):
    size = jnp.abs(error)
    return jnp.where(size < delta, 0.5 * error * error, delta * (size - 0.5 * delta)).mean()


def discounted_returns(rewards, done, gamma):
    def step(running, row):
        return (row[0] + gamma * running * (1 - row[1]),) * 2

    return lax.scan(step, jnp.zeros_like(rewards[0]), (rewards, done), reverse=True)[1]


def sinkhorn(cost, steps):
    def step(_, plan):
        plan = plan - nn.logsumexp(plan, 1, keepdims=True)
        return plan - nn.logsumexp(plan, 0, keepdims=True)

    return jnp.exp(lax.fori_loop(0, steps, step, -cost))


def nearest_centres(points, centres):
    distances = ((points[:, None, :] - centres) ** 2).sum(-1)
    return jnp.sqrt(distances.min(1)), distances.argmin(1)


def standardise(x):
    mean = x.mean(1, keepdims=True)
    return (x - mean) * lax.rsqrt(x.var(1, ddof=1, keepdims=True) + 1e-5), mean


def blend_images(front, back, alpha):
    weight = alpha.astype(jnp.float32) / 255
    return jnp.round(front * weight + back * (1 - weight)).astype(jnp.uint8)


def focal_loss(logits, targets):
    p = nn.sigmoid(logits)
    entropy = (1 - targets) * logits - nn.log_sigmoid(logits)
    return (entropy * (1 - (p * targets + (1 - p) * (1 - targets))) ** 2).sum(1)


def haversine(a, b):
    half = (a - b) / 2
    chord = jnp.sin(half[:, 0]) ** 2 + jnp.cos(a[:, 0]) * jnp.cos(b[:, 0]) * jnp.sin(half[:, 1]) ** 2
    return 12742.0 * jnp.arcsin(jnp.sqrt(chord))


def gram(features):
    flat = features.reshape(*features.shape[:2], -1)
    return flat @ flat.swapaxes(1, 2) / flat.shape[2]


def low_rank(x, weight, down, up):
    return nn.relu(x @ weight.T + 0.5 * (x @ down) @ up)
