"""The nodes of an exported graph, translated one at a time."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opscript.errors import FormatError, Span
from opscript.formats.building import RESHAPING_IN_PLACE, Builder, missing_operator
from opscript.formats.exported import higher_order
from opscript.formats.exported.arguments import (
    LITERALS,
    ROWS,
    Json,
    Subgraph,
    Unsupported,
    name_of,
    only,
    type_of_argument,
)
from opscript.formats.exported.state import dtype_of
from opscript.formats.tensors import quantized
from opscript.ir import Block, Kind, Value
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads
from opscript.schema import NoMatch
from opscript.types import (
    DEVICE,
    NONE,
    TENSOR,
    dtypes,
    is_subtype,
    members,
)
from opscript.types.dtypes import DType

_KEYWORD = 2
# They guard the exporter's own assumptions about strides and unbacked sizes.
_IGNORED = {"aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size"}
_ALIASES = RESHAPING_IN_PLACE | {
    "aten::sym_size": "aten::size",
    "aten::sym_numel": "aten::numel",
    "aten::sym_stride": "aten::stride",
}
ON_NUMBERS = {
    **{f"_operator.{name}": f"py::{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{f"_operator.{name}": f"py::{name}" for name in ("neg", "pos", "and_", "or_", "lshift", "rshift")},
    **{f"_operator.{name}": f"py::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"torch.sym_{name}": f"py::{name}" for name in ("int", "float", "min", "max")},
    **{f"math.{name}": f"math::{name}" for name in ("trunc", "floor", "ceil")},
    "torch.sym_not": "py::not_",
    "torch._sym_sqrt": "math::sqrt",
    "torch.sym_sqrt": "math::sqrt",
}


def operator_name(target: str) -> tuple[str, str]:
    """`torch.ops.aten.add.Tensor` is the overload `Tensor` of `aten::add`."""
    namespace, name, overload = [*target.removeprefix("torch.ops.").split("."), "", ""][:3]
    return _ALIASES.get(f"{namespace}::{name}", f"{namespace}::{name}"), overload


class Scope(Builder):
    """The values of one exported graph, by name, and the block that its nodes go to."""

    def __init__(self, block: Block, missing: set[str]) -> None:
        super().__init__(block)
        self.values: collections.ChainMap[str, Value] = collections.ChainMap()
        self.missing = missing
        self.tensors: Json = {}  # what the exporter recorded of each tensor
        self.is_autocast = False

    def nested(self, block: Block) -> Scope:
        scope = Scope(block, self.missing)
        scope.span, scope.tensors, scope.is_autocast = self.span, self.tensors, self.is_autocast
        return scope

    def read(self, argument: Json) -> Any:
        kind, content = only(argument)
        match kind:
            case "as_tensor":
                return self.values[content["name"]]
            case "as_name":
                return self.values[content]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.read(content)
            case "as_device":  # its type tells a GPU's runner that it means wherever the model is
                return self.block.constant("cpu", DEVICE)
            case "as_graph":
                return Subgraph(content["graph"])
            case _ if kind in LITERALS:
                return LITERALS[kind](content)
            case _ if kind.endswith("s"):
                return [self.read({ROWS.get(kind, kind[:-1]): item}) for item in content]
        raise FormatError(f"the program has an argument of a kind that opscript cannot read: {kind}")

    def bind(self, argument: Json, value: Value) -> None:
        kind, content = only(argument)
        if kind == "as_tensors":
            items = self.add(Kind.LIST_UNPACK, [value], *[TENSOR] * len(content))
            for tensor, item in zip(content, items):
                self.bind({"as_tensor": tensor}, item)
        elif name := name_of(argument):
            if kind == "as_tensor" and NONE in members(value.type):
                (value,) = self.add(Kind.REFINE, [value], TENSOR)
            value.name = value.name or name
            self.values[name] = value

    def run(self, graph: Json) -> list[object]:
        """Translate a graph whose inputs are bound, and return its outputs."""
        self.tensors, nodes = graph["tensor_values"], iter(graph["nodes"])
        for node in nodes:
            self.translate(node, nodes)
        return [self.read(output) for output in graph["outputs"]]

    def inline(self, subgraph: Subgraph, operands: Sequence[object], block: Block | None = None) -> list[Value]:
        scope = self.nested(block or self.block)
        for argument, operand in zip(subgraph.graph["inputs"], operands, strict=True):
            scope.bind(argument, scope.value(operand))
        return [scope.value(result) for result in scope.run(subgraph.graph)]

    def translate(self, node: Json, following: Iterator[Json]) -> None:
        self.span = _span_of(node)
        if node["target"] == higher_order.VMAP_START:
            return higher_order.vmap(self, node, following)
        try:
            results = self._results(node)
        except Unsupported as unsupported:
            results = self._leave_out(str(unsupported), node["outputs"])
        if len(node["outputs"]) == 1 and len(results) != 1 and "as_tensors" in node["outputs"][0]:
            results = [results]
        for output, result in zip(node["outputs"], results):
            self.bind(output, self.value(result))

    def _results(self, node: Json) -> Sequence[object]:
        target, inputs = node["target"], node["inputs"]
        if operator_name(target)[0] in _IGNORED:
            return ()
        operands = [self.read(item["arg"]) for item in inputs]
        if target in ON_NUMBERS:
            return [self.call(ON_NUMBERS[target], *operands)]
        if self.is_autocast and target.startswith("torch.ops.aten."):
            operands = self._autocast(node, operands)
        # An argument that is left out may come before one that is given, so all go by name where they can.
        named = {item["name"]: operand for item, operand in zip(inputs, operands) if item["name"]}
        if target in higher_order.TRANSLATIONS and not target.startswith("torch.ops.higher_order."):
            return higher_order.TRANSLATIONS[target](self, *operands)
        if target in higher_order.TRANSLATIONS:
            unnamed = [operand for item, operand in zip(inputs, operands) if not item["name"]]
            return higher_order.TRANSLATIONS[target](self, *unnamed, **named)
        positional = [operand for item, operand in zip(inputs, operands) if item.get("kind") != _KEYWORD]
        keywords = {item["name"]: named[item["name"]] for item in inputs if item.get("kind") == _KEYWORD}
        return self._call_first(target, ((), named), (positional, keywords))

    def call_target(self, target: str, positional: Sequence[object], keywords: Mapping[str, object]) -> list[Value]:
        return self._call_first(target, (positional, keywords))

    def _call_first(self, target: str, *calls: tuple[Sequence[object], Mapping[str, object]]) -> list[Value]:
        """The results of the first of these ways to pass the arguments that an overload takes."""
        for candidates in _candidates(target):
            for call in calls:
                mark = len(self.block.body)
                try:
                    return self.call_overloads(candidates, *call)
                except NoMatch:
                    del self.block.body[mark:]
        raise Unsupported(".".join(operator_name(target)))

    def written_arguments(self, target: str) -> list[str]:
        return [each.name for each in next(_candidates(target)).operators[0].schema.arguments if each.is_write]

    def _autocast(self, node: Json, operands: list[object]) -> list[object]:
        """Autocast runs an operator in the dtype of its result, which the exporter recorded."""
        result = self._floating_dtype(node["outputs"][0]) if node["outputs"] else None
        is_conversion = any("as_scalar_type" in item["arg"] for item in node["inputs"])
        if result is None or is_conversion or self.written_arguments(node["target"]):
            return operands
        return [
            operand if self._floating_dtype(item["arg"]) is None else self.call("aten::to", operand, result)
            for item, operand in zip(node["inputs"], operands)
        ]

    def _floating_dtype(self, argument: Json) -> DType | None:
        if "as_tensor" not in argument:
            return None
        dtype = dtype_of(self.tensors[argument["as_tensor"]["name"]]["dtype"])
        return dtype if dtypes.is_floating(dtype) else None

    def _leave_out(self, name: str, outputs: Sequence[Json]) -> list[object]:
        """Fail here at run time, but go on reading, so that every missing operator is found."""
        self.missing.add(name)
        self.check(self.value(False), missing_operator(name))
        return [self._placeholder(output) for output in outputs]

    def _placeholder(self, output: Json) -> object:
        kind, content = only(output)
        if kind == "as_tensors":
            return [self._placeholder({"as_tensor": tensor}) for tensor in content]
        return self.add(Kind.UNINITIALIZED, [], type_of_argument(output))[0]

    def truth(self, condition: object) -> Value:
        value = self.value(condition)
        return self.call("aten::Bool", value) if is_subtype(value.type, TENSOR) else value


def _candidates(target: str) -> Iterator[Overloads]:
    """The overload that a node names; then the others, since a number may stand where that one has a tensor."""
    name, overload = operator_name(target)
    if name.startswith("quantized"):
        raise quantized("an exported program")
    if not target.startswith("torch.ops."):
        raise Unsupported(target)
    if (overloads := find_overloads(name)) is None:
        raise Unsupported(name)
    if any((operator.overload_name or "default") == overload for operator in overloads.operators):
        yield getattr(overloads, overload)
    yield overloads


def _span_of(node: Json) -> Span | None:
    frames = re.findall(r'File "([^"\n\0]+)", line (\d{1,7}), in .*\n +(.*)', node["metadata"].get("stack_trace", ""))
    if not frames:
        return None
    filename, line, text = frames[-1]
    return Span(filename, int(line), 0, len(text), text)
