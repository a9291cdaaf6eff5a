"""The nodes of an exported graph, translated one at a time."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from opscript.errors import FormatError, Span
from opscript.formats.building import RESHAPING_IN_PLACE, Builder, missing_operator
from opscript.formats.exported.state import MEMORY_FORMATS, dtype_of, layout_of
from opscript.formats.tensors import quantized
from opscript.ir import Block, Exit, Kind, Value
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads, get_overloads
from opscript.schema import NoMatch
from opscript.types import BOOL, FLOAT, INT, NONE, TENSOR, Type, erase_shapes, is_subtype, join, list_of, members

Json: TypeAlias = dict[str, Any]

_KEYWORD = 2
# They guard the exporter's own assumptions about strides and unbacked sizes.
_IGNORED = {"aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size"}
_ALIASES = RESHAPING_IN_PLACE | {
    "aten::sym_size": "aten::size",
    "aten::sym_numel": "aten::numel",
    "aten::sym_stride": "aten::stride",
}
_ON_NUMBERS = {
    **{f"_operator.{name}": f"py::{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{f"_operator.{name}": f"py::{name}" for name in ("neg", "pos", "and_", "or_", "lshift", "rshift")},
    **{f"_operator.{name}": f"py::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"torch.sym_{name}": f"py::{name}" for name in ("int", "float", "min", "max")},
    **{f"math.{name}": f"math::{name}" for name in ("trunc", "floor", "ceil")},
    "torch.sym_not": "py::not_",
    "torch._sym_sqrt": "math::sqrt",
    "torch.sym_sqrt": "math::sqrt",
}


class Subgraph(NamedTuple):
    graph: Json


class Unsupported(Exception):
    """A node needs an operator that is not defined. It is named by the one argument."""


def only(union: Json) -> tuple[str, Any]:
    """The one case of a union."""
    (case,) = union.items()
    return case


def operator_name(target: str) -> tuple[str, str]:
    """`torch.ops.aten.add.Tensor` is the overload `Tensor` of `aten::add`."""
    namespace, name, overload = [*target.removeprefix("torch.ops.").split("."), "", ""][:3]
    return _ALIASES.get(f"{namespace}::{name}", f"{namespace}::{name}"), overload


class Scope(Builder):
    """The values of one exported graph, by name, and the block that its nodes go to."""

    def __init__(self, block: Block, missing: set[str]) -> None:
        super().__init__(block)
        self.values: dict[str, Any] = {}
        self.missing = missing

    def read(self, argument: Json) -> Any:
        kind, content = only(argument)
        match kind:
            case "as_tensor":
                return self.values[content["name"]]
            case "as_name":
                return self.values[content]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.read(content)
            case "as_graph":
                return Subgraph(content["graph"])
            case _ if kind in _LITERALS:
                return _LITERALS[kind](content)
            case _ if kind.endswith("s"):
                return [self.read({_ROWS.get(kind, kind[:-1]): item}) for item in content]
        raise FormatError(f"the program has an argument of a kind that opscript cannot read: {kind}")

    def bind(self, argument: Json, value: Any) -> None:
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

    def run(self, graph: Json) -> list[Any]:
        """Translate a graph whose inputs are bound, and return its outputs."""
        for node in graph["nodes"]:
            self.span = _span_of(node)
            try:
                results = self._translate(node)
            except Unsupported as unsupported:
                results = self._leave_out(str(unsupported), node["outputs"])
            if len(node["outputs"]) == 1 and len(results) != 1 and "as_tensors" in node["outputs"][0]:
                results = [results]
            for output, result in zip(node["outputs"], results):
                self.bind(output, self.value(result))
        return [self.read(output) for output in graph["outputs"]]

    def inline(self, subgraph: Subgraph, operands: Sequence[Any], block: Block | None = None) -> list[Value]:
        scope = Scope(block or self.block, self.missing)
        for argument, operand in zip(subgraph.graph["inputs"], operands, strict=True):
            scope.bind(argument, scope.value(operand))
        return [scope.value(result) for result in scope.run(subgraph.graph)]

    def _translate(self, node: Json) -> Sequence[Any]:
        target, inputs = node["target"], node["inputs"]
        name, overload = operator_name(target)
        if name in _IGNORED:
            return ()
        if name.startswith("quantized"):
            raise quantized()
        if target in _ON_NUMBERS or target in _STRUCTURED:
            operands = [self.read(item["arg"]) for item in inputs]
            if target in _STRUCTURED:
                return _STRUCTURED[target](self, *operands)
            return [self.call(_ON_NUMBERS[target], *operands)]
        if not target.startswith("torch.ops.") or (overloads := find_overloads(name)) is None:
            raise Unsupported(name)
        # An argument that is left out may come before one that is given, so all go by name where they can.
        arguments = {item["name"]: self.read(item["arg"]) for item in inputs}
        positional = [arguments[item["name"]] for item in inputs if item.get("kind") != _KEYWORD]
        keywords = {item["name"]: arguments[item["name"]] for item in inputs if item.get("kind") == _KEYWORD}
        for candidates in _narrowest_first(overloads, overload):
            for call in (((), arguments), (positional, keywords)):
                mark = len(self.block.body)
                try:
                    return self.call_overloads(candidates, *call)
                except NoMatch:
                    del self.block.body[mark:]
        raise Unsupported(f"{name}.{overload}")

    def _leave_out(self, name: str, outputs: Sequence[Json]) -> list[Any]:
        """Fail here at run time, but go on reading, so that every missing operator is found."""
        self.missing.add(name)
        self.check(self.value(False), missing_operator(name))
        return [self._placeholder(output) for output in outputs]

    def _placeholder(self, output: Json) -> Any:
        kind, content = only(output)
        if kind == "as_tensors":
            return [self._placeholder({"as_tensor": tensor}) for tensor in content]
        return self.add(Kind.UNINITIALIZED, [], type_of_argument(output))[0]

    def truth(self, condition: Any) -> Value:
        value = self.value(condition)
        return self.call("aten::Bool", value) if is_subtype(value.type, TENSOR) else value


def _narrowest_first(overloads: Overloads, overload: str) -> Iterator[Overloads]:
    """The overload that a node names; then the others, since a number may stand where that one has a tensor."""
    if any((operator.overload_name or "default") == overload for operator in overloads.operators):
        yield getattr(overloads, overload)
    yield overloads


_LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_int": int,
    "as_bool": bool,
    "as_float": float,  # also reads "Infinity" and "NaN"
    "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
    "as_string": str,
    "as_scalar_type": dtype_of,
    "as_layout": layout_of,
    "as_memory_format": MEMORY_FORMATS.__getitem__,
    "as_device": lambda _: "cpu",
}
_ROWS = {"as_int_lists": "as_ints", "as_float_lists": "as_floats", "as_nested_tensors": "as_tensors"}
_NAMED_TYPES: dict[str, Type] = {"as_tensor": TENSOR, "as_sym_int": INT, "as_sym_float": FLOAT, "as_sym_bool": BOOL}


def name_of(argument: Json) -> str | None:
    """The name of the value that an argument stands for; None for a literal."""
    kind, content = only(argument)
    return content.get("name", content.get("as_name")) if kind in _NAMED_TYPES else None


def type_of_argument(argument: Json) -> Type:
    return _NAMED_TYPES.get(only(argument)[0], NONE)


def _span_of(node: Json) -> Span | None:
    frames = re.findall(r'File "([^"\n\0]+)", line (\d{1,7}), in .*\n +(.*)', node["metadata"].get("stack_trace", ""))
    if not frames:
        return None
    filename, line, text = frames[-1]
    return Span(filename, int(line), 0, len(text), text)


def _branch(scope: Scope, condition: Any, *arms: Callable[[Block], list[Value]]) -> list[Value]:
    blocks = [Block(), Block()]
    for block, arm in zip(blocks, arms):
        block.close(Exit.YIELD, arm(block))
    types = [join(one.type, other.type) for one, other in zip(*(block.results for block in blocks), strict=True)]
    return scope.add(Kind.IF, [scope.truth(condition)], *types, blocks=blocks)


def _cond(scope: Scope, condition: Any, then: Subgraph, otherwise: Subgraph, operands: list[Any]) -> list[Value]:
    arms = (functools.partial(scope.inline, subgraph, operands) for subgraph in (then, otherwise))
    return _branch(scope, condition, *arms)


def _choose(scope: Scope, condition: Any, then: Any, otherwise: Any) -> list[Value]:
    first, second = scope.value(then), scope.value(otherwise)
    return _branch(scope, condition, lambda _: [first], lambda _: [second])


def _while_loop(scope: Scope, test: Subgraph, step: Subgraph, carried: list[Any], shared: list[Any]) -> list[Value]:
    initial = [scope.value(item) for item in carried]
    types = [erase_shapes(value.type) for value in initial]
    body = Scope(Block([Value(type_) for type_ in types]), scope.missing)
    operands = [*body.block.parameters, *shared]
    going = body.truth(body.inline(test, operands)[0])
    body.add(Kind.IF, [going], blocks=[Block(), Block(exit=Exit.BREAK, results=list(body.block.parameters))])
    body.block.close(Exit.CONTINUE, body.inline(step, operands))
    return scope.add(Kind.LOOP, initial, *types, blocks=[body.block])


def _scan(scope: Scope, step: Subgraph, carried: list[Any], sequences: list[Any], shared: list[Any]) -> list[Value]:
    """Run `step` on each row of the sequences. Its first results are carried on, and the others are stacked."""
    count = len(carried)
    stacks = [scope.add(Kind.LIST_CONSTRUCT, [], list_of(TENSOR))[0] for _ in step.graph["outputs"][count:]]
    body = Scope(Block([Value(INT), *(Value(TENSOR) for _ in carried)]), scope.missing)
    index, *current = body.block.parameters
    rows = [body.call("aten::select", sequence, 0, index) for sequence in sequences]
    results = body.inline(step, [*current, *rows, *shared])
    for stack, row in zip(stacks, results[count:]):
        body.call_overloads(get_overloads("list::append"), [stack, row], {})
    body.block.close(Exit.CONTINUE, results[:count])
    indices = scope.call("py::range", scope.call("aten::size", sequences[0], 0))
    final = scope.add(Kind.FOR, [indices, *carried], *[TENSOR] * count, blocks=[body.block])
    return [*final, *(scope.call("aten::stack", stack) for stack in stacks)]


def _autocast(scope: Scope, _: str, __: Any, enabled: bool, ___: Any, body: Subgraph, *operands: Any) -> list[Value]:
    if enabled:
        raise Unsupported("higher_order::wrap_with_autocast")
    return scope.inline(body, operands)


def _assert(scope: Scope, condition: Any, message: str = "an assertion of the model failed") -> list[Value]:
    scope.check(scope.truth(condition), RuntimeError(message))
    return []


_STRUCTURED: dict[str, Callable[..., list[Value]]] = {
    "torch.ops.higher_order.cond": _cond,
    "torch.ops.higher_order.while_loop": _while_loop,
    "torch.ops.higher_order.scan": _scan,
    "torch.ops.higher_order.map_impl": lambda scope, step, sequences, shared: _scan(scope, step, [], sequences, shared),
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda scope, _, body, *operands: scope.inline(body, operands),
    "torch.ops.higher_order.wrap_with_autocast": _autocast,
    "torch.ops.aten._assert_scalar.default": _assert,
    "torch.sym_ite": _choose,
}
