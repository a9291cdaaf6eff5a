"""Reverse-mode differentiation, from graph to graph.

Every step raises `Undecided` for a program that it cannot follow from types alone. Such a call is differentiated on
a tape, by the same rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.errors import GradientError, VerifyError
from opscript.ir import Graph, Value
from opscript.ir.collector import collector_paused
from opscript.jit.passes.gradients.activity import Activity
from opscript.jit.passes.gradients.preparing import Inputs, prepare
from opscript.jit.passes.gradients.reversing import Reverser
from opscript.jit.passes.gradients.saving import Saver
from opscript.jit.passes.gradients.tidying import tidy
from opscript.jit.passes.specialize.checks import REFUSALS
from opscript.ops.core.staged import Undecided
from opscript.types import Type
from opscript.types.containers import Outline

__all__ = ["Differentiated", "Inputs", "differentiate"]


class Differentiated(NamedTuple):
    """The *outputs* are the leaves of the function's result, then the inputs that it leaves with a new history."""

    forward: Graph  # inputs -> outputs, then what else is saved. If there is no `backward`, see `differentiate`
    backward: Graph | None  # the saved values, then a cotangent for each seeded output -> gradients
    result: Outline
    output_types: list[Type]
    overwritten: list[int]  # which inputs the last outputs are
    differentiable: list[int]  # the outputs that depend on an active input, each once
    seeded: list[int]  # those of them that take a cotangent
    saved: list[int]  # positions among the inputs and the results of `forward`, counted together
    reached: list[int]  # the inputs that get a gradient


@collector_paused()
def differentiate(
    graph: Graph, inputs: Inputs, seeds: Sequence[int] | None = None, joint: bool = False
) -> Differentiated:
    """Differentiate the outputs at the positions in `seeds`, or all of them, with respect to the active inputs.

    If it is `joint`, there is one graph, from the inputs and the cotangents to the outputs and the gradients.
    """
    try:
        return _differentiate(graph, inputs, seeds, joint)
    except (VerifyError, GradientError, *REFUSALS) as error:  # the tape says so, if the call gets there
        raise Undecided(f"a step that fails: {getattr(error, 'message', error)}") from None


def _differentiate(graph: Graph, inputs: Inputs, seeds: Sequence[int] | None, joint: bool) -> Differentiated:
    prepared = prepare(graph, inputs)
    forward = prepared.graph
    activity = Activity(forward, [forward.inputs[position] for position in inputs.active])
    overwritten = [position for position, value in enumerate(forward.inputs) if activity.is_overwritten(value)]
    forward.results += [forward.inputs[position] for position in overwritten]
    outputs = list(forward.outputs)
    differentiable = [
        position
        for position, value in enumerate(outputs)
        if activity.is_active(value) and value not in outputs[:position]
    ]
    seeded = (
        differentiable if seeds is None else [position for position in seeds if activity.is_active(outputs[position])]
    )
    activity.narrow_to([outputs[position] for position in seeded])

    cotangents = [Value(outputs[position].type, "cotangent") for position in seeded]
    reverser = Reverser(prepared, activity)
    backward, reached = reverser.reverse_graph([outputs[position] for position in seeded], cotangents)
    saved = Saver(prepared, activity, reverser.frames).connect(joint)
    output_types, positions = [value.type for value in outputs], []
    if joint:
        forward.parameters += cotangents
        forward.body += backward.body
        forward.results += backward.results
    else:
        forward.results += [value for value in saved if value not in forward.inputs and value not in outputs]
        positions = list(map([*forward.inputs, *forward.outputs].index, saved))
        backward.parameters = [*saved.values(), *cotangents]
        tidy(backward)
    tidy(forward)
    return Differentiated(
        forward,
        None if joint else backward,
        prepared.result,
        output_types,
        overwritten,
        differentiable,
        seeded,
        positions,
        reached,
    )
