"""TorchScript archives: the meaning of their code, and the module that loading gives."""

import copy
import io
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from model_files import Instance, View, exported, torchscript, zipped

import opscript

backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
X = np.array([1, 2, 3], np.float32)

COUNTER = """
    class M(Module):
      __parameters__ = []
      __buffers__ = ["total", ]
      training : bool
      total : Tensor
      calls : int
      sizes : List[int]
      history : List[int]
      layer : __torch__.Scale
      def forward(self: __torch__.M, x: Tensor, shift: float=0.5) -> Tensor:
        layer = self.layer
        y = torch.add((layer).forward(x, ), shift)
        training = self.training
        if training:
          y0 = torch.neg(y)
        else:
          y0 = y
        total = self.total
        _0 = torch.add_(torch.slice(total, 0, 0, 3), x)
        calls = self.calls
        self.calls = torch.add(calls, 1)
        return y0
      def remember(self: __torch__.M) -> int:
        history = self.history
        sizes = self.sizes
        _1 = torch.append(history, sizes[0])
        return torch.len(history)
      def double(self: __torch__.M) -> NoneType:
        layer = self.layer
        weight = layer.weight
        _2 = torch.mul_(weight, 2)
        return None
    class Scale(Module):
      __parameters__ = ["weight", ]
      __buffers__ = []
      training : bool
      weight : Tensor
      size : Final[int] = 3
      def forward(self: __torch__.Scale, x: Tensor) -> Tensor:
        weight = self.weight
        return torch.mul(x, weight)
"""


def load(members, backend="python"):
    return opscript.load(io.BytesIO(zipped(members)), backend=backend)


def counter(backend):
    layer = Instance("Scale", {"training": False, "weight": np.full(3, 2, np.float32)})
    state = {"training": False, "total": np.zeros(3, np.float32), "calls": 0, "sizes": [7], "history": []}
    return load(torchscript(COUNTER, state | {"layer": layer}), backend)


def method(parameters, result, *body, backend="python", **archive):
    lines = ["class M(Module):", f"  def forward(self: __torch__.M, {parameters}) -> {result}:"]
    return load(torchscript("\n".join(lines + [f"    {line}" for line in body]), **archive), backend)


@backends
def test_state_carries_over_between_calls(backend):
    model = counter(backend)
    assert model(X).tolist() == [2.5, 4.5, 6.5]
    assert model.forward(x=X, shift=0.0).tolist() == [2, 4, 6]
    assert (model.calls, model.total.tolist(), model.layer.size) == (2, [2, 4, 6], 3)
    assert [model.remember(), model.remember(), model.history] == [1, 2, [7, 7]]
    assert list(model.state_dict()) == ["total", "layer.weight"]


def test_only_what_a_method_changes_is_thawed():
    model = counter("python")
    model(X)
    assert model.__frozen_attributes__ == {"training", "sizes", "history", "layer"}
    assert not model.layer.weight.flags.writeable and model.total.flags.writeable
    with pytest.raises(TypeError, match="assign"):
        model.sizes.append(1)


@backends
def test_a_later_method_can_write_to_what_an_earlier_one_took_as_constant(backend):
    model = counter(backend)
    forward = model.forward
    assert forward(X, 0.0).tolist() == [2, 4, 6]
    model.double()
    assert forward(X, 0.0).tolist() == [4, 8, 12]


@backends
def test_changes_from_python_take_effect(backend):
    model, weight = counter(backend), np.ones(3, np.float32)
    model(X)
    model.layer.weight = weight
    weight[:] = 9
    assert model(X, 0.0).tolist() == [1, 2, 3]
    assert model.train()(X, 0.0).tolist() == [-1, -2, -3] and model.layer.training
    model.eval().load_state_dict({"layer.weight": X}, strict=False)
    assert model(X, 0.0).tolist() == [1, 4, 9]


def test_a_change_that_does_not_fit_is_refused_whole():
    model = counter("python")
    with pytest.raises(TypeError, match="'weight'.* must be Tensor"):
        model.layer.weight = 3
    with pytest.raises(RuntimeError, match=r"layer.weight has shape \[3\], not \[2\]"):
        model.load_state_dict({"total": X, "layer.weight": X[:2]})
    with pytest.raises(RuntimeError, match="missing: layer.weight"):
        model.load_state_dict({"total": X})
    assert model.total.tolist() == [0, 0, 0]


def saved_and_loaded(model):
    opscript.save(model, file := io.BytesIO())
    file.seek(0)
    return opscript.load(file, backend="python")


