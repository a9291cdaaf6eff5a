"""What a lowered graph may hold, and the error, at the user's line, for anything else."""

from __future__ import annotations

from opscript.errors import VerifyError
from opscript.ir import Graph, Kind, Node, Value
from opscript.jit.passes.contract.signature import NUMBERS
from opscript.jit.passes.effects import written_inputs
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import BUILTIN_NAMESPACES, find_operator
from opscript.types import RANGE, GenericType, TensorType, contains

_UNSUPPORTED: dict[str, str] = {
    **dict.fromkeys((Kind.TRY, Kind.FINALLY), "'try' and 'with' have no counterpart in the backend contract"),
    Kind.CALL_FUNCTION: "this call cannot be inlined, because it is recursive or returns from inside a 'try'",
    Kind.CALL_VALUE: "this calls a function that is known only at run time",
    Kind.SET_ATTR: "this changes an object, but the contract has only values",
}
_STRUCTURAL = (Kind.CONSTANT, Kind.UNINITIALIZED, Kind.LIST_CONSTRUCT, Kind.IF, Kind.LOOP, Kind.FOR)


def refuse_unsupported(graph: Graph) -> None:
    """Refuse the effects that no later step could express."""
    for node in graph.nodes():
        if node.kind in _UNSUPPORTED:
            raise VerifyError(_UNSUPPORTED[node.kind], node.span)
        if not node.is_operator:
            continue
        try:
            operator = find_operator(node.kind, node.overload)
        except AttributeError as error:
            raise VerifyError(str(error), node.span) from None
        if operator.observes_strides:
            raise VerifyError("this depends on strides, which the contract's tensors lack", node.span)
        written = (argument.type for argument in operator.schema.arguments if argument.is_write)
        if any(contains(type_, lambda part: isinstance(part, GenericType)) for type_ in written):
            message = f"{node.kind} changes a container whose items are known only at run time"
            raise VerifyError(message, node.span, "allocate a tensor beforehand, and write its rows")
        is_builtin = node.kind.partition("::")[0] in BUILTIN_NAMESPACES
        if (operator.writes_if and written_inputs(node)) or (is_builtin and Effect.EXTERNAL in operator.effects):
            raise VerifyError(f"{node.kind} has an effect that the backend contract cannot express", node.span)


def check_body(graph: Graph) -> None:
    for node in graph.nodes():
        if not node.is_operator and node.kind not in _STRUCTURAL:
            what = f"the attribute '{node.attributes['name']}'" if node.kind == Kind.GET_ATTR else "this container"
            what = "the type of this value" if node.kind == Kind.REFINE else what
            raise VerifyError(f"{what} is known only at run time ({node.kind})", node.span)
        for value in node.inputs if _is_python(node) and node.kind != "py::check" else ():
            if value.type not in NUMBERS:
                raise VerifyError(f"the backend contract has no {node.kind} on a {value.type}", node.span)
        if node.kind == Kind.FOR and not (node.inputs[0].node and node.inputs[0].node.kind == "py::range"):
            raise VerifyError(f"cannot count the passes of a loop over a {node.inputs[0].type}", node.span)
        if node.kind not in (Kind.CONSTANT, Kind.UNINITIALIZED, Kind.LIST_CONSTRUCT, "py::range"):
            for value in node.outputs:
                _check_type(value, node)
    for node in graph.nodes():  # a merge is vague only if something before it is, which is the better thing to report
        for value in (value for block in node.blocks for value in block.parameters):
            _check_type(value, node)


def _is_python(node: Node) -> bool:
    return BUILTIN_NAMESPACES.get(node.kind.partition("::")[0]) == "python"


def _check_type(value: Value, node: Node) -> None:
    type_, what = value.type, f"'{value.name}'" if value.name else f"the result of {node.kind}"
    if isinstance(type_, TensorType) and (type_.dtype is None or type_.shape is None):
        if node.blocks and any(_is_vague(v) for block in node.blocks for inner in block.nodes() for v in inner.outputs):
            return
        if node.blocks:
            advice = "give it the same dtype and rank on every path"
        elif node.kind.partition("::")[0] in BUILTIN_NAMESPACES:
            advice = "it depends on a size or a number that varies: give more sizes in input_types"
        else:
            advice = "give the operator a shape rule, with register_fake"
        raise VerifyError(f"cannot prove the {'rank' if type_.dtype else 'dtype'} of {what}", node.span, advice)
    if not isinstance(type_, TensorType) and type_ not in NUMBERS:
        kind = "a range" if type_ is RANGE else f"a {type_}"
        raise VerifyError(f"{what} is {kind}, but the backend contract computes only tensors and numbers", node.span)


def _is_vague(value: Value) -> bool:
    is_computed = value.node is not None and value.node.kind != Kind.UNINITIALIZED
    return is_computed and isinstance(value.type, TensorType) and (value.type.dtype is None or value.type.shape is None)
