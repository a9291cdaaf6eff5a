"""The tensor workloads of varied.py, as a JAX user would write them."""

import jax.numpy as jnp
from jax import lax, nn


def cosine(a, b, eps=1e-8):
    return (a * b).sum() / (jnp.linalg.norm(a) * jnp.linalg.norm(b) + eps)


def rotate_point(p, angle):
    c, s = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([c * p[0] - s * p[1], s * p[0] + c * p[1]])


def gru(xs, w_x, w_h, h):
    def step(h, x):
        x_r, x_z, x_n = jnp.split(x @ w_x.T, 3, axis=1)
        h_r, h_z, h_n = jnp.split(h @ w_h.T, 3, axis=1)
        z = nn.sigmoid(x_z + h_z)
        return ((1 - z) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n) + z * h,) * 2

    return lax.scan(step, h, xs)[1]


def power_iteration(a, steps):
    return lax.fori_loop(0, steps, lambda _, v: a @ v / jnp.linalg.norm(a @ v), jnp.ones(len(a), a.dtype))


def column_range(x):
    return (x - x.min(0)) / (x.max(0) - x.min(0))


def sorted_gaps(x):
    return jnp.diff(jnp.sort(x)), jnp.argsort(x)[:, 0]


def normalise_image(image, mean, std):
    return (image.transpose(2, 0, 1).astype(jnp.float32) / 255 - mean[:, None, None]) / std[:, None, None]


def layer_norm_transposed(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(nn.log_softmax(logits), labels[:, None], 1).mean()


def rotary(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def squared_distances(a, b):
    return jnp.maximum((a * a).sum(1, keepdims=True) - 2 * a @ b.T + (b * b).sum(1), 0)


def swiglu(x, gate, up, down):
    return (nn.silu(x @ gate) * (x @ up)) @ down
