"""The state of compiling one function, and the steps that every construct is made of."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from opscript.errors import ScriptError, Span
from opscript.ir import Block, Exit, Kind, Node, Value
from opscript.jit.frontend import attributes, calls, closures, coercion, dispatch, functions, type_annotations
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.environment import Environment, Facts, Path
from opscript.jit.frontend.inference import CONSTRUCTORS, is_container, noted_or, unify, widen
from opscript.jit.frontend.items import Arguments, BlockEnded, Item, Static
from opscript.jit.frontend.loops import Loop
from opscript.jit.frontend.scopes import Variable
from opscript.jit.frontend.session import ANYTHING, Instance, Session, Site
from opscript.jit.frontend.unsupported import REFUSAL_MARK, Unsupported
from opscript.ops.core.overloads import Overloads
from opscript.types import (
    ANY,
    NEVER,
    ClassType,
    GenericType,
    TupleType,
    Type,
    UnionType,
    class_type,
    is_assignable,
    is_subtype,
    meet,
    type_of,
)


class FunctionBuilder:
    def __init__(self, session: Session, definition: Definition, instance: Instance) -> None:
        self.session, self.instance = session, instance
        self.definition: Definition = definition
        self.block: Block = instance.graph
        self.env = Environment()
        self.scope = definition.scope
        self.at: ast.AST = definition.node  # the syntax that new nodes and errors point at
        self.statement: ast.AST = definition.node  # the one that was begun last
        self.called: ast.AST | None = None  # the expression that is about to be called
        self.round: tuple[int, ...] = ()  # which copy of unrolled or distributed code this is
        self.declared: dict[Variable, Type] = {}
        self.declared_result: Type | None = None
        self.loop: Loop | None = None  # the innermost
        self.conditions = 0  # how many branches that may not be taken we are in
        self.handled: Value | None = None  # the exception that a bare `raise` raises
        self.mirrors: list[dict[Variable, Value]] = []  # for each `try` that we are in
        self.tests: dict[Value, tuple[Facts, Facts]] = {}  # what follows from a bool being true, and false
        self.aliases: dict[Value, Value] = {}  # values that are known to be an earlier one
        self.fields: dict[tuple[Value, Hashable], Value] = {}  # the first read of each part that cannot change
        self.doubtful: set[Value] = set()  # tests that fail only for an int that stands in for a float
        self.unsure: dict[Value, Variable] = {}  # merged values that only some paths have assigned
        self.iterables: dict[Value, Value] = {}  # what the item of each `for` comes from
        self.unrollable: dict[
            Value, Hashable
        ] = {}  # the item of each `for` over constants, and the note that unrolls it
        self.paths: dict[str, set[Path]] = {}
        self._span: tuple[ast.AST | None, Span | None] = (None, None)

    @property
    def span(self) -> Span | None:
        if self._span[0] is not self.at:
            self._span = self.at, self.definition.source.span(self.at)
        return self._span[1]

    @property
    def is_helper(self) -> bool:
        """Whether the function is being compiled for a call in a script."""
        return len(self.session.stack) > 1

    def error(self, message: str, help: str | None = None) -> ScriptError:
        return ScriptError(message, self.span, help)

    def unsupported(self, message: str, help: str | None = None) -> Unsupported:
        return Unsupported(message, self.span, help)

    def refuse_at_run_time(self, refusal: Unsupported) -> NoReturn:
        """Fail the calls that get here. The error is marked, so that no handler takes it for one of the program's."""
        self.instance.refusal = self.instance.refusal or refusal
        error = self.construct(NotImplementedError, self.constant(str(refusal)))
        self.add(Kind.SET_ATTR, [error, self.constant(True)], name=REFUSAL_MARK)
        self.jump(Exit.RAISE, [error])

    def key(self, *details: Hashable) -> Hashable:
        """Names the current piece of code in every pass."""
        return self.instance.key, self.at, self.round, details

    # Nodes

    def add(self, kind: str, inputs: Sequence[Value], types: Sequence[Type] = (), **rest: Any) -> Node:
        node = self.block.add(kind, inputs, types, self.span, **rest)
        if NEVER in types:
            self.jump(Exit.UNREACHABLE)
        return node

    def emit(self, kind: str, inputs: Sequence[Value], type_: Type, **rest: object) -> Value:
        return self.add(kind, inputs, [type_], **rest).outputs[0]

    def constant(self, value: object, type_: Type | None = None) -> Value:
        return self.emit(Kind.CONSTANT, (), type_ or type_of(value), value=value)

    def placeholder(self, type_: Type) -> Value:
        return self.block.add(Kind.UNINITIALIZED, (), [type_], self.span).output

    def jump(self, exit: Exit, results: Sequence[Value] = ()) -> NoReturn:
        self.block.close(exit, results, self.span)
        raise BlockEnded

    def fail(self, cls: type[Exception], message: str) -> NoReturn:
        """Raise at run time."""
        self.jump(Exit.RAISE, [self.construct(cls, self.constant(message))])

    def construct(self, cls: type, *arguments: Value) -> Value:
        """Have Python call a class."""
        return self.emit("py::construct", [self.constant(cls, ANY), *arguments], class_type(cls))

    def make_tuple(self, items: Sequence[Value], type_: Type | None = None) -> Value:
        return self.emit(Kind.TUPLE_CONSTRUCT, items, type_ or TupleType(tuple(item.type for item in items)))

    def make_list(self, items: Sequence[Value], expected: Type | None = None) -> Value:
        return self._container("List", [items], items, expected)

    def make_dict(self, keys: Sequence[Value], values: Sequence[Value], expected: Type | None = None) -> Value:
        return self._container("Dict", [keys, values], [each for pair in zip(keys, values) for each in pair], expected)

    def _container(
        self, name: str, columns: Sequence[Sequence[Value]], inputs: Sequence[Value], expected: Type | None
    ) -> Value:
        found = GenericType(name, tuple(unify(value.type for value in column) for column in columns))
        key = self.key(name)
        type_ = expected or noted_or(self.session.notes.get(key), found)
        for column, wanted in zip(columns, type_.children):
            for value in column:
                if not is_assignable(value.type, wanted):
                    widen(self.session, value, wanted)
        container = self.emit(CONSTRUCTORS[name], inputs, type_)
        if expected is None:
            self.session.sites[container] = Site(key)
        return container

    def fresh(self, value: Value) -> Value:
        """Mark an operator's result as a new container, which may come to hold more than it starts with."""
        if is_container(value.type):
            key = self.key("result", value.node and value.node.kind)
            if (type_ := noted_or(self.session.notes.get(key), value.type)) != value.type:
                value = self.emit(Kind.REFINE, [value], type_)
            self.session.sites[value] = Site(key)
        return value

    # What is known about values

    def root(self, value: Value) -> Value:
        return self.aliases.get(value, value)

    def refine(self, value: Value, type_: Type) -> Value:
        if type_ == value.type:
            return value
        refined = self.emit(Kind.REFINE, [value], type_)
        refined.name, self.aliases[refined] = value.name, self.root(value)
        return refined

    def known_type(self, value: Value, env: Environment | None = None) -> Type:
        proved = (env or self.env).get(self.aliases.get(value, value))
        return value.type if proved is None else _narrower(value.type, proved)

    def narrow(self, value: Value) -> Value:
        """The value under the type that tests have proved it to have here."""
        return self.refine(value, self.known_type(value))

    def assume(self, facts: Facts) -> None:
        for value, type_ in facts.items():
            proved = self.env.get(value)
            self.env.entries[value] = type_ if proved is None else _narrower(proved, type_)

    def recall(self, path: Path, loaded: Value) -> Value:
        """A value just read from a place. If nothing has written there since, it is the one that was seen last."""
        if not _can_narrow(loaded.type):
            return loaded
        if (last := self.env.get(path)) is None:
            self.record(path, loaded)
            return loaded
        self.aliases[loaded] = last
        return self.refine(loaded, _narrower(loaded.type, self.known_type(last)))

    def record(self, path: Path, value: Value) -> None:
        root = self.env.entries[path] = self.root(value)
        self.paths.setdefault(path.name, set()).add(path)
        if root is not value:
            self.assume({root: value.type})

    def forget(self, *names: str) -> None:
        """Places of these names are written here."""
        self.instance.writes.update(names)
        for name in self.paths if ANYTHING in names else names:
            self.env.entries.update((path, None) for path in self.paths.get(name, ()) if self.env.get(path))

    # Steps that need the rest of the compiler

    def value(self, item: Item, expected: Type | None = None) -> Value:
        return item if isinstance(item, Value) else item.as_value(self, expected)

    def operator(self, overloads: Overloads | str, /, *positional: Item, **keywords: Item) -> Value:
        return dispatch.call_operator(self, overloads, Arguments([*positional], keywords))

    def call(self, function: Item, arguments: Arguments) -> Item:
        if isinstance(function, Value):
            return calls.call_value(self, function, arguments)
        return function.call(self, arguments)

    def call_definition(self, definition: Definition, arguments: Arguments) -> Value:
        return functions.call_definition(self, definition, arguments)

    def closure(self, function: Static, expected: Type | None) -> Value:
        return closures.closure_of(self, function, expected)

    def attribute(self, owner: Item, name: str) -> Item:
        return attributes.attribute(self, owner, name) if isinstance(owner, Value) else owner.attribute(self, name)

    def coerce(self, item: Item, type_: Type, what: str) -> Value:
        return coercion.coerce(self, item, type_, what)

    def type_named(self, item: Item) -> Type:
        return type_annotations.type_of_item(self, item)


def _can_narrow(type_: Type) -> bool:
    return type_ is ANY or isinstance(type_, UnionType | ClassType | TupleType) or is_container(type_)


def _narrower(known: Type, proved: Type) -> Type:
    if is_subtype(known, proved):
        return known
    both = proved if is_assignable(proved, known) else meet(known, proved)
    return known if both is NEVER else both
