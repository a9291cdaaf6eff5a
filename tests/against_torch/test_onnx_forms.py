"""The forms that operators had in opsets 9 to 17, which the standard's own tests no longer cover."""

import io

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import opscript

onnxruntime.set_default_logger_severity(4)
RANDOM = np.random.default_rng(0)


class Given:
    """An input of the graph. A bare array is an initializer."""

    def __init__(self, array):
        self.array = np.asarray(array)


def x(*shape, dtype=np.float32):
    if np.dtype(dtype).kind in "iu":
        return Given(RANDOM.integers(max(np.iinfo(dtype).min, -128), 127, shape).astype(dtype))
    return Given(RANDOM.normal(size=shape).astype(dtype))


def w(*shape, dtype=np.float32):
    return x(*shape, dtype=dtype).array


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case(name, opsets, *inputs, outputs=1, **attributes):
    return [pytest.param(name, opset, inputs, outputs, attributes, id=f"{name}-{opset}") for opset in opsets]


def softmax_cases():
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield case(name, [9, 11, 13], x(2, 3, 4))
        yield case(name, [11, 13], x(2, 3, 4), axis=-3)


def reduction_cases():
    for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
        yield case(f"Reduce{name}", [9, 13], x(2, 3, 4))
        yield case(f"Reduce{name}", [11], x(2, 3, 4), axes=[-1, 0], keepdims=0)
    for name in ("Sum", "Mean", "Max", "L1"):
        yield case(f"Reduce{name}", [11], x(3, 4, dtype=np.int32), axes=[1])
    yield case("ReduceSum", [13], x(2, 3, 4), ints(1))
    yield case("ReduceSum", [13], x(2, 3), noop_with_empty_axes=1)
    yield case("ArgMax", [9, 11], x(2, 3, 4), axis=1, keepdims=0)
    yield case("ArgMin", [12], Given(floats(1, 0, 0, 2)), select_last_index=1)
    yield case("TopK", [9], x(3, 5), outputs=2, k=2)
    yield case("TopK", [10, 11], Given(floats(1, 2, 2, 0, 2)), ints(2), outputs=2)
    yield case("CumSum", [11, 14], x(3, 4), np.array(0), exclusive=1, reverse=1)


def shaping_cases():
    yield case("Squeeze", [9, 11], x(1, 3, 1), axes=[2])
    yield case("Squeeze", [13], x(1, 3, 1), ints(-3))
    yield case("Squeeze", [9, 13], x(1, 3, 1))
    yield case("Unsqueeze", [9, 11], x(2, 3), axes=[0, 3])
    yield case("Unsqueeze", [13], x(2, 3), ints(-1, 0))
    yield case("Split", [9, 11], x(2, 5), outputs=2, axis=1, split=[2, 3])
    yield case("Split", [9, 13], x(6, 2), outputs=3)
    yield case("Slice", [9], x(4, 5), starts=[1, -3], ends=[100, -1])
    yield case("Slice", [10, 13], x(4, 5), ints(-1, 3), ints(-(2**63), 0), ints(0, 1), ints(-1, -2))
    yield case("Slice", [13], x(4, 5), ints(-9), ints(-99), ints(1), ints(-1))
    yield case("Slice", [13], x(4, 5), Given(ints(-3)), Given(ints(2**63 - 1)), ints(1), ints(2))
    yield case("Reshape", [9, 14], x(2, 3, 4), ints(0, -1, 2))
    yield case("Reshape", [14], x(2, 3, 4), Given(ints(0, -1, 2)))
    yield case("Flatten", [9, 11], x(2, 3, 4), axis=3)
    yield case("Expand", [9], x(3, 1), ints(2, 1, 4))
    yield case("Tile", [9], x(2, 3), ints(2, 2))
    yield case("Shape", [15], x(2, 3, 4), start=-2, end=9)
    yield case("DepthToSpace", [9, 11], x(1, 8, 2, 3), blocksize=2)
    yield case("Pad", [9], x(3, 4), pads=[1, 0, 2, -1], value=1.5)
    for mode in ("constant", "reflect", "edge"):
        yield case("Pad", [9], x(3, 4), pads=[1, 0, 2, 3], mode=mode)
        yield case("Pad", [11, 13], x(3, 5), ints(1, -1, 0, 2), mode=mode)
        yield case("Pad", [13], x(4, 2, 3, 2, 5), ints(3, 0, 1, 0, 0, 1, 0, 2, 0, 4), mode=mode)
    yield case("Pad", [19], x(3, 5), ints(2, 1, 0, 4), mode="wrap")
    yield case("Gather", [9, 11], x(4, 3), ints(0, -1, 2), axis=1)
    yield case("Gather", [11], x(4, 3), Given(ints(0, -1, 2, 1).reshape(2, 2)))
    yield case("GatherND", [12], x(2, 3, 4), Given(ints(1, -1).reshape(2, 1)), batch_dims=1)
    yield case("Scatter", [9], x(3, 2), Given(ints(2, 0).reshape(1, 2)), x(1, 2))
    yield case("ScatterND", [11], x(3, 2), Given(ints(-1, 0).reshape(2, 1)), x(2, 2))
    yield case("OneHot", [11], Given(ints(1, -1, 7)), np.array(4), floats(0.5, 2), axis=0)
    yield case("NonZero", [9], Given(floats(0, 1, 2, 0).reshape(2, 2)))
    yield case("Range", [11], Given(9), np.array(-2), np.array(-3))


