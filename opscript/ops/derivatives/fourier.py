"""The derivatives of Fourier transforms. A transform's adjoint is its inverse, under the same scale."""

from __future__ import annotations

from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.derivatives.rules import Gradients, derivative

derivative("_fft_c2c")(lambda g, _, x, dims, scale, forward: [aten._fft_c2c(g, dims, scale, not forward)])


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    return aten.constant_pad_nd(x, [*[0, 0] * (x.ndim - 1 - dim), 0, size - x.shape[dim]])


@derivative("_fft_r2c")
def _real_to_complex(g: Tensor, _: Tensor, x: Tensor, dims: list[int], scale: int, onesided: bool) -> Gradients:
    last = wrap_dim(dims[-1], x.ndim)
    return [aten._fft_c2c(_resized(g, last, x.shape[last]), dims, scale, False)]


@derivative("_fft_c2r")
def _complex_to_real(g: Tensor, _: Tensor, x: Tensor, dims: list[int], scale: int, size: int) -> Gradients:
    """A frequency whose mirror image is left out stands for both."""
    last, half = wrap_dim(dims[-1], x.ndim), aten._fft_r2c(g, dims, scale, True)
    frequencies = aten.view(aten.arange(half.shape[last]), with_size([1] * x.ndim, last, half.shape[last]))
    is_doubled = aten.bitwise_and(aten.gt(frequencies, 0), aten.lt(aten.mul(frequencies, 2), size))
    return [_resized(aten.mul(half, aten.add(cast(is_doubled, g.dtype), 1)), last, x.shape[last])]
