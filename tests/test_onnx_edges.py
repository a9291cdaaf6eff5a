"""ONNX models as real tools write them, and the operators' edges."""

import io

import numpy as np
import pytest
from test_onnx import backends, load, parse

import opscript

ONES = np.ones(3, np.float32)


@backends
@pytest.mark.parametrize("go_on, expected", [("Less(u, limit)", 4), ("Identity(c)", 1024), ("Not(c)", 2)])
def test_a_counted_loop_heeds_its_body(backend, go_on, expected):
    text = f"""g (float x) => (float y, float[] all) <int64 trips = {{10}}, float limit = {{3}}> {{
        y, all = Loop(trips, , x) <body = b (int64 i, bool c, float v) => (bool go_on, float u, float row) {{
            u = Add(v, v)
            row = Identity(u)
            go_on = {go_on}
        }}>
    }}"""
    last, every = load(text, backend=backend)(np.array(1, np.float32))
    assert last == every[-1] == 2 ** len(every) == expected


@backends
def test_nodes_may_come_in_any_order(backend):
    text = """g (float[3] x, bool c) => (float[3] y) {
        y = local.twice_negated(chosen)
        chosen = If(c) <
            then_branch = a () => (float[3] p) { p = Add(q, late) q = Neg(x) },
            else_branch = b () => (float[3] r) { r = Identity(late) }>
        late = Add(early, early)
        early = Add(x, x)
    }
    <domain: "local", opset_import: ["" : 17]>
    twice_negated (a) => (b) { b = Add(n, n) n = Neg(a) }"""
    model = load(text, backend=backend)
    assert [model(ONES, np.array(c))[0] for c in (True, False)] == [-6, -8]


@backends
def test_the_phases_of_a_nearly_silent_signal_are_numbers(backend):
    text = """g (float[1, n] x, float[20] window) => (float[1, f, 11, 2] y) <int64 step = {5}> {
        y = STFT(x, step, window)
    }"""
    signal = np.float32(-0.05326352) + np.random.default_rng(0).integers(0, 2, (1, 5000)).astype("f") * 2**-28
    window = np.hanning(21)[:20].astype("f")
    spectrum = load(text, backend=backend)(signal, window)
    frames = np.lib.stride_tricks.sliding_window_view(signal.astype(float), 20, 1)[:, ::5]
    np.testing.assert_allclose(spectrum[..., 0] + 1j * spectrum[..., 1], np.fft.rfft(frames * window), 1e-6, 1e-15)
    assert spectrum.dtype == np.float32 and spectrum.any(-1).all()


def test_a_cycle_is_refused():
    with pytest.raises(opscript.FormatError, match="'z' is used before anything defines it"):
        load("g (float[3] x) => (float[3] y) { y = Add(x, z) z = Neg(y) }")


@backends
def test_an_optional_input_may_be_left_out(backend):
    text = "g (optional(float[3]) o, float[3] x) => (bool y, float[3] z) { y = OptionalHasElement(o) z = Neg(x) }"
    model = load(text, 18, backend)
    assert not model(x=ONES).y and model(ONES, ONES).y
    with pytest.raises(TypeError, match="'x'"):
        model(ONES)


@backends
def test_an_initializer_is_the_default_of_its_input(backend):
    text = """g (float[3] w, float[3] x, int64[2] shape) => (float[] y)
    <float[3] w = {1, 2, 3}, int64[2] shape = {3, 1}>
    { s = Add(x, w) y = Reshape(s, shape) }"""
    model = load(text, backend=backend)
    opscript.save(model, file := io.BytesIO())
    for each in (model, model, opscript.load(io.BytesIO(file.getvalue()), backend=backend)):
        assert each(ONES).tolist() == [[2], [3], [4]]
        assert each(ONES, w=ONES, shape=np.array([1, 3])).tolist() == [[2, 2, 2]]
    old = parse(text)
    old.ir_version = 3
    assert list(load(old).signature.parameters) == ["x"]


@backends
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transform, offset", [("half_pixel", 1), ("half_pixel_symmetric", 1), ("asymmetric", 0)])
def test_resize_breaks_ties_as_asked(backend, rounding, transform, offset):
    attributes = f'nearest_mode = "{rounding}", coordinate_transformation_mode = "{transform}"'
    model = load(f"g (float[n] x, int64[1] s) => (float[] y) {{ y = Resize <{attributes}> (x, , , s) }}", 19, backend)
    for old, new in [(20, 6), (14, 9), (26, 12), (30, 28), (7, 18), (2, 7)]:
        shifted = (2 * np.arange(new) + offset) * old + (1 - offset) * new  # (coordinate + 1/2) * 2 * new
        expected = (shifted - (rounding == "round_prefer_floor")) // (2 * new)
        assert model(np.arange(old, dtype=np.float32), np.array([new])).tolist() == expected.clip(0, old - 1).tolist()


@backends
def test_sign_and_clip_keep_nan(backend):
    text = "g (float[n] x, float lo, float hi) => (float[n] s, float[n] c) { s = Sign(x) c = Clip(x, lo, hi) }"
    x, low, high = np.array([np.nan, 4, -4, 0], np.float32), np.array(-1, np.float32), np.array(np.nan, np.float32)
    np.testing.assert_array_equal(load(text, backend=backend)(x, low, high), [[np.nan, 1, -1, 0], [np.nan, 4, -1, 0]])
