"""Checks and casts that the linear-algebra and neural-network families share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import require_same_shape
from opscript.ops.core.staged import CURRENT, Undecided, require
from opscript.types import dtypes


def require_dtype(name: str, x: Tensor, kinds: str) -> None:
    """`kinds` spells the accepted categories: b for bool, i for integer, f for float and c for complex."""
    if "bifc"[dtypes.category(x.dtype)] not in kinds:
        raise NotImplementedError(f"{name} does not support tensors of dtype {x.dtype}")


def require_same_dtype(name: str, first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise RuntimeError(f"{name} needs tensors of one dtype, not {first.dtype} and {other.dtype}")


def require_rank(name: str, x: Tensor, *ranks: int, error: type[Exception] = RuntimeError) -> None:
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        require(False, "{} needs a tensor of rank {}, not shape {}", name, wanted, list(x.shape), error=error)


def require_shape(name: str, x: Tensor, shape: Sequence[int], error: type[Exception] = RuntimeError) -> None:
    require_same_shape(x.shape, shape, name + " has shape {}, where {} is needed", error=error)


def require_all(holds: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """A check on values: `holds` is a bool tensor."""
    require(aten.item(aten.all(holds)), message, error=error)


def decompose_only_if(condition: bool, otherwise: str) -> None:
    """For a composite whose `fast` kernel takes cases that its body does not. `otherwise` says what those depend on."""
    if not condition:
        raise Undecided(otherwise)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector, viewed so that it broadcasts along one dimension of a tensor of that rank."""
    return vector if dim == rank - 1 else aten.reshape(vector, [vector.size, *[1] * (rank - 1 - dim)])


def fresh(result: Tensor, x: Tensor) -> Tensor:
    """The result, or a copy if no step had anything to do: the operator's result may not alias `x`."""
    return aten.clone(x) if result is x else result


def remembered(tables: Callable[..., object]) -> Callable[..., Any]:
    """Cache index or weight tables, which depend on sizes alone, except while they are being staged."""
    cached = functools.lru_cache(maxsize=32)(tables)
    return lambda *arguments: (cached if CURRENT.get() is None else tables)(*arguments)
