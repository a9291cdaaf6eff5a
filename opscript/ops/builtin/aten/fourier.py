"""Discrete Fourier transforms, whole and short-time. All end in three kernels, as they do in torch."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

from opscript.ops.builtin.aten.products import conjugated
from opscript.ops.core.accumulation import cast
from opscript.ops.core.checks import require_all, require_rank, require_shape
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import Layout
from opscript.ops.core.memory import Order, Shape, Strided
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import meta, proved, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_UNSCALED, _BY_ROOT, _BY_SIZE = range(3)
_Norm = Literal["backward", "ortho", "forward"]
_NUMPY_NORMS: tuple[_Norm, ...] = ("backward", "ortho", "forward")  # by code, for a forward transform


@functools.cache
def _fft(name: str) -> Callable[..., Array]:
    """SciPy's takes several rows at a time in vectors, and so a fifth of the time of NumPy's. It is slow to import."""
    transform: Callable[..., Array] = getattr(importlib.import_module("scipy.fft"), name)
    return transform


def _norm(code: int, forward: bool) -> _Norm:
    return _NUMPY_NORMS[code if forward else _BY_SIZE - code]


def _complex_order(shape: Shape, x: Strided, dims: Sequence[int]) -> Order:
    """The transformed dimensions go innermost. Otherwise the input's order stays."""
    return _transformed_last(tuple(x.strides), tuple(dims))


@functools.lru_cache(maxsize=256)
def _transformed_last(strides: Shape, dims: tuple[int, ...]) -> Order:
    transformed = {dim % len(strides) for dim in dims}
    return tuple(sorted(range(len(strides)), key=lambda dim: (dim in transformed, -strides[dim])))


def _real_order(shape: Shape, x: Strided, dims: Sequence[int]) -> Order:
    return _with_innermost(_complex_order(shape, x, dims), dims[-1])


def _inverse_real_order(shape: Shape, x: Strided, dims: Sequence[int]) -> Order:
    """torch takes the other dimensions first, in a transform of their own."""
    return _with_innermost(_complex_order(shape, x, dims[:-1]), dims[-1])


@functools.lru_cache(maxsize=256)
def _with_innermost(order: Order, last: int) -> Order:
    return tuple(sorted(order, key=lambda dim: dim == last % len(order)))


@kernel(
    "aten::_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor",
    shape=lambda x, *_: meta(x.dtype, x.shape),
    layout=Layout(_complex_order, (0, 1), keeps_contiguous=False),
)
def complex_transform(x: Array, dims: list[int], scaling: int, forward: bool) -> Array:
    return _fft("fftn" if forward else "ifftn")(x, axes=dims, norm=_norm(scaling, forward)) if dims else x.copy()


def _real_transform_rule(x: Tensor, dims: list[int], _: int, onesided: bool) -> TensorType:
    last = wrap_dim(dims[-1], x.ndim)
    return meta(dtypes.to_complex(x.dtype), with_size(x.shape, last, x.shape[last] // 2 + 1) if onesided else x.shape)


@kernel(
    "aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor",
    shape=_real_transform_rule,
    layout=Layout(_real_order, (0, 1), keeps_contiguous=False),
)
def real_transform(x: Array, dims: list[int], scaling: int, onesided: bool) -> Array:
    return _fft("rfftn" if onesided else "fftn")(x, axes=dims, norm=_norm(scaling, True))


@kernel(
    "aten::_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor",
    shape=lambda x, dims, _, size: meta(dtypes.to_real(x.dtype), with_size(x.shape, wrap_dim(dims[-1], x.ndim), size)),
    layout=Layout(_inverse_real_order, (0, 1), keeps_contiguous=False),
)
def inverse_real_transform(x: Array, dims: list[int], scaling: int, size: int) -> Array:
    return _fft("irfftn")(x, [*(x.shape[dim] for dim in dims[:-1]), size], dims, _norm(scaling, False))


def _fitted(x: Tensor, dim: int, size: int) -> Tensor:
    """Cut, or padded with zeros, at the end of a dimension."""
    if proved(size == x.shape[dim]):
        return x
    return aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, size - x.shape[dim]])


