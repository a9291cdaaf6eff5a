"""RNN, GRU and LSTM: one driver, and a cell for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.ops.builtin.onnx import activations
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import add_optional, positions
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import require_same_shape
from opscript.ops.core.staged import known_to_hold, require, scan

Activation = Callable[[Tensor], Tensor]
State = Sequence[Tensor]  # the hidden state first

# name -> the function, and the defaults of the alpha and beta that it takes
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "Relu": (lambda x: aten.relu(x), ()),
    "Tanh": (lambda x: aten.tanh(x), ()),
    "Sigmoid": (lambda x: aten.sigmoid(x), ()),
    "Softsign": (activations.softsign, ()),
    "Softplus": (activations.softplus, ()),
    "LeakyRelu": (activations.leaky_relu, (0.01,)),
    "ThresholdedRelu": (activations.thresholded_relu, (1.0,)),
    "Elu": (activations.elu, (1.0,)),
    "HardSigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "Affine": (lambda x, alpha, beta: aten.add(aten.mul(x, alpha), beta), (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: aten.mul(aten.tanh(aten.mul(x, beta)), alpha), (1.0, 1.0)),
}
_BY_LOWER_CASE = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
CHOICES: dict[str, Any] = {
    "direction": ("forward", "reverse", "bidirectional"),
    "activations": (*ACTIVATIONS, *_BY_LOWER_CASE),
    "layout": (0, 1),
}
_INPUTS = "Tensor X, Tensor W, Tensor R, Tensor? B=None, Tensor? sequence_lens=None, Tensor? initial_h=None"
OPTIONS = (
    'int? hidden_size=None, str direction="forward", int layout=0, float? clip=None, str[]? activations=None, '
    "float[]? activation_alpha=None, float[]? activation_beta=None"
)


# (a tensor, the weights that multiply it, the direction's number, whether they are the hidden state's) -> the product
Multiply = Callable[[Tensor, Tensor, int, bool], Tensor]


def _plainly(x: Tensor, weights: Tensor, *_: object) -> Tensor:
    return aten.matmul(x, weights)


class _Options(NamedTuple):
    hidden_size: int | None
    direction: str
    layout: int
    clip: float | None
    names: list[str] | None
    alphas: list[float] | None
    betas: list[float] | None
    multiply: Multiply = _plainly

    def functions(self, usual: Sequence[str], directions: int) -> list[list[Activation]]:
        """The activations of each direction. Those that have parameters take them from the lists in turn."""
        names = self.names or [*usual] * directions
        require(len(names) >= len(usual) * directions, "expected {} activations", len(usual) * directions)
        supplies = iter(self.alphas or ()), iter(self.betas or ())

        def bind(function: Callable[..., Tensor], defaults: Sequence[float]) -> Activation:
            parameters = list(map(next, supplies, defaults))
            return lambda x: function(x, *parameters)

        bound = [bind(*_BY_LOWER_CASE[name.lower()]) for name in names]
        return [bound[index * len(usual) :][: len(usual)] for index in range(directions)]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else aten.clamp(x, -self.clip, self.clip)


class _Direction(NamedTuple):
    number: int
    weights: Sequence[Tensor]  # for the hidden state, transposed, in the parts that the cell multiplies separately
    biases: Sequence[Tensor | None]
    functions: list[Activation]
    multiply: Multiply

    def recur(self, hidden: Tensor, part: int = 0) -> Tensor:
        """The hidden state's share in one part of the gates."""
        return add_optional(self.multiply(hidden, self.weights[part], self.number, True), self.biases[part])


Cell = Callable[[_Direction, Tensor, State], State]


def _run(cell: Cell, usual: Sequence[str], parts: Sequence[int], inputs: Sequence[Any], options: _Options) -> State:
    """`parts` counts the gates in each product with the hidden state."""
    x, input_weights, hidden_weights, biases, lengths, *initial = inputs
    require(x.ndim == input_weights.ndim == hidden_weights.ndim == 3, "X, W and R must have rank 3")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[options.direction]
    if options.layout:
        x, *initial = (None if each is None else aten.transpose(each, 0, 1) for each in (x, *initial))
    size, gates = hidden_weights.shape[2], sum(parts)
    widths = [size * part for part in parts]
    require(options.hidden_size is None or size == options.hidden_size, "hidden_size does not suit R")
    for weights in (input_weights, hidden_weights):
        suits = (weights.shape[0] == len(backwards)) & (weights.shape[1] == gates * size)
        require(suits, "weights of shape {} do not suit the direction and the hidden size", weights.shape)
    zeros = aten.full([len(backwards), x.shape[1], size], 0, dtype=x.dtype)
    initial = [zeros if each is None else _shaped(each, zeros.shape) for each in initial]
    running = None
    if lengths is not None:
        running = aten.unsqueeze(aten.lt(aten.unsqueeze(positions(x.shape[0]), 1), _shaped(lengths, x.shape[1:2])), 2)

    results = []
    for number, functions in enumerate(options.functions(usual, len(backwards))):
        # The input's part in every step is one large product.
        driven = options.multiply(x, aten.t(aten.select(input_weights, 0, number)), number, False)
        bias: Sequence[Tensor | None] = [None] * len(parts)
        if biases is not None:
            first, *bias = aten.split_with_sizes(aten.select(biases, 0, number), [gates * size, *widths])
            driven = aten.add(driven, first)
        split = aten.split_with_sizes(aten.t(aten.select(hidden_weights, 0, number)), widths, 1)
        direction = _Direction(number, split, bias, functions, options.multiply)
        state = tuple(aten.select(each, 0, number) for each in initial)
        results.append(_sweep(cell, direction, driven, state, running, backwards[number]))
    history, *final = map(list, zip(*results))
    outputs = _by_direction(history, 1)
    outputs = aten.permute(outputs, [2, 0, 1, 3]) if options.layout else outputs
    return outputs, *(_by_direction(each, options.layout) for each in final)


