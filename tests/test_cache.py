"""What the cache holds spares the compiler, and never changes a result."""

import contextlib
import functools
import gc
import gzip
import io
import os
import pickle
import platform
import subprocess
import sys
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from model_files import torchscript, zipped
from onnx import numpy_helper, parser
from random_networks import with_weights

import opscript
from opscript import nn, platforms
from opscript.codegen.native.runtime import cache, keys, parts, weights
from opscript.jit.runtime import stored
from opscript.jit.runtime.native import compilation, versions

X = np.linspace(-1, 1, 4 * 96, dtype=np.float32).reshape(4, 96)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Has an item for each time that the compiler has run. Even small weights are mapped."""
    monkeypatch.setenv("OPSCRIPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_MAPPED_BYTES", 30_000)
    seen, plan = [], compilation.program_for_cpu
    monkeypatch.setattr(compilation, "program_for_cpu", lambda *a, **k: seen.append(1) or plan(*a, **k))
    return seen


def script(source):
    return opscript.CompilationUnit(source).f


def entries():
    return list(Path(cache.folder()).iterdir())


def weight(seed):
    return np.random.default_rng(seed).normal(size=(96, 200)).astype(np.float32)


def write_onnx(path, w, **options):
    text = "g (float[n, 96] x) => (float[n, m] y, float[n, 96] z) { y = MatMul(x, w)  z = Relu(x) }"
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, path, **options)
    return path


def write_module(path, w):
    layer = nn.Linear(96, 200, bias=False)
    layer.load_state_dict({"weight": opscript.from_numpy(w.T.copy())})
    opscript.save(opscript.script(layer), path)
    return path


def product_of(model, x=X):
    result = model(x)
    return result.y if isinstance(result, tuple) else result


def agrees(model, w, x=X):
    return np.allclose(product_of(model, x), x @ w, atol=1e-4)


WRITERS = pytest.mark.parametrize("write", [write_onnx, write_module])


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="elsewhere LLVM links")
def test_a_new_process_imports_no_compiler(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", weight(0))
    code = f"""import sys, numpy as np, opscript
print(opscript.load({str(path)!r})(np.ones((4, 96), "float32")).y.sum())
print([name for name in ("lark", "llvmlite.binding", "google.protobuf", "opscript.jit.passes.specialize",
    "opscript.jit.frontend", "opscript.codegen.native.plan") if name in sys.modules])"""
    environment = os.environ | {"OPSCRIPT_CACHE_DIR": str(tmp_path)}
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], env=environment).split(b"\n") for _ in "12")
    assert cold[0] == warm[0] and cold[1] != warm[1] == b"[]"


def test_the_onnx_package_is_imported_only_for_a_standard_function(tmp_path):
    text = "g (float[1] x) => (float[1] y) { y = Swish(x) }"
    onnx.save(parser.parse_model(f'<ir_version: 9, opset_import: ["": 24]> {text}'), tmp_path / "function.onnx")
    write_onnx(tmp_path / "plain.onnx", weight(0))
    code = """import sys, numpy as np, opscript
opscript.load("plain.onnx")
assert "onnx" not in sys.modules
assert opscript.load("function.onnx", backend="python")(np.float32([50])) == 50
sys.modules["onnx"].checker.check_model(sys.modules["onnx"].load("plain.onnx"))"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, check=True, env=os.environ | {"OPSCRIPT_CACHE_DIR": os.devnull}
    )


@WRITERS
def test_a_model_follows_its_files_content(tmp_path, planned, write):
    path = write(tmp_path / "model", weight(0))
    first, status = opscript.load(path), path.stat()
    assert agrees(opscript.load(path), weight(0)) and agrees(opscript.load(path), weight(0)) and len(planned) == 1
    path.write_bytes(write(tmp_path / "other", weight(1)).read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert agrees(opscript.load(path), weight(1)) and agrees(first, weight(0))


@WRITERS
def test_a_file_that_changes_while_it_is_read_is_not_kept(tmp_path, planned, monkeypatch, write):
    path, digest = write(tmp_path / "model", weight(0)), keys.stream_digest
    first, other = path.read_bytes(), write(tmp_path / "other", weight(1)).read_bytes()

    def digest_and_change(stream):
        found = digest(stream)
        path.write_bytes(other)
        return found

    with monkeypatch.context() as patch, contextlib.suppress(opscript.FormatError):
        patch.setattr(keys, "stream_digest", digest_and_change)
        opscript.load(path)
    path.write_bytes(first)
    assert agrees(opscript.load(path), weight(0))


def test_a_process_waits_for_its_weights_to_be_written(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", np.tile(weight(0), 60))
    code = f"""import sys, numpy as np, opscript
print(opscript.load({str(path)!r})(np.ones((64, 96), "float32")).y.sum())
print("opscript.codegen.native.plan" in sys.modules)"""
    environment = os.environ | {"OPSCRIPT_CACHE_DIR": str(tmp_path)}
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], env=environment).split() for _ in "12")
    assert (cold[1], warm) == (b"True", [cold[0], b"False"])


