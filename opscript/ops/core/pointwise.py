"""The pointwise family: what each argument of a formula is, and the dtype and shape of its result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from attrs import define

from opscript import types
from opscript.ops.core.layouts import POINTWISE, Layout
from opscript.ops.core.rules import number_class, require_fits
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import Undecided, is_tensor, meta, require, tensor_type
from opscript.schema import Argument, parse_schema
from opscript.types import TensorType, dtypes
from opscript.types.dtypes import Category, DType


class Promotion(Flag):
    """How the result's dtype follows from the operands' common one, and which dtypes are refused."""

    SAME = 0
    TO_FLOAT = auto()  # integers and bools are computed in float32
    TO_NUMBER = auto()  # bools are computed in int64
    TO_BOOL = auto()  # the result is bool
    TO_REAL = auto()  # a complex operand gives a real result
    NO_WIDENING = auto()  # 16-bit floats are computed as they are
    NO_OVERFLOW = auto()  # a number that the dtype cannot hold is refused, not wrapped
    EXPONENT = auto()  # beside integers, a number must fit their dtype and not be negative
    NO_BOOL = auto()
    NO_INTEGER = auto()
    NO_FLOAT = auto()
    NO_COMPLEX = auto()
    REAL_ONLY = NO_BOOL | NO_COMPLEX
    INEXACT_ONLY = NO_BOOL | NO_INTEGER
    FLOAT_ONLY = NO_BOOL | NO_INTEGER | NO_COMPLEX
    INTEGER_ONLY = NO_FLOAT | NO_COMPLEX
    TO_REAL_FLOAT = TO_FLOAT | NO_COMPLEX


_REFUSALS = dict(zip(Category, (Promotion.NO_BOOL, Promotion.NO_INTEGER, Promotion.NO_FLOAT, Promotion.NO_COMPLEX)))
_MASK_DTYPES = {"mask": [dtypes.BOOL], "condition": [dtypes.BOOL, dtypes.UINT8]}  # old models have uint8 conditions


class Role(Enum):
    OPERAND = auto()  # takes part in promotion
    PARAMETER = auto()  # cast to the operands' dtype, like `alpha`
    MASK = auto()  # a tensor that is never cast
    OPTION = auto()  # reaches the formula as it is: a string, a bool, an int


class Dtypes(NamedTuple):
    common: DType  # operands are rounded to this one,
    arithmetic: DType  # then computed in this one
    result: DType


@define(eq=False, slots=False)
class Pointwise:
    text: str
    formula: Callable[..., Any]
    promotion: Promotion
    parameters: Sequence[str]  # the arguments with no default that are parameters all the same
    check: Callable[..., None] | None = None
    layout: Layout = POINTWISE

    @property
    def name(self) -> str:
        return self.text.partition("(")[0].partition(".")[0]

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return parse_schema(self.text).arguments

    @functools.cached_property
    def roles(self) -> list[Role]:
        return [self._role(argument) for argument in self.arguments]

    def _role(self, argument: Argument) -> Role:
        type_ = types.without(argument.type, types.NONE)
        if argument.name in _MASK_DTYPES:
            return Role.MASK
        if argument.name in self.parameters or type_ is types.FLOAT:
            return Role.PARAMETER
        if type_ in (types.TENSOR, types.SCALAR):
            return Role.OPERAND if argument.default_value is None else Role.PARAMETER
        return Role.OPTION

    def dtypes(self, arguments: Sequence[Any], taken_as_rank_zero: Sequence[Any] = ()) -> Dtypes:
        """The dtypes of a call on arrays or on staged values."""
        ranked: list[DType] = []
        rank_zero: list[DType] = []
        numbers = []
        for index, (role, argument) in enumerate(zip(self.roles, arguments)):
            if role is Role.MASK and argument.dtype not in _MASK_DTYPES[self.arguments[index].name]:
                raise RuntimeError(f"{self.name} needs a mask of dtype bool, not {argument.dtype}")
            if role is Role.OPERAND and is_tensor(argument):
                is_rank_zero = tensor_type(argument).shape == () or any(argument is x for x in taken_as_rank_zero)
                (rank_zero if is_rank_zero else ranked).append(argument.dtype)
            elif role is Role.OPERAND and argument is not None:
                numbers.append(number_class(argument))
        if self.check:
            self.check(*(a if role is Role.OPTION else _dtype_of(a) for role, a in zip(self.roles, arguments)))
        return self._promote(dtypes.result_type(ranked, rank_zero, numbers))

    def _promote(self, common: DType) -> Dtypes:
        if _REFUSALS[dtypes.category(common)] in self.promotion:
            raise NotImplementedError(f"{self.name} does not support tensors of dtype {common}")
        if Promotion.TO_FLOAT in self.promotion:
            common = dtypes.to_inexact(common)
        if Promotion.TO_NUMBER in self.promotion and common == dtypes.BOOL:
            common = dtypes.INT64
        if Promotion.TO_BOOL in self.promotion:
            return Dtypes(common, common, dtypes.BOOL)
        arithmetic = common if Promotion.NO_WIDENING in self.promotion else dtypes.for_arithmetic(common)
        return Dtypes(common, arithmetic, dtypes.to_real(common) if Promotion.TO_REAL in self.promotion else common)

    def check_number(self, number: Any, dtype: DType) -> None:
        if Promotion.NO_OVERFLOW in self.promotion:
            require_fits(number, dtype)
        if Promotion.EXPONENT in self.promotion and dtype.kind in "iu":
            require(number >= 0, "integers cannot be raised to a negative integer power")
            require_fits(number, dtype)

    def infer(self, *arguments: object) -> TensorType:
        tensors = [argument for argument in arguments if is_tensor(argument)]
        unranked = [tensor for tensor in tensors if tensor_type(tensor).shape is None]
        try:
            # A tensor of rank 0 counts for less in promotion, so try each of unknown rank both ways.
            choices = itertools.product(*((tensor, None) for tensor in unranked))
            possible = {self.dtypes(arguments, chosen).result for chosen in choices}
        except Undecided:
            possible = {dtypes.BOOL} if Promotion.TO_BOOL in self.promotion else set()
        dtype = possible.pop() if len(possible) == 1 else None
        for argument in arguments:
            if dtype is not None and argument is not None and not is_tensor(argument):
                self.check_number(argument, dtype)
        return meta(dtype, None if unranked else broadcast_shapes(*(x.shape for x in tensors)))


def _dtype_of(value: object) -> object:
    return None if value is None else value.dtype if is_tensor(value) else dtypes.OF_NUMBER[number_class(value)]
