"""Build a ResNet-18 as a C library, and time a program that uses it beside Python and torch. Needs torch and `cc`."""

import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import opscript

MAIN = """
#include "net.h"
static float image[3 * 224 * 224];
int main(void) {
    int64_t shape[] = {1, 3, 224, 224};
    DLTensor x = {.data = image, .device = {kDLCPU, 0}, .ndim = 4, .dtype = {kDLFloat, 32, 1}, .shape = shape};
    const DLTensor *y;
    return net_forward(opscript_call_new(), &x, &y);
}
"""


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()


def process_seconds(*command):
    return min(timeit.repeat(lambda: subprocess.run(command, check=True), number=1, repeat=3))


def main(folder, winograd):
    file, image = str(folder / "net.pt"), np.ones((1, 3, 224, 224), "f")
    torch.jit.script(resnet18()).save(file)
    model, start = opscript.load(file), time.perf_counter()
    opscript.build(model, ["Float(1, 3, 224, 224)"], namespace="net", out=folder, cpu="native", winograd=winograd)
    print(f"Building: {time.perf_counter() - start:.1f} s")
    weights = sum(each.nbytes for each in model.state_dict().values())
    print(f"Size: {(folder / 'libnet.so').stat().st_size / 1e6:.1f} MB, for {weights / 1e6:.1f} MB of weights")

    (folder / "main.c").write_text(MAIN)
    subprocess.run(["cc", "main.c", "-L.", "-lnet", "-Wl,-rpath,$ORIGIN", "-o", "main"], cwd=folder, check=True)
    with_torch = f"import torch; torch.jit.load({file!r})(torch.zeros(1, 3, 224, 224))"
    ours, theirs = process_seconds(folder / "main"), process_seconds(sys.executable, "-W", "ignore", "-c", with_torch)
    print(f"Process start to first result: {ours * 1e3:.0f} ms, and with torch {theirs * 1e3:.0f} ms")

    library = opscript.library.load_library(folder / "libnet.so")
    np.testing.assert_allclose(library.forward(image), model(image), atol=1e-4)
    built, loaded = (min(timeit.repeat(lambda f=f: f(image), number=1, repeat=30)) for f in (library.forward, model))
    print(f"A call: {built * 1e3:.1f} ms, and from Python {loaded * 1e3:.1f} ms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), "--winograd" in sys.argv)
