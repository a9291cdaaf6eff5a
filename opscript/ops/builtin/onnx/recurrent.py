"""RNN, GRU and LSTM: one driver, and a cell for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript.ops.builtin.aten._common import cast
from opscript.ops.builtin.onnx import activations
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import positions
from opscript.ops.registry import aten
from opscript.ops.staged import CURRENT, Undecided, proved, require
from opscript.types import dtypes

Activation = Callable[[Any], Any]
State = tuple[Any, ...]  # the hidden state first

_MAX_UNROLLED = 32

# name -> the function, and the defaults of the alpha and beta that it takes
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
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
_BY_LOWER_CASE = {name.lower(): entry for name, entry in _ACTIVATIONS.items()}
CHOICES: dict[str, Any] = {
    "direction": ("forward", "reverse", "bidirectional"),
    "activations": (*_ACTIVATIONS, *_BY_LOWER_CASE),
    "layout": (0, 1),
}
_INPUTS = "Tensor X, Tensor W, Tensor R, Tensor? B=None, Tensor? sequence_lens=None, Tensor? initial_h=None"
OPTIONS = (
    'int? hidden_size=None, str direction="forward", int layout=0, float? clip=None, str[]? activations=None, '
    "float[]? activation_alpha=None, float[]? activation_beta=None"
)


def _unchanged(x: Any) -> Any:
    return x


class _Options(NamedTuple):
    hidden_size: int | None
    direction: str
    layout: int
    clip: float | None
    names: list[str] | None
    alphas: list[float] | None
    betas: list[float] | None
    prepare: Activation = _unchanged  # done to whatever the weights multiply

    def functions(self, usual: Sequence[str], directions: int) -> list[list[Activation]]:
        """The activations of each direction. Those that have parameters take them from the lists in turn."""
        names = self.names or [*usual] * directions
        require(len(names) >= len(usual) * directions, "expected {} activations", len(usual) * directions)
        supplies = iter(self.alphas or ()), iter(self.betas or ())

        def bind(function: Callable[..., Any], defaults: Sequence[float]) -> Activation:
            parameters = list(map(next, supplies, defaults))
            return lambda x: function(x, *parameters)

        bound = [bind(*_BY_LOWER_CASE[name.lower()]) for name in names]
        return [bound[index * len(usual) :][: len(usual)] for index in range(directions)]

    def clipped(self, x: Any) -> Any:
        return x if self.clip is None else aten.clamp(x, -self.clip, self.clip)


class _Direction(NamedTuple):
    number: int
    weight: Any  # for the hidden state, transposed
    bias: Any  # for the hidden state
    functions: list[Activation]

    def recur(self, hidden: Any, start: int = 0, end: int | None = None) -> Any:
        """The hidden state's part in some of the gates."""
        part = aten.matmul(hidden, aten.slice(self.weight, 1, start, end))
        return part if self.bias is None else aten.add(part, aten.slice(self.bias, 0, start, end))


Cell = Callable[[_Direction, Any, State], State]


def _run(cell: Cell, usual: Sequence[str], gates: int, inputs: Sequence[Any], options: _Options) -> State:
    x, input_weights, hidden_weights, biases, lengths, *initial = inputs
    require(x.ndim == input_weights.ndim == hidden_weights.ndim == 3, "X, W and R must have rank 3")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[options.direction]
    if options.layout:
        x, *initial = (None if each is None else aten.transpose(each, 0, 1) for each in (x, *initial))
    size = hidden_weights.shape[2]
    require(options.hidden_size is None or size == options.hidden_size, "hidden_size does not suit R")
    for weights in (input_weights, hidden_weights):
        suits = (weights.shape[0] == len(backwards)) & (weights.shape[1] == gates * size)
        require(suits, "weights of shape {} do not suit the direction and the hidden size", weights.shape)
    zeros = aten.full([len(backwards), x.shape[1], size], 0, dtype=x.dtype)
    initial = [zeros if each is None else each for each in initial]
    running = None
    if lengths is not None:
        running = aten.unsqueeze(aten.lt(aten.unsqueeze(positions(x.shape[0]), 1), cast(lengths, dtypes.INT64)), 2)

    results = []
    for number, functions in enumerate(options.functions(usual, len(backwards))):
        # The input's part in every step is one large product.
        driven, bias = aten.matmul(options.prepare(x), aten.t(aten.select(input_weights, 0, number))), None
        if biases is not None:
            first, bias = aten.split_with_sizes(aten.select(biases, 0, number), [gates * size] * 2)
            driven = aten.add(driven, first)
        direction = _Direction(number, aten.t(aten.select(hidden_weights, 0, number)), bias, functions)
        state = tuple(aten.select(each, 0, number) for each in initial)
        results.append(_sweep(cell, direction, driven, state, running, backwards[number]))
    history, *final = map(list, zip(*results))
    if options.layout:
        return aten.permute(aten.stack(history, 1), [2, 0, 1, 3]), *(aten.stack(each, 1) for each in final)
    return aten.stack(history, 1), *(aten.stack(each, 0) for each in final)


