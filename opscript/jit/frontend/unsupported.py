"""What Python can run and a script cannot, and the way round each."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, NoReturn

from opscript.errors import ScriptError

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

REFUSAL_MARK = "is_unscripted"  # an attribute of the error that `Unsupported` code raises when it is reached
_IN_PYTHON = "move it to a function marked with @opscript.jit.ignore"
_ADVICE: dict[type, tuple[str, str]] = {
    ast.Yield: ("'yield'", "append to a list and return it, or return a generator expression"),
    ast.YieldFrom: ("'yield from'", "extend a list and return it"),
    ast.Await: ("'await'", "call the scripted function from the async code"),
    ast.AsyncFunctionDef: ("'async def'", "use a plain 'def'"),
    ast.ClassDef: ("a class inside a function", "define the class at the top of the module"),
    ast.TryStar: ("'except*'", "use a plain 'except'"),
    ast.Starred: ("a starred expression here", "put it in a tuple, a list or a call"),
    ast.Constant: ("a bytes literal", "use a str, or a list of ints"),
}


class NeedsAnnotation(ScriptError):
    """What no array can do. It is refused at once, though a call with other types might mend it."""


class Unsupported(ScriptError):
    """Code that may be right, but has no scripted form. Under a condition, it fails only the calls that reach it."""


def refuse(b: FunctionBuilder, node: ast.AST, *_: object) -> NoReturn:
    what, advice = _ADVICE.get(type(node), (f"the syntax '{type(node).__name__}'", _IN_PYTHON))
    raise b.error(f"{what} is not supported in a script", advice)
