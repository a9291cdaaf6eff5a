import platform
import sys

import on_gpu
import pytest


@pytest.fixture(autouse=True)
def gpu():
    if on_gpu.IS_SIMULATED and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the stand-in for a GPU needs x86-64 Linux")
    on_gpu.start()


@pytest.fixture
def work_of():
    """Calls a function twice, and gives the second result with what the driver was asked to do for it."""
    if not on_gpu.IS_SIMULATED:
        pytest.skip("only the stand-in counts calls")
    import libcuda

    def measure(function, *arguments):
        function(*arguments)
        before, result = libcuda.counts(), function(*arguments)
        return result, libcuda.counts() - before

    return measure
