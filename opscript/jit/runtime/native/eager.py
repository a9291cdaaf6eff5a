"""Native code for one kind of eager call. `ops/eager/tiers.py` decides when to ask for it."""

from __future__ import annotations

from collections.abc import Sequence

from opscript import types
from opscript.codegen.native.signature import FixedSpec, Spec
from opscript.formats.building import Builder
from opscript.ir import Exit, Graph, Kind, Value
from opscript.jit.runtime.native.signatures import Description
from opscript.jit.runtime.native.versions import Chain, Versions
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.overloads import Overloads

_INTERNED = range(-5, 257)  # CPython has one object for each, so the entry can tell them by their address


class _Description(Description):
    """Small ints are constants until they vary, as dimensions, strides and paddings would be in a script."""

    def describe(self, value: object, place: tuple[int, ...]) -> Spec:
        if type(value) is int and value in _INTERNED and not self._history.varies((place, "value"), value):
            return FixedSpec(value)
        return super().describe(value, place)


class EagerVersions(Versions):
    """Calls that fit no version go to `miss`, and those that fail to `in_numpy`. `entry` is the way in."""

    def __init__(self, overloads: Overloads, names: tuple[str, ...], miss: Function, in_numpy: Function) -> None:
        super().__init__(overloads.name, self._graph, _Description)
        self.overloads, self.names, self.entry = overloads, names, miss
        self.attach(Chain(miss, in_numpy, lambda entry: setattr(self, "entry", entry), ()))

    def _graph(self, values: Sequence[object]) -> Graph:
        graph = Graph([Value(types.type_of(value)) for value in values], name=self.overloads.name)
        _, plan = self.overloads.match_values(values, self.names)
        builder = Builder(graph)
        results = builder.follow(plan, graph.inputs)
        if len(results) != 1:
            results = builder.add(Kind.TUPLE_CONSTRUCT, results, plan.result)
        graph.close(Exit.RETURN, results)
        return graph
