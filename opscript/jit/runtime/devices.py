"""Calls that involve a GPU. A call has a home: the device of its tensors, and of those that it makes from none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opscript import types
from opscript.cuda.arrays import CudaArray
from opscript.cuda.driver import Stream
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph, replace_uses
from opscript.jit.passes.effects import operator_of
from opscript.jit.runtime.arguments import may_hold_tensors
from opscript.jit.runtime.footprint import inlined
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.devices import CPU, names_a_gpu
from opscript.ops.core.registry import BUILTIN_NAMESPACES
from opscript.types.containers import leaves, map_leaves

MakeRunner = Callable[[Graph, str], Function]  # for a graph and a home
_MAX_STREAMS = 64


def _is_pythons(node: Node) -> bool:
    return BUILTIN_NAMESPACES.get(node.kind.partition("::")[0]) == "python"


def asks_for_a_gpu(graph: Graph) -> bool:
    """Whether the graph names one in order to put tensors there, and not just to compare with."""
    for block in (block for callee in graph.callees() for block in callee.walk()):
        passed = (value for node in block.body if not _is_pythons(node) for value in node.inputs)
        if any(value.is_constant and names_a_gpu(value.constant) for value in (*passed, *block.results)):
            return True
    return False


def _copy_with_callees(graph: Graph) -> Graph:
    copies = {callee: copy_graph(callee) for callee in graph.callees()}
    for node in (node for copy in copies.values() for node in copy.nodes() if "callee" in node.attributes):
        node.attributes["callee"] = copies[node.attributes["callee"]]
    return copies[graph]


def in_python(graph: Graph, home: str) -> Function:
    """Generated Python in which every operator on tensors goes through the host."""
    from opscript.codegen.python import compile_graph
    from opscript.ops.eager.mirrors import through_host

    graph = _copy_with_callees(graph)
    for block in [block for callee in graph.callees() for block in callee.walk()]:
        body, block.body = block.body, []
        for node in body:
            if _is_pythons(node):
                node.inputs = [_with_our_class(value, block) for value in node.inputs]
            elif (operator := operator_of(node)) and any(
                may_hold_tensors(v.type) for v in (*node.inputs, *node.outputs)
            ):
                literals = [
                    at for at, value in enumerate(node.inputs) if value.node and value.node.attributes.get("frozen")
                ]
                function = block.constant(functools.partial(through_host, operator, home, literals), types.ANY)
                node.kind, node.overload, node.inputs = Kind.CALL_VALUE, "", [function, *node.inputs]
            block.body.append(node)
    return compile_graph(graph)


def _with_our_class(value: Value, block: Block) -> Value:
    """`isinstance` tells a tensor by its class."""
    classes = list(leaves(value.constant)) if value.is_constant and isinstance(value.constant, type | tuple) else []
    return block.constant((*classes, CudaArray), types.ANY) if any(each is np.ndarray for each in classes) else value


def _lifted(graph: Graph) -> tuple[Graph, list[object]]:
    """The graph with inputs, ahead of its own, in place of the constants that lie on a GPU; and those constants."""
    graph, inputs, replacements = copy_graph(graph), dict[int, tuple[Value, object]](), {}
    for block in graph.walk():
        for node in block.body:
            if node.kind == Kind.CONSTANT and any(isinstance(leaf, CudaArray) for leaf in leaves(node.output.constant)):
                constant = node.output.constant
                replacements[node.output] = inputs.setdefault(id(constant), (Value(node.output.type), constant))[0]
        block.body = [node for node in block.body if node.kind != Kind.CONSTANT or node.output not in replacements]
    replace_uses(graph, replacements)
    graph.inputs[:0] = [value for value, _ in inputs.values()]
    return graph, [constant for _, constant in inputs.values()]


def _with_loaded_devices(graph: Graph, home: str) -> Graph:
    """A model file names the device that it was saved on, and means the one that it is on."""
    graph = _copy_with_callees(graph)
    for node in (node for callee in graph.callees() for node in callee.nodes()):
        if node.kind == Kind.CONSTANT and node.output.type is types.DEVICE:
            node.attributes["value"] = home
    return graph


class DeviceCalls(dict[Stream | None, Function]):
    """For each stream, what runs a graph on checked arguments that lie there. None is for those on the host."""

    def __init__(self, graph: Graph, held: Sequence[object], make_runner: MakeRunner) -> None:
        """`held` is everything that the graph's constants lead to."""
        self._graph, self._make_runner = graph, make_runner
        self._own = next((each.stream for each in held if isinstance(each, CudaArray)), None)
        self._models = [each for each in held if hasattr(type(each), "__layout__")]
        self._runners: dict[str, tuple[Function, list[object]]] = {}

    def __missing__(self, stream: Stream | None) -> Function:
        if stream and stream.owner is not None:  # which must not be kept alive
            return self[stream.gpu.stream(stream.handle)]
        if len(self) >= _MAX_STREAMS:
            self.clear()
        chosen = stream or self._own
        run, constants = self._runner(chosen.gpu.name if chosen else CPU)
        if chosen and constants:
            run = functools.partial(run, *(_lent_to(chosen, each) for each in constants))
        return self.setdefault(stream, run)

    def _runner(self, home: str) -> tuple[Function, list[object]]:
        """What runs calls with this home, and the constants that it takes first."""
        if home not in self._runners:
            if home != CPU:
                self._require_models_on_a_gpu()
            graph, constants = _lifted(
                inlined(_with_loaded_devices(self._graph, home) if self._models else self._graph)
            )
            self._runners[home] = self._make_runner(graph, home), constants
        return self._runners[home]

    def _require_models_on_a_gpu(self) -> None:
        for model in self._models:
            for name in model.__layout__.parameters:  # type: ignore[attr-defined]
                if isinstance(vars(model).get(name), np.ndarray):
                    raise RuntimeError(
                        f"{self._graph.name}() was given tensors on cuda, but {model!r} has its '{name}' on cpu;"
                        " move the model with .to('cuda')"
                    )


def _lent_to(stream: Stream, constant: object) -> object:
    """Weights that are never written are complete, so any stream may read them with no waiting."""

    def lent(leaf: object) -> object:
        if isinstance(leaf, CudaArray) and leaf.stream.gpu is stream.gpu and not leaf.layout.flags.writeable:
            return CudaArray(leaf.layout, stream)
        return leaf

    return map_leaves(lent, constant)
