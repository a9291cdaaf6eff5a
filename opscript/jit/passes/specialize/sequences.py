"""Python's operators on tuples, lists and ranges whose make-up is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from opscript import types
from opscript.ir import Graph
from opscript.jit.passes.specialize.operators import OperatorStage
from opscript.jit.passes.specialize.spelled_out import spelled_out
from opscript.jit.passes.specialize.values import (
    Rows,
    StagedList,
    StagedRange,
    is_constant,
    is_number,
    is_same,
    known_type,
)
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import aten, get_overloads
from opscript.ops.core.staged import Staged, StagedTensor, Undecided, greatest, least, proved, require
from opscript.types import Type
from opscript.types.values import TYPE_OF_CLASS

# These work on the items without looking into them, so Python's own kernels can run on staged ones.
_REARRANGING = {"py::getitem", "py::len", "py::add", "py::mul", "py::list", "py::tuple", "py::bool", "list::copy"}
_EDITING = {"py::setitem", "py::delitem", "py::iadd"} | {
    f"list::{name}" for name in ("append", "extend", "insert", "pop", "reverse", "clear")
}
# These look only through operators, which staged numbers have.
_ON_NUMBERS = {"py::eq", "py::ne", "py::contains", "py::sum", "math::prod", "py::any", "py::all"}
_MAX_FOLLOWED_ITEMS = 256
_CLASS_OF_TYPE: dict[Type, type] = {type_: cls for cls, type_ in TYPE_OF_CLASS.items()}
ITERATORS = ("py::enumerate", "py::zip", "py::reversed")


class Unfoldable(Exception):
    pass


class SequenceStage(OperatorStage):
    def python(self, operator: Operator, arguments: list[Any], declared: Sequence[Type]) -> Any:
        """One of Python's own operators, packed as its kernel's result is."""
        result_type = operator.schema.pack(tuple(declared))
        if self._folds(operator, arguments, result_type):
            try:
                return operator.kernel(*arguments)
            except Exception:  # it raises again at run time
                pass
        elif self.infers:
            try:
                return self._with_known_parts(operator, arguments, result_type)
            except (Unfoldable, Undecided):
                pass
        if self.is_exact and (found := spelled_out(operator, arguments)):
            return self.inline(*found)
        outputs = [self.lift(output) for output in self.emit_operator(operator, arguments, declared).outputs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def inline(self, callee: Graph, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _folds(self, operator: Operator, arguments: Sequence[Any], result: Type) -> bool:
        mutable = types.contains(result, lambda t: isinstance(t, types.GenericType) and t.name != "Tuple")
        opaque = types.contains(result, lambda t: t is types.ANY or isinstance(t, types.ClassType | types.TensorType))
        varies = operator.name in ("py::id", "py::hash")
        return operator.is_pure and not (mutable or opaque or varies) and all(map(is_constant, arguments))

    def _with_known_parts(self, operator: Operator, arguments: list[Any], result: Type) -> Any:
        name = operator.name
        if name in ("py::is_", "py::is_not", "py::eq", "py::ne") and any(each is None for each in arguments):
            (other,) = [each for each in arguments if each is not None]
            if types.meet(types.type_of(other), types.NONE) is types.NEVER:
                return name in ("py::is_not", "py::ne")
        if name == "py::isinstance":
            return issubclass(self._class_of(arguments[0]), self._classes(arguments[1]))
        if name == "py::slice":
            return slice(*arguments)
        if name == "py::range":
            return self._range(operator, arguments)
        if self.is_exact and name == "py::pow" and spelled_out(operator, arguments):
            raise Unfoldable
        if operator.is_pure and arguments and all(map(is_number, arguments)) and _is_numeric(result):
            return self.on_numbers(operator, arguments, result)
        if name == "py::sum" and operator.overload_name.endswith("Tensor") and (items := self.items_of(arguments[0])):
            return reduce(aten.add, items, arguments[1])
        if arguments and isinstance(arguments[0], StagedList) and arguments[0].items is None:
            return self._on_unknown_items(operator, arguments, result)
        if name in _EDITING:
            return self._edit(operator, arguments, result)
        if name in ("py::len", "py::getitem") and (rows := self._lazy_rows(arguments[0])):
            if name == "py::len":
                return rows.length()
            if is_number(index := arguments[1]):
                require((index >= -rows.length()) & (index < rows.length()), "index out of range", error=IndexError)
                return rows.item(index + rows.length() if index < 0 else index)
        if name in ("py::min", "py::max") and operator.overload_name == "items":
            items = self._plain(arguments[0])
            if items and all(map(is_number, items)):
                return reduce(least if name == "py::min" else greatest, items)
        if name in _REARRANGING or name in _ON_NUMBERS:
            return self._rearrange(operator, arguments, result)
        raise Unfoldable

    def _class_of(self, value: Any) -> type:
        if not isinstance(value, Staged):
            return type(value)
        if isinstance(value, StagedList):
            return list
        if isinstance(value, StagedTensor) or (self.is_exact and value.type in _CLASS_OF_TYPE):
            return _CLASS_OF_TYPE[value.static_type]
        raise Unfoldable

    def _classes(self, classes: Any) -> Any:
        if not is_constant(classes):
            raise Unfoldable
        return classes

    def _range(self, operator: Operator, arguments: list[Any]) -> StagedRange:
        if not all(types.type_of(each) is types.INT for each in arguments):
            raise Unfoldable
        start, stop, step = arguments if len(arguments) == 3 else (0, *arguments, 1)
        if self.is_exact and isinstance(step, Staged):
            self.check(
                self.scalar("gt", step, 0), "native code only counts up by a step that it cannot see", ValueError
            )
        elif isinstance(step, Staged) or step == 0:
            raise Unfoldable
        staged = StagedRange(self.emit_call("py::range", start, stop, step), types.RANGE)
        staged.start, staged.stop, staged.step = start, stop, step
        return staged

    def _plain(self, value: Any) -> Any:
        """A known sequence as Python's own; an index or a count as an int."""
        if isinstance(value, Rows):
            if not isinstance(length := value.length(), int) or length > _MAX_FOLLOWED_ITEMS:
                raise Unfoldable
            return [value.item(index) for index in range(length)]
        if isinstance(value, Staged) and (items := self.items_of(value)) is not None:
            return items if isinstance(value, StagedList) else tuple(items)
        if isinstance(value, Staged) and not is_number(value):
            raise Unfoldable
        return value

    def _rearrange(self, operator: Operator, arguments: list[Any], result: Type) -> Any:
        if operator.name == "py::getitem" and isinstance(arguments[0], StagedList) and not is_constant(arguments[1]):
            self.realize(arguments[0])
            return self._on_unknown_items(operator, arguments, result)
        values = [self._plain(argument) for argument in arguments]
        if operator.name in _ON_NUMBERS and not all(map(_holds_only_numbers, values)):
            raise Unfoldable
        counts = [each for each in values if is_number(each)]
        if operator.name == "py::mul" and not (is_constant(counts[0]) and counts[0] <= _MAX_FOLLOWED_ITEMS):
            return self._repeated(operator, arguments, result)
        if isinstance(values[0], range) and len(values[0][: _MAX_FOLLOWED_ITEMS + 1]) > _MAX_FOLLOWED_ITEMS:
            raise Unfoldable
        try:
            return self.adopt(operator.kernel(*values), result)
        except (IndexError, TypeError):
            raise Unfoldable from None

    def _repeated(self, operator: Operator, arguments: list[Any], result: Type) -> Any:
        """`[item] * count`, for a count that is large or unknown."""
        lists = [each for each in arguments if isinstance(each, StagedList)]
        if not lists:
            raise Unfoldable
        exposed = [self.exposed(argument) for argument in arguments]
        staged = self.lift(self.emit_operator(operator, exposed, [result]).output)
        staged.escaped, staged.item_type = False, types.join(*map(known_type, self._plain(lists[0])))
        return staged

    def _edit(self, operator: Operator, arguments: list[Any], result: Type) -> Any:
        target, *rest = arguments
        if not isinstance(target, StagedList):
            raise Unfoldable
        items = self.items_of(target)
        is_local = self.resolve(target.home) is self.block and not target.is_argument
        is_shared = target.value is not None and target.value.is_constant
        has_index = operator.name in ("py::setitem", "py::delitem", "list::insert", "list::pop")
        if items is not None and is_local and not is_shared and (not has_index or is_constant(rest[0])):
            if operator.name in ("list::extend", "py::iadd") or operator.overload_name == "list_slice":
                rest[-1] = self._plain(rest[-1])
            try:
                found = operator.kernel(items, *rest)
            except (IndexError, ValueError):
                raise Unfoldable from None
            target.items = items
            return target if found is items else found
        self.realize(target)
        return self._on_unknown_items(operator, arguments, result)

    def _on_unknown_items(self, operator: Operator, arguments: list[Any], result: Type) -> Any:
        """What can be done to a list while still knowing what kind of items it holds."""
        target, *rest = arguments
        name = operator.full_name
        if name not in (
            "py::len.list",
            "py::bool",
            "py::getitem.list",
            "py::setitem.list",
            "list::append",
            "list::pop",
        ):
            raise Unfoldable
        if name == "list::pop" and self.is_exact and not is_same(rest[0], -1):
            raise Unfoldable
        if name == "py::bool":
            return self._length(target) > 0
        if name == "py::len.list":
            return self._length(target)
        reads = name in ("py::getitem.list", "list::pop")
        if not reads:
            with self.only_up_to(self.resolve(target.home)):
                widened = types.join(target.item_type, self.scoped(known_type(rest[-1])))
            if widened != target.item_type and not target.escaped:
                target.item_type = widened
                self.revised.append(target.home)
        inputs = [self.realize(target), *map(self.materialize, rest)]
        item_type = result if target.item_type is types.NEVER else target.item_type
        node = self.emit(operator.name, inputs, [item_type] * reads, overload=operator.overload_name)
        return self.lift(node.output) if reads else None

    def _length(self, target: StagedList) -> Any:
        length = self.emit_safe("py::len", [self.realize(target)], [types.INT], overload="list").output
        return self.lift(length, self.fresh_symbol())

    def _lazy_rows(self, sequence: Any) -> Rows | None:
        if isinstance(sequence, StagedList):
            return sequence.items if isinstance(sequence.items, Rows) else None
        return self.rows_of(sequence) if isinstance(sequence, range | StagedRange) else None

    def rows_of(self, sequence: Any) -> Rows | None:
        """How to walk a sequence by index, if that is possible."""
        if isinstance(sequence, Rows):
            return sequence
        if isinstance(sequence, range | StagedRange):
            start, stop, step = sequence.start, sequence.stop, sequence.step
            distance, stride = (start - stop, -step) if proved(step < 0) else (stop - start, step)
            count = greatest((distance + stride - 1) // stride, 0)
            return Rows(lambda: count, lambda index: start + index * step)
        if isinstance(sequence, StagedList):
            return Rows(lambda: self._call_python("py::len", sequence), self._item_reader(sequence))
        if isinstance(sequence, tuple):
            return Rows(lambda: len(sequence), self._item_reader(sequence))
        return None

    def _item_reader(self, sequence: Any) -> Callable[[Any], Any]:
        def read(index: Any) -> Any:
            if isinstance(sequence, tuple) and isinstance(index, Staged):
                as_list = self.adopt(list(sequence), types.ANY)
                return self._call_python("py::getitem", as_list, index)
            return self._call_python("py::getitem", sequence, index)

        return read

    def _call_python(self, name: str, *arguments: Any) -> Any:
        operator, found = get_overloads(name).match([types.type_of(argument) for argument in arguments])
        return self.python(operator, list(arguments), found.returns)

    def iterator(self, operator: Operator, arguments: list[Any]) -> Rows | None:
        """`enumerate`, `zip` or `reversed`, where the next thing to happen is the one walk over it."""
        if operator.overload_name.startswith("strict"):
            return None
        walked = [self.rows_of(each) for each in (arguments if operator.name == "py::zip" else arguments[:1])]
        parts = [rows for rows in walked if rows is not None]
        if len(parts) < len(walked):
            return None
        first = parts[0]
        if operator.name == "py::enumerate":
            return Rows(first.length, lambda index: (index + arguments[1], first.item(index)))
        if operator.name == "py::reversed":
            length = first.length()
            return Rows(lambda: length, lambda index: first.item(length - 1 - index))
        return Rows(
            lambda: reduce(least, [rows.length() for rows in parts]),
            lambda index: tuple(rows.item(index) for rows in parts),
        )


def _is_numeric(type_: Type) -> bool:
    return all(types.is_subtype(each, types.SCALAR) for each in getattr(type_, "items", [type_]))


def _holds_only_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_holds_only_numbers, value))
    return is_number(value) or is_constant(value)
