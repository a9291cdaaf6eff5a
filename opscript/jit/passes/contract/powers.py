"""The contract has no number whose class depends on its value, so `a ** b` is checked to have its usual one."""

from __future__ import annotations

from opscript.ir import Block, Builder, Graph, Node
from opscript.types import BOOL, COMPLEX, FLOAT, INT, SCALAR, is_assignable


def pin_powers(graph: Graph) -> bool:
    """Make each power of real numbers an int or a float. Returns whether there was one to pin."""
    found = [(block, node) for block in graph.walk() for node in block.body if _is_open_power(node)]
    for block, node in found:
        position = block.body.index(node)
        block.body[position:position] = _pin(node).body
    return bool(found)


def _is_open_power(node: Node) -> bool:
    return node.kind == "py::pow" and node.output.type == SCALAR and all(each.type != COMPLEX for each in node.inputs)


def _pin(power: Node) -> Block:
    """Retype the node, and give the check that goes before it."""
    check, (base, exponent) = Block(), power.inputs
    b = Builder(check, power.span)
    if is_assignable(base.type, INT) and is_assignable(exponent.type, INT):
        power.overload, power.output.type = "int", INT
        (is_int,) = b.add("py::ge", [exponent, 0], BOOL)
        b.check(is_int, ValueError("an int to a negative power is not an int"))
        return check
    power.overload, power.output.type = "float", FLOAT
    (is_real,) = b.add("py::ge", [base, 0], BOOL)
    if not exponent.is_constant:
        (whole,) = b.add("py::int", [exponent], INT)
        (is_whole,) = b.add("py::eq", [exponent, whole], BOOL)
        (is_real,) = b.add("py::or_", [is_real, is_whole], BOOL, overload="bool")
    b.check(is_real, ValueError("a negative number to a fractional power is not real"))
    return check
