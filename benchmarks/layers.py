"""Time eager layers and linear algebra beside eager torch, on small and on large tensors. Both run on one thread."""

from typing import Any

from operators import compare, np, opscript, torch  # it limits the threads before they load

SIZES = {"small": (1, 4, 8), "large": (8, 64, 56)}  # batch, channels, side

# x is a batch of images, s of sequences, m is a square matrix and v a vector with an item for each channel.
CALLS = """
F.linear(s, w, v); T.addmm(m[0], m, m); T.bmm(s, s.mT); T.einsum("bij,bkj->bik", s, s); T.cdist(s, s)
F.conv2d(x, k, v, padding=1); F.conv2d(x, k, stride=2); F.conv2d(x, w[..., None, None]); F.conv1d(s.mT, k[..., 0])
F.conv2d(x, k[:, :1], padding=1, groups=len(k)); F.conv2d(x[..., :7, :7], k, padding=1)
F.conv_transpose2d(x, k, stride=2)
F.max_pool2d(x, 3, 2, 1); F.max_pool2d(x, 2, return_indices=True); F.avg_pool2d(x, 2); F.adaptive_avg_pool2d(x, 1)
F.adaptive_avg_pool2d(x, 5); F.adaptive_max_pool2d(x, 1); F.pad(x, (1, 1, 1, 1), "reflect"); F.unfold(x, 3)
F.interpolate(x, scale_factor=2); F.interpolate(x, scale_factor=2, mode="bilinear")
F.grid_sample(x, grid, align_corners=True)
F.batch_norm(x, v, v, v, v); F.layer_norm(s, v.shape, v, v); F.group_norm(x, 2, v, v); F.rms_norm(s, v.shape, v)
F.scaled_dot_product_attention(x, x, x); F.scaled_dot_product_attention(x, x, x, is_causal=True)
T.lstm(s, (h, h), [g, g], False, 1, 0.0, False, False, True); T.lstm_cell(h[0], (h[0], h[0]), g, g)
F.cross_entropy(m, i); F.mse_loss(x, x); F.embedding_bag(i, m, i[::4])
T.linalg.solve(m, m); T.linalg.lu_factor(m); T.linalg.solve_triangular(m, m, upper=True); T.linalg.qr(m)
T.linalg.svd(m); T.linalg.eigh(m); T.linalg.det(m); T.fft.rfft(m); T.fft.fft2(x)
"""


def scope(library: Any, batch: int, channels: int, side: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    shapes = {
        "x": (batch, channels, side, side),
        "k": (channels, channels, 3, 3),
        "s": (batch, 4 * side, channels),
        "w": (channels, channels),
        "g": (4 * channels, channels),
        "h": (1, batch, channels),
        "m": (4 * channels, 4 * channels),
        "grid": (batch, side, side, 2),
    }
    arrays = {name: random.standard_normal(shape, "float32") / 4 for name, shape in shapes.items()}
    arrays |= {"v": random.random(channels, "float32") + 1, "i": np.arange(4 * channels)}
    arrays["m"] += 8 * np.eye(4 * channels, dtype="float32")
    return {"T": library, "F": library.nn.functional} | {name: library.from_numpy(a) for name, a in arrays.items()}


if __name__ == "__main__":
    compare(CALLS, {size: [scope(each, *at) for each in (opscript, torch)] for size, at in SIZES.items()}, __doc__)
