"""Python's unary, binary and comparison operators."""

from __future__ import annotations

import ast
import enum
import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from opscript.errors import ScriptError
from opscript.ir import Value
from opscript.jit.frontend import (
    arrays,
    classes,
    coercion,
    constants,
    flow,
    modules,
    narrowing,
    powers,
    python_objects,
    sequences,
    torch_names,
)
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.inference import describe, is_container, is_generic
from opscript.jit.frontend.items import Group, Item, Static
from opscript.ops.core.naming import TENSOR_OPERATORS
from opscript.ops.core.registry import find_overloads
from opscript.types import BOOL, FLOAT, INT, NONE, SCALAR, TENSOR, TensorType, TupleType, is_subtype, members, without

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

# The name in the `operator` module, and the sign.
OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "+"),
    ast.Sub: ("sub", "-"),
    ast.Mult: ("mul", "*"),
    ast.Div: ("truediv", "/"),
    ast.FloorDiv: ("floordiv", "//"),
    ast.Mod: ("mod", "%"),
    ast.Pow: ("pow", "**"),
    ast.MatMult: ("matmul", "@"),
    ast.BitAnd: ("and_", "&"),
    ast.BitOr: ("or_", "|"),
    ast.BitXor: ("xor", "^"),
    ast.LShift: ("lshift", "<<"),
    ast.RShift: ("rshift", ">>"),
    ast.USub: ("neg", "-"),
    ast.UAdd: ("pos", "+"),
    ast.Invert: ("invert", "~"),
    ast.Eq: ("eq", "=="),
    ast.NotEq: ("ne", "!="),
    ast.Lt: ("lt", "<"),
    ast.LtE: ("le", "<="),
    ast.Gt: ("gt", ">"),
    ast.GtE: ("ge", ">="),
}
SIGNS = dict(OPERATORS.values())
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
COMPARISONS = tuple(_MIRRORED)
# Worked out while compiling, because constants index tuples and decide which branches are compiled at all.
_FOLDED = {"add", "sub", "mul", "neg", "pos", *_MIRRORED}


def _is_literal(value: Value, *kinds: type) -> bool:
    return value.is_constant and type(value.constant) in (bool, int, float, *kinds)


def unary(b: FunctionBuilder, name: str, operand: Item) -> Value:
    value = b.value(operand)
    if arrays.is_array(value):
        return arrays.unary(b, name, value)
    if isinstance(value.type, TensorType):
        return b.operator(f"aten::{TENSOR_OPERATORS[name]}", value)
    if name in _FOLDED and _is_literal(value):
        return b.constant(getattr(operator, name)(value.constant))
    if method := classes.special_method(b, value, f"__{name}__"):
        return method()
    if narrowing.needs_distributing(b, value.type, f"__{name}__"):
        return b.value(narrowing.distribute(b, value, lambda option: unary(b, name, option)))
    return b.operator(f"py::{name}", value)


def binary(b: FunctionBuilder, name: str, first: Item, second: Item, in_place: bool = False) -> Item:
    if isinstance(first, Static) or isinstance(second, Static):
        if (result := _on_statics(b, name, first, second)) is not None:
            return result
    left, right = b.value(first), b.value(second)
    if (result := arrays.binary(b, name, left, right, in_place)) is not None:
        return result
    if TensorType in (type(left.type), type(right.type)):
        if (result := _on_tensors(b, name, left, right, in_place)) is not None:
            return result
    stem = name.rstrip("_")
    forward, backward = f"__{stem}__", f"__{_MIRRORED.get(name, f'r{stem}')}__"
    related = ["__eq__"] if name == "ne" else [f"__i{stem}__"]
    if name in ("eq", "ne") and NONE in (left.type, right.type):
        other = right if left.type is NONE else left
        if not classes.defines(other.type, "__eq__"):
            return narrowing.is_none(b, other, negated=name == "ne")
    if narrowing.needs_distributing(b, left.type, forward, *related):
        return b.value(narrowing.distribute(b, left, lambda option: binary(b, name, option, right, in_place)))
    if narrowing.needs_distributing(b, right.type, backward):
        return b.value(narrowing.distribute(b, right, lambda option: binary(b, name, left, option, in_place)))
    if method := (in_place and classes.special_method(b, left, f"__i{stem}__")) or classes.special_method(
        b, left, forward
    ):
        return method(right)
    if method := classes.special_method(b, right, backward):
        return method(left)
    if name == "ne" and classes.defines(left.type, "__eq__"):
        return narrowing.negate(b, narrowing.truth(b, binary(b, "eq", left, right)))
    return _on_python_values(b, name, left, right, in_place)


