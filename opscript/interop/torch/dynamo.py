"""The backend that `torch.compile(backend="opscript")` finds.

torch hands over graphs of aten operators with no writes, one for the forward pass and one for the backward.
Each run of operators that have a native form becomes a scripted function, and the rest stay torch's own.
"""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence

from opscript.formats.exported.arguments import Unsupported
from opscript.formats.exported.nodes import ON_NUMBERS, Scope, operator_name
from opscript.interop.torch.live import TorchObject, torch
from opscript.interop.torch.tensors import unwrap_dtype
from opscript.ir import Exit, Graph, Kind, Value
from opscript.jit.passes.effects import operator_of
from opscript.jit.runtime.function import from_graph
from opscript.jit.runtime.native.partition import Partitioner, is_worthwhile
from opscript.ops.core.registry import find_overloads
from opscript.schema import NoMatch
from opscript.types import BOOL, FLOAT, INT, TENSOR, Type, item_type
from opscript.types.containers import leaves

_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.half,
    torch.float,
    torch.double,
}


def backend(module: TorchObject, example_inputs: Sequence[object]) -> Callable[..., object]:
    aot_autograd = importlib.import_module("torch._dynamo.backends.common").aot_autograd
    compiled: Callable[..., object] = aot_autograd(fw_compiler=_compile, decompositions=_decompositions())(
        module, example_inputs
    )
    return compiled


@functools.cache
def _decompositions() -> dict[TorchObject, Callable[..., object]]:
    """torch's own, for the operators that opscript lacks: most of them are derivatives, which then fuse."""
    table = torch._decomp.core_aten_decompositions()
    return {target: rule for target, rule in table.items() if not find_overloads(operator_name(_name_of(target))[0])}


def _compile(module: TorchObject, example_inputs: Sequence[object]) -> Callable[..., object]:
    for node in module.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default  # the same where nothing is written, and it suits any layout
    parts = _number_parts(module.graph.nodes)
    split_module = importlib.import_module("torch.fx.passes.split_module").split_module
    split = split_module(module, module, lambda node: parts.get(node, 0), keep_original_order=True)
    for node in [each for each in split.graph.nodes if each.op == "call_module"]:
        if int(node.target.rpartition("_")[2]) % 2 and (graph := _translate(split.get_submodule(node.target).graph)):
            delattr(split, node.target)
            setattr(split, node.target, from_graph(graph))
    run = split.forward

    def boxed(inputs: list[object]) -> object:
        with torch.no_grad():  # torch takes the gradients from the backward graph
            return run(*inputs)

    vars(boxed)["_boxed_call"] = True
    return boxed


def _number_parts(nodes: Sequence[TorchObject]) -> dict[TorchObject, int]:
    """The runs of calls, numbered in order. The odd ones are ours."""
    parts: dict[TorchObject, int] = {}
    current = 0
    for node in [each for each in nodes if each.op == "call_function"]:
        if node.target is operator.getitem and node.args[0] in parts:
            parts[node] = parts[node.args[0]]
        else:
            current = parts[node] = current + (_is_native(node) != current % 2)
    return parts


def _is_native(node: TorchObject) -> bool:
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not all(_type_of(leaf) for leaf in leaves(examples)):
        return False
    scope = _Translation([*node.all_input_nodes])
    try:
        scope.translate_call(node)
    except (Unsupported, NoMatch):
        return False
    operators = filter(None, map(operator_of, scope.graph.nodes()))
    is_self_contained = all(each.is_pure and not each.observes_strides for each in operators)
    return is_self_contained and Partitioner({}).is_clear(scope.graph)


def _type_of(example: TorchObject) -> Type | None:
    if isinstance(example, torch.Tensor):
        is_plain = (
            example.device.type in ("cpu", "cuda") and example.layout is torch.strided and example.dtype in _DTYPES
        )
        return TENSOR if is_plain and not example.is_nested else None
    classes = {(bool, torch.SymBool): BOOL, (int, torch.SymInt): INT, (float, torch.SymFloat): FLOAT}
    return next((type_ for options, type_ in classes.items() if isinstance(example, options)), None)


def _name_of(target: TorchObject) -> str:
    """As an exported program spells it."""
    is_operator = isinstance(target, torch._ops.OpOverload)
    return f"torch.ops.{target}" if is_operator else f"{target.__module__}.{target.__name__}"


def _translate(part: TorchObject) -> Graph | None:
    """None for a part with too little work to gain from native code."""
    scope = _Translation([node for node in part.nodes if node.op == "placeholder"])
    for node in part.nodes:
        if node.op == "call_function":
            scope.translate_call(node)
    results = part.output_node().args[0]
    if isinstance(results, tuple):
        scope.graph.close(Exit.RETURN, [scope.value(scope.operand(each)) for each in results])
    else:
        scope.graph.close(Exit.RETURN, [scope.value(scope.operand(results))])
    return scope.graph if is_worthwhile(scope.graph.body) else None


class _Translation(Scope):
    def __init__(self, inputs: Sequence[TorchObject]) -> None:
        parameters = [Value(_type_of(node.meta["val"]) or TENSOR, name=node.name) for node in inputs]
        self.graph = Graph(parameters, name="compiled")
        super().__init__(self.graph, set())
        self._made: dict[TorchObject, Value | list[Value]] = dict(zip(inputs, parameters))

    def operand(self, given: TorchObject) -> object:
        if isinstance(given, torch.fx.Node):
            return self._made[given]
        if isinstance(given, list | tuple):
            return list(map(self.operand, given))
        if isinstance(given, torch.dtype):
            return unwrap_dtype(given)
        if isinstance(given, torch.device | torch.layout | torch.memory_format):
            return str(given).removeprefix("torch.")
        if not isinstance(given, int | float | str | None):
            raise Unsupported(type(given).__name__)
        return given

    def translate_call(self, node: TorchObject) -> None:
        if node.target is operator.getitem:
            if not isinstance(items := self._made[node.args[0]], list):
                raise Unsupported("an item of what torch made")
            self._made[node] = items[node.args[1]]
            return
        positional, name = list(map(self.operand, node.args)), _name_of(node.target)
        if name in ON_NUMBERS:
            results = [self.call(ON_NUMBERS[name], *positional)]
        else:
            results = self.call_target(name, positional, {key: self.operand(each) for key, each in node.kwargs.items()})
        example = node.meta["val"]
        is_sequence = isinstance(example, list | tuple)
        if is_sequence and len(results) == 1:
            results = self.add(Kind.LIST_UNPACK, results, *[item_type(results[0].type) or TENSOR] * len(example))
        if len(results) != (len(example) if is_sequence else 1):
            raise Unsupported(name)
        self._made[node] = results if is_sequence else results[0]
