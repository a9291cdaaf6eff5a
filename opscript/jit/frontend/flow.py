"""Branches: compiling the arms, and merging what each of them knows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast, overload

from attrs import define

from opscript.errors import ScriptError
from opscript.ir import Block, Exit, Kind, Node, Value
from opscript.jit.frontend.environment import MAY_BE_UNSET, Environment, Facts, InCell, Path, Unset
from opscript.jit.frontend.inference import unify, widen
from opscript.jit.frontend.items import Arguments, BlockEnded, Item, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.scopes import Variable
from opscript.jit.frontend.unsupported import Unsupported
from opscript.types import ANY, BOOL, INT, Type, is_assignable

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

T = TypeVar("T")
Result = TypeVar("Result", bound=Item | None)  # what the arms give is also what they merge into
Body: TypeAlias = Callable[[], Item | None]  # compiles some code, and returns its item or None
Test: TypeAlias = Callable[[], Value]

RESULT = Variable("result")  # what an arm evaluates to
NO_FACTS: tuple[Facts, Facts] = ({}, {})
_NESTED_CASES = 8


@define(eq=False)
class Arm:
    """One way to reach a point. `env` is one layer on what was known before the ways parted."""

    block: Block
    env: Environment
    is_open: bool = True


@contextlib.contextmanager
def inside(b: FunctionBuilder, arm: Arm) -> Iterator[None]:
    outside = b.block, b.env, b.at
    b.block, b.env = arm.block, arm.env
    try:
        yield
    except BlockEnded:
        arm.is_open = False
    finally:
        b.block, b.env, b.at = outside


def compile_arm(b: FunctionBuilder, body: Body, facts: Facts | None = None, parameters: Sequence[Value] = ()) -> Arm:
    arm = Arm(Block(list(parameters)), Environment(b.env))
    with inside(b, arm):
        b.assume(facts or {})
        if (result := b.session.descend(body)) is not None:
            arm.env.entries[RESULT] = result
    return arm


@record
class _MethodOf(Static):
    owner: Static
    name: str

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return b.call(self.owner.attribute(b, self.name), arguments)


@record
class Choice(Static):
    """One of several functions or modules. Each call is compiled for all of them, whose signatures may differ."""

    index: Value
    options: tuple[Static, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.options))

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return self._for_each(b, lambda option: option.call(b, arguments))

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if b.called is b.at:
            return Choice(self.index, tuple(_MethodOf(option, name) for option in self.options))
        return self._for_each(b, lambda option: option.attribute(b, name))

    def _for_each(self, b: FunctionBuilder, use: Callable[[Static], Item]) -> Item:
        def is_chosen(position: int) -> Value:
            return b.operator("py::eq", self.index, b.constant(position))

        uses = [partial(each_round, b, n, partial(use, option)) for n, option in enumerate(self.options)]
        return choose(b, [(partial(is_chosen, n), each) for n, each in enumerate(uses[:-1])], uses[-1])

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return Choice, (self.index, *self.options)

    def with_parts(self, parts: Sequence[Item]) -> Static:
        index, *options = parts
        assert isinstance(index, Value)
        return Choice(index, tuple(option for option in options if isinstance(option, Static)))


def _is_choosable(entry: object) -> bool:
    if not isinstance(entry, Static) or not entry.is_function() or issubclass(entry.python_class(), type):
        return False
    return isinstance(entry, Choice) or not entry.holds_values()


class Column(NamedTuple):
    merged: Value
    inputs: list[Value]  # one for each arm


class Merge:
    """Works out what is known where some arms meet, and the values that have to be passed there."""

    def __init__(self, b: FunctionBuilder, arms: Sequence[Arm], place: str, chooses: bool = False) -> None:
        self.b, self.arms, self.place = b, arms, place
        self.chooses = chooses  # whether different functions merge into a `Choice`
        self.columns: dict[Variable, Column] = {}
        self.entries: dict[Hashable, Item | Type | None] = {}
        self.stand_ins: dict[Value, list[Any]] = {}  # for each merged value, the entry that it has in each arm
        for key in dict.fromkeys(key for arm in arms for key in arm.env.entries):
            entries = [arm.env.get(key) for arm in arms]
            if isinstance(key, Value):
                if None not in entries:
                    self.entries[key] = unify(entries)
            elif key is RESULT or any(entry is not b.env.get(key) for entry in entries):
                assert isinstance(key, Path | Variable)
                self.entries[key] = self._path(entries) if isinstance(key, Path) else self._variable(key, entries)

    def _path(self, entries: list[Value | None]) -> Value | None:
        if not any(entries):
            return None
        seen = Value(unify(self.b.known_type(each, arm.env) if each else ANY for each, arm in zip(entries, self.arms)))
        self.stand_ins[seen] = entries
        return seen

    def _variable(self, variable: Variable, entries: list[Any]) -> Item:
        b, first = self.b, entries[0]
        entries = [settled(entry, arm.env) for entry, arm in zip(entries, self.arms)]
        if isinstance(first, Static) and not isinstance(first, Unset) and all(each == first for each in entries):
            if isinstance(first, InCell) or not first.holds_values():
                return first
        if self.chooses and all(map(_is_choosable, entries)):
            return self._choice(variable, entries)
        missing = [entry for entry in entries if entry is None or isinstance(entry, Unset)]
        unset = Unset(MAY_BE_UNSET, f"assign '{variable.name}' before {self.place}, or on every path through it")
        if not missing:
            try:
                entries = [self._in_arm(arm, b.value, entry) for entry, arm in zip(entries, self.arms)]
            except ScriptError:
                if variable is RESULT:
                    raise
                return Unset(f"depends on the path through {self.place}, and is not a value that can")
        values = [entry.value if isinstance(entry, Unset) else entry for entry in entries]
        found = {arm: self._in_arm(arm, b.narrow, v) for v, arm in zip(values, self.arms) if isinstance(v, Value)}
        if not found:
            return first if len(missing) == len(entries) and all(each == first for each in entries) else unset
        merged = Value(unify(value.type for value in found.values()), "" if variable is RESULT else variable.name)
        for value in found.values():
            if not is_assignable(value.type, merged.type):
                widen(b.session, value, merged.type)
        inputs = [found.get(arm) or self._in_arm(arm, b.placeholder, merged.type) for arm in self.arms]
        self.columns[variable], self.stand_ins[merged] = Column(merged, inputs), entries
        b.session.sources[merged] = list(found.values())
        if not missing:
            return merged
        b.unsure[merged] = variable
        return Unset(unset.problem, unset.help, merged)

    def _choice(self, variable: Variable, functions: Sequence[Static]) -> Choice:
        options: list[Static] = []

        def add(function: Static) -> Value:
            first = self.b.constant(len(options))
            options.extend(function.options if isinstance(function, Choice) else [function])
            return self.b.operator("py::add", first, function.index) if isinstance(function, Choice) else first

        indices = [self._in_arm(arm, add, function) for function, arm in zip(functions, self.arms)]
        self.columns[variable] = Column(Value(INT, variable.name), indices)
        return Choice(self.columns[variable].merged, tuple(options))

    def _in_arm(self, arm: Arm, step: Callable[[T], Value], argument: T) -> Value:
        b, outside = self.b, (self.b.block, self.b.env)
        b.block, b.env = arm.block, arm.env
        try:
            return step(argument)
        finally:
            b.block, b.env = outside

    def _facts_if(self, outcome: bool) -> Facts:
        """What follows from the arms' result being this bool: all that holds in each arm that can give it."""
        b, known = self.b, []
        for index, (arm, result) in enumerate(zip(self.arms, self.stand_ins[self.columns[RESULT].merged])):
            if result.is_constant and result.constant != outcome:
                continue
            facts = {key: type_ for key, type_ in arm.env.entries.items() if isinstance(key, Value)}
            facts |= b.tests.get(b.root(result), NO_FACTS)[not outcome]
            env = Environment(arm.env, dict(facts.items()))
            for merged, entries in self.stand_ins.items():
                if isinstance(value := settled(entries[index], env), Value):
                    facts[merged] = b.known_type(value, env)
            known.append(facts)
        shared = [key for key in known[0] if all(key in facts for facts in known)] if known else []
        found = {key: unify(facts[key] for facts in known) for key in shared}
        return {key: type_ for key, type_ in found.items() if type_ != key.type or not self._is_idle(key)}

    def _is_idle(self, value: Value) -> bool:
        """Whether nothing waits for proof that this value exists. Such facts would pile up along a chain."""
        variable = self.b.unsure.get(value)
        entry = variable and self.entries.get(variable, self.b.env.get(variable))
        return value.node is not None and not (isinstance(entry, Unset) and entry.value is value)

    def finish(self, node: Node) -> Any:
        """Make the merged values the node's outputs, and go on after it. Returns the arms' result."""
        node.outputs = [column.merged for column in self.columns.values()]
        for value in node.outputs:
            value.node = node
        if not self.arms:
            self.b.jump(Exit.UNREACHABLE)
        result = self.entries.pop(RESULT, None)
        if isinstance(result, Value) and result.type is BOOL:
            outcomes = {each.constant if each.is_constant else None for each in self.stand_ins[result]}
            if len(outcomes) == 1 and None not in outcomes:
                result = self.b.constant(*outcomes)
            else:
                self.b.tests[result] = self._facts_if(True), self._facts_if(False)
        self.b.env.entries.update(self.entries)
        return result

    def pass_results(self) -> None:
        for index, arm in enumerate(self.arms):
            arm.block.results = [column.inputs[index] for column in self.columns.values()]


