"""`raise`, `try` and `with`."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from opscript.ir import Exit, Kind, Value
from opscript.ir.editing import in_grad_mode
from opscript.jit.frontend import expressions, flow, narrowing, python_objects, statements, variables
from opscript.jit.frontend.environment import Unset
from opscript.jit.frontend.flow import Arm, Body
from opscript.jit.frontend.items import Arguments, Item, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.scopes import Variable, assigned_names
from opscript.jit.frontend.unsupported import REFUSAL_MARK, Unsupported
from opscript.types import ANY, BOOL, NONE, Type, class_type, is_subtype, list_of

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

EXCEPTION = class_type(BaseException)
_INERT = class_type(contextlib.nullcontext)


class Inert(Static):
    """A context manager with nothing to do, such as `nullcontext()`."""

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        return b.constant(contextlib.nullcontext(), _INERT)


def raise_(b: FunctionBuilder, node: ast.Raise) -> NoReturn:
    if node.exc is None:
        if b.handled is None:
            raise b.error("there is no exception to raise again here")
        b.jump(Exit.RAISE, [b.handled])
    error = _exception(b, node.exc)
    if not is_subtype(error.type, EXCEPTION):
        raise b.error(f"only an exception can be raised, not {error.type}")
    if node.cause is not None:
        error = b.operator("py::caused_by", error, _exception(b, node.cause))
    b.at = node
    b.jump(Exit.RAISE, [error])


def assert_(b: FunctionBuilder, node: ast.Assert) -> None:
    def message(text: ast.expr) -> Value:
        try:
            return expressions.value(b, text)
        except Unsupported:
            return b.constant(ast.unparse(text))

    def fail() -> None:
        b.jump(Exit.RAISE, [b.construct(AssertionError, *([message(node.msg)] if node.msg else []))])

    if __debug__:
        flow.branch(b, expressions.test(b, node.test), flow.nothing, fail)


def _exception_class(b: FunctionBuilder, node: ast.expr) -> type[BaseException] | None:
    named = expressions.operand(b, node) if isinstance(node, ast.Name) else None
    cls = named.object if isinstance(named, python_objects.PythonObject) else None
    return cls if isinstance(cls, type) and issubclass(cls, BaseException) else None


def _exception(b: FunctionBuilder, node: ast.expr) -> Value:
    """Where only the message cannot be scripted, its source text stands in for it."""
    if isinstance(node, ast.Call) and (cls := _exception_class(b, node.func)):
        try:
            return expressions.value(b, node)
        except Unsupported:
            error = b.emit("py::new", [b.constant(cls, ANY)], class_type(cls))
            b.add(Kind.SET_ATTR, [error, b.make_tuple([b.constant(ast.unparse(node))])], name="args")
            return error
    item = expressions.evaluate(b, node)
    return b.value(b.call(item, Arguments([]))) if isinstance(item, Static) else item


def _guarded(b: FunctionBuilder, names: list[str], body: Body, after: Body, parameters: list[Value]) -> tuple[Arm, Arm]:
    """Compile a body, and the code that may take over from any point in it.

    That code cannot know which assignments have run, so the body also writes them to cells.
    """
    cells: dict[Variable, Value] = {}
    assigned = variables.named(b, names)
    for variable in assigned:
        if isinstance(entry := flow.settled(b.env.get(variable), b.env), Value):
            value = b.narrow(entry)
            cells[variable] = b.emit(Kind.LIST_CONSTRUCT, [value], list_of(value.type))
            b.session.sources[cells[variable]] = [value]
    b.mirrors.append(cells)
    try:
        first = flow.compile_arm(b, body)
    finally:
        b.mirrors.pop()
    place = flow.describe_place(b)

    def take_over() -> Item | None:
        b.forget(*b.instance.writes)
        for variable in assigned:
            unset = Unset("may be unset after an error", f"assign '{variable.name}' before {place}")
            b.env.entries[variable] = b.operator("py::load", cells[variable]) if variable in cells else unset
        return after()

    return first, flow.compile_arm(b, take_over, parameters=parameters)


def _catch(b: FunctionBuilder, names: list[str], body: Body, handler: Callable[[Value], Item | None]) -> Item | None:
    error = Value(EXCEPTION, "error")

    def handle() -> Item | None:
        outer, b.handled = b.handled, error
        try:
            is_refusal = b.operator("py::hasattr", error, b.constant(REFUSAL_MARK))
            flow.branch(b, is_refusal, lambda: b.jump(Exit.RAISE, [error]))
            return handler(error)
        finally:
            b.handled = outer

    arms = _guarded(b, names, body, handle, [error])
    result: Item | None = flow.join_arms(b, Kind.TRY, [], arms, arms)
    return result


def _finally(b: FunctionBuilder, names: list[str], body: Body, cleanup: Body) -> None:
    first, second = _guarded(b, names, body, cleanup, [])
    flow.join_arms(b, Kind.FINALLY, [], [first, second], [first] if second.is_open else [])
    b.forget(*b.instance.writes)


def try_(b: FunctionBuilder, node: ast.Try) -> None:
    def run(body: list[ast.stmt], completed: bool) -> Value | None:
        statements.run(b, body)
        return b.constant(completed) if node.orelse else None

    def handle(clause: ast.ExceptHandler, error: Value) -> Value | None:
        if clause.name:
            variables.store(b, clause.name, b.narrow(error))
        result = run(clause.body, False)
        if clause.name:
            variables.unbind(b, clause.name, Unset("is deleted at the end of its 'except' block"))
        return result

    def catches(clause: ast.ExceptHandler, error: Value) -> Value:
        if clause.type is None:
            return b.constant(True)
        return narrowing.is_instance(b, b.narrow(error), expressions.evaluate(b, clause.type))

    def dispatch(error: Value) -> Item | None:
        cases = [(partial(catches, clause, error), partial(handle, clause, error)) for clause in node.handlers]
        return flow.choose(b, cases, lambda: b.jump(Exit.RAISE, [error]))

    def attempt() -> None:
        if not node.handlers:
            statements.run(b, node.body)
        elif completed := _catch(b, assigned_names(node.body), partial(run, node.body, True), dispatch):
            flow.branch(b, b.value(completed), lambda: statements.run(b, node.orelse))

    if node.finalbody:
        _finally(b, assigned_names([node]), attempt, lambda: statements.run(b, node.finalbody))
    else:
        attempt()


@record
class GradMode(Static):
    """`no_grad()` or one of its relatives, as a context manager."""

    records: Value

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        raise b.unsupported("a script can use a mode of gradients only directly in a 'with'")

    def run(self, b: FunctionBuilder, body: Callable[[], None]) -> None:
        def run_in(mode: bool) -> None:
            with in_grad_mode(b.block, mode):
                flow.each_round(b, int(mode), body)

        flow.branch(b, self.records, lambda: run_in(True), lambda: run_in(False))


def with_(b: FunctionBuilder, node: ast.With, start: int = 0) -> None:
    if start == len(node.items):
        return statements.run(b, node.body)
    clause, rest = node.items[start], partial(with_, b, node, start + 1)
    manager = expressions.evaluate(b, clause.context_expr)

    def method(name: str, *arguments: Item) -> Value:
        b.at = clause.context_expr
        return b.value(b.call(b.attribute(manager, name), Arguments(list(arguments))))

    if isinstance(manager, GradMode):
        if clause.optional_vars is not None:
            statements.assign(b, clause.optional_vars, b.constant(None))
        return manager.run(b, rest)

    is_inert = manager.type == _INERT if isinstance(manager, Value) else isinstance(manager, Inert)
    entered = b.constant(None) if is_inert else method("__enter__")
    if clause.optional_vars is not None:
        statements.assign(b, clause.optional_vars, entered)
    if is_inert:
        return rest()
    b.at = node
    failed = b.emit(Kind.LIST_CONSTRUCT, [b.constant(False)], list_of(BOOL))

    def exit_with(error: Value) -> None:
        b.add("py::store", [failed, b.constant(True)])
        error = b.refine(error, class_type(Exception))
        swallowed = method("__exit__", b.operator("py::type", error), error, b.constant(None))
        flow.branch(b, narrowing.truth(b, swallowed), flow.nothing, lambda: b.jump(Exit.RAISE, [error]))

    def exit_normally() -> None:
        method("__exit__", *[b.constant(None, NONE)] * 3)

    names = assigned_names([node])
    cleanup = lambda: flow.branch(b, b.operator("py::load", failed), flow.nothing, exit_normally)  # noqa: E731
    return _finally(b, names, lambda: _catch(b, names, rest, exit_with), cleanup)
