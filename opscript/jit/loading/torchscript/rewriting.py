"""Printed TorchScript, turned into plain calls of names, so that each of its special forms is one global."""

from __future__ import annotations

import ast
import collections
import keyword
import re
from collections.abc import Callable
from typing import Any

from opscript.formats.building import RESHAPING_IN_PLACE
from opscript.jit.loading.torchscript.definitions import dotted_name
from opscript.types import Type

# The argument of each form that is a type, not a value.
_TYPE_POSITIONS = {"annotate": 0, "unchecked_cast": 0, "uninitialized": 0, "isinstance": 1}
_GLOBAL = re.compile(r"(torch|ops|CONSTANTS|__torch__)\.")
# Entering these changes no value.
_IDLE_CONTEXT = re.compile(
    r"__torch__\.torch\.(autograd\.(grad_mode|profiler)|(\w+\.)?amp\.autocast_mode)\..*\.__new__"
)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _variable(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _only_measured(function: ast.FunctionDef) -> set[str]:
    """The empty dicts that are made only for their length, which is how torch.nn counts a scripted module's hooks."""
    empty, measured, mentions = set(), set(), collections.Counter[str]()
    for node in ast.walk(function):
        match node:
            case ast.Name(name):
                mentions[name] += 1
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("annotate"), [_, ast.Dict([])])):
                empty.add(name)
            case ast.Call(ast.Attribute(ast.Name("torch"), "len"), [ast.Name(name)]):
                measured.add(name)
    return {name for name in empty & measured if mentions[name] == 2}


class Rewriter(ast.NodeTransformer):
    """`torch.add` becomes the one name "torch.add"; `x.a`, `x.a = v` and `x.a()` become calls of "<get>", "<set>" and
    "<call>"; a type becomes a name that `types` has."""

    def __init__(self, type_of: Callable[[ast.expr], Type]) -> None:
        self.type_of = type_of
        self.types: dict[str, Type] = {}
        self._idle: dict[str, bool] = {}  # by variable: whether it is `no_grad`
        self._empty_dicts: set[str] = set()
        self._computed: set[str] = set()  # the variables that hold an operator's result

    def rewrite(self, function: ast.FunctionDef) -> ast.FunctionDef:
        self._empty_dicts = _only_measured(function)
        rewritten: ast.FunctionDef = ast.fix_missing_locations(self.visit(function))
        return rewritten

    def _type(self, tree: ast.expr) -> ast.Name:
        if isinstance(tree, ast.Tuple):  # as `isinstance` takes
            tree = ast.Subscript(ast.Name("Union"), tree)
        name = f"<type {len(self.types)}>"
        self.types[name] = self.type_of(tree)
        return ast.Name(name, ast.Load())

    def visit(self, node: ast.AST) -> Any:
        changed = super().visit(node)
        return ast.copy_location(changed, node) if isinstance(changed, ast.AST) else changed

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        parameters = [
            ast.copy_location(ast.arg(_variable(each.arg), each.annotation and self._type(each.annotation)), each)
            for each in node.args.args
        ]
        node.args, returns, node.returns, node.decorator_list = (
            ast.arguments([], [], None, [], [], None, []),
            node.returns,
            None,
            [],
        )
        self.generic_visit(node)
        node.args.args, node.returns = parameters, returns and self._type(returns)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(_variable(node.id), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if _GLOBAL.match(name := dotted_name(node)):
            return ast.Name(name, ast.Load())
        return _call("<get>", self.visit(node.value), ast.Constant(node.attr))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = dotted_name(node.func)
        if name in _TYPE_POSITIONS:
            node.args[_TYPE_POSITIONS[name]] = self._type(node.args[_TYPE_POSITIONS[name]])
        match node:
            case ast.Call(ast.Name("annotate"), [type_, ast.List() | ast.Dict() as display]):
                return _call("<display>", type_, self.generic_visit(display))  # type: ignore[arg-type]
            case ast.Call(_, [ast.Name(measured)]) if measured in self._empty_dicts:
                return ast.Constant(0)
            case ast.Call(ast.Attribute(ast.Name(owner), "__init__")) if owner in self._idle:
                return ast.Constant(None)
            case ast.Call(ast.Attribute(ast.Name("torch"), method) as function, [first, *_]) if (
                f"aten::{method}" in RESHAPING_IN_PLACE and self._is_private(first)
            ):
                function.attr = method.removesuffix("_")
                if isinstance(first, ast.Name):
                    return ast.NamedExpr(ast.Name(first.id, ast.Store()), self.generic_visit(node))  # type: ignore[arg-type]
            case ast.Call(ast.Attribute(owner, method), arguments) if not _GLOBAL.match(name):
                node = _call("<call>", owner, ast.Constant(method), *arguments)
        return self.generic_visit(node)

    def _is_private(self, tensor: ast.expr) -> bool:
        """Whether this function made it, so that no caller and no attribute would have to see its shape change."""
        return dotted_name(tensor) in self._computed or dotted_name(getattr(tensor, "func", tensor)).startswith(
            "torch."
        )

    def visit_List(self, node: ast.List) -> ast.AST:
        return self.generic_visit(node) if node.elts else self._empty("List[Tensor]", node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        return self.generic_visit(node) if node.keys else self._empty("Dict[str, Tensor]", node)

    def _empty(self, type_: str, display: ast.expr) -> ast.AST:
        return _call("<display>", self._type(ast.parse(type_, mode="eval").body), display)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node:
            case ast.Assign([ast.Attribute(owner, name)], value):
                return ast.Expr(_call("<set>", self.visit(owner), ast.Constant(name), self.visit(value)))
            case ast.Assign([ast.Name(name)]) if name in self._empty_dicts:
                return ast.Pass()
            case ast.Assign([ast.Name(name)], ast.Call(made)) if _IDLE_CONTEXT.match(dotted_name(made)):
                self._idle[name] = dotted_name(made).endswith(".no_grad.__new__")
                return ast.Pass()
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("torch")))):
                self._computed.add(name)
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        value = ast.copy_location(_call("annotate", node.annotation, node.value or ast.Constant(None)), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return _call("<index>", self.visit(node.value), self.visit(node.slice))

    def visit_With(self, node: ast.With) -> Any:
        (item,) = node.items
        self.generic_visit(node)
        if (is_no_grad := self._idle.get(dotted_name(item.context_expr))) is not None:
            node.items = [ast.withitem(ast.copy_location(_call("<no_grad>"), node))]
            return node if is_no_grad else node.body
        held = f"<context {node.lineno}>"
        entered = _call("<call>", ast.Name(held, ast.Load()), ast.Constant("__enter__"))
        left = _call("<call>", ast.Name(held, ast.Load()), ast.Constant("__exit__"), *[ast.Constant(None)] * 3)
        statements = [
            ast.Assign([ast.Name(held, ast.Store())], item.context_expr),
            ast.Assign([item.optional_vars], entered) if item.optional_vars else ast.Expr(entered),
            ast.Try(node.body, [], [], [ast.Expr(left)]),
        ]
        return [ast.copy_location(statement, node) for statement in statements]
