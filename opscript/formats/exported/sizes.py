"""An exported program holds only for the sizes that it was exported for, so each call checks them.

A dynamic size is SymPy's text, and a guard is Python's. Both are parsed and translated, never evaluated.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterable, Sequence

from opscript.formats.building import Builder
from opscript.formats.exported.arguments import Json
from opscript.ir import Value
from opscript.types import TensorType
from opscript.types.sizes import Size
from opscript.types.sizes import symbol as new_symbol

_FUNCTIONS = {
    **{"Add": "py::add", "Mul": "py::mul", "Max": "py::max", "Min": "py::min", "max": "py::max", "min": "py::min"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "py::floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "py::mod"),
    **dict.fromkeys(("Pow", "PowByNatural"), "py::pow"),
}
_SIGNS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.And: "and_", ast.Or: "or_"},
}


class _Untranslatable(Exception):
    """The expression is about something other than the arguments' sizes, such as their strides."""


class SizeChecks:
    def __init__(self, builder: Builder, ranges: Json) -> None:
        self.builder, self.ranges = builder, ranges
        self._symbols: dict[str, Value] = {}
        self._arguments: dict[str, Value] = {}  # by place, as in `batch['x']`
        self.declared: dict[Value, TensorType] = {}  # what the checks let through
        self._names: dict[str, Size] = {}
        self._derived: list[tuple[ast.expr, Value, str]] = []

    def check_shape(self, tensor: Value, sizes: Sequence[Json], place: str) -> None:
        b, self._arguments[place] = self.builder, tensor
        shown = ", ".join(str(size.get("as_int", "*")) for size in sizes)
        wrong_shape = RuntimeError(f"the program was exported for {place} of shape [{shown}]")
        b.check(b.call("py::eq", b.call("aten::dim", tensor), len(sizes)), wrong_shape)
        for dim, size in enumerate(sizes):
            actual = b.call("aten::size", tensor, dim)
            if "as_int" in size:
                b.check(b.call("py::eq", actual, size["as_int"]), wrong_shape)
            else:
                self._check_dynamic(actual, size, f"size {dim} of {place}")
        self.declared[tensor] = TensorType(None, tuple(map(self._declared_size, sizes)))

    def _declared_size(self, size: Json) -> Size:
        if "as_int" in size:
            return int(size["as_int"])
        return self._names.setdefault(size["as_expr"]["expr_str"], new_symbol(f"s{len(self._names)}"))

    def check_number(self, number: Value, size: Json, place: str) -> None:
        self._arguments[place] = number
        if "as_expr" in size:
            self._check_dynamic(number, size, place)

    def finish(self, guards: Iterable[str]) -> None:
        """Check what relates several sizes, now that all the arguments have been seen."""
        b = self.builder
        for tree, actual, place in self._derived:
            self._solve(tree, actual, place)
        for tree, actual, place in self._derived:
            error = RuntimeError(f"{place} does not follow from the other sizes as it did at export")
            with contextlib.suppress(_Untranslatable):
                b.check(b.call("py::eq", actual, self._value(tree)), error)
        for text in guards:
            if not _is_about_trivial_sizes(guard := ast.parse(text, mode="eval").body):
                with contextlib.suppress(_Untranslatable):
                    b.check(self._value(guard), RuntimeError(f"the program was exported for {text}"))

    def _check_dynamic(self, actual: Value, size: Json, place: str) -> None:
        tree = ast.parse(size["as_expr"]["expr_str"], mode="eval").body
        if (symbol := _symbol(tree)) and symbol not in self._symbols:
            self._define(symbol, actual, place)
        elif symbol:
            error = RuntimeError(f"{place} differs from an earlier size that the program was exported to share with it")
            self.builder.check(self.builder.call("py::eq", actual, self._symbols[symbol]), error)
        else:
            self._derived.append((tree, actual, place))

    def _define(self, symbol: str, size: Value, place: str) -> None:
        b, self._symbols[symbol] = self.builder, size
        least, most = (self.ranges.get(symbol, {}).get(bound) for bound in ("min_val", "max_val"))
        # The exporter assumes that every dynamic size is at least 2, and its programs run on 0 and 1 all the same.
        if least is not None and least > 2:
            b.check(b.call("py::ge", size, least), RuntimeError(f"{place} must be at least {least}"))
        if most is not None:
            b.check(b.call("py::le", size, most), RuntimeError(f"{place} must be at most {most}"))

    def _solve(self, tree: ast.expr, actual: Value, place: str) -> None:
        """Find `d` from a size such as `2 * d + 1`, if no argument has the size `d` itself."""
        match tree:
            case ast.Call(ast.Name("Add" | "Mul" as name), [first, second]):
                for constant, rest in ((_integer(first), second), (_integer(second), first)):
                    if constant:
                        inverse = "py::sub" if name == "Add" else "py::floordiv"
                        self._solve(rest, self.builder.call(inverse, actual, constant), place)
            case _ if (symbol := _symbol(tree)) and symbol not in self._symbols:
                self._define(symbol, actual, f"the size that {place} is derived from")

    def _value(self, tree: ast.expr) -> Value:
        b = self.builder
        if (symbol := _symbol(tree)) in self._symbols:
            return self._symbols[symbol]
        if (integer := _integer(tree)) is not None:
            return b.value(integer)
        match tree:
            case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
                return self._fold(_FUNCTIONS[name], operands)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _SIGNS:
                return self._fold(f"py::{_SIGNS[type(sign)]}", [left, right])
            case ast.BoolOp(sign, operands):
                return self._fold(f"py::{_SIGNS[type(sign)]}", operands)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), dim):
                return b.call("aten::size", self._value(tensor), self._value(dim))
            case ast.Subscript() if (place := _place(tree)) in self._arguments:
                return self._arguments[place]
        raise _Untranslatable

    def _fold(self, operator: str, operands: Sequence[ast.expr]) -> Value:
        return functools.reduce(functools.partial(self.builder.call, operator), map(self._value, operands))


def _symbol(tree: ast.expr) -> str:
    match tree:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return ""


def _integer(tree: ast.expr) -> int | None:
    match tree:
        case ast.Call(ast.Name("Integer"), [inner]):
            return _integer(inner)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.Constant(int(number)):
            return number
    return None


def _place(tree: ast.expr) -> str:
    """A guard spells `batch['x']` as `L['batch']['x']`."""
    match tree:
        case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
            return name
        case ast.Subscript(owner, ast.Constant(key)):
            return f"{_place(owner)}[{key!r}]"
    return ""


def _is_about_trivial_sizes(guard: ast.expr) -> bool:
    """Whether it only repeats the exporter's assumption that no size is 0 or 1."""
    match guard:
        case ast.Compare(_, [ast.NotEq()], [ast.Constant(0 | 1)]):
            return True
        case ast.Compare(ast.Constant(2), [ast.LtE()], _) | ast.Compare(_, [ast.GtE()], [ast.Constant(2)]):
            return True
    return False
