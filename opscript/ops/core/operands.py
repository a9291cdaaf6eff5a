"""The types that operators' bodies are written against. Each covers a run-time value and its staged stand-in.

A staged number goes wherever a number would, so bodies annotate it as the `bool`, `int` or `float` that it stands for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar, overload

from opscript.types.dtypes import DType
from opscript.types.values import Typed


class Tensor(Protocol):
    """An array or a staged tensor. Anything more is asked of an operator: `aten.mul(x, y)`, never `x * y`."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...


Scalar: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Tensor | Scalar
Argument: TypeAlias = "Operand | Typed | str | DType | Sequence[Argument] | None"


class Element(Protocol):
    """What a pointwise formula computes on: all the elements of an array at once, or one in generated code."""

    @property
    def dtype(self) -> DType: ...
    def __neg__(self) -> Element: ...
    def __invert__(self) -> Element: ...
    def __add__(self, other: Term, /) -> Element: ...
    def __radd__(self, other: Scalar, /) -> Element: ...
    def __sub__(self, other: Term, /) -> Element: ...
    def __rsub__(self, other: Scalar, /) -> Element: ...
    def __mul__(self, other: Term, /) -> Element: ...
    def __rmul__(self, other: Scalar, /) -> Element: ...
    def __truediv__(self, other: Term, /) -> Self: ...
    def __rtruediv__(self, other: Scalar, /) -> Element: ...
    def __and__(self, other: Term, /) -> Element: ...
    def __or__(self, other: Term, /) -> Element: ...
    def __xor__(self, other: Term, /) -> Element: ...
    def __lt__(self, other: Term, /) -> Element: ...
    def __le__(self, other: Term, /) -> Element: ...
    def __gt__(self, other: Term, /) -> Element: ...
    def __ge__(self, other: Term, /) -> Element: ...
    def __eq__(self, other: Term, /) -> Element: ...  # type: ignore[override]
    def __ne__(self, other: Term, /) -> Element: ...  # type: ignore[override]


Term: TypeAlias = Element | Scalar  # a number takes the dtype of the element beside it

Result = TypeVar("Result", covariant=True)
Pair: TypeAlias = tuple[Tensor, Tensor]
Triple: TypeAlias = tuple[Tensor, Tensor, Tensor]


class Gives(Protocol[Result]):
    """An operator, or by attribute one of its overloads. Its schema checks the arguments when it is called."""

    def __call__(self, /, *arguments: Argument, **keywords: Argument) -> Result: ...
    def __getattr__(self, overload: str) -> Gives[Result]: ...


class PerDimension(Protocol):
    @overload
    def __call__(self, x: Tensor, /) -> list[int]: ...
    @overload
    def __call__(self, x: Tensor, dim: int, /) -> int: ...


class Aten(Protocol):
    """`aten` to a type checker. An operator gives a tensor unless it is listed. A test checks the list."""

    def __getattr__(self, name: str) -> Gives[Tensor]: ...
    def __getitem__(self, name: str) -> Gives[Tensor]: ...

    Bool: Gives[bool]
    is_contiguous: Gives[bool]
    Int: Gives[int]
    Float: Gives[float]
    item: Gives[Any]  # the dtype decides the class
    result_type: Gives[DType]
    tolist: Gives[object]
    setitem: Gives[None]
    size: PerDimension
    stride: PerDimension

    broadcast_tensors: Gives[list[Tensor]]
    chunk: Gives[list[Tensor]]
    nonzero_numpy: Gives[list[Tensor]]
    split: Gives[list[Tensor]]
    split_with_sizes: Gives[list[Tensor]]
    unbind: Gives[list[Tensor]]

    cummax: Gives[Pair]
    cummin: Gives[Pair]
    linalg_cholesky_ex: Gives[Pair]
    linalg_eigh: Gives[Pair]
    linalg_inv_ex: Gives[Pair]
    linalg_qr: Gives[Pair]
    linalg_slogdet: Gives[Pair]
    linalg_solve_ex: Gives[Pair]
    sort: Gives[Pair]
    topk: Gives[Pair]

    _lu_with_info: Gives[Triple]
    _unique2: Gives[Triple]
    linalg_ldl_factor_ex: Gives[Triple]
    linalg_lu_factor_ex: Gives[Triple]
    linalg_svd: Gives[Triple]
    lu_unpack: Gives[Triple]
    svd: Gives[Triple]
    unique_consecutive: Gives[Triple]
    unique_dim: Gives[Triple]

    embedding_bag: Gives[tuple[Tensor, Tensor, Tensor, Tensor]]
    histogramdd: Gives[tuple[Tensor, list[Tensor]]]