def pointwise_cases():
    yield case("Clip", [9], x(9), min=-0.5)
    yield case("Clip", [11, 12], x(9), None, np.array(0.25, np.float32))
    yield case("Div", [9, 14], x(9, dtype=np.int32), np.array(-7, np.int32))
    yield case("Mod", [10], x(9, dtype=np.int64), np.array(-7))
    yield case("Pow", [9, 15], x(9), np.array(3, np.float32))
    yield case("Pow", [12], x(9), np.array(2))
    yield case("Dropout", [9, 10], x(9), ratio=0.3)
    yield case("Dropout", [12], x(9), np.array(0.3, np.float32), outputs=2)
    yield case("Cast", [9], Given(floats(-1.7, 0, 2.9)), to=6)
    yield case("Shrink", [9], x(9), bias=0.25)


def window_cases():
    for auto_pad in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield case("Conv", [9, 11], x(1, 4, 7, 6), w(6, 2, 2, 3), w(6), group=2, strides=[2, 3], auto_pad=auto_pad)
        yield case("ConvTranspose", [11], x(1, 2, 3, 4), w(2, 3, 3, 4), w(3), strides=[2, 2], auto_pad=auto_pad)
        for name in ("MaxPool", "AveragePool", "LpPool"):
            yield case(name, [11], x(1, 2, 7, 6), kernel_shape=[2, 3], strides=[2, 2], auto_pad=auto_pad)
    yield case("Conv", [11], x(2, 3, 9), w(4, 3, 3), pads=[2, 0], dilations=[2])
    yield case("ConvTranspose", [9, 11], x(1, 4, 5), w(4, 1, 3), group=2, strides=[3], pads=[1, 0], output_padding=[2])
    yield case("ConvTranspose", [9, 11], x(1, 2, 3, 3), w(2, 2, 3, 3), strides=[2, 2], output_shape=[6, 7])
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1}
    yield case("MaxPool", [10, 12], x(2, 2, 7, 5), outputs=2, dilations=[1, 2], **window)
    yield case("MaxPool", [12], x(1, 2, 7, 5, dtype=np.int8), **window)
    yield case("AveragePool", [10], x(1, 2, 7, 5), **window)
    yield case("AveragePool", [19], x(1, 2, 7, 5), count_include_pad=1, **window)
    yield case("AveragePool", [9], x(1, 2, 7), kernel_shape=[3], pads=[1, 2], count_include_pad=1)


