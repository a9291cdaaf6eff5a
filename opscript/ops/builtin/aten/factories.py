"""New tensors, from sizes, numbers, lists or the example of another tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import OUT, Body, composite
from opscript.ops.core.devices import place_on
from opscript.ops.core.layouts import preserved
from opscript.ops.core.loops import NUMBER_LISTS, for_each, native_decomposition, py
from opscript.ops.core.memory import copy_of
from opscript.ops.core.operands import Operand, Scalar, Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import fitted, known, number_class
from opscript.ops.core.staged import CURRENT, Staged, StagedNumber, StagedTensor, assume, greatest, is_tensor, require
from opscript.ops.primitives.factories import LIKE, OPTIONS, chosen, full
from opscript.types import Array, dtypes
from opscript.types.dtypes import FLOAT32, DType


def with_requires_grad(*schemas: str) -> list[str]:
    """Each schema, then one with the keyword that torch's Python functions add. Nothing here takes gradients."""
    added = []
    for text in schemas:
        name, _, rest = text.partition("(")
        tail = rest.replace(") -> ", ", bool requires_grad) -> ")
        added.append(f"{name}{'_' if '.' in name else '.'}requires_grad({tail}")
    return [*schemas, *added]


def factory(*schemas: str, **how: Any) -> Callable[[Body], Body]:
    return composite(*with_requires_grad(*schemas), **how)


@composite(
    f"aten::full.requires_grad(SymInt[] size, Scalar fill_value, *, {OPTIONS}, bool requires_grad) -> Tensor",
    traits=Trait.SAME_BITS,
)
def full_with_keyword(
    shape: Sequence[int], value: Scalar, dtype: DType | None, layout: int | None, device: str | None, *_: object
) -> Tensor:
    return aten.full(shape, value, dtype=dtype, device=device)


@composite(f"aten::empty.memory_format_requires_grad(SymInt[] size, *, {LIKE}, bool requires_grad) -> Tensor")
def empty_with_keyword(shape: Sequence[int], *options: Any) -> Tensor:
    return aten.empty(shape, dtype=options[0], device=options[2], memory_format=options[4])


@factory(f"aten::empty_strided(SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor")
def empty_strided(shape: Sequence[int], strides: Sequence[int], *options: Any) -> Tensor:
    length = 1 + sum(greatest(size - 1, 0) * stride for size, stride in zip(shape, strides))
    return aten.as_strided(aten.empty([length], dtype=chosen(FLOAT32, *options)), shape, strides)


@factory(f"aten::empty_permuted(SymInt[] size, int[] physical_layout, *, {OPTIONS}) -> Tensor")
def empty_permuted(shape: Sequence[int], order: Sequence[int], *options: Any) -> Tensor:
    require(sorted(order) == list(range(len(shape))), "{} is not an order of {} dimensions", order, len(shape))
    stored = aten.empty([shape[dim] for dim in order], dtype=chosen(FLOAT32, *options))
    return aten.permute(stored, [order.index(dim) for dim in range(len(shape))])


@factory(f"aten::new_empty(Tensor self, SymInt[] size, *, {OPTIONS}) -> Tensor")
def new_empty(x: Tensor, shape: Sequence[int], *options: Any) -> Tensor:
    return aten.empty(shape, dtype=chosen(x.dtype, *options))


@factory(f"aten::new_empty_strided(Tensor self, SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor")
def new_empty_strided(x: Tensor, shape: Sequence[int], strides: Sequence[int], *options: Any) -> Tensor:
    return empty_strided(shape, strides, chosen(x.dtype, *options))


def _empty_like(x: Array, *options: Any) -> Array:
    if options[4] is None:
        return np.empty_like(x, chosen(x.dtype, *options))
    return copy_of(x, chosen(x.dtype, *options), options[4])


def _in_format(x: Tensor, memory_format: str | None) -> Tensor:
    return x if memory_format is None else aten.to(x, x.dtype, memory_format=memory_format)


@factory(f"aten::empty_like(Tensor self, *, {LIKE}) -> Tensor", layout=preserved(memory_format=5), fast=_empty_like)
def empty_like(x: Tensor, *options: Any) -> Tensor:
    return _in_format(new_empty(x, list(x.shape), *options), options[4])


