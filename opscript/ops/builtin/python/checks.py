"""A check as one node, for graphs that must not have `raise` exits."""

from opscript.ops.builtin.python.declaring import declare
from opscript.ops.core.operator import Effect


def _check(holds: bool, error: type[BaseException], message: str) -> None:
    if not holds:
        raise error(message)


declare("py::check", _check, None, Effect.EXTERNAL, default="(bool holds, Any error, str message) -> ()")