def _are_same(b: FunctionBuilder, left: Static, right: Static) -> Value:
    if isinstance(left, flow.Choice):
        return b.operator("py::getitem", b.make_tuple([_are_same(b, each, right) for each in left.options]), left.index)
    return _are_same(b, right, left) if isinstance(right, flow.Choice) else b.constant(left == right)


def _on_statics(b: FunctionBuilder, name: str, left: Item, right: Item) -> Item | None:
    if name == "or_":
        return python_objects.union_of(b, left, right)
    if name == "add" and None not in (parts := [sequences.known_items(b, side) for side in (left, right)]):
        return Group(tuple(item for part in parts for item in part or ()))
    if name in ("eq", "ne") and isinstance(left, Static) and isinstance(right, Static):
        return identical(b, left, right, negated=name == "ne")
    if name in ("eq", "ne") and any(isinstance(side, torch_names.AbsentDType) for side in (left, right)):
        return b.constant(name == "ne")
    return None


def _on_tensors(b: FunctionBuilder, name: str, left: Value, right: Value, in_place: bool) -> Value | None:
    if not all(is_subtype(side.type, TENSOR) or is_subtype(side.type, SCALAR) for side in (left, right)):
        if name in ("eq", "ne") and not any(side.type.children for side in (left, right) if side.type != TENSOR):
            return b.constant(name == "ne")
        return None
    in_place = in_place and isinstance(left.type, TensorType) and name != "matmul"
    return b.operator(f"aten::{TENSOR_OPERATORS[name]}{'_' * in_place}", left, right)


def _on_python_values(b: FunctionBuilder, name: str, left: Value, right: Value, in_place: bool) -> Value:
    kinds = [str] if name in ("eq", "ne") else []
    if name in _FOLDED and _is_literal(left, *kinds) and _is_literal(right, *kinds):
        operands = left.constant, right.constant
        if all(isinstance(each, str) or abs(each) < 2**63 for each in operands):
            return b.constant(getattr(operator, name)(*operands))
    if name == "add" and isinstance(left.type, TupleType) and isinstance(right.type, TupleType):
        return b.make_tuple([*sequences.unpack_tuple(b, left), *sequences.unpack_tuple(b, right)])
    for items, count in ((left, right), (right, left)) if name == "mul" else ():
        if isinstance(items.type, TupleType) and count.type is INT and count.is_constant and count.constant < 64:
            return b.make_tuple(sequences.unpack_tuple(b, items) * count.constant)
    if name == "pow" and (overload := powers.overload_for(b, left, right)):
        return b.emit("py::pow", [left, right], FLOAT if overload == "float" else SCALAR, overload=overload)
    if name == "add":
        left, right = _as_same_sequence(b, left, right), _as_same_sequence(b, right, left)
    augmented = in_place and is_container(left.type) and find_overloads(f"py::i{name.rstrip('_')}")
    try:
        result = b.operator(augmented or f"py::{name}", left, right)
    except (ScriptError, AttributeError) as error:
        if generated := classes.generated_operator(b, name, left, right):
            return generated
        given = f"{describe(left.type)} and {describe(right.type)}"
        raise b.error(f"'{SIGNS[name]}' cannot take {given}", getattr(error, "help", None)) from None
    return _with_proof(b, result, left, right, name == "ne") if name in ("eq", "ne") else result


def _as_same_sequence(b: FunctionBuilder, value: Value, other: Value) -> Value:
    """A schema's list is a tuple in eager torch, where it can be added to another."""
    is_from_torch = is_generic(value.type, "List") and coercion.is_torch_result(value)
    is_beside_tuple = isinstance(other.type, TupleType) or is_generic(other.type, "Tuple")
    return b.operator("py::tuple", value) if is_from_torch and is_beside_tuple else value


def _with_proof(b: FunctionBuilder, test: Value, left: Value, right: Value, negated: bool) -> Value:
    """What equals a value that is not None is not None either."""
    subject, other = (right, left) if left.is_constant else (left, right)
    if other.is_constant and isinstance(other.constant, enum.Enum):
        equal = narrowing.is_member(b, narrowing.negate(b, test) if negated else test, subject, other.constant)
        return narrowing.negate(b, equal) if negated else equal
    if NONE in members(subject.type) and not is_subtype(NONE, other.type):
        proof = without(subject.type, NONE), None
        return narrowing.proving(b, test, subject, *(proof[::-1] if negated else proof))
    return test