def settled(entry: Any, env: Environment) -> Any:
    """A variable that is set on some paths only counts as set where we know that one of those was taken."""
    is_set = isinstance(entry, Unset) and entry.value is not None and env.get(entry.value) is not None
    return entry.value if is_set else entry


def join_arms(
    b: FunctionBuilder, kind: str, inputs: Sequence[Value], arms: Sequence[Arm], yielding: Sequence[Arm]
) -> Any:
    """Add a node whose blocks are `arms`; those of `yielding` that reach their end give its outputs."""
    merge = Merge(b, [arm for arm in yielding if arm.is_open], describe_place(b), chooses=True)
    merge.pass_results()
    return merge.finish(b.add(kind, inputs, blocks=[arm.block for arm in arms]))


def describe_place(b: FunctionBuilder) -> str:
    word = type(b.at).__name__.lower()
    what = f"'{word}'" if word in ("if", "for", "while", "try", "with", "match") else "condition"
    return f"the {what} on line {getattr(b.at, 'lineno', '?')}"


def nothing() -> None:
    pass


def _failing_if_reached(b: FunctionBuilder, body: Body) -> Item | None:
    b.conditions += 1
    try:
        return body()
    except Unsupported as refusal:
        b.refuse_at_run_time(refusal)
    finally:
        b.conditions -= 1


