"""Bugs that hardware may let pass, and the stand-in must not. These groups do not run on hardware."""

import ctypes
import os
import shutil
import signal

import libcuda
import numpy as np
from arrays import empty, upload
from cases.calls import HEADER, add, code, pinned
from cases.common import GROUPS, Expected, group, kernel
from libcuda import call, get, launch, library, status


def says(words: str) -> bool:
    library.gpusimMessage.restype = ctypes.c_char_p
    return words in library.gpusimMessage().decode()


@group
def strict_ordering():
    yield "fresh memory", Expected(np.isnan(empty(4, "f4").download()).all())
    x, page, side = upload(np.zeros(4, "f4")), pinned(4), get("cuStreamCreate", 1)
    call("cuCtxSynchronize"), add(x, side)
    yield "no wait between streams", Expected(x.download()[0], 0)
    call("cuMemcpyDtoHAsync_v2", page.ctypes.data, x.pointer, 16, side)
    yield "no sync", Expected(np.isnan(page).all())
    yield "polling", Expected([status("cuStreamQuery", side), status("cuStreamQuery", side), page[0]], [600, 0, 1])
    before = libcuda.counts()
    add(x), x.download()
    yield "counts", Expected(libcuda.counts() - before, {"launches": 1, "downloads": 1, "syncs": 2})
    winners = set()
    for seed in range(4):
        library.gpusimSeed(seed)
        launch(kernel("all_write"), 2, 64, x, 0)
        winners.add(int(x.download().view("i4")[0]))
    yield "the order of threads varies with the seed", Expected(len(winners) > 1)
    if not (child := os.fork()):
        os._exit(ctypes.c_uint8.from_address(x.pointer).value)
    yield "the host reads device memory", Expected(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), -signal.SIGSEGV)
    found = code(libcuda.load, HEADER + ".entry f() { pmevent 1; }")
    yield "unknown instruction", Expected([found, says("PTX line 4"), says("instructions.py")], [801, True, True])
    large = HEADER + ".entry f() { .shared .b8 s[50000]; st.volatile.shared.u8 [s+49999], 0; }"
    if shutil.which("ptxas"):  # an H100's driver runs this
        yield "over 48 KiB of static shared memory", Expected(code(libcuda.load, large), 218)


def freed() -> int:
    call("cuMemFreeAsync", pointer := get("cuMemAllocAsync", 16, 0), 0)
    return pointer


def faults(name: str, bug, error: int, words: str) -> None:
    def check():
        libcuda.start()
        yield words, Expected([code(lambda: (bug(), call("cuCtxSynchronize"))), says(words)], [error, True])

    GROUPS[f"strict_{name}"] = check


faults("overrun", lambda: add(empty(3, "f4")), 700, "16 bytes at offset 0 of an allocation of 12")
faults("freed", lambda: add(freed()), 700, "in no live device allocation")
faults("host_pointer", lambda: add(np.zeros(4).ctypes.data), 700, "kernel add, PTX line")
faults(
    "shared", lambda: launch(kernel("scan"), 1, 9, empty(9, "i4"), 1, shared=32), 700, "offset 32 of a shared variable"
)
faults(
    "local",
    lambda: launch(kernel("spaces"), 1, 64, 63, (ctypes.c_int64 * 4)(0, pinned(256).ctypes.data)),
    700,
    "kernel spaces",
)
faults("barrier", lambda: launch(kernel("divergent"), 1, 64, 40), 719, "divergent barrier")
faults(
    "spin",
    lambda: launch(kernel("grid_barrier"), 2, 1, *(upload(np.zeros(2, "i4")) for _ in "abc")),
    702,
    "endless wait",
)
faults("shared_race", lambda: launch(kernel("scan"), 1, 64, empty(64, "i4"), 0, shared=256), 719, "of the same block")
faults("lost_update", lambda: launch(kernel("all_write"), 2, 1, empty(1, "i4"), 1), 719, "of another block")
