"""Staging a tensor operator: decompose it, or keep it and infer its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript import types
from opscript.ir import Block, Kind, Node
from opscript.jit.passes.specialize.contents import ContentStage
from opscript.jit.passes.specialize.values import Rows, StagedList, formula, is_constant, known_type
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import InvalidValue, Staged, StagedTensor, Undecided, least, require, staged_size
from opscript.types import TensorType, Type, dtypes
from opscript.types.dtypes import Category

# What a rule raises when the call cannot work. Anything else means that it could not run on staged values.
REFUSALS = (RuntimeError, IndexError, InvalidValue)

_NUMBER_TYPES = dict(zip(Category, (types.BOOL, types.INT, types.FLOAT, types.COMPLEX)))
_MAX_UNPACKED = 64


class OperatorStage(ContentStage):
    may_write = True  # whether anything in the whole graph writes to a tensor

    def call(self, operator: Operator, arguments: Sequence[Any]) -> Any:
        """An operator as a composite calls it: lists of known length come and go as Python's own."""
        result = self.stage(operator, list(arguments))
        return self.exposed(result) if isinstance(result, StagedList) else result

    def exposed(self, value: Any) -> Any:
        if isinstance(value, StagedList) and (items := self.items_of(value)) is not None:
            return [self.exposed(item) for item in items]
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self.exposed, value))
        return self.constant(value) if isinstance(value, np.ndarray) else value

    def stage(self, operator: Operator, given: Sequence[Any], declared: Sequence[Type] | None = None) -> Any:
        """The result, packed as a kernel's is. Raises one of `REFUSALS` if the call cannot work."""
        declared = [item.type for item in operator.schema.returns] if declared is None else declared
        arguments = [self.exposed(argument) for argument in given]
        assert self.keep is not None
        mark = len(self.block.body)
        try:
            if special := _SPECIAL.get(operator.full_name):
                return special(self, operator, *arguments)
            if operator.decomposition is not None and not self.keep(operator):
                return operator.decomposition(*arguments)
            return self._kept(operator, given, arguments, declared)
        except REFUSALS:
            raise
        except Exception as error:
            reason = f"it depends on {error}" if isinstance(error, Undecided) else "it cannot be staged"
        self._retract(mark)
        if operator.decomposition is not None and operator.shape_rule is not None:
            try:
                return self._kept(operator, given, arguments, declared, operator.shape_rule)
            except Undecided:
                pass
        node = self.emit_operator(operator, given, declared)
        self.result.reasons[node] = reason
        return _packed([self.lift(output) for output in node.outputs])

    def _retract(self, mark: int) -> None:
        """Undo a decomposition that stopped half-way. Lists that it put in the graph stay."""
        added = self.block.body[mark:]
        self.block.body[mark:] = [node for node in added if node in self.discardable]

    def emit_operator(self, operator: Operator, arguments: Sequence[Any], results: Sequence[Type]) -> Node:
        formal = [argument.type for argument in operator.schema.arguments]
        reads_only = self.infers and operator.is_pure and operator.name.startswith("aten::")
        inputs = [
            self.materialize(self.exposed(argument) if reads_only else argument, formal[i] if i < len(formal) else None)
            for i, argument in enumerate(arguments)
        ]
        if writes_tensors(operator):
            self.forget_contents()
        return self.emit(operator.name, inputs, results, overload=operator.overload_name)

    def _kept(
        self,
        operator: Operator,
        given: Sequence[Any],
        arguments: Sequence[Any],
        declared: Sequence[Type],
        rule: Callable[..., Any] | None = None,
    ) -> Any:
        rule = rule or operator.decomposition or operator.shape_rule
        if rule is None:
            raise Undecided("a kernel with no shape rule")
        if self.is_exact and rule is operator.shape_rule:
            found = rule(*arguments)  # native code has no kernel to make the rule's checks
        else:
            was_scratch, self.is_scratch = self.is_scratch, True
            try:
                with self.inside(Block()):
                    found = rule(*arguments)
            finally:
                self.is_scratch = was_scratch
        results = list(found) if len(declared) > 1 else [found][: len(declared)]
        contents = None
        if operator.is_pure and isinstance(found, TensorType):
            contents = self.compute_contents(operator, arguments, found)
        elif operator.is_pure and isinstance(found, StagedTensor):
            contents = self.contents_of(found)
        if contents is not None and contents.dtype != object and self.is_exact and not self.may_write:
            return self.constant(contents, frozen=True)
        node = self.emit_operator(operator, given, [self._result_type(*pair) for pair in zip(results, declared)])
        if contents is not None:
            self.contents[node.output] = contents
            self.discardable.add(node)
        if self.is_exact and _returns_self(operator):
            return arguments[0]
        if operator.is_pure and results and all(map(self._is_plain, results)):
            self.discardable.add(node)
        return _packed([self._described(*pair) for pair in zip(results, node.outputs)])

    def _is_plain(self, result: Any) -> bool:
        """Whether a rule has given the result itself, in terms that mean the same outside the rule."""
        if isinstance(result, tuple | list):
            return all(map(self._is_plain, result))
        return is_constant(result) or self.in_scope(formula(result))

    def _result_type(self, result: Any, declared: Type) -> Type:
        type_ = result if isinstance(result, Type) else known_type(result) if isinstance(result, Staged) else declared
        return self.scoped(type_) if types.is_assignable(type_, declared) else declared

    def _described(self, result: Any, value: Any) -> Any:
        """The stand-in for an output, given what the rule said of it."""
        if isinstance(result, list | tuple) and not self._is_plain(result):
            declared = (
                value.type.children if isinstance(value.type, types.TupleType) else value.type.children * len(result)
            )
            kind = Kind.LIST_UNPACK if isinstance(result, list) else Kind.TUPLE_UNPACK
            node = self.emit_safe(kind, [value], list(map(self._result_type, result, declared)))
            result = type(result)(map(self._described, result, node.outputs))
            return self.adopt(result, value.type)
        if not self._is_plain(result) or (result is None and value.type is not types.NONE):
            return self.lift(value)
        return self.adopt(_detached(result), value.type)

    def _item(self, operator: Operator, tensor: Any) -> Any:
        require(tensor.size == 1, "a tensor of shape {} is not one number", list(tensor.shape))
        if (contents := self.contents_of(tensor)) is not None:
            return contents.item()
        return self.lift(self.emit_operator(operator, [tensor], [_NUMBER_TYPES[dtypes.category(tensor.dtype)]]).output)

    def _unbind(self, operator: Operator, tensor: Any, dim: Any) -> StagedList:
        require(tensor.ndim > 0, "a tensor of rank 0 has no rows", error=IndexError)
        dim = wrap_dim(dim, tensor.ndim)
        return self._pieces(operator, [tensor, dim], tensor.shape[dim], lambda index: aten.select(tensor, dim, index))

    def _split(self, operator: Operator, tensor: Any, length: Any, dim: Any) -> Any:
        require(tensor.ndim > 0, "a tensor of rank 0 cannot be split")
        dim = wrap_dim(dim, tensor.ndim)
        size = tensor.shape[dim]
        require((length > 0) | ((length == 0) & (size == 0)), "cannot split size {} into pieces of {}", size, length)
        count = 1 if length == 0 else self.scalar("max", (size + length - 1) // length, 1)

        def piece(index: Any) -> Any:
            return aten.slice(tensor, dim, index * length, least(index * length + length, size))

        return self._pieces(operator, [tensor, length, dim], count, piece)

    def _pieces(self, operator: Operator, arguments: list[Any], count: Any, piece: Callable[[Any], Any]) -> StagedList:
        """A list of views that is read without being built."""
        node = self.emit_operator(operator, arguments, [types.list_of(types.TENSOR)])
        self.discardable.add(node)
        if self.keep and self.keep(operator) and isinstance(count, int) and count <= _MAX_UNPACKED:
            with self.inside(Block()):  # the operator stays, so its pieces come from it and not from new views
                shapes = [piece(index).type for index in range(count)]
            items = self.emit_safe(Kind.LIST_UNPACK, node.outputs, list(map(self.scoped, shapes))).outputs
            return StagedList(None, node.output.type, self.block, list(map(self.lift, items)))
        return StagedList(node.output, node.output.type, self.block, Rows(lambda: count, piece))

    def _join(self, operator: Operator, tensors: Any, dim: Any) -> Any:
        """`stack` or `cat`, which for a list of unknown length start from its items laid one after another."""
        declared = [types.TENSOR]
        if isinstance(tensors, list):
            assert self.keep is not None
            if operator.decomposition is not None and not self.keep(operator):
                return operator.decomposition(tensors, dim)
            return self._kept(operator, [tensors, dim], [tensors, dim], declared)
        value, item = self.realize(tensors), tensors.item_type
        if not isinstance(item, TensorType) or item.shape is None:
            raise Undecided("a list of tensors of unknown rank")
        stacks = operator.name == "aten::stack"
        dim = wrap_dim(dim, len(item.shape) + stacks)
        if not self.is_exact:
            shape = (*item.shape[:dim], None, *item.shape[dim + (not stacks) :])
            known = TensorType(item.dtype, shape if stacks or item.shape != (0,) else None)
            return self.lift(self.emit_operator(operator, [Staged(value, value.type), dim], [known]).output)
        require(stacks or len(item.shape) > 0, "tensors of rank 0 cannot be concatenated")
        inputs = [value, self.materialize(0)]
        rows = self.lift(self.emit("aten::stack", inputs, [TensorType(item.dtype, (None, *item.shape))]).output)
        moved = aten.contiguous(aten.movedim(rows, 0, dim))
        return moved if stacks else aten.flatten(moved, dim, dim + 1)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "aten::item": OperatorStage._item,
    "aten::unbind.int": OperatorStage._unbind,
    "aten::split.Tensor": OperatorStage._split,
    "aten::stack": OperatorStage._join,
    "aten::cat": OperatorStage._join,
}


def writes_tensors(operator: Operator) -> bool:
    if operator.effects & (Effect.WRITES | Effect.EXTERNAL):
        return True
    written = (argument.type for argument in operator.schema.arguments if argument.is_write)
    return any(map(types.contains_tensor, written))


def _returns_self(operator: Operator) -> bool:
    """Whether it is a built-in operator that writes to the elements of its first argument, and returns that."""
    returns, arguments = operator.schema.returns, operator.schema.arguments
    return operator.name.startswith("aten::") and len(returns) == 1 and returns[0].is_write and arguments[0].is_write


def _packed(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _detached(result: Any) -> Any:
    """A plain result with no ties to the nodes that the rule made."""
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(_detached, result))
    return staged_size(formula(result)) if isinstance(result, Staged) else result
