"""Random convolutional networks, native and interpreted: `python tests/random_networks.py FIRST COUNT`."""

import contextlib
import random
import sys
from unittest import mock

import numpy as np
from native_programs import story

import opscript
from opscript.codegen.native.runtime import processor
from opscript.ir import Kind, Node

ACTIVATIONS = ["{}", "{}.relu()", "{}.relu_()", "F.gelu({})", "F.silu({})", "F.hardswish({}).mul_(2)"]
OTHER_LAYERS = [
    "F.max_pool{n}d({a}, 3, 2, 1)", "F.avg_pool{n}d({a}, 2, 1, 1)", "F.interpolate({a}, scale_factor=2.0)",
    "torch.cat([{a}, {a} * 2], 1)", "F.pad({a}, (1, 2))", "{a} * {a}.mean(-1, True).sigmoid()", "{a}.chunk(2, 1)[0]",
    "F.group_norm({a}, 1)", "{a}.view({a}.size(0), -1).view({a}.shape)", "{a}.softmax(1)", "{a}.flip(-1)",
    "torch.stack([{a}, -{a}], -1).flatten(-2)", "{a}.contiguous().mul_(2)", "{a}.repeat_interleave(2, -1)",
    "({a}.flatten(2).add_(1), {a})[1]", "{a}.unflatten(1, (1, -1)).transpose(1, 2).contiguous().view({a}.shape)",
]  # fmt: skip
CHANNELS = [1, 3, 8, 16, 20, 32, 48, 72]


def with_weights(source, weights, backend="native"):
    """`f` with its last parameters frozen."""
    graph = opscript.CompilationUnit(source).f.graph
    for weight in reversed(weights):
        value = graph.inputs.pop()
        value.node = Node(Kind.CONSTANT, [], [value], attributes={"value": weight, "frozen": True})
        graph.body.insert(0, value.node)
    return opscript.jit.from_graph(graph, backend)


@contextlib.contextmanager
def tuned(cores=2, **numbers):
    machine = processor.host()
    changed = machine._replace(cores=cores, tuning=machine.tuning._replace(**numbers))
    with mock.patch.object(processor, "host", lambda: changed):
        yield


def _convolution(choose, numbers, name, shape, weights):
    channels, rank = shape[1], len(shape) - 2
    groups = choose.choice([1, 1, 1, channels, 2 - channels % 2])
    outputs = channels if groups > 1 or choose.random() < 0.4 else choose.choice(CHANNELS)
    taps, stride, gap = choose.choice([1, 2, 3, 3, 3, 5]), choose.choice([1, 1, 1, 2]), choose.choice([1, 1, 1, 2])
    is_transposed = choose.random() < 0.15
    sides = (channels, outputs // groups) if is_transposed else (outputs, channels // groups)
    weight = numbers.normal(size=(*sides, *[taps] * rank)) / (channels // groups * taps**rank) ** 0.5
    weights += [weight.astype(np.float32), numbers.normal(size=outputs).astype(np.float32)]
    options = f"{stride}, {choose.choice([0, taps // 2, taps // 2])}, dilation={gap}, groups={groups}"
    call = f"F.conv{'_transpose' * is_transposed}{rank}d({name}, w{len(weights) - 2}, w{len(weights) - 1}, {options})"
    return choose.choice(ACTIVATIONS).format(call + choose.choice(["", "", f".add({name})", f".add_({name})"]))


def _source(lines, weights, results):
    body = "".join(f"    {line}\n" for line in ["F = torch.nn.functional", *lines, f"return {results},"])
    return f"def f(v0, {', '.join(f'w{at}' for at in range(len(weights)))}):\n{body}"


def check(seed):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    rank, channels = choose.choice([1, 2, 2]), choose.choice(CHANNELS)
    shapes = [(choose.choice([1, 2]), channels, *(choose.randrange(5, 19) for _ in range(rank))) for _ in range(2)]
    images = [numbers.normal(size=shape).astype(np.float32) for shape in shapes]
    lines, weights, shape = [], [], shapes[0]
    while len(lines) < 2 + seed % 3:
        name, more = f"v{len(lines)}", list(weights)
        is_other = lines and choose.random() < 0.4
        layer = (
            choose.choice(OTHER_LAYERS).format(a=name, n=rank)
            if is_other
            else _convolution(choose, numbers, name, shape, more)
        )
        line = f"v{len(lines) + 1} = {layer}"
        trial = with_weights(_source([*lines, line], more, f"v{len(lines) + 1}"), more, "interpreter")
        with contextlib.suppress(RuntimeError):
            shape = [trial(image)[0].shape for image in images][0]
            lines, weights = [*lines, line], more
    results = f"v{len(lines)}" + choose.choice(["", ".mean(-1)", ", v1"])
    source = _source(lines, weights, results)
    reference, native = (with_weights(source, weights, backend) for backend in ("interpreter", "native"))
    eager = {"parallel_cycles": 50, "tile_cycles": 40, "winograd_cycles": 0, "winograd_gain": 0.1, "far_elements": 0}
    with tuned(choose.choice([2, 64]), resident_bytes=choose.choice([2048, 10**6]), first_level_bytes=256, **eager):
        for image in images:
            for got, want in zip(native(image), reference(image), strict=True):
                message = f"seed {seed}, {image.shape}\n{source}"
                np.testing.assert_allclose(got, want, 1e-4, 1e-4, err_msg=message, strict=True)
                assert got.flags.c_contiguous == want.flags.c_contiguous, message
    assert "python" not in story(native), story(native) + source


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        check(seed)
    print(f"{count} networks agree")
