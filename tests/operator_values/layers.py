import numpy as np

from operator_values import CUBE, IMAGE, UNIT, VOLUME, A, B, V, W, noise, sigmoid, softmax, standardised

NONE = 0  # the code of a loss's reduction
SPATIAL = {1: CUBE, 2: IMAGE, 3: VOLUME}
CLASSES, SIGNS = np.array([1, 3, 0]), np.array([1.0, -1, 1])
PICKED, GAPS = A[range(3), CLASSES], abs(A - B)
QUARTERS = IMAGE.reshape(1, 2, 2, 2, 2, 2).transpose(0, 1, 2, 4, 3, 5).reshape(1, 2, 2, 2, 4)  # each 2 x 2 block
EIGHTHS = VOLUME.reshape(1, 1, 1, 2, 2, 2, 2, 2)
COLUMNS = QUARTERS.reshape(1, 2, 4, 4).mT.reshape(1, 8, 4)
COSINES = (A * B).sum(1) / np.linalg.norm(A, axis=1) / np.linalg.norm(B, axis=1)
MARGINS = np.maximum(1 - PICKED[:, None] + A, 0).sum(1) - 1
EVALUATED, TRAINED = (A - V) / np.sqrt(UNIT + 1e-5), standardised(A, 0)
SAME_PLACES = np.stack(np.meshgrid(*[np.linspace(-1, 1, 4)] * 2), -1)[None]
RAMP, TWO = np.array([0.0, 3]), np.full((1, 1, 1, 1, 1), 2.0)

# Recurrent layers take one step, from the state B.
W_IH, W_HH = noise(16, 4), noise(16, 4)
GIVEN, RECALLED = np.hsplit(A @ W_IH.T, 4), np.hsplit(B @ W_HH.T, 4)
GATES = np.add(GIVEN, RECALLED)
CELL = sigmoid(GATES[1]) * A + sigmoid(GATES[0]) * np.tanh(GATES[2])
GRU = sigmoid(GATES[1]) * B + sigmoid(-GATES[1]) * np.tanh(GIVEN[2] + sigmoid(GATES[0]) * RECALLED[2])
STEPS = {"gru": (12, GRU), "rnn_relu": (4, np.maximum(GATES[0], 0)), "rnn_tanh": (4, np.tanh(GATES[0]))}

# Attention has one head, and projections that change nothing.
EYE, ZEROS, ONES = np.eye(4), np.zeros(4), np.ones(4)
PROJECTIONS = np.vstack([EYE] * 3), np.zeros(12), EYE, ZEROS
ATTENDED = softmax(CUBE @ CUBE.mT / 2) @ CUBE
MIXED = standardised(CUBE + ATTENDED, 2)


def doubled(count):
    x = SPATIAL[count]
    for axis in range(2, x.ndim):
        x = x.repeat(2, axis)
    return (SPATIAL[count], x.shape[2:]), x


def ramp(count):
    leading = [1] * (count + 1)
    return (RAMP.reshape(*leading, 2), [*leading[2:], 4], True), np.arange(4.0).reshape(*leading, 4)


