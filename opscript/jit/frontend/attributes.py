"""Attributes and methods. Those of built-in types are operators, found by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.errors import ScriptError, did_you_mean
from opscript.ir import Value
from opscript.jit.frontend import (
    arrays,
    classes,
    dispatch,
    intrinsics,
    named_tuples,
    narrowing,
    numpy_names,
    shape_writes,
    torch_names,
)
from opscript.jit.frontend.inference import describe
from opscript.jit.frontend.items import Arguments, Item, Partial, Static
from opscript.jit.frontend.records import record
from opscript.ops.core import naming
from opscript.ops.core.registry import find_overloads, names_in
from opscript.types import NONE, SCALAR, ClassType, TensorType, TupleType, Type, UnionType, is_subtype

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_NAMESPACES = {"List": "list", "Dict": "dict", "Set": "set", "Tuple": "tuple", "str": "str", "Range": "range"}
_NAMESPACES |= {"ScalarType": "dtype", "Device": "device", "AnyClassType": "class", "Generator": "generator"}


def _namespace(type_: Type) -> str | None:
    if isinstance(type_, TensorType | TupleType):
        return "tensor" if isinstance(type_, TensorType) else "tuple"
    return "number" if is_subtype(type_, SCALAR) else _NAMESPACES.get(getattr(type_, "name", ""))


def attribute(b: FunctionBuilder, owner: Value, name: str) -> Item:
    type_ = owner.type
    if type_ is NONE and b.is_helper:  # other callers may pass more than None
        b.fail(AttributeError, f"'NoneType' object has no attribute '{name}'")
    if arrays.is_array(owner):
        return numpy_names.attribute(b, owner, name)
    if isinstance(type_, ClassType):
        return classes.instance_attribute(b, owner, name)
    if isinstance(type_, TupleType) and (found := named_tuples.attribute(b, owner, name)):
        return found
    if (namespace := _namespace(type_)) is None and isinstance(type_, UnionType):
        return _of_union(b, owner, name)
    if namespace == "tensor" and (view := shape_writes.as_view(b, owner, name)):
        return view
    if method := intrinsics.METHODS.get(f"{namespace}::{name}"):
        return Partial(method, (owner,))
    if getter := find_overloads(f"{namespace}::{naming.PROPERTY_PREFIX}{name}"):
        return b.operator(getter, owner)
    if (
        overloads := naming.find_member("Tensor", name)
        if namespace == "tensor"
        else find_overloads(f"{namespace}::{name}")
    ):
        return Partial(dispatch.OperatorName(overloads), (owner,))
    if found := numpy_names.other_attribute(b, owner, namespace, name):
        return found
    raise _no_such_attribute(b, type_, namespace, name)


def _no_such_attribute(b: FunctionBuilder, type_: Type, namespace: str | None, name: str) -> ScriptError:
    if isinstance(type_, TupleType) and type_.fields is not None:
        message = f"Unknown attribute to named tuple: '{name}'; its fields are {', '.join(type_.fields)}"
        return b.error(message, did_you_mean(name, type_.fields))
    if namespace == "tuple":
        return b.error(f"Getting attributes of tuples is not supported: {type_} has no field '{name}'", "use an index")
    names = naming.member_names("Tensor") if namespace == "tensor" else names_in(namespace) if namespace else []
    hint = did_you_mean(name, [each.removeprefix(naming.PROPERTY_PREFIX) for each in names])
    if namespace == "tensor" and name in naming.SHAPE_WRITES:
        hint = f"an array keeps its shape; assign the result instead, as in x = x.{naming.SHAPE_WRITES[name]}(...)"
    is_torchs = namespace == "tensor" and torch_names.in_torch(f"Tensor.{name}") is not None
    return (b.unsupported if is_torchs else b.error)(f"{describe(type_)} has no attribute '{name}'", hint)


@record
class _MethodOfUnion(Static):
    name: str

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        owner, *rest = arguments.positional

        def call_on(option: Value) -> Item:
            return b.call(
                attribute(b, option, self.name), Arguments(list(rest), arguments.keywords, arguments.expected)
            )

        return b.value(narrowing.distribute(b, b.value(owner), call_on, AttributeError))


def _of_union(b: FunctionBuilder, owner: Value, name: str) -> Item:
    if b.called is b.at:
        return Partial(_MethodOfUnion(name), (owner,))
    return b.value(narrowing.distribute(b, owner, lambda option: attribute(b, option, name), AttributeError))


def store(b: FunctionBuilder, owner: Item, name: str, item: Item, declared: Type | None = None) -> None:
    if isinstance(owner, Static):
        owner.set_attribute(b, name, item)
    elif isinstance(owner.type, ClassType):
        classes.store_attribute(b, owner, name, item, declared)
    elif arrays.is_array(owner) and name == "shape":
        shape_writes.assign_shape(b, owner, item)
    elif isinstance(owner.type, UnionType):
        narrowing.distribute(b, owner, lambda option: store(b, option, name, item))  # type: ignore[arg-type,return-value]
    elif isinstance(owner.type, TupleType) and name in (owner.type.fields or ()):
        raise b.error(f"the field '{name}' of a named tuple cannot be assigned", f"use _replace({name}=...)")
    else:
        raise b.error(f"the attribute '{name}' of {describe(owner.type)} cannot be assigned")
