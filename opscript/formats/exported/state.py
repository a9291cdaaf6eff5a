"""An exported program's weights and constants, and the numbering of its enums."""

from __future__ import annotations

from typing import Any

import numpy as np

from opscript.errors import FormatError
from opscript.formats.archive import Archive, damaged
from opscript.formats.pickles import read_pickle
from opscript.formats.tensors import TorchTensors, sparse
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}

_STRIDED = 7
_FLOAT8 = range(29, 34)
# The codes are one more than TorchScript's, but for these.
_OTHER_CODES = {13: 15, 34: 28, 35: 29}


def dtype_of(code: int) -> DType:
    if code in _FLOAT8:
        raise FormatError("the model is quantized to 8-bit floats", help="load the model that it was made from")
    try:
        return dtypes.from_code(_OTHER_CODES.get(code, code - 1))
    except ValueError:
        raise FormatError(f"the model uses a dtype that opscript does not have (number {code})") from None


def layout_of(code: int) -> str:
    if code != _STRIDED:
        raise sparse()
    return "strided"


def read_state(archive: Archive, model: str) -> dict[str, Array]:
    """Every parameter, buffer and constant, by its dotted name."""
    state: dict[str, Array] = {}
    for kind, oldest in (("weights", "serialized_state_dict.pt"), ("constants", "serialized_constants.pt")):
        if (config := f"data/{kind}/{model}_{kind}_config.json") in archive:
            entries = archive.json(config)["config"]
            state |= {name: _raw_tensor(archive, f"data/{kind}/", name, entry) for name, entry in entries.items()}
        for checkpoint in (f"data/{kind}/{model}.pt", oldest):  # earlier releases of torch pickle them
            if checkpoint in archive:
                state |= read_pickle(archive.nested(checkpoint), "data")
    if not all(isinstance(tensor, np.ndarray) for tensor in state.values()):
        raise damaged("its state holds something other than tensors")
    return state


def _raw_tensor(archive: Archive, folder: str, name: str, entry: dict[str, Any]) -> Array:
    meta = entry["tensor_meta"]
    if meta:
        layout_of(meta["layout"])
    if entry["use_pickle"]:
        raise FormatError(
            f"'{name}' is a pickled tensor subclass or custom object, as in a quantized model",
            help="export a model whose weights are plain tensors",
        )
    shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    offset = meta["storage_offset"]["as_int"]
    return TorchTensors(archive).view(folder + entry["path_name"], dtype_of(meta["dtype"]), offset, shape, strides)
