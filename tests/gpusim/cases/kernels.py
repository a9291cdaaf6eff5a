"""Whole kernels, cuBLAS, and the array class."""

import ctypes
import importlib.util
import shutil
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import libcuda
import numpy as np
from arrays import empty, from_dlpack, upload
from cases.common import Close, Expected, decode, encode, group, kernel, module, noise, uniform
from libcuda import launch

MMA = """.version 8.0\n.target sm_90\n.address_size 64
.visible .entry mma(.param .u64 data) {{
  .reg .b32 r<11>; .reg .b64 p;
  mov.u32 r0, %ctaid.x; mov.u32 r1, %laneid; mad.lo.u32 r10, r0, 32, r1;
  ld.param.u64 p, [data]; mad.wide.u32 p, r10, 48, p;
  ld.v4.b32 {{r0, r1, r2, r3}}, [p]; ld.v2.b32 {{r4, r5}}, [p+16]; ld.v4.b32 {{r6, r7, r8, r9}}, [p+32];
  mma.sync.aligned.{0}.row.col.f32.{1}.{1}.f32 {{r6, r7, r8, r9}}, {{r0, r1, r2, r3}}, {{r4, r5}}, {{r6, r7, r8, r9}};
  st.v4.b32 [p+32], {{r6, r7, r8, r9}};
}}"""


@group
def whole_kernels():
    x = upload(uniform(1 << 20).astype("f4"))
    launch(kernel("add"), 1024, 256, x, x, ctypes.c_float(0.1))
    yield "pointwise", x.download()
    launch(kernel("softmax"), 8, 1024, out := empty((8, 1024), "f4"), x)
    yield "softmax", Close(out.download()[:, ::128].ravel(), 1e-6)
    for block in (1, 100, 1024):
        launch(kernel("scan"), 3, block, data := upload(noise(3 * block).astype("i4")), 1, shared=4 * block)
        yield f"scan of {block}", data.download()
    results = [upload(np.zeros(32, dtype)) for dtype in ("f8", "f4", "u1")]
    launch(kernel("histogram"), 40, 256, *results, upload(noise(10240).astype("i4")))
    yield "histogram", np.concatenate([each.download().view("u1") for each in results])
    libcuda.call(
        "cuMemcpyDtoD_v2", results[0].pointer, libcuda.get("cuModuleGetGlobal_v2", None, module(), b"total"), 8
    )
    yield "module variable", int(results[0].download().view("i8")[0])
    out = upload(np.zeros((64, 2), "i8"))
    launch(kernel("spaces"), 1, 64, 7, (ctypes.c_int64 * 4)(-3, out.pointer, 11 << 32 | 12, 13 << 32 | 14))
    yield "address spaces", out.download()
    out, scratch = empty(132 * 64, "i4"), empty(132 * 64, "i4")
    launch(kernel("grid_barrier"), 132, 64, out, scratch, upload(np.int32(0)), cooperative=True)
    yield "grid barrier", out.download()
    a, b = encode(uniform((48, 64), 1), "bf16"), encode(uniform((64, 32), 2), "bf16")
    for given in (6, 16):
        launch(kernel("product"), (4, 3), 32, out := empty((48, 32), "f4"), upload(a), upload(b), given)
        yield f"tiled product, {given} bytes to a copy", out.download()
    yield (
        "tiled product is right",
        Expected(np.allclose(out.download(), decode(a, "bf16") @ decode(b, "bf16"), atol=1e-5)),
    )
    for (shape, type_), spread in product([("m16n8k16", "f16"), ("m16n8k16", "bf16"), ("m16n8k8", "tf32")], (1, 24, 0)):
        data = uniform((1024, 24)) * 2.0 ** (8.0 - noise(1024 * 24, 1).reshape(1024, 24) % max(spread, 1))
        bits = encode(data[:, :12], "f32")
        bits[:, :6] = bits[:, :6] if type_ == "tf32" else encode(data[:, 12:], type_).view("u4")
        bits = upload(bits if spread else noise(1024 * 6).view("u4").reshape(1024, 12))
        launch(libcuda.function(libcuda.load(MMA.format(shape, type_)), "mma"), 32, 32, bits)
        yield f"mma {type_}, " + (f"{spread} exponents" if spread else "any bits"), bits.download()