@overload
def branch(b: FunctionBuilder, condition: Value, then: Body) -> None: ...
@overload
def branch(
    b: FunctionBuilder, condition: Value, then: Callable[[], Result], otherwise: Callable[[], Result]
) -> Result: ...
def branch(b: FunctionBuilder, condition: Value, then: Body, otherwise: Body = nothing) -> Any:
    """An `if`. An arm that cannot be taken is not compiled, so it need not be well typed."""
    if_true, if_false = b.tests.get(b.root(condition), NO_FACTS)
    if condition.is_constant:
        b.assume(if_true if condition.constant else if_false)
        return then() if condition.constant else otherwise()
    first = compile_arm(b, partial(_failing_if_reached, b, then), if_true)
    if condition in b.doubtful:
        try:
            second = compile_arm(b, otherwise, if_false)
        except ScriptError:
            second = compile_arm(b, lambda: b.fail(TypeError, "an int cannot stand in for this float"))
    elif first.is_open:
        second = compile_arm(b, partial(_failing_if_reached, b, otherwise), if_false)
    else:  # the rest goes on in this block, so early exits do not nest
        b.add(Kind.IF, [condition], blocks=[first.block, Block()])
        b.assume(if_false)
        return _failing_if_reached(b, otherwise)
    return join_arms(b, Kind.IF, [condition], [first, second], [first, second])


@overload
def choose(b: FunctionBuilder, cases: Sequence[tuple[Test, Body]]) -> None: ...
@overload
def choose(
    b: FunctionBuilder, cases: Sequence[tuple[Test, Callable[[], Result]]], otherwise: Callable[[], Result]
) -> Result: ...
def choose(b: FunctionBuilder, cases: Sequence[tuple[Test, Body]], otherwise: Body = nothing) -> Any:
    """The first case whose test holds. A long chain becomes a row of short ones, joined by a flag."""
    at = b.at

    def nest(cases: Sequence[tuple[Test, Body]], otherwise: Body) -> Item | None:
        condition, b.at = cases[0][0](), at
        return branch(b, condition, cases[0][1], (lambda: nest(cases[1:], otherwise)) if cases[1:] else otherwise)

    if len(cases) <= _NESTED_CASES:
        return nest(cases, otherwise) if cases else otherwise()
    chosen = Variable("chosen")

    def taking(body: Body) -> Body:
        def take() -> Value:
            if (result := body()) is not None:
                b.env.entries[chosen] = b.value(result)
            return b.constant(False)

        return take

    def trying(start: int) -> Test:
        some = [(test, taking(body)) for test, body in cases[start : start + _NESTED_CASES]]
        return lambda: cast(Value, nest(some, lambda: b.constant(True)))

    pending = short_circuit(b, [trying(start) for start in range(0, len(cases), _NESTED_CASES)])
    branch(b, pending, taking(otherwise), lambda: pending)
    return b.env.get(chosen)


def short_circuit(b: FunctionBuilder, tests: Sequence[Test], go_on_if: bool = True) -> Value:
    """`and` of some bools, or `or` of them."""
    at, outcome = b.at, tests[0]()
    for test in tests[1:]:
        arms, b.at = (test, lambda: b.constant(not go_on_if)), at
        outcome = branch(b, outcome, *(arms if go_on_if else arms[::-1]))
    return outcome


def each_round(b: FunctionBuilder, index: int, body: Callable[[], Result]) -> Result:
    """Compile one of several copies of the same code, whose types may differ."""
    outer, b.round = b.round, (*b.round, index)
    try:
        return body()
    finally:
        b.round = outer


def stand_in(b: FunctionBuilder, owner: Value, part: Hashable, type_: Type) -> Value:
    """A value that is not in the graph, to hang facts on."""
    return b.fields.setdefault((b.root(owner), part), Value(type_))
