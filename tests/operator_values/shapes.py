import numpy as np

from operator_values import CUBE, IMAGE, INTS, SMALL, VOLUME, A, B, V, W, Z

ONE, ROWS_02, REPEATS = np.array([2.5]), np.array([2, 0]), np.array([3, 3, 1, 3])
PAIRS = np.stack([V, W], -1)
F32 = {"dtype": np.dtype("f4")}


def changed(x, where, value):
    x = x.copy()
    x[where] = value
    return x


def padded(x, count, mode):
    return np.pad(x, [(0, 0)] * (x.ndim - count) + [(1, 1)] * count, mode)


ROWS = [
    ("Complex", (Z[:1],), Z[0]),
    ("FloatImplicit ScalarImplicit _local_scalar_dense", (ONE.reshape(()),), 2.5),
    ("Int IntImplicit", (np.array(7),), 7),
    ("_shape_as_tensor sym_size", (A,), [3, 4]),
    ("sym_stride", (A.T,), [1, 4]),
    ("sym_numel", (A,), 12),
    ("sym_storage_offset", (np.zeros(5)[2:],), 2),
    ("sym_is_contiguous is_complex is_conj is_neg", (A.T,), False),
    ("is_signed is_nonzero", (ONE,), True),
    ("is_same_size allclose", (A, A + 1e-10), True),
    ("equal", (A, A + 1e-10), False),
    ("can_cast", (A.dtype, INTS.dtype), False),
    ("promote_types", (np.dtype("u1"), np.dtype("i1")), np.dtype("i2")),
    ("element_size", (Z,), 16),
    ("get_device", (A,), -1),
    ("_dim_arange", (A, 1), [0, 1, 2, 3]),
    ("_assert_async", (ONE,), None),
    ("scalar_tensor", (2, F32), 2.0),
    ("_to_copy", (INTS, F32), INTS * 1.0),
    ("_reversed", (A, [1]), A[:, ::-1]),
    ("alias detach lift_fresh resolve_conj resolve_neg alias_copy detach_copy lift_fresh_copy", (Z,), Z),
    ("requires_grad_", (A, False), A),
    ("_reshape_alias as_strided_copy", (A, [4, 3], [3, 1]), A.reshape(4, 3)),
    ("_unsafe_view view_copy", (A, [2, 6]), A.reshape(2, 6)),
    ("reshape_as view_as", (A, B.T), A.reshape(4, 3)),
    ("atleast_1d", (np.array(3),), [3]),
    ("atleast_2d", (V,), V[None]),
    ("atleast_3d", (V,), V[None, :, None]),
    ("broadcast_tensors", ([V, A],), [np.broadcast_to(V, A.shape), A]),
    ("expand_as", (V, A), np.broadcast_to(V, A.shape)),
    ("expand_copy", (V, [3, 4]), np.broadcast_to(V, A.shape)),
    ("mH matrix_H adjoint", (A + 1j * B,), (A - 1j * B).T),
    ("numpy_T t_copy", (A,), A.T),
    ("moveaxis", (CUBE, 0, 2), np.moveaxis(CUBE, 0, 2)),
    ("permute_copy", (CUBE, [1, 2, 0]), np.moveaxis(CUBE, 0, 2)),
    ("swapaxes swapdims transpose_copy", (CUBE, 0, 2), CUBE.T),
    ("sum_to_size", (CUBE, [3, 1]), CUBE.sum((0, 2))[:, None]),
    ("as_strided_scatter", (V, W[:2], [2], [2]), changed(V, [0, 2], W[:2])),
    ("diagonal_copy linalg_diagonal", (A,), A.diagonal()),
    ("narrow_copy", (A, 1, 1, 2), A[:, 1:3]),
    ("slice_copy", (A, 1, 1, 3), A[:, 1:3]),
    ("select_copy", (A, 1, 2), A[:, 2]),
    ("squeeze_copy", (IMAGE,), IMAGE[0]),
    ("unsqueeze_copy", (A, 1), A[:, None]),
    ("unbind_copy", (A,), list(A)),
    ("unfold_copy", (V, 0, 3, 1), [V[:3], V[1:]]),
    ("view_as_complex view_as_complex_copy", (PAIRS,), Z),
    ("view_as_real view_as_real_copy", (Z,), PAIRS),
    ("split_copy unsafe_split unsafe_chunk vsplit", (A.T, 2), np.split(A.T, 2)),
    ("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes", (A, [2, 2], 1), np.hsplit(A, 2)),
    ("hsplit", (A, 2), np.hsplit(A, 2)),
    ("dsplit", (CUBE, 2), np.dsplit(CUBE, 2)),
    ("column_stack", ([V, W],), PAIRS),
    ("concat hstack", ([V, W],), [*V, *W]),
    ("dstack", ([A, B],), np.dstack([A, B])),
    ("row_stack", ([A, V],), np.vstack([A, V])),
    ("cartesian_prod", ([ROWS_02, ROWS_02],), [[2, 2], [2, 0], [0, 2], [0, 0]]),
    ("fliplr", (A,), A[:, ::-1]),
    ("flipud", (A,), A[::-1]),
    ("diag_embed diagflat", (V,), np.diag(V)),
    ("tril_indices", (3, 4), np.stack(np.tril_indices(3, 0, 4))),
    ("triu_indices", (3, 4), np.stack(np.triu_indices(3, 0, 4))),
    ("channel_shuffle native_channel_shuffle", (CUBE.mT, 2), CUBE.mT[:, [0, 2, 1, 3]]),
    ("_pad_circular", (CUBE, [1, 1]), padded(CUBE, 1, "wrap")),
    *(
        (f"{name}_pad{count}d", (x, [1, 1] * count), padded(x, count, mode))
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for count, x in enumerate((CUBE, IMAGE, VOLUME), 1)
    ),
    ("getitem", (CUBE, (1, slice(None), -1)), CUBE[1, :, -1]),
    ("_unsafe_index", (A, [None, ROWS_02]), A[:, ROWS_02]),
    ("_index_put_impl", (A, [ROWS_02], V), changed(A, ROWS_02, V)),
    ("index_copy", (A, 0, ROWS_02, B[:2]), changed(A, ROWS_02, B[:2])),
    ("index_reduce", (A, 0, ROWS_02, B[:2], "prod"), changed(A, ROWS_02, A[ROWS_02] * B[:2])),
    ("nonzero_numpy", (SMALL,), [[0, 1, 3]]),
    ("nonzero_static", (SMALL, {"size": 4}), [[0], [1], [3], [-1]]),
    ("_unique", (REPEATS, True, True), ([1, 3], [1, 1, 0, 1])),
    ("_unique2", (REPEATS, True, True, True), ([1, 3], [1, 1, 0, 1], [1, 3])),
    ("unique_dim", (REPEATS, 0, True, True, True), ([1, 3], [1, 1, 0, 1], [1, 3])),
    ("unique_dim_consecutive", (REPEATS, 0, True, True), ([3, 1, 3], [0, 0, 1, 2], [2, 1, 1])),
    ("msort", (A,), np.sort(A, 0)),
    ("pad_sequence", ([V, W[:3]], True), [V, [*W[:3], 0]]),
    ("_pack_padded_sequence", (A[:2], np.array([2, 1]), True), (A[[0, 1, 0], [0, 0, 1]], [2, 1])),
    ("_pad_packed_sequence", (V[:3], np.array([2, 1]), True, 0, 2), ([[V[0], V[2]], [V[1], 0]], [2, 1])),
]