def _full_like(x: Array, value: Scalar, *options: object) -> Array:
    result = _empty_like(x, *options)
    result[...] = fitted(value, result.dtype)
    return result


@factory(
    f"aten::full_like(Tensor self, Scalar fill_value, *, {LIKE}) -> Tensor",
    traits=Trait.SAME_BITS,
    layout=preserved(memory_format=6),
    fast=_full_like,
)
def full_like(x: Tensor, value: Scalar, *options: Any) -> Tensor:
    return _in_format(new_full(x, list(x.shape), value, *options), options[4])


@factory(
    f"aten::new_full(Tensor self, SymInt[] size, Scalar fill_value, *, {OPTIONS}) -> Tensor",
    traits=Trait.SAME_BITS,
    fast=lambda x, shape, value, *options: full(shape, value, chosen(x.dtype, *options)),
)
def new_full(x: Tensor, shape: Sequence[int], value: Scalar, *options: Any) -> Tensor:
    return aten.full(shape, value, dtype=chosen(x.dtype, *options))


def _declare_constant(name: str, value: bool, make: Callable[..., Array]) -> None:
    """`value` is a bool because that fits every dtype."""
    factory(
        f"aten::{name}(SymInt[] size, *, {OPTIONS}) -> Tensor",
        variants=OUT,
        traits=Trait.SAME_BITS,
        fast=lambda shape, *options: make(shape, chosen(FLOAT32, *options)),
    )(lambda shape, *options: aten.full(shape, int(value), dtype=chosen(FLOAT32, *options)))
    factory(
        f"aten::new_{name}(Tensor self, SymInt[] size, *, {OPTIONS}) -> Tensor",
        traits=Trait.SAME_BITS,
        fast=lambda x, shape, *options: make(shape, chosen(x.dtype, *options)),
    )(lambda x, shape, *options: new_full(x, shape, int(value), *options))
    factory(
        f"aten::{name}_like(Tensor self, *, {LIKE}) -> Tensor",
        traits=Trait.SAME_BITS,
        layout=preserved(memory_format=5),
        fast=lambda x, *options: _full_like(x, value, *options),
    )(lambda x, *options: full_like(x, int(value), *options))


_declare_constant("zeros", False, np.zeros)
_declare_constant("ones", True, np.ones)


@factory(f"aten::scalar_tensor(Scalar s, *, {OPTIONS}) -> Tensor")
def scalar_tensor(value: Scalar, *options: Any) -> Tensor:
    default = dtypes.COMPLEX64 if number_class(value) is complex else FLOAT32
    return aten.full([], value, dtype=chosen(default, *options))


def _eye(rows: int, columns: int, *options: Any) -> Array:
    return np.eye(rows, columns, dtype=chosen(FLOAT32, *options))


@factory(f"aten::eye.m(SymInt n, SymInt m, *, {OPTIONS}) -> Tensor", variants=OUT, traits=Trait.SAME_BITS, fast=_eye)
def eye(rows: int, columns: int, *options: Any) -> Tensor:
    same = aten.eq(aten.unsqueeze(aten.arange(rows), 1), aten.arange(columns))
    return aten.to(same, chosen(FLOAT32, *options))


@factory(
    f"aten::eye(SymInt n, *, {OPTIONS}) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
    fast=lambda n, *rest: _eye(n, n, *rest),
)
def square_eye(size: int, *options: object) -> Tensor:
    return eye(size, size, *options)


def _leaves(data: Any) -> list[Operand]:
    level = [data]
    while level and isinstance(level[0], list | tuple | range):
        require(all(isinstance(row, list | tuple | range) for row in level), _UNEVEN, error=TypeError)
        require(len(set(map(len, level))) == 1, _UNEVEN, error=ValueError)
        level = [item for row in level for item in row]
    return level


_UNEVEN = "the lists that make a tensor must be nested evenly"


