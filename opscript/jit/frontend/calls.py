"""Call syntax, and calls to functions that are values."""

from __future__ import annotations

import ast
from functools import partial
from typing import TYPE_CHECKING

from opscript.ir import Kind, Value
from opscript.jit.frontend import arrays, classes, comprehensions, expressions, flow, narrowing, sequences
from opscript.jit.frontend.inference import describe, is_generic, widen
from opscript.jit.frontend.items import Arguments, Group, Item, Spread
from opscript.jit.frontend.session import ANYTHING
from opscript.types import NEVER, GenericType, Type, UnionType

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def call(b: FunctionBuilder, node: ast.Call, function: Item, expected: Type | None) -> Item:
    if node.args and isinstance(node.args[0], ast.GeneratorExp):
        positional = [comprehensions.Generator.of(b, node.args[0]), *expressions.spread(b, node.args[1:])]
    else:
        positional = expressions.spread(b, node.args)
    keywords: dict[str, Item] = {}
    for keyword in node.keywords:
        item = expressions.operand(b, keyword.value)
        for name, each in [(keyword.arg, item)] if keyword.arg else keywords_in(b, item):
            if keywords.setdefault(name, each) is not each:
                raise b.error(f"the argument '{name}' is given twice")
    return b.call(function, Arguments(positional, keywords, expected))


def keywords_in(b: FunctionBuilder, item: Item) -> list[tuple[str, Item]]:
    if isinstance(item, Group) and item.names is not None:
        return list(zip(item.names, item.items))

    if isinstance(item, Value) and (node := item.node) is not None and node.kind == Kind.DICT_CONSTRUCT:
        names = [sequences.known(key) for key in node.inputs[::2]]
        if all(isinstance(name, str) for name in names):
            b.session.at_end.append(partial(_check_unchanged, b, item, b.error(_UNKNOWN_KEYS)))
            return list(zip(map(str, names), node.inputs[1::2]))
    refusal = b.unsupported(_UNKNOWN_KEYS, "pass the arguments by name")
    if not isinstance(item, Value) or not _is_extra_keywords(b, item):
        raise refusal
    if any(node.kind in _ADDING and node.inputs[0] is item for node in b.instance.graph.nodes()):
        raise refusal
    flow.branch(b, narrowing.truth(b, item), lambda: b.refuse_at_run_time(refusal))  # calls with none can go on
    return []


_ADDING = ("py::setitem", "dict::setdefault", "dict::update")
_UNKNOWN_KEYS = "'**' needs keys that are known while scripting"


def _is_extra_keywords(b: FunctionBuilder, value: Value) -> bool:
    """Whether it is the `**kwargs` of a function that Python calls."""
    parameter = b.definition.signature.parameters.get(value.name)
    return parameter is not None and parameter.kind is parameter.VAR_KEYWORD and value.node is None


def _check_unchanged(b: FunctionBuilder, keywords: Value, error: Exception) -> None:
    """A dict that anything else uses might have other items by the time of the call."""
    graph = b.instance.graph
    if any(keywords in node.reads() for node in graph.body):
        raise error


def call_value(b: FunctionBuilder, function: Value, arguments: Arguments) -> Item:
    if classes.defines(function.type, "__call__"):
        return b.call(b.attribute(function, "__call__"), arguments)
    if isinstance(function.type, UnionType):
        return b.value(narrowing.distribute(b, function, lambda option: call_value(b, option, arguments)))
    if not is_generic(function.type, "Callable"):
        raise b.error(f"a value of type {describe(function.type)} cannot be called")
    *parameters, result = function.type.children
    positional = arguments.positional
    if any(isinstance(item, Spread) for item in positional):
        positional = sequences.spread_over(b, positional, len(parameters))
    if arguments.keywords or len(positional) != len(parameters):
        raise b.error(f"a function of type {function.type} takes {len(parameters)} arguments, by position only")
    if NEVER in parameters:  # a function with no annotations takes its types from its first call
        positional = [b.value(item) for item in positional]
        parameters = [b.value(item).type if type_ is NEVER else type_ for item, type_ in zip(positional, parameters)]
        if not widen(b.session, function, GenericType("Callable", (*parameters, result))):
            raise b.error("the types of this function's parameters are not known", "annotate it as a Callable")
    values = [
        item
        if isinstance(item, Value) and arrays.passes_for_number(item.type, type_)
        else b.coerce(item, type_, f"argument {n + 1}")
        for n, (item, type_) in enumerate(zip(positional, parameters))
    ]
    b.forget(ANYTHING)
    return b.emit(Kind.CALL_VALUE, [function, *values], result)
