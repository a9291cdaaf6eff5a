"""Differentiating one call by recording it, for the programs whose flow of tensors shows only when they run."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opscript.errors import GradientError, Span
from opscript.ops.core.declare import call_operator, out_of_place_twin
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import BUILTIN_NAMESPACES, aten, find_operator
from opscript.ops.core.staged import CURRENT, InvalidValue, Stage, Step, Undecided
from opscript.ops.derivatives.adjoints import Adjoints, Call
from opscript.ops.derivatives.rules import constant, missing_rule, rule_of, zeros
from opscript.types import Array, dtypes
from opscript.types.containers import arrays_in, leaves, map_arrays, map_leaves

DETACH_IN_PLACE = "aten::detach_"  # to a gradient it is a write, though no value changes


class Tape:
    """A stage on which operators run at once. One that is made while another is current records on that one too."""

    def __init__(self, active: Iterable[Array]) -> None:
        self._outer = CURRENT.get()
        self.mode: bool | str = True  # whether gradients are recorded, or why there can be none
        self.span: Span | None = None
        self.calls: list[tuple[Call, GradientError | None, Span | None]] = []
        self.views: dict[int, Call] = {}
        self.active = {id(array): array for array in active}  # roots
        self.overwritten: dict[int, Array] = {}
        self._readers: collections.defaultdict[int, list[Call]] = collections.defaultdict(list)  # by allocation

    def root(self, array: object) -> Any:
        while (view := self.views.get(id(array))) is not None:
            array = view.arguments[0]
        return array

    def is_active(self, array: object) -> bool:
        return id(self.root(array)) in self.active

    def call(self, operator: Operator, arguments: Sequence[Any]) -> Any:
        if BUILTIN_NAMESPACES.get(operator.name.partition("::")[0]) == "python":
            return self._call_python(operator, arguments)
        is_recorded = self.mode is not False and operator.derivative is not constant
        takes_part = is_recorded and any(map(self.is_active, arrays_in(arguments)))
        if takes_part or operator.pointwise or operator.is_primitive:
            arguments = map_leaves(_as_array, list(arguments))
        is_whole = operator.derivative is not None or not (takes_part or operator.writes or operator.may_alias)
        if operator.decomposition is not None and not is_whole:
            with contextlib.suppress(Undecided):
                return operator.decomposition(*arguments)
        if operator.name == DETACH_IN_PLACE and takes_part:
            self._overwrite(arguments[0], operator, [], None)
            return arguments[0]
        if operator.writes:
            return self._write(operator, arguments, takes_part)
        result = self._run(operator, arguments)
        if operator.is_view and isinstance(result, list):
            return _as_views(arguments[0], arguments[-1], result)
        if takes_part:
            result = map_leaves(_as_array, result)
            if isinstance(self.mode, str) and any(type(leaf) in (float, complex) for leaf in leaves(result)):
                raise GradientError(self.mode, self.span)
        if is_recorded:
            self._note_results(operator, arguments, result, takes_part)
        return result

    def _call_python(self, operator: Operator, arguments: Sequence[object]) -> object:
        """Python's operators only move tensors about, or call other operators on them. Unknown code may do more."""
        if Effect.EXTERNAL not in operator.effects:
            return operator.kernel(*arguments)
        with staging(None):
            result = operator.kernel(*arguments)
        if self.mode is not False and any(map(self.is_active, arrays_in(arguments))):
            called = getattr(getattr(arguments[0], "function", None), "__name__", operator.name)
            refusal = GradientError(f"'{called}' is left to Python, and so has no derivative", self.span)
            self._record(operator, arguments, [each for each in arrays_in(result) if not self.is_active(each)], refusal)
        return result

    def _run(self, operator: Operator, arguments: Sequence[object]) -> Any:
        outer = self._outer
        with staging(outer), _in_mode(outer, self.mode is not False):
            return call_operator(operator, *arguments)

    def _note_results(self, operator: Operator, arguments: Sequence[object], result: Any, takes_part: bool) -> None:
        results = list(result) if isinstance(result, tuple | list) else [result]
        if any(result is each for each in arguments) and operator.derivative is None:
            return
        if operator.is_view and allocation_of(result) is allocation_of(arguments[0]) and rule_of(operator):
            if result is not arguments[0]:
                viewer = find_operator("aten::view") if operator.name == "aten::reshape" else operator
                self.views[id(result)] = Call(viewer, arguments, results, list(arguments), results)
        elif takes_part:
            self._record(operator, arguments, results, None if rule_of(operator) else missing_rule(operator))

    def _record(
        self,
        operator: Operator,
        arguments: Sequence[Any],
        results: list[Any],
        refusal: GradientError | None,
        is_write: bool = False,
    ) -> None:
        made = [each for each in arrays_in(results) if dtypes.is_inexact(each.dtype)]
        if not made and not is_write:
            return
        if isinstance(self.mode, str):
            refusal = GradientError(self.mode)
        arguments = map_arrays(lambda array: array, list(arguments), copy=True)  # the program may change its lists
        call = Call(operator, arguments, made if refusal else results, list(arguments), list(results), is_write)
        self.calls.append((call, refusal, self.span))
        self.active.update((id(each), each) for each in made)
        for array in arrays_in([arguments, results]):
            self._readers[id(allocation_of(array))].append(call)

    def _write(self, operator: Operator, arguments: Sequence[object], takes_part: bool) -> Any:
        targets = arrays_in([arguments[write.argument] for write in operator.writes])
        twin = out_of_place_twin(operator)
        for target in targets if takes_part else ():
            if dtypes.is_inexact(target.dtype):
                refusal = None if twin and rule_of(twin) else missing_rule(operator)
                self._overwrite(target, twin or operator, arguments[1:], refusal)
        self.protect(targets)
        return self._run(operator, arguments)

    def _overwrite(
        self, target: Array, operator: Operator, rest: Sequence[object], refusal: GradientError | None
    ) -> None:
        root = self.root(target)
        self.active[id(root)] = self.overwritten[id(root)] = root
        self._record(operator, [target, *rest], [], refusal, is_write=True)

    def protect(self, arrays: Iterable[Array]) -> None:
        """Copy what the recorded calls hold of these arrays, which are about to change."""
        for allocation in map(allocation_of, arrays):
            copies: dict[int, object] = {}

            def copied(array: Array, allocation: object = allocation, copies: dict[int, object] = copies) -> object:
                if allocation_of(array) is not allocation:
                    return array
                if id(array) not in copies:
                    copies[id(array)] = self._run(find_operator("aten::clone"), [array, None])
                return copies[id(array)]

            for call in self._readers.pop(id(allocation), ()):
                call.old_arguments[:], call.old_results[:] = map_arrays(copied, (call.old_arguments, call.old_results))

    def gradients(
        self, outputs: Sequence[Array], cotangents: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array | None]:
        adjoints = _Adjoints(self)
        for output, cotangent in zip(outputs, cotangents):
            adjoints.add(output, cotangent)
        for call, refusal, span in reversed(self.calls):
            try:
                adjoints.reverse_unless(call, refusal)
            except GradientError as error:
                raise GradientError(error.message, span, error.help) from None
        found = map(adjoints.take, inputs)
        return [each if each is None else aten.clone(each, memory_format="contiguous_format") for each in found]  # type: ignore[misc]

    # The rest of a stage. With nothing unknown, little is asked of it.

    def check(self, condition: object, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        raise (InvalidValue if error is ValueError else error)(message.format(*details))

    def scan(self, count: int, step: Step, state: Sequence[object]) -> tuple[Any, Sequence[Any]]:
        rows = []
        for index in range(count):
            row, state = step(index, state)
            rows.append(row)
        return rows, state


class _Adjoints(Adjoints):
    """A buffer is made when its first gradient arrives."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.views = tape, tape.views
        self._buffered = {id(tape.root(view.arguments[0])) for view in tape.views.values()} | set(tape.overwritten)

    def is_active(self, tensor: object) -> bool:
        return self.tape.is_active(tensor)

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)

    def add(self, tensor: object, gradient: Any) -> None:
        root = self.tape.root(tensor)
        if gradient is not None and id(root) in self._buffered and id(root) not in self.buffers:
            self.buffers[id(root)] = zeros(root)
        super().add(tensor, gradient)

    def reverse_unless(self, call: Call, refusal: GradientError | None) -> None:
        reached = [self.tape.root(call.arguments[0])] if call.is_write else call.results
        if not any(id(each) in self.buffers or id(each) in self.sums for each in reached):
            return
        if refusal is not None:
            raise refusal
        if call.is_write and self.buffer_of(call.arguments[0]) is None:
            raise GradientError("a write through this view has no derivative", help="write to a clone() of the view")
        self.reverse(call)


@contextlib.contextmanager
def staging(stage: Any) -> Iterator[None]:
    token = CURRENT.set(stage)
    try:
        yield
    finally:
        CURRENT.reset(token)


@contextlib.contextmanager
def _in_mode(outer: Stage | None, records: bool) -> Iterator[None]:
    """What one tape does not record, the one around it does not either."""
    if records or not isinstance(outer, Tape):
        yield
        return
    before, outer.mode = outer.mode, False
    try:
        yield
    finally:
        outer.mode = before


def _as_array(value: object) -> object:
    """NumPy's scalars are copied freely, so they have no identity to follow."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def _as_views(whole: Array, dim: int, pieces: Sequence[Array]) -> list[Any]:
    """The pieces of a split, each taken by itself."""
    if all(piece.ndim < whole.ndim for piece in pieces):
        return [aten.select(whole, dim, index) for index in range(len(pieces))]
    ends = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
    return [aten.slice(whole, dim, start, end) for start, end in itertools.pairwise(ends)]


def allocation_of(array: Any) -> object:
    while isinstance(getattr(array, "base", None), np.ndarray) or hasattr(getattr(array, "base", None), "base"):
        array = array.base
    return array
