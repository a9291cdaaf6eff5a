"""The ways in which a program fails: while compiling, at a run-time check, or at a `raise`."""

from __future__ import annotations

from collections.abc import Sequence

from opscript import types
from opscript.ir import Block, Exit, Kind
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known
from opscript.ops.core.staged import Bailout, InvalidValue, NativeBailout, Staged, StagedNumber, Undecided


class Refusal(Exception):
    """A check fails whenever it is reached, with an error whose class a fault of ours might have too."""


# What staging an operator raises when the call cannot work.
REFUSALS = (RuntimeError, IndexError, InvalidValue, Refusal)


class Checks:
    def __init__(self, residual: Residual) -> None:
        self.residual = residual

    def check(self, condition: Known, message: str, error: type[Exception], details: Sequence[object] = ()) -> None:
        """Every run-time check is made here."""
        residual = self.residual
        if error is NativeBailout and residual.mode is not Mode.NATIVE:
            raise Undecided("a size that is known only at run time")
        if isinstance(condition, Staged):
            is_bool = condition.type is types.BOOL
            test = residual.materialize(condition) if is_bool else residual.emit_call("py::bool", condition)
            with residual.scopes.inside(Block()) as failure:
                self.fail(self._exception(error, message, details))
            residual.emit(Kind.IF, [test], [], blocks=[Block(), failure])
        elif not condition:
            failed = (InvalidValue if error is ValueError else error)(message.format(*details))
            raise failed if isinstance(failed, (*REFUSALS, Undecided)) else Refusal(failed)

    def _exception(self, error: type[Exception], message: str, details: Sequence[object]) -> Known:
        """Native code's message has the numbers of the call that fails. Any other has their formulas."""
        residual = self.residual
        if error is Bailout and residual.mode is not Mode.NATIVE:  # no Python stands by to take the call
            return RuntimeError(f"it is assumed that {message}")
        if residual.mode is not Mode.NATIVE or not any(map(_has_staged_numbers, details)):
            return error(message.format(*details))
        make = residual.constant(lambda *known: error(message.format(*known)), types.ANY)
        shown = [each if _has_staged_numbers(each) else format(each) for each in details]
        inputs = [residual.materialize(each) for each in (make, *shown)]
        return residual.lift(residual.emit(Kind.CALL_VALUE, inputs, [types.ANY]).output)

    def fail(self, exception: Known) -> None:
        """End the current block by raising. Where native code only bails out, there is no exception."""
        residual = self.residual
        is_bailout = residual.mode is Mode.NATIVE and isinstance(exception, Bailout)
        residual.scopes.block.close(Exit.RAISE, [] if is_bailout else [residual.materialize(exception)], residual.span)


def _has_staged_numbers(detail: object) -> bool:
    if isinstance(detail, list | tuple):
        return any(map(_has_staged_numbers, detail))
    return isinstance(detail, StagedNumber)
