"""What a scripted function accepts, and what its caller sees afterwards."""

import inspect
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import opscript
from opscript import Tensor, jit

backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])


def scripted(parameters, body="return x", backend="python"):
    return opscript.CompilationUnit(f"def f({parameters}):\n    {body}", backend=backend).f


class Pair(NamedTuple):
    first: Tensor
    count: int


class Capsule:
    """An array of another library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_the_signature_is_the_real_one():
    function = scripted("type: int, /, _0: int = 2, *rest: int, k: float = 0.5", "return type, _0, rest, k")
    assert function(1) == (1, 2, (), 0.5) and function(1, 3, 4, 5, k=6) == (1, 3, (4, 5), 6)
    assert list(inspect.signature(function).parameters) == ["type", "_0", "rest", "k"]
    with pytest.raises(TypeError, match=r"f\(\) missing 1 required"):
        function()


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        ("float", 2, 2),
        ("float", np.float32(0.5), 0.5),
        ("float", np.float64(0.5), 0.5),
        ("Optional[int]", np.int8(3), 3),
        ("bool", np.True_, True),
        ("List[int]", (1, np.int64(2)), [1, 2]),
        ("Tensor", np.float32(2), np.array(2, np.float32)),
        ("Tensor", np.ones((1, 1)).view(np.recarray), np.ones((1, 1))),
        ("Tensor", Capsule(np.ones(1)), np.ones(1)),
        ("torch.dtype", np.float32, np.dtype("float32")),
    ],
)
def test_what_is_converted(annotation, given, expected):
    assert repr(scripted(f"x: {annotation}")(given)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given", "message"),
    [
        ("int", 1.5, "'x' must be int, not float"),
        ("int", np.float32(1), "'x' must be int, not float32"),
        ("Tensor", 1.0, "'x' must be Tensor, not float"),
        ("Optional[Tensor]", np.ma.masked_less([1, 2], 2), "'x' cannot be used: a masked array"),
        ("Dict[str, List[int]]", {"a": [1, "2"]}, r"'x\['a'\]\[1\]' must be int, not str"),
        ("Tuple[int, int]", (1, 2, 3), "not a tuple of 3"),
        ("Optional[List[int]]", [None], r"'x\[0\]' must be int"),
    ],
)
def test_what_is_refused(annotation, given, message):
    with pytest.raises(TypeError, match=message):
        scripted(f"x: {annotation}")(given)


def test_declared_dtypes_and_sizes_are_checked():
    function = jit.from_graph(jit.infer_shapes(scripted("x, y").graph, ["Double(n, 2)", "Double(n)"]), backend="python")
    assert function(np.ones((3, 2)), np.ones(3)).shape == (3, 2)
    for x, message in [(np.ones((3, 2), "f4"), "float32"), (np.ones((3, 1)), r"\[3, 1\]"), (np.ones((4, 2)), "n = 3")]:
        with pytest.raises(TypeError, match=message):
            function(x, np.ones(3))


@backends
def test_tensors_in_give_tensors_out(backend):
    x = opscript.from_numpy(np.ones(2))
    same, (values, _), [listed] = scripted("x", "return x.add_(1), x.max(0), [x * 2]", backend)(x)
    assert same is x and isinstance(values, Tensor) and listed.tolist() == [4, 4]


@backends
def test_writes_to_containers_reach_the_caller_even_on_an_error(backend):
    function = scripted(
        "a: List[Tensor], b: Dict[str, List[Tensor]]", "a.append(a[0] + 1); return b['k'][1], a", backend
    )
    items = [first := opscript.from_numpy(np.ones(1))]
    second, returned = function(items, {"k": items})
    assert returned is items and items[0] is first and items[1] is second and second.tolist() == [2]
    with pytest.raises(KeyError):
        function(items, {})
    assert len(items) == 3 and isinstance(items[2], Tensor)


class Meter:
    def __init__(self, total: Tensor):
        self.total = total
        self.seen: list[Tensor] = []


def record(meter: Meter, pair: Pair):
    meter.total = meter.total + pair.first * pair.count
    meter.seen.append(pair.first)
    return meter


@backends
def test_instances_stay_shared(backend):
    meter, x = Meter(opscript.zeros(1)), opscript.ones(1)
    seen = meter.seen
    assert opscript.script(record, backend=backend)(meter, (x, 3)) is meter
    assert isinstance(meter.total, Tensor) and meter.total.tolist() == [3] and meter.seen is seen and seen[0] is x


@backends
def test_an_override_that_comes_after_scripting_is_refused(backend):
    class Shape:
        def sides(self):
            return 0

    def count(shapes: list[Shape]):
        return sum(shape.sides() for shape in shapes)

    early = opscript.script(count, backend=backend)

    class Circle(Shape):
        pass

    class Square(Shape):
        def sides(self):
            return 4

    assert early([Circle()]) == 0 and opscript.script(count, backend=backend)([Circle(), Square()]) == 4
    with pytest.raises(TypeError, match="scripted before Square.sides was defined"):
        early([Circle(), Square()])


@backends
def test_big_endian_arrays_keep_their_writes_and_their_overlap(backend):
    function, data = scripted("x, y", "x.add_(10); return y.sum()", backend), np.arange(4, dtype=">f4")
    assert function(data[:2], data[:0:-1]) == 16
    assert data.tolist() == [10, 11, 2, 3] and data.dtype == ">f4"
    data.flags.writeable = False
    with pytest.raises((RuntimeError, ValueError)):
        function(data, data)


@backends
def test_floating_point_warnings_are_off_only_inside(backend):
    before = np.geterr()
    with warnings.catch_warnings(action="error"):
        assert scripted("x", "return x.log() / x", backend)(np.zeros(1)) == -np.inf
    assert np.geterr() == before


def test_choosing_an_option_of_a_union_prints_no_argument():
    class Unprintable(list):
        def __str__(self):
            raise AssertionError

    @opscript.script
    def first(states: list[Tensor] | None):
        return None if states is None else states[0]

    assert first(Unprintable([opscript.ones(2)])).tolist() == [1, 1]
