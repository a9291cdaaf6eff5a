"""The top level of a source string. It is never run: its imports, constants and classes are only read."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import functools
import importlib
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.jit.frontend import entry, type_annotations
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.session import Session
from opscript.jit.frontend.source import Source
from opscript.jit.frontend.torch_names import PACKAGES, TorchName

_IMPORTABLE = [
    "__future__",
    "bisect",
    "cmath",
    "copy",
    "dataclasses",
    "enum",
    "functools",
    "heapq",
    "itertools",
    "math",
    "numpy",
    "numpy.fft",
    "numpy.linalg",
    "numpy.typing",
    "operator",
    "typing",
]
_PREDECLARED: dict[str, object] = {
    **vars(builtins),
    **type_annotations.PREDECLARED_TYPES,
    **dict.fromkeys(PACKAGES, TorchName()),
    "Tensor": TorchName("Tensor"),
    "F": TorchName("nn.functional"),
    "math": math,
    "Enum": enum.Enum,
    "dataclass": dataclasses.dataclass,
}


MakeFunction = Callable[[Graph, inspect.Signature, str], Callable[..., object]]  # the last argument is a backend


class SourceFunction(Definition):
    """A function that Python has never compiled. Where Python calls it, as it may a method, it is scripted."""

    def __init__(self, node: ast.FunctionDef, source: Source, unit: Unit, class_name: str) -> None:
        super().__init__(node, source, unit.resolve, class_name=class_name)
        self.unit = unit
        self._scripted: dict[type | None, Callable[..., object]] = {}

    def default(self, name: str) -> object:
        return self.unit.evaluate(self.signature.parameters[name].default, self.source)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        cls = type(arguments[0]) if self.class_name and arguments else None
        if cls not in self._scripted:
            self._scripted[cls] = self._script(cls)
        return self._scripted[cls](*arguments, **keywords)

    def _script(self, cls: type | None) -> Callable[..., object]:
        self_type = None if cls is None else type_annotations.type_of_class(Session(), cls)
        return self.unit.make_function(*entry.compile_function(self, self_type), "python")


class Unit:
    def __init__(self, filename: str, make_function: MakeFunction) -> None:
        self.filename, self.make_function = filename, make_function
        self.names: dict[str, object] = {}

    def resolve(self, name: str) -> object:
        return self.names[name] if name in self.names else _PREDECLARED[name]

    def read(self, text: str) -> dict[str, Definition]:
        """Take in some source, and return the functions that it defines."""
        source, functions = Source(self.filename, text), {}
        for node in source.statements():
            match node:
                case ast.FunctionDef(name):
                    functions[name] = self.names[name] = self._function(node, source)
                case ast.ClassDef(name):
                    self.names[name] = self._class(node, source)
                case ast.Import() | ast.ImportFrom():
                    self._import(node, source)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self.names[name] = self.evaluate(value, source)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    message = "a source string holds only functions, classes, imports and constants"
                    raise ScriptError(message, source.span(node))
        return functions

    def evaluate(self, node: ast.expr, source: Source) -> object:
        """The value of an expression outside any function, such as a default."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return tuple(self.evaluate(item, source) for item in items)
        function = ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), node), node)
        return self.make_function(*entry.compile_function(Definition(function, source, self.resolve)), "interpreter")()

    def _function(self, node: ast.FunctionDef, source: Source, class_name: str = "") -> Definition:
        function = SourceFunction(node, source, self, class_name)
        for decorator in node.decorator_list:
            name = ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2]
            function.grad_mode = False if name == "no_grad" else function.grad_mode
            if name not in ("script", "export", "no_grad", *(_METHOD_KINDS if class_name else ())):
                raise ScriptError("a source string cannot apply this decorator", source.span(decorator))
        return function

    def _import(self, node: ast.Import | ast.ImportFrom, source: Source) -> None:
        def module(name: str) -> object:
            package, _, path = name.partition(".")
            if package not in PACKAGES and name not in _IMPORTABLE:
                hint = f"it can import torch, opscript, {', '.join(_IMPORTABLE[1:])}"
                raise ScriptError(f"a source string cannot import '{name}'", source.span(node), hint)
            return TorchName(path) if package in PACKAGES else importlib.import_module(name)

        for alias in node.names:
            if isinstance(node, ast.Import):
                found = module(alias.name if alias.asname else alias.name.partition(".")[0])
            elif isinstance(owner := module(node.module or "."), TorchName):
                found = owner.child(alias.name)
            elif (found := getattr(owner, alias.name, None)) is None:
                raise ScriptError(f"cannot import '{alias.name}' from {node.module}", source.span(node))
            self.names[alias.asname or alias.name.partition(".")[0]] = found

    def _class(self, node: ast.ClassDef, source: Source) -> type:
        members: dict[str, Any] = {"__module__": self.filename.strip("<>"), "__annotations__": {}}
        for statement in node.body:
            match statement:
                case ast.FunctionDef(name, decorator_list=decorators):
                    method = self._function(statement, source, node.name)
                    kinds = [_METHOD_KINDS[text] for text in map(ast.unparse, decorators) if text in _METHOD_KINDS]
                    members[name] = kinds[0](method) if kinds else method
                case ast.AnnAssign(ast.Name(name), annotation, value):
                    members["__annotations__"][name] = ast.unparse(annotation)
                    members.update({} if value is None else {name: self.evaluate(value, source)})
                case ast.Assign([ast.Name(name)], value):
                    members[name] = self.evaluate(value, source)
                case ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise ScriptError("a class holds only methods, annotations and constants", source.span(statement))
        try:
            bases = tuple(self._named(base) for base in node.bases)
            cls = types.new_class(node.name, bases, exec_body=lambda body: _fill(body, members))
            cls.__script_resolver__ = staticmethod(self.resolve)  # type: ignore[attr-defined]
            for decorator in node.decorator_list:
                if self._named(getattr(decorator, "func", decorator)) is dataclasses.dataclass:
                    options = {each.arg: ast.literal_eval(each.value) for each in getattr(decorator, "keywords", ())}
                    cls = dataclasses.dataclass(cls, **options)
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            raise ScriptError(f"cannot make the class '{node.name}': {error}", source.span(node)) from None
        return cls

    def _named(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            owner = self._named(node.value)
            return owner.child(node.attr) if isinstance(owner, TorchName) else getattr(owner, node.attr)
        return self.resolve(ast.unparse(node))


_METHOD_KINDS: dict[str, Callable[..., object]] = {
    "staticmethod": staticmethod,
    "classmethod": classmethod,
    "property": property,
}


def _fill(body: dict[str, object], members: dict[str, object]) -> None:
    for name, member in members.items():  # one at a time, since an enum's body watches each
        body[name] = member