@pytest.mark.parametrize("again", [saved_and_loaded, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_methods_and_the_state_and_shares_neither(again):
    model = counter("python")
    model(X)
    twin = again(model)
    twin.double()
    assert twin(X).tolist() == [4.5, 8.5, 12.5] and again(model.forward)(X).tolist() == [2.5, 4.5, 6.5]
    assert (twin.calls, twin.total.tolist(), model.calls, model.total.tolist()) == (2, [2, 4, 6], 1, [1, 2, 3])


@backends
def test_views_of_one_storage_see_each_other(backend):
    code = """
        class M(Module):
          whole : Tensor
          odd : Tensor
          def forward(self: __torch__.M) -> Tensor:
            _0 = torch.add_(self.whole, 10)
            return torch.mul(self.odd, 1)
    """
    storage = np.arange(6, dtype=np.float32)
    model = load(torchscript(code, {"whole": storage, "odd": View(storage, 1, (3,), (2,))}), backend)
    assert [model().tolist(), model().tolist(), saved_and_loaded(model)().tolist()] == [
        [11, 13, 15],
        [21, 23, 25],
        [31, 33, 35],
    ]


@backends
@pytest.mark.parametrize(
    ("expression", "result", "expected"),
    [
        ("torch.div(a, b)", "float", -3.5),
        ("torch.div(a, torch.sub(b, b))", "float", -math.inf),
        ("torch.floordiv(a, b)", "int", -4),
        ("torch.remainder(a, b)", "int", 1),
        ("torch.pow(a, b)", "float", 49.0),
        ("torch.round(torch.div(a, b))", "float", -4.0),
        ("torch.floor(torch.div(a, b))", "int", -4),
        ("torch.log(torch.sub(b, b))", "float", -math.inf),
        ("torch.isnan(torch.sqrt(a))", "bool", True),
        ("torch.__derive_index(3, a, b)", "int", -1),
        ("torch.__range_length(a, 0, b)", "int", 4),
        ('torch.format("{} {x} {}", float(b), [a])', "str", "2. {x} [-7]"),
        ("torch.slice([a, b, 3], 1)", "List[int]", [2, 3]),
        ('torch.keys({"k": a})', "List[str]", ["k"]),
        ("ops.prim.max(a, b)", "int", 2),
        ("isinstance(annotate(Any, True), int)", "bool", False),
        ("ops.prim.dtype(torch.zeros([b], dtype=torch.add(b, 2)))", "int", 4),
        ("int(ops.prim.NumToTensor(a))", "int", -7),
    ],
)
def test_plain_values_keep_torchscripts_meaning(backend, expression, result, expected):
    found = method("a: int, b: int", result, f"return {expression}", backend=backend)(-7, 2)
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("expression", "last_version", "old", "new"),
    [
        ("torch.div(x, 2)", 3, np.array([3, -3]), np.float32([3.5, -3.5])),
        ("torch.full([1], 5)", 4, np.float32([5]), np.array([5])),
    ],
)
def test_old_versions_keep_their_meaning(expression, last_version, old, new):
    for version, expected in ((last_version, old), (last_version + 1, new)):
        found = method("x: Tensor", "Tensor", f"return {expression}", version=version)(np.array([7, -7]))
        np.testing.assert_array_equal(found, expected, strict=True)


def test_old_linspace_has_100_steps():
    assert method("", "Tensor", "return torch.linspace(0, 1)", version=7)().shape == (100,)


@backends
def test_a_missing_operator_fails_only_when_reached(backend):
    body = ["if flag:", "  y = ops.absent.second(ops.absent.first(x))", "else:", "  y = x", "return y"]
    model = method("x: Tensor, flag: bool", "Tensor", *body, backend=backend)
    assert model.missing_operators == ["absent::first", "absent::second"]
    assert model(X, False) is X
    with pytest.raises(NotImplementedError, match="absent::first"):
        model(X, True)


def test_a_users_operator_resolves_by_name():
    opscript.op("files::twice(Tensor x) -> Tensor")(lambda x: x * 2)
    assert method("x: Tensor", "Tensor", "return ops.files.twice(x)")(X).tolist() == [2, 4, 6]


def test_an_exception_keeps_its_class_and_message():
    model = method(
        "n: int", "int", 'ops.prim.RaiseException(torch.format("bad {}", n), "builtins.KeyError")', "return n"
    )
    with pytest.raises(KeyError, match="bad 4"):
        model(4)


def test_print_writes_as_torchscript_does(capsys):
    method("n: int", "NoneType", 'print("n", float(n), (n, None))', "return None")(2)
    assert capsys.readouterr().out == "n 2. (2, None)\n"


def test_grad_mode_and_warnings_leave_no_trace():
    no_grad = "__torch__.torch.autograd.grad_mode.no_grad"
    body = [f"_0 = {no_grad}.__new__({no_grad})", "_1 = (_0).__init__()", "with _0:", '  torch.warn("old")']
    model = method("x: Tensor", "Tensor", *body, "  y = torch.neg(x)", "return y")
    assert [node.kind for node in model.graph.nodes() if node.kind != "prim::Constant"] == ["aten::neg"]


def test_bfloat16_and_big_endian_weights():
    code = "class M(Module):\n  w : Tensor\n"
    assert load(torchscript(code, {"w": X.astype(ml_dtypes.bfloat16)})).w.astype(float).tolist() == [1, 2, 3]
    assert load(torchscript(code, {"w": X.astype(">f4")}) | {"byteorder": "big"}).w.tolist() == [1, 2, 3]


@backends
def test_an_exported_program_is_a_module_too(backend):
    model = load(exported(X), backend)
    assert model(x=X).tolist() == [1, 4, 9] and list(model.state_dict()) == ["layer.weight"]
    model.layer.weight = X * 0
    assert model(X).tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match=r"exported for x of shape \[3\]"):
        model(X[:1])


def test_an_exported_program_lists_what_it_lacks():
    model = load(exported(X, "torch.ops.absent.third.default"))
    assert model.missing_operators == saved_and_loaded(model).missing_operators == ["absent::third"]
    with pytest.raises(NotImplementedError, match="absent::third"):
        model(X)
