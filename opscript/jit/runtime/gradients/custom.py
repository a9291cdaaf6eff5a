"""Calls that have a backward of their own, as `apply` of a `torch.autograd.Function` has."""

from __future__ import annotations

import functools

from opscript.ir import Block, Builder, Graph, Kind, Node, Value
from opscript.ir.editing import copy_with_callees
from opscript.ir.kinds import GRAD_MODE, CustomBackward
from opscript.jit.runtime.footprint import Footprint
from opscript.ops.eager.frameworks import framework_of_class
from opscript.types import ANY, TensorType, TupleType, contains_tensor


def with_custom_backwards(graph: Graph) -> Graph:
    """Each such call records nothing, and its results are then tied to its arguments."""
    if not any(map(_can_be_tied, (node for each in graph.callees() for node in each.nodes()))):
        return graph
    copies = copy_with_callees(graph)
    for block in (block for copy in copies for block in copy.walk()):
        block.body = [new for node in block.body for new in (_tied(node) if _can_be_tied(node) else [node])]
    return copies[0]


def _can_be_tied(node: Node) -> bool:
    """Any other stays refused. The function has to do the same when it runs a second time."""
    if node.kind != Kind.CALL_FUNCTION or not isinstance(node.attributes.get(GRAD_MODE), CustomBackward):
        return False
    result, footprint = node.output.type, Footprint(node.attributes["callee"])
    types = [*(value.type for value in node.inputs), *(result.items if isinstance(result, TupleType) else [result])]
    is_flat = all(isinstance(each, TensorType) or not contains_tensor(each) for each in types)
    return is_flat and not footprint.written_inputs and not footprint.conduct.is_random


def _tied(call: Node) -> list[Node]:
    cls, output, b = call.attributes[GRAD_MODE].cls, call.output, Builder(Block(), call.span)
    framework = framework_of_class(cls)
    assert framework is not None
    call.attributes[GRAD_MODE], call.outputs = False, [Value(output.type, output.name, call)]
    backward = b.value(functools.partial(framework.pull_back, cls), ANY)
    is_tuple = isinstance(output.type, TupleType)
    results = b.add(Kind.TUPLE_UNPACK, call.outputs, *output.type.children) if is_tuple else call.outputs
    tied = [
        b.add("torch::_with_backward", [backward, at, each, *call.inputs], each.type)[0]
        if isinstance(each.type, TensorType)
        else each
        for at, each in enumerate(results)
    ]
    last = b.block.add(Kind.TUPLE_CONSTRUCT if is_tuple else Kind.REFINE, tied, [], call.span)
    last.outputs, output.node = [output], last
    return [call, *b.block.body]
