"""A package of operators whose kernels are in C++ and in Python. NS stands for its name."""

import subprocess

import opscript

LISTING = """\
- func: twice(Tensor x) -> Tensor
  doc: Each element, doubled.
  dispatch:
    CPU: {float32: twice_f32, double: twice_f64, default: NS.kernels.twice}
    Meta: NS.kernels.like
- func: width(Tensor? x, Tensor[] others) -> int
  dispatch:
    CPU:
      float16, bfloat16: width_16
      float32: width_32
- func: bounds(Tensor x) -> (Tensor low, Tensor high)
  dispatch: {CPU: NS.kernels.bounds}
- func: schedules((int, int)? tile, Tensor?[] xs, int[][] rows) -> (str[] names, (int, str)? best, int? count)
- func: negate8(Tensor! out, Tensor x, int!? unused=None) -> ()
- func: step(Tensor x, int how) -> Tensor
  dispatch: {CPU: step, Meta: NS.kernels.like}
"""
IN_PYTHON = """\
import opscript
def twice(x): return x * 2
def like(x, *rest): return opscript.empty_like(x)
def bounds(x): return x.min(), x.max()
"""
IN_CPP = """\
#include <stdexcept>
#include "NS.h"
template <class T> static int twice(opscript_call *call, const DLTensor *x, const DLTensor **result) {
    *result = opscript_empty(call, x->dtype, x->ndim, x->shape);
    for (int64_t i = 0; i < opscript_numel(x); i++) ((T *)(*result)->data)[i] = ((T *)x->data)[i] * 2;
    return 0;
}
int twice_f32(opscript_call *call, const DLTensor *x, const DLTensor **y) { return twice<float>(call, x, y); }
int twice_f64(opscript_call *call, const DLTensor *x, const DLTensor **y) { return twice<double>(call, x, y); }
int width_16(opscript_call *, const DLTensor *, opscript_tensors, int64_t *bits) { return *bits = 16, 0; }
int width_32(opscript_call *, const DLTensor *, opscript_tensors, int64_t *bits) { return *bits = 32, 0; }
int NS_schedules(opscript_call *call, const opscript_tuple_int_int_t *tile, opscript_tensors xs, opscript_intss rows,
                 NS_schedules_result *result) {
    static const char *names[] = {"a", "bc"};
    result->names = {names, 2};
    if (!tile || xs.items[0]) return 0;
    auto *best = (opscript_tuple_int_str_t *)opscript_scratch(call, sizeof *result->best);
    auto *count = (int64_t *)opscript_scratch(call, sizeof(int64_t));
    *best = {rows.items[1].items[1], names[1]}, *count = tile->item0 * tile->item1;
    result->best = best, result->count = count;
    return 0;
}
int NS_negate8(opscript_call *call, const DLTensor *out, const DLTensor *x, const int64_t *) {
    if (!opscript_is(x, kDLFloat8_e4m3fn, 8) && !opscript_is(x, kDLFloat8_e5m2, 8)) return opscript_fail(call, "no");
    for (int64_t i = 0; i < opscript_numel(x); i++) ((uint8_t *)out->data)[i] = ((uint8_t *)x->data)[i] ^ 0x80;
    return 0;
}
int step(opscript_call *, const DLTensor *x, int64_t how, const DLTensor **result) {  // the C library has a `step`
    if (how == 1) throw std::out_of_range("out of bounds");
    if (how == 2) throw 2;
    return *result = x, 0;
}
"""


def build_package(folder, name, targets):
    package = folder / name
    package.mkdir()
    for file, text in {"ops.yaml": LISTING, "kernels.py": IN_PYTHON, "kernels.cpp": IN_CPP, "__init__.py": ""}.items():
        (package / file).write_text(text.replace("NS", name))
    opscript.generate(package / "ops.yaml", targets, package, namespace=name, library="libkernels.so")
    # gcc compiles the glue as C, as CMake would.
    command = ["gcc", "-shared", "-fPIC", "kernels.cpp", f"{name}_glue.c", "-lstdc++", "-o", "libkernels.so"]
    subprocess.run(command, cwd=package, check=True)
