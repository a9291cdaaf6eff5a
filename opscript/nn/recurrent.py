"""Recurrent layers, and their single steps."""

from __future__ import annotations

from typing import Any

import opscript
from opscript.nn.module import Layer
from opscript.nn.utils.rnn import PackedSequence
from opscript.nn.weights import Device, DTypeLike, blank, fill_uniformly
from opscript.ops.eager.tensor import Tensor

__all__ = ["GRU", "GRUCell", "LSTM", "LSTMCell", "RNN", "RNNBase", "RNNCell", "RNNCellBase"]

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def _mode_for(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"the nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Layer):
    def reset_parameters(self) -> None:
        fill_uniformly(self.parameters(), self.hidden_size)


class RNNBase(_Recurrent):
    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        if min(hidden_size, num_layers) <= 0 or not 0 <= dropout <= 1:
            raise ValueError("hidden_size and num_layers must be positive, and dropout between 0 and 1")
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ValueError(f"only an LSTM has a proj_size, and it must be less than hidden_size, not {proj_size}")
        super().__init__(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers, bias=bias)
        self.mode, self.batch_first, self.dropout = mode, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._function, self._directions = getattr(opscript, mode.lower()), 1 + bidirectional
        gates, width = _GATES[mode] * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            shapes = {
                "weight_ih": [gates, width * self._directions if layer else input_size],
                "weight_hh": [gates, width],
            }
            shapes |= {"bias_ih": [gates], "bias_hh": [gates]} if bias else {}
            shapes |= {"weight_hr": [proj_size, hidden_size]} if proj_size else {}
            for direction in ("", "_reverse")[: self._directions]:
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", blank(shape, device, dtype))
        self._flat_weights_names = tuple(self._parameters)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """The weights need no one block of memory here."""

    def _first_state(self, input: Tensor | PackedSequence, given: Tensor | None, width: int) -> Tensor:
        """As (layers, batch, width), in the order in which the operator takes the batch."""
        if isinstance(input, PackedSequence):
            if given is None:
                return input.data.new_zeros(self.num_layers * self._directions, int(input.batch_sizes[0]), width)
            return given if input.sorted_indices is None else given.index_select(1, input.sorted_indices)
        if input.dim() not in (2, 3):
            raise ValueError(f"expected an input of rank 2 or 3, not {input.dim()}")
        if given is None:
            batch = 1 if input.dim() == 2 else input.size(0 if self.batch_first else 1)
            return input.new_zeros(self.num_layers * self._directions, batch, width)
        return given.unsqueeze(1) if input.dim() == 2 else given

    def _last_state(self, input: Tensor | PackedSequence, state: Tensor) -> Tensor:
        if isinstance(input, PackedSequence):
            return state if input.unsorted_indices is None else state.index_select(1, input.unsorted_indices)
        return state.squeeze(1) if input.dim() == 2 else state

    def _run(self, input, state):  # type: ignore[no-untyped-def]  # a script infers these for each caller
        """The output, then each part of the last state."""
        weights = [getattr(self, name) for name in self._flat_weights_names]
        options = weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if isinstance(input, PackedSequence):
            results = self._function(input.data, input.batch_sizes, state, *options)
            return PackedSequence(results[0], *input[1:]), results[1:]
        if input.dim() == 2:
            results = self._function(input.unsqueeze(1), state, *options, False)
            return results[0].squeeze(1), results[1:]
        results = self._function(input, state, *options, self.batch_first)
        return results[0], results[1:]

    def forward(self, input, hx: Tensor | None = None):  # type: ignore[no-untyped-def]
        output, (last,) = self._run(input, self._first_state(input, hx, self.hidden_size))
        return output, self._last_state(input, last)


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_mode_for(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)

    def forward(self, input, hx: tuple[Tensor, Tensor] | None = None):  # type: ignore[no-untyped-def, override]
        hidden = self._first_state(input, None if hx is None else hx[0], self.proj_size or self.hidden_size)
        cell = self._first_state(input, None if hx is None else hx[1], self.hidden_size)
        output, (hidden, cell) = self._run(input, [hidden, cell])
        return output, (self._last_state(input, hidden), self._last_state(input, cell))


class RNNCellBase(_Recurrent):
    _mode: str

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Device = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__(input_size=input_size, hidden_size=hidden_size, bias=bias)
        self._function, gates = getattr(opscript, f"{self._mode.lower()}_cell"), _GATES[self._mode] * hidden_size
        self.weight_ih = blank([gates, input_size], device, dtype)
        self.weight_hh = blank([gates, hidden_size], device, dtype)
        self.register_parameter("bias_ih", blank([gates], device, dtype, bias))
        self.register_parameter("bias_hh", blank([gates], device, dtype, bias))
        self.reset_parameters()

    def _batch(self, x: Tensor) -> Tensor:
        if x.dim() not in (1, 2):
            raise ValueError(f"a cell takes tensors of rank 1 or 2, not {x.dim()}")
        return x.unsqueeze(0) if x.dim() == 1 else x

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        batch = self._batch(input)
        state = batch.new_zeros(batch.size(0), self.hidden_size) if hx is None else self._batch(hx)
        state = self._function(batch, state, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return state.squeeze(0) if input.dim() == 1 else state


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        self._mode, self.nonlinearity = _mode_for(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(RNNCellBase):
    _mode = "GRU"


class LSTMCell(RNNCellBase):
    _mode = "LSTM"

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        batch = self._batch(input)
        zeros = batch.new_zeros(batch.size(0), self.hidden_size)
        state = [zeros, zeros] if hx is None else [self._batch(hx[0]), self._batch(hx[1])]
        hidden, cell = self._function(batch, state, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return (hidden.squeeze(0), cell.squeeze(0)) if input.dim() == 1 else (hidden, cell)
