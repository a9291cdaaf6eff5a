"""TorchScript has an int wherever we have a dtype, a layout or a memory format."""

from collections.abc import Callable

from opscript.ops.builtin.python.declaring import declare
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.rules import known
from opscript.types import dtypes
from opscript.types.dtypes import DType

_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")


def code_of_dtype(dtype: DType) -> int:
    return dtypes.SPELLINGS[dtype.name][1]


@composite("prim::dtype(Tensor a) -> int")
def dtype(x: Tensor) -> int:
    return code_of_dtype(x.dtype)


def _declare_decoder(name: str, type_: str, decode: Callable[[int], object]) -> None:
    @composite(f"torchscript::{name}(int code) -> {type_}", f"torchscript::{name}.optional(int? code) -> {type_}?")
    def run(code: int | None) -> object:
        try:
            return None if code is None else decode(known(code))
        except (ValueError, LookupError):
            raise RuntimeError(f"opscript has no {type_} with the number {code}") from None


declare("torchscript::code_of_dtype", code_of_dtype, default="(ScalarType dtype) -> int")
_declare_decoder("dtype_of_code", "ScalarType", dtypes.from_code)
_declare_decoder("layout_of_code", "Layout", {0: "strided"}.__getitem__)
_declare_decoder("memory_format_of_code", "MemoryFormat", dict(enumerate(_MEMORY_FORMATS)).__getitem__)
