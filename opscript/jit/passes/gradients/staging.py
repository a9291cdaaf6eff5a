"""Running a rule on values of a graph, so that it adds nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from opscript.ir import Block, Graph, Value
from opscript.ir.editing import replace_uses
from opscript.jit.passes.specialize import stage_of
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import is_constant
from opscript.ops.core.staged import CURRENT, Staged, staged_size
from opscript.types import INT, TensorType, Type, sizes
from opscript.types.containers import leaves, map_leaves
from opscript.types.sizes import Size, Symbol


class LocalSizes:
    """A symbol for each formula, so that a rule can read any size from the operand that has it."""

    def __init__(self) -> None:
        self._symbols: dict[object, Size] = {}
        self._formulas: dict[Symbol, Size] = {}

    def size(self, size: Size | None, least: float = 0) -> Size:
        if isinstance(size, int):
            return size
        key = object() if size is None else size
        if key not in self._symbols:
            low = least if size is None else max(least, sizes.bounds(size)[0])
            found = self._symbols[key] = sizes.symbol(f"t{len(self._symbols)}", low)
            if size is not None and (symbol := sizes.as_symbol(found)):
                self._formulas[symbol] = size
        return self._symbols[key]

    def type(self, type_: Type) -> Type:
        if not isinstance(type_, TensorType):
            return type_
        return TensorType(type_.dtype, type_.shape and tuple(map(self.size, type_.shape)))

    def restored(self, type_: Type) -> Type:
        def formula(size: Size | None) -> Size | None:
            is_known = size is not None and sizes.symbols(size) <= self._formulas.keys()
            return sizes.substitute(size, self._formulas) if is_known and size is not None else None

        if not isinstance(type_, TensorType):
            return type_
        return TensorType(type_.dtype, type_.shape and tuple(map(formula, type_.shape)))


class Stager:
    def __init__(self, graph: Graph, formulas: Mapping[Value, Size]) -> None:
        """`formulas` are those of the graph's ints."""
        self._formulas = formulas
        self._start = Residual(graph.name, Mode.INFER)
        self.invariant = functools.cache(self._invariant)
        for value in graph.inputs:
            self._start.scopes.homes[value] = self._start.graph
            if isinstance(value.type, TensorType) or value in formulas:
                self._start.lift(value, formulas.get(value))

    @property
    def prologue(self) -> Block:
        """What computes the invariant sizes. It belongs at the start of the graph."""
        return self._start.graph

    def _invariant(self, size: Size | None) -> Value | None:
        """A size that follows from the graph's inputs, and so is the same wherever it is read."""
        if size is None or not sizes.symbols(size) <= self._start.scopes.definitions.keys():
            return None
        return self._start.materialize(staged_size(size))

    def invariant_shape(self, type_: Type) -> list[Value] | None:
        if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
            return None
        shape = [found for size in type_.shape if (found := self.invariant(size))]
        return shape if len(shape) == len(type_.shape) else None

    def formula(self, value: Value) -> Size | None:
        found = value.constant if value.is_constant else self._formulas.get(value, self._start.formulas.get(value))
        return found if value.type is INT else None

    def run(self, block: Block, function: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        """Call a function of operators, whose arguments and result hold values of the graph in place of tensors."""
        residual, local = Residual("rule", Mode.INFER), LocalSizes()
        given: dict[Value, Value] = {}

        @functools.cache
        def stand_in(value: Value) -> object:
            if value.is_constant and is_constant(value.constant):
                return value.constant
            given[parameter := residual.parameter(local.type(value.type))] = value
            return residual.lift(parameter, local.size(self.formula(value), -math.inf) if value.type is INT else None)

        for leaf in leaves(arguments):  # tensors first, whose sizes are known not to be negative
            if isinstance(leaf, Value) and isinstance(leaf.type, TensorType):
                stand_in(leaf)
        staged = map_leaves(lambda leaf: stand_in(leaf) if isinstance(leaf, Value) else leaf, arguments)
        token = CURRENT.set(stage_of(residual))
        try:
            result = function(*staged, **keywords)
        finally:
            CURRENT.reset(token)
        result = map_leaves(lambda leaf: residual.materialize(leaf) if isinstance(leaf, Staged) else leaf, result)
        made = residual.graph
        made.results = [leaf for leaf in leaves(result) if leaf is not None]
        residual.remove_unused()
        replace_uses(made, given)
        for node in made.nodes():
            for value in node.outputs:
                value.type = local.restored(value.type)
        block.body += made.body
        return map_leaves(lambda leaf: given.get(leaf, leaf), result)
