"""Microseconds for calls on torch's tensors: small ones, and large ones in turn with torch's own operators.

Run it again with OPSCRIPT_NUM_THREADS set to see what two sets of threads cost.
"""

import timeit

import torch

import opscript


def small(x: torch.Tensor, y: torch.Tensor):
    return x * y + 1


def large(x: torch.Tensor):
    return (x * 2).tanh() * x


def main():
    x, matrix, weight = torch.ones(8), torch.rand(512, 1024), torch.rand(1024, 64)
    print(f"{'':12}{'small':>10}{'large':>10}{'in turn':>10}")
    for name, script in {"opscript": opscript.script, "torchscript": torch.jit.script, "eager": lambda f: f}.items():
        names = {"small": script(small), "large": script(large), "x": x, "matrix": matrix, "weight": weight}
        calls = ("small(x, x)", "large(matrix)", "large(matrix) @ weight")
        times = [min(timeit.repeat(call, globals=names, number=100, repeat=9)) / 100 * 1e6 for call in calls]
        print(f"{name:12}" + "".join(f"{time:10.2f}" for time in times))


if __name__ == "__main__":
    main()
