"""Bad arguments raise torch's classes, where NumPy's own would differ."""

import numpy as np
import pytest

from opscript.ops.core.registry import aten

ONE, MATRIX, HUGE = np.array(1.0), np.ones((2, 3)), 2**55
REFUSALS = [
    (RuntimeError, "zeros", [HUGE]),
    (MemoryError, "zeros", [HUGE]),
    (RuntimeError, "repeat", MATRIX, [HUGE, 1]),
    (RuntimeError, "neg", np.broadcast_to(ONE, HUGE)),
    (RuntimeError, "linspace", 0, 1, HUGE),
    (RuntimeError, "linspace", 0, 1, 2**62),
    (RuntimeError, "embedding_renorm_", MATRIX, np.ones(1), 1.0, 2.0),
    (RuntimeError, "bilinear", ONE, ONE, np.ones((1, 1, 1))),
    (IndexError, "diagonal", MATRIX, 0, HUGE, 1),
    (RuntimeError, "masked_fill", MATRIX, MATRIX > 0, 1j),
    (ValueError, "cross_entropy_loss", MATRIX, np.ones((1, 3))),
    (RuntimeError, "cross_entropy_loss", MATRIX, np.ones((2, 4))),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda refusal: refusal[1])
def test_refusal(refusal):
    error, name, *arguments = refusal
    with pytest.raises(error):
        aten[name](*arguments)


def test_a_diagonal_far_outside_is_empty():
    assert aten.diagonal(MATRIX, HUGE).shape == (0,)
