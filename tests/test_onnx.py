"""Reading ONNX models: what the caller sees, control flow, functions, weights, and what is refused."""

import io
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opscript
from opscript.formats.onnx import read_onnx, scope

backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def parse(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]> {text}')


def load(model, opset=17, backend="interpreter"):
    model = parse(model, opset) if isinstance(model, str) else model
    return opscript.load(io.BytesIO(model.SerializeToString()), backend=backend)


def with_weight(weight):
    model = parse("g (float[n] x) => (float[] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


@backends
def test_inputs_go_by_position_or_name_and_outputs_are_named(backend):
    model = load(
        "g (float[n, 3] a, float[3] b) => (float[] sum, float[] top) { sum = Add(a, b) top = Relu(b) }", backend=backend
    )
    result = model(b=X[0], a=X)
    assert result._fields == ("sum", "top") and result.sum.tolist() == (X + X[0]).tolist()
    assert pickle.loads(pickle.dumps(model))(X, X[0]).top.tolist() == [0, 1, 2]
    assert model.graph.inputs[0].type == opscript.parse_type("Float(n, 3)")
    with pytest.raises(TypeError, match="'a'"):
        model(X.astype(np.float64), X[0])


def test_names_are_only_data():
    names = ["input.1", "input:1", "class", "x): import os #\n"]
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["a + b"]) for name in names]
    nodes = [helper.make_node("Sum", names, ['"""\n']), helper.make_node("Neg", names[:1], ["0"])]
    graph = helper.make_graph(nodes, "1/0", ports, [onnx.ValueInfoProto(name=node.output[0]) for node in nodes])
    model = load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), backend="python")
    assert list(model.signature.parameters)[:3] == ["input_1", "input_1_1", "class_"]
    result = model(**{"input.1": X[0], "input_1_1": X[0], "class_": X[0], names[3]: X[0]})
    assert type(result) is tuple and result[0].tolist() == [0, 4, 8]


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_shapes_are_inferred_through_arithmetic_on_sizes(opset):
    model = load(
        """g (float[batch, 6, 4] x) => (float[] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
            shape = Shape(x)  same = Identity(shape)  head = Gather(same, first)
            target = Concat <axis = 0> (head, rest)
            flat = Reshape(x, target)  y = Transpose(flat)
        }""",
        opset,
    )
    assert model.graph.outputs[0].type == opscript.parse_type("Float(24, batch)")


@backends
@pytest.mark.parametrize("end", [10**9, 2**31 - 1])
def test_a_slice_to_a_far_end_keeps_the_size(backend, end):
    text = f"g (float[n, 3] x) => (float[] y) <int64[1] a = {{0}}, int64[1] b = {{{end}}}> {{ y = Slice(x, a, b) }}"
    model = load(text, backend=backend)
    assert model.graph.outputs[0].type == opscript.parse_type("Float(n, 3)")
    assert model(X).tolist() == X.tolist()
    assert load(text.replace("n, 3", "n, m"), backend=backend)(np.empty((end + 1, 0), np.float32)).shape == (end, 0)


@backends
@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 6), (13, 1 / 3)])
def test_an_operator_means_what_it_did_at_the_opset(backend, opset, share):
    model = load("g (float[1, 2, 3] x) => (float[] y) { y = Softmax(x) }", opset, backend)
    np.testing.assert_allclose(model(np.zeros((1, 2, 3), np.float32)), share, rtol=1e-6)


BRANCHES = """g (bool flag, float[n, 3] x) => (float[] y) {
    y = If(flag) <
        then_branch = a () => (float[] whole) { whole = Neg(x) },
        else_branch = b () => (float[] less) { less = ReduceMax <keepdims = 0, axes = [0]> (x) }
    >
}"""
DOUBLING = """g (int64 limit, float[3] x) => (float[] last, float[] all) <bool start = {1}, float bound = {20}> {
    last, all = Loop(limit, start, x) <body = b (int64 i, bool go, float[3] old)
        => (bool more, float[3] new, float[3] row) {
        new = Add(old, old)  top = ReduceMax <keepdims = 0> (new)  more = Less(top, bound)
        step = Cast <to = 1> (i)  row = Add(old, step)
    }>
}"""
RUNNING_SUM = """g (float[2] first, float[2, n] x) => (float[] last, float[] all) {
    last, all = Scan(first, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        body = b (float[2] old, float[2] column) => (float[2] new, float[2] row) {
            new = Add(old, column)  row = Identity(new)
        }
    >
}"""
FUNCTIONS = """g (float[2, 3] x) => (float[] y) { h = local.Twice <slope = 0.5> (x)  y = local.Twice(h) }
<domain: "local", opset_import: ["" : 17, "local" : 1]>
Twice <slope: float = 0.25> (x) => (y) {
    h = local.Once <alpha: float = @slope> (x)  y = local.Once <alpha: float = @slope> (h)
}
<domain: "local", opset_import: ["" : 17]>
Once <alpha> (x, bound) => (y) { h = LeakyRelu <alpha: float = @alpha> (x)  y = Clip(h, bound) }
"""


