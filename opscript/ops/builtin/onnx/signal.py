"""Fourier transforms. ONNX holds a complex number as a last axis of size 2, and a real one as one of size 1."""

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import item, positions
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import greatest, require
from opscript.types.dtypes import FLOAT64, DType

_DFT = "bool inverse=False, bool onesided=False"


@onnx_op(f"DFT(Tensor input, Tensor? dft_length=None, Tensor? axis=None, *, {_DFT}) -> Tensor")
def dft(x: Tensor, length: Tensor | None, axis: Tensor | None, inverse: bool, onesided: bool) -> Tensor:
    return dft_by_attribute(x, length, item(axis, -2), inverse, onesided)


@onnx_op(f"DFT.until19(Tensor input, Tensor? dft_length=None, *, int axis=1, {_DFT}) -> Tensor")
def dft_by_attribute(x: Tensor, length: Tensor | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    axis, parts = wrap_dim(axis, x.ndim), int(x.shape[-1])
    require(parts in (1, 2) and axis < x.ndim - 1, "a signal's last axis holds its real and imaginary parts")
    components = aten.unbind(cast(x, FLOAT64), -1)  # ONNX holds even the empty bins to 1e-7
    signal = aten.complex(*components) if parts == 2 else components[0]
    if inverse and onesided:
        return cast(aten.unsqueeze(aten.fft_irfft(signal, item(length), axis), -1), x.dtype)
    transform = aten.fft_ifft if inverse else aten.fft_rfft if onesided else aten.fft_fft
    spectrum = transform(signal, item(length), axis)
    return cast(aten.stack([aten.real(spectrum), aten.imag(spectrum)], -1), x.dtype)


@onnx_op(
    "STFT(Tensor signal, Tensor frame_step, Tensor? window=None, Tensor? frame_length=None, *, bool onesided=True)"
    " -> Tensor"
)
def stft(x: Tensor, step: Tensor, window: Tensor | None, length: Tensor | None, onesided: bool) -> Tensor:
    x = aten.unsqueeze(x, 2) if x.ndim == 2 else x  # as torch exports a real signal
    frames = aten.unfold(x, 1, item(length, x.shape[1] if window is None else window.size), item(step))
    # Rounded products can cancel exactly in a silent frame, where a model that takes a phase would divide 0 by 0.
    frames = frames if window is None else aten.mul(frames, cast(window, FLOAT64))
    return cast(dft_by_attribute(aten.transpose(frames, 2, 3), None, 2, False, onesided), x.dtype)


@onnx_op(
    "MelWeightMatrix(Tensor num_mel_bins, Tensor dft_length, Tensor sample_rate, Tensor lower_edge_hertz, "
    "Tensor upper_edge_hertz, *, ScalarType output_datatype=float) -> Tensor"
)
def mel_weights(
    band_count: Tensor, dft_length: Tensor, rate: Tensor, lower: Tensor, upper: Tensor, dtype: DType
) -> Tensor:
    bands, length = greatest(item(band_count), 0), greatest(item(dft_length), 0)
    low, high = (aten.log1p(aten.div(cast(edge, FLOAT64), 700)) for edge in (lower, upper))
    pitches = aten.add(aten.mul(positions(bands + 2, FLOAT64), aten.div(aten.sub(high, low), bands + 2)), low)
    corners = aten.floor(aten.div(aten.mul(aten.expm1(pitches), 700 * (length + 1)), item(rate)))
    left, peak, right = aten.unbind(aten.unfold(corners, 0, 3, 1), 1)
    bins = aten.unsqueeze(positions(length // 2 + 1, FLOAT64), 1)
    edge = aten.where(aten.lt(bins, peak), left, right)
    slope = aten.relu(aten.div(aten.sub(bins, edge), aten.sub(peak, edge)))
    inside = aten.logical_and(aten.gt(bins, left), aten.lt(bins, right))
    return cast(aten.where(aten.eq(bins, peak), 1, aten.where(inside, slope, 0)), dtype)
