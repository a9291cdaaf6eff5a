"""Recurrent cells, and the layers that run them over a sequence.

Each is written once over `f`, which is the `aten` namespace while staging and bare NumPy otherwise:
a step is a dozen small operations, and dispatching each would cost more than doing it.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opscript.ops.builtin.aten.products import linear_on_arrays
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import require_dtype, require_rank, require_same_dtype, require_shape
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS, Layout
from opscript.ops.core.memory import Order, Shape
from opscript.ops.core.operands import Scalar, Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import greatest, meta, require, scan
from opscript.types import Array, TensorType, dtypes

_NUMPY = SimpleNamespace(
    add=np.add,
    sub=np.subtract,
    mul=np.multiply,
    tanh=np.tanh,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    relu=lambda x: np.maximum(x, 0),
    linear=linear_on_arrays,
    slice=lambda x, dim, start, end: x[:, start:end],
    select=lambda x, dim, index: x[index],
    reshape=np.reshape,
    flip=np.flip,
    stack=np.array,
    cat=np.concatenate,
    where=np.where,
)

State = Sequence[Tensor]  # the hidden state, then an LSTM's cell state


def _lstm(f: Any, given: Tensor, recalled: Tensor, state: State) -> State:
    gates, width = f.add(given, recalled), state[1].shape[1]
    opened, news = f.sigmoid(gates), f.tanh(f.slice(gates, 1, 2 * width, 3 * width))
    admit, keep, show = [f.slice(opened, 1, at * width, (at + 1) * width) for at in (0, 1, 3)]
    cell = f.add(f.mul(keep, state[1]), f.mul(admit, news))
    return f.mul(show, f.tanh(cell)), cell


def _gru(f: Any, given: Tensor, recalled: Tensor, state: State) -> State:
    width = state[0].shape[1]
    gates = f.sigmoid(f.add(f.slice(given, 1, 0, 2 * width), f.slice(recalled, 1, 0, 2 * width)))
    reset, keep = f.slice(gates, 1, 0, width), f.slice(gates, 1, width, None)
    news = f.tanh(f.add(f.slice(given, 1, 2 * width, None), f.mul(reset, f.slice(recalled, 1, 2 * width, None))))
    return (f.add(f.mul(f.sub(state[0], news), keep), news),)


class Cell(NamedTuple):
    name: str
    gates: int
    advance: Callable[[Any, Tensor, Tensor, State], State]  # from the projections of the input and of the hidden state


CELLS = [
    Cell("lstm", 4, _lstm),
    Cell("gru", 3, _gru),
    Cell("rnn_tanh", 1, lambda f, given, recalled, _: (f.tanh(f.add(given, recalled)),)),
    Cell("rnn_relu", 1, lambda f, given, recalled, _: (f.relu(f.add(given, recalled)),)),
]


class _Weights(NamedTuple):
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # an LSTM's projection

    def check(self, cell: Cell, features: int, state: State) -> None:
        hidden, width = state[0].shape[-1], state[-1].shape[-1]
        rows = cell.gates * width
        shapes = (rows, features), (rows, hidden), (rows,), (rows,), (hidden, width)
        for name, weight, shape in zip(self._fields, self, shapes):
            if weight is not None:
                require_shape(f"{cell.name}'s {name}", weight, shape)
        require_same_dtype(cell.name, *state, *self)

    def widened(self) -> "_Weights":
        optional = (None if each is None else widened(each) for each in self[2:])
        return _Weights(widened(self.w_ih), widened(self.w_hh), *optional)


def _state(cell: Cell, x: Tensor, hx: Tensor | list[Tensor], leading: Sequence[int]) -> State:
    state = list(hx) if isinstance(hx, list) else [hx]
    require(cell.name != "lstm" or len(state) == 2, "an LSTM has 2 states, not {}", len(state))
    require_dtype(cell.name, x, "f")
    require_same_dtype(cell.name, x, *state)
    for each in state:
        require_shape(f"{cell.name}'s state", each, (*leading, *each.shape[-1:]))
    return state


def _step(f: Any, cell: Cell, given: Tensor, state: State, weights: _Weights) -> State:
    state = cell.advance(f, given, f.linear(state[0], weights.w_hh, weights.b_hh), state)
    return state if weights.w_hr is None else (f.linear(state[0], weights.w_hr, None), *state[1:])


def run_cell(
    f: Any, cell: Cell, x: Tensor, hx: Tensor | list[Tensor], *parameters: Tensor
) -> Tensor | tuple[Tensor, ...]:
    require_rank(f"{cell.name}_cell", x, 2)
    state, weights = _state(cell, x, hx, x.shape[:1]), _Weights(*parameters)
    weights.check(cell, x.shape[1], state)
    weights = weights.widened()
    given = f.linear(widened(x), weights.w_ih, weights.b_ih)
    new = tuple(cast(each, x.dtype) for each in _step(f, cell, given, list(map(widened, state)), weights))
    return new if len(new) > 1 else new[0]


class _Network(NamedTuple):
    cell: Cell
    initial: State
    layers: list[list[_Weights]]  # for each layer, for each direction
    dropout: float

    @property
    def features(self) -> int:
        return len(self.layers[0]) * self.initial[0].shape[2]

    def result_types(self, x: Tensor) -> tuple[TensorType, ...]:
        return meta(x.dtype, (*x.shape[:-1], self.features)), *(meta(x.dtype, each.shape) for each in self.initial)

    def run(self, f: Any, x: Tensor, active: Tensor | None = None) -> tuple[Tensor, ...]:
        """`x` is (length, batch, features). `active` says, for each step, which sequences have not ended."""
        dtype, x, finals = x.dtype, widened(x), list[State]()
        for directions in self.layers:
            x = aten.dropout(x, self.dropout, True) if finals and self.dropout else x
            outputs = []
            for backwards, weights in enumerate(directions):
                initial = [widened(f.select(each, 0, len(finals))) for each in self.initial]
                hidden, final = _sweep(f, self.cell, weights.widened(), x, initial, active, bool(backwards))
                outputs.append(hidden)
                finals.append(final)
            x = f.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
        return tuple(cast(each, dtype) for each in (x, *(f.stack(list(states)) for states in zip(*finals))))


def _sweep(
    f: Any, cell: Cell, weights: _Weights, x: Tensor, initial: State, active: Tensor | None, backwards: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """One layer in one direction: the hidden state at every step, and the final state."""
    length, given = x.shape[0], f.linear(x, weights.w_ih, weights.b_ih)

    def step(index: int, state: State) -> tuple[Tensor, Sequence[Tensor]]:
        time = length - 1 - index if backwards else index
        new = _step(f, cell, f.select(given, 0, time), state, weights)
        new = new if active is None else [f.where(f.select(active, 0, time), *pair) for pair in zip(new, state)]
        return new[0], new

    rows, final = scan(length, step, initial)
    hidden = f.reshape(f.stack(rows), [length, *initial[0].shape])
    return f.flip(hidden, [0]) if backwards else hidden, final


def _network(
    cell: Cell, x: Tensor, batch: int, hx: Tensor | list[Tensor], parameters: Sequence[Tensor], *options: Any
) -> _Network:
    has_biases, depth, dropout, train, bidirectional = options
    require(depth > 0, "num_layers must be positive, not {}", depth)
    depth, ways = int(depth), 2 if bidirectional else 1
    state = _state(cell, x, hx, (depth * ways, batch))
    names = ["w_ih", "w_hh", *(["b_ih", "b_hh"] if has_biases else [])]
    if state[0].shape[2] != state[-1].shape[2]:
        names.append("w_hr")
    count = depth * ways * len(names)
    require(len(parameters) == count, "this {} needs {} parameters, not {}", cell.name, count, len(parameters))
    rest = iter(parameters)
    layers = [[_Weights(**dict(zip(names, rest))) for _ in range(ways)] for _ in range(depth)]
    network = _Network(cell, state, layers, dropout if train else 0.0)
    for level, directions in enumerate(layers):
        for weights in directions:
            weights.check(cell, network.features if level else x.shape[-1], state)
    return network


def _padded_network(cell: Cell, x: Tensor, *rest: Any) -> _Network:
    require_rank(cell.name, x, 3)
    batch, length = x.shape[:2] if rest[-1] else x.shape[1::-1]
    require(length > 0, "{} needs a sequence of at least one step", cell.name)
    return _network(cell, x, batch, *rest[:-1])


def run_padded(f: object, cell: Cell, x: Tensor, *rest: object) -> tuple[Tensor, ...]:
    batch_first = rest[-1]
    out, *finals = _padded_network(cell, x, *rest).run(f, aten.transpose(x, 0, 1) if batch_first else x)
    return aten.transpose(out, 0, 1) if batch_first else out, *finals


def _active(batch_sizes: Array, rows: int) -> Array:
    """Which (step, sequence) pairs a packed sequence holds."""
    fits = batch_sizes.ndim == 1 and batch_sizes.size > 0 and batch_sizes.sum() == rows
    require(fits and np.all(np.diff(batch_sizes) <= 0), "batch_sizes must descend and add up to {} rows", rows)
    return np.arange(batch_sizes[0]) < batch_sizes[:, None]


def _unpacked(data: Array, active: Array, fill: Scalar, length: int) -> Array:
    out = np.full((length, active.shape[1], *data.shape[1:]), fill, data.dtype)
    out[: len(active)][active] = data
    return out


def _packed_network(cell: Cell, data: Tensor, batch_sizes: Tensor, hx: Tensor | list[Tensor], *rest: Any) -> _Network:
    require_rank(f"a packed {cell.name}", data, 2)
    require_rank("batch_sizes", batch_sizes, 1)
    require_rank(f"{cell.name}'s state", first := hx[0] if isinstance(hx, list) else hx, 3)
    return _network(cell, data, first.shape[1], hx, *rest)


def run_packed(f: object, cell: Cell, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """As a padded batch, whose padding repeats other rows and leaves the state as it is."""
    network = _packed_network(cell, data, batch_sizes, *rest)
    # The states' size is usually read from `batch_sizes`, so it needs one formula that cannot be negative.
    (rows, features), (length,), batch = data.shape, batch_sizes.shape, greatest(network.initial[0].shape[1], 0)
    network = network._replace(initial=[aten.reshape(h, [h.shape[0], batch, h.shape[2]]) for h in network.initial])
    message = "batch_sizes must descend from the state's {} and add up to {} rows"
    require((length > 0) & (rows > 0), message, batch, rows)
    ends, sizes = aten.cumsum(batch_sizes, 0), aten.unsqueeze(batch_sizes, 1)
    descend = aten.all(aten.ge(aten.slice(batch_sizes, 0, 0, -1), aten.slice(batch_sizes, 0, 1)))
    fit = aten.logical_and(aten.eq(aten.select(batch_sizes, 0, 0), batch), aten.eq(aten.select(ends, 0, -1), rows))
    require(aten.Bool(aten.logical_and(descend, fit)), message, batch, rows)
    active, row = (
        aten.lt(aten.arange(batch), sizes),
        aten.add(aten.sub(aten.unsqueeze(ends, 1), sizes), aten.arange(batch)),
    )
    sources = aten.flatten(aten.where(active, row, rows))
    x = aten.reshape(aten.index_select(data, 0, aten.clamp_max(sources, rows - 1)), [length, batch, features])
    out, *finals = network.run(f, x, aten.unsqueeze(active, 2))
    places = aten.scatter(aten.zeros([rows + 1], dtype=dtypes.INT64), 0, sources, aten.arange(length * batch))
    return aten.index_select(aten.flatten(out, 0, 1), 0, aten.slice(places, 0, 0, rows)), *finals


def _time_major(shape: Shape, batch_first: bool) -> Order:
    return (1, 0, 2) if batch_first else (0, 1, 2)


def _declare(cell: Cell) -> None:
    hx, results = ("Tensor[] hx", "Tensor, Tensor") if cell.name == "lstm" else ("Tensor hx", "Tensor")
    options = f"{hx}, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional"

    @composite(
        f"aten::{cell.name}_cell(Tensor input, {hx}, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None)"
        f" -> ({results})",
        fast=functools.partial(run_cell, _NUMPY, cell),
        traits=Trait.MULTI_PASS,
    )
    def one_step(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        return run_cell(aten, cell, *arguments)

    @composite(
        f"aten::{cell.name}.input(Tensor input, {options}, bool batch_first) -> (Tensor, {results})",
        effects=Effect.RANDOM,
        fast=functools.partial(run_padded, _NUMPY, cell),
        shape=lambda x, *rest: _padded_network(cell, x, *rest).result_types(x),
        layout=(Layout(_time_major, (8,), keeps_contiguous=False), CONTIGUOUS, CONTIGUOUS),
        traits=Trait.MULTI_PASS,
    )
    def padded(*arguments: Any) -> tuple[Tensor, ...]:
        return run_padded(aten, cell, *arguments)

    @composite(
        f"aten::{cell.name}.data(Tensor data, Tensor batch_sizes, {options}) -> (Tensor, {results})",
        effects=Effect.RANDOM,
        fast=functools.partial(run_packed, _NUMPY, cell),
        shape=lambda data, *rest: _packed_network(cell, data, *rest).result_types(data),
        layout=CONTIGUOUS,
        traits=Trait.MULTI_PASS,
    )
    def packed(*arguments: Any) -> tuple[Tensor, ...]:
        return run_packed(aten, cell, *arguments)


for _cell in CELLS:
    _declare(_cell)


@kernel(
    "aten::_pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)",
    shape=lambda x, *_: (meta(x.dtype, (None, *x.shape[2:])), meta(dtypes.INT64, (None,))),
)
def pack_padded_sequence(x: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    x = x.swapaxes(0, 1) if batch_first else x
    require_shape("lengths", lengths, x.shape[1:2])
    require(x.size > 0 and lengths.min() > 0 and lengths[0] <= len(x), "lengths must be from 1 to {}", len(x))
    require(np.all(np.diff(lengths) <= 0), "lengths must be sorted, longest first")
    active = np.arange(lengths[0])[:, None] < lengths
    return x[: len(active)][active], active.sum(1)


@kernel(
    "aten::_pad_packed_sequence(Tensor data, Tensor batch_sizes, bool batch_first, Scalar padding_value,"
    " int total_length) -> (Tensor, Tensor)",
    shape=lambda data, *_: (meta(data.dtype, (None, None, *data.shape[1:])), meta(dtypes.INT64, (None,))),
    layout=None,
)
def pad_packed_sequence(
    data: Array, batch_sizes: Array, batch_first: bool, fill: Scalar, length: int
) -> tuple[Array, Array]:
    active = _active(batch_sizes, len(data))
    require(length <= 0 or length >= len(active), "total_length {} is less than {} steps", length, len(active))
    out = _unpacked(data, active, fill, max(length, len(active)))
    return out.swapaxes(0, 1) if batch_first else out, active.sum(0)


@composite(
    'aten::pad_sequence(Tensor[] sequences, bool batch_first=False, float padding_value=0.0, str padding_side="right")'
    " -> Tensor",
    traits=Trait.MULTI_PASS,
)
def pad_sequence(sequences: list[Tensor], batch_first: bool, fill: float, side: str) -> Tensor:
    require(len(sequences) > 0, "pad_sequence needs at least one sequence")
    require(side in ("left", "right"), "padding_side must be 'left' or 'right', not {!r}", side)
    longest = functools.reduce(greatest, (x.shape[0] for x in sequences))
    rows = []
    for x in sequences:
        ends = [longest - x.shape[0], 0] if side == "left" else [0, longest - x.shape[0]]
        rows.append(aten.constant_pad_nd(cast(x, sequences[0].dtype), [0, 0] * (x.ndim - 1) + ends, fill))
    return aten.stack(rows, 0 if batch_first else 1)
