"""The other single calls that a call amounts to: `F.relu(x)`, `onnx::Relu` and `x.relu()` are all `aten::relu`.

Most follow from the operators' own decompositions, run on stand-ins. `synonyms` has the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from opscript.ir import Block, Builder, Node, Value
from opscript.jit.passes.effects import operator_of, out_of_place
from opscript.jit.passes.fusion.literals import Literals
from opscript.jit.passes.fusion.synonyms import SYNONYMS, Behind
from opscript.ops.core.operator import Operator
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import BUILTIN_NAMESPACES
from opscript.ops.core.staged import CURRENT, Staged, StagedNumber, StagedTensor, Undecided
from opscript.types import NONE, SCALAR, TensorType, Type, is_subtype, without
from opscript.types.containers import leaves, map_leaves

# What a body raises when it needs to know more, or when the call cannot work, which is for the call itself to report.
_NO_SPELLING = (Undecided, RuntimeError, IndexError, ValueError, TypeError)


class Spelling(NamedTuple):
    """`call` is in no graph. Its outputs are the original's, with new values for those that the original lacks."""

    call: Node | None  # None if the original only gives its first input back
    nodes: tuple[Node, ...]  # the graph's nodes that it stands for, in order
    is_in_place: bool = False  # the original also stores the result in its first input


def spellings(node: Node, literals: Literals) -> list[Spelling]:
    """The node itself, then each other spelling. The canonical one is the last."""
    found = [Spelling(node, (node,))]
    while (last := found[-1]).call is not None and (step := _next_spelling(last.call, literals)) is not None:
        if step.call is not None and any(_is_same(step.call, each.call, literals) for each in found):
            break
        found.append(Spelling(step.call, (*step.nodes, *last.nodes), last.is_in_place or step.is_in_place))
    return found


def _is_same(one: Node, other: Node | None, literals: Literals) -> bool:
    def keys(call: Node) -> list[object]:
        return [literals.key(value) or value for value in call.inputs]

    return other is not None and one.full_name == other.full_name and keys(one) == keys(other)


def _next_spelling(call: Node, literals: Literals) -> Spelling | None:
    operator = operator_of(call)
    if operator is None or operator.name.partition("::")[0] not in BUILTIN_NAMESPACES:
        return None
    if operator.is_in_place and (twin := out_of_place(call)) is not None:
        return Spelling(Node(twin.name, call.inputs, call.outputs, call.span, twin.overload_name), (), True)
    body = SYNONYMS.get(operator.full_name, operator.decomposition)
    return None if body is None else _trace(body, call, literals)


def keeps_dtype(call: Node) -> bool:
    """Whether a call that replaces an in-place one surely gives the dtype of its first input, as that did."""
    operator = operator_of(call)
    if operator is None or operator.pointwise is None:
        return False
    dtypes = [value.type.dtype for value in call.inputs if isinstance(value.type, TensorType)]
    is_uniform = len(dtypes) == 1 or all(
        each is not None and dtypes[0] is not None and each == dtypes[0] for each in dtypes
    )
    return is_uniform and not operator.pointwise.promotion & (Promotion.TO_BOOL | Promotion.TO_REAL)


class _Call(NamedTuple):
    operator: Operator
    arguments: Sequence[object]
    results: list[Staged]


class _Recorder:
    """A stage that notes the first two calls and answers no question. The original keeps its own checks."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def call(self, operator: Operator, arguments: Sequence[object]) -> object:
        if len(self.calls) == 2:
            raise Undecided("more than one call")
        results = [_stand_in(None, result.type) for result in operator.schema.returns]
        self.calls.append(_Call(operator, arguments, results))
        return results[0] if len(results) == 1 else tuple(results)

    def scalar(self, name: str, *operands: object) -> StagedNumber:
        return StagedNumber(None, SCALAR)

    def check(self, condition: object, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        if not isinstance(condition, Staged):
            raise Undecided("a call that fails")

    def contents_of(self, tensor: object) -> None:
        return None

    def is_input(self, value: Value) -> bool:
        return False

    def decide(self, *_: object) -> NoReturn:
        raise Undecided("a run-time value")

    scan = decide


class _Opaque(Staged):
    """A dtype, a string or a list that is not a literal."""

    __slots__ = ()

    def __getattr__(self, name: str) -> NoReturn:
        raise Undecided(f"the {name} of a {self.type}")


def _stand_in(value: Value | None, type_: Type) -> Staged:
    if isinstance(type_, TensorType):
        return StagedTensor(value, TensorType(type_.dtype) if None in (type_.shape or ()) else type_)
    return (StagedNumber if is_subtype(type_, SCALAR) else _Opaque)(value, type_)


def _trace(body: Callable[..., object], call: Node, literals: Literals) -> Spelling | None:
    def argument(value: Value) -> object:
        if literals.is_fixed(value):
            constant = literals.read(value)
            if isinstance(constant, np.ndarray):
                return StagedTensor(value, TensorType(constant.dtype, constant.shape))
            if not any(isinstance(leaf, np.ndarray) for leaf in leaves(constant)):
                return [*constant] if isinstance(constant, list) else constant
        return _stand_in(value, without(value.type, NONE))

    arguments, recorder = [argument(value) for value in call.inputs], _Recorder()
    token = CURRENT.set(recorder)
    try:
        result = body(*arguments)
    except _NO_SPELLING:
        return None
    finally:
        CURRENT.reset(token)

    calls, is_in_place = recorder.calls, False
    if not calls:
        is_identity = isinstance(result, StagedTensor) and result is arguments[0] and len(call.outputs) == 1
        return Spelling(None, ()) if is_identity else None
    if len(calls) == 2:
        store = calls[1]
        if (
            store.operator.name != "aten::copy_"
            or store.arguments[0] is not arguments[0]
            or result is not store.results[0]
        ):
            return None
        result, is_in_place = store.arguments[1], True
    return _spelling(calls[0], call, result if isinstance(result, tuple) else (result,), is_in_place)


def _spelling(made: _Call, original: Node, results: Sequence[object], is_in_place: bool) -> Spelling | None:
    """None unless the call takes only what the graph has, and gives the results."""
    passed = [leaf for leaf in leaves(made.arguments) if isinstance(leaf, Staged | np.ndarray)]
    values = [leaf.value if isinstance(leaf, Staged) else None for leaf in passed]
    # A body took each optional value to be present. That is right for None too only if it passes the value on.
    optional = [
        value for value in original.inputs if without(value.type, NONE) != value.type and value.type is not NONE
    ]
    if None in values or any(value not in values and not value.is_constant for value in optional):
        return None
    outputs = {id(result): output for result, output in zip(results, original.outputs)}
    if len(outputs) != len(results) or not outputs.keys() <= set(map(id, made.results)):
        return None

    def unstaged(item: object) -> object:
        return item.value if isinstance(item, Staged) else item

    scratch = Builder(Block(), original.span)
    inputs = [scratch.value(map_leaves(unstaged, argument)) for argument in made.arguments]
    given = [outputs.get(id(result)) or Value(result.type) for result in made.results]
    call = Node(made.operator.name, inputs, given, original.span, made.operator.overload_name)
    return Spelling(call, tuple(each.node for each in passed if isinstance(each, Behind)), is_in_place)
