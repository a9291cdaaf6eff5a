"""Native code for one kind of eager call. `ops/eager/tiers.py` decides when to ask for it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from opscript import types
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.signature import FixedSpec, Spec
from opscript.formats.building import Builder
from opscript.ir import Exit, Graph, Kind, Value
from opscript.jit.runtime.native.cached import compile_native
from opscript.jit.runtime.native.outcomes import Compiled
from opscript.jit.runtime.native.signatures import Description, kind_of
from opscript.jit.runtime.native.versions import Chain, Versions
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.overloads import Overloads
from opscript.types.containers import leaves

_INTERNED = range(-5, 257)  # CPython has one object for each, so the entry can tell them by their address
_MAX_RANK, _MAX_ON_GPUS = 8, 4096
_ON_GPUS: dict[Hashable, Function] = {}  # the most recently used last


class _Description(Description):
    """Small ints are constants until they vary, as dimensions, strides and paddings would be in a script."""

    def describe(self, value: object, place: tuple[int, ...]) -> Spec:
        if isinstance(value, complex) or (isinstance(value, np.ndarray) and value.dtype.kind == "c"):
            raise Unsupported("native code's complex numbers need not have the bits of NumPy's")
        if type(value) is int and value in _INTERNED and not self.history.varies((place, "value"), value):
            return FixedSpec(value)
        return super().describe(value, place)


class EagerVersions(Versions):
    """Calls that fit no version go to `miss`, and those that fail to `in_numpy`. `entry` is the way in."""

    def __init__(
        self, overloads: Overloads, names: tuple[str, ...], miss: Function, in_numpy: Function, keeps_bits: bool
    ) -> None:
        compile = _compile_without_sums if keeps_bits else compile_native
        super().__init__(overloads.name, functools.partial(_graph_of, overloads, names), _Description, compile=compile)
        self.overloads, self.entry = overloads, miss
        self.attach(Chain(miss, in_numpy, lambda entry: setattr(self, "entry", entry), ()))

    @staticmethod
    def call_on_a_gpu(overloads: Overloads, names: tuple[str, ...], values: Sequence[object], home: str) -> object:
        """Calls that differ in a small int get code of their own, since the host is no place to fall back on."""
        from opscript.jit.runtime.native.cuda import DeviceDispatcher

        small = tuple(leaf for leaf in leaves(values) if type(leaf) is int and abs(leaf) <= _MAX_RANK)
        key = overloads, names, home, small, tuple(map(types.type_of, values)), tuple(map(kind_of, values))
        found = _ON_GPUS.pop(key, None) or DeviceDispatcher(home, _graph_of(overloads, names, values))
        _ON_GPUS[key] = found
        if len(_ON_GPUS) > _MAX_ON_GPUS:
            del _ON_GPUS[next(iter(_ON_GPUS))]
        return found(*values)


def _compile_without_sums(graph: Graph, description: Description) -> Compiled:
    from opscript.jit.runtime.native import compilation

    if compilation.sums_floats(graph, description):
        raise Unsupported("native code adds floats in an order of its own")
    return compile_native(graph, description)


def _graph_of(overloads: Overloads, names: tuple[str, ...], values: Sequence[object]) -> Graph:
    graph = Graph([Value(types.type_of(value)) for value in values], name=overloads.name)
    _, plan = overloads.match_values(values, names)
    builder = Builder(graph)
    results = builder.follow(plan, graph.inputs)
    if not results:
        results = [graph.constant(None)]
    elif len(results) != 1:
        results = builder.add(Kind.TUPLE_CONSTRUCT, results, plan.result)
    graph.close(Exit.RETURN, results)
    return graph
