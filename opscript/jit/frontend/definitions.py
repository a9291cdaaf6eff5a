"""A function to script: its syntax, its parameters and the meaning of its global names."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any, cast

from opscript.errors import ScriptError
from opscript.jit.frontend.items import Arguments, Item, Static
from opscript.jit.frontend.scopes import Scope
from opscript.jit.frontend.source import Function, Source, locate
from opscript.ops.eager.grad_modes import mode_of

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

Resolver = Callable[[str], object]  # raises KeyError for a name that is not defined


_MENTIONS = frozenset({ast.Call, ast.keyword, ast.Import, ast.ImportFrom})


class Definition(Static):
    """`function` is the Python function, if there is one: its defaults and annotations are already evaluated."""

    def __init__(
        self,
        node: Function,
        source: Source,
        resolve: Resolver,
        parent: Scope | None = None,
        function: types.FunctionType | None = None,
        class_name: str = "",
    ) -> None:
        self.node, self.source, self.resolve = node, source, resolve
        self.parent, self.function, self.class_name = parent, function, class_name
        self.globals: Mapping[str, Any] | None = function.__globals__ if function else None
        self.name: str = getattr(node, "name", "anonymous")
        self.grad_mode = mode_of(function)  # from a decorator
        self.means_arrays: bool | None = None  # once `dialects` has been asked

    def __str__(self) -> str:
        return f"'{self.name}'" if isinstance(self.node, ast.FunctionDef) else "the lambda"

    @classmethod
    def of(cls, function: types.FunctionType, owner: type | None = None) -> Definition:
        if function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise ScriptError(f"'{function.__qualname__}' is an async function, which cannot be scripted")
        class_name = function.__code__.co_qualname.rpartition(".")[0].rpartition(".")[2]
        return cls(
            *locate(function), functools.cache(resolver(function, owner)), None, function, class_name.strip("<>")
        )

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return b.call_definition(self, arguments)

    def default(self, name: str) -> object:
        return self.signature.parameters[name].default

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @functools.cached_property
    def scope(self) -> Scope:
        has_walrus = self.function is None or self.source.has_walrus  # other trees may have been rewritten
        return Scope.of_function(self.parent, list(self.signature.parameters), self.body, has_walrus)

    @functools.cached_property
    def mentions(self) -> list[ast.AST]:
        """Its calls, keywords and imports, and one use of each name. `@opscript.script` says nothing about it."""
        decorators = getattr(self.node, "decorator_list", ())
        pending: list[Any] = [part for part in ast.iter_child_nodes(self.node) if part not in decorators]
        found: dict[object, ast.AST] = {}
        for node in pending:  # it grows. `ast.walk` would take as long as all the rest of scripting
            if (kind := type(node)) is ast.Name:
                found[node.id] = node
            elif kind is list:
                pending += node
            elif kind is not ast.Constant and isinstance(node, ast.AST):
                pending += [getattr(node, field, None) for field in node._fields]
                if kind in _MENTIONS:
                    found[node] = node
        return list(found.values())

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """Annotations and defaults are Python objects where Python has evaluated them, and otherwise syntax."""
        declared = list(self._declared_parameters())
        annotations: dict[str, object] = {node.arg: node.annotation for node, _, _ in declared}
        annotations["return"] = getattr(self.node, "returns", None)
        defaults = {node.arg: default for node, _, default in declared if default}
        if function := self.function:
            positional = [node.arg for node, kind, _ in declared if kind < Parameter.VAR_POSITIONAL]
            defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1])) | (
                function.__kwdefaults__ or {}
            )
            if not hasattr(function, "__wrapped__"):  # `functools.wraps` copies another function's annotations
                annotations |= {name: each for name, each in annotations_of(function).items() if each is not None}
        for name, text in self._commented_types([node for node, _, _ in declared]).items():
            annotations[name] = text if annotations[name] is None else annotations[name]
        known = {name: Parameter.empty if each is None else each for name, each in annotations.items()}
        parameters = [
            Parameter(node.arg, kind, default=defaults.get(node.arg, Parameter.empty), annotation=known[node.arg])
            for node, kind, _ in declared
        ]
        return inspect.Signature(parameters, return_annotation=known["return"])

    def _declared_parameters(self) -> Iterator[tuple[ast.arg, inspect._ParameterKind, ast.expr | None]]:
        arguments = self.node.args
        positional: list[tuple[ast.arg, inspect._ParameterKind]] = [
            (node, Parameter.POSITIONAL_ONLY) for node in arguments.posonlyargs
        ]
        positional += [(node, Parameter.POSITIONAL_OR_KEYWORD) for node in arguments.args]
        defaults: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults)) + [*arguments.defaults]
        yield from ((node, kind, default) for (node, kind), default in zip(positional, defaults))
        if arguments.vararg:
            yield arguments.vararg, Parameter.VAR_POSITIONAL, None
        yield from ((n, Parameter.KEYWORD_ONLY, d) for n, d in zip(arguments.kwonlyargs, arguments.kw_defaults))
        if arguments.kwarg:
            yield arguments.kwarg, Parameter.VAR_KEYWORD, None

    @functools.cached_property
    def type_comments(self) -> dict[int, str]:
        return self.source.type_comments(self.node) if isinstance(self.node, ast.FunctionDef) else {}

    def _commented_types(self, parameters: list[ast.arg]) -> dict[str, str]:
        """The types that comments give: one after each parameter, or one for the whole signature."""
        if not self.type_comments:
            return {}
        first, *rest = self.body
        code = rest[0] if rest and isinstance(first, ast.Expr) and isinstance(first.value, ast.Constant) else first
        header = {line: text for line, text in self.type_comments.items() if line < code.lineno}
        last_on_line = {parameter.lineno: parameter.arg for parameter in parameters}
        found: dict[str, str] = {}
        for line, text in header.items():
            if text.startswith("("):
                found |= self._signature_comment(text, [parameter.arg for parameter in parameters])
            elif line in last_on_line and is_expression(text):
                found[last_on_line[line]] = text
        return found

    def _signature_comment(self, text: str, names: list[str]) -> dict[str, str]:
        """What `(Tensor, int) -> Tensor` says. It may leave out `self`, and the result."""
        has_result = "->" in text
        try:
            comment = ast.parse(text if has_result else f"{text} -> None", mode="func_type")
        except SyntaxError:
            if not has_result:
                return {}  # it is prose
            raise ScriptError(f"cannot read the type comment '{text}'", self.source.span(self.node)) from None
        listed = [each for each in map(ast.unparse, comment.argtypes) if each != "..."]
        found = dict(zip(names[::-1], listed[::-1]))
        return found | {"return": ast.unparse(comment.returns)} if has_result else found

    def mangle(self, name: str) -> str:
        """Python's renaming of `__private` attributes inside a class."""
        is_private = name.startswith("__") and not name.endswith("__") and self.class_name not in ("", "locals")
        return f"_{self.class_name.lstrip('_')}{name}" if is_private else name


