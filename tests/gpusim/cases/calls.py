"""Driver calls and their error codes. The groups that fault come last."""

import ctypes
import importlib.util
import os
import threading
from ctypes import byref, c_char_p, c_float, c_uint64, c_void_p
from itertools import product

import libcuda
import numpy as np
from arrays import empty, upload
from cases.common import Expected, group, kernel, module
from libcuda import CudaError, call, get, launch, status

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
ERRORS = [
    0,
    1,
    2,
    3,
    100,
    101,
    200,
    201,
    218,
    222,
    400,
    401,
    500,
    600,
    700,
    701,
    702,
    709,
    716,
    719,
    720,
    801,
    900,
    901,
]
ERRORS += [904, 905, 906, 907, 12345]
OUT = byref(ctypes.create_string_buffer(64))  # for results that do not matter


def code(function, *arguments, **keywords) -> int:
    try:
        function(*arguments, **keywords)
    except CudaError as error:
        return error.code
    return 0


def add(x, stream: int = 0) -> None:
    launch(kernel("add"), 1, 1, x, x, c_float(1), stream=stream)


def pinned(count: int) -> np.ndarray:
    return np.ctypeslib.as_array((c_float * count).from_address(get("cuMemAllocHost_v2", 4 * count)))


@group
def contexts():
    yield (
        "before cuInit",
        [status("cuDeviceGetCount", OUT), status("cuMemAlloc_v2", OUT, 8), status("cuCtxGetCurrent", OUT)],
    )
    yield (
        "cuInit",
        [
            status("cuInit", 1),
            status("cuInit", 0),
            get("cuDriverGetVersion"),
            get("cuDeviceGetCount"),
            status("cuDeviceGet", OUT, 1),
        ],
    )
    for error in ERRORS:
        name, text = c_char_p(), c_char_p()
        found = [status("cuGetErrorName", error, byref(name)), status("cuGetErrorString", error, byref(text))]
        yield f"error {error}", [*found, str(name.value), str(text.value)]
    yield (
        "attributes",
        [get("cuDeviceGetAttribute", each, 0) for each in (*range(1, 13), 16, 38, 39, 41, 75, 76, 81, 82, 95, 97, 106)],
    )
    yield "bad attributes", [status("cuDeviceGetAttribute", OUT, *each) for each in [(0, 0), (999, 0), (1, 1)]]
    needs = [("cuMemAlloc_v2", OUT, 8), ("cuStreamCreate", OUT, 0), ("cuEventCreate", OUT, 0), ("cuCtxSynchronize",)]
    needs += [
        ("cuModuleLoadData", OUT, HEADER.encode()),
        ("cuStreamSynchronize", 0),
        ("cuCtxGetDevice", OUT),
        ("cuCtxPopCurrent_v2", OUT),
    ]
    yield "no context", [status(*each) for each in needs]
    context = get("cuDevicePrimaryCtxRetain", 0)
    yield "retained is not current", [get("cuCtxGetCurrent"), status(*needs[0]), status("cuCtxPushCurrent_v2", 0)]
    steps = [("cuCtxPushCurrent_v2", context)] * 2 + [
        ("cuCtxSetCurrent", 0),
        ("cuCtxPopCurrent_v2", OUT),
        ("cuCtxSetCurrent", context),
    ]
    yield "stack", [[status(*each), get("cuCtxGetCurrent") == context] for each in steps]
    yield (
        "released",
        [status("cuDevicePrimaryCtxRelease_v2", 0), status(*needs[0]), status("cuDevicePrimaryCtxRelease_v2", 0)],
    )
    nothing, x, stream, found = kernel("nothing"), empty(4, "f4"), get("cuStreamCreate", 1), []

    def elsewhere() -> list[int]:
        return [
            status(*needs[0]),
            code(launch, nothing, 1, 1),
            status("cuMemcpyDtoH_v2", OUT, x.pointer, 4),
            status("cuPointerGetAttribute", OUT, 2, x.pointer),
            status("cuStreamSynchronize", stream),
            code(launch, nothing, 1, 1, stream=stream),
        ]

    (thread := threading.Thread(target=lambda: found.extend(elsewhere()))).start()
    thread.join()
    yield "another thread", found
    for name, arguments in [("cuInit", [0]), ("cuMemAlloc_v2", [OUT, 8]), ("cuCtxGetCurrent", [OUT])]:
        if not (child := os.fork()):
            os._exit(status(name, *arguments) % 256)
        yield f"{name} after fork", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    address = c_void_p()
    yield (
        "cuGetProcAddress",
        [
            [status("cuGetProcAddress_v2", each, byref(address), 12000, 0, None), bool(address)]
            for each in (b"cuMemAlloc", b"cuNone")
        ],
    )


