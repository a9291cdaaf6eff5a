import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opscript
from opscript.library import KernelError, load_library

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
LISTING = """\
mix(Scalar s, int? n, float[] weights, bool[2] flags, str text, ScalarType t) -> (Scalar s, int[] sizes, str text, bool)
sizes(Tensor[] parts, Tensor? extra=None, *, int from=0) -> (int total, Tensor? extra, float mean)
count_(Tensor(a!) self) -> Tensor(a!)
misbehave(int how) -> Tensor
tally(int count, float step, Tensor? start=None) -> (Tensor marks, float last)
"""
KERNELS = """\
#include "in_c.h"
int in_c_mix(opscript_call *call, opscript_scalar s, const int64_t *n, opscript_floats weights, opscript_bools flags,
             const char *text, DLDataType t, in_c_mix_result *result) {
    int64_t *sizes = opscript_scratch(call, 3 * sizeof *sizes);
    sizes[0] = n ? *n : -1, sizes[1] = (int64_t)weights.items[weights.size - 1], sizes[2] = t.bits;
    *result = (in_c_mix_result){s, {sizes, 3}, text + 1, flags.items[1]};
    return 0;
}
int in_c_sizes(opscript_call *call, opscript_tensors parts, const DLTensor *extra, int64_t from, in_c_sizes_result *r) {
    r->total = from;
    for (int i = 0; i < parts.size; i++) r->total += opscript_numel(parts.items[i]);
    r->extra = extra, r->mean = (double)r->total / parts.size;
    return 0;
}
int in_c_count_(opscript_call *call, const DLTensor *self, const DLTensor **result) {
    for (int i = 0; i < opscript_numel(self); i++) ((int32_t *)self->data)[i] += i * self->strides[0];
    *result = self;
    return 0;
}
int in_c_misbehave(opscript_call *call, int64_t how, const DLTensor **result) {
    static DLTensor stranger;
    int64_t size = -1;
    if (how == 0) return opscript_fail(call, "reason %d", 7);
    if (how == 1) *result = &stranger;
    if (how == 2) *result = opscript_empty(call, (DLDataType){kDLFloat, 32, 1}, 1, &size);
    return 0;
}
int in_c_tally(opscript_call *call, int64_t count, double step, const DLTensor *start, in_c_tally_result *result) {
    if (step < 0) return opscript_fail(call, "backwards");
    int64_t size = count + (step == 0);
    result->marks = opscript_empty(call, (DLDataType){kDLFloat, 32, 1}, 1, &size);
    for (int i = 0; i < size; i++)
        result->last = ((float *)result->marks->data)[i] = i * step + (start ? ((float *)start->data)[1] : 0);
    return 0;
}
"""


def build(folder, namespace):
    opscript.generate(folder / "ops.yaml", "c", folder / "build", namespace=namespace)
    sources = ["kernels.c", f"build/{namespace}_glue.c"]
    command = ["gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-Ibuild", *sources, "-o", f"build/lib{namespace}.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / command[-1]


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_c")
    (folder / "ops.yaml").write_text(LISTING)
    (folder / "kernels.c").write_text(KERNELS)
    return load_library(build(folder, "in_c"))


def test_the_example(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "examples/c_kernels", tmp_path, dirs_exist_ok=True)
    build(tmp_path, "audio")
    said = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert said.stdout.splitlines() == ["[2 0]", "[[0.0, 0.5, -1.0, -0.5], [1.0, 1.0, 0.5, 0.25]]"]


def test_every_type_crosses(in_c):
    assert in_c.mix(2**60 + 1, None, [1, 9.5], True, "-é", opscript.bfloat16) == (2**60 + 1, [-1, 9, 16], "é", True)
    assert in_c.mix(0.5, 4, [2], [True, False], "-", opscript.bool) == (0.5, [4, 2, 8], "", False)
    assert in_c.sizes([np.ones((2, 3)), np.ones(()), np.ones((0, 2))], from_=2) == (9, None, 3.0)
    assert in_c.sizes([np.ones(1)], opscript.arange(2)).extra.tolist() == [0, 1]
    assert pickle.loads(pickle.dumps(in_c.sizes))([np.ones(4)]).total == 4


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
def test_a_write_reaches_an_array_of_any_layout(in_c, backend):
    f = opscript.CompilationUnit("def f(x): return torch.ops.in_c.count_(x) * 2", backend=backend).f
    for x in (np.ones(3, np.int32), np.ones(6, np.int32)[::-2], np.ones(3, ">i4")):
        assert f(x).tolist() == [2, 4, 6] and x.tolist() == [1, 2, 3]
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        f(np.broadcast_to(np.int32(1), 3))


def test_native_code_calls_a_kernel_that_has_a_shape_rule(in_c):
    opscript.library.register_fake("in_c::tally", lambda count, step, start=None: (opscript.empty([count]), 0.0))
    source = """def f(x, step: float):
        first = torch.ops.in_c.tally(4, step)
        return torch.ops.in_c.tally(4, first.last, x[::2]).marks + first.marks"""
    f, x = opscript.CompilationUnit(source).f, np.arange(6, dtype="f")
    assert f(x, 0.5).tolist() == [2, 4, 6, 8]
    assert "native" in f.explain(x, 0.5) and "python" not in f.explain(x, 0.5)
    with pytest.raises(RuntimeError, match="in_c::tally: backwards"):
        f(x, -1.0)
    with pytest.raises(KernelError, match="not what its shape rule says"):
        f(x, 0.0)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        (0, RuntimeError, "in_c::misbehave: reason 7"),
        (1, KernelError, "neither from opscript_empty nor an argument"),
        (2, ValueError, "negative dimensions"),
        (3, KernelError, "must return Tensor as the result, not None"),
        (2**63, OverflowError, "64 bits"),
    ],
)
def test_failures(in_c, how, error, message):
    with pytest.raises(error, match=message):
        in_c.misbehave(how)
