"""Lists: followed item by item while that is possible, and after that by the type of their items."""

from __future__ import annotations

from collections.abc import Sequence

from opscript import types
from opscript.codegen.native.signature import CHANGES_A_LIST
from opscript.ir import Block
from opscript.jit.passes.specialize.carrying import Carrier
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import (
    Known,
    Rows,
    StagedList,
    as_int,
    is_constant,
    is_number,
    is_same,
    known_type,
)
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import Int, Staged, Undecided, greatest, least
from opscript.types import Type

MAX_FOLLOWED_ITEMS = 256

_INDEXED = {"py::setitem", "py::delitem", "list::insert", "list::pop"}
_SPLICING = {"list::extend", "py::iadd.list", "py::setitem.list_slice"}


class Lists:
    """Each method raises `Undecided` if it cannot do better than a node that learns nothing."""

    def __init__(self, residual: Residual) -> None:
        self.residual, self.scopes = residual, residual.scopes
        self.carriers: dict[Block, Carrier] = {}  # by the bodies of their loops

    def plain(self, value: Known) -> Known:
        """A known sequence as Python's own; a number as it is."""
        if isinstance(value, Rows):
            if not isinstance(length := value.length(), int) or length > MAX_FOLLOWED_ITEMS:
                raise Undecided("a long sequence")
            return [value.item(index) for index in range(length)]
        if not isinstance(value, Staged) or is_number(value):
            return value
        if (items := self.residual.items_of(value)) is None:
            raise Undecided("a sequence of unknown length")
        return items if isinstance(value, StagedList) else tuple(items)

    def length(self, target: StagedList) -> Int:
        if target.fixed_length is not None:
            return target.fixed_length
        if isinstance(target.items, Rows):
            return target.items.length()
        if target.items is not None:
            return len(target.items)
        node = self.residual.emit_safe("py::len", [self.residual.realize(target)], [types.INT], "list")
        return as_int(self.residual.lift(node.output, self.scopes.fresh_symbol()))

    def borrow(self, target: StagedList) -> None:
        """Take an input for a list of one or more tensors, all of the dtype and shape that its type gives."""
        residual, value = self.residual, self.residual.realize(target)
        target.type = types.list_of(types.TENSOR)
        length = residual.emit_safe("py::len", [value], [types.INT], "list").output
        target.fixed_length = as_int(residual.lift(length, self.scopes.fresh_symbol(1)))
        first = residual.emit_safe("py::getitem", [value, residual.materialize(0)], [target.item_type], "list")
        residual.lift(first.output)  # so that the sizes have a value everywhere

    def slice_of_borrowed(self, operator: Operator, target: StagedList, part: slice) -> StagedList:
        """It is read without being built."""
        residual, length = self.residual, self.length(target)
        if not is_constant(part) or part.step not in (None, 1):
            raise Undecided("a slice whose bounds are unknown")
        start, stop = (
            default if bound is None else least(bound, length) if bound >= 0 else greatest(length + bound, 0)
            for bound, default in ((part.start, 0), (part.stop, length))
        )
        count, read = greatest(stop - start, 0), find_operator("py::getitem", "list")
        inputs = [residual.realize(target), residual.materialize(part)]
        value = residual.emit_safe(operator.name, inputs, [target.type], operator.overload_name).output
        rows = Rows(lambda: count, lambda index: self.read(read, target, start + index, types.TENSOR))
        found = StagedList(value, target.type, self.scopes.block, rows)
        found.is_argument = True
        return found

    def edit(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        """An operator that changes its first argument."""
        target, *rest = arguments
        if not isinstance(target, StagedList):
            raise Undecided("a container that is not a list")
        if operator.full_name == "py::setitem.list" and is_constant(rest[0]) and self.scopes.block in self.carriers:
            self.carriers[self.scopes.block].adopt(target)
        items = self.residual.items_of(target)
        is_local = self.scopes.resolve(target.home) is self.scopes.block and not target.is_argument
        is_shared = target.value is not None and target.value.is_constant
        if items is None or not is_local or is_shared or (operator.name in _INDEXED and not is_constant(rest[0])):
            return self._edit_unknown(operator, target, rest, result)
        if operator.full_name in _SPLICING:
            rest[-1] = self.plain(rest[-1])
        try:
            found = operator.kernel(items, *rest)
        except (IndexError, ValueError) as error:
            raise Undecided(f"a call that raises {error!r}") from None
        target.items = items
        return target if found is items else found

    def _edit_unknown(self, operator: Operator, target: StagedList, rest: Sequence[Known], result: Type) -> Known:
        value = self.residual.realize(target)
        if operator.full_name == "list::pop" and (self.residual.mode is not Mode.NATIVE or is_same(rest[0], -1)):
            return self.read(operator, target, rest[0], result)
        if operator.full_name not in ("list::append", "py::setitem.list"):
            raise Undecided("a list whose items are unknown")
        with self.scopes.only_up_to(target.home):
            widened = types.join(target.item_type, self.scopes.scoped(known_type(rest[-1])))
        if widened != target.item_type and not target.escaped:
            target.item_type = widened
            self.scopes.revised.append(target.home)
        inputs = [value, *map(self.residual.materialize, rest)]
        node = self.residual.emit(operator.name, inputs, [], operator.overload_name)
        if target.is_argument:
            self.residual.reasons[node] = CHANGES_A_LIST
        return None

    def read(self, operator: Operator, target: StagedList, index: Known, result: Type) -> Known:
        """An operator that gives the item at an index, run on the list in the graph."""
        inputs = [self.residual.realize(target), self.residual.materialize(index)]
        item_type = result if target.item_type is types.NEVER else target.item_type
        return self.residual.lift(self.residual.emit(operator.name, inputs, [item_type], operator.overload_name).output)

    def repeat(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        """`[item] * count`, for a count that is large or unknown."""
        residual = self.residual
        source = next((each for each in arguments if isinstance(each, StagedList)), None)
        if (items := residual.items_of(source)) is None:
            raise Undecided("a sequence of unknown length")
        inputs = [residual.materialize(residual.exposed(argument)) for argument in arguments]
        repeated = residual.lift(residual.emit(operator.name, inputs, [result], operator.overload_name).output)
        assert isinstance(repeated, StagedList)
        repeated.escaped, repeated.item_type = False, types.join(*map(known_type, items))
        return repeated
