"""For tests on a GPU: the stand-in in `gpusim/`, or with OPSCRIPT_TEST_GPU=1 the machine's own."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import opscript
from opscript.codegen.native.cuda import device
from opscript.cuda import arrays, driver
from opscript.ops.eager.tensor import unwrap, wrap
from opscript.types.containers import map_leaves

IS_SIMULATED = not os.environ.get("OPSCRIPT_TEST_GPU")
sys.path.append(str(Path(__file__).with_name("gpusim")))


@functools.cache
def start():
    """The loader gives whoever asks for a library by name the one that is loaded already."""
    if IS_SIMULATED:
        import stand_in

        for name in stand_in.LIBRARIES:
            ctypes.CDLL(str(stand_in.built() / name), ctypes.RTLD_GLOBAL)


def up(value):
    """Each array as a Tensor on the GPU, with the very same strides."""
    start()
    stream = driver.gpu_at(0).default_stream
    return map_leaves(lambda x: wrap(arrays.upload_as_it_lies(x, stream)) if isinstance(x, np.ndarray) else x, value)


def down(value):
    def fetched(leaf):
        assert not isinstance(leaf, np.ndarray) and getattr(leaf, "is_cuda", True), "it is on the host"
        return leaf.numpy(force=True) if isinstance(leaf, opscript.Tensor) else leaf

    return map_leaves(fetched, value)


def moved(value, to):
    """The arrays or Tensors of a value as arrays on another device, sharing memory as they did."""
    start()
    value = unwrap(value, [])
    copies = arrays.all_to_device(arrays.tensors_in(value), to)
    return map_leaves(lambda leaf: copies.get(id(leaf), leaf), value)


@contextlib.contextmanager
def small_machine():
    """Let small inputs take the paths that are meant for large ones."""
    small = {"launch": 64, "many_columns": 64, "cached": 256, "shortest_chunk": 4, "long_row": 128, "sorted_tile": 16}
    small |= {"serial_scatter": 4, "large_product": 256, "threads_per_multiprocessor": 128}
    usual = device.target_of

    def target_of(gpu):
        return (found := usual(gpu))._replace(multiprocessors=8, tuning=found.tuning._replace(**small))

    with mock.patch.object(device, "target_of", target_of):
        yield
