"""Staging a tensor operator: decompose it, or keep it and infer its results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from opscript import types
from opscript.ir import Block, Kind, Node, Value
from opscript.jit.passes.effects import writes_tensors
from opscript.jit.passes.specialize import ndarrays
from opscript.jit.passes.specialize.checks import REFUSALS
from opscript.jit.passes.specialize.contents import Contents
from opscript.jit.passes.specialize.devices import Devices, devices_in
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import (
    Known,
    Rows,
    StagedList,
    formula,
    is_constant,
    known_type,
    packed,
    tuple_like,
    unpacked,
)
from opscript.ops.core.declare import staged_in_layout
from opscript.ops.core.loops import for_each, py
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.registry import BUILTIN_NAMESPACES, aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import (
    Int,
    InvalidValue,
    Staged,
    StagedNumber,
    StagedTensor,
    Undecided,
    assume,
    greatest,
    least,
    require,
    staged_size,
)
from opscript.types import TensorType, Type, dtypes
from opscript.types.dtypes import Category

_NUMBER_TYPES = dict(zip(Category, (types.BOOL, types.INT, types.FLOAT, types.COMPLEX)))
_MAX_UNPACKED = 64


class Operators:
    def __init__(
        self,
        residual: Residual,
        contents: Contents,
        keep: Callable[[Operator], bool],
        freezes_contents: bool,
        for_gradients: bool,
    ) -> None:
        """`keep` names the composites that stay whole. If it `freezes_contents`, known tensors become constants."""
        self.residual, self.scopes, self.contents = residual, residual.scopes, contents
        self.keep, self.freezes_contents, self.for_gradients = keep, freezes_contents, for_gradients
        self.devices = Devices(residual.graph)
        self.is_native = residual.mode is Mode.NATIVE
        self._given_out: list[Known] = []  # the results that the rules which are running have got

    def call(self, operator: Operator, arguments: Sequence[Known]) -> Known:
        """An operator as a rule calls it: lists of known length come and go as Python's own."""
        result = self.stage(operator, arguments)
        self._given_out.append(self.residual.exposed(result) if isinstance(result, StagedList) else result)
        return self._given_out[-1]

    def stage(self, operator: Operator, given: Sequence[Known], declared: Sequence[Type] | None = None) -> Known:
        """The result, packed as a kernel's is. Raises one of `REFUSALS` if the call cannot work."""
        declared = [item.type for item in operator.schema.returns] if declared is None else declared
        arguments = [self.residual.exposed(argument) for argument in given]
        if self.residual.mode is not Mode.INFER:  # native code has one device
            return self._stage(operator, given, arguments, declared)
        if Trait.CROSSES_DEVICES in operator.traits and len(devices_in(arguments)) > 1:
            return packed(self.residual.lift_outputs(self.emit(operator, given, declared)))
        with self.devices.staging(arguments, is_kept=operator.decomposition is None or self.keep(operator)):
            return self._stage(operator, given, arguments, declared)

    def _stage(
        self, operator: Operator, given: Sequence[Known], arguments: Sequence[Known], declared: Sequence[Type]
    ) -> Known:
        if (found := self.decompose_natively(operator, arguments)) is not NotImplemented:
            return found
        mark = len(self.scopes.block.body)
        try:
            if special := SPECIAL_RULES.get(operator.full_name):
                return self._run(operator, functools.partial(special, self, operator), arguments)
            return self._decompose_or_keep(operator, given, arguments, declared)
        except Undecided as error:
            reason = f"it depends on {error}"
        self.residual.retract(mark)
        if operator.decomposition is not None and operator.shape_rule is not None:
            with contextlib.suppress(Undecided):
                return self._kept(operator, operator.shape_rule, given, arguments, declared)
        node = self.emit(operator, given, declared)
        self.residual.reasons[node] = reason
        return packed(self.residual.lift_outputs(node))

    def decompose_natively(self, operator: Operator, arguments: Sequence[Known]) -> Known:
        """The result of the operator's decomposition for native code, or NotImplemented."""
        if operator.native_decomposition is None or not self.is_native:
            return NotImplemented
        mark = len(self.scopes.block.body)
        try:
            return self._run(operator, operator.native_decomposition, arguments)
        except Undecided:
            self.residual.retract(mark)
            return NotImplemented

    def emit(self, operator: Operator, arguments: Sequence[Known], results: Sequence[Type]) -> Node:
        """A node that calls the operator."""
        residual, formal = self.residual, operator.schema.arguments
        if residual.mode.infers and operator.is_pure and operator.has_value_lists:
            arguments = [residual.exposed(argument) for argument in arguments]  # it gets copies, so lists stay known
        inputs = [
            residual.materialize(argument, formal[at].type if at < len(formal) else None)
            for at, argument in enumerate(arguments)
        ]
        if writes_tensors(operator):
            self.contents.forget()
        return residual.emit(operator.name, inputs, list(map(self.devices.placed, results)), operator.overload_name)

    def _run(self, operator: Operator, rule: Callable[..., Known], arguments: Sequence[Known]) -> Known:
        """Run one of an operator's rules. An error that the program cannot have caused is ours, and is not caught."""
        mark = len(self._given_out)
        try:
            return rule(*arguments)
        except (Undecided, *REFUSALS):
            raise
        except ArithmeticError as error:  # from the program's own constants, such as a stride of 0
            raise Undecided(f"a call that raises {error!r}") from None
        except Exception as error:
            if operator.namespace not in BUILTIN_NAMESPACES:  # a user's rule need not work on stand-ins
                raise Undecided(f"code that raises {error!r} while compiling") from None
            if isinstance(error, TypeError | AttributeError) and (
                opaque := _find_opaque([arguments, self._given_out[mark:]])
            ):
                raise Undecided(f"a value of type {opaque[0].type}") from None
            raise
        finally:
            del self._given_out[mark:]

    def _decompose_or_keep(
        self, operator: Operator, given: Sequence[Known], arguments: Sequence[Known], declared: Sequence[Type]
    ) -> Known:
        if operator.decomposition is not None and not self.keep(operator):
            body = operator.decomposition
            if self.for_gradients and operator.layout:
                body = functools.partial(staged_in_layout, body, operator.layout)
            return self._run(operator, body, arguments)
        if (rule := operator.decomposition or operator.shape_rule) is None:
            raise Undecided("a kernel with no shape rule")
        return self._kept(operator, rule, given, arguments, declared)

    def _kept(
        self,
        operator: Operator,
        rule: Callable[..., Known],
        given: Sequence[Known],
        arguments: Sequence[Known],
        declared: Sequence[Type],
    ) -> Known:
        residual, first = self.residual, arguments[0] if arguments else None
        if self.is_native:
            found = self._run(operator, rule, arguments)  # native code has no kernel to make the rule's checks
            settled = [self._settled(argument) for argument in arguments]
            if any(new is not old for new, old in zip(settled, arguments)):
                given = arguments = settled
                found = self._run(operator, rule, arguments)
        else:
            with residual.scratch():
                found = self._run(operator, rule, arguments)
        results = unpacked(found, len(declared))
        contents = None
        if operator.is_pure and isinstance(found, TensorType):
            contents = self.contents.compute(operator, arguments, found)
        elif operator.is_pure and isinstance(found, StagedTensor):
            contents = self.contents.of(found)
        if contents is not None and contents.dtype != object and self.freezes_contents:
            return residual.constant(contents, frozen=True)
        node = self.emit(operator, given, list(map(self._result_type, results, declared)))
        if contents is not None:
            self.contents.remember(node.output, contents)
            residual.discardable.add(node)
        if self.is_native and operator.is_in_place and operator.is_primitive:
            return first
        if operator.is_pure and results and all(map(self._is_plain, results)):
            residual.discardable.add(node)
        return packed(list(map(self._described, results, node.outputs)))

    def _settled(self, argument: Known) -> Known:
        """A view whose sizes are the constants that guards have made them. Lowering tells a size of 1 by its form."""
        residual = self.residual
        if isinstance(argument, list):
            items = [self._settled(item) for item in argument]
            return items if any(new is not old for new, old in zip(items, argument)) else argument
        if not isinstance(argument, StagedTensor) or argument.type.shape is None:
            return argument
        if (shape := residual.guards.settled_shape(argument.type.shape)) == argument.type.shape:
            return argument
        inputs = [residual.materialize(each) for each in (argument, list(map(staged_size, shape)), False)]
        return residual.lift(residual.emit_safe("aten::expand", inputs, [TensorType(argument.dtype, shape)]).output)

    def _is_plain(self, result: Known) -> bool:
        """Whether a rule has given the result itself, in terms that mean the same outside the rule."""
        if isinstance(result, tuple | list):
            return all(map(self._is_plain, result))
        return is_constant(result) or self.scopes.in_scope(formula(result))

    def _result_type(self, result: Known, declared: Type) -> Type:
        type_ = result if isinstance(result, Type) else known_type(result) if isinstance(result, Staged) else declared
        type_ = ndarrays.as_declared(type_, declared)
        return self.scopes.scoped(type_) if types.is_assignable(type_, declared) else declared

    def _described(self, result: Known, value: Value) -> Known:
        """The stand-in for an output, given what the rule said of it."""
        residual, is_plain = self.residual, self._is_plain(result)
        if isinstance(result, list | tuple) and not is_plain:
            is_tuple = isinstance(value.type, types.TupleType)
            declared = value.type.children if is_tuple else value.type.children * len(result)
            kind = Kind.LIST_UNPACK if isinstance(result, list) else Kind.TUPLE_UNPACK
            node = residual.emit_safe(kind, [value], list(map(self._result_type, result, declared)))
            items = list(map(self._described, result, node.outputs))
            return residual.adopt(items if isinstance(result, list) else tuple_like(result, items), value.type)
        if not is_plain or (result is None and value.type is not types.NONE):
            return residual.lift(value)
        return residual.adopt(_detached(result), value.type)

    def _item(self, operator: Operator, tensor: StagedTensor) -> Known:
        require(tensor.size == 1, "a tensor of shape {} is not one number", list(tensor.shape))
        if (contents := self.contents.of(tensor)) is not None:
            return contents.item()
        return self.residual.lift(self.emit(operator, [tensor], [_NUMBER_TYPES[dtypes.category(tensor.dtype)]]).output)

    def _unbind(self, operator: Operator, tensor: StagedTensor, dim: int) -> StagedList:
        require(tensor.ndim > 0, "a tensor of rank 0 has no rows", error=IndexError)
        dim = wrap_dim(dim, tensor.ndim)
        return self._pieces(operator, [tensor, dim], tensor.shape[dim], lambda index: aten.select(tensor, dim, index))

    def _split(self, operator: Operator, tensor: StagedTensor, length: Int, dim: int) -> StagedList:
        require(tensor.ndim > 0, "a tensor of rank 0 cannot be split")
        dim = wrap_dim(dim, tensor.ndim)
        size = tensor.shape[dim]
        require((length > 0) | ((length == 0) & (size == 0)), "cannot split size {} into pieces of {}", size, length)
        count = 1 if length == 0 else greatest((size + length - 1) // length, 1)

        def piece(index: Int) -> Known:
            return aten.slice(tensor, dim, index * length, least(index * length + length, size))

        return self._pieces(operator, [tensor, length, dim], count, piece)

    def _pieces(
        self, operator: Operator, arguments: list[Known], count: Int, piece: Callable[[Int], Known]
    ) -> StagedList:
        """A list of views that is read without being built."""
        residual = self.residual
        node = self.emit(operator, arguments, [types.list_of(types.TENSOR)])
        residual.discardable.add(node)
        if self.keep(operator) and isinstance(count, int) and count <= _MAX_UNPACKED:
            with self.scopes.inside(Block()):  # the operator stays, so its pieces come from it and not from new views
                shapes = [known_type(piece(index)) for index in range(count)]
            unpacking = residual.emit_safe(Kind.LIST_UNPACK, node.outputs, list(map(self.scopes.scoped, shapes)))
            return residual.new_list(node.output.type, residual.lift_outputs(unpacking))
        return StagedList(node.output, node.output.type, self.scopes.block, Rows(lambda: count, piece))

    def _join(self, operator: Operator, tensors: Known, dim: int) -> Known:
        """`stack` or `cat`, which for a list of unknown length start from its items laid one after another."""
        if not isinstance(tensors, StagedList):
            return self._decompose_or_keep(operator, [tensors, dim], [tensors, dim], [types.TENSOR])
        residual, stacks = self.residual, operator.name == "aten::stack"
        if tensors.fixed_length is not None or (tensors.is_argument and isinstance(tensors.items, Rows)):
            return _joined_in_loop(tensors, dim, stacks)
        value, item = residual.realize(tensors), tensors.item_type
        if not isinstance(item, TensorType) or item.shape is None:
            raise Undecided("a list of tensors of unknown rank")
        require(stacks or len(item.shape) > 0, "tensors of rank 0 cannot be concatenated")
        dim = wrap_dim(dim, len(item.shape) + stacks)
        if not self.is_native:
            shape = (*item.shape[:dim], None, *item.shape[dim + (not stacks) :])
            known = TensorType(item.dtype, shape if stacks or item.shape != (0,) else None)
            return residual.lift(self.emit(operator, [Staged(value, value.type), dim], [known]).output)
        if not stacks and item.shape[dim] is None:
            return residual.lift_tensor(residual.emit("aten::cat", [value, residual.materialize(dim)], [item]).output)
        if not stacks:  # `stack` would raise another class
            require(py.len(tensors) > 0, "there are no tensors to join", error=InvalidValue)
        stacked = TensorType(item.dtype, (None, *item.shape))
        rows = residual.lift_tensor(residual.emit("aten::stack", [value, residual.materialize(0)], [stacked]).output)
        moved = aten.contiguous(aten.movedim(rows, 0, dim))
        return moved if stacks else aten.flatten(moved, dim, dim + 1)


# The operators that make a number from a tensor, or that make or take a list of any length.
SPECIAL_RULES: dict[str, Callable[..., Known]] = {
    "aten::item": Operators._item,
    "aten::unbind.int": Operators._unbind,
    "aten::split.Tensor": Operators._split,
    "aten::stack": Operators._join,
    "aten::cat": Operators._join,
}


def _joined_in_loop(tensors: StagedList, dim: int, stacks: bool) -> Known:
    """`stack` or `cat` of the caller's like tensors, each of which is copied once, to its place."""
    count = py.len(tensors)
    assume(count > 0, "there are tensors to join")
    first = py.getitem(tensors, 0)
    require(stacks or first.ndim > 0, "tensors of rank 0 cannot be concatenated")
    dim = wrap_dim(dim, first.ndim + stacks)
    joined = aten.empty([*first.shape[:dim], count, *first.shape[dim:]], dtype=first.dtype)
    for_each(count, lambda index: aten.copy_(aten.select(joined, dim, index), py.getitem(tensors, index)))
    return joined if stacks else aten.flatten(joined, dim, dim + 1)


def _find_opaque(value: Known) -> list[Staged]:
    """The stand-ins that are neither tensors nor numbers of one class, which is all that rules are written for."""
    if isinstance(value, tuple | list):
        return [found for item in value for found in _find_opaque(item)]
    if isinstance(value, StagedNumber):
        return [] if value.type in _NUMBER_TYPES.values() else [value]
    return [value] if isinstance(value, Staged) and not isinstance(value, StagedTensor) else []


def _detached(result: Known) -> Known:
    """A plain result with no ties to the nodes that the rule made."""
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(_detached, result))
    return staged_size(formula(result)) if isinstance(result, Staged) else result
