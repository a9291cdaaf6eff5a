"""Native code for one kind of eager call. `ops/eager/tiers.py` decides when to ask for it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opscript import types
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.signature import FixedSpec, Spec
from opscript.formats.building import Builder
from opscript.ir import Exit, Graph, Kind, Value
from opscript.jit.runtime.native.compilation import AlwaysRaises, Obstacles, compile_native
from opscript.jit.runtime.native.dispatch import COMPILING, MAX_VERSIONS, Chain, NativeFault
from opscript.jit.runtime.native.signatures import Description, History, kind_of
from opscript.ops.core.overloads import Overloads

Function = Callable[..., Any]

_INTERNED = range(-5, 257)  # CPython has one object for each, so the entry can tell them by their address


class _Description(Description):
    """Small ints are constants until they vary, as dimensions, strides and paddings would be in a script."""

    def describe(self, value: Any, place: tuple[int, ...]) -> Spec:
        if type(value) is int and value in _INTERNED and not self._history.varies((place, "value"), value):
            return FixedSpec(value)
        return super().describe(value, place)


class Versions:
    """Calls that fit no version go to `miss`, and those that fail to `in_numpy`. `entry` is the way in."""

    def __init__(self, overloads: Overloads, names: tuple[str, ...], miss: Function, in_numpy: Function) -> None:
        self.overloads, self.names, self.entry, self.count = overloads, names, miss, 0
        self._chain = Chain(miss, in_numpy, lambda entry: setattr(self, "entry", entry), ())
        self._histories: dict[Hashable, History] = {}
        self._refused: set[Hashable] = set()

    def add(self, values: Sequence[Any]) -> bool:
        """Whether there is now something new to call. Values that are refused once are refused for good."""
        kind, known = tuple(map(kind_of, values)), self.count
        with COMPILING:
            if self.count == known < MAX_VERSIONS and kind not in self._refused:
                self._compile(kind, values)
        return self.count > known

    def _compile(self, kind: Hashable, values: Sequence[Any]) -> None:
        history = copy.deepcopy(self._histories.get(kind, History()))
        try:
            compiled = compile_native(self._graph(values), _Description(values, history))
        except AlwaysRaises:
            pass
        except (Unsupported, Obstacles):
            self._refused.add(kind)
        except Exception as error:  # a fault of ours is no reason for the call to fail
            message = f"{self.overloads.name} runs in NumPy: opscript failed to compile it ({error!r})"
            warnings.warn(message, NativeFault, stacklevel=2)
            self._refused.add(kind)
        else:
            self._histories[kind] = history
            self._chain.append(compiled)
            self.count += 1

    def _graph(self, values: Sequence[Any]) -> Graph:
        graph = Graph([Value(types.type_of(value)) for value in values], name=self.overloads.name)
        operator, plan = self.overloads.match_values(values, self.names)
        builder = Builder(graph)
        results = builder.follow(operator, plan, graph.inputs)
        if len(results) != 1:
            results = builder.add(Kind.TUPLE_CONSTRUCT, results, plan.result)
        graph.close(Exit.RETURN, results)
        return graph
