"""Stand-ins for values that are known only by their type, so that a composite can run while compiling.

A composite reads `dtype`, `shape`, `ndim` and `size` of a tensor, does arithmetic on numbers and
calls operators. Given stand-ins, each of those steps adds to a graph instead of computing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, overload

import numpy as np

from opscript.ir import Value
from opscript.ops.core.operands import Tensor
from opscript.types import INT, TENSOR, TensorType, Type, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size, Sym
from opscript.types.values import Typed

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from opscript.ops.core.operator import Operator


class Undecided(Exception):
    """The answer shows only at run time. The operator that asked is left as it is."""


class Bailout(Undecided):
    """No error: native code relied on something that does not hold, and the call goes on in Python."""


class NativeBailout(Bailout):
    """For a shape rule: anywhere but in native code, the question that it settles stays `Undecided`."""


# (index, state) -> (a row of the result, the next state)
Step = Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]]


class Stage(Protocol):
    """The compiler's side of staging."""

    def call(self, operator: Operator, arguments: Sequence[Any]) -> Any:
        """Stage a call; returns what the operator's kernel would."""

    def scalar(self, name: str, *operands: object) -> Int:
        """Stage one of Python's operators on numbers, such as "add" or "lt"."""

    def decide(self, scalar: Staged) -> Any:
        """The value of a number or a condition, which the graph then relies on. May raise `Undecided`."""

    def is_input(self, value: Value) -> bool:
        """Whether a value is an input of the graph itself."""

    def contents_of(self, tensor: StagedTensor) -> list[Any] | None:
        """Its numbers in a row, if each is a constant or a formula."""

    def check(self, condition: Any, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        """Stage a run-time check. The message has a place for each of the details."""

    def scan(self, count: Any, step: Step, state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Stage a loop that stays a loop."""


# Ambient because a factory such as `zeros([3])` has no staged argument that could carry it.
CURRENT: ContextVar[Stage | None] = ContextVar("stage", default=None)


def current() -> Stage:
    stage = CURRENT.get()
    assert stage is not None, "a staged value has outlived its graph"
    return stage


class Staged(Typed):
    """Any run-time value. Nothing can be asked of it."""

    __slots__ = ("type", "value")

    def __init__(self, value: Value | None, type_: Type) -> None:
        self.value, self.type = value, type_

    @property
    def static_type(self) -> Type:
        return self.type

    def _refuse(self, *_: object) -> Any:
        raise Undecided(f"a value of type {self.type}")

    __bool__ = __iter__ = __len__ = __getitem__ = __contains__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class StagedTensor(Staged):
    __slots__ = ()
    type: TensorType

    @property
    def static_type(self) -> Type:
        return TENSOR

    @property
    def dtype(self) -> DType:
        if self.type.dtype is None:
            raise Undecided("an unknown dtype")
        return self.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.type.shape is None:
            raise Undecided("an unknown rank")
        return tuple(map(staged_size, self.type.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape if self.type.shape is None else self.type.shape)

    @property
    def size(self) -> Any:
        return staged_size(sizes.product(map(size_of, self.shape)))


def _forward(name: str) -> Callable[..., Int]:
    return lambda *operands: current().scalar(name, *operands)


def _both_ways(name: str) -> tuple[Callable[..., Int], Callable[..., Int]]:
    return _forward(name), lambda right, left: current().scalar(name, left, right)


class StagedNumber(Staged):
    """A bool, an int or a float. `size` is its formula, where it is an int that has one."""

    __slots__ = ("size",)

    def __init__(self, value: Value | None, type_: Type, size: Sym | None = None) -> None:
        self.value, self.type, self.size = value, type_, size

    def __repr__(self) -> str:
        return f"<{self.type}>" if self.size is None else str(self.size)

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self != 0 if self.size is not None else current().decide(self))

    def __index__(self) -> int:
        return int(current().decide(self))

    def __float__(self) -> float:
        return float(current().decide(self))

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("and_")
    __or__, __ror__ = _both_ways("or_")
    __xor__, __rxor__ = _both_ways("xor")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")
    __eq__, __ne__ = _forward("eq"), _forward("ne")
    __neg__, __abs__ = _forward("neg"), _forward("abs")
    __hash__ = object.__hash__


# An int or a condition, known or staged. Arithmetic on a staged float gives a staged number too.
Int: TypeAlias = int | StagedNumber


def staged_size(size: Size | None) -> Any:
    assert size is not None, "the compiler names every unknown size"
    return size if isinstance(size, int) else StagedNumber(None, INT, size)


def size_of(number: Any) -> Size:
    if not isinstance(number, Staged):
        return int(number)
    if not isinstance(number, StagedNumber) or number.size is None:
        raise Undecided("a size with no formula")
    return number.size


def is_tensor(value: object) -> TypeIs[Tensor]:
    return isinstance(value, np.ndarray | StagedTensor)


def tensor_type(tensor: Tensor) -> TensorType:
    """What is known of a tensor, for the rules that can work with an unknown dtype or rank."""
    return tensor.type if isinstance(tensor, StagedTensor) else TensorType(tensor.dtype, tensor.shape)


def meta(dtype: DType | None, shape: Iterable[Int | None] | None) -> TensorType:
    """A shape rule's result. A size of None depends on the data; a shape of None has an unknown rank."""
    known = None if shape is None else tuple(None if size is None else size_of(size) for size in shape)
    return TensorType(dtype, known)


class InvalidValue(ValueError):
    """A ValueError that torch raises too. Any other from a built-in kernel is NumPy's, and becomes a RuntimeError."""


def require(condition: object, message: str, *details: object, error: type[Exception] = RuntimeError) -> None:
    """Raise unless the condition holds; where that cannot be proved while compiling, check it at run time.

    Join staged conditions with `&` and `|`, which unlike `and` and `or` need no answer yet.
    """
    if condition is True:
        return
    if isinstance(condition, Staged) or (not condition and CURRENT.get() is not None):
        current().check(condition, message, error, details)
    elif not condition:
        raise (InvalidValue if error is ValueError else error)(message.format(*details))


def assume(condition: Int, assumption: str) -> None:
    """Let native code rely on something that a call need not satisfy."""
    require(condition, assumption, error=Bailout)


def scan(count: Any, step: Step, state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """Take one or more steps; returns the rows, for `aten::stack`, and the last state.

    The state is tensors that keep their dtypes and shapes. Unlike `range(count)`, this needs no answer yet.
    """
    if (stage := CURRENT.get()) is not None and not proved(count == 1):
        return stage.scan(count, step, state)
    rows = []
    for index in range(count):
        row, state = step(index, state)
        rows.append(row)
    return rows, state


def proved(condition: object) -> bool:
    """Whether the condition is known to hold. For shortcuts: False may only mean "not known yet"."""
    return not isinstance(condition, Staged) and bool(condition)


def known_to_hold(condition: object) -> bool:
    """Unlike `proved`, it asks the call's arguments, under a guard. It is False if only running can tell."""
    try:
        return bool(condition)
    except Undecided:
        return False


@overload
def least(left: int, right: int) -> int: ...
@overload
def least(left: float, right: float) -> float: ...
@overload
def least(left: Int, right: Int) -> Int: ...
def least(left: Any, right: Any) -> object:
    """`min` that needs no answer yet."""
    staged = isinstance(left, Staged) or isinstance(right, Staged)
    return current().scalar("min", left, right) if staged else min(left, right)


@overload
def greatest(left: int, right: int) -> int: ...
@overload
def greatest(left: float, right: float) -> float: ...
@overload
def greatest(left: Int, right: Int) -> Int: ...
def greatest(left: Any, right: Any) -> object:
    """`max` that needs no answer yet."""
    staged = isinstance(left, Staged) or isinstance(right, Staged)
    return current().scalar("max", left, right) if staged else max(left, right)