@group
def memory():
    x, host, page = upload(np.zeros(1024, "u1")), np.arange(2048).astype("u1"), pinned(256)
    p, h = x.pointer, host.ctypes.data
    yield (
        "allocate",
        [
            status("cuMemAlloc_v2", OUT, 0),
            status("cuMemAlloc_v2", OUT, 1 << 40),
            status("cuMemAlloc_v2", None, 8),
            p % 256,
        ],
    )
    gone = get("cuMemAlloc_v2", 8)
    yield "free", [status("cuMemFree_v2", each) for each in (0, p + 256, h, gone, gone)]
    yield (
        "copy in",
        [
            status("cuMemcpyHtoD_v2", *each)
            for each in [(p, h, 1025), (p + 1, h, 1024), (0, h, 8), (0, 0, 0), (p, 0, 8), (p, h, 1024)]
        ],
    )
    yield (
        "copy out",
        [status("cuMemcpyDtoH_v2", *each) for each in [(h, p, 1025), (h, 0, 8), (h, h, 8), (h, p + 1000, 24)]],
    )
    yield (
        "copy across",
        [status("cuMemcpyDtoD_v2", p, p + 512, size) for size in (513, 16)] + [status("cuMemcpy", p + 16, h + 99, 4)],
    )
    yield (
        "memset",
        [
            status("cuMemsetD32_v2", p + 2, 0, 1),
            status("cuMemsetD32_v2", p, 0, 257),
            status("cuMemsetD32_v2", p + 32, 0x01020304, 3),
            status("cuMemsetD16Async", p + 66, 0x506, 3, 0),
            status("cuMemsetD8_v2", p + 99, 7, 3),
        ],
    )
    yield "contents", x.download()
    pooled = get("cuMemAllocAsync", 1000, 0)
    for (name, address), attribute in product(
        {"device": p + 8, "pinned": page.ctypes.data, "pooled": pooled, "pageable": h}.items(),
        (1, 2, 3, 4, 8, 9, 11, 12),
    ):
        failure = status("cuPointerGetAttribute", byref(value := c_uint64()), attribute, address)
        relative = bool(value) if attribute == 1 else value.value - address * (attribute in (3, 4, 11))
        yield f"attribute {attribute} of {name} memory", [failure] if failure else relative
    page[:] = 1
    add(page.ctypes.data), call("cuMemcpyHtoDAsync_v2", pooled, page.ctypes.data, 16, 0), add(pooled)
    (
        call("cuMemcpyDtoHAsync_v2", page.ctypes.data + 16, pooled, 16, 0),
        call("cuMemFreeAsync", pooled, 0),
        call("cuCtxSynchronize"),
    )
    yield "pinned and pooled", page[:9].tolist()
    yield (
        "mixed frees",
        [
            status("cuMemFree_v2", get("cuMemAllocAsync", 8, 0)),
            status("cuMemFreeAsync", get("cuMemAlloc_v2", 8), 0),
            get("cuMemAllocAsync", 0, 0),
            status("cuMemFreeHost", h),
            status("cuMemFreeHost", page.ctypes.data),
        ],
    )


