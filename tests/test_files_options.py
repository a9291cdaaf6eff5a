"""What torch.jit.load takes and gives besides a model's results: devices, dtypes and extra files."""

import gc
import io
import weakref

import numpy as np
import pytest
from model_files import torchscript, zipped

import opscript

CODE = """
class M(Module):
  __parameters__ = ["lambda", ]
  __buffers__ = ["count", "total"]
  lambda : Tensor
  count : Tensor
  total : Tensor
  def forward(self: __torch__.M, from: Tensor) -> Tensor:
    async = torch.mul(from, self.lambda)
    _0 = torch.add_(self.total, async)
    return async
  def describe(self: __torch__.M) -> str:
    return "lambda, from"
  def count_of(self: __torch__.M, x: float) -> int:
    return torch.ord(x)
"""


def load(*options, extra=(), **keywords):
    state = {"lambda": np.array([3, 4], "float32"), "count": np.array([1]), "total": np.zeros(2, "float32")}
    return opscript.load(io.BytesIO(zipped(torchscript(CODE, state) | dict(extra))), *options, **keywords)


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
def test_names_may_be_keywords_of_python(backend):
    model = load(backend)
    assert model(np.ones(2, "float32")).tolist() == [3, 4] and model.describe() == "lambda, from"
    assert model.forward.backend == backend and "lambda" in model.state_dict()


def test_a_missing_overload_is_listed_before_any_call():
    assert load().missing_operators == ["aten::ord(float)"]


def test_map_location():
    assert load("cpu").count == load(map_location={"cuda:0": "cpu"}).count == 1
    with pytest.raises(RuntimeError, match="no device 'mps'"):
        load(map_location="mps")


def test_extra_files_are_read_and_saved():
    wanted = {"labels.txt": "", "absent": ""}
    model = load(extra={"extra/labels.txt": "cat"}, _extra_files=wanted)
    assert wanted == {"labels.txt": b"cat", "absent": ""}
    opscript.save(model, file := io.BytesIO(), _extra_files={"absent": b"\xff"})
    opscript.load(io.BytesIO(file.getvalue()), _extra_files=wanted)
    assert wanted["absent"] == b"\xff"


def test_to_converts_floating_state_and_keeps_none_of_the_old():
    model = load(backend="python")
    model(np.ones(2, "float32"))
    old = [weakref.ref(array.base) for array in (model.total, getattr(model, "lambda"))]
    assert model.to("cpu").double() is model and model(np.ones(2)).dtype == np.float64
    assert [array.dtype.name for array in model.state_dict().values()] == ["float64", "int64", "float64"]
    assert model.total.tolist() == [6, 8] and model.to(dtype=np.float16).total.dtype == np.float16
    gc.collect()
    assert all(each() is None for each in old)
    with pytest.raises(TypeError, match="floating-point"):
        model.to(opscript.int32)
