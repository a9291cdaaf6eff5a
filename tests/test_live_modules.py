"""Any object that keeps its state as torch's modules do can be scripted, frozen and saved."""

import copy
import gc
import io
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import opscript

X = np.array([1, 2], np.float32)
backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])


class Module:
    """The least of the protocol."""

    def __init__(self):
        vars(self).update(training=True, _parameters={}, _buffers={}, _modules={}, _forward_hooks={})

    def __getattr__(self, name):
        for registry in ("_parameters", "_buffers", "_modules"):
            if name in vars(self).get(registry, ()):
                return vars(self)[registry][name]
        raise AttributeError(name)

    def __call__(self, *args):
        return self.forward(*args)

    def named_modules(self):
        yield "", self

    def train(self, mode=True):
        self.training = mode
        for child in self._modules.values():
            child.train(mode)
        return self


class Scale(Module):
    def __init__(self, weight):
        super().__init__()
        self._parameters["weight"], self._buffers["seen"] = np.full(2, weight, np.float32), np.zeros(2, np.float32)
        self.shift = 0.0

    def forward(self, x):
        if self.training:
            self.seen += x
        return x * self.weight + self.shift


class Stack(Module):
    def __init__(self):
        super().__init__()
        self._modules.update(layer0=Scale(2), layer1=Scale(3))
        self.depth, self.calls = 2, 0

    def forward(self, x):
        self.calls += 1
        for index in range(self.depth):
            x = getattr(self, f"layer{index}")(x)
        if x[0] < 0:
            raise ValueError(type(self).__name__)
        return x

    @opscript.jit.export
    def count(self):
        return self.calls


@backends
def test_state_and_mode_are_shared(backend):
    scripted = opscript.script(module := Stack(), backend=backend)
    assert scripted(X).tolist() == [6, 12] and module.layer1.seen.tolist() == [2, 4]
    module.train(False).layer0.weight[:] = 1
    assert scripted(X).tolist() == [3, 6] and module.layer1.seen.tolist() == [2, 4]
    with pytest.raises(ValueError, match="Stack"):
        scripted(-X)
    assert scripted.count() == module.calls == 3


def test_changes_of_structure_and_settings_are_seen():
    scripted = opscript.script(module := Stack(), backend="python")
    module.layer1.shift = 1.0
    assert scripted(X).tolist() == [7, 13]
    module.layer0._forward_hooks[0] = lambda layer, inputs, output: output + inputs[0]
    assert scripted(X).tolist() == [10, 19]
    module.depth = 1
    assert scripted(X).tolist() == [3, 6]
    module._modules["layer0"] = Scale(5)
    assert scripted(X).tolist() == [5, 10]


def test_saved_frozen_and_copied_modules_have_their_own_state():
    scripted = opscript.script(module := Stack(), backend="python")
    scripted(X), scripted.save(file := io.BytesIO())
    others = [opscript.load(io.BytesIO(file.getvalue()), backend="python"), opscript.jit.freeze(scripted)]
    others.append(copy.deepcopy(scripted))
    module.layer0.weight[:] = 0
    for other in others:
        assert other(X).tolist() == [6, 12] and other.count() == 2 and other.layer0.seen.tolist() == [2, 4]
    assert module.calls == 1 and module.layer0.seen.tolist() == [1, 2]


def test_a_function_sees_changes_to_a_loaded_model_that_it_calls():
    opscript.script(Scale(2).train(False)).save(file := io.BytesIO())
    model = opscript.load(io.BytesIO(file.getvalue()))
    function = opscript.script(lambda x: model(x) + 1)
    assert function(X).tolist() == [3, 5]
    model.weight = np.ones(2, np.float32)
    assert function(X).tolist() == [2, 3]


def test_a_scripted_module_keeps_no_weight_that_was_replaced():
    scripted = opscript.script(module := Scale(2))
    scripted(X)
    old, module._parameters["weight"] = weakref.ref(module.weight), np.ones(2, np.float32)
    assert scripted(X).tolist() == [1, 2]
    gc.collect()
    assert old() is None


class Bounds(NamedTuple):
    low: int
    high: int


class Ordered(Bounds):
    def __new__(cls, first, second):
        return super().__new__(cls, min(first, second), max(first, second))


def test_a_named_tuple_may_have_a_new_of_its_own():
    def make(a: int, b: int):
        return Ordered(a, b)

    made = opscript.script(make, backend="python")(5, 2)
    assert made == (2, 5) and type(made) is Ordered