def _dtype_of_leaves(leaves: Sequence[object], classes: set[type]) -> DType:
    if not classes <= {*dtypes.OF_NUMBER, np.ndarray, StagedTensor, StagedNumber}:
        known(next((leaf for leaf in leaves if type(leaf) is Staged), None))
        raise TypeError("a tensor is made of numbers, in lists that are nested evenly")
    if classes <= dtypes.OF_NUMBER.keys():
        return dtypes.result_type([dtypes.OF_NUMBER[cls] for cls in classes] or [FLOAT32])
    return dtypes.result_type({x.dtype if is_tensor(x) else dtypes.OF_NUMBER[number_class(x)] for x in leaves})


def _nested_shape(data: object) -> list[int]:
    if not isinstance(data, list | tuple | range):
        return []
    return [len(data), *(_nested_shape(data[0]) if data else ())]


def _staged_leaf(leaf: Operand, dtype: DType) -> Tensor:
    if is_tensor(leaf):
        require(leaf.size == 1, "a tensor among numbers must have one element; use stack", error=ValueError)
        return aten.to(aten.reshape(leaf, []), dtype)
    # A float that is too large for the dtype becomes infinite, where `full` would refuse it.
    return aten.to(aten.full([], leaf, dtype=dtypes.FLOAT64 if dtypes.is_floating(dtype) else dtype), dtype)


def from_data(
    data: object, dtype: DType | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor from a tensor, a number, or lists of numbers nested to any depth."""
    place_on(device)
    if is_tensor(data):
        return aten._to_copy(data, dtype=dtype)
    leaves = _leaves(data)
    classes = set(map(type, leaves))
    dtype, shape = chosen(_dtype_of_leaves(leaves, classes), dtype), _nested_shape(data)
    if not classes <= dtypes.OF_NUMBER.keys():
        parts = [_staged_leaf(leaf, dtype) for leaf in leaves]
        return aten.view(aten.stack(parts), shape) if shape else parts[0]
    require(complex not in classes or dtype.kind in "cb", "complex numbers do not fit in {}", dtype, error=TypeError)
    try:
        values = np.array(leaves, dtype)
    except (OverflowError, ValueError):
        values = np.array([fitted(leaf, dtype) for leaf in leaves], dtype)
    return values.reshape(shape) if CURRENT.get() is None else aten.clone(values.reshape(shape))


_DATA_OPTIONS = "ScalarType? dtype=None, Device? device=None"

for _kind in ("bool", "int", "float", "complex"):
    composite(
        f"aten::tensor.{_kind}({_kind} t, *, {_DATA_OPTIONS}, bool requires_grad=False) -> Tensor",
        f"aten::as_tensor.{_kind}({_kind} t, *, {_DATA_OPTIONS}) -> Tensor",
    )(from_data)
composite(
    f"aten::tensor(t[] data, *, {_DATA_OPTIONS}, bool requires_grad=False) -> Tensor",
    f"aten::tensor.any(Any data, *, {_DATA_OPTIONS}, bool requires_grad=False) -> Tensor",
    f"aten::as_tensor.list(t[] data, *, {_DATA_OPTIONS}) -> Tensor",
)(from_data)


@composite(
    f"aten::as_tensor(Tensor(a) data, *, {_DATA_OPTIONS}) -> Tensor(a)",
    f"aten::as_tensor.any(Any data, {_DATA_OPTIONS}) -> Tensor",
    effects=Effect.ALIASES,
)
def as_tensor(data: object, dtype: DType | None, device: str | None) -> Tensor:
    return aten.to(data, dtype=dtype, device=device) if is_tensor(data) else from_data(data, dtype, device)


@native_decomposition("aten::tensor", "aten::as_tensor.list")
def _from_growing_list(data: object, dtype: DType | None, device: object, requires_grad: bool = False) -> object:
    """For a list of numbers whose length is known only at run time."""
    if not isinstance(data, Staged) or data.type not in NUMBER_LISTS:
        return NotImplemented
    place_on(device)
    length = py.len(data)
    assume(length > 0, "the items settle the dtype")
    usual = dtypes.OF_NUMBER[number_class(py.getitem(data, 0))]
    if dtype is not None and dtype not in (usual, dtypes.FLOAT32, dtypes.FLOAT64):
        return NotImplemented
    made = aten.empty([length], dtype=usual if dtype is None else dtype)
    for_each(length, lambda at: aten.copy_(aten.select(made, 0, at), _staged_leaf(py.getitem(data, at), made.dtype)))
    return made