def identical(b: FunctionBuilder, left: Item, right: Item, negated: bool) -> Value:
    for one, other in ((left, right), (right, left)):
        if isinstance(other, Value) and other.type is NONE:
            return b.constant(negated) if isinstance(one, Static) else narrowing.is_none(b, one, negated)
    if isinstance(left, Static) and isinstance(right, Static):
        same = _are_same(b, left, right)
        return narrowing.negate(b, same) if negated else same
    values = b.value(left), b.value(right)
    if all(value.type == TENSOR for value in values) and _is_torchs_own(b.definition):
        same = b.operator("torchscript::is_surely_same", *values)
        return narrowing.negate(b, same) if negated else same
    return _with_proof(b, b.emit("py::is_not" if negated else "py::is_", values, BOOL), *values, negated)


def _is_torchs_own(definition: Definition) -> bool:
    """torch's layers ask whether two tensors are one only to save work, so the answer may be no where it is unknown."""
    return str((definition.globals or {}).get("__name__")).startswith("torch.nn.")


def contains(b: FunctionBuilder, items: Item, item: Item) -> Value:
    if isinstance(items, modules.LiveModule | modules.Listed):
        items = Group(tuple(items.elements(b) or ()))
        if (key := constants.evaluated(item)) is not constants.UNKNOWN:
            return b.constant(key in map(constants.evaluated, items.items))
    if isinstance(items, Group) and items.names is not None:
        return b.constant(sequences.known(item) in items.names)
    if isinstance(items, Group) and isinstance(item, Static) and not isinstance(item, Group):
        tests = [partial(_are_same, b, each, item) for each in items.items if isinstance(each, Static)]
        return flow.short_circuit(b, [lambda: b.constant(False), *tests], go_on_if=False)
    if isinstance(items, Group):
        items = Group(tuple(each for each in items.items if not isinstance(each, torch_names.AbsentDType)))
    container = items if isinstance(items, Value) else sequences.iterable(b, items)[0]
    if arrays.is_array(container):
        return arrays.syntax(b, "contains", container, item)
    if isinstance(container.type, TensorType):
        return narrowing.truth(b, b.operator("aten::any", binary(b, "eq", container, item)))
    if method := classes.special_method(b, container, "__contains__"):
        return narrowing.truth(b, method(item))
    value = b.value(item)
    test = b.operator("py::contains", container, value)
    held = sequences.iterable(b, container)[1]
    if NONE in members(value.type) and not is_subtype(NONE, held):
        return narrowing.proving(b, test, value, without(value.type, NONE), None)
    return test


def compare(b: FunctionBuilder, op: ast.cmpop, left: Item, right: Item) -> Item:
    subject = left.node.inputs[0] if isinstance(left, Value) and left.node and left.node.kind == "py::type" else None
    if subject is None or not isinstance(right, Static) or not isinstance(op, ast.Is | ast.Eq | ast.In):
        return _compare(b, op, left, right)
    # `type(x) is int` proves what `isinstance(x, int)` does.
    tests = [lambda: narrowing.is_instance(b, b.narrow(subject), right), lambda: b.value(_compare(b, op, left, right))]
    return flow.short_circuit(b, tests)


def _compare(b: FunctionBuilder, op: ast.cmpop, left: Item, right: Item) -> Item:
    match op:
        case ast.Is() | ast.IsNot():
            return identical(b, left, right, isinstance(op, ast.IsNot))
        case ast.In():
            return contains(b, right, left)
        case ast.NotIn():
            return narrowing.negate(b, contains(b, right, left))
    return binary(b, OPERATORS[type(op)][0], left, right)


def pick(b: FunctionBuilder, first: Item, rest: Callable[[], Item], go_on_if: bool) -> Item:
    """`first and rest`, or `first or rest`: the result is one of the operands."""
    test = narrowing.truth(b, first)

    def stop() -> Item:
        return b.constant(not go_on_if) if first is test else b.narrow(first) if isinstance(first, Value) else first

    return flow.branch(b, test, *((rest, stop) if go_on_if else (stop, rest)))
