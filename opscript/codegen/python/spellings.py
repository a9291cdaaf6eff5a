"""How Python's own operators are written, where that takes more than their `inline` template."""

from __future__ import annotations

import builtins
import re
import types
from collections.abc import Sequence

from opscript.codegen.python.tree import Binding, Expression, Part
from opscript.ir import Node, Value
from opscript.ir.kinds import SEQUENCE_CONSTRUCTS
from opscript.ops.core.operator import Operator
from opscript.types import ANY, DTYPE, ClassType, TensorType, Type, contains

_TEMPLATES = {
    "py::is_": "{0} is {1}",
    "py::is_not": "{0} is not {1}",
    "py::setitem": "{0}[{1}] = {2}",
    "py::delitem": "del {0}[{1}]",
    "py::store": "{0}[:] = ({1},)",
}
# The kernels of these show tensors as torch does. With no tensor in sight they are Python's own.
_PLAIN_TEXT = {
    **{f"py::{name}": f"{name}({{0}})" for name in ("str", "repr", "ascii")},
    "py::format": "format({0}, {1})",
    "py::mod.str": "{0} % {1}",
}
_CONVERSIONS = {"py::str": "!s", "py::repr": "!r", "py::ascii": "!a"}


def template_for(node: Node, operator: Operator) -> str | None:
    kernel, slots = operator.kernel, [f"{{{index}}}" for index in range(len(node.inputs))]
    if (text := _PLAIN_TEXT.get(node.kind) or _PLAIN_TEXT.get(node.full_name)) and _is_plain(node.inputs):
        return text
    if node.kind == "str::format" and _is_plain(node.inputs) and _is(node.inputs[1], ()):
        return f"{{0}}.format({', '.join(slots[2:])})"
    if node.kind == "py::construct":
        return f"{{0}}({', '.join(slots[1:])})"
    name = getattr(kernel, "__name__", "")
    is_method = isinstance(kernel, types.MethodDescriptorType)
    if is_method or getattr(builtins, name, None) is kernel:
        for argument, value in reversed(list(zip(operator.schema.arguments, node.inputs))[1:]):
            if operator.schema.is_vararg or not (argument.has_default and _is(value, argument.default_value)):
                break
            slots.pop()
        return f"{{0}}.{name}({', '.join(slots[1:])})" if is_method else f"{name}({', '.join(slots)})"
    return _TEMPLATES.get(node.kind) or (None if operator.schema.is_vararg else operator.inline)


def _is(value: Value, constant: object) -> bool:
    return value.is_constant and type(value.constant) is type(constant) and value.constant == constant


def _is_plain(values: Sequence[Value]) -> bool:
    def needs_showing(type_: Type) -> bool:
        return type_ in (ANY, DTYPE) or isinstance(type_, TensorType | ClassType)

    return not any(contains(value.type, needs_showing) for value in values)


def subscript(index: Expression) -> Expression:
    """`a:b` for `slice(a, b)`."""
    if index.kind != "py::slice":
        return index
    bounds = ["" if each.parts == ["None"] else each.within(Binding.OR) for each in index.operands]
    start, stop, step = bounds if len(bounds) == 3 else ("", *bounds, "")
    return Expression([start, ":", stop, *([":", step] if step else [])])


def f_string(joined: Expression) -> Expression:
    """The f-string that `"".join([...])` stands for, where Python 3.11 can read it."""
    separator, pieces = joined.operands
    if separator.text != "" or pieces.kind not in SEQUENCE_CONSTRUCTS:
        return joined
    parts: list[Part] = ["f'"]
    for piece in pieces.operands:
        if piece.text is not None:
            parts.append(repr('"' + piece.text)[2:-1].replace("{", "{{").replace("}", "}}"))
            continue
        suffix = ""
        spec = piece.operands[1].text if piece.kind == "py::format" and piece.parts[0] == "format(" else None
        if spec is not None and re.fullmatch(r"[\w .,<>=^+\-#%*]*", spec):
            piece, suffix = piece.operands[0], spec and f":{spec}"
        if piece.kind in _CONVERSIONS and piece.parts[0] == f"{piece.kind.removeprefix('py::')}(":
            piece, suffix = piece.operands[0], _CONVERSIONS[piece.kind] + suffix
        if not _fits_in_braces(piece):
            return joined
        parts += ["{", piece.within(Binding.BIT_OR), f"{suffix}}}"]
    return Expression([*parts, "'"], span=joined.span)


def _fits_in_braces(part: Part) -> bool:
    if isinstance(part, Expression):
        return all(map(_fits_in_braces, part.parts))
    return not isinstance(part, str) or not re.search(r"""['"{]""", part)
