"""The kinds of node that are not operators, each with the facts that the verifier and the passes ask of it.

An operator's node has the operator's name as its kind, all the schema's arguments as inputs and its returns as outputs.
"""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Form(NamedTuple):
    inputs: int | None  # None for any number
    outputs: int | None
    blocks: int = 0
    attributes: tuple[str, ...] = ()
    acts: bool = False  # it may write, or run code that the graph does not show
    is_inert: bool = False  # it can neither raise nor be seen, so it may go if its output is unused


OPERATOR_FORM = Form(None, None)


class Kind(StrEnum):
    form: Form

    def __new__(cls, name: str, form: Form | None = None) -> Kind:
        member = str.__new__(cls, name)
        member._value_, member.form = name, form or OPERATOR_FORM
        return member

    __repr__ = str.__repr__

    # Any object. Arrays, lists and instances are shared, never copied.
    CONSTANT = "prim::Constant", Form(0, 1, attributes=("value",), is_inert=True)
    # A placeholder that is passed around but never used.
    UNINITIALIZED = "prim::Uninitialized", Form(0, 1, is_inert=True)
    # The same value, under the type that control flow has proved.
    REFINE = "prim::Refine", Form(1, 1, is_inert=True)

    # (items...). The output's type gives a tuple its class.
    TUPLE_CONSTRUCT = "prim::TupleConstruct", Form(None, 1, is_inert=True)
    LIST_CONSTRUCT = "prim::ListConstruct", Form(None, 1, is_inert=True)
    # (key, value, ...)
    DICT_CONSTRUCT = "prim::DictConstruct", Form(None, 1)
    # (tuple, index)
    TUPLE_INDEX = "prim::TupleIndex", Form(2, 1)
    # A ValueError unless the sequence has one item for each output.
    TUPLE_UNPACK = "prim::TupleUnpack", Form(1, None)
    LIST_UNPACK = "prim::ListUnpack", Form(1, None)
    # (object) and (object, value)
    GET_ATTR = "prim::GetAttr", Form(1, 1, attributes=("name",))
    SET_ATTR = "prim::SetAttr", Form(2, 0, attributes=("name",), acts=True)

    # (bool). Both blocks `yield` the outputs.
    IF = "prim::If", Form(1, None, blocks=2)
    # (carried...) and a block(carried...), where `continue` passes new ones and `break` the outputs.
    LOOP = "prim::Loop", Form(None, None, blocks=1)
    # (iterable, carried...) and a block(item, carried...). `continue`, `break` and the outputs are the carried.
    FOR = "prim::For", Form(None, None, blocks=1)
    # A body and a handler(exception). Both `yield` the outputs.
    TRY = "prim::Try", Form(0, None, blocks=2)
    # A body, which `yield`s the outputs, and a cleanup, which runs however the body ends.
    FINALLY = "prim::Finally", Form(0, None, blocks=2)

    # (arguments...). The callee is a Graph, which may be the caller.
    CALL_FUNCTION = "prim::CallFunction", Form(None, None, attributes=("callee",))
    # (captured...). Makes a callable that passes the captured values first.
    CLOSURE = "prim::Closure", Form(None, 1, attributes=("callee",), is_inert=True)
    # (callable, arguments...)
    CALL_VALUE = "prim::CallValue", Form(None, None, acts=True)
    # (arguments...). The callee is a subgraph that a pattern matched.
    COMPOSITE = "prim::Composite", Form(None, None, attributes=("name", "callee"))

    # These two are only in graphs that are specialised for native code.
    # An inlined function that returns early. The `return`s in its block give the outputs.
    SCOPE = "prim::Scope", Form(0, None, blocks=1)
    # (items...). A list that the caller holds, and so must not change.
    LIST_ARGUMENT = "prim::ListArgument", Form(None, 1)


FORMS: dict[str, Form] = {kind: kind.form for kind in Kind}

INERT = frozenset(kind for kind in Kind if kind.form.is_inert)
LOOPS = frozenset({Kind.LOOP, Kind.FOR})
DIRECT_CALLS = frozenset({Kind.CALL_FUNCTION, Kind.COMPOSITE})
SEQUENCE_CONSTRUCTS = frozenset({Kind.TUPLE_CONSTRUCT, Kind.LIST_CONSTRUCT})
UNPACKS = frozenset({Kind.TUPLE_UNPACK, Kind.LIST_UNPACK})

# The operators that `func.grad` and `func.vjp` are: (a closure, its arguments, argnums, has_aux).
GRADIENT, VJP = DERIVATIVES = "torch::_gradient", "torch::_vjp"

# An attribute that any node without blocks may have. It holds for whatever the node calls, too. False is `no_grad`,
# True is `enable_grad`, and a string says why no gradient can pass.
GRAD_MODE = "gradients"


class CustomBackward(str):
    """The mode of a call whose gradients come from a library's own class. A file keeps only the string."""

    cls: type


def merged_mode(outer: bool | str, own: bool | str | None) -> bool | str:
    return outer if own is None or (outer is False and isinstance(own, str)) else own
