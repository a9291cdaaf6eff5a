"""Inferring the devices of tensors. A graph that names none gets none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from attrs import evolve

from opscript.ir import Graph
from opscript.jit.passes.specialize.values import Known
from opscript.ops.core.devices import CPU, Placement, placed
from opscript.ops.core.staged import Staged
from opscript.types import ArrayType, TensorType, TupleType, Type
from opscript.types.containers import leaves


def _named_by(type_: Type) -> set[str]:
    own = {type_.device} if isinstance(type_, TensorType) and type_.device else set()
    return own.union(*map(_named_by, type_.children))


def devices_in(arguments: Sequence[Known]) -> set[str]:
    return set().union(*(_named_by(leaf.type) for leaf in leaves(arguments) if isinstance(leaf, Staged)))


class Devices:
    """An operator runs on the GPU of its tensors, if any is on one. With no tensors, it goes by the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._calls: list[tuple[str | None, Placement]] = []

    @functools.cached_property
    def _home(self) -> str | None:
        return max(set().union(*(_named_by(value.type) for value in self._graph.inputs)), default=None)

    @contextlib.contextmanager
    def staging(self, arguments: Sequence[Known], is_kept: bool) -> Iterator[None]:
        """Only an operator that stays in the graph can move its results."""
        device = max(devices_in(arguments), default=self._calls[-1][0] if self._calls else self._home)
        with placed(device or CPU, may_move=is_kept) as placement:
            self._calls.append((device, placement))
            try:
                yield
            finally:
                self._calls.pop()

    def placed(self, result: Type) -> Type:
        """The type of a result of the operator that is being staged."""
        if isinstance(result, TupleType):
            return result.map(self.placed)
        if not self._calls or not isinstance(result, TensorType) or isinstance(result, ArrayType):
            return result
        device, placement = self._calls[-1]
        is_moved = placement.requested not in (None, placement.device)
        device = placement.requested if is_moved else result.device or device
        return result if device == result.device else evolve(result, device=device)
