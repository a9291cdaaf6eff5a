"""Calls of one function on another library's tensors: whose they are, and what that library has to be told."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opscript.cuda import driver
from opscript.cuda.arrays import CudaArray, tensors_in
from opscript.ir import Graph
from opscript.jit.runtime.arguments import Parameters, may_hold_tensors
from opscript.jit.runtime.devices import DeviceCalls, MakeRunner, asks_for_a_gpu
from opscript.jit.runtime.footprint import Footprint, inlined
from opscript.ops.eager import frameworks
from opscript.ops.eager.frameworks import Autograd, Framework, Result, framework_of
from opscript.types import Array

if TYPE_CHECKING:
    from opscript.jit.runtime.gradients.derivative import Derivative


class ForeignCalls:
    on_first_use: Callable[[Framework], None]  # may be set, to hear of the first call on such tensors
    differentiate: Callable[[], Derivative] | None = None  # None where the result is dropped, as by `explain`
    autograd: Autograd | None = None  # once a call has needed gradients

    def __init__(
        self, graph: Graph, signature: inspect.Signature, inlined: Graph | None, make_runner: MakeRunner
    ) -> None:
        self.parameters, self._graph, self._inlined = Parameters(graph, list(signature.parameters)), graph, inlined
        self._make_runner = make_runner
        self._defaults = [parameter.default for parameter in signature.parameters.values()]

    @functools.cached_property
    def footprint(self) -> Footprint:
        """Only calls on such tensors pay for it."""
        return Footprint(self._inlined or inlined(self._graph))

    @functools.cached_property
    def _held(self) -> list[object]:
        return list(self.parameters.reachable(*self.parameters.constants))

    @functools.cached_property
    def uses_a_gpu(self) -> bool:
        """Even in calls that pass nothing which lies there."""
        holds_tensors = driver.is_in_use() and any(isinstance(each, CudaArray) for each in self._held)
        return holds_tensors or asks_for_a_gpu(self._graph)

    @functools.cached_property
    def on_gpus(self) -> DeviceCalls:
        return DeviceCalls(self._graph, self._held, self._make_runner)

    @functools.cached_property
    def captured(self) -> list[tuple[Framework, Array | CudaArray]]:
        """The constants and defaults that lie in a library's tensors, as a global parameter does."""
        return _with_owners(tensors_in([self.footprint.constants, self._defaults])) if any(frameworks.in_use()) else []

    @functools.cached_property
    def concerns_every_call(self) -> bool:
        """Whether a library has a part even in calls that pass nothing of its own."""
        if not any(frameworks.in_use()):
            return False
        if not any(map(may_hold_tensors, self.parameters.types)):
            return self.parameters.has_tensors and bool(self.captured or self.footprint.conduct.is_random)
        holds_tensors = _with_owners(tensors_in(self.parameters.constants))
        return bool(holds_tensors and _with_owners(tensors_in(self.footprint.written_constants)))

    def framework_for(self, given: Sequence[object]) -> Framework | None:
        """That of the tensors in a call. With no tensor or array, that of anything else in it, or in the graph."""
        tensors = [value for value in given if hasattr(type(value), "__dlpack__")]
        found = next(filter(None, (framework_of(value) for value in tensors or given)), None)
        return found or (self.captured[0][0] if not tensors and self.captured else None)

    def captured_tensors(self, framework: Framework) -> list[object]:
        return [framework.owner_of(array) for owner, array in self.captured if owner is framework]

    def autograd_for(self, framework: Framework, given: Sequence[object]) -> Autograd | None:
        """None unless the library has to record this call, for its gradients."""
        tensors = [*self._own_tensors(framework, given), *self.captured_tensors(framework)]
        if not (self.differentiate and self.footprint.conduct.makes_tensors) or not framework.needing_gradients(
            tensors
        ):
            return None
        self.autograd = self.autograd or framework.autograd(self, self.differentiate())
        return self.autograd

    def _own_tensors(self, framework: Framework, given: Sequence[object]) -> list[object]:
        return [value for value in given if hasattr(type(value), "__dlpack__") and framework_of(value) is framework]

    def call(self, run: Callable[[], Result], framework: Framework | None, given: Sequence[object]) -> Result:
        tensors = [value for value in given if hasattr(type(value), "__dlpack__")]
        if framework:
            if notify := vars(self).pop("on_first_use", None):
                notify(framework)
            own = self._own_tensors(framework, given)
            read = [*own, *self.captured_tensors(framework)] if self.differentiate else []
            return framework.call(run, self.footprint.conduct, read)
        if not tensors and (seeded := next(frameworks.in_use(), None)) and self._draws_unseeded():
            return seeded.call(run, self.footprint.conduct._replace(makes_tensors=False), [])
        return run()

    def _draws_unseeded(self) -> bool:
        """A program that has never seeded opscript means the seed that it gave its own library."""
        if not self.footprint.conduct.is_random:
            return False
        from opscript.ops.core.random_stream import has_been_seeded  # numpy.random is slow to import

        return not has_been_seeded()

    def written_arrays(self, arguments: Sequence[object]) -> list[tuple[Framework, Array | CudaArray]]:
        """Those of the libraries' that a call with these converted arguments may write to."""
        footprint = self.footprint
        if not (footprint.written_inputs or footprint.written_constants):
            return []
        held = self.parameters.reachable(*(arguments[index] for index in footprint.written_inputs))
        return _with_owners(
            [
                *(part for part in held if isinstance(part, np.ndarray | CudaArray)),
                *tensors_in(footprint.written_constants),
            ]
        )


def _with_owners(arrays: Iterable[Array | CudaArray]) -> list[tuple[Framework, Array | CudaArray]]:
    in_use = list(frameworks.in_use())
    return [(each, array) for array in arrays for each in in_use if each.owner_of(array) is not None]