@backends
def test_branches_may_differ_in_rank(backend):
    model = load(BRANCHES, backend=backend)
    assert model(np.array(True), X).tolist() == (-X).tolist() and model(np.array(False), X).tolist() == [3, 4, 5]


@backends
def test_a_loop_stops_at_its_count_or_its_condition(backend):
    model = load(DOUBLING, backend=backend)
    assert model(np.array(2), X[0]).all.tolist() == [[0, 1, 2], [1, 3, 5]]
    assert model(np.array(99), X[0]).last.tolist() == [0, 16, 32]
    assert model(np.array(0), X[0]).all.shape == (0, 3)


@backends
def test_scan_follows_axes_and_directions(backend):
    last, every = load(RUNNING_SUM, backend=backend)(np.zeros(2, np.float32), X)
    assert last.tolist() == [3, 12] and every.tolist() == [[2, 3, 3], [5, 9, 12]]


@backends
def test_functions_expand_with_their_attributes_and_omitted_inputs(backend):
    assert load(FUNCTIONS, backend=backend)(-X).tolist() == (-X / 64).tolist()


@backends
def test_a_standard_function_sees_the_types_of_computed_inputs(backend):
    text = """g (float[1, 1, 2, 3] x) => (double[] y) {
        wide = Cast <to = 11> (x)  y = Attention <is_causal = 1> (wide, wide, wide)
    }"""
    result = load(text, 23, backend)(X[None, None])
    assert result.dtype == np.float64 and result[0, 0, 0].tolist() == [0, 1, 2]


@backends
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_by_amounts_that_are_inputs(backend, mode):
    text = f'g (float[1, 1, 2, 3] x, int64[8] pads) => (float[] y) {{ y = Pad <mode = "{mode}"> (x, pads) }}'
    result = load(text, 19, backend)(X[None, None], np.array([0, 0, 1, -1, 0, 0, 0, 1]))
    assert result[0, 0].tolist() == np.pad(X[:, 1:], [(1, 0), (0, 1)], mode).tolist()


@backends
def test_sequences_and_optionals(backend):
    model = load(
        """g (seq(float[]) rows, optional(float[3]) extra) => (float[] y, bool has) {
            has = OptionalHasElement(extra)
            all = If(has) <
                then_branch = a () => (seq(float[]) more) {
                    row = OptionalGetElement(extra)  more = SequenceInsert(rows, row)
                },
                else_branch = b () => (seq(float[]) fewer) { fewer = SequenceErase(rows) }
            >
            y = ConcatFromSequence <axis = 0> (all)
        }""",
        backend=backend,
    )
    rows = list(X)
    assert model(rows, X[0]).y.tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert model(rows, None).y.tolist() == [0, 1, 2] and len(rows) == 2