ROWS = [
    *((f"upsample_nearest{count}d _upsample_nearest_exact{count}d", *doubled(count)) for count in SPATIAL),
    ("__interpolate", (IMAGE, [8, 8]), doubled(2)[1]),
    ("upsample_linear1d", *ramp(1)),
    ("upsample_trilinear3d", *ramp(3)),
    (
        "upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa _upsample_lanczos2d_aa",
        (IMAGE[..., :2, :2], [1, 1], False),
        QUARTERS[:, :, :1, :1].mean(4),
    ),
    ("adaptive_avg_pool2d _adaptive_avg_pool2d", (IMAGE, [2, 2]), QUARTERS.mean(4)),
    ("adaptive_avg_pool3d _adaptive_avg_pool3d", (VOLUME, [1, 2, 2]), EIGHTHS.mean((3, 5, 7))),
    ("avg_pool3d", (VOLUME, [2, 2, 2]), EIGHTHS.mean((3, 5, 7))),
    ("max_pool1d_with_indices", (CUBE, [4]), (CUBE.max(2, keepdims=True), CUBE.argmax(2, keepdims=True))),
    ("adaptive_max_pool1d", (CUBE, [1]), (CUBE.max(2, keepdims=True),)),
    ("max_pool3d", (VOLUME, [2, 2, 2]), EIGHTHS.max((3, 5, 7))),
    ("pixel_unshuffle", (IMAGE, 2), COLUMNS.reshape(1, 8, 2, 2)),
    ("convolution", (CUBE, A[None], None, [1], [0], [1], False, [0], 1), np.tensordot(CUBE, A)[:, None, None]),
    ("max_pool2d_with_indices adaptive_max_pool2d", (IMAGE, [2, 2]), (QUARTERS.max(4),)),
    ("max_pool3d_with_indices", (VOLUME, [2, 2, 2]), (EIGHTHS.max((3, 5, 7)),)),
    ("fractional_max_pool2d", (IMAGE, [2, 2], [2, 2], np.zeros((1, 2, 2))), (QUARTERS.max(4),)),
    ("fractional_max_pool3d", (VOLUME, [1, 2, 2], [1, 2, 2], np.zeros((1, 1, 3))), (EIGHTHS[:, :, :, 1].max((4, 6)),)),
    ("max_unpool2d", (TWO[0], np.ones((1,) * 4, int), [1, 2]), [[[[0.0, 2]]]]),
    ("max_unpool3d", (TWO, np.ones((1,) * 5, int), [1, 1, 2], [1] * 3, [0] * 3), [[[[[0.0, 2]]]]]),
    ("im2col", (IMAGE, [2, 2], [1, 1], [0, 0], [2, 2]), COLUMNS),
    ("col2im", (COLUMNS, [4, 4], [2, 2], [1, 1], [0, 0], [2, 2]), IMAGE),
    ("conv3d", (VOLUME, np.ones((1, 1, 2, 2, 2)), None, 2), EIGHTHS.sum((3, 5, 7))),
    ("conv_transpose3d", (VOLUME, np.ones((1, 1, 2, 2, 2)), None, 2), doubled(3)[1]),
    ("conv_transpose1d", (V[None], W[None, None]), [np.convolve(V, W)]),
    ("conv_tbc", (CUBE, B.T[None], V[:3]), CUBE @ B.T + V[:3]),
    ("_convolution_mode", (CUBE, A[None], None, [1], "valid", [1], 1), np.tensordot(CUBE, A)[:, None, None]),
    (
        "_convolution",
        (CUBE, A[None], None, [1], [0], [1], False, [0], 1, False, False, True, True),
        np.tensordot(CUBE, A)[:, None, None],
    ),
    ("affine_grid_generator", (np.eye(2, 3)[None], [1, 2, 4, 4], True), SAME_PLACES),
    ("grid_sampler grid_sampler_2d", (IMAGE, -SAME_PLACES, 0, 1, True), IMAGE[..., ::-1, ::-1]),
    (
        "grid_sampler_3d",
        (EIGHTHS[:, :, 0, :, 0, :, 0], np.zeros((1, 1, 1, 1, 3)), 0, 0, True),
        TWO / 2 * VOLUME[..., :2, :2].mean(),
    ),
    ("_embedding_bag _embedding_bag_forward_only", (A, np.array([0, 2, 1]), np.array([0, 2])), ([A[0] + A[2], A[1]],)),
    ("native_layer_norm", (A, [4], V, W, 1e-5), (standardised(A, 1) * V + W, A.mean(1, keepdims=True))),
    ("native_group_norm", (CUBE, None, None, 2, 3, 4, 1, 1e-5), (standardised(CUBE, (1, 2)),)),
    ("rms_norm", (A, [4], V), A / np.sqrt((A * A).mean(1, keepdims=True)) * V),
    ("_fused_rms_norm", (A, [4], None, 0.0), (A / np.sqrt((A * A).mean(1, keepdims=True)),)),
    ("native_batch_norm _native_batch_norm_legit", (A, None, None, V, UNIT, True, 0.1, 1e-5), (TRAINED, A.mean(0))),
    (
        "_native_batch_norm_legit_functional",
        (A, None, None, V, UNIT, True, 1.0, 1e-5),
        (TRAINED, A.mean(0), (A.var(0) + 1e-5) ** -0.5, A.mean(0), A.var(0, ddof=1)),
    ),
    ("_native_batch_norm_legit_no_training _batch_norm_no_update", (A, None, None, V, UNIT, 0.1, 1e-5), (EVALUATED,)),
    *((f"{name}_cell", (A, B, W_IH[:rows], W_HH[:rows]), new) for name, (rows, new) in STEPS.items()),
    *(
        (name, (A[None], B[None], [W_IH[:rows], W_HH[:rows]], False, 1, 0.0, False, False, False), ([new], [new]))
        for name, (rows, new) in STEPS.items()
    ),
    ("lstm_cell", (A, [B, A], W_IH, W_HH), (sigmoid(GATES[3]) * np.tanh(CELL), CELL)),
    ("_scaled_dot_product_flash_attention_for_cpu", (CUBE[None],) * 3, (ATTENDED[None],)),
    ("_native_multi_head_attention", (CUBE, CUBE, CUBE, 4, 1, *PROJECTIONS), (ATTENDED,)),
    (
        "_transformer_encoder_layer_fwd",
        (CUBE, 4, 1, *PROJECTIONS, False, False, 1e-5, ONES, ZEROS, ONES, ZEROS, EYE, ZEROS, EYE, ZEROS),
        standardised(MIXED + np.maximum(MIXED, 0), 2),
    ),
    ("l1_loss", (A, B), GAPS.mean()),
    ("huber_loss smooth_l1_loss", (A, B, NONE), np.where(GAPS < 1, GAPS**2 / 2, GAPS - 0.5)),
    ("binary_cross_entropy", (UNIT, ONES, V, NONE), -V * np.log(UNIT)),
    ("binary_cross_entropy_with_logits", (V, UNIT), (np.log1p(np.exp(V)) - UNIT * V).mean()),
    ("kl_div", (V, UNIT, NONE), UNIT * (np.log(UNIT) - V)),
    ("poisson_nll_loss", (V, UNIT, True, False, 0.0, NONE), np.exp(V) - UNIT * V),
    ("soft_margin_loss", (PICKED, SIGNS, NONE), np.log1p(np.exp(-SIGNS * PICKED))),
    ("hinge_embedding_loss", (PICKED, SIGNS, 1.0, NONE), np.where(SIGNS > 0, PICKED, np.maximum(1 - PICKED, 0))),
    ("cosine_embedding_loss", (A, B, SIGNS, -1.0, NONE), 1 - SIGNS * COSINES),
    ("margin_ranking_loss", (V[:3], W[:3], SIGNS, 1.0, NONE), np.maximum(1 - SIGNS * (V - W)[:3], 0)),
    ("triplet_margin_loss", (A, B, A, 1.0, 1.0, 0.0, False, NONE), GAPS.sum(1) + 1),
    ("multi_margin_loss", (A, CLASSES), MARGINS.mean() / 4),
    ("multilabel_margin_loss", (A, np.column_stack([CLASSES, np.full((3, 3), -1)]), NONE), MARGINS / 4),
    ("cross_entropy_loss", (A, CLASSES), (np.log(np.exp(A).sum(1)) - PICKED).mean()),
    ("nll_loss_nd", (A, CLASSES), -PICKED.mean()),
    ("nll_loss_forward", (A, CLASSES, None, 1, -100), (-PICKED.mean(), 3.0)),
    ("nll_loss2d", (A[..., None, None], CLASSES[:, None, None]), -PICKED.mean()),
    ("nll_loss2d_forward", (A[..., None, None], CLASSES[:, None, None], None, 1, -100), (-PICKED.mean(), 3.0)),
]
