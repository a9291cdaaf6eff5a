"""The device in a tensor's type."""

import numpy as np
import pytest
from on_gpu import down, up

import opscript
from opscript import jit, types
from opscript.jit.passes.specialize import specialize
from opscript.schema import parse_type

X = np.ones((2, 3), "float32")


def test_a_device_is_written_after_the_sizes():
    for text in ("Float(n, 3, device=cuda:0)", "Shaped(..., device=cuda:1)", "Long(device=cpu)"):
        assert str(parse_type(text)) == text
    for text in ("Float(device=cpu, 3)", "Float(3, place=cpu)", "Float(device=tpu)"):
        with pytest.raises(opscript.Error, match="device"):
            parse_type(text)


def test_a_type_with_no_device_holds_all():
    there, here, either = map(parse_type, ("Float(3, device=cuda)", "Float(3, device=cpu)", "Float(3)"))
    assert types.join(there, here) == either and types.meet(there, here) is types.NEVER
    assert types.is_subtype(there, either) and not types.is_subtype(either, there)


def test_a_call_is_checked_against_it():
    f = jit.from_graph(
        jit.parse_ir("graph(%x : Float(n, 3, device=cuda)):\n  %y : Tensor = aten::neg(%x)\n  return (%y)")
    )
    assert (down(f(up(X))) == -1).all()
    with pytest.raises(TypeError, match=r"must be Float\(n, 3, device=cuda:0\)"):
        f(X)


MOVES = """
def f(x):
    y = (x + torch.ones(3)).softmax(1)
    back = y.cpu() * 2
    return y, back, back.cuda(), torch.zeros(2, device="cpu"), y.is_cuda, back.is_cuda
"""


@pytest.mark.parametrize("infer", [jit.infer_shapes, specialize])
def test_devices_are_inferred(infer):
    graph = infer(opscript.CompilationUnit(MOVES).f.graph, [parse_type("Float(n, 3, device=cuda)")])
    inferred = graph.outputs[0].type.items
    assert str(inferred[0]) == "Float(n, 3, device=cuda:0)"
    assert [each.device for each in inferred[:4]] == ["cuda:0", "cpu", "cuda:0", "cpu"]
    *tensors, first, second = jit.from_graph(jit.parse_ir(str(graph)))(up(X))
    assert [each.device for each in tensors] == ["cuda:0", "cpu", "cuda:0", "cpu"] and (first, second) == (True, False)
