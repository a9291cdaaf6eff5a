"""What `func.grad` and `func.vjp` are in a graph, and the kernels that only derivatives use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.aten import losses, pooling
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operator import Effect
from opscript.ops.core.staged import Staged, Undecided, tensor_type
from opscript.types import Array

_ARGUMENTS = "Any function, Any arguments, Any argnums, bool has_aux"
_ANYTHING = Effect.RANDOM | Effect.ALIASES | Effect.EXTERNAL


def _derivative(function: object) -> Any:
    """Before a graph runs, its closure is replaced by a `Derivative`."""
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


# An operator by itself, because its body would share a gradient between ties.
composite("torch::_adaptive_maxima(Tensor self, int[] sizes) -> Tensor")(
    lambda x, sizes: pooling.adaptive_maxima(x, sizes)
)


@kernel(
    "torch::_with_backward(Any backward, int position, Tensor result, ...) -> Tensor",
    shape=lambda backward, position, result, *_: tensor_type(result),
    layout=None,
)
def with_backward(backward: object, position: int, result: Array, *arguments: object) -> Array:
    """One result of a function with a backward of its own, which the arguments' gradients come from."""
    return result.copy("K")


@kernel(
    "torch::_call_backward(Any backward, int position, Tensor gradient, Tensor[] like, ...) -> Tensor[]",
    shape=lambda backward, position, gradient, like, *_: list(map(tensor_type, like)),
)
def call_backward(backward: Any, position: int, gradient: Array, like: object, *arguments: object) -> object:
    return backward(position, gradient, arguments)


@kernel(
    "torch::_ctc_gradients(Tensor log_probs, Tensor targets, Any steps, Any lengths, int blank, bool finite) -> Tensor",
    shape=lambda logs, *_: tensor_type(logs),
)
def ctc_gradients(logs: Array, targets: Array, steps: Any, lengths: Any, blank: int, finite: bool) -> Array:
    """Of each sequence's loss. As in torch, it takes the logarithms to come from a softmax."""
    found = losses.aligned(logs, targets, steps, lengths, blank)
    batch, last = np.arange(len(found.states))[:, None], found.reach[-1, :, 2:]
    is_end = np.isin(2 * found.lengths[:, None] - np.arange(last.shape[1]), (0, 1))
    shares = np.where(is_end, np.exp(last + found.losses[:, None]), 0)  # of the paths, that are in each state
    gradients = np.exp(logs).reshape(len(logs), len(batch), -1)
    for time in reversed(range(len(logs))):
        np.subtract.at(gradients[time], (batch, found.states), shares)
        arriving = found.arriving(time)
        earlier, *moved = np.nan_to_num(np.exp(arriving - np.logaddexp.reduce(arriving))) * shares
        for distance, part in enumerate(moved, 1):
            earlier[:, :-distance] += part[:, distance:]
        shares = np.where((time < found.steps)[:, None], earlier, shares)
    gradients[np.arange(len(logs))[:, None] >= found.steps] = 0
    gradients[:, (found.losses == np.inf) & finite] = 0
    return gradients.reshape(logs.shape)
