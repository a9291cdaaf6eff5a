"""Functions whose unannotated parameters take their types from each call."""

from __future__ import annotations

import ast
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.jit.frontend import dialects
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.session import Session
from opscript.jit.frontend.unsupported import NeedsAnnotation
from opscript.types import FLOAT, GENERATOR, INT, NDARRAY, STR, TENSOR, Type, dict_of, list_of

Given: TypeAlias = Mapping[
    str, Type | Callable[..., object]
]  # by name, the types of some parameters, or their functions


class ArgumentsRefused(ScriptError, TypeError):
    """A function cannot be scripted for the types that it is called with."""


class OpenParameters(NamedTuple):
    names: tuple[str, ...]  # of the parameters that have no annotation
    means_arrays: bool  # an array that is given to one is an ndarray, and not a tensor

    @property
    def array_type(self) -> Type:
        return NDARRAY if self.means_arrays else TENSOR


def _says_no_type(annotation: object) -> bool:
    text = ast.unparse(annotation) if isinstance(annotation, ast.AST) else annotation
    return text in (inspect.Parameter.empty, Callable, typing.Callable, "Callable") or _is_array_like(text)


def _is_array_like(annotation: object) -> bool:
    array_like = getattr(sys.modules.get("numpy.typing"), "ArrayLike", "")
    return annotation is array_like or (isinstance(annotation, str) and annotation.rpartition(".")[2] == "ArrayLike")


def open_parameters(definition: Definition) -> OpenParameters:
    parameters = definition.signature.parameters.values()
    names = tuple(
        each.name for each in parameters if each.kind is not each.VAR_KEYWORD and _says_no_type(each.annotation)
    )
    return OpenParameters(names, bool(names) and dialects.means_arrays(definition))


def _some_function(*arguments):  # type: ignore[no-untyped-def]  # it is scripted for any types
    return arguments[-1] if len(arguments) else 0


class Template:
    """One function, to be compiled for any types. Its global names keep the meaning that they first had."""

    def __init__(self, definition: Definition, first: Session, compile: Callable[[Session], Graph]) -> None:
        self.definition, self.open = definition, open_parameters(definition)
        self._definitions, self._compile = first.definitions, compile
        self._failed_at: list[tuple[int, int]] = []

    def compile(self, given: Given, session: Session | None = None) -> Graph:
        session = session or Session()
        session.definitions = self._definitions
        session.given[self.definition] = given
        try:
            return self._compile(session)
        finally:
            self._failed_at = session.failed_at[::-1]

    def compile_for_call(self, given: Given) -> Graph:
        try:
            return self.compile(given)
        except ScriptError as error:
            types = ", ".join(f"{name}: {getattr(type_, '__name__', type_)}" for name, type_ in given.items())
            message = f"{error.message}\n{self.definition} is called with {types}" if given else error.message
            raise ArgumentsRefused(message, error.span, error.help) from None

    def compile_unprompted(self, session: Session) -> Graph | ScriptError:
        """The graph before any call. An error that other types might mend is returned, and any other is raised."""
        try:
            return self.compile({}, session)
        except ScriptError as error:
            is_final = isinstance(error, NeedsAnnotation) or session.assumptions.has_modules
            if is_final or not self.open.names or not any(self._gets_further()):
                raise
            return error

    def _gets_further(self) -> Iterator[bool]:
        """Whether the compiler passes the place where it has just failed, with each other type for one parameter."""
        failed_at, array = self._failed_at, self.open.array_type
        others: list[Type | Callable[..., object]] = [INT, FLOAT, STR, list_of(array), list_of(FLOAT), _some_function]
        others += [dict_of(STR, array), dict_of(INT, INT)]
        others += [GENERATOR, TENSOR] if self.open.means_arrays else []
        for name, other in ((name, other) for other in others for name in self.open.names):
            try:
                self.compile({name: other})
            except ScriptError:
                yield bool(failed_at) and self._failed_at > failed_at
            else:
                yield True