def _sweep(cell: Cell, direction: _Direction, driven: Any, state: State, running: Any, backwards: bool) -> State:
    """The hidden state at every step, then the final state. Past its length, a sequence gives zeros."""
    steps = driven.shape[0]
    if CURRENT.get() is not None and not proved(steps <= _MAX_UNROLLED):
        raise Undecided("a sequence that is too long to unroll")
    history = []
    for step in range(steps)[:: -1 if backwards else 1]:
        following = cell(direction, aten.select(driven, 0, step), state)
        if running is not None:
            active = aten.select(running, 0, step)
            following = tuple(aten.where(active, new, old) for new, old in zip(following, state))
        state = following
        history.append(state[0])
    stacked = aten.stack(history[:: -1 if backwards else 1]) if history else aten.expand(state[0], [0, -1, -1])
    return stacked if running is None else aten.where(running, stacked, 0), *state


def _gates(x: Any, count: int) -> Any:
    return aten.split_with_sizes(x, [x.shape[-1] // count] * count, -1)


@onnx_op(f"RNN({_INPUTS}, *, {OPTIONS}) -> (Tensor Y, Tensor Y_h)", **CHOICES)
def rnn(*arguments: Any) -> State:
    options = _Options(*arguments[6:])

    def cell(direction: _Direction, driven: Any, state: State) -> State:
        return (direction.functions[0](options.clipped(aten.add(driven, direction.recur(state[0])))),)

    return _run(cell, ["tanh"], 1, arguments[:6], options)


@onnx_op(f"GRU({_INPUTS}, *, bool linear_before_reset=False, {OPTIONS}) -> (Tensor Y, Tensor Y_h)", **CHOICES)
def gru(*arguments: Any) -> State:
    linear_before_reset, options = arguments[6], _Options(*arguments[7:])

    def cell(direction: _Direction, driven: Any, state: State) -> State:
        (hidden,), (gate, squash) = state, direction.functions
        middle = 2 * hidden.shape[1]
        gated = aten.add(aten.slice(driven, 1, 0, middle), direction.recur(hidden, 0, middle))
        update, reset = _gates(gate(options.clipped(gated)), 2)
        if linear_before_reset:
            remembered = aten.mul(reset, direction.recur(hidden, middle))
        else:
            remembered = direction.recur(aten.mul(reset, hidden), middle)
        fresh = squash(options.clipped(aten.add(aten.slice(driven, 1, middle), remembered)))
        return (aten.add(fresh, aten.mul(update, aten.sub(hidden, fresh))),)

    return _run(cell, ["sigmoid", "tanh"], 3, arguments[:6], options)


@onnx_op(
    f"LSTM({_INPUTS}, Tensor? initial_c=None, Tensor? P=None, *, bool input_forget=False, {OPTIONS})"
    " -> (Tensor Y, Tensor Y_h, Tensor Y_c)",
    **CHOICES,
)
def lstm(*arguments: Any, prepare: Activation = _unchanged) -> State:
    peepholes, coupled, options = arguments[7], arguments[8], _Options(*arguments[9:])._replace(prepare=prepare)

    def cell(direction: _Direction, driven: Any, state: State) -> State:
        (hidden, memory), (activate, squash_input, squash_memory) = state, direction.functions
        parts = _gates(aten.add(driven, direction.recur(prepare(hidden))), 4)  # input, output, forget, candidate

        def gate(index: int, seen: Any) -> Any:
            total = parts[index]
            if peepholes is not None:
                total = aten.add(total, aten.mul(_gates(aten.select(peepholes, 0, direction.number), 3)[index], seen))
            return activate(options.clipped(total))

        admit = gate(0, memory)
        keep = aten.sub(1, admit) if coupled else gate(2, memory)
        memory = aten.add(aten.mul(keep, memory), aten.mul(admit, squash_input(options.clipped(parts[3]))))
        return aten.mul(gate(1, memory), squash_memory(memory)), memory

    return _run(cell, ["sigmoid", "tanh", "tanh"], 4, arguments[:7], options)