@backends
def test_random_operators_draw_anew_unless_they_have_a_seed(backend):
    text = """g (float[n] x) => (float[] free, float[] seeded) {
        free = RandomUniformLike <low = 2.0, high = 3.0> (x)
        seeded = RandomNormal <shape = [4000], mean = 5.0, seed = 1.0> ()
    }"""
    model, x = load(text, backend=backend), np.zeros(100, np.float32)
    first, second = model(x), model(x)
    assert 2 <= first.free.min() < first.free.max() <= 3 and not np.array_equal(first.free, second.free)
    assert abs(first.seeded.mean() - 5) < 0.1 and np.array_equal(first.seeded, second.seeded)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Relu <slope = 2.0> (x)", "attribute 'slope' of Relu"),
        ('y = Resize <mode = "lanczos"> (x, , x)', "mode='lanczos'"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must be of type int"),
        ("y = Cast <to = 22> (x)", "INT4"),
        ("y = StringNormalizer(x)", "'StringNormalizer' of opset 17"),
        ("y = local.Missing(x)", "'local.Missing'"),
        ("y = Add(x, z)", "'z' is used before"),
        ("y = Add(x)", "'B' is missing"),
        ("z, y = Relu(x)", "no output 1"),
        ("y = MatMul(x, x)", "(?s)<onnx>:1.*MatMul"),
    ],
)
def test_what_is_lacking_or_wrong_is_named(body, words):
    with pytest.raises(opscript.FormatError, match=words):
        load(f"g (float[2, 3] x) => (float[] y) {{ {body} }}")


def test_a_future_opset_is_refused():
    with pytest.raises(opscript.FormatError, match="newest"):
        load("g (float x) => (float y) { y = Relu(x) }", scope.NEWEST_OPSET + 1)


def test_functions_cannot_expand_without_end(monkeypatch):
    def calls(*bodies):
        header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
        functions = "".join(f"{header} F{index} (x) => (y) {{ {body} }}" for index, body in enumerate(bodies))
        return "g (float x) => (float y) { y = local.F0(x) }" + functions

    with pytest.raises(opscript.FormatError, match="limit of 64 levels"):
        load(calls("y = local.F0(x)"))
    monkeypatch.setattr(scope, "MAX_EXPANDED_NODES", 500)
    with pytest.raises(opscript.FormatError, match="limit of 500 nodes"):
        load(calls(*(f"h = local.F{level}(x)  y = local.F{level}(h)" for level in range(1, 50)), "y = Neg(x)"))


@pytest.mark.parametrize("raw", [True, False])
def test_weights_are_frozen_and_copied_once(raw):
    weight = np.arange(2**19, dtype=np.float32)
    model = with_weight(weight)
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, weight.shape, weight, raw=raw))
    data = model.SerializeToString()
    read_onnx(io.BytesIO(data), None)  # imports are not part of the measure
    tracemalloc.start()
    graph, _ = read_onnx(io.BytesIO(data), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (node,) = (node for node in graph.nodes() if node.attributes.get("frozen"))
    assert peak < 1.1 * weight.nbytes and np.array_equal(node.output.constant, weight)
    assert node.output.constant.flags.aligned and not node.output.constant.flags.writeable


def save_external(folder, **entries):
    model = with_weight(X[1])
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "weights.bin", "offset": 12, "length": 12} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir()
    (folder / "weights.bin").write_bytes(X.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_the_folder(tmp_path):
    path = save_external(tmp_path / "model")
    assert opscript.load(path, backend="python")(X[0]).tolist() == [3, 5, 7]
    with pytest.raises(opscript.FormatError, match="by its path"):
        opscript.load(io.BytesIO(path.read_bytes()))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "gone.bin"}, "missing"),
        ({"offset": 16}, "truncated"),
        ({"offset": -4}, "lie outside"),
        ({"offset": "far"}, "cannot be read"),
        ({"length": 2**60}, "needs 12 bytes"),
    ],
)
def test_external_data_stays_inside_the_folder_and_the_file(tmp_path, entries, words):
    path = save_external(tmp_path / "model", **entries)
    (tmp_path / "other.bin").write_bytes(X.tobytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(opscript.FormatError, match=words):
        opscript.load(path)


def test_a_truncated_model_says_so():
    data = with_weight(np.zeros(5000, np.float32)).SerializeToString()
    with pytest.raises(opscript.FormatError, match="truncated"):
        opscript.load(io.BytesIO(data[: len(data) // 2]))


@pytest.mark.parametrize("text", [BRANCHES, DOUBLING, RUNNING_SUM, FUNCTIONS], ids=["if", "loop", "scan", "functions"])
def test_a_damaged_model_loads_or_raises_format_error(text):
    data, random, refused = parse(text).SerializeToString(), np.random.default_rng(0), 0
    for position in range(len(data)):
        damaged = data[:position] + random.bytes(1) + data[position + 1 :]
        try:
            opscript.load(io.BytesIO(damaged), backend="interpreter")
        except opscript.FormatError:
            refused += 1
    assert refused > len(data) // 3