def _by_direction(parts: list[Tensor], axis: int) -> Tensor:
    return aten.stack(parts, axis) if len(parts) > 1 else aten.unsqueeze(parts[0], axis)


def _shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x`, which must have this shape, under these very sizes."""
    require_same_shape(x.shape, shape, "a recurrent layer got the shape {} where it needs {}")
    return aten.reshape(x, shape)


def _sweep(
    cell: Cell, direction: _Direction, driven: Tensor, state: State, running: Tensor | None, backwards: bool
) -> State:
    """The hidden state at every step, then the final state. Past its length, a sequence gives zeros."""
    count = driven.shape[0]
    if known_to_hold(count == 0):
        return aten.expand(state[0], [0, -1, -1]), *state

    def step(index: int, state: State) -> tuple[Tensor, Sequence[Tensor]]:
        time = count - 1 - index if backwards else index
        following = cell(direction, aten.select(driven, 0, time), state)
        if running is not None:
            following = [aten.where(aten.select(running, 0, time), new, old) for new, old in zip(following, state)]
        return following[0], following

    rows, last = scan(count, step, state)
    history = aten.reshape(aten.stack(rows), [count, *state[0].shape])
    history = aten.flip(history, [0]) if backwards else history
    return history if running is None else aten.where(running, history, 0), *last


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return aten.split_with_sizes(x, [x.shape[-1] // count] * count, -1)


@onnx_op(f"RNN({_INPUTS}, *, {OPTIONS}) -> (Tensor Y, Tensor Y_h)", **CHOICES)
def rnn(*arguments: Any) -> State:
    options = _Options(*arguments[6:])

    def cell(direction: _Direction, driven: Tensor, state: State) -> State:
        return (direction.functions[0](options.clipped(aten.add(driven, direction.recur(state[0])))),)

    return _run(cell, ["tanh"], [1], arguments[:6], options)


@onnx_op(f"GRU({_INPUTS}, *, bool linear_before_reset=False, {OPTIONS}) -> (Tensor Y, Tensor Y_h)", **CHOICES)
def gru(*arguments: Any) -> State:
    linear_before_reset, options = arguments[6], _Options(*arguments[7:])

    def cell(direction: _Direction, driven: Tensor, state: State) -> State:
        (hidden,), (gate, squash) = state, direction.functions
        middle = 2 * hidden.shape[1]
        gated = aten.add(aten.slice(driven, 1, 0, middle), direction.recur(hidden))
        update, reset = _gates(gate(options.clipped(gated)), 2)
        if linear_before_reset:
            remembered = aten.mul(reset, direction.recur(hidden, 1))
        else:
            remembered = direction.recur(aten.mul(reset, hidden), 1)
        fresh = squash(options.clipped(aten.add(aten.slice(driven, 1, middle), remembered)))
        return (aten.add(fresh, aten.mul(update, aten.sub(hidden, fresh))),)

    return _run(cell, ["sigmoid", "tanh"], [2, 1], arguments[:6], options)


@onnx_op(
    f"LSTM({_INPUTS}, Tensor? initial_c=None, Tensor? P=None, *, bool input_forget=False, {OPTIONS})"
    " -> (Tensor Y, Tensor Y_h, Tensor Y_c)",
    **CHOICES,
)
def lstm(*arguments: Any, multiply: Multiply = _plainly) -> State:
    peepholes, coupled, options = arguments[7], arguments[8], _Options(*arguments[9:])._replace(multiply=multiply)

    def cell(direction: _Direction, driven: Tensor, state: State) -> State:
        (hidden, memory), (activate, squash_input, squash_memory) = state, direction.functions
        parts = _gates(aten.add(driven, direction.recur(hidden)), 4)  # input, output, forget, candidate

        def gate(index: int, seen: Tensor) -> Tensor:
            total = parts[index]
            if peepholes is not None:
                total = aten.add(total, aten.mul(_gates(aten.select(peepholes, 0, direction.number), 3)[index], seen))
            return activate(options.clipped(total))

        admit = gate(0, memory)
        keep = aten.sub(1, admit) if coupled else gate(2, memory)
        memory = aten.add(aten.mul(keep, memory), aten.mul(admit, squash_input(options.clipped(parts[3]))))
        return aten.mul(gate(1, memory), squash_memory(memory)), memory

    return _run(cell, ["sigmoid", "tanh", "tanh"], [4], arguments[:7], options)
