"""Python's own operators, and others that have no rule: folded, or worked out from what is known of their arguments."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from opscript import types
from opscript.jit.passes.specialize.lists import MAX_FOLLOWED_ITEMS, Lists
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.numbers import Numbers
from opscript.jit.passes.specialize.operators import Operators
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import (
    Known,
    Rows,
    StagedList,
    StagedRange,
    as_int,
    fold,
    is_constant,
    is_number,
    packed,
    rows_of_range,
)
from opscript.ops.core.operator import Operator
from opscript.ops.core.registry import BUILTIN_NAMESPACES, aten, get_overloads
from opscript.ops.core.staged import (
    Staged,
    StagedTensor,
    Undecided,
    assume,
    greatest,
    known_to_hold,
    least,
    require,
)
from opscript.types import Type
from opscript.types.values import TYPE_OF_CLASS

_CLASS_OF_TYPE: dict[Type, type] = {type_: cls for cls, type_ in TYPE_OF_CLASS.items()}


def is_pythons(operator: Operator) -> bool:
    return BUILTIN_NAMESPACES.get(operator.name.partition("::")[0]) == "python"


class Builtins:
    def __init__(self, residual: Residual, numbers: Numbers, lists: Lists, operators: Operators) -> None:
        self.residual, self.numbers, self.lists, self.operators = residual, numbers, lists, operators
        self.is_native = residual.mode is Mode.NATIVE

    def call(self, name: str, *arguments: Known) -> Known:
        operator, found = get_overloads(name).match([types.type_of(argument) for argument in arguments])
        return self.apply(operator, arguments, found.returns)

    def apply(self, operator: Operator, arguments: Sequence[Known], declared: Sequence[Type]) -> Known:
        """The result, packed as a kernel's is."""
        result = operator.schema.pack(tuple(declared))
        if all(map(is_constant, arguments)) and _folds(operator, result):
            with contextlib.suppress(Undecided):
                return fold(operator, arguments)
        elif self.residual.mode.infers:
            is_arithmetic = operator.is_pure and arguments and all(map(is_number, arguments)) and _is_numeric(result)
            if not is_arithmetic and (rule := RULES.get(operator.name)):
                with contextlib.suppress(Undecided):
                    return rule(self, operator, arguments, result)
            if (found := self.operators.decompose_natively(operator, arguments)) is not NotImplemented:
                return found
            if is_arithmetic:
                with contextlib.suppress(Undecided):
                    return self.numbers.apply(operator, arguments, result)
        return packed(self.residual.lift_outputs(self.operators.emit(operator, arguments, declared)))

    def _compare(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        others = [each for each in arguments if each is not None]
        if len(others) == 1 and types.meet(types.type_of(others[0]), types.NONE) is types.NEVER:
            return operator.name in ("py::is_not", "py::ne")
        if operator.name in ("py::is_", "py::is_not"):
            raise Undecided("the identity of an object")
        return self._through_numbers(operator, arguments, result)

    def _isinstance(self, operator: Operator, arguments: Sequence[Known], result: Type) -> bool:
        value, classes = arguments
        if not isinstance(classes, type | tuple) or not is_constant(classes):
            raise Undecided("a class that is known only at run time")
        if not isinstance(value, Staged):
            return isinstance(value, classes)
        if isinstance(value, StagedList):
            return issubclass(list, classes)
        if isinstance(value, StagedTensor) or (self.is_native and value.type in _CLASS_OF_TYPE):
            return issubclass(_CLASS_OF_TYPE[value.static_type], classes)
        raise Undecided(f"a value of type {value.type}")

    def _range(self, operator: Operator, arguments: Sequence[Known], result: Type) -> StagedRange:
        if not all(types.type_of(each) is types.INT for each in arguments):
            raise Undecided("a bound that is not an int")
        start, stop, step = map(as_int, arguments if len(arguments) == 3 else (0, *arguments, 1))
        if self.is_native and isinstance(step, Staged) and known_to_hold(step < 0):
            step = least(step, -1)  # so that its bounds tell
        elif self.is_native and isinstance(step, Staged):
            assume(step > 0, "a step that is known only at run time is positive")
        elif isinstance(step, Staged) or step == 0:
            raise Undecided("a step that may be 0")
        return StagedRange(self.residual.emit_call("py::range", start, stop, step), start, stop, step)

    def _len(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        (sequence,) = arguments
        if isinstance(sequence, StagedList):
            return self.lists.length(sequence)
        if isinstance(sequence, StagedRange):
            return rows_of_range(sequence).length()
        return self._rearrange(operator, arguments, result)

    def _bool(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        if arguments and isinstance(arguments[0], StagedList):
            return self.lists.length(arguments[0]) > 0
        return self._rearrange(operator, arguments, result)

    def _getitem(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        sequence, index = arguments
        rows = sequence.items if isinstance(sequence, StagedList) else None
        if isinstance(sequence, range | StagedRange):
            rows = rows_of_range(sequence)
        if isinstance(rows, Rows) and is_number(index):
            require((index >= -rows.length()) & (index < rows.length()), "index out of range", error=IndexError)
            try:
                place = index + rows.length() if index < 0 else index
            except Undecided:
                place = index % rows.length()
            return rows.item(place)
        if isinstance(sequence, StagedList) and (sequence.items is None or not is_constant(index)):
            if operator.overload_name == "list":
                return self.lists.read(operator, sequence, index, result)
            if isinstance(index, slice) and sequence.fixed_length is not None:
                return self.lists.slice_of_borrowed(operator, sequence, index)
            raise Undecided("a slice of unknown items")
        return self._rearrange(operator, arguments, result)

    def _mul(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        if any(isinstance(each, int) and each <= MAX_FOLLOWED_ITEMS for each in arguments):
            return self._rearrange(operator, arguments, result)
        return self.lists.repeat(operator, arguments, result)

    def _sum(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        if types.is_subtype(types.TENSOR, result) and (items := self.residual.items_of(arguments[0])):
            add: Callable[..., Known] = aten.add
            return functools.reduce(add, items, arguments[1])
        return self._through_numbers(operator, arguments, result)

    def _extreme(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        items = self.lists.plain(arguments[0]) if operator.overload_name == "items" else None
        if not isinstance(items, list | tuple) or not items or not all(map(is_number, items)):
            raise Undecided("items that are not numbers")
        if self.is_native and len(set(map(types.type_of, items))) > 1:
            raise Undecided("numbers of several classes")
        return functools.reduce(least if operator.name == "py::min" else greatest, items)

    def _through_numbers(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        """Python's kernel looks at the items only through their operators, which staged numbers have."""
        values = [self.lists.plain(argument) for argument in arguments]
        if not all(map(_holds_only_numbers, values)):
            raise Undecided("items that are not numbers")
        return self._rearrange(operator, values, result)

    def _rearrange(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        """Python's kernel does not look into the items, so it can run on staged ones."""
        values = [self.lists.plain(argument) for argument in arguments]
        if values and isinstance(values[0], range) and values[0][MAX_FOLLOWED_ITEMS:]:
            raise Undecided("a long sequence")
        try:
            found = operator.kernel(*values)
        except (IndexError, TypeError, ValueError, ArithmeticError) as error:
            raise Undecided(f"a call that raises {error!r}") from None
        return self.residual.adopt(found, result)

    def _edit(self, operator: Operator, arguments: Sequence[Known], result: Type) -> Known:
        return self.lists.edit(operator, arguments, result)


# A rule raises `Undecided` where it learns nothing.
RULES: dict[str, Callable[[Builtins, Operator, Sequence[Known], Type], Known]] = {
    **dict.fromkeys(("py::is_", "py::is_not", "py::eq", "py::ne"), Builtins._compare),
    "py::isinstance": Builtins._isinstance,
    "py::slice": lambda _, operator, arguments, result: slice(*arguments),
    "py::range": Builtins._range,
    "py::len": Builtins._len,
    "py::bool": Builtins._bool,
    "py::getitem": Builtins._getitem,
    "py::mul": Builtins._mul,
    "py::sum": Builtins._sum,
    **dict.fromkeys(("py::min", "py::max"), Builtins._extreme),
    **dict.fromkeys(("py::contains", "py::any", "py::all", "math::prod"), Builtins._through_numbers),
    **dict.fromkeys(("py::add", "py::list", "py::tuple", "list::copy"), Builtins._rearrange),
    **dict.fromkeys(("py::setitem", "py::delitem", "py::iadd", "list::append", "list::extend"), Builtins._edit),
    **dict.fromkeys(("list::insert", "list::pop", "list::reverse", "list::clear"), Builtins._edit),
}


def _folds(operator: Operator, result: Type) -> bool:
    """Whether a call on constants gives a constant."""
    is_mutable = types.contains(result, lambda t: isinstance(t, types.GenericType) and t.name != "Tuple")
    is_opaque = types.contains(result, lambda t: t is types.ANY or isinstance(t, types.ClassType | types.TensorType))
    return operator.is_pure and not is_mutable and not is_opaque and operator.name != "py::hash"


def _is_numeric(type_: Type) -> bool:
    parts = type_.items if isinstance(type_, types.TupleType) else [type_]
    return all(types.is_subtype(each, types.SCALAR) for each in parts)


def _holds_only_numbers(value: Known) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_holds_only_numbers, value))
    return is_number(value) or is_constant(value)
