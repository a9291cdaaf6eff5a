"""Calling a live module: its pre-hooks, its `forward`, then its hooks.

A hook is compiled like any other code, unless it keeps what it sees, as one that collects features does. Python runs
such a hook, so that what it keeps are the caller's kind of tensors.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

from attrs import frozen

from opscript.errors import ScriptError
from opscript.ir import Block, Kind, Value
from opscript.jit.frontend import flow, modules, narrowing, operators, python_objects, sequences
from opscript.jit.frontend.assumptions import Live, is_module
from opscript.jit.frontend.items import Arguments, Group, Item
from opscript.jit.frontend.session import ANYTHING
from opscript.ops.eager.frameworks import framework_of
from opscript.ops.eager.tensor import wrap
from opscript.types import ANY, ClassType, Type
from opscript.types.checking import has_type
from opscript.types.containers import map_arrays

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

Hook = Callable[..., object]
BEFORE, AFTER = "_forward_pre_hooks", "_forward_hooks"


def call_with_hooks(b: FunctionBuilder, arguments: Arguments) -> Item:
    owner, *positional = arguments.positional
    assert isinstance(owner, modules.LiveModule)
    keywords = arguments.keywords

    def inputs(with_keywords: bool) -> list[Item]:
        packed = sequences.tuple_of_items(b, positional)
        return [packed, Group(tuple(keywords.values()), tuple(keywords))] if with_keywords else [packed]

    for hook, with_keywords in _hooks(b, owner.module, BEFORE):
        given = inputs(with_keywords)
        changed = _run(b, hook, owner, given, Group(tuple(given)) if with_keywords else given[0])
        if with_keywords:
            changed, named = sequences.unpack(b, changed, 2)
            keywords = _same_keywords(b, named, list(keywords))
        items = sequences.known_items(b, changed)
        positional = [changed] if items is None else items
    result = b.call(owner.attribute(b, "forward"), Arguments(positional, keywords, arguments.expected))
    for hook, with_keywords in _hooks(b, owner.module, AFTER):
        result = _run(b, hook, owner, [*inputs(with_keywords), result], result)
    return result


def _same_keywords(b: FunctionBuilder, named: Item, names: list[str]) -> dict[str, Item]:
    """What a hook returns is a dict, whose keys do not show while compiling."""
    is_same = operators.binary(b, "eq", sequences.length(b, named), b.constant(len(names)))
    refuse = functools.partial(b.fail, NotImplementedError, "in a script, a hook cannot add or remove keywords")
    flow.branch(b, b.value(is_same), flow.nothing, refuse)
    return {name: sequences.subscript(b, named, b.constant(name)) for name in names}


def has_hooks(module: Live) -> bool:
    return any(map(vars(module).get, (BEFORE, AFTER)))


def _hooks(b: FunctionBuilder, module: Live, name: str) -> list[tuple[Hook, bool]]:
    """Each with whether it takes the call's keywords."""
    if (table := vars(module).get(name)) is None:
        return []
    b.session.assumptions.fix_contents(table)
    return [(hook, key in vars(module).get(f"{name}_with_kwargs", ())) for key, hook in table.items()]


def _run(b: FunctionBuilder, hook: Hook, owner: modules.LiveModule, given: list[Item], usual: Item) -> Item:
    """What the hook returns, or `usual` where that is None."""

    def compiled() -> Item:
        if isinstance(hook, types.FunctionType | types.MethodType | functools.partial) or is_module(hook):
            function = python_objects.lift(b, hook)
        else:  # its attributes are constants, as the name of the weight that torch's own hooks recompute has to be
            function = python_objects.PythonObject(hook).attribute(b, "__call__")
        return b.call(function, Arguments([owner, *given]))

    try:
        is_for_python = _keeps_anything(flow.compile_arm(b, compiled).block)
    except ScriptError:
        is_for_python = True
    if is_for_python:
        usual = b.value(usual)
        callback = b.constant(_HookInPython(hook, owner.module, usual.type), ANY)
        b.forget(ANYTHING)
        return b.emit("py::call", [callback, b.constant(()), usual, *map(b.value, given)], usual.type)
    if not isinstance(result := compiled(), Value):
        return result
    chosen: Item = flow.branch(b, narrowing.is_none(b, result), lambda: usual, lambda: b.narrow(result))
    return chosen


def _keeps_anything(block: Block) -> bool:
    """Whether it uses a container or an object that outlives the call."""
    callees = [each for node in block.nodes() if (graph := node.attributes.get("callee")) for each in graph.callees()]
    constants = (node.output for each in (block, *callees) for node in each.nodes() if node.kind == Kind.CONSTANT)
    return any(
        isinstance(value.constant, list | dict | set) or isinstance(value.type, ClassType) for value in constants
    )


@frozen(eq=False)
class _HookInPython:
    hook: Hook
    module: Live
    result: Type

    def __call__(self, usual: object, *given: object) -> object:
        framework = framework_of(self.module)
        wrapper = framework.wrapper() if framework else wrap
        run = functools.partial(self.hook, self.module, *(map_arrays(wrapper, each) for each in given))
        result = python_objects.as_data(framework.call_back(run, "a hook") if framework else run())
        for option in (usual,) if result is None else (result, (result,)):
            if has_type(option, self.result):
                return option
        raise TypeError(f"a hook that Python runs for a script must return None or {self.result}")
