"""`nn.Parameter`, which eager calls take as quickly as any other Tensor."""

from __future__ import annotations

import copy
from typing import Any, Self

from opscript.cuda.arrays import CudaArray
from opscript.ops.eager.tensor import CudaTensor, Tensor, wrap
from opscript.types import dtypes


class Parameter(Tensor):
    """A Tensor that a module lists among its `parameters()` when it is assigned to one. It shares the data's memory."""

    __module__ = "opscript.nn"
    requires_grad = True
    grad = None

    def __init__(self, data: object = (), requires_grad: bool = True) -> None:
        self.data = data if isinstance(data, Tensor) else Tensor(data)
        self.requires_grad_(requires_grad)

    @property
    def data(self) -> Tensor:
        plain: Tensor = wrap(self._array)
        return plain

    @data.setter
    def data(self, tensor: Tensor) -> None:
        self._become(tensor if isinstance(tensor, Tensor) else Tensor(tensor))
        if type(self) in (Parameter, CudaParameter):
            self.__class__ = CudaParameter if isinstance(self._array, CudaArray) else Parameter

    def detach(self) -> Tensor:
        return self.data

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and not dtypes.is_inexact(self.dtype):
            raise RuntimeError(f"a parameter of dtype {self.dtype} can have no gradient; pass requires_grad=False")
        self.requires_grad = requires_grad
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, False), copy.copy(vars(self))

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class CudaParameter(Parameter, CudaTensor):
    """What a Parameter becomes while its data is on a GPU."""
