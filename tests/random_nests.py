"""Random chains of tensor operators, to hold the loop scheduler against the interpreter.

Each program is called with several sizes and layouts, so that static and dynamic versions both run. The data
are small whole numbers, which makes sums exact. For a long run: python tests/random_nests.py FIRST_SEED COUNT [cuda]
"""

import contextlib
import random
import sys
import warnings
from unittest import mock

import numpy as np
import on_gpu

import opscript
from opscript.codegen.native.runtime import processor

STEPS = [
    "{a} + {b}", "{a} - {b} * 2", "torch.maximum({a}, {b})", "torch.where({a} > {b}, {a}, 1 - {b})", "{a}.abs() % 3",
    "({a} * {b}).clamp(-4, 4)", "{a}.relu() - 1", "({a} > 0).to({a}.dtype)", "{a} + torch.arange({a}.size(-1))",
    "{a}.sum({d}, keepdim={k}) % 5", "{a}.amax({d}, keepdim={k})", "{a}.sum() % 5", "{a}.amin(({d}, -1), True)",
    "{a}.max({d}, {k}).indices % 7", "{a}.min({d}, {k}).values", "{a} - {a}.amax({d}, True)", "{a}.argmin() % 7",
    "{a}.cumsum({d}) % 5", "{a}.topk(2, {d}).values", "{a}.topk(1, {d}, False).indices % 7", "{a}.flip({d})",
    "{a}.transpose({d}, -1)", "{a}.transpose(0, {d}).contiguous()", "{a}.unsqueeze({d})", "{a}.select({d}, -1)",
    "{a}.flatten()", "{a}.flatten(-2)", "{a}.reshape(-1, {a}.size(0))", "{a}[..., ::2]", "{a}[1:]", "{a}[..., :-1]",
    "{a}[:, 1::3]", "{a}.diagonal()", "{a}.unfold({d}, 2, 1)", "{a}.roll(1, {d})", "{a}.chunk(2, {d})[-1]",
    "{a}.tril()", "{a}.sort({d}).values", "{a}.argsort({d}, True)", "{a}.median({d}).indices", "{a}[{a} > 1]",
    "{a}.cummax({d}).indices", "{a}.cummin({d}).values", "{a}.nonzero()", "{a}[{a}.flatten(1)[:, 0] > 0]",
    "torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b} + 1], {d})", "F.pad({a}, (2, 1), value=1.0)", "{a}.clone()",
    "({a} @ {b}) % 5", "({a} @ {b}.transpose(-1, -2)) % 5", "({a}.transpose(-1, -2) @ {b} + 1) % 5", "{a} @ {b}[0]",
    "{a}.index_select({d}, torch.arange({a}.size({d})).flip(0))", "{a}.gather({d}, {a}.argmax({d}, True))",
    "{a}[{b}.abs().long().flatten()[:5] % {a}.size(0)]", "F.conv1d({a}, {b}[:, :, :2], padding=1, stride={s}) % 5",
    "F.max_pool1d({a}, 2, {s})", "{a}.clone().add_({b})", "{a}.mul_(-1)", "{a}[0].copy_({b}[-1])",
    "{a}.copy_({a}.flip({d}))", "{a}.scatter_add({d}, {a}.argsort({d}) // 2, {a})",
    "{a}.abs().long().flatten().bincount()",
]  # fmt: skip
SHAPES = ["abc", "abc", "bc", "bc", "cb", "c", "ab1", "a1c", "cc", "acb"]
SIZES = [1, 2, 3, 4, 5, 7, 12, 16, 17, 31, 33, 48, 64, 70, 130]


def _arguments(seed, shapes, dtype, sizes):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    arrays = []
    for letters in shapes:
        shape = [sizes.get(letter, 1) for letter in letters]
        layout = choose.choice(["plain"] * 3 + ["permuted", "strided", "reversed"])
        array = numbers.integers(-3, 4, [size * 2 if layout == "strided" else size for size in shape]).astype(dtype)
        step = {"strided": 2, "reversed": -1}.get(layout, 1)
        arrays.append(
            np.asfortranarray(array) if layout == "permuted" else array[(slice(None, None, step),) * len(shape)]
        )
    return arrays


def _source(lines, results):
    return "def f(v0, v1, v2):\n    F = torch.nn.functional\n" + "".join(
        f"    {line}\n" for line in [*lines, f"return {results},"]
    )


def _outcome(function, arguments):
    try:
        return [*function(*arguments), *arguments]
    except (RuntimeError, IndexError) as error:
        return [np.array(type(error).__name__), *arguments]


def _outcome_on_gpu(function, arguments):
    error, *rest = outcome = _outcome(function, on_gpu.up(arguments))
    return [error, *on_gpu.down(rest)] if isinstance(error, np.ndarray) else on_gpu.down(outcome)


def check(seed, device="cpu"):
    choose = random.Random(seed)
    shapes, dtype = choose.choices(SHAPES, k=3), choose.choice(["float32"] * 4 + ["float64", "int64", "int32"])
    calls = [{"a": choose.choice(SIZES[:6]), "b": choose.choice(SIZES), "c": choose.choice(SIZES)} for _ in range(4)]
    lines = []
    for _ in range(30):
        names = [f"v{index}" for index in range(3 + len(lines))]
        step = choose.choice(STEPS).format(
            a=choose.choice(names[-3:]), b=choose.choice(names), d=choose.choice([0, 1, -1, -2]),
            k=choose.random() < 0.5, s=choose.choice([1, 2]),
        )  # fmt: skip
        line = f"v{len(names)} = {step}"
        trial = opscript.CompilationUnit(_source([*lines, line], f"v{len(names)}"), backend="interpreter").f
        result = _outcome(trial, _arguments(seed, shapes, dtype, calls[0]))[0]
        if result.dtype.kind != "U" and result.size < 200_000:
            lines.append(line)
        if len(lines) > 2 + seed % 7:
            break
    source = _source(lines, ", ".join(f"v{i}" for i in {2 + len(lines), choose.randrange(3 + len(lines))}))
    reference, native = (opscript.CompilationUnit(source, backend=name).f for name in ("interpreter", "native"))
    run, small = (_outcome, _small_tiles) if device == "cpu" else (_outcome_on_gpu, on_gpu.small_machine)
    with small() if seed % 3 else contextlib.nullcontext():
        for index, sizes in enumerate(calls):
            layouts = seed + (index == 3)
            wanted = _outcome(reference, _arguments(layouts, shapes, dtype, sizes))
            found = run(native, _arguments(layouts, shapes, dtype, sizes))
            for got, want in zip(found, wanted, strict=True):
                np.testing.assert_array_equal(
                    got, want, f"seed {seed}, {shapes} {dtype} {sizes}\n{source}", strict=True
                )


@contextlib.contextmanager
def _small_tiles():
    """Let small inputs take the paths that are meant for large ones."""
    small = {"parallel_cycles": 50, "tile_cycles": 40, "sum_chunk": 64, "first_level_bytes": 256, "min_panel_reuse": 4}
    machine = processor.host()
    with mock.patch.object(processor, "host", lambda: machine._replace(tuning=machine.tuning._replace(**small))):
        yield


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    first, count = map(int, sys.argv[1:3])
    failed = 0
    for seed in range(first, first + count):
        try:
            check(seed, *sys.argv[3:])
        except (AssertionError, RuntimeWarning) as error:
            failed += 1
            print(f"seed {seed}: {error}", flush=True)
    print(f"{count - failed} of {count} programs agree")
    sys.exit(bool(failed))