@group
def launches():
    nothing, x = kernel("nothing"), upload(np.zeros(4, "f4"))
    for name, text in {
        "junk": "junk",
        "bad syntax": HEADER + ".entry f() { frob; }",
        "future version": HEADER.replace("8.0", "99.0"),
        "future target": HEADER.replace("8.0", "8.8").replace("90", "100"),
        "old target": HEADER.replace("90", "50"),
        "missing function": HEADER + ".extern .func g(); .entry f() { call g; }",
    }.items():
        yield f"load {name}", code(libcuda.load, text)
    yield "missing kernel", code(kernel, "absent")
    for grid, block in [
        (0, 1),
        (1, 0),
        (1, 1025),
        (1, (32, 33)),
        (1, (1, 1, 65)),
        (1, (1, 1, 64)),
        ((1, 65536), 1),
        ((1, 65535), 1),
        (2**31, 1),
    ]:
        yield f"grid {grid}, block {block}", code(launch, nothing, grid, block)
    yield (
        "maxntid",
        [code(launch, kernel("bounded"), 1, block) for block in (128, 129)]
        + [get("cuFuncGetAttribute", 0, kernel("bounded"))],
    )
    yield "shared", [code(launch, nothing, 1, 1, shared=size) for size in (49152, 49153)]
    yield (
        "more shared",
        [status("cuFuncSetAttribute", nothing, 8, size) for size in (232449, 232448)]
        + [code(launch, nothing, 1, 1, shared=232448)],
    )
    yield "static shared", [get("cuFuncGetAttribute", attribute, kernel("softmax")) for attribute in (1, 8)]
    yield (
        "occupancy",
        [
            get("cuOccupancyMaxActiveBlocksPerMultiprocessor", nothing, *each)
            for each in [(32, 0), (100, 0), (1024, 0), (128, 40000)]
        ],
    )
    yield "cooperative", [code(launch, nothing, grid, 1024, cooperative=True) for grid in (264, 265)]
    moves = [
        f"{name}.volatile.global.b32 " + (f"r{i}, [p+{4 * i}];" if name == "ld" else f"[p+{4 * i}], r{i};")
        for name in ("ld", "st")
        for i in range(100)
    ]
    greedy = libcuda.function(
        libcuda.load(
            HEADER
            + f".entry f(.param .u64 a) {{ .reg .b32 r<100>; .reg .b64 p; ld.param.u64 p, [a]; {''.join(moves)} }}"
        ),
        "f",
    )
    yield "many registers", [code(launch, greedy, 1, block, empty(100, "i4")) for block in (512, 1024)]
    buffer, size = (c_uint64 * 3)(x.pointer, x.pointer, 0x40000000), c_uint64()
    extra, shape = (c_uint64 * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0), [1] * 6 + [0, 0]
    for size.value in (20, 24):
        yield f"extra buffer of {size.value}", status("cuLaunchKernel", kernel("add"), *shape, None, extra)
    pointers = (c_uint64 * 3)(*(ctypes.addressof(buffer) + 8 * i for i in range(3)))
    yield (
        "parameters",
        [
            status("cuLaunchKernel", *each)
            for each in [
                (kernel("add"), *shape, None, None),
                (kernel("add"), *shape, pointers, extra),
                (0, *shape, None, None),
            ]
        ],
    )
    yield "result", x.download().tolist()
    yield "unload", status("cuModuleUnload", module())


