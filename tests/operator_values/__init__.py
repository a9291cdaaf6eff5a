"""Rows of (names, arguments, result), with results from NumPy, SciPy or a closed form.

A dict at the end of the arguments holds keywords. A tuple as a result stands for the first few of several.
"""

import numpy as np

_RANDOM = np.random.default_rng(0)


def noise(*shape):
    return _RANDOM.standard_normal(shape)


V, W, A, B, CUBE = noise(4), noise(4), noise(3, 4), noise(3, 4), noise(2, 3, 4)
IMAGE, VOLUME = noise(1, 2, 4, 4), noise(1, 1, 2, 4, 4)
UNIT = np.array([0.1, 0.4, 0.5, 0.9])
INTS, SMALL = np.array([5, -12, 7, 0]), np.array([1, 2, 0, 3])
Z = V + 1j * W
SPD = A @ A.T + np.eye(3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def standardised(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
