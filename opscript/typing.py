"""The types that generated stubs are written in."""

from typing import TypeAlias, TypeVar

from opscript.ops.eager.tensor import Tensor
from opscript.types import Array
from opscript.types.dtypes import DType

__all__ = ["AnyTensor", "Array", "DType", "Tensor", "TensorLike"]

TensorLike: TypeAlias = Tensor | Array
AnyTensor = TypeVar("AnyTensor", Tensor, Array)  # the results are Tensors or arrays, whichever was given
