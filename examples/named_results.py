"""Define an operator by its schema, script a function that reads its named results, and run it natively."""

import numpy as np

import opscript
from opscript import Tensor


@opscript.op("demo::bounds(Tensor x, int dim=-1) -> (Tensor low, Tensor high)")
def bounds(x, dim):
    return x.min(axis=dim, keepdims=True), x.max(axis=dim, keepdims=True)


@opscript.script
def rescale(x: Tensor):
    b = bounds(x, dim=1)
    return ((x - b.low) / (b.high - b.low)).softmax(dim=1).max(dim=1)


x = np.array([[1, 4, 2], [9, 3, 5]], np.float32)
best = rescale(x)
print(best.values, best.indices)
print(rescale.explain(x))
