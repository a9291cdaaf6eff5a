"""Loops, and the values that they carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from opscript.ir import Block, Exit, Kind, Node, Value
from opscript.jit.frontend import constants, flow, sequences, variables
from opscript.jit.frontend.environment import MAY_BE_UNSET, Environment, Unset
from opscript.jit.frontend.flow import RESULT, Arm, Body, Merge
from opscript.jit.frontend.inference import unify_growing, widen
from opscript.jit.frontend.items import Group, Item, Static
from opscript.jit.frontend.scopes import Variable
from opscript.types import TupleType, Type, UnionType, is_assignable

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


class Loop:
    """A loop being compiled. With `reports`, its result says whether it ended without a `break`."""

    def __init__(self, b: FunctionBuilder, names: list[str], reports: bool, repeats: bool = True) -> None:
        self.b, self.base, self.reports, self.repeats = b, b.env, reports, repeats
        self.key, self.place = b.key("loop"), flow.describe_place(b)
        self.breaks: list[Arm] = []
        self.continues: list[Arm] = []
        self.initial: dict[Variable, Value] = {}
        self.carried: dict[Variable, Value] = {}
        self.header: dict[Any, Any] = {}
        for variable in variables.named(b, names):
            self._carry(variable)
        for name, paths in b.paths.items() if repeats else ():
            for path in paths:
                if last := b.env.get(path):
                    self.header[path] = None if (self.key, name) in b.session.notes else Value(b.known_type(last))

    def _carry(self, variable: Variable) -> None:
        b, noted = self.b, self.b.session.notes.get((self.key, variable))
        entry = flow.settled(b.env.get(variable), b.env)
        if isinstance(noted, Unset) or isinstance(entry, Unset) or entry is None:
            self.header[variable] = Unset(MAY_BE_UNSET, f"assign '{variable.name}' before {self.place}")
            return
        initial = self.initial[variable] = b.narrow(b.value(entry))
        if noted is not None and not is_assignable(initial.type, noted):
            widen(b.session, initial, noted)
        parameter = Value(initial.type if noted is None else unify_growing([noted, initial.type]), variable.name)
        self.header[variable] = self.carried[variable] = parameter
        b.session.sources[parameter] = [initial]

    def leave(self, exit: Exit, finished: bool = False) -> NoReturn:
        """`break` or `continue`. `finished` marks the `break` that ends a `while`."""
        b = self.b
        if self.reports:
            b.env.entries[RESULT] = b.constant(finished or exit is Exit.CONTINUE)
        exit = exit if self.repeats else Exit.BREAK
        (self.breaks if exit is Exit.BREAK else self.continues).append(Arm(b.block, b.env.since(self.base)))
        b.jump(exit)

    def compile(self, body: Body, parameters: Sequence[Value] = ()) -> Block:
        b, outer = self.b, self.b.loop

        def iteration() -> None:
            b.env.entries.update(self.header)
            body()
            self.leave(Exit.CONTINUE)

        b.loop = self
        try:
            block = flow.compile_arm(b, iteration, parameters=parameters).block
        finally:
            b.loop = outer
        for arm in self.continues:
            self._check_paths(arm)
        return block

    def _check_paths(self, arm: Arm) -> None:
        for path, assumed in self.header.items():
            if assumed is not None and not isinstance(path, Variable):
                last = arm.env.get(path)
                if last is None or not is_assignable(self.b.known_type(last, arm.env), assumed.type):
                    self.b.session.note((self.key, path.name), True)

    def passed_on(self, arm: Arm, variable: Variable) -> Value:
        """The value that an arm gives a carried variable. Notes a wider type for it, if it needs one."""
        b, parameter = self.b, self.carried[variable]
        entry = flow.settled(arm.env.get(variable), arm.env)
        with flow.inside(b, arm):
            if isinstance(entry, Unset):
                b.session.note((self.key, variable), entry)
                return b.placeholder(parameter.type)
            value = b.narrow(b.value(entry))
        self.make_room(variable, value.type)
        if not is_assignable(value.type, parameter.type):
            widen(b.session, value, parameter.type)
        b.session.sources[parameter].append(value)
        return value

    def parameter_for(self, variable: Variable, result: Type, block: Block) -> Value:
        """The parameter that carries a variable and also takes it out. What only a `break` gives never comes round."""
        carried = self.carried[variable]
        if is_assignable(result, carried.type) or not isinstance(
            wider := unify_growing([carried.type, result]), UnionType
        ):
            self.make_room(variable, result)
            return carried
        parameter = Value(wider, carried.name)
        carried.node = Node(Kind.REFINE, [parameter], [carried], self.b.span)
        block.body.insert(0, carried.node)
        return parameter

    def make_room(self, variable: Variable, type_: Type) -> None:
        parameter = self.carried[variable]
        if not is_assignable(type_, parameter.type):
            if (wider := unify_growing([parameter.type, type_])) != parameter.type:
                parameter.type = wider
                self.b.session.note((self.key, variable), wider, self.b.span)


def leave(b: FunctionBuilder, exit: Exit) -> NoReturn:
    """`break` or `continue`."""
    if b.loop is None:
        raise b.error(f"'{exit}' is not inside a loop")
    b.loop.leave(exit)


def repeat(b: FunctionBuilder, loop: Loop, body: Body) -> Any:
    """A loop that only a `break` ends."""
    block = loop.compile(body)
    block.parameters = list(loop.carried.values())
    for arm in loop.continues:
        arm.block.results = [loop.passed_on(arm, variable) for variable in loop.carried]
    merge = Merge(b, loop.breaks, loop.place)
    merge.pass_results()
    return merge.finish(b.add(Kind.LOOP, list(loop.initial.values()), blocks=[block]))


def for_each(
    b: FunctionBuilder, items: Item, body: Callable[[Item], None], names: list[str], reports: bool, jumps: bool
) -> Any:
    """A `for`. `names` are those that it assigns; `jumps` tells whether the body may `break` or `continue`."""
    if isinstance(items, Value) and isinstance(items.type, TupleType) and len(set(items.type.items)) != 1:
        items = Group(tuple(sequences.unpack_tuple(b, items)))
    fixed, key = _constant_items(items), ("unroll", b.at)
    if fixed is not None and key in b.session.notes:
        items = Group(tuple(map(b.constant, fixed)))
    if isinstance(items, Static) and (elements := items.elements(b)) is not None:
        return _unroll(b, elements, body, jumps)
    iterable, type_ = sequences.iterable(b, items)
    loop, item = Loop(b, names, reports), Value(type_)
    b.session.sources[item], b.iterables[item] = [iterable], iterable
    if fixed is not None:
        b.unrollable[item] = key
    block = loop.compile(lambda: body(item), [item])
    for arm in loop.continues:
        for variable in loop.carried:
            loop.passed_on(arm, variable)
    skipped = Arm(b.block, Environment(b.env, {RESULT: b.constant(True)} if reports else {}))
    ends = [*loop.continues, *loop.breaks]
    merge = Merge(b, ends if _has_items(iterable) else [*ends, skipped], loop.place)
    # One list of values serves as the block's parameters, as what its exits pass and as the outputs.
    inputs = [iterable]
    for variable, (merged, passed) in merge.columns.items():
        is_carried = variable in loop.carried
        parameter = loop.parameter_for(variable, merged.type, block) if is_carried else Value(merged.type, merged.name)
        merged.type = parameter.type
        block.parameters.append(parameter)
        inputs.append(
            loop.initial.get(variable) or (passed[-1] if skipped in merge.arms else b.placeholder(merged.type))
        )
    for index, arm in enumerate(ends):
        arm.block.results = [column.inputs[index] for column in merge.columns.values()]
    for variable in loop.carried.keys() - merge.columns.keys():  # no path that reaches the end has a value for it
        merge.columns[variable] = flow.Column(Value(loop.carried[variable].type), [])
        block.parameters.append(loop.carried[variable])
        inputs.append(loop.initial[variable])
        for arm in ends:
            arm.block.results.append(loop.carried[variable])
    return merge.finish(b.add(Kind.FOR, inputs, blocks=[block]))


def _constant_items(iterable: Item) -> Sequence[object] | None:
    if not isinstance(iterable, Value) or (node := iterable.node) is None:
        return None
    if node.kind == "py::range":
        bounds = [bound for bound in map(constants.evaluated, node.inputs) if isinstance(bound, int)]
        return range(*bounds) if len(bounds) == len(node.inputs) and bounds[2:] != [0] else None
    return items if isinstance(items := constants.evaluated(iterable), tuple) else None


def _has_items(iterable: Value) -> bool:
    return bool(_constant_items(iterable)) or isinstance(iterable.type, TupleType)


def _unroll(b: FunctionBuilder, items: Sequence[Item], body: Callable[[Item], None], jumps: bool) -> Value:
    """Compile the body once for each item of a tuple, since their types differ."""

    def once(item: Item) -> Value:
        if not jumps:
            body(item)
            return b.constant(True)
        finished: Value = repeat(b, Loop(b, [], reports=True, repeats=False), lambda: body(item))
        return finished

    rounds = [partial(flow.each_round, b, index, partial(once, item)) for index, item in enumerate(items)]
    return flow.short_circuit(b, [lambda: b.constant(True), *rounds])
