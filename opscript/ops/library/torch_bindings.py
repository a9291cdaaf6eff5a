"""What a module generated for torch calls while it is imported. It hands us `torch`, which we never import."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from opscript import types
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.staged import CURRENT, StagedTensor, Undecided, is_tensor, tensor_type
from opscript.ops.eager.calls import Function
from opscript.ops.library.bindings import Bindings, Overload
from opscript.ops.library.conformance import joined, read_only, split_returns
from opscript.ops.library.definitions import Definition, Key, UserOperator, implementations_of
from opscript.ops.library.derivatives import FORMULAS, IN_TORCH, Formula
from opscript.ops.library.torch_autograd import autograd_kernel, in_order, written_tensors
from opscript.ops.library.torch_fakes import SymbolicStage
from opscript.schema import Argument, FunctionSchema
from opscript.types import Array, TensorType, dtypes
from opscript.types.containers import leaves, map_leaves
from opscript.types.values import python_name

TorchTensor: TypeAlias = Any


class TorchBindings(Bindings):
    def __init__(self, namespace: str, torch: Any, *, c_library: str = "", beside: str = "") -> None:
        super().__init__(namespace, c_library=c_library, beside=beside)
        self.torch, self.library = torch, torch.library.Library(namespace, "FRAGMENT")

    def register(self, overloads: tuple[Overload, ...]) -> Function:
        operators = [
            UserOperator(Definition(schema, place, implementations=implementations_of(kernels, place, by_dtype)))
            for schema, kernels, by_dtype, _, place in overloads
        ]
        defined = list(map(self._define, operators))
        return self._function(Overloads(operators[0].name, operators), defined)

    def _define(self, operator: UserOperator) -> Function:
        schema, overload = operator.schema, self._declare(operator.schema)
        written = {
            a.alias_info.before: index for index, a in enumerate(schema.arguments) if a.alias_info and a.is_write
        }
        positions = [written.get(item.alias_info.before) if item.alias_info else None for item in schema.returns]
        if not positions or None in positions or not all(item.is_write for item in schema.returns):
            self._implement(overload, schema, operator)
            return overload
        # `torch.compile` cannot take an operator that returns what it writes, so this one only calls one that does not.
        plain = evolve(schema, name=f"{schema.name}_without_result", returns=())
        self._implement(writer := self._declare(plain), plain, operator)

        def write_and_return(*positional: object, **keywords: object) -> object:
            writer(*positional, **keywords)
            given = in_order(schema, positional, keywords)
            return joined([given[position] for position in positions if position is not None])

        self.library.impl(overload, write_and_return, "CompositeImplicitAutograd")
        return overload

    def _declare(self, schema: FunctionSchema) -> Function:
        self.library.define(str(schema).partition("::")[2])
        packet = getattr(getattr(self.torch.ops, self.namespace), schema.name.partition("::")[2])
        overload: Function = getattr(packet, schema.overload_name or "default")
        return overload

    def _implement(self, overload: Function, schema: FunctionSchema, operator: UserOperator) -> None:
        """`schema` is the operator's, or that with no returns."""

        def real(*positional: object, **keywords: object) -> object:
            return self._run(operator, schema, in_order(schema, positional, keywords))

        def fake(*positional: object, **keywords: object) -> object:
            return self._fake(operator, schema, in_order(schema, positional, keywords))

        # With no device it serves every backend, and calls that have no tensor to dispatch on.
        self.torch.library.register_kernel(overload, None, real, lib=self.library)
        self.torch.library.register_fake(overload, fake, lib=self.library)
        self.library.impl(overload, autograd_kernel(self.torch, schema, overload), "Autograd", with_keyset=True)

        def differentiate(formula: Formula) -> None:
            self.torch.library.register_autograd(overload, formula.backward, setup_context=formula.setup_context)

        IN_TORCH[schema.full_name] = differentiate
        if formula := FORMULAS.get(schema.full_name):
            differentiate(formula)

    def _function(self, overloads: Overloads, defined: Sequence[Function]) -> Function:
        """torch drops the field names of results, so this puts them back. `torch.compile` can trace it."""
        torch, schemas = self.torch, [operator.schema for operator in overloads.operators]
        spellings = {python_name(argument.name): argument.name for schema in schemas for argument in schema.arguments}
        results = [schema.fields and types.named_tuple_class(schema.fields) for schema in schemas]

        def choose(positional: object, keywords: object) -> int:
            given, named = map_leaves(
                lambda leaf: np.empty(0) if leaf is ... else self._plain(leaf), (positional, keywords)
            )
            return overloads.match_values([*given, *named.values()], tuple(named))[1].overload

        if len(schemas) > 1:
            choose = torch.compiler.assume_constant_result(choose)

        def call(*positional: object, **keywords: object) -> object:
            index = choose(*_example(torch, (positional, keywords))) if len(results) > 1 else 0
            result = defined[index](*positional, **{spellings.get(name, name): v for name, v in keywords.items()})
            return result_class(*result) if (result_class := results[index]) else result

        return call

    def _run(self, operator: UserOperator, schema: FunctionSchema, given: Sequence[object]) -> object:
        seen: list[tuple[Array, TorchTensor]] = []  # the arguments' tensors, then the results'

        def to_array(tensor: TorchTensor) -> Array:
            plain, dtype = tensor.detach().resolve_conj().resolve_neg(), _dtype(tensor.dtype)
            seen.append((plain.view(self._bits_dtype(dtype)).numpy().view(dtype), tensor))
            return seen[-1][0]

        def to_result(item: Argument, value: object) -> object:
            if not isinstance(value, np.ndarray):
                return self._torch_dtype(value) if isinstance(value, np.dtype) else value
            shared = [pair for pair in seen if value is pair[0] or np.may_share_memory(value, pair[0])]
            for array, tensor in sorted(shared, key=lambda pair: pair[0] is not value) if item.alias_info else ():
                if (alias := _alias(value, array, tensor, item)) is not None:
                    return alias
            # A fake result is contiguous and shares nothing, and compiled code relies on that.
            fresh = np.array(value, order="C", copy=True if shared or min(value.strides, default=0) < 0 else None)
            bits = fresh.view(f"u{fresh.itemsize}") if fresh.dtype.name in dtypes.IN_ML_DTYPES else fresh
            seen.append((fresh, self.torch.from_numpy(bits).view(self._torch_dtype(fresh.dtype))))
            return seen[-1][1]

        arguments = self._converted(given, to_array)
        self.torch.autograd.graph.increment_version(written_tensors(self.torch, schema, given))
        returns = zip(schema.returns, split_returns(operator.schema, operator.kernel(*arguments)))
        return joined([map_leaves(functools.partial(to_result, item), value) for item, value in returns])

    def _fake(self, operator: UserOperator, schema: FunctionSchema, given: Sequence[object]) -> object:
        torch, stage = self.torch, SymbolicStage(self.torch)
        torch.autograd.graph.increment_version(written_tensors(torch, schema, given))
        device = next((leaf.device for leaf in leaves(given) if isinstance(leaf, torch.Tensor)), "cpu")
        written = {a.alias_info.before: value for a, value in zip(schema.arguments, given) if a.alias_info}

        def to_tensor(value: object) -> object:
            type_ = tensor_type(value) if is_tensor(value) else value
            if value is None:
                return None
            if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
                raise NotImplementedError(f"only tensors of known rank can be faked, not the result of {operator.name}")
            shape = list(map(stage.evaluate, type_.shape))
            return torch.empty(shape, dtype=self._torch_dtype(type_.dtype), device=device)

        def result(index: int, item: Argument) -> object:
            if item.alias_info is None:
                return map_leaves(to_tensor, predicted[index])
            if item.is_write and item.alias_info.before in written:
                return written[item.alias_info.before]
            raise NotImplementedError(f"{operator.full_name} returns a view: describe it with torch's register_fake")

        needs_rule = any(item.alias_info is None for item in schema.returns)
        predicted = split_returns(schema, self._predict(operator, given, stage), "shape rule") if needs_rule else ()
        return joined([result(index, item) for index, item in enumerate(schema.returns)])

    def _predict(self, operator: UserOperator, given: Sequence[object], stage: SymbolicStage) -> object:
        def to_staged(tensor: TorchTensor) -> StagedTensor:
            return StagedTensor(None, TensorType(_dtype(tensor.dtype), tuple(map(stage.size, tensor.shape))))

        def to_zeros(tensor: TorchTensor) -> Array:
            return np.broadcast_to(np.zeros((), _dtype(tensor.dtype)), tuple(map(int, tensor.shape)))

        missing = NotImplementedError(f"{operator.full_name} has no shape rule: add 'Meta' to its entry's 'dispatch'")
        if not operator.has(Key.META) and not operator.has(Key.COMPOSITE):
            raise missing
        rule = operator.on_tensors(Key.META if operator.has(Key.META) else Key.COMPOSITE)
        token = CURRENT.set(stage)
        try:
            return rule(*map_leaves(stage.staged, self._converted(given, to_staged)))
        except (Undecided, TypeError) as error:
            if not operator.has(Key.META):
                raise missing from error
        finally:
            CURRENT.reset(token)
        # The rule needs plain numbers. Asking for them makes torch compile for these sizes alone.
        return rule(*read_only(self._converted(map_leaves(stage.fixed, given), to_zeros)))

    def _converted(self, given: Sequence[object], convert_tensor: Callable[[TorchTensor], object]) -> Any:
        def convert(leaf: object) -> object:
            return convert_tensor(leaf) if isinstance(leaf, self.torch.Tensor) else self._plain(leaf)

        return map_leaves(convert, given, copy=True)

    def _plain(self, value: object) -> object:
        if isinstance(value, self.torch.dtype):
            return _dtype(value)
        if isinstance(value, self.torch.device | self.torch.layout | self.torch.memory_format):
            return str(value).removeprefix("torch.")
        return value

    def _torch_dtype(self, dtype: dtypes.DType) -> object:
        return getattr(self.torch, dtype.name)

    def _bits_dtype(self, dtype: dtypes.DType) -> object:
        """torch hands NumPy only the dtypes that NumPy has by itself."""
        return self._torch_dtype(np.dtype(f"u{dtype.itemsize}") if dtype.name in dtypes.IN_ML_DTYPES else dtype)


@functools.cache
def _dtype(torch_dtype: object) -> dtypes.DType:
    return dtypes.named(str(torch_dtype).removeprefix("torch."))


def _example(torch: Any, value: object) -> Any:
    """A constant that picks the same overload as the value, even while torch traces it. `...` stands for a tensor."""
    if isinstance(value, list | tuple):
        items = [_example(torch, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _example(torch, item) for key, item in value.items()}
    if isinstance(value, (bool, torch.SymBool)):
        return False
    if isinstance(value, (int, torch.SymInt)):
        return 0
    if isinstance(value, (float, torch.SymFloat)):
        return 0.0
    return ... if isinstance(value, torch.Tensor) else value


def _alias(result: Array, array: Array, tensor: TorchTensor, item: Argument) -> TorchTensor | None:
    """A view of `array` as the same view of its tensor, so that the two count their writes together."""
    if result is array and item.is_write:
        return tensor
    steps = [result.ctypes.data - array.ctypes.data, *result.strides]
    if result.dtype != array.dtype or any(step < 0 or step % result.itemsize for step in steps):
        return None
    offset, *strides = (step // result.itemsize for step in steps)
    return tensor.as_strided(result.shape, strides, tensor.storage_offset() + offset)
