"""Declaring NumPy's functions: NumPy is the kernel, and a body over `aten` is the decomposition.

A signature is NumPy's own, under its dotted name. An argument with no type takes anything, and the result is one
`ndarray` unless `->` says otherwise. One that has `out=None` gets a second overload, which writes there.

A body names only the arguments that it can honour. A call that gives any other runs as NumPy itself.
While staging, a tensor of rank 0 always stands for a NumPy scalar, so a true array of rank 0 is left to NumPy too.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, TypeVar, cast

import numpy as np

from opscript.ops.builtin.numpy._operands import as_array, as_target, only_if, write_result
from opscript.ops.core.generated import define
from opscript.ops.core.operator import Effect, Operator, Trait
from opscript.ops.core.registry import aten, register
from opscript.ops.core.staged import CURRENT, Stage, Staged, StagedTensor, Undecided, current, is_tensor
from opscript.types import Type
from opscript.types.containers import leaves

Body = TypeVar("Body", bound=Callable[..., object])


class Does(Flag):
    """What a function does besides making new arrays."""

    NOTHING = 0
    SCALARS = auto()  # a result of rank 0 is a scalar
    VIEW = auto()  # the result is a view of the first argument, or may be
    WRITE = auto()  # it writes to the first argument
    SHARE = auto()  # the results may be views of any argument
    DRAW = auto()  # it draws random numbers


# NumPy tells some arguments that are left out from any value, so defaults are not passed.
_KERNEL = """
def kernel({names}):
    return {head}) if {are_defaults} else {head}**given({options}))
"""


class _Function(Operator):
    """Its kernel is put together from the schema, so it waits until it is needed."""

    def __init__(self, text: str, path: str, run: Callable[..., object] | None, **rest: Any) -> None:
        super().__init__(text, print, **rest)
        del self.kernel
        self.path, self._run, self.has_own_kernel = path, run, run is not None

    @functools.cached_property
    def kernel(self) -> Callable[..., Any]:  # type: ignore[override]
        if self._run is not None:
            return self._run
        owner, _, name = self.path.rpartition(".")
        is_method = owner in ("ndarray", "Generator")  # it is looked up on the object, which may be a scalar
        names = [f"v{position}" for position in range(len(self.schema.arguments))]
        options = {name: each for name, each in zip(names, self.schema.arguments) if each.has_default}
        required = "".join(f"{each}, " for each in names[is_method : len(names) - len(options)])
        head = f"{'v0.' + name if is_method else 'function'}({required}"
        are_defaults = " and ".join(f"{each} is {each}_default" for each in options)
        source = _KERNEL.format(
            names=", ".join(names), head=head, options=", ".join(options), are_defaults=are_defaults or True
        )

        def given(*values: object) -> dict[str, object]:
            return {
                each.name: value for each, value in zip(options.values(), values) if value is not each.default_value
            }

        defaults = {f"{name}_default": each.default_value for name, each in options.items()}
        function = None if is_method else functools.reduce(getattr, self.path.split("."), np)
        return define(source, function=function, given=given, **defaults)


def function(
    *signatures: str,
    does: Does = Does.NOTHING,
    kernel: Callable[..., object] | None = None,
    inline: str | None = None,
    result: Callable[..., Type] | None = None,
) -> Callable[[Body], Body]:
    """`kernel` takes all the arguments by position, where NumPy's function of that name would not do."""

    def declare(body: Body) -> Body:
        for signature in signatures:
            _declare(signature, body, does, kernel, inline, result)
        return body

    return declare


def left_to_numpy(
    *signatures: str,
    does: Does = Does.NOTHING,
    kernel: Callable[..., object] | None = None,
    result: Callable[..., Type] | None = None,
) -> None:
    """Functions that have no native form."""
    for signature in signatures:
        _declare(signature, None, does, kernel, None, result)


def _declare(
    signature: str,
    body: Callable[..., object] | None,
    does: Does,
    kernel: Callable[..., object] | None,
    inline: str | None,
    result: Callable[..., Type] | None,
) -> None:
    head, _, returns = signature.partition(" -> ")
    full_path, _, listed = head[:-1].partition("(")
    path, _, overload = full_path.partition(":")
    arguments = [each if " " in each or each in ("*", "") else f"Any {each}" for each in listed.split(", ")]
    returns = returns or "ndarray"
    if does & (Does.VIEW | Does.WRITE):
        note = "(a!)" if Does.WRITE in does else "(a)"
        type_, _, name = arguments[0].partition(" ")
        arguments[0] = f"{'ndarray' if Does.WRITE in does and type_ == 'Any' else type_}{note} {name}"
        returns = returns.replace("ndarray", f"ndarray{note}")
    effects = Effect.ALIASES if Does.SHARE in does else Effect.RANDOM if Does.DRAW in does else Effect.NONE
    forms = {overload: ", ".join(arguments).replace("Any out=None", "None out=None") + f") -> {returns}"}
    if "Any out=None" in arguments and returns == "ndarray":
        written = ", ".join(arguments).replace("Any out=None", "ndarray(z!)? out=None")
        forms[f"{overload}_out".lstrip("_")] = f"{written}) -> ndarray(z!)"
    for name, rest in forms.items():
        text = f"numpy::{path.replace('.', '_')}{'.' * bool(name)}{name}({rest}"
        operator = _Function(text, path, kernel, inline=inline, effects=effects, result_rule=result)
        operator.traits = Trait.MAY_COPY if Does.VIEW in does else Trait.NONE
        if body is not None:
            operator.decomposition = functools.partial(_decompose, operator, body, does)
        operator.module = _declaring_module()
        register(operator)


def _declaring_module() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    assert frame is not None
    return str(frame.f_globals["__name__"])


@functools.cache
def _parameters_of(body: Callable[..., object]) -> list[str]:
    return list(inspect.signature(body).parameters)


def _is_default(value: object, default: object) -> bool:
    if default is None:  # to NumPy, the dtype float64 equals None
        return value is None
    return not isinstance(value, Staged | list | tuple) and value == default


def _decompose(operator: Operator, body: Callable[..., object], does: Does, *values: object) -> object:
    """The arguments that have no default go to the body by position, and the others by name."""
    positional, keywords, out = [], {}, None
    for argument, value in zip(operator.schema.arguments, values):
        if not argument.has_default:
            positional.append(value)
        elif argument.name in _parameters_of(body):
            keywords[argument.name] = value
        elif argument.name == "out":
            out = value
        elif not _is_default(value, argument.default_value):
            raise Undecided(f"the argument '{argument.name}'")
    token = CURRENT.set(cast("Stage", _WithNumpysErrors(current())))
    try:
        if Does.VIEW in does and is_tensor(first := positional[0]) and first.ndim == 0:
            positional[0] = aten.clone(first)  # nothing can write to a scalar
        result = body(*positional, **keywords)
        if out is not None:  # its dtype may also be the one to compute in
            made, target = as_array(result), as_target(out)
            only_if((made.dtype, made.shape) == (target.dtype, target.shape), "an `out` of another dtype or shape")
            result = write_result(target, made)
    except NotImplementedError as error:
        raise Undecided(f"a case that only NumPy has ({error})") from None
    finally:
        CURRENT.reset(token)
    if Does.SCALARS not in does and any(isinstance(each, StagedTensor) and not each.ndim for each in leaves(result)):
        raise Undecided("an array of rank 0")
    return result


class _WithNumpysErrors:
    """A stage whose checks raise a ValueError where torch has a RuntimeError."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def check(self, condition: object, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        self._stage.check(condition, message, ValueError if error is RuntimeError else error, details)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stage, name)
