"""Recurrent layers whose products are dynamically quantized."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opscript.ops.builtin.aten import recurrent
from opscript.ops.builtin.quantized.packing import CELL, WEIGHTS, Packed
from opscript.ops.builtin.quantized.products import dynamic_linear
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.types import Array
from opscript.types.dtypes import FLOAT32, DType

Cell = tuple[Packed, Packed, bool]


class _Matrix(NamedTuple):
    """It passes for the float weights that it stands for, until it is multiplied. It holds its own bias."""

    packed: Packed
    reduce_range: bool
    dtype: DType = FLOAT32
    ndim: int = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed[0].shape


class _Operators:
    def __getattr__(self, name: str) -> object:
        return aten[name]

    def linear(self, x: Tensor, weight: _Matrix, _: None) -> Tensor:
        return dynamic_linear(x, weight.packed, weight.reduce_range)


def _matrices(cells: Sequence[Cell]) -> list[_Matrix]:
    return [_Matrix(packed, cell[2]) for cell in cells for packed in cell[:2]]


def _declare(cell: recurrent.Cell) -> None:
    hx, results = ("Tensor[] hx", "Tensor, Tensor") if cell.name == "lstm" else ("Tensor hx", "Tensor")
    options = f"{hx}, {CELL}[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional"
    unused = ", *, int? dtype=None, bool use_dynamic=False" * (cell.name == "lstm")

    @composite(
        f"quantized::quantized_{cell.name}_cell_dynamic(Tensor input, {hx}, {WEIGHTS} w_ih, {WEIGHTS} w_hh, "
        f"Tensor? b_ih, Tensor? b_hh) -> ({results})"
    )
    def one_step(x: Tensor, state: Tensor | list[Tensor], w_ih: Packed, w_hh: Packed, *_: object) -> object:
        matrices: list[Any] = _matrices([(w_ih, w_hh, True)])
        return recurrent.run_cell(_Operators(), cell, x, state, *matrices)

    if cell.name not in ("lstm", "gru"):
        return

    @composite(
        f"quantized_aten::quantized_{cell.name}.input(Tensor input, {options}, bool batch_first{unused})"
        f" -> (Tensor, {results})"
    )
    def padded(x: Tensor, state: object, cells: list[Cell], _: bool, *rest: object) -> tuple[Tensor, ...]:
        return recurrent.run_padded(_Operators(), cell, x, state, _matrices(cells), False, *rest[:5])

    @kernel(
        f"quantized_aten::quantized_{cell.name}.data(Tensor data, Tensor batch_sizes, {options}{unused})"
        f" -> (Tensor, {results})",
        shape=None,
    )
    def packed(data: Array, sizes: Array, state: object, cells: list[Cell], _: bool, *rest: object) -> object:
        return recurrent.run_packed(_Operators(), cell, data, sizes, state, _matrices(cells), False, *rest[:4])


for _cell in recurrent.CELLS:
    _declare(_cell)
