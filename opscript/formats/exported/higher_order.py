"""The operators that take subgraphs or other operators, as control flow and plain calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opscript.formats.exported.arguments import Json, Subgraph, name_of
from opscript.ir import Block, Exit, Kind, Value
from opscript.ir.editing import in_grad_mode
from opscript.ops.core.registry import get_overloads
from opscript.types import INT, TENSOR, TensorType, erase_shapes, join
from opscript.types.dtypes import DType

if TYPE_CHECKING:
    from opscript.formats.exported.nodes import Scope

_FUNCTORCH = "torch._functorch.predispatch."
VMAP_START = f"{_FUNCTORCH}_vmap_increment_nesting"


def _branch(scope: Scope, condition: object, *arms: Callable[[Block], list[Value]]) -> list[Value]:
    blocks = [Block(), Block()]
    for block, arm in zip(blocks, arms):
        block.close(Exit.YIELD, arm(block))
    types = [join(one.type, other.type) for one, other in zip(*(block.results for block in blocks), strict=True)]
    return scope.add(Kind.IF, [scope.truth(condition)], *types, blocks=blocks)


def _cond(scope: Scope, condition: object, then: Subgraph, otherwise: Subgraph, operands: list[object]) -> list[Value]:
    arms = (functools.partial(scope.inline, subgraph, operands) for subgraph in (then, otherwise))
    return _branch(scope, condition, *arms)


def _choose(scope: Scope, condition: object, then: object, otherwise: object) -> list[Value]:
    first, second = scope.value(then), scope.value(otherwise)
    return _branch(scope, condition, lambda _: [first], lambda _: [second])


def _while_loop(
    scope: Scope, test: Subgraph, step: Subgraph, carried: list[object], shared: list[object]
) -> list[Value]:
    initial = [scope.value(item) for item in carried]
    types = [erase_shapes(value.type) for value in initial]
    body = scope.nested(Block([Value(type_) for type_ in types]))
    operands = [*body.block.parameters, *shared]
    going = body.truth(body.inline(test, operands)[0])
    body.add(Kind.IF, [going], blocks=[Block(), Block(exit=Exit.BREAK, results=list(body.block.parameters))])
    body.block.close(Exit.CONTINUE, body.inline(step, operands))
    return scope.add(Kind.LOOP, initial, *types, blocks=[body.block])


def _scan(
    scope: Scope, step: Subgraph, carried: list[object], sequences: list[Value], shared: list[object]
) -> list[Value]:
    """Run `step` on each row of the sequences. Its first results are carried on, and the others are stacked."""
    count = len(carried)
    stacks = [scope.new_list([], TENSOR) for _ in step.graph["outputs"][count:]]
    body = scope.nested(Block([Value(INT), *(Value(TENSOR) for _ in carried)]))
    index, *current = body.block.parameters
    rows = [body.call("aten::select", sequence, 0, index) for sequence in sequences]
    results = body.inline(step, [*current, *rows, *shared])
    for stack, row in zip(stacks, results[count:]):
        body.call_overloads(get_overloads("list::append"), [stack, row], {})
    body.block.close(Exit.CONTINUE, results[:count])
    indices = scope.call("py::range", scope.call("aten::size", sequences[0], 0))
    final = scope.add(Kind.FOR, [indices, *carried], *[TENSOR] * count, blocks=[body.block])
    return [*final, *(scope.call("aten::stack", stack) for stack in stacks)]


def vmap(scope: Scope, start: Json, nodes: Iterator[Json]) -> None:
    """Translate the nodes up to the end of this `vmap`, as a loop over its batch."""
    count = scope.read(start["inputs"][0]["arg"])
    body = scope.nested(Block([Value(INT)]))
    body.values = scope.values.new_child()
    stacked = []
    for node in nodes:
        if node["target"] == f"{_FUNCTORCH}_vmap_decrement_nesting":
            break
        if node["target"] == f"{_FUNCTORCH}_add_batch_dim":
            batch, dim, _ = (body.read(item["arg"]) for item in node["inputs"])
            body.bind(node["outputs"][0], body.call("aten::select", batch, dim, *body.block.parameters))
        elif node["target"] == f"{_FUNCTORCH}_remove_batch_dim":
            row, _, _, dim = (body.read(item["arg"]) for item in node["inputs"])
            stacked.append((node["outputs"][0], rows := scope.new_list([], TENSOR), dim))
            body.call_overloads(get_overloads("list::append"), [rows, row], {})
        else:
            (scope if _is_size_from(scope, node) else body).translate(node, nodes)
    body.block.close(Exit.CONTINUE)
    scope.add(Kind.FOR, [scope.call("py::range", count)], blocks=[body.block])
    for output, rows, dim in stacked:
        scope.bind(output, scope.call("aten::stack", rows, dim))


def _is_size_from(scope: Scope, node: Json) -> bool:
    """The exporter computes each size once, where it is first needed, and may use it after the loop."""
    is_size = bool(node["outputs"]) and all("as_sym_int" in output for output in node["outputs"])
    return is_size and all(name_of(item["arg"]) in (None, *scope.values) for item in node["inputs"])


def _with_grad_mode(scope: Scope, records: bool, body: Subgraph, *operands: object) -> list[Value]:
    with in_grad_mode(scope.block, records):
        return scope.inline(body, operands)


def _autocast(scope: Scope, _: str, __: DType, is_on: bool, ___: bool, body: Subgraph, *operands: Value) -> list[Value]:
    inner = scope.nested(scope.block)
    inner.is_autocast = is_on
    return inner.inline(body, operands)


def _out_dtype(scope: Scope, target: str, dtype: DType, *operands: object) -> Sequence[Value]:
    values = [scope.value(operand) for operand in operands]
    widened = [scope.call("aten::to", each, dtype) if isinstance(each.type, TensorType) else each for each in values]
    return scope.call_target(target, widened, {})


def _assert(scope: Scope, condition: object, message: str = "an assertion of the model failed") -> list[Value]:
    scope.check(scope.truth(condition), RuntimeError(message))
    return []


def _with_effects(scope: Scope, token: object, target: str, *positional: object, **keywords: object) -> list[object]:
    """The token only keeps effects in order, which a block does anyway."""
    return [token, *scope.call_target(target, positional, keywords)]


def _results_or_none(scope: Scope, target: str, arguments: dict[str, object]) -> list[Value]:
    return scope.call_target(target, (), arguments) or [scope.value(None)]


def _functionalized(scope: Scope, target: str, /, **arguments: Any) -> list[object]:
    """Call an operator on copies of the tensors that it writes. The copies follow its results."""

    def copied(given: Value | list[Value] | None) -> object:
        if isinstance(given, list):
            return [copied(each) for each in given]
        return given and scope.call("aten::clone", given)

    copies = {name: copied(arguments.get(name)) for name in scope.written_arguments(target)}
    return [*_results_or_none(scope, target, arguments | copies), *copies.values()]


def _functionalized_views(scope: Scope, target: str, /, _all_bases: list[Value], **arguments: object) -> list[object]:
    """The same, where each written argument is described as a view of one of the bases."""
    bases = [scope.call("aten::clone", base) for base in _all_bases]

    def view(prefix: str) -> object:
        def take(*keys: str) -> list[Any]:
            return [arguments.pop(f"{prefix}_{key}") for key in keys]

        if f"{prefix}_length" in arguments:
            (length,) = take("length")
            return None if length is None else [view(f"{prefix}_{index}") for index in range(length)]
        (index,) = take("base_index")
        if f"{prefix}_slice_dim" in arguments:
            return scope.call("aten::slice", bases[index], *take("slice_dim", "slice_start", "slice_end"))
        if f"{prefix}_size" in arguments:
            return scope.call("aten::as_strided", bases[index], *take("size", "stride", "storage_offset"))
        arguments.pop(f"{prefix}_alias", None)
        return None if index is None else bases[index]

    views = {name: view(f"_{name}") for name in scope.written_arguments(target)}
    return [*_results_or_none(scope, target, arguments | views), *bases]


_HIGHER_ORDER: dict[str, Callable[..., Sequence[object]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda scope, step, sequences, shared: _scan(scope, step, [], sequences, shared),
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _autocast,
    "invoke_subgraph": lambda scope, body, _, *operands: scope.inline(body, operands),
    "hints_wrapper": lambda scope, body, operands, _, hints: scope.inline(body, operands),
    "out_dtype": _out_dtype,
    "with_effects": _with_effects,
    "auto_functionalized": _functionalized,
    "auto_functionalized_v2": _functionalized_views,
}
TRANSLATIONS: dict[str, Callable[..., Sequence[object]]] = {
    **{f"torch.ops.higher_order.{name}": translate for name, translate in _HIGHER_ORDER.items()},
    f"{_FUNCTORCH}lazy_load_decompositions": lambda scope: [],
    "torch.ops.aten._assert_scalar.default": _assert,
    "torch.sym_ite": _choose,
}
