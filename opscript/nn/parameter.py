"""The kinds of tensor that a module tells apart when they are assigned to it."""

from __future__ import annotations

from typing import Any

from opscript.ops.eager.parameter import Parameter as Parameter
from opscript.ops.eager.tensor import Tensor


class Buffer(Tensor):
    """Assigning one to a module does what `register_buffer` does."""

    def __init__(self, data: object = (), *, persistent: bool = True) -> None:
        self._become(as_tensor(data))
        self.persistent = persistent


class UninitializedParameter(Parameter):
    """A lazy layer's parameter, until the layer knows its shape."""

    def materialize(self, values: Tensor) -> None:
        self.__class__, self.data = Parameter, values  # type: ignore[assignment]


def as_tensor(value: Any) -> Tensor:
    """A Tensor itself, or one on the memory of any other kind of tensor."""
    return value if isinstance(value, Tensor) else Tensor(value)