def test_a_compressed_stream_is_read_once(tmp_path, planned):
    data = write_onnx(tmp_path / "model", weight(0)).read_bytes()
    with gzip.open(io.BytesIO(gzip.compress(data))) as stream:
        stream.seek = None
        assert agrees(opscript.load(stream), weight(0))


def test_a_model_follows_its_external_data(tmp_path, planned):
    path = write_onnx(tmp_path / "model.onnx", weight(0), save_as_external_data=True, location="data")
    assert agrees(opscript.load(path), weight(0))
    (tmp_path / "data").write_bytes(weight(1).tobytes())
    assert agrees(opscript.load(path), weight(1))
    (tmp_path / "data").unlink()
    with pytest.raises(opscript.FormatError, match="missing"):
        opscript.load(path)


def test_a_model_keeps_its_external_data_when_a_twin_is_cached_meanwhile(tmp_path, planned, monkeypatch):
    ours, twin = (tmp_path / name / "model.onnx" for name in ("ours", "twin"))
    for seed, path in enumerate((ours, twin)):
        path.parent.mkdir()
        write_onnx(path, weight(seed), save_as_external_data=True, location="data")
    assert ours.read_bytes() == twin.read_bytes()
    replace, pending = os.replace, [twin]

    def replace_and_load_the_twin(source, target):
        replace(source, target)
        if target.endswith("weights") and pending:
            opscript.load(pending.pop())

    monkeypatch.setattr(os, "replace", replace_and_load_the_twin)
    assert agrees(opscript.load(ours), weight(0)) and not pending


def test_the_weights_of_dropped_functions_go_without_the_collectors_own_turn(planned, monkeypatch):
    monkeypatch.setattr(versions, "_BYTES_BETWEEN_COLLECTIONS", 1)
    thresholds, before = gc.get_threshold(), weights.names_by_id()
    gc.set_threshold(10**9)
    try:
        for seed in range(10, 14):
            assert agrees(with_weights("def f(x, w):\n    return x @ w", [weight(seed)]), weight(seed))
    finally:
        gc.set_threshold(*thresholds)
    assert len(set(weights.names_by_id().values()) - set(before.values())) == 1


@WRITERS
@pytest.mark.parametrize("place", [0, 33, 45, 70, 0.5, -100])
def test_damage_to_any_entry_is_noticed(tmp_path, planned, write, place):
    path = write(tmp_path / "model", weight(0))
    expected = product_of(opscript.load(path))
    gc.collect()
    for entry in entries():
        data = bytearray(entry.read_bytes())
        data[(int(place * len(data)) if place == 0.5 else place) % len(data)] ^= 0x40
        entry.unlink()
        entry.write_bytes(data)
    assert np.array_equal(product_of(opscript.load(path)), expected) and len(planned) == 2


@WRITERS
def test_a_model_outlives_its_file_and_the_cache(tmp_path, planned, write):
    model = opscript.load(path := write(tmp_path / "model", weight(0)))
    assert agrees(model, weight(0))
    for each in [path, *entries()]:
        each.unlink()
    assert agrees(model, weight(0), X[:1]) and agrees(pickle.loads(pickle.dumps(model)), weight(0))


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_changed_weight_is_neither_lost_nor_kept_for_the_file(tmp_path, planned, is_forced):
    model = opscript.load(path := write_module(tmp_path / "model", weight(0)))
    assert cache.settle(model.weight) is not None
    if is_forced:
        model.weight.flags.writeable = True
        model.weight[...] = weight(1).T
    else:
        model.load_state_dict({"weight": weight(1).T})
    assert agrees(model, weight(1)) and np.array_equal(model.weight, weight(1).T)
    assert agrees(opscript.load(path), weight(0))


def test_versions_share_their_packed_weights(tmp_path, planned):
    """The panels' width follows the number of rows, so both versions here have many."""
    path, before = write_module(tmp_path / "model", weight(2)), weights.names_by_id()
    models = [opscript.load(path) for _ in range(2)]
    assert all(agrees(model, weight(2), np.tile(X, (rows, 1))) for model in models for rows in (60, 120))
    assert len(planned) == 2 and len(weights.names_by_id().keys() - before.keys()) == 1


