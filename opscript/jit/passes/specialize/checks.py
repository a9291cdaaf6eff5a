"""The ways in which a program fails: while compiling, at a run-time check, or at a `raise`."""

from __future__ import annotations

from opscript import types
from opscript.ir import Block, Exit, Kind
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known
from opscript.ops.core.staged import InvalidValue, Staged, Undecided


class Refusal(Exception):
    """A check fails whenever it is reached, with an error whose class a fault of ours might have too."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


# What staging an operator raises when the call cannot work.
REFUSALS = (RuntimeError, IndexError, InvalidValue, Refusal)


class Checks:
    def __init__(self, residual: Residual) -> None:
        self.residual = residual

    def check(self, condition: Known, message: str, error: type[Exception]) -> None:
        """Every run-time check is made here."""
        residual = self.residual
        if isinstance(condition, Staged):
            is_bool = condition.type is types.BOOL
            test = residual.materialize(condition) if is_bool else residual.emit_call("py::bool", condition)
            with residual.scopes.inside(Block()) as failure:
                self.fail(error(message))
            residual.emit(Kind.IF, [test], [], blocks=[Block(), failure])
        elif not condition:
            failed = (InvalidValue if error is ValueError else error)(message)
            raise failed if isinstance(failed, (*REFUSALS, Undecided)) else Refusal(failed)

    def fail(self, exception: Known) -> None:
        """End the current block by raising."""
        residual, block = self.residual, self.residual.scopes.block
        if residual.mode is Mode.NATIVE:  # it hands the whole call to Python, which raises
            block.body.clear()
            block.close(Exit.RAISE, [], residual.span)
        else:
            block.close(Exit.RAISE, [residual.materialize(exception)], residual.span)
