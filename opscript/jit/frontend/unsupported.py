"""The syntax that cannot be scripted, and the way round each."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_IN_PYTHON = "move it to a function marked with @opscript.jit.ignore"
_ADVICE: dict[type, tuple[str, str]] = {
    ast.Yield: ("'yield'", "append to a list and return it, or return a generator expression"),
    ast.YieldFrom: ("'yield from'", "extend a list and return it"),
    ast.Await: ("'await'", "call the scripted function from the async code"),
    ast.AsyncFunctionDef: ("'async def'", "use a plain 'def'"),
    ast.ClassDef: ("a class inside a function", "define the class at the top of the module"),
    ast.Import: ("'import' inside a function", "import at the top of the module"),
    ast.ImportFrom: ("'import' inside a function", "import at the top of the module"),
    ast.TryStar: ("'except*'", "use a plain 'except'"),
    ast.Starred: ("a starred expression here", "put it in a tuple, a list or a call"),
    ast.Constant: ("a bytes literal", "use a str, or a list of ints"),
}


def refuse(b: FunctionBuilder, node: ast.AST, *_: Any) -> NoReturn:
    what, advice = _ADVICE.get(type(node), (f"the syntax '{type(node).__name__}'", _IN_PYTHON))
    raise b.error(f"{what} is not supported in a script", advice)
