"""The ways to declare a built-in operator. Each takes one schema, or several that share the body.

`variants` derives more overloads: "inplace" (`name_`), "out" (an `out=` argument), and for pointwise
operators "scalar" (a number in place of either of the first two tensors). `aliases` are other
names for the same overloads.

The new tensors of a NumPy body are contiguous, unless `layout` says otherwise. Those of a plain composite are as its
steps leave them, so one that torch computes in a single step declares its layout.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

import numpy as np

from opscript.errors import OutOfMemory
from opscript.ops.core.elementwise import elementwise_kernel
from opscript.ops.core.layouts import CONTIGUOUS, POINTWISE, Layout, Layouts, follow, of_result
from opscript.ops.core.operator import Effect, Operator, Trait
from opscript.ops.core.pointwise import Pointwise, Promotion
from opscript.ops.core.registry import aten, find_operator, find_overloads, register
from opscript.ops.core.rules import require_same_shape
from opscript.ops.core.staged import CURRENT, InvalidValue, StagedTensor, current, proved
from opscript.types import Type, dtypes

Body = TypeVar("Body", bound=Callable[..., Any])

OUT = ("out",)
UNARY = ("inplace", "out")
BINARY = ("scalar", "inplace", "out")

# Where ATen gives an in-place variant another overload name.
_IN_PLACE_OVERLOADS = {
    "aten::pow.Tensor_Tensor": ".Tensor",
    "aten::pow.Tensor_Scalar": ".Scalar",
    "aten::float_power.Tensor_Tensor": ".Tensor",
    "aten::float_power.Tensor_Scalar": ".Scalar",
    "aten::ldexp.Tensor": "",
}
_OF_TWO_TENSORS = re.compile(r"([\w:]+)(?:\.(?:Tensor_?)?(\w*))?\(Tensor (\w+), Tensor (.*)")
_NEW_TENSOR = re.compile(r"Tensor(?!\()")
_IN_PLACE = re.compile(r"([\w:]+)([\w.]*)\(Tensor (.*) -> Tensor")
_WITH_OUT = re.compile(r"([\w:]+)(?:\.(\w+))?\((.*)\) -> (Tensor|\((?:Tensor(?: \w+)?(?:, )?)+\))")


class Facts(TypedDict, total=False):
    """What a declaration says besides its schema and its body. `Operator` explains each."""

    effects: Effect
    traits: Trait
    writes_if: Mapping[str, str]
    layout: Layouts


class _Elementwise(Operator):
    """An operator that runs a formula. Its kernel is put together from the schema, so it waits until it is needed."""

    def __init__(self, text: str, family: Pointwise, **rest: Any) -> None:
        super().__init__(text, family.formula, **rest)
        del self.kernel
        self._family = family

    @functools.cached_property
    def kernel(self) -> Callable[..., Any]:  # type: ignore[override]
        return elementwise_kernel(self._family, self.decomposition)


def pointwise(
    *schemas: str,
    promotion: Promotion = Promotion.SAME,
    variants: Sequence[str] = (),
    aliases: Sequence[str] = (),
    parameters: Sequence[str] = (),
    check: Callable[..., None] | None = None,
    traits: Trait = Trait.NONE,
    layout: Layout = POINTWISE,
) -> Callable[[Body], Body]:
    """One scalar formula `(m: Math, ...)`. The family broadcasts, promotes and casts.

    `check` refuses combinations of dtypes: it gets the dtype of each tensor and number, and the other arguments.
    """

    def declare(formula: Body) -> Body:
        for text in _with_aliases(_with_scalars(schemas) if "scalar" in variants else schemas, aliases):
            family = Pointwise(text, formula, promotion, parameters, check, layout)
            operator = _Elementwise(
                text,
                family,
                shape_rule=family.infer,
                pointwise=family,
                module=formula.__module__,
                traits=traits,
                layout=layout,
            )
            _register(operator, variants)
        return formula

    return declare


def composite(
    *schemas: str,
    variants: Sequence[str] = (),
    aliases: Sequence[str] = (),
    fast: Callable[..., object] | None = None,
    shape: Callable[..., object] | None = None,
    result: Callable[..., Type] | None = None,
    **facts: Unpack[Facts],
) -> Callable[[Body], Body]:
    """Plain Python over other operators: the kernel, the decomposition and the shape rule at once.

    `fast` is a NumPy kernel to run in its place, where going through the other operators costs too much.
    `shape` is a shape rule for when the body needs to know more than the types say.
    `result` gives the result's type where it follows from flags such as `return_counts`, which it takes by name.
    """

    def declare(body: Body) -> Body:
        for text in _with_aliases(schemas, aliases):
            operator = Operator(text, body, body, shape, result_rule=result, module=body.__module__, **facts)
            if fast:
                operator.layout = facts.get("layout", _default_layout(operator))
                operator.kernel, operator.has_fast_body = _numpy_kernel(fast, operator.layout), True
            elif operator.layout:
                operator.kernel = functools.partial(_in_layout, body, operator.layout)
            if operator.layout:
                operator.native_decomposition = functools.partial(staged_in_layout, body, operator.layout)
            _register(operator, variants)
        return body

    return declare


def kernel(
    *schemas: str,
    shape: Callable[..., object] | None,
    variants: Sequence[str] = (),
    aliases: Sequence[str] = (),
    **facts: Unpack[Facts],
) -> Callable[[Body], Body]:
    """A NumPy body, and a shape rule over the same arguments."""

    def declare(body: Body) -> Body:
        for text in _with_aliases(schemas, aliases):
            operator = Operator(text, body, shape_rule=shape, module=body.__module__, **facts)
            operator.layout = facts.get("layout", _default_layout(operator))
            operator.kernel = _numpy_kernel(body, operator.layout)
            _register(operator, variants)
        return body

    return declare


def primitive(
    *schemas: str, shape: Callable[..., object], variants: Sequence[str] = (), **facts: Unpack[Facts]
) -> Callable[[Body], Body]:
    """A kernel that every backend must also implement. Only `ops/primitives` declares them."""
    facts["traits"] = facts.get("traits", Trait.NONE) | Trait.PRIMITIVE
    return kernel(*schemas, shape=shape, variants=variants, **facts)


def _default_layout(operator: Operator) -> Layout | None:
    """Told from the text, since schemas are parsed only when they are used."""
    makes_tensors = _NEW_TENSOR.search(operator.text.rpartition("->")[2]) and Effect.ALIASES not in operator.effects
    return CONTIGUOUS if makes_tensors else None


def _in_layout(body: Callable[..., object], layouts: Layouts, *arguments: object) -> object:
    result = body(*arguments)
    is_settled = layouts is CONTIGUOUS and type(result) is np.ndarray and result.flags.c_contiguous
    return result if is_settled else follow(layouts, result, arguments)


def staged_in_layout(body: Callable[..., object], layouts: Layouts, *arguments: object) -> Any:
    """Strides are known only to the lowering, which is told the layout by a primitive."""

    def marked(result: object, layout: Layout | None) -> object:
        if layout is None or not isinstance(result, StagedTensor) or sum(not proved(n == 1) for n in result.shape) < 2:
            return result
        return current().call(find_operator("aten::_laid_out"), [result, layout, *layout.select(arguments)])

    results = body(*arguments)
    if isinstance(results, tuple):
        return tuple(marked(result, of_result(layouts, position)) for position, result in enumerate(results))
    return marked(results, of_result(layouts, 0))


def _numpy_kernel(body: Callable[..., object], layouts: Layouts) -> Callable[..., object]:
    """Give a NumPy body torch's conventions: its layouts, arrays at rank 0 too, and its exception classes."""
    # The usual call is settled in line, by one look at the result and at most one at the first argument.
    least_rank = layouts.least_rank if isinstance(layouts, Layout) else 0
    is_by_input = isinstance(layouts, Layout) and layouts.is_by_input

    def run(*arguments: Any) -> object:
        try:
            result = body(*arguments)
        except InvalidValue:
            raise
        except np.exceptions.AxisError as error:
            raise IndexError(str(error)) from None
        except MemoryError as error:
            raise OutOfMemory(str(error)) from None
        except (ValueError, TypeError) as error:
            raise RuntimeError(str(error)) from None
        if type(result) is not np.ndarray:
            result = _as_arrays(result)
        elif layouts is None or (
            result.flags.c_contiguous
            and (result.ndim < least_rank or (is_by_input and arguments[0].flags.c_contiguous))
        ):
            return result
        return result if layouts is None else follow(layouts, result, arguments)

    return run