def resize_cases():
    for mode in ("nearest", "linear"):
        yield case("Upsample", [9], x(1, 2, 3, 4), floats(1, 1, 2, 1.5), mode=mode)
        yield case("Resize", [10], x(1, 2, 10, 4), floats(1, 1, 0.7, 2.3), mode=mode)
    for mode in ("nearest", "linear", "cubic"):
        for transform in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
            options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "floor"}
            yield case("Resize", [11], x(1, 1, 10, 6), floats(), floats(1, 1, 0.65, 1.7), **options)
            yield case("Resize", [13], x(1, 1, 4, 6), None, None, ints(1, 1, 1, 14), **options)
    yield case("Resize", [11], x(4, 6), floats(), floats(2, 1.5), coordinate_transformation_mode="tf_half_pixel_for_nn")
    for transform in ("half_pixel", "pytorch_half_pixel", "asymmetric"):
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
            options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
            yield case("Resize", [13], x(1, 2, 3, 4), None, floats(1, 1, 2, 3), **options)
    yield case("Resize", [13], x(1, 2, 3, 4), None, None, ints(1, 2, 12, 7))
    yield case("Resize", [13], x(1, 1, 4, 6, dtype=np.uint8), None, floats(1, 1, 2, 2), mode="linear")
    yield case("GridSample", [16], x(1, 2, 4, 5), x(1, 3, 3, 2), mode="bicubic", padding_mode="border")
    boxes = Given(floats(0, 1, 5, 4, 2, 2, 2.5, 9).reshape(2, 4))
    for mode in ("avg", "max"):
        yield case("RoiAlign", [10, 16], x(2, 2, 6, 7), boxes, Given(ints(1, 0)), mode=mode, output_height=2)


