"""Describing calls whose sizes are declared to vary, by the graph's own types or ahead of any call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from opscript.codegen.native.signature import ArraySpec, Spec, leaves
from opscript.ir import Graph
from opscript.jit.runtime.native.signatures import Description, History
from opscript.types import TensorType, members, sizes
from opscript.types.sizes import Size, Symbol


def open_sizes(graph: Graph, annotations: Sequence[object]) -> dict[Hashable, Hashable]:
    """The place of each size that the inputs leave open, with a name that those which are equal share.

    An annotation that is a tensor type declares sizes which the graph checks by itself.
    """
    declared = {position: each for position, each in enumerate(annotations) if isinstance(each, TensorType)}
    return {
        ((position,), dim): size or (position, dim)
        for position, value in enumerate(graph.inputs)
        for option in members(declared.get(position, value.type))
        if isinstance(option, TensorType)
        for dim, size in enumerate(option.shape or ())
        if not isinstance(size, int)
    }


class OpenDescription(Description):
    """Open sizes are symbols from the first call, and stay apart though they are equal in it."""

    def __init__(self, names: Mapping[Hashable, Hashable], arguments: Sequence[object], history: History) -> None:
        self._names, self._named = names, dict[Hashable, Size]()
        super().__init__(arguments, history)

    def _size(self, size: int, place: Hashable) -> Size:
        if place not in self._names or size < 2:
            return super()._size(size, place)
        if (key := (self._names[place], size)) not in self._named:
            self._named[key] = self._symbol(size, 2)
        return self._named[key]


class Declaration(NamedTuple):
    """What some example arguments stand for."""

    specs: Mapping[int, Spec]  # by the id of the array or list
    typical: Mapping[Symbol, int]


class PreparedDescription(Description):
    def __init__(self, declared: Declaration, is_general: bool, arguments: Sequence[object], history: History) -> None:
        self._declared = declared
        super().__init__(arguments, history)
        self.is_general, self.speculates = is_general, self.speculates and not is_general
        shapes = (leaf.shape for leaf in leaves(self.specs) if isinstance(leaf, ArraySpec))
        symbols = {symbol for shape in shapes for size in shape for symbol in sizes.symbols(size)}
        self.examples |= {symbol: size for symbol, size in declared.typical.items() if symbol in symbols}

    def describe(self, value: object, place: tuple[int, ...]) -> Spec:
        if id(value) not in self._declared.specs:
            return super().describe(value, place)
        self._leaves += 1
        return self._declared.specs[id(value)]