def _as_arrays(result: object) -> object:
    if isinstance(result, (tuple, list)):
        items = [item if type(item) is np.ndarray else _as_arrays(item) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _with_aliases(schemas: Iterable[str], aliases: Sequence[str]) -> Iterator[str]:
    for text in schemas:
        yield text
        for alias in aliases:
            yield re.sub(r"(?<=::)\w+", alias, text, count=1)


def _with_scalars(schemas: Sequence[str]) -> Iterator[str]:
    yield from schemas
    for text in schemas:
        if found := _OF_TWO_TENSORS.fullmatch(text):
            name, suffix, first, rest = found.groups("")
            suffix, rest = suffix and f"_{suffix}", rest.replace("*, Scalar", "Scalar")  # as in ATen's add.Scalar
            yield f"{name}.Scalar{suffix}(Tensor {first}, Scalar {rest}"
            yield f"{name}.Scalar_Tensor{suffix}(Scalar {first}, Tensor {rest}"


def _register(operator: Operator, variants: Sequence[str]) -> None:
    register(operator)
    effects, module, traits = operator.effects, operator.module, operator.traits & ~Trait.PRIMITIVE
    if "inplace" in variants and (text := _in_place_schema(operator.text)):
        body = functools.partial(_in_place, operator)
        if operator.pointwise:
            register(_Elementwise(text, operator.pointwise, decomposition=body, module=module, traits=traits))
        else:
            register(Operator(text, body, body, effects=effects, module=module, traits=traits))
    if "out" in variants and (text := _out_schema(operator.text)):
        body = functools.partial(_with_out, operator)
        register(Operator(text, body, body, effects=effects, module=module, traits=traits))


def _in_place_schema(text: str) -> str | None:
    found = _IN_PLACE.fullmatch(text)
    if not found or "::special_" in found[1]:
        return None
    name = found[1].replace("::__", "::__i") if found[1].endswith("__") else f"{found[1]}_"
    return f"{name}{_IN_PLACE_OVERLOADS.get(found[1] + found[2], found[2])}(Tensor(a!) {found[3]} -> Tensor(a!)"


def _out_schema(text: str) -> str | None:
    """Several results go to a tuple, as in torch's Python functions."""
    found = _WITH_OUT.fullmatch(text)
    if not found:
        return None
    name, overload, arguments, returns = found.groups()
    targets = [f"Tensor({alias}!)" for alias in "abcdefgh"[: returns.count("Tensor")]]
    out = targets[0] if len(targets) == 1 else f"({', '.join(targets)})"
    overload, star = f"{overload}_out" if overload else "out", "" if "*" in arguments else "*, "
    return f"{name}.{overload}({arguments}, {star}{out} out) -> {returns.replace('Tensor', '{}').format(*targets)}"


def call_operator(operator: Operator, *arguments: object) -> Any:
    stage = CURRENT.get()
    return operator.kernel(*arguments) if stage is None else stage.call(operator, arguments)


def out_of_place_twin(operator: Operator) -> Operator | None:
    """The operator that returns what this one writes to its first argument. torch names it without the last `_`."""
    overloads = find_overloads(operator.name.removesuffix("_")) if operator.is_in_place else None
    twins = (
        each for each in (overloads.operators if overloads else ()) if each.overload_name == operator.overload_name
    )
    count = len(operator.schema.arguments)
    return next((each for each in twins if not each.writes and len(each.schema.arguments) == count), None)


def _in_place(operator: Operator, target: object, *rest: object) -> object:
    return write(target, call_operator(operator, target, *rest), f"{operator.name}_")


class WrongShapeOfOut(RuntimeError):
    """It holds the results, for the eager API, whose Tensors can take new arrays."""

    results: Sequence[Any]


def _with_out(operator: Operator, *arguments: Any) -> object:
    out, result = arguments[-1], call_operator(operator, *arguments[:-1])
    targets, results = (out, result) if isinstance(result, tuple) else ([out], [result])
    try:
        written = [write(target, each, operator.name, WrongShapeOfOut) for target, each in zip(targets, results)]
    except WrongShapeOfOut as error:
        error.results = results
        raise
    return tuple(written) if isinstance(result, tuple) else written[0]


def write(target: Any, result: Any, name: str, error: type[Exception] = RuntimeError) -> Any:
    if result.dtype != target.dtype and not dtypes.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{name}: a result of dtype {result.dtype} cannot be written to {target.dtype}")
    are_arrays = type(result) is np.ndarray and type(target) is np.ndarray
    if not are_arrays or result.shape != target.shape:
        message = f"{name}: a result of shape {{}} cannot be written to an array of shape {{}}, which is never resized"
        require_same_shape(result.shape, target.shape, message, error=error if are_arrays else RuntimeError)
    return aten.copy_(target, result)