def layer_cases():
    yield case("Gemm", [9, 11], x(4, 3), w(5, 4), w(5), alpha=0.5, beta=2.0, transA=1, transB=1)
    yield case("BatchNormalization", [9, 14, 15], x(2, 3, 4), w(3), w(3), w(3), abs(w(3)))
    yield case("InstanceNormalization", [9], x(2, 3, 4, 2), w(3), w(3))
    yield case("LayerNormalization", [17], x(2, 3, 4), w(3, 4), outputs=3, axis=1)
    yield case("LRN", [9], x(1, 6, 2, 2), size=3, alpha=0.5)
    yield case("STFT", [17], x(2, 40, 1), np.array(5), w(10), np.array(10))
    yield case("DFT", [17], x(2, 6, 2), np.array(8), inverse=1)
    lengths = Given(np.array([4, 2, 1], np.int32))
    for name, gates, outputs in (("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)):
        for direction, count in (("reverse", 1), ("bidirectional", 2)):
            weights = w(count, gates * 2, 5), w(count, gates * 2, 2), w(count, gates * 4)
            options = {"outputs": outputs, "hidden_size": 2, "direction": direction}
            yield case(name, [9, 14], x(4, 3, 5), *weights, lengths, x(count, 3, 2), **options)
        yield case(name, [14], x(40, 1, 5), *(each[:1] for each in weights), outputs=outputs, hidden_size=2, clip=0.8)
    options = {"hidden_size": 2, "linear_before_reset": 1, "activations": ["HardSigmoid", "Elu"]}
    options |= {"activation_alpha": [0.3, 0.7], "activation_beta": [0.4]}
    yield case("GRU", [14], x(3, 2, 5), w(1, 6, 5), w(1, 6, 2), w(1, 12), **options)
    weights = w(1, 8, 5), w(1, 8, 2), None, None, None, x(1, 2, 2), w(1, 6)
    yield case("LSTM", [14], x(3, 2, 5), *weights, outputs=3, hidden_size=2, input_forget=1)


def quantised_cases():
    scale, zero, signed_zero = np.array(0.02, np.float32), np.array(120, np.uint8), np.array(0, np.int8)
    yield case("QuantizeLinear", [10], x(3, 9), scale, zero)
    yield case("DequantizeLinear", [13], x(3, 2, dtype=np.int8), floats(1, 2, 3), w(3, dtype=np.int8), axis=0)
    yield case("DynamicQuantizeLinear", [11], x(3, 9), outputs=3)
    yield case("DynamicQuantizeLinear", [11], Given(floats(0, 0)), outputs=3)
    yield case("MatMulInteger", [10], x(2, 3, 600, dtype=np.uint8), w(600, 4, dtype=np.int8), zero, w(4, dtype=np.int8))
    yield case("ConvInteger", [10], x(1, 40, 4, 4, dtype=np.uint8), w(2, 40, 3, 3, dtype=np.uint8), zero, pads=[1] * 4)
    yield case(
        "ConvInteger", [10], x(1, 5, 6, 6, dtype=np.uint8), w(9, 5, 2, 3, dtype=np.uint8), zero, pads=[0, 1, 2, 0]
    )
    yield case("MatMulInteger", [10], x(70, dtype=np.uint8), w(2, 70, 4, dtype=np.uint8), zero, zero)
    operands = x(1, 2, 4, 4, dtype=np.uint8), scale, zero, w(2, 2, 3, 3, dtype=np.int8), floats(0.001, 0.002)
    yield case("QLinearConv", [10], *operands, signed_zero, scale, zero, w(2, dtype=np.int32), pads=[1] * 4)


def contributed(name, *inputs, **attributes):
    return case(name, [17], *inputs, domain="com.microsoft", **attributes)


def microsoft_cases():
    scale, zero = np.array(0.02, np.float32), np.array(120, np.uint8)
    yield case("SimplifiedLayerNormalization", [14], x(2, 3, 4), w(4))
    yield contributed("BiasGelu", x(2, 3), w(3))
    yield contributed("FastGelu", x(2, 3), w(3))
    yield contributed("QuickGelu", x(2, 3))
    yield contributed("FusedMatMul", x(3, 2, 4), x(2, 5, 4), alpha=0.5, transB=1, transBatchA=1)
    yield contributed("SkipLayerNormalization", x(2, 3, 4), x(2, 3, 4), w(4), w(4), w(4))
    yield contributed("SkipSimplifiedLayerNormalization", x(2, 3, 4), x(2, 3, 4), w(4), w(4))
    yield contributed("DynamicQuantizeMatMul", x(2, 3), w(3, 4, dtype=np.uint8), w(4), w(4, dtype=np.uint8), w(4))
    packed, sizes = RANDOM.integers(256, size=(2, 3, 8), dtype=np.uint8), {"K": 40, "N": 2, "block_size": 16, "bits": 4}
    yield contributed("MatMulNBits", x(3, 40), packed, w(6), **sizes)
    yield contributed("MatMulNBits", x(3, 40), packed, w(6), w(4, dtype=np.uint8), None, w(2), **sizes)
    yield contributed("QLinearAdd", x(5, dtype=np.uint8), scale, zero, w(5, dtype=np.uint8), scale, zero, scale, zero)
    yield contributed("QLinearGlobalAveragePool", x(1, 2, 3, 3, dtype=np.uint8), scale, zero, scale, zero)
    image, levels = x(1, 2, 3, 5, dtype=np.uint8), (scale, zero, np.array(0.013, np.float32), zero)
    yield contributed("QLinearSigmoid", image, *levels)
    yield contributed("QLinearLeakyRelu", image, *levels, alpha=0.3)
    yield contributed("QLinearAveragePool", image, *levels, kernel_shape=[3, 3], pads=[0, 1, 0, 1])
    for opset in (12, 13):
        shares = np.array(1 / 256, np.float32), np.array(0, np.uint8)
        yield contributed("QLinearSoftmax", image, scale, zero, *shares, axis=2, opset=opset)
    yield contributed("QLinearConcat", *levels[2:], image, *levels[:2], image, *levels[2:], axis=1)
    operands = x(2, 3, dtype=np.uint8), scale, zero, w(4, 3, dtype=np.uint8), scale, zero, w(4, dtype=np.int32)
    yield contributed("QGemm", *operands, transB=1, alpha=0.5)
    yield contributed("QGemm", *operands, np.array(0.13, np.float32), zero, transB=1)
    yield contributed("FusedGemm", x(2, 3), w(3, 4), w(4), activation="LeakyRelu", activation_alpha=0.2)
    operands = x(1, 2, 5, 5), w(3, 2, 3, 3), w(3), x(1, 3, 3, 3)
    yield contributed("FusedConv", *operands, activation="Clip", activation_params=[0.0, 2.0])
    weights = w(2, 5, 8, dtype=np.uint8), w(2, 2, 8, dtype=np.uint8), w(2, 16), None, None, None, None
    levels = [floats(0.01, 0.02), np.array([60, 70], np.uint8)] * 2
    options = {"outputs": 3, "hidden_size": 2, "direction": "bidirectional"}
    yield contributed("DynamicQuantizeLSTM", x(4, 1, 5), *weights, *levels, **options)


def attention_cases():
    def given(values):
        return Given(np.array(values, np.int32))

    flags, projection = [[1, 1, 1], [1, 1, 0]], (x(2, 3, 4), w(4, 12), w(12))
    for mask in (None, given([3, 2]), given([3, 2, 1, 0]), given(flags), given(np.tri(3) * np.ones((2, 1, 1)))):
        yield contributed("Attention", *projection, mask, num_heads=2)
    yield contributed("Attention", *projection, None, x(2, 2, 2, 5, 2), outputs=2, num_heads=2, unidirectional=1)
    yield contributed("Attention", *projection, None, None, x(1, 2, 3, 3), num_heads=2, qkv_hidden_sizes=[2, 2, 8])
    operands = x(2, 3, 4), x(2, 3, 4), x(2, 3, 4)
    yield contributed("MultiHeadAttention", *operands, w(12), given(flags), num_heads=2, scale=0.3)
    yield contributed("MultiHeadAttention", x(2, 3, 4), x(2, 2, 5, 2), x(2, 2, 5, 2), w(12), num_heads=2)
    past = x(2, 2, 4, 2), x(2, 2, 4, 2)
    yield contributed(
        "MultiHeadAttention", *operands, None, None, None, *past, outputs=3, num_heads=2, unidirectional=1
    )

    tables = w(9, 8), w(9, 8)
    yield contributed("RotaryEmbedding", x(2, 3, 32), Given(ints(4)), *tables)
    yield contributed("RotaryEmbedding", x(1, 2, 3, 16), Given(ints(5, 0, 2)[None]), *tables, interleaved=1)
    yield contributed("RotaryEmbedding", x(1, 3, 40), ints(1), *tables, num_heads=2, rotary_embedding_dim=16)
    heads = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2}
    prompt = x(2, 3, 64), x(2, 3, 32), x(2, 3, 32), x(2, 2, 0, 16), x(2, 2, 0, 16), given([2, 2]), given(3)
    yield contributed("GroupQueryAttention", *prompt, softcap=1.5, local_window_size=2, **heads)
    step = x(2, 1, 128), None, None, x(2, 2, 4, 16), x(2, 2, 4, 16), given([4, 2]), given(5), *tables
    yield contributed("GroupQueryAttention", *step, do_rotary=1, **heads)
    more = x(1, 2, 128), None, None, x(1, 2, 4, 16), x(1, 2, 4, 16), given([5]), given(6), *tables
    yield contributed("GroupQueryAttention", *more, do_rotary=1, rotary_interleaved=1, scale=0.1, **heads)

    words, tables = given([[4, 0, 2], [1, 1, 3]]), (w(5, 4), w(6, 4), w(2, 4), w(4), w(4))
    yield contributed("EmbedLayerNormalization", words, given(flags), *tables, given(flags), outputs=3)
    yield contributed("EmbedLayerNormalization", words, None, *tables[:2], None, *tables[3:], None, words, outputs=2)


FAMILIES = (
    *(softmax_cases, reduction_cases, shaping_cases, pointwise_cases),
    *(window_cases, resize_cases, layer_cases, quantised_cases, microsoft_cases, attention_cases),
)
CASES = [each for family in FAMILIES for cases in family() for each in cases]


def build(name, opset, inputs, outputs, attributes):
    """A model of one node, whose float inputs have symbolic sizes."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    node = helper.make_node(name, names, [f"out{index}" for index in range(outputs)], **attributes)
    feeds = {port: value.array for port, value in zip(names, inputs) if isinstance(value, Given)}
    ports = []
    for port, array in feeds.items():
        shape = [f"{port}_{dim}" for dim in range(array.ndim)] if array.dtype.kind == "f" else array.shape
        ports.append(helper.make_tensor_value_info(port, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
    weights = [numpy_helper.from_array(v, port) for port, v in zip(names, inputs) if isinstance(v, np.ndarray)]
    graph = helper.make_graph([node], "g", ports, [ValueInfoProto(name=port) for port in node.output], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return model.SerializeToString(), feeds


@pytest.mark.parametrize(("name", "opset", "inputs", "outputs", "attributes"), CASES)
def test_agrees_with_onnxruntime(name, opset, inputs, outputs, attributes):
    data, feeds = build(name, opset, inputs, outputs, attributes)
    expected = onnxruntime.InferenceSession(data).run(None, feeds)
    for backend in ("interpreter", "native"):
        model = opscript.load(io.BytesIO(data), backend=backend)
        results = model(**feeds)
        for result, wanted in zip(results if outputs > 1 else [results], expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "shapes", "axis", "attributes", "is_in_integers"),
    [
        ("MatMul", [(2, 9, 30), (30, 20)], 1, {}, True),
        ("MatMul", [(9, 30), (30, 20)], 0, {}, False),  # the scale changes within each sum
        ("Gemm", [(30, 9), (20, 30), (20,)], 0, {"transA": 1, "transB": 1, "alpha": 0.5}, True),
        ("Gemm", [(9, 30), (20, 30)], 1, {"transB": 1}, False),
        ("Conv", [(2, 6, 7, 7), (20, 6, 3, 3), (20,)], 0, {"strides": [2, 1], "auto_pad": "SAME_LOWER"}, True),
        ("Conv", [(2, 6, 7), (20, 6, 3)], 1, {}, False),
    ],
)
def test_a_product_of_dequantised_tensors(name, shapes, axis, attributes, is_in_integers):
    given, channels = x(*shapes[0], dtype=np.uint8).array, shapes[1][axis]
    arrays = {"w": w(*shapes[1], dtype=np.int8), "w_scale": abs(w(channels)) / 50, "w_zero": w(channels, dtype=np.int8)}
    arrays |= {"scale": floats(0.02)[0], "zero": np.uint8(120)} | ({"bias": w(*shapes[2])} if shapes[2:] else {})
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["b"], axis=axis),
        helper.make_node(name, ["a", "b", "bias"][: len(shapes)], ["y"], **attributes),
    ]
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
    weights = [numpy_helper.from_array(np.asarray(value), key) for key, value in arrays.items()]
    graph = helper.make_graph(nodes, "g", [port], [ValueInfoProto(name="y")], weights)
    data = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(data, options).run(None, {"x": given})
    for backend in ("interpreter", "native"):
        model = opscript.load(io.BytesIO(data), backend=backend)
        np.testing.assert_allclose(model(given), expected, rtol=1e-4, atol=1e-4, strict=True)
    lowered = opscript.jit.lower_to_contract(model.graph, [f"Byte({', '.join(map(str, given.shape))})"])
    assert ("_quantized_" in str(lowered)) == is_in_integers
