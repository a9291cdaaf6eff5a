"""Time eager operators beside eager torch, on small and on large tensors. Both run on one thread."""

import argparse
import os
import sys
import time
import timeit
from statistics import geometric_mean
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OPSCRIPT_NUM_THREADS"] = "1"

import numpy as np
import torch

import opscript
from opscript.ops.eager import tiers

SIDES = {"small": 4, "large": 1024}

# x and y are square float32 matrices, p is positive, v is a sorted row, mask is bool, i holds indices of a row.
CALLS = """
T.add(x, y); T.add(x, v); T.add(x, i); T.mul(x, 2.0); T.div(x, p); T.pow(x, 2); T.pow(p, y); T.lt(x, y); z.add_(y)
T.remainder(x, p); T.floor_divide(i, 3); T.abs(x); T.exp(x); T.log(p); T.tanh(x); T.erf(x); T.sqrt(p); T.rsqrt(p)
T.sigmoid(x); T.relu(x); F.gelu(x); F.silu(x); F.softplus(x); F.leaky_relu(x); F.elu(x); F.hardswish(x)
T.where(mask, x, y); T.masked_fill(x, mask, 0.0); T.clamp(x, -1, 1); T.lerp(x, y, 0.3); T.addcmul(x, y, p)
T.nan_to_num(x); T.isclose(x, y); T.logical_and(mask, mask)
T.sum(x); T.sum(x, 0); T.sum(x, 1); T.sum(mask, 1); T.mean(x, 1); T.var(x, 1); T.std(x); T.prod(x, 1); T.amax(x, 1)
T.max(x); T.max(x, 1); T.max(x, 0); T.argmax(x, 1); T.any(mask, 1); T.norm(x); T.linalg.vector_norm(x, dim=1)
T.softmax(x, 1); T.softmax(x, 0); T.log_softmax(x, 1); T.logsumexp(x, 1); T.cumsum(x, 1); T.cumsum(x, 0); T.cummax(x, 1)
T.sort(x); T.argsort(x); T.topk(x, 3); T.median(x, 1); T.mode(i, 1); T.quantile(x, 0.3, 1); T.unique(i)
T.searchsorted(v, x); T.bincount(i[0]); T.histc(x)
T.transpose(x, 0, 1); T.reshape(x, [-1]); x[1:, 2]; x[i[0]]; x[mask]; T.gather(x, 1, i); T.index_select(x, 0, i[0])
T.cat([x, y]); T.stack([x, y]); T.flip(x, [1]); T.tril(x); T.scatter_add(x, 1, i, y); T.zeros_like(x); x.double()
x + y; 1 - x; x @ y; x.view(-1); x.shape; x.size(0); x.t(); x.unsqueeze(0); x.clone(); T.zeros(x.shape); x[0, 0].item()
T.matmul(x, y); F.linear(x, y, v); F.layer_norm(x, v.shape); F.conv2d(image, kernel, padding=1); F.max_pool2d(image, 2)
"""


def scope(library: Any, side: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    x, y, z = random.standard_normal((3, side, side), "float32")
    arrays = {
        "x": x,
        "y": y,
        "z": z,
        "p": abs(x) + 0.5,
        "v": np.sort(y[0]),
        "mask": x > 0,
        "i": random.integers(side, size=(side, side)),
        "image": x.reshape(1, 4, side // 2, side // 2),
        "kernel": random.standard_normal((4, 4, 3, 3), "float32"),
    }
    return {"T": library, "F": library.nn.functional} | {name: library.from_numpy(a) for name, a in arrays.items()}


def microseconds(call: str, names: dict[str, Any]) -> float:
    timer = timeit.Timer(call, globals=names, timer=time.process_time)
    timer.timeit(1)
    timer.timeit(max(1, min(6000, int(0.3 / min(timer.repeat(5, 1))))))  # enough to make it hot
    number = max(1, min(2000, int(0.005 / min(timer.repeat(3, 1)))))
    return min(timer.repeat(5, number)) / number * 1e6


def compare(calls: str, scopes: dict[str, list[dict[str, Any]]], description: str) -> None:
    """`scopes` has the names for opscript and for torch, at each size."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="time only the calls that contain one of these words")
    parser.add_argument("--cold", action="store_true", help="time calls as they run before they have become hot")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tiers.Tiering.is_compiler_loaded = True  # so that the first line needs no more calls than the rest
    if options.cold:
        tiers.HOT = sys.maxsize
    lines = calls.strip().replace("\n", "; ").split("; ")
    width, ratios = max(map(len, lines)) + 1, []
    print("microseconds".ljust(width) + "".join(f"{size:>11}{'torch':>11}{'ratio':>7}" for size in scopes))
    for call in lines:
        if not options.only or any(word in call for word in options.only):
            times = [[microseconds(call, names) for names in pair] for pair in scopes.values()]
            ratios.append([ours / theirs for ours, theirs in times])
            print(call.ljust(width) + "".join(f"{a:11.2f}{b:11.2f}{a / b:7.2f}" for a, b in times))
    print("geometric mean".ljust(width) + "".join(f"{geometric_mean(column):29.2f}" for column in zip(*ratios)))


if __name__ == "__main__":
    compare(CALLS, {size: [scope(each, side) for each in (opscript, torch)] for size, side in SIDES.items()}, __doc__)