@group
def streams():
    x = upload(np.zeros(4, "f4"))
    blocking, a, b = (get("cuStreamCreate", flags) for flags in (0, 1, 1))
    start, end, untimed = (get("cuEventCreate", flags) for flags in (0, 0, 2))
    yield (
        "unrecorded",
        [
            status("cuEventQuery", start),
            status("cuEventSynchronize", start),
            status("cuStreamWaitEvent", a, start, 0),
            status("cuEventElapsedTime", OUT, start, end),
        ],
    )
    (
        add(x),
        add(x, blocking),
        add(x, 2),
        add(x, 1),
        call("cuEventRecord", start, 0),
        call("cuStreamWaitEvent", a, start, 0),
    )
    (
        add(x, a),
        call("cuEventRecord", end, a),
        call("cuEventRecord", untimed, a),
        call("cuStreamWaitEvent", 0, untimed, 0),
    )
    yield "ordered", x.download().tolist()
    yield (
        "finished",
        [
            status("cuStreamQuery", a),
            status("cuEventElapsedTime", OUT, start, end),
            status("cuEventElapsedTime", OUT, start, untimed),
        ],
    )
    call("cuStreamBeginCapture_v2", b, 0), call("cuEventRecord", start, b), call("cuStreamEndCapture", b, OUT)
    yield "an event after its capture", [status("cuEventQuery", start), status("cuStreamWaitEvent", a, start, 0)]
    yield (
        "misuse",
        [
            status("cuStreamCreate", OUT, 9),
            status("cuStreamDestroy_v2", 0),
            status("cuEventRecord", 0, 0),
            status("cuStreamBeginCapture_v2", 0, 0),
            status("cuStreamEndCapture", a, OUT),
        ],
    )
    call("cuStreamBeginCapture_v2", a, 0)
    spare = get("cuMemAllocAsync", 16, a)
    (
        call("cuMemcpyDtoDAsync_v2", spare, x.pointer, 16, a),
        call("cuEventRecord", untimed, a),
        call("cuStreamWaitEvent", b, untimed, 0),
    )
    add(spare, b), call("cuEventRecord", untimed, b), call("cuStreamWaitEvent", a, untimed, 0)
    call("cuMemcpyDtoDAsync_v2", x.pointer, spare, 16, a), call("cuMemFreeAsync", spare, a)
    yield (
        "capturing",
        [
            status("cuStreamIsCapturing", b, byref(state := c_uint64())),
            state.value,
            status("cuStreamBeginCapture_v2", a, 0),
        ],
    )
    call("cuStreamEndCapture", a, byref(graph := c_uint64()))
    executable = get("cuGraphInstantiateWithFlags", graph, 0)
    call("cuGraphDestroy", graph)
    yield "captured work has not run", x.download().tolist()
    yield (
        "replayed",
        [status("cuGraphLaunch", executable, 0) for _ in range(3)]
        + [status("cuGraphExecDestroy", executable), *x.download().tolist()],
    )
    mistakes = {
        "sync": lambda: call("cuStreamSynchronize", blocking),
        "query": lambda: call("cuStreamQuery", blocking),
        "context sync": lambda: call("cuCtxSynchronize"),
        "allocation": lambda: get("cuMemAlloc_v2", 8),
        "legacy stream": lambda: add(x),
        "outside event": lambda: call("cuStreamWaitEvent", blocking, end, 0),
        "event sync": lambda: (call("cuEventRecord", untimed, blocking), call("cuEventSynchronize", untimed)),
        "no join": lambda: (
            call("cuEventRecord", untimed, blocking),
            call("cuStreamWaitEvent", b, untimed, 0),
            add(x, b),
        ),
        "module load": lambda: libcuda.load(HEADER + ".entry f() { ret; }"),
    }
    for (name, mistake), mode in product(mistakes.items(), (0, 2)):
        call("cuStreamBeginCapture_v2", blocking := get("cuStreamCreate", 0), mode)
        b = get("cuStreamCreate", 1)
        yield (
            f"{name} in capture mode {mode}",
            [code(mistake), code(add, x, blocking), status("cuStreamEndCapture", blocking, OUT)],
        )


@group
def bindings():
    if not importlib.util.find_spec("cuda"):
        return
    from cuda.bindings import driver as d

    x = upload(np.zeros(4, "f4"))
    _, stream = d.cuStreamCreate(0)
    _, pointer = d.cuMemAlloc(16)
    given = (int(pointer), x.pointer, 3.0), (c_void_p, c_void_p, c_float)
    results = [d.cuLaunchKernel(kernel("add"), 1, 1, 1, 1, 1, 1, 0, stream, given, 0), d.cuCtxSynchronize()]
    results += [d.cuMemcpyDtoH(host := np.zeros(4, "f4"), pointer, 16), d.cuMemFree(pointer), d.cuCtxGetDevice()]
    yield "cuda-bindings", Expected([int(each[0]) for each in results] + host.tolist(), [0] * 5 + [3] * 4)


def aftermath(fault):
    x = upload(np.zeros(8, "f4"))
    yield "launch, then sync", [code(fault, x), status("cuCtxSynchronize")]
    later = [
        ("cuMemAlloc_v2", OUT, 8),
        ("cuMemcpyDtoH_v2", OUT, x.pointer, 4),
        ("cuStreamCreate", OUT, 0),
        ("cuCtxGetCurrent", OUT),
    ]
    yield "later calls", [status(*each) for each in later]
    yield (
        "a new context",
        [status("cuDevicePrimaryCtxRelease_v2", 0), status("cuDevicePrimaryCtxRetain", OUT, 0), status(*later[0])],
    )


@group
def misaligned():
    yield from aftermath(lambda x: add(x.pointer + 4))


@group
def trap():
    yield from aftermath(lambda x: launch(kernel("trap"), 1, 1))


@group
def wild_pointer():
    yield from aftermath(lambda x: add(x.pointer + (1 << 36)))
