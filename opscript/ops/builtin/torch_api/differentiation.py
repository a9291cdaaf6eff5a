"""What `func.grad` and `func.vjp` are in a graph. Before one runs, its function is replaced by a `Derivative`."""

from collections.abc import Sequence
from typing import Any

from opscript.ops.core.declare import composite
from opscript.ops.core.operator import Effect
from opscript.ops.core.staged import Staged, Undecided

_ARGUMENTS = "Any function, Any arguments, Any argnums, bool has_aux"
_ANYTHING = Effect.RANDOM | Effect.ALIASES | Effect.EXTERNAL


def _derivative(function: object) -> Any:
    if isinstance(function, Staged) and function.value is not None and function.value.is_constant:
        function = function.value.constant
    if isinstance(function, Staged):
        raise Undecided("a function that is differentiated when it is called")
    return function


@composite(f"torch::_gradient({_ARGUMENTS}) -> (Any, Any)", effects=_ANYTHING)
def gradient(function: object, arguments: Sequence[object], argnums: Sequence[int], has_aux: bool) -> object:
    """The function's result, and the gradients of the arguments at `argnums`."""
    return _derivative(function).gradient(arguments, argnums, has_aux)


@composite(f"torch::_vjp({_ARGUMENTS}) -> (Any, Any)", effects=_ANYTHING)
def vjp(function: object, arguments: Sequence[object], argnums: Sequence[int], has_aux: bool) -> object:
    """The function's result, and a function from a cotangent to those gradients."""
    return _derivative(function).vjp(arguments, argnums, has_aux)
