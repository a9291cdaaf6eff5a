"""The pointwise family: promotion, casts and broadcasting around one scalar formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

import numpy as np

from opscript import types
from opscript.ops.math import NUMPY, cast_number
from opscript.ops.shapes import broadcast_shapes
from opscript.ops.staged import Staged, Undecided, is_tensor, meta, tensor_type
from opscript.schema import Argument, parse_schema
from opscript.types import TensorType, dtypes
from opscript.types.dtypes import Category, DType

_NUMBER_CLASSES: dict[types.Type, type] = {types.BOOL: bool, types.INT: int, types.FLOAT: float, types.COMPLEX: complex}


class Promotion(Flag):
    """How the result's dtype follows from the operands' common one, and which dtypes are refused."""

    SAME = 0
    TO_FLOAT = auto()  # integers and bools are computed in float32
    TO_NUMBER = auto()  # bools are computed in int64
    TO_BOOL = auto()  # the result is bool
    TO_REAL = auto()  # a complex operand gives a real result
    NO_WIDENING = auto()  # 16-bit floats are computed as they are
    NO_BOOL = auto()
    NO_INTEGER = auto()
    NO_FLOAT = auto()
    NO_COMPLEX = auto()
    FLOAT_ONLY = NO_BOOL | NO_INTEGER | NO_COMPLEX
    INTEGER_ONLY = NO_FLOAT | NO_COMPLEX


_REFUSALS = dict(zip(Category, (Promotion.NO_BOOL, Promotion.NO_INTEGER, Promotion.NO_FLOAT, Promotion.NO_COMPLEX)))


class Role(Enum):
    OPERAND = auto()  # takes part in promotion
    PARAMETER = auto()  # cast to the operands' dtype, like `alpha`
    MASK = auto()  # a bool tensor
    OPTION = auto()  # reaches the formula as it is: a string, a bool, an int


class Dtypes(NamedTuple):
    common: DType  # operands are rounded to this one,
    arithmetic: DType  # then computed in this one
    result: DType


class Pointwise:
    def __init__(
        self,
        text: str,
        formula: Callable[..., Any],
        promotion: Promotion,
        parameters: Sequence[str],
        check: Callable[..., None] | None = None,
    ) -> None:
        self.check = check
        self.text, self.formula, self.promotion, self.parameters = text, formula, promotion, parameters
        self.name = text.partition("(")[0].partition(".")[0]
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    @functools.cached_property
    def roles(self) -> list[Role]:
        return [self._role(argument) for argument in parse_schema(self.text).arguments]

    def _role(self, argument: Argument) -> Role:
        type_ = types.without(argument.type, types.NONE)
        if argument.name in ("condition", "mask"):
            return Role.MASK
        if argument.name in self.parameters or type_ is types.FLOAT:
            return Role.PARAMETER
        if type_ in (types.TENSOR, types.SCALAR):
            return Role.OPERAND if argument.default_value is None else Role.PARAMETER
        return Role.OPTION

    def dtypes(self, arguments: Sequence[Any], rank_if_unknown: int = 1) -> Dtypes:
        """The dtypes of a call on arrays or on staged values."""
        ranked, rank_zero, numbers = [], [], []
        for role, argument in zip(self.roles, arguments):
            if role is Role.MASK and argument.dtype != dtypes.BOOL:
                raise RuntimeError(f"{self.name} needs a mask of dtype bool, not {argument.dtype}")
            if role is Role.OPERAND and is_tensor(argument):
                shape = tensor_type(argument).shape
                (ranked if (rank_if_unknown if shape is None else shape) else rank_zero).append(argument.dtype)
            elif role is Role.OPERAND and argument is not None:
                numbers.append(_number_class(argument))
        if self.check:
            self.check(*(a if role is Role.OPTION else _dtype_of(a) for role, a in zip(self.roles, arguments)))
        common = dtypes.result_type(ranked, rank_zero, numbers)
        if _REFUSALS[dtypes.category(common)] in self.promotion:
            raise NotImplementedError(f"{self.name} does not support tensors of dtype {common}")
        if Promotion.TO_FLOAT in self.promotion:
            common = dtypes.to_inexact(common)
        if Promotion.TO_NUMBER in self.promotion and common == dtypes.BOOL:
            common = dtypes.INT64
        if Promotion.NO_WIDENING in self.promotion:
            return Dtypes(common, common, common)
        if Promotion.TO_BOOL in self.promotion:
            return Dtypes(common, common, dtypes.BOOL)
        result = dtypes.to_real(common) if Promotion.TO_REAL in self.promotion else common
        return Dtypes(common, dtypes.for_arithmetic(common), result)

    def infer(self, *arguments: Any) -> TensorType:
        tensors = [argument for argument in arguments if is_tensor(argument)]
        ranks_known = all(tensor_type(tensor).shape is not None for tensor in tensors)
        try:
            dtype: DType | None = self.dtypes(arguments).result
            if not ranks_known and dtype != self.dtypes(arguments, rank_if_unknown=0).result:
                dtype = None
        except Undecided:
            dtype = dtypes.BOOL if Promotion.TO_BOOL in self.promotion else None
        return meta(dtype, broadcast_shapes(*(tensor.shape for tensor in tensors)) if ranks_known else None)

    def run(self, *arguments: Any) -> Any:
        key = tuple([(a.dtype if a.ndim else a.dtype.num) if type(a) is np.ndarray else (type(a),) for a in arguments])
        if (runner := self._runners.get(key)) is None:
            runner = self._runners[key] = self._runner(arguments)
        return runner(*arguments)

    def _runner(self, example: Sequence[Any]) -> Callable[..., Any]:
        """The kernel for arguments of the same dtypes as `example`."""
        common, arithmetic, result = self.dtypes(example)
        casts: list[tuple[int, Callable[[Any], Any]]] = []
        for index, (role, argument) in enumerate(zip(self.roles, example)):
            if role in (Role.OPERAND, Role.PARAMETER) and argument is not None:
                if not is_tensor(argument):
                    casts.append((index, lambda number: cast_number(number, arithmetic)))
                elif argument.dtype != arithmetic:
                    casts.append((index, lambda x: x.astype(common, copy=False).astype(arithmetic, copy=False)))
        tensors = [index for index, argument in enumerate(example) if is_tensor(argument)]

        def run(*arguments: Any) -> Any:
            values = list(arguments)
            for index, cast in casts:
                values[index] = cast(values[index])
            try:
                out = self.formula(NUMPY, *values)
            except ValueError:
                broadcast_shapes(*(arguments[index].shape for index in tensors))  # says which shapes
                raise
            fresh = type(out) is np.ndarray and out.base is None and out.dtype == result
            for index in tensors:
                fresh = fresh and out is not arguments[index]
            return out if fresh else np.array(out.real if result.kind != "c" else out, result)

        return run


def _number_class(number: Any) -> type:
    if not isinstance(number, Staged):
        return type(number)
    if number.type not in _NUMBER_CLASSES:
        raise Undecided("a number of unknown kind")
    return _NUMBER_CLASSES[number.type]


def _dtype_of(value: Any) -> Any:
    return None if value is None else value.dtype if is_tensor(value) else dtypes.OF_NUMBER[_number_class(value)]
