"""A call of each composite that has a second body in NumPy, for the test that they agree and for their benchmark."""

import numpy as np

from opscript.ops.core.layouts import follow
from opscript.ops.core.overloads import caller_of
from opscript.ops.core.registry import get_overloads

# Arguments, and the operators that take them.
CALLS = {
    "x,": """all any max min mean sum detach empty_like zeros_like ones_like numpy_T t ravel real resolve_conj squeeze
        flatten tril triu diag_embed zero_ tensor::bfloat16 tensor::bool tensor::byte tensor::cdouble tensor::cfloat
        tensor::char tensor::double tensor::float tensor::half tensor::int tensor::long tensor::short""",
    "x[:1, :1],": "ScalarImplicit _local_scalar_dense squeeze",
    "x, None": "amax amin",
    "x, 1": """all any softmax log_softmax special_softmax special_log_softmax squeeze roll tril triu fill_ full_like
        repeat_interleave isin""",
    "x, [1]": "all any mean logsumexp special_logsumexp std.dim var.dim std_mean.dim var_mean.dim",
    "x, [0]": "std.correction var.correction std_mean.correction var_mean.correction",
    "x, 2, [1]": "linalg_vector_norm",
    "x, 0, 1": "transpose swapaxes swapdims",
    "x, 1, 1, 2": "narrow",
    "x, 1, [2, 3]": "unflatten",
    "x, [2, 6, 6]": "broadcast_to",
    "x, [2, 3]": "repeat new_zeros new_ones",
    "x, [2, 3], 4": "new_full",
    "x, y": "mm linear expand_as reshape_as view_as type_as isin",
    "x, y, y[0]": "linear",
    "x, i": "to type_as embedding getitem",
    "x, np.dtype('float64')": "to",
    "x, (1, slice(2, None))": "getitem",
    "x, (i[0], i[1])": "getitem",
    "x, (1, slice(2, None)), 3.0": "setitem",
    "x, i[0, :1], y[0]": "setitem",
    "x, y[0]": "mv diagonal_scatter",
    "x[0], y[0]": "dot",
    "image[0], image[1]": "bmm",
    "[x, y], 1": "concat concatenate",
    "5,": "arange eye",
    "2, 5": "eye",
    "[2, 3],": "zeros ones",
    "1.0, x": "isin",
    "x.repeat(50, 0), y": "isin",
    "np.sort(x[0]), y": "searchsorted",
    "np.sort(x), y": "searchsorted",
    "np.sort(x[0]), 0.5": "searchsorted",
    "i, 7": "one_hot",
    "x, i[0]": "nll_loss nll_loss_nd",
    "image, i[None].repeat(2, 0) % 3": "nll_loss2d",
    "x, i.ravel(), np.array([0, 4, 4, 9])": "embedding_bag",
    "x, i.ravel(), np.array([0, 4]), False, 1, False, None, False, None": "embedding_bag",
    "x, [6], y[0], y[1]": "layer_norm",
    "image.reshape(2, 6, 18), 2, y[0], y[1]": "group_norm",
    "image.reshape(2, 6, 18), x[0], x[1], y[0], y[1] ** 2, False, 0.1, 1e-5, False": "batch_norm",
    "x, [2]": "avg_pool1d max_pool1d",
    "image, [2]": "avg_pool2d max_pool2d avg_pool3d max_pool3d",
    "image, [3], [2], [1], True, False": "avg_pool2d avg_pool3d",
    "image, [3], [2], [1], [2], True": "max_pool2d",
    "x, [4]": "adaptive_avg_pool1d",
    "image, [4, 3]": "adaptive_avg_pool2d",
    "image, [2, 5, 1]": "adaptive_avg_pool3d",
    "x, [2, -1]": "reflection_pad1d replication_pad1d",
    "image, [2, 1, 0, 3]": "reflection_pad2d replication_pad2d",
    "image, [2, 1, 0, 3, 1, 1]": "reflection_pad3d replication_pad3d",
    "image.reshape(2, 12, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]": "col2im",
    "x, 1, i[0], 2.0": "index_fill index_fill_",
    "x, 1, i[0], y[0, 0, ...]": "index_fill index_fill_",
    "x, y > 0, y": "masked_scatter",
    "x, 1, i, y, 'sum'": "scatter_reduce scatter_reduce_",
    "x, y[0], 0, 2": "select_scatter",
    "x, y[:2], 0, 1, 3": "slice_scatter",
    "x, y, y, x": "rnn_tanh_cell rnn_relu_cell",
    "x, y, gates(3), gates(3)": "gru_cell",
    "x, [y, y], gates(4), gates(4)": "lstm_cell",
    "image[0], y[None], [y, x], False, 1, 0.0, False, False, False": "rnn_tanh rnn_relu",
    "image[0], y[None], [gates(3)] * 2, False, 1, 0.0, False, False, False": "gru",
    "image[0], [y[None, :3]] * 2, [gates(4)] * 2, False, 1, 0.0, False, False, True": "lstm",
    "x, np.array([3, 2, 1]), y[None, :3], [y, x], False, 1, 0.0, False, False": "rnn_tanh rnn_relu",
    "x, np.array([3, 2, 1]), y[None, :3], [gates(3)] * 2, False, 1, 0.0, False, False": "gru",
    "x, np.array([3, 2, 1]), [y[None, :3]] * 2, [gates(4)] * 2, False, 1, 0.0, False, False": "lstm",
}
CASES = [(name, arguments) for arguments, names in CALLS.items() for name in names.split()]


def operands(arguments, order="C"):
    random = np.random.default_rng(0)

    def noise(*shape):
        return random.standard_normal(shape, np.float32).copy(order)

    scope = {"x": noise(6, 6), "y": noise(6, 6), "image": noise(2, 3, 6, 6), "gates": lambda count: noise(6 * count, 6)}
    return eval(arguments, {"np": np, "i": random.integers(6, size=(6, 6)).copy(order), **scope})


def bodies(name, values):
    """The operator, and functions of the values that run its fast body and its plain one."""
    operator, plan = get_overloads(name if "::" in name else f"aten::{name}").match_values(values, ())

    def plain(*arguments):
        return follow(operator.layout, operator.decomposition(*arguments), arguments)

    return operator, caller_of(plan, len(values), operator.kernel), caller_of(plan, len(values), plain)
