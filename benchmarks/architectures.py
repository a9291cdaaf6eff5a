"""Time whole networks beside onnxruntime, on the same ONNX files: a call, a start, and the peak of memory.

Needs torch, timm, transformers and onnxruntime. The weights are random. Nothing was tuned on these architectures.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(tempfile.gettempdir(), "opscript-benchmarks", "architectures")
# timm's name, and the batch of 224 x 224 images
IMAGE_MODELS = {
    "resnet34": 1,
    "repvgg_a0": 1,
    "dla34": 1,
    "seresnext26d_32x4d": 1,
    "efficientnet_lite0": 1,
    "mobilenetv4_conv_small": 4,
    "rexnet_100": 1,
    "deit_tiny_patch16_224": 2,
    "convmixer_1024_20_ks9_p14": 1,
    "gmlp_ti16_224": 1,
}
# transformers' name, the shape of the tokens or the samples, and what differs from its defaults
SEQUENCE_MODELS = {
    "electra": ((1, 128), {}),
    "mpnet": ((4, 24), {"num_hidden_layers": 4}),
    "hubert": ((1, 16000), {"num_hidden_layers": 3}),
}
QUANTIZED = {"electra_int8": "electra"}


def export(name, model, x):
    import torch

    for layer in model.modules():  # without statistics that fit the weights, results vanish or explode
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
        elif isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    with torch.no_grad():
        model.train()(torch.randn(8, *x.shape[1:]) if x.ndim == 4 else x)
        torch.onnx.export(model.eval(), (x,), FOLDER / f"{name}.onnx", dynamo=False, opset_version=20)
    np.save(FOLDER / name, x)


def write_files():
    import torch

    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # its C++ operators do not load beside torch's CPU build, and timm needs none of them
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import timm
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, batch in IMAGE_MODELS.items():
        export(name, timm.create_model(name), torch.randn(batch, 3, 224, 224))
    for name, (shape, changes) in SEQUENCE_MODELS.items():
        model = AutoModel.from_config(AutoConfig.for_model(name, **changes), attn_implementation="eager")
        model.register_forward_hook(lambda _, __, outputs: outputs[0])
        x = torch.randn(shape) if model.main_input_name == "input_values" else torch.randint(1000, shape)
        export(name, torch.nn.Sequential(model), x)
    for name, source in QUANTIZED.items():
        quantize_dynamic(FOLDER / f"{source}.onnx", FOLDER / f"{name}.onnx", reduce_range=True)
        np.save(FOLDER / name, np.load(FOLDER / f"{source}.npy"))
    (FOLDER / "complete").touch()


def loaded(engine, path):
    if engine == "opscript":
        import opscript

        return opscript.load(path)
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def work(engine, name):
    x, start = np.load(FOLDER / f"{name}.npy"), time.perf_counter()
    result = (model := loaded(engine, FOLDER / f"{name}.onnx"))(x)
    first = time.perf_counter() - start
    call = min(timeit.repeat(lambda: model(x), number=1, repeat=30))
    np.save(FOLDER / engine, result)
    print(json.dumps([call * 1e3, first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def run(*arguments, **environment):
    return subprocess.check_output([sys.executable, __file__, *arguments], env=os.environ | environment)


def measure(name):
    with tempfile.TemporaryDirectory() as cache:
        engines = ["opscript", "onnxruntime"] * 2
        cold, peer, warm, again = (json.loads(run(engine, name, OPSCRIPT_CACHE_DIR=cache)) for engine in engines)
    got, want = (np.load(FOLDER / f"{engine}.npy") for engine in engines[:2])
    assert np.linalg.norm(got - want) < (0.05 if name in QUANTIZED else 1e-3) * np.linalg.norm(want), name
    ours, (theirs, start, peak) = min(cold[0], warm[0]), map(min, peer, again)
    size = (FOLDER / f"{name}.onnx").stat().st_size / 2**20
    times = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {cold[1]:.1f} | {warm[1]:.2f} | {start:.2f}"
    print(f"| `{name}` | {size:.0f} | {times} | {cold[2]:.0f} | {warm[2]:.0f} | {peak:.0f} |", flush=True)
    return theirs / ours, start / warm[1]


def main():
    if not (FOLDER / "complete").exists():
        run("write")  # in a process of its own, since a child's peak of memory begins at its parent's
    print(
        "| network | file, MB | ms | its ms | speed-up | cold, s | cached, s | its s | cold MB | cached MB | its MB |"
    )
    print("| --- |" + " ---: |" * 10)
    calls, starts = zip(*map(measure, [*IMAGE_MODELS, *SEQUENCE_MODELS, *QUANTIZED]))
    print(f"a call: {statistics.geometric_mean(calls):.2f}x; a cached start: {statistics.geometric_mean(starts):.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["write"]:
            write_files()
        case [engine, name]:
            work(engine, name)
        case _:
            main()
