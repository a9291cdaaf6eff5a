"""Tracing code that uses our own Tensors. The eager API hands its calls to the current stage, which this is."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from opscript.ir import Value
from opscript.jit.frontend.assumptions import Live, Slot
from opscript.jit.tracing.recorder import Recorder
from opscript.ops.core.generated import QUIET
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import CURRENT, Stage, StagedTensor, Undecided
from opscript.ops.eager.tensor import Tensor, as_array, wrap
from opscript.types import Array, TensorType
from opscript.types.containers import arrays_in
from opscript.types.dtypes import DType


class _StandIn(StagedTensor):
    """What a traced Tensor holds in place of its array."""

    def __init__(self, recorder: OwnRecorder, source: Value | Slot, example: Array) -> None:
        self.recorder, self.source, self.example = recorder, source, example
        self.type = TensorType(example.dtype, example.shape)

    def _ask(self, name: str) -> Any:
        return self.recorder.call_named(f"tensor::get_{name}", operator.attrgetter(name), self)

    @property
    def dtype(self) -> DType:
        return cast("DType", self._ask("dtype"))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._ask("shape"))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class OwnRecorder(Recorder):
    def __init__(self, module: Live | None) -> None:
        super().__init__(module)
        self._constants: dict[int, Value] = {}

    def copy_of(self, tensor: object) -> Array:
        return as_array(tensor).copy("K")

    def follow_tensor(self, tensor: Any, value: Value) -> object:
        return wrap(_StandIn(self, value, tensor))

    def value_of(self, tensor: object) -> Value:
        if isinstance(held := _held(tensor), _StandIn):
            return self.read(held.source) if isinstance(held.source, Slot) else held.source
        if id(held) not in self._constants:
            self._constants[id(held)] = self.value(as_array(held))
        return self._constants[id(held)]

    def example_of(self, tensor: object) -> object:
        return held.example if isinstance(held := _held(tensor), _StandIn) else held

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        state = {slot.value: (slot, slot.value._array) for slot in self.slots if isinstance(slot.value, Tensor)}
        for tensor, (slot, array) in state.items():
            tensor._array = _StandIn(self, slot, array if slot.name in slot.module._parameters else array.copy("K"))
        try:
            with _staging(cast("Stage", _Listener(self))):
                yield
        except Undecided as error:
            raise self.refuse(f"code that reads {error}", "use operators on Tensors, not NumPy") from error
        finally:
            for tensor, (_, array) in state.items():
                tensor._array = array

    def deaf(self) -> contextlib.AbstractContextManager[object]:
        return _staging(None)

    def call_operator(self, operator: Operator, arguments: Sequence[object]) -> object:
        written = [arguments[write.argument] for write in operator.writes if write.condition is None]
        pairs = itertools.product(arrays_in(self.concrete(written)), self._constants.values())
        if arrays_in(written) or any(np.may_share_memory(array, value.constant) for array, value in pairs):
            raise self.refuse("a write to a tensor that no argument, module or operator gave", "clone it first")
        declared = operator.schema.arguments
        args = [each for each, argument in zip(arguments, declared) if not argument.kwarg_only]
        kwargs = {argument.name: each for each, argument in zip(arguments, declared) if argument.kwarg_only}
        overloads = get_overloads(operator.name).narrow(operator.overload_name or "default")
        run: Callable[..., object] = functools.partial(QUIET.copy().run, overloads)
        result = self.record(overloads, run, args + list(arguments[len(declared) :]), kwargs)
        return arguments[0] if operator.is_in_place and isinstance(result, Tensor) else result


class _Listener:
    def __init__(self, recorder: OwnRecorder) -> None:
        self.call = recorder.call_operator


def _held(tensor: object) -> object:
    return tensor._array if isinstance(tensor, Tensor) else tensor


@contextlib.contextmanager
def _staging(stage: Stage | None) -> Iterator[None]:
    token = CURRENT.set(stage)
    try:
        yield
    finally:
        CURRENT.reset(token)
