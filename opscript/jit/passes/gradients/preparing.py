"""The form that is differentiated: flat inputs and outputs, known types, operators with rules, and no exits."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscript import types
from opscript.ir import Block, Builder, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import count_uses, escaping_blocks, replace_uses
from opscript.ir.kinds import GRAD_MODE, SEQUENCE_CONSTRUCTS
from opscript.jit.passes.contract.exits import prepare_callees, remove_exits
from opscript.jit.passes.contract.tidying import remove_trivial_merges, remove_unused
from opscript.jit.passes.effects import operator_of, shared_inputs, written_inputs
from opscript.jit.passes.gradients.dicts import ORDERED, fold_dicts, making_of
from opscript.jit.passes.gradients.staging import Stager
from opscript.jit.passes.specialize import Fixed, inline, specialize_for_gradients
from opscript.jit.passes.specialize.builtins import is_pythons
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import Undecided
from opscript.ops.derivatives.rules import constant
from opscript.ops.derivatives.tape import DETACH_IN_PLACE
from opscript.types import BOOL, FLOAT, INT, Array, TensorType, TupleType, Type
from opscript.types.containers import LEAF, Outline, leaves

_TYPICAL_SIZE = 64  # stands for a size that is not known
_BLANKS: dict[Type, object] = {BOOL: False, INT: 0, FLOAT: 0.0}


class Inputs(NamedTuple):
    """A call, taken apart. The new graphs have an input for each leaf, then one for each captured array."""

    outline: Outline  # of the tuple of arguments
    leaves: Sequence[Type | Fixed]
    active: Sequence[int]  # the inputs that need gradients
    captured: Sequence[Array] = ()  # constants of the graph


class Prepared(NamedTuple):
    graph: Graph
    result: Outline
    stager: Stager


def prepare(source: Graph, inputs: Inputs) -> Prepared:
    flat = _with_flat_inputs(source, inputs)
    if any(node.kind == Kind.DICT_CONSTRUCT for each in flat.callees() for node in each.nodes()):
        flat = inline(flat)
        while fold_dicts(flat):
            pass
    found = specialize_for_gradients(flat)
    while fold_dicts(found.graph):  # unrolling a loop may have shown more keys
        found = specialize_for_gradients(found.graph)
    graph = found.graph
    _lift_constants(graph, inputs.captured)
    if stays := next((node for node in graph.nodes() if _hides_code(node)), None):
        raise Undecided(f"what {stays.kind} does")
    for block in list(graph.walk()):
        block.body = [new for node in block.body for new in _without_idle_passes(node)]
    remove_exits(graph)
    remove_trivial_merges(graph)
    outputs: list[Value] = []
    result = _take_apart(graph.outputs[0], outputs, graph)
    graph.results = outputs
    remove_unused(graph)
    _detach_unrecorded(graph)
    _rename_overwritten(graph)
    stager = Stager(graph, found.sizes)
    _fill_placeholders(graph, stager)
    return Prepared(graph, result, stager)


def _hides_code(node: Node) -> bool:
    return node.kind in (Kind.TRY, Kind.FINALLY, Kind.CALL_FUNCTION, Kind.CALL_VALUE, DETACH_IN_PLACE)


def _with_flat_inputs(source: Graph, inputs: Inputs) -> Graph:
    graph = Graph(name=source.name)
    graph.parameters = [Value(types.type_of(each.value) if isinstance(each, Fixed) else each) for each in inputs.leaves]
    pairs = zip(inputs.leaves, graph.inputs)
    given = iter([graph.constant(each.value) if isinstance(each, Fixed) else value for each, value in pairs])
    arguments = [_put_together(item, given, graph) for item in inputs.outline.items]
    results = graph.add(Kind.CALL_FUNCTION, arguments, source.result_types(), callee=source).outputs
    if len(results) != 1:
        results = graph.add(Kind.TUPLE_CONSTRUCT, results, [TupleType(tuple(each.type for each in results))]).outputs
    graph.results = results
    prepare_callees(graph)
    return graph


def _put_together(outline: Outline, given: Iterator[Value], graph: Graph) -> Value:
    if outline.cls is None:
        return next(given)
    items = [_put_together(item, given, graph) for item in outline.items]
    item_types = tuple(types.erase_shapes(item.type) for item in items)
    if outline.cls is dict:
        keys = [graph.constant(key) for key in outline.keys]
        type_ = types.dict_of(types.join(*(key.type for key in keys)), types.join(*item_types))
        return graph.add(Kind.DICT_CONSTRUCT, [each for pair in zip(keys, items) for each in pair], [type_]).output
    if outline.cls is list:
        return graph.add(Kind.LIST_CONSTRUCT, items, [types.list_of(types.join(*item_types))]).output
    fields = getattr(outline.cls, "_fields", None)
    return graph.add(Kind.TUPLE_CONSTRUCT, items, [TupleType(item_types, fields, fields and outline.cls)]).output


def _take_apart(value: Value, outputs: list[Value], graph: Graph) -> Outline:
    making = making_of(value) or ([value.node] if value.node and value.node.kind in SEQUENCE_CONSTRUCTS else [])
    if not making or any(_may_change(node.output, graph) for node in making):
        outputs.append(value)
        return LEAF
    parts = making[0].inputs
    if making[0].kind == Kind.DICT_CONSTRUCT:
        items = {key.constant: item for key, item in zip(parts[::2], parts[1::2])}
        cls: type = OrderedDict if any(node.kind == ORDERED for node in making) else dict
        return Outline(cls, tuple(_take_apart(item, outputs, graph) for item in items.values()), tuple(items))
    cls = types.tuple_class(value.type) if isinstance(value.type, TupleType) else list
    return Outline(cls, tuple(_take_apart(item, outputs, graph) for item in parts))


def _may_change(container: Value, graph: Graph) -> bool:
    if isinstance(container.type, TupleType):
        return False
    is_merged = any(container in block.results for block in graph.walk() if block is not graph)
    users = (node for node in graph.nodes() if container in node.inputs)
    return is_merged or not all(node.form.is_inert or node.kind in (Kind.DICT_CONSTRUCT, ORDERED) for node in users)


def _lift_constants(graph: Graph, captured: Sequence[Array]) -> None:
    inputs = {id(array): Value(types.values.tensor_type_of(array)) for array in captured}
    graph.parameters += [inputs[id(array)] for array in captured]
    replacements = {}
    for node in graph.nodes() if captured else ():
        if node.kind != Kind.CONSTANT:
            continue
        if id(node.output.constant) in inputs:
            replacements[node.output] = inputs[id(node.output.constant)]
        elif any(id(leaf) in inputs for leaf in leaves(node.output.constant)):
            raise Undecided("a global container of tensors")
    replace_uses(graph, replacements)


def counted_range(loop: Node) -> Value | None:
    """The number of passes of a `for` that counts from 0."""
    source = loop.inputs[0].node if loop.kind == Kind.FOR else None
    return source.inputs[0] if source and source.full_name == "py::range" else None


def _without_idle_passes(node: Node) -> list[Node]:
    """A counted loop that can be left early, as a `while`. Without its exits, it would run on and do nothing."""
    count = counted_range(node)
    jumps = list(escaping_blocks(Node(Kind.IF, [], [], blocks=node.blocks))) if count else []
    if count is None or all(block.exit is Exit.CONTINUE for block in jumps):
        return [node]
    (body,), before, start = node.blocks, Block(), Builder(Block(), node.span)
    index, *carried = body.parameters
    (is_done,) = start.add("py::ge", [index, count], BOOL)
    start.add(Kind.IF, [is_done], blocks=[Block(exit=Exit.BREAK, results=carried), Block()])
    (following,) = start.add("py::add", [index, 1], INT, overload="int")
    for block in jumps:
        if block.exit is Exit.CONTINUE:
            block.results = [following, *block.results]
    body.body[:0] = start.block.body
    node.kind, node.inputs[0] = Kind.LOOP, before.constant(0)
    return [*before.body, node]


def _detach_unrecorded(graph: Graph) -> None:
    """Say with `detach` what `no_grad` says. A write through a detached view changes values, and no gradient."""
    replacements: dict[Value, Value] = {}

    def detached(value: Value, block: Block) -> Value:
        is_tensor = isinstance(value.type, TensorType)
        return block.add("aten::detach", [value], [value.type]).output if is_tensor else value

    for block in list(graph.walk()):
        nodes, block.body = block.body, []
        for node in nodes:
            operator = operator_of(node)
            is_silent = operator is not None and operator.writes and operator.derivative is constant
            if not (is_silent or node.attributes.get(GRAD_MODE) is False) or operator is None or is_pythons(operator):
                block.body.append(node)
            elif operator.writes or operator.may_alias:
                node.inputs = [detached(value, block) for value in node.inputs]
                block.body.append(node)
            else:
                block.body.append(node)
                stand_ins = node.outputs
                node.outputs = [Value(value.type, value.name, node) for value in stand_ins]
                replacements.update((old, detached(new, block)) for old, new in zip(stand_ins, node.outputs))
    replace_uses(graph, replacements)


def _rename_overwritten(graph: Graph) -> None:
    """`y += z` and `relu_(y)` give a new `y`, where the old one is the function's own and has no other name."""
    uses = count_uses(graph)
    for block in graph.walk():
        renamed: dict[Value, Value] = {}
        unshared: set[Value] = set()
        nodes, block.body = block.body, []
        for node in nodes:
            if renamed:
                replace_uses(Block(body=[node]), renamed)
            if node.kind == "aten::copy_":
                target, source = node.inputs[:2]
                if unshared.issuperset((target, source)) and uses[source] == 1 and target.type == source.type:
                    renamed = {old: source if new is target else new for old, new in renamed.items()} | {target: source}
                    continue
            block.body.append(node)
            if node.blocks or not node.is_operator or written_inputs(node):
                unshared.difference_update(node.reads())
                continue
            for index, output in enumerate(node.outputs):
                shared = shared_inputs(node, index) if types.contains_tensor(output.type) else []
                is_only_name = all(each in unshared and uses[each] == 1 for each in shared[:1])
                is_dense = not shared or (node.kind in ("aten::reshape", "aten::view") and is_only_name)
                unshared.difference_update(shared)
                if is_dense:
                    unshared.add(output)
        block.results = [renamed.get(value, value) for value in block.results]


def _fill_placeholders(graph: Graph, stager: Stager) -> None:
    """A loop may save a value on a path that never computed it."""
    replacements = {}
    for block in graph.walk():
        nodes, block.body = block.body, []
        for node in nodes:
            type_ = node.output.type if node.kind == Kind.UNINITIALIZED else None
            if type_ in _BLANKS:
                replacements[node.output] = block.constant(_BLANKS[type_])
            elif isinstance(type_, TensorType) and type_.dtype is not None and type_.shape is not None:
                shape = [stager.invariant(size) or 0 for size in type_.shape]
                replacements[node.output] = stager.run(block, aten.zeros, shape, dtype=type_.dtype)
            else:
                block.body.append(node)
    replace_uses(graph, replacements)


def size_in_bytes(value: Value) -> int:
    """An estimate, which is 0 for all but tensors."""
    type_ = value.type
    if not isinstance(type_, TensorType):
        return 0
    sizes = (size if isinstance(size, int) else _TYPICAL_SIZE for size in type_.shape or ())
    return math.prod(sizes) * (type_.dtype.itemsize if type_.dtype else 1)
