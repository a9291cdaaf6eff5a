"""Writing a checkpoint that `torch.load` opens too."""

from __future__ import annotations

import math
import pickle
import sys
import zipfile
from typing import IO

import numpy as np

from opscript.cuda.arrays import CudaArray, to_device
from opscript.ops.core.devices import CPU
from opscript.ops.eager.tensor import as_operand
from opscript.types import Array, dtypes
from opscript.types.containers import leaves


def write_checkpoint(contents: object, stream: IO[bytes]) -> None:
    """Tensors, numbers and strings in dicts, lists and tuples, as `torch.save` writes them."""
    storages: dict[int, tuple[str, Array, object]] = {}  # each with its operand, whose id must stay its own

    def call(function: str, *arguments: object) -> bytes:
        return _named(function) + pickled(arguments) + pickle.REDUCE

    def tensor(operand: Array | CudaArray) -> bytes:
        if id(operand) not in storages:  # so that tied weights stay tied
            storages[id(operand)] = str(len(storages)), np.asarray(to_device(operand, CPU), order="C"), operand
        key, array, _ = storages[id(operand)]
        if array.dtype.name not in dtypes.SPELLINGS or not array.dtype.isnative:
            raise TypeError(f"a checkpoint cannot hold a tensor of dtype {array.dtype}")
        storage = (
            pickled(("storage", _named("torch.storage.UntypedStorage"), key, CPU, array.nbytes)) + pickle.BINPERSID
        )
        strides = tuple(math.prod(array.shape[dim + 1 :]) for dim in range(array.ndim))
        rest = False, call("collections.OrderedDict"), _named(f"torch.{array.dtype.name}")
        return call("torch._utils._rebuild_tensor_v3", storage, 0, array.shape, strides, *rest)

    def pickled(value: object) -> bytes:
        """Python's own pickler would have to import torch to name its functions. Bytes are pickled already."""
        match value:
            case bytes():
                return value
            case None | int() | float() | str():
                return pickle.dumps(value, 2)[2:-1]
            case tuple():
                return pickle.MARK + b"".join(map(pickled, value)) + pickle.TUPLE
            case list():
                return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(pickled, value)) + pickle.APPENDS
            case dict():
                items = (
                    pickle.MARK + b"".join(pickled(each) for pair in value.items() for each in pair) + pickle.SETITEMS
                )
                if type(value) is dict:
                    return pickle.EMPTY_DICT + items
                versions = pickled({"_metadata": getattr(value, "_metadata", {})}) + pickle.BUILD
                return call("collections.OrderedDict") + items + versions
        return tensor(as_operand(value))

    for leaf in leaves(contents):
        if type(leaf) not in (bool, int, float, str, type(None)) and not hasattr(type(leaf), "__dlpack__"):
            raise TypeError(f"a checkpoint holds tensors, numbers and strings, not a {type(leaf).__name__}")
    data = pickle.PROTO + b"\x02" + pickled(contents) + pickle.STOP
    with zipfile.ZipFile(stream, "w") as archive:
        for name, member in (("data.pkl", data), ("byteorder", sys.byteorder), ("version", "3\n")):
            archive.writestr(f"archive/{name}", member)
        for key, array, _ in storages.values():
            archive.writestr(f"archive/data/{key}", array.reshape(-1).view(np.uint8).data)


def _named(name: str) -> bytes:
    return pickle.GLOBAL + "{0}\n{2}\n".format(*name.rpartition(".")).encode()
