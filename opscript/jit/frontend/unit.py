"""The top level of a source string. It is never run: its imports, constants and classes are only read."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import importlib
import math
import types
import typing
from typing import Any

from opscript.errors import ScriptError
from opscript.jit.frontend import callbacks
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.source import Source
from opscript.jit.frontend.torch_names import PACKAGES, TorchName

_IMPORTABLE = [
    "__future__",
    "bisect",
    "copy",
    "dataclasses",
    "enum",
    "functools",
    "heapq",
    "itertools",
    "math",
    "operator",
    "typing",
]
_PREDECLARED: dict[str, Any] = {
    **vars(builtins),
    **{name: getattr(typing, name) for name in typing.__all__},
    **dict.fromkeys(PACKAGES, TorchName()),
    "Tensor": TorchName("Tensor"),
    "F": TorchName("nn.functional"),
    "math": math,
    "typing": typing,
    "Enum": enum.Enum,
    "dataclass": dataclasses.dataclass,
}


class Unit:
    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.names: dict[str, Any] = {}

    def resolve(self, name: str) -> Any:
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
                    self.names[name] = self._evaluate(value, source)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    message = "a source string holds only functions, classes, imports and constants"
                    raise ScriptError(message, source.span(node))
        return functions

    def _evaluate(self, node: ast.expr, source: Source) -> Any:
        return callbacks.evaluate(source, self.resolve, node)

    def _function(self, node: ast.FunctionDef, source: Source, class_name: str = "") -> Definition:
        for decorator in node.decorator_list:
            name = ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2]
            if name not in ("script", "export", "no_grad", *(_METHOD_KINDS if class_name else ())):
                raise ScriptError("a source string cannot apply this decorator", source.span(decorator))
        return Definition(node, source, self.resolve, class_name=class_name)

    def _import(self, node: ast.Import | ast.ImportFrom, source: Source) -> None:
        def module(name: str) -> Any:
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
                    members.update({} if value is None else {name: self._evaluate(value, source)})
                case ast.Assign([ast.Name(name)], value):
                    members[name] = self._evaluate(value, source)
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

    def _named(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._named(node.value)
            return owner.child(node.attr) if isinstance(owner, TorchName) else getattr(owner, node.attr)
        return self.resolve(ast.unparse(node))


_METHOD_KINDS: dict[str, Any] = {"staticmethod": staticmethod, "classmethod": classmethod, "property": property}


def _fill(body: dict[str, Any], members: dict[str, Any]) -> None:
    for name, member in members.items():  # one at a time, since an enum's body watches each
        body[name] = member