@pytest.mark.parametrize("pair", [("1", "True"), ("0.0", "-0.0"), ("1", "1.0"), ("(1, 2)", "[1, 2]"), ("'a'", "'b'")])
def test_constants_that_compare_equal_are_told_apart(planned, pair):
    for text in pair * 2:
        assert repr(script(f"def f(x): return x + 1, {text}")(X)[1]) == text
    assert len(planned) == 2


def test_cached_code_reads_and_writes_its_own_globals(planned):
    def counter(total):
        return opscript.script(lambda x: np.add(total[1:], x, out=total[1:]) * 2)

    totals = [np.full(4, start, np.float32) for start in (0, 10)]
    assert [counter(total)(np.ones(3, np.float32))[0] for total in totals] == [2, 22]
    assert [total.tolist() for total in totals] == [[0, 1, 1, 1], [10, 11, 11, 11]] and len(planned) == 1


def test_cached_code_has_its_own_classes(planned):
    for step in 1, 2, 2:

        class Mode(Enum):
            UP = step

        class Pair(NamedTuple):
            x: opscript.Tensor
            mode: Mode

        @opscript.script
        def f(x: opscript.Tensor, mode: Mode):
            return Pair(x + mode.value, mode)

        found = f(X, Mode.UP)
        assert type(found) is Pair and found.mode is Mode.UP and np.array_equal(found.x, X + step)
    assert len(planned) == 2


def test_cached_code_can_fail_after_a_write(planned):
    source = "def f(x, n: int):\n    x.add_(1)\n    for i in range(3):\n        n = n * n\n    return x[n % 7], n"
    for _ in range(2):
        f, x = script(source), np.zeros(4)
        assert f(x, 1) == (1, 1) and len(planned) == 1
    assert f(x, 7**20)[1] == 7**160
    with pytest.raises(IndexError):
        f(x, 2)
    assert x.tolist() == [3] * 4 and len(planned) == 2


def test_an_entry_that_does_not_fit_the_call_is_passed_over(planned):
    for dim in [2, 3] * 2:
        f = script("def f(x, dim: int): return x.sum(dim)")
        assert f(np.ones((1, 2, 3, 4)), dim).size == 24 // (dim + 1)
        assert "python" not in f.explain(np.ones((1, 2, 3, 4)), dim)
    assert len(planned) == 2


def test_a_users_operator_is_not_taken_for_its_namesake(planned):
    for factor in 2, 3:
        scale = opscript.script(lambda x: x * factor)  # noqa: B023
        opscript.op("cached::scale(Tensor x) -> Tensor")(scale)
        assert np.array_equal(script("def f(x): return torch.ops.cached.scale(x + 1)")(X), (X + 1) * factor)


def test_keys_cover_our_own_source(tmp_path, monkeypatch):
    def version():
        keys._first_stamps.cache_clear()
        return keys._own_version.__wrapped__()

    monkeypatch.setattr(keys, "_first_stamps", functools.cache(keys._stamps))
    monkeypatch.setattr(keys, "_PACKAGE", str(tmp_path))
    (source := tmp_path / "ours.py").write_text("A = 1")
    monkeypatch.setattr(platforms, "IMPORTED_AT", source.stat().st_ctime_ns - 1)
    assert version() is None
    monkeypatch.setattr(platforms, "IMPORTED_AT", 2**63)
    first = version()
    source.write_text("A = 22")
    assert not keys._is_as_stamped.__wrapped__(str(source)) and None is not version() != first


def test_an_entry_can_name_nothing(planned):
    cache.write("key", pickle.dumps(Path.cwd))
    with pytest.raises(pickle.UnpicklingError, match="names"):
        stored.recall("key")


def test_an_archives_methods_are_scripted_once(planned, monkeypatch):
    from opscript.jit.loading.torchscript import code

    seen, compile_function = [], code.compile_function
    monkeypatch.setattr(code, "compile_function", lambda each: seen.append(1) or compile_function(each))
    for factor in 2, 2, 3:
        text = f"class M(Module):\n  def forward(self: __torch__.M, x: Tensor):\n    return torch.mul(x, {factor})"
        assert opscript.load(io.BytesIO(zipped(torchscript(text))))(X)[0, 0] == -factor
    assert len(seen) == 2


def test_a_module_in_parts_gives_the_same_bits(planned, monkeypatch):
    source = "def f(x): return (x @ x.t()).softmax(1).sort(1).values.cumsum(0)"
    x = np.tile(X, (50, 1))
    expected = script(source)(x)
    monkeypatch.setenv("OPSCRIPT_CACHE_DIR", os.devnull)
    monkeypatch.setattr(parts, "_SHORT_MODULE", 1)
    monkeypatch.setattr(parts, "_MOST_WORK", 1)
    assert np.array_equal(script(source)(x), expected) and len(planned) == 2