@group
def from_nvcc():
    if not shutil.which("nvcc"):
        return
    libcuda.start()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", "-ptx", "-arch=sm_90", Path(__file__).with_name("dialect.cu")], cwd=folder, check=True)
        module = libcuda.load(Path(folder, "dialect.ptx").read_text())
    launch(libcuda.function(module, "maths"), 1, 16, out := empty(15 * 16, "f8"), upload(uniform(16) * 4))
    yield "float maths", Close(out.download()[: 7 * 16], 1e-6)
    yield "double maths", Close(out.download()[7 * 16 :], 1e-14)
    launch(
        libcuda.function(module, "transpose"),
        (2, 3, 2),
        (8, 8, 4),
        out := empty(3072, "i2"),
        upload(noise(3072).astype("i2")),
    )
    yield "transpose", out.download()
    launch(libcuda.function(module, "branches"), 1, 256, out := empty(256, "i8"), upload(noise(256)))
    yield "branches", out.download()


@group
def cublas():
    libcuda.start()
    handle, codes = ctypes.c_void_p(), {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}
    ask = lambda name, *arguments: libcuda.status(name, handle, *arguments, of=libcuda.cublas())  # noqa: E731
    yield "create", libcuda.cublas().cublasCreate_v2(ctypes.byref(handle))

    def gemm(
        source="f32",
        result="f32",
        compute=68,
        ta=0,
        tb=0,
        m=24,
        n=16,
        k=40,
        lda=48,
        ldb=48,
        ldc=24,
        beta=2,
        batches=0,
        b_type=None,
    ):
        a, b, c = (upload(encode(np.round(uniform(8192, i) * 3), t)) for i, t in enumerate([source, source, result]))
        alpha, beta = (encode(np.array([x]), {64: "f16", 70: "f64"}.get(compute, "f32")) for x in (0.5, beta))
        strides = [[each] * bool(batches) for each in (2400, 0, 400, batches)]
        operands = [a.pointer, codes[source], lda, *strides[0], b.pointer, codes[b_type or source], ldb, *strides[1]]
        operands += [beta.ctypes.data, c.pointer, codes[result], ldc, *strides[2], *strides[3], compute, -1]
        code = ask(
            "cublasGemmStridedBatchedEx" if batches else "cublasGemmEx", ta, tb, m, n, k, alpha.ctypes.data, *operands
        )
        return code or decode(c.download(), result) + 0  # small whole numbers, so the order of the sum does not matter

    for source, result, compute in product(codes, codes, (64, 68, 69, 70, 74, 75, 77)):
        yield f"{source} to {result}, compute type {compute}", gemm(source, result, compute)
    for ta, tb, batches in product((0, 1), (0, 1), (0, 3)):
        yield f"transposes {ta} {tb}, {batches} batches", gemm(ta=ta, tb=tb, batches=batches)
    changes = [
        {"m": 0},
        {"k": 0},
        {"m": -1},
        {"lda": 23},
        {"lda": 39, "ta": 1},
        {"ldb": 39},
        {"ldc": 23},
        {"ta": 7},
        {"beta": 0},
    ]
    for change in [
        *changes,
        {"batches": -1},
        {"b_type": "f16"},
        {"compute": 3},
        {"k": 0, "ldb": 0},
        {"m": 0, "lda": 0},
        {"lda": 25},
    ]:
        yield str(change), gemm(**change)
    space, stream = empty(1 << 22, "u1"), libcuda.get("cuStreamCreate", 0)
    yield "math modes", [ask("cublasSetMathMode", mode) for mode in (3, 16, 99, 0)]
    yield "workspaces", [ask("cublasSetWorkspace_v2", space.pointer + offset, 1 << 20) for offset in (4, 0)]
    yield "set stream", ask("cublasSetStream_v2", stream)
    yield "on a stream", gemm()
    yield "destroy", ask("cublasDestroy_v2")


@group
def exchange():
    data = np.arange(24, dtype="f4").reshape(2, 3, 4)
    view = lambda x: x[1, ::2, 1:].transpose(1, 0)  # noqa: E731
    same = lambda found, wanted: Expected(np.asarray(found).tolist(), wanted.tolist())  # noqa: E731
    yield "views", same(view(upload(data)[:, ::-1]).broadcast_to((2, 3, 2)).download()[1], view(data[:, ::-1]))
    for each in (data, data > 3, data[0, 0, 0], data[:0], data.astype("i1")):
        stream = libcuda.get("cuStreamCreate", 1)
        yield f"DLPack of {each.dtype}{each.shape}", same(from_dlpack(upload(each), stream).download(), each)
    for name in ("torch", "cupy", "jax.numpy"):
        if not libcuda.SIMULATED and importlib.util.find_spec(name.partition(".")[0]):
            other = importlib.import_module(name)
            theirs = other.from_dlpack(upload(data) if name == "jax.numpy" else view(upload(data)))
            wanted = data if name == "jax.numpy" else view(data)
            yield f"to {name}", same(theirs.tolist(), wanted)
            yield f"from {name}", same(from_dlpack(theirs * 2).download(), wanted * 2)
            yield f"array interface to {name}", same(other.asarray(_kept := upload(data)).tolist(), data)
