"""Source text: spans for its nodes, and the syntax tree of a function that Python has already compiled."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import io
import linecache
import re
import tokenize
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from opscript.errors import ScriptError, Span

Function: TypeAlias = ast.FunctionDef | ast.Lambda
T = TypeVar("T")

_TYPE_COMMENT = re.compile(r"#\s*type:(?!\s*ignore\b)([^#]*)")
_USE_A_STRING = "put the function in a file, or pass its text to opscript.CompilationUnit"


def on_fresh_stack(work: Callable[[], T]) -> T:
    """Run on a new thread, which has the whole of the recursion limit before it."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Source:
    def __init__(self, filename: str, text: str) -> None:
        self.filename, self.text = filename, text.removeprefix("\ufeff")
        self.lines = re.split("\r\n|\r|\n", self.text)
        self.has_walrus = ":=" in text  # without one, no name is bound inside an expression
        self._compiled: dict[int, dict[tuple[str, int], list[types.CodeType]]] = {}

    def span(self, node: Any) -> Span:
        """Where a node is. In a chain of calls over several lines, that is the line of the last method."""
        line, start = node.lineno, node.col_offset
        end = node.end_col_offset if node.end_lineno == line else None
        if end is None and isinstance(named := getattr(node, "func", node), ast.Attribute):
            line, end = named.end_lineno, named.end_col_offset or 0
            start = end - len(named.attr.encode())
        text = self.lines[line - 1] if 0 < line <= len(self.lines) else ""
        if not text.isascii():  # `ast` counts UTF-8 bytes
            start, end = (n and len(text.encode()[:n].decode(errors="ignore")) for n in (start, end))
        return Span(self.filename, line, start, len(text) if end is None else end, text)

    def _compile(self, flags: int) -> Any:
        def run() -> object:
            return compile(self.text, self.filename, "exec", flags, dont_inherit=True)

        try:
            with warnings.catch_warnings(action="ignore"):
                try:
                    return run()
                except RecursionError:
                    return on_fresh_stack(run)
        except SyntaxError as error:
            line, column = error.lineno or 1, max((error.offset or 1) - 1, 0)
            text = self.lines[line - 1] if line <= len(self.lines) else ""
            raise ScriptError(error.msg, Span(self.filename, line, column, column + 1, text)) from None
        except (RecursionError, MemoryError):
            raise ScriptError(f"{self.filename} is nested beyond the limit of Python's own compiler") from None
        except ValueError as error:
            raise ScriptError(f"{self.filename}: {error}") from None

    @functools.cached_property
    def tree(self) -> ast.Module:
        tree: ast.Module = self._compile(ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return tree

    def type_comments(self, node: ast.FunctionDef) -> dict[int, str]:
        """What follows `# type:` in a function, by line. Python's parser would refuse a whole file for a stray one."""
        lines = self.lines[node.lineno - 1 : node.end_lineno]
        if not any(map(_TYPE_COMMENT.search, lines)):
            return {}
        tokens = tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline)
        comments = {
            node.lineno - 1 + token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT
        }
        return {line: found[1].strip() for line, text in comments.items() if (found := _TYPE_COMMENT.match(text))}

    def statements(self) -> list[ast.stmt]:
        """The top-level statements of a text that may be indented as a whole, as a string in a function often is."""
        code = next((line for line in self.lines if line.strip() and not line.lstrip().startswith("#")), "")
        if not code[:1].isspace():
            return self.tree.body
        try:
            block = Source(self.filename, f"if True:\n{self.text}").tree  # dedenting would change strings
        except ScriptError as error:
            error.span = error.span and error.span._replace(line=error.span.line - 1)
            raise
        first, *rest = ast.increment_lineno(block, -1).body
        return [*getattr(first, "body", ()), *rest]

    def code_objects(self, flags: int) -> dict[tuple[str, int], list[types.CodeType]]:
        """What Python makes of this text, by name and first line."""
        if flags in self._compiled:
            return self._compiled[flags]
        found: dict[tuple[str, int], list[types.CodeType]] = {}
        pending = [self._compile(flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)]
        while pending:
            code = pending.pop()
            found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
            pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        return self._compiled.setdefault(flags, found)

    def functions_at(self, line: int, name: str) -> Iterator[Function]:
        pending: list[Any] = [self.tree]
        while pending:
            node = pending.pop()
            first = min(
                (each.lineno for each in getattr(node, "decorator_list", ())), default=getattr(node, "lineno", 0)
            )
            if first and not first <= line <= node.end_lineno:
                continue
            if isinstance(node, Function) and first == line and getattr(node, "name", "<lambda>") == name:
                yield node
            pending += ast.iter_child_nodes(node)


@functools.lru_cache(maxsize=32)
def _source(filename: str, text: str) -> Source:
    return Source(filename, text)


def locate(function: types.FunctionType) -> tuple[Function, Source]:
    """The syntax of a function, provided that its file still holds the code that Python runs."""
    code = function.__code__
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        source = _source(code.co_filename, text)
        if node := _find(code, source):
            return node, source
        linecache.checkcache(code.co_filename)
    if not text or code.co_filename.startswith("<"):  # `python -c` and every `exec` share the name <string>
        raise ScriptError(f"the source of '{function.__qualname__}' is not available", help=_USE_A_STRING)
    message = f"{code.co_filename} has changed since '{function.__qualname__}' was defined"
    raise ScriptError(message, help="import the file again")


def _find(code: types.CodeType, source: Source) -> Function | None:
    try:
        compiled = source.code_objects(code.co_flags & __future__.annotations.compiler_flag)
    except ScriptError:
        return None
    candidates = compiled.get((code.co_name, code.co_firstlineno), [])
    nodes = list(source.functions_at(code.co_firstlineno, code.co_name))
    if len(nodes) > 1:  # lambdas that share a line: the innermost that holds every instruction
        starts = [(line, column) for line, _, column, end in code.co_positions() if line and end and column]
        nodes = [node for node in nodes if all(_holds(node.body, *start) for start in starts)]
    if not nodes or code in candidates:
        return nodes[-1] if nodes else None
    asserts = [node for node in ast.walk(nodes[-1]) if isinstance(node, ast.Assert) and "@pytest_ar" in _names(code)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    return nodes[-1] if any(_essence(each, skipped) == _essence(code, skipped) for each in candidates) else None


def _holds(node: Any, line: int, column: int) -> bool:
    return bool((node.lineno, node.col_offset) <= (line, column) <= (node.end_lineno, node.end_col_offset))


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _essence(code: types.CodeType, skipped: set[int]) -> list[object]:
    """A function's instructions, less what depends on who compiled it.

    IPython compiles a cell one statement at a time, which changes how methods are loaded, and pytest rewrites asserts.
    """
    essence: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for each in dis.get_instructions(code):
        if each.opname in ("PUSH_NULL", "EXTENDED_ARG", "NOP") or (each.positions and each.positions.lineno in skipped):
            continue
        if isinstance(each.argval, types.CodeType):
            essence.append(_essence(each.argval, skipped))
        elif each.opcode in dis.hasjrel:
            essence += [] if skipped else [each.opname]
        elif not (skipped and each.argval is None):
            essence.append((each.opname.replace("METHOD", "ATTR"), repr(each.argval)))
    return essence