def _transform(
    name: str, x: Tensor, sizes: Sequence[int] | None, dims: Sequence[int] | None, norm: str | None
) -> Tensor:
    forward, to_real, from_real = name[0] != "i", name in ("irfft", "hfft"), name in ("rfft", "ihfft")
    require(norm in (None, *_NUMPY_NORMS), "norm must be one of {}, not {!r}", _NUMPY_NORMS, norm)
    scaling = _NUMPY_NORMS.index(_norm(_NUMPY_NORMS.index(norm or "backward"), forward))
    require(dtypes.for_arithmetic(x.dtype) == x.dtype, "{} does not support tensors of dtype {}", name, x.dtype)
    require(not from_real or x.dtype.kind != "c", "{} needs a real tensor, not {}", name, x.dtype)
    if dims is None:
        require(len(sizes or ()) <= x.ndim, "{} sizes are too many for shape {}", sizes, x.shape)
        dims = range(0 if sizes is None else x.ndim - len(sizes), x.ndim)
    require(x.ndim > 0 or not dims, "{} needs a tensor of rank 1 or more", name, error=IndexError)
    dims = [wrap_dim(dim, x.ndim) for dim in dims]
    sizes = [-1] * len(dims) if sizes is None else sizes
    require(len(set(dims)) == len(dims) == len(sizes), "{} needs distinct dimensions, one for each size", name)
    require(bool(dims) or not (to_real or from_real), "{} needs at least one dimension", name)
    x = cast(x, dtypes.to_inexact(x.dtype) if from_real else dtypes.to_complex(x.dtype))
    for dim, size in zip(dims, sizes):
        halved = to_real and dim == dims[-1]
        points = size if size != -1 else 2 * (x.shape[dim] - 1) if halved else x.shape[dim]
        require(points > 0, "{} cannot transform {} points", name, points)
        x = _fitted(x, dim, points // 2 + 1 if halved else points)
    if to_real:
        return aten._fft_c2r(conjugated(x) if forward else x, dims, scaling, points)
    if from_real:
        half = aten._fft_r2c(x, dims, scaling, True)
        return half if forward else conjugated(half)
    return aten._fft_c2c(x, dims, scaling, forward)


def _declare(name: str) -> None:
    @composite(f"aten::fft_{name}(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor", variants=OUT)
    def one(x: Tensor, size: int | None, dim: int, norm: str | None) -> Tensor:
        if size is not None:
            require(size > 0, "{} cannot transform {} points", name, size)
        return _transform(name, x, None if size is None else [size], [dim], norm)

    @composite(
        f"aten::fft_{name}2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor",
        f"aten::fft_{name}n(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor",
        variants=OUT,
    )
    def several(*arguments: Any) -> Tensor:
        return _transform(name, *arguments)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _declare(_name)


def _shift(x: Tensor, dims: list[int] | None, rounding: int) -> Tensor:
    dims = list(range(x.ndim)) if dims is None else dims
    return aten.roll(x, [(x.shape[wrap_dim(dim, x.ndim)] + rounding) // 2 for dim in dims], dims)


@composite("aten::fft_fftshift(Tensor self, int[1]? dim=None) -> Tensor")
def fftshift(x: Tensor, dims: list[int] | None) -> Tensor:
    return _shift(x, dims, 0)


@composite("aten::fft_ifftshift(Tensor self, int[1]? dim=None) -> Tensor")
def ifftshift(x: Tensor, dims: list[int] | None) -> Tensor:
    return _shift(x, dims, 1)


_SAMPLES = (
    "int n, float d=1.0, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
)


def _frequencies(cycles: Tensor, count: int, spacing: float, dtype: DType | None) -> Tensor:
    dtype = dtypes.FLOAT32 if dtype is None else dtype
    require(dtypes.is_inexact(dtype), "frequencies need a floating or complex dtype, not {}", dtype)
    return aten.div(cast(cycles, dtype), count * spacing)


@composite(f"aten::fft_fftfreq({_SAMPLES}) -> Tensor")
def fftfreq(count: int, spacing: float, dtype: DType | None, *_: object) -> Tensor:
    cycles = aten.arange(count)
    return _frequencies(
        aten.where(aten.lt(cycles, (count + 1) // 2), cycles, aten.sub(cycles, count)), count, spacing, dtype
    )


@composite(f"aten::fft_rfftfreq({_SAMPLES}) -> Tensor")
def rfftfreq(count: int, spacing: float, dtype: DType | None, *_: object) -> Tensor:
    return _frequencies(aten.arange(count // 2 + 1), count, spacing, dtype)


def _framing(x: Tensor, size: int, hop: int | None, width: int | None, window: Tensor | None) -> tuple[int, Tensor]:
    """The hop, and the window centred in a frame."""
    hop, width = size // 4 if hop is None else hop, size if width is None else width
    require(hop > 0, "hop_length must be positive, not {}", hop)
    require((width > 0) & (width <= size), "win_length must be from 1 to n_fft={}, not {}", size, width)
    window = aten.ones([width], dtype=dtypes.to_real(x.dtype)) if window is None else window
    require_shape("the window", window, (width,))
    return hop, aten.constant_pad_nd(window, [(size - width) // 2, (size - width + 1) // 2])


_FRAMES = "Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None"
_SPECTRUM = "bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? align_to_window=None"
CENTRED_STFT = f'{_FRAMES}, bool center=True, str pad_mode="reflect", {_SPECTRUM}'


@composite(f"aten::stft({_FRAMES}, {_SPECTRUM}) -> Tensor")
def stft(
    x: Tensor, size: int, hop: int | None, width: int | None, window: Tensor | None, *options: bool | None
) -> Tensor:
    normalized, onesided, return_complex, align_to_window = options
    require_rank("stft", x, 1, 2)
    require(dtypes.is_inexact(x.dtype), "stft needs a floating or complex tensor, not {}", x.dtype)
    require((size > 0) & (size <= x.shape[-1]), "n_fft must be from 1 to {}, not {}", x.shape[-1], size)
    hop, window = _framing(x, size, hop, width, window)
    if align_to_window and width is not None:
        x = aten.constant_pad_nd(x, [(size - width) // 2, (size - width + 1) // 2])
    frames = aten.mul(aten.unfold(x, -1, size, hop), window)
    scaling = _BY_ROOT if normalized else _UNSCALED
    if frames.dtype.kind == "c":
        require(not onesided, "a complex signal or window has no one-sided spectrum")
        spectra = aten._fft_c2c(frames, [-1], scaling, True)
    else:
        require(return_complex is not None, "stft of a real signal needs return_complex=True or False")
        spectra = aten._fft_r2c(frames, [-1], scaling, onesided is None or onesided)
    spectra = aten.transpose(spectra, -1, -2)
    return spectra if return_complex is None or return_complex else aten.view_as_real(spectra)


@composite(f"aten::stft.center({CENTRED_STFT}) -> Tensor")
def centred_stft(
    x: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    center: bool,
    mode: str,
    *options: bool | None,
) -> Tensor:
    require_rank("stft", x, 1, 2)
    if center:
        require(options[-1] is None, "align_to_window goes only with center=False")
        x = aten.select(aten.pad(aten.unsqueeze(x, 0), [size // 2, size // 2], mode), 0, 0)
    return stft(x, size, hop, width, window, *options)


@composite(
    f"aten::istft({_FRAMES}, bool center=True, bool normalized=False, bool? onesided=None, int? length=None,"
    " bool return_complex=False) -> Tensor"
)
def istft(x: Tensor, size: int, hop: int | None, width: int | None, window: Tensor | None, *options: Any) -> Tensor:
    center, normalized, onesided, length, return_complex = options
    require_rank("istft", x, 2, 3)
    require(x.dtype.kind == "c", "istft needs a complex tensor, not {}", x.dtype)
    *batch, bins, count = x.shape
    onesided = bool(bins != size) if onesided is None else onesided
    require(bins == (size // 2 + 1 if onesided else size), "{} frequencies do not fit n_fft={}", bins, size)
    hop, window = _framing(x, size, hop, width, window)
    require(hop <= (size if width is None else width), "hop_length {} is longer than the window", hop)
    scaling = _BY_ROOT if normalized else _BY_SIZE
    if return_complex:
        require(not onesided, "a complex signal has no one-sided spectrum")
        frames = aten._fft_c2c(x, [-2], scaling, False)
    else:
        require(window.dtype.kind != "c", "a complex window needs return_complex=True")
        frames = aten._fft_c2r(aten.slice(x, -2, 0, size // 2 + 1), [-2], scaling, size)
    whole, start, window = size + hop * (count - 1), size // 2 if center else 0, aten.unsqueeze(window, 1)
    length = whole - 2 * start if length is None else length

    def overlap_add(columns: Tensor) -> Tensor:
        total = aten.col2im(columns, [1, whole], [1, size], [1, 1], [0, 0], [1, hop])
        return aten.slice(aten.reshape(total, [*columns.shape[:-2], whole]), -1, start, start + length)

    envelope = overlap_add(aten.expand(aten.mul(window, window), [size, count]))
    require_all(aten.ge(aten.abs(envelope), 1e-11), "the windows leave a gap in the signal")
    return _fitted(aten.div(overlap_add(aten.mul(frames, window)), envelope), len(batch), length)
