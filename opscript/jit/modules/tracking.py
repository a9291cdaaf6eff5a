"""The tie between a function and the loaded models that it calls."""

import sys

from opscript.ir import Kind
from opscript.jit.runtime.function import ScriptFunction


def is_loaded_module(value: object) -> bool:
    return hasattr(type(value), "__frozen_attributes__")


def track_loaded_models(function: ScriptFunction) -> None:
    """Tell each loaded model that a function calls, so that changing the model drops the function's code too."""
    if "opscript.jit.modules.freezing" not in sys.modules:  # no model exists
        return
    constants = (
        node.output for graph in function.graph.callees() for node in graph.nodes() if node.kind == Kind.CONSTANT
    )
    for model in {each.constant.__layout__.model for each in constants if is_loaded_module(each.constant)}:
        model.track(function)
