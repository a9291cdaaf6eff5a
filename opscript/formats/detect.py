"""Tell a model's format from its content, and say what a file is when it is not a model."""

from __future__ import annotations

import re
from enum import Enum, auto

from opscript.errors import FormatError
from opscript.formats.archive import COPY_AGAIN, Archive

HEAD_SIZE = 64
MANIFEST = "opscript.json"

_SAVE_PROGRAM = (
    "load it into its model in torch, then save that with torch.jit.save(torch.jit.script(model), path) "
    "or torch.export.save"
)
_FORMATS = (
    "opscript loads TorchScript archives, torch.export programs, ONNX models, torch.save checkpoints, safetensors"
    " and what opscript.save writes"
)

# How a file begins -> what it is, and what to do.
_OTHER_FILES = {
    rb"\Z": ("empty", COPY_AGAIN),
    rb"(P|PK|PK\x03)\Z": ("truncated", COPY_AGAIN),
    rb"version https://git-lfs": ("a git-LFS pointer, not the model itself", "run 'git lfs pull' to fetch the model"),
    rb"\x80[\x02-\x05]": ("a Python pickle", "if you trust it, read it with pickle.load"),
    rb"(\./\./@PaxHeader|sys_info)\0": ("a tar checkpoint, from before torch 0.2", "load and save it again in torch"),
    rb".{4}PTMF": ("a PyTorch Mobile flatbuffer", "save the model with torch.jit.save"),
    rb".{4}ET\d\d": ("an ExecuTorch program", "save the exported program with torch.export.save"),
    rb"\x93NUMPY": ("a NumPy array", "read it with numpy.load"),
    rb"\x1f\x8b": ("compressed with gzip", "unpack it first"),
    rb"(?i:\s*<(!doctype|html))": ("a web page", "download the model from its raw link"),
}
# A protobuf has no magic number. ONNX's writers begin with the first field that the model sets.
_ONNX = rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42]"


class Format(Enum):
    OPSCRIPT = auto()
    TORCHSCRIPT = auto()
    EXPORTED = auto()
    CHECKPOINT = auto()
    LEGACY_CHECKPOINT = auto()
    SAFETENSORS = auto()
    ONNX = auto()


_MAGIC = {
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": Format.LEGACY_CHECKPOINT,
    rb".{4}\0{4}\{": Format.SAFETENSORS,
}


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def format_of_head(head: bytes) -> Format:
    """The format of a file that is not a zip."""
    for pattern, known in _MAGIC.items():
        if re.match(pattern, head, re.DOTALL):
            return known
    for pattern, (what, advice) in _OTHER_FILES.items():
        if re.match(pattern, head, re.DOTALL):
            raise FormatError(f"the file is {what}", help=advice)
    if not re.match(_ONNX, head):
        raise FormatError(f"the file is in no known format: it begins with {head[:16]!r}", help=_FORMATS)
    return Format.ONNX


def format_of(archive: Archive) -> Format:
    if MANIFEST in archive:
        return Format.OPSCRIPT
    if "archive_format" in archive or "serialized_exported_program.json" in archive:
        return Format.EXPORTED
    if "constants.pkl" in archive or any(name.startswith("code/") for name in archive):
        return Format.TORCHSCRIPT
    if "data.pkl" in archive:
        return Format.CHECKPOINT
    if ".data/extern_modules" in archive:
        what, advice = "a torch.package, whose code needs torch", _SAVE_PROGRAM
    elif any(name.endswith(".npy") for name in archive):
        what, advice = "a zip of NumPy arrays", "read it with numpy.load"
    else:
        what, advice = "a zip that holds no model", _FORMATS
    raise FormatError(f"the file is {what}", help=advice)
