"""The device in a tensor's type."""

import numpy as np
import pytest
from on_gpu import down, up

import opscript
from opscript import jit, types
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
