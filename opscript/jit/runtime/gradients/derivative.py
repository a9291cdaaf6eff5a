"""The gradient of a graph, and its vector-Jacobian product, for a call on arrays or on staged values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opscript.ir import Graph
from opscript.jit.passes.gradients import Differentiated, Inputs
from opscript.jit.passes.gradients.staging import LocalSizes
from opscript.jit.passes.scripted_kernels import call_scripted_kernels
from opscript.jit.passes.specialize import Fixed
from opscript.jit.passes.specialize.values import is_constant
from opscript.jit.runtime.footprint import Footprint
from opscript.jit.runtime.gradients.custom import with_custom_backwards
from opscript.jit.runtime.gradients.numpy_code import refusing_floats, with_rows_listed
from opscript.jit.runtime.gradients.plans import Plan, Plans
from opscript.jit.runtime.gradients.recording import GraphTape
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.accumulation import cast
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import CURRENT, Staged, StagedNumber, StagedTensor, Undecided, is_tensor
from opscript.ops.derivatives.rules import zeros
from opscript.ops.derivatives.tape import Tape
from opscript.ops.eager.frameworks import framework_of
from opscript.ops.eager.tensor import Tensor, as_array, wrap
from opscript.types import Array, dtypes
from opscript.types.containers import Outline, arrays_in, flatten, map_arrays

# The cotangent of each leaf of the result, or None -> the gradient of each active leaf of the arguments, or None
Pullback = Callable[[Sequence[Any]], Sequence[Any]]


class _Call:
    """Arguments, taken apart. Those at `argnums` are active."""

    def __init__(self, name: str, arguments: Sequence[object], argnums: Sequence[int]) -> None:
        self.outline, leaves = flatten(tuple(arguments))
        self.leaves: list[Any] = [np.asarray(leaf) if isinstance(leaf, np.generic) else leaf for leaf in leaves]
        starts = list(itertools.accumulate((item.count() for item in self.outline.items), initial=0))
        self.wanted = Outline(tuple, tuple(self.outline.items[at] for at in argnums))
        self.active = [position for at in argnums for position in range(starts[at], starts[at + 1])]
        for leaf in map(self.leaves.__getitem__, self.active):
            if isinstance(leaf, Staged) and not isinstance(leaf, StagedTensor):
                raise Undecided(f"a value of type {leaf.type}")
            if not is_tensor(leaf) or not dtypes.is_inexact(leaf.dtype):
                what = f"a tensor of dtype {leaf.dtype}" if is_tensor(leaf) else f"a {type(leaf).__name__}"
                raise TypeError(f"{name}: only floating-point and complex tensors have gradients, not {what}")

    def gradients(self, found: Iterable[object]) -> object:
        """In the containers that the arguments came in."""
        pairs = zip(found, self.active)
        return self.wanted.build(zeros(self.leaves[at]) if each is None else each for each, at in pairs)


class Derivative:
    def __init__(self, graph: Graph, compile: Callable[[Graph], Function], uses_tape: bool = False) -> None:
        self.name, self._graph, self._compile, self.uses_tape = graph.name, graph, compile, uses_tape

    def __repr__(self) -> str:
        return f"<derivative of {self.name}>"

    @functools.cached_property
    def plans(self) -> Plans:
        graph = call_scripted_kernels(self._graph, keep=lambda operator: operator.derivative is not None)
        return Plans(refusing_floats(with_custom_backwards(graph)), self._compile)

    @functools.cached_property
    def graph_for_tape(self) -> Graph:
        return with_rows_listed(self.plans.graph)

    def gradient(self, arguments: Sequence[object], argnums: Sequence[int], has_aux: bool) -> tuple[object, object]:
        call, stage = _Call(self.name, arguments, argnums), CURRENT.get()
        if stage is not None and not isinstance(stage, Tape):
            return self._staged(call, stage, has_aux)
        if stage is None and (plan := self._plan(call, [0], True)):
            return self._joint(
                call, plan.graphs, lambda *inputs: as_results(plan.forward(*inputs), plan.graphs.forward), has_aux
            )
        result, pull = self.on_tape(call.outline, call.leaves, call.active)
        outline, outputs = flatten(result)
        return result, call.gradients(pull([self._seed(outline, outputs[:1], has_aux)]))

    def _plan(self, call: _Call, seeds: Sequence[int] | None, joint: bool) -> Plan | None:
        """None if the call needs a tape, which also sees a write that reaches another argument."""
        if self.uses_tape or not (plan := self.plans.choose(call.outline, call.leaves, call.active, seeds, joint)):
            return None
        others = [(at, leaf) for at, leaf in enumerate(call.leaves) if isinstance(leaf, np.ndarray)]
        pairs = itertools.product(plan.written, others)
        overlaps = any(
            written != at and np.may_share_memory(call.leaves[written], leaf) for written, (at, leaf) in pairs
        )
        return None if overlaps else plan

    def _staged(self, call: _Call, stage: Any, has_aux: bool) -> tuple[object, object]:
        """The derivative takes the place of the call, in the graph that is being specialised."""
        if not all(isinstance(leaf, StagedTensor | StagedNumber) or is_constant(leaf) for leaf in call.leaves):
            raise Undecided("an argument that is not made of tensors and numbers")
        local = LocalSizes()
        specs = [local.type(leaf.type) if isinstance(leaf, Staged) else Fixed(leaf) for leaf in call.leaves]
        if (graphs := self.plans.attempt(Inputs(call.outline, specs, call.active), [0], True)) is None:
            raise Undecided(self.plans.obstacle)
        if sum(map(is_tensor, call.leaves)) > 1 and Footprint(graphs.forward).written_inputs:
            raise Undecided("a write to an argument that may share memory with another")
        try:
            return self._joint(call, graphs, lambda *inputs: stage.inline(graphs.forward, inputs), has_aux)
        except TypeError:  # the call itself says what is wrong
            raise Undecided("a result that is not one number") from None

    def _joint(self, call: _Call, graphs: Differentiated, run: Function, has_aux: bool) -> tuple[object, object]:
        seed = self._seed(graphs.result, graphs.output_types[:1], has_aux)
        results: Any = run(*call.leaves, *[seed] * len(graphs.seeded))
        gradients = dict(zip(graphs.reached, results[len(graphs.output_types) :]))
        return graphs.result.build(results), call.gradients(map(gradients.get, call.active))

    def _seed(self, result: Outline, first: Sequence[object], has_aux: bool) -> object:
        loss = self._main(result, has_aux)
        shape, dtype = (getattr(first[0], name, None) if loss.cls is None else None for name in ("shape", "dtype"))
        if shape != () or dtype is None or not dtypes.is_floating(dtype):
            found = "no tensor" if shape is None else f"one of dtype {dtype} and shape {list(shape)}"
            raise TypeError(f"{self.name} must return a real tensor of rank 0 to have a gradient, but returns {found}")
        return aten.full([], 1, dtype=dtype)

    def _main(self, result: Outline, has_aux: bool) -> Outline:
        if has_aux and (len(result.items) != 2 or result.cls in (list, dict)):
            raise TypeError(f"with has_aux, {self.name} must return a pair")
        return result.items[0] if has_aux else result

    def vjp(self, arguments: Sequence[object], argnums: Sequence[int], has_aux: bool) -> tuple[object, Function]:
        if (stage := CURRENT.get()) is not None and not isinstance(stage, Tape):
            raise Undecided("a function that is made at run time")
        call = _Call(self.name, arguments, argnums)
        found = None if stage else self._planned(call, has_aux)
        result, pull = found or self.on_tape(call.outline, call.leaves, call.active)
        outline, outputs = flatten(result)
        main = self._main(outline, has_aux)

        def pull_back(cotangent: object) -> object:
            given = flatten(cotangent)[1]
            if len(given) != main.count():
                raise TypeError(
                    f"{self.name} returns {main.count()} values, so it takes as many cotangents, not {len(given)}"
                )
            with np.errstate(all="ignore"):
                return _like(given, call.gradients(pull(list(map(self._cotangent, given, outputs)))))

        return result, pull_back

    def _cotangent(self, given: object, output: object) -> Array | None:
        if not isinstance(output, np.ndarray | np.generic) or not dtypes.is_inexact(output.dtype):
            return None
        array = np.asarray(given) if isinstance(given, np.ndarray | np.generic | float) else as_array(given)
        if array.shape != output.shape:
            raise RuntimeError(
                f"a cotangent of shape {list(array.shape)} does not fit a result of shape {list(output.shape)}"
            )
        return cast(array, output.dtype)

    def _planned(self, call: _Call, has_aux: bool) -> tuple[object, Pullback] | None:
        if (plan := self._plan(call, None, False)) is None:
            return None
        seeds = list(range(self._main(plan.graphs.result, has_aux).count()))
        if seeds != plan.graphs.seeded and (plan := self._plan(call, seeds, False)) is None:
            return None
        graphs = plan.graphs
        values = [*call.leaves, *(results := as_results(plan.forward(*call.leaves), graphs.forward))]
        outputs, shown = results[: len(graphs.output_types)], len(call.leaves) + len(graphs.output_types)
        # An array has no version counter, and the caller may write to the ones that it has.
        saved = [map_arrays(np.copy, values[at]) if at < shown else values[at] for at in graphs.saved]

        def pull(cotangents: Sequence[object]) -> list[object]:
            assert graphs.backward is not None
            given = map(cotangents.__getitem__, graphs.seeded)
            gradients = dict(zip(graphs.reached, as_results(plan.backward(*saved, *given), graphs.backward)))
            return list(map(gradients.get, call.active))

        return graphs.result.build(outputs), pull

    def on_tape(self, outline: Outline, leaves: Sequence[Any], active: Sequence[int]) -> tuple[object, Pullback]:
        leaves = [
            aten.alias(leaf) if at in active else leaf for at, leaf in enumerate(leaves)
        ]  # one may be passed twice
        tape = GraphTape(inputs := [leaves[at] for at in active])
        result = tape.run(self.graph_for_tape, outline.build(leaves))
        tape.protect(arrays_in([leaves, result]))
        outputs = flatten(result)[1]
        return result, lambda cotangents: tape.gradients(outputs, cotangents, inputs)


def as_results(returned: Any, graph: Graph) -> Sequence[Any]:
    """A function gives its graph's only result as it is."""
    return (returned,) if len(graph.results) == 1 else returned or ()


def _like(given: Sequence[object], gradients: object) -> object:
    """Tensors of the kind that was passed."""
    if framework := next(filter(None, map(framework_of, given)), None):
        return map_arrays(framework.wrapper(), gradients)
    return wrap(gradients) if any(isinstance(each, Tensor) for each in given) else gradients
