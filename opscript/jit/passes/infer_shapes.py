"""Shape inference: the partial evaluator, with every operator kept."""

from collections.abc import Sequence

from opscript.errors import VerifyError
from opscript.ir import Graph
from opscript.jit.passes.specialize import specialize
from opscript.schema import parse_type
from opscript.types import Type, is_assignable


def infer_shapes(graph: Graph, input_types: Sequence[str | Type | None]) -> Graph:
    """A new graph whose values have the dtypes and shapes that follow from those of the inputs.

    None keeps an input's declared type. Raises `VerifyError`, at the user's line, for a shape that cannot work.
    """
    return specialize(graph, read_input_types(graph, input_types), keep=lambda _: True)


def read_input_types(graph: Graph, input_types: Sequence[str | Type | None]) -> list[Type]:
    if len(input_types) != len(graph.inputs):
        raise VerifyError(f"{graph.name} has {len(graph.inputs)} inputs, but {len(input_types)} types were given")
    found = []
    for value, given in zip(graph.inputs, input_types):
        type_ = parse_type(given) if isinstance(given, str) else given or value.type
        if not is_assignable(type_, value.type) and not is_assignable(value.type, type_):
            raise VerifyError(f"input '{value.name}' is declared as {value.type}, so it cannot be {type_}")
        found.append(type_)
    return found