def is_expression(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def annotations_of(owner: type | types.FunctionType) -> Mapping[str, object]:
    """Those written on a class or a function itself. Names that are not defined stay as text."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def global_annotations(names: Mapping[str, Any]) -> Mapping[str, object]:
    """Those of a module, given its globals."""
    if sys.version_info >= (3, 14):
        import annotationlib

        if annotate := names.get("__annotate__"):
            return annotationlib.call_annotate_function(annotate, annotationlib.Format.FORWARDREF)
    found: Mapping[str, object] = names.get("__annotations__", {})
    return found


def resolver(function: types.FunctionType, owner: type | None = None) -> Resolver:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    builtins = cast(Any, function).__builtins__  # mypy's cache loses this attribute

    def find(name: str) -> object:
        if name not in cells:
            return function.__globals__[name] if name in function.__globals__ else builtins[name]
        try:
            return cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def resolve(name: str) -> object:
        # While a decorator runs, the name of what it decorates is unbound, or bound to an earlier definition.
        own: type | types.FunctionType = owner if owner is not None and owner.__name__ == name else function
        if own.__name__ != name or (own is function and (owner is not None or hasattr(function, "__wrapped__"))):
            return find(name)
        try:
            found = find(name)
        except KeyError:
            return own
        is_earlier = hasattr(found, "backend") and getattr(found, "__qualname__", None) == own.__qualname__
        return own if is_earlier or own is owner else found

    return resolve
