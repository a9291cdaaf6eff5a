"""The script's own loops: checks that leave them, and loops that become nests, change nothing that can be seen."""

import numpy as np
import pytest
import random_loops
from native_programs import agree

from opscript.codegen.native.passes import loops

rng = np.random.default_rng(0)


@pytest.fixture
def any_loop_is_worth_a_nest(monkeypatch):
    monkeypatch.setattr(loops, "_WORTH_A_NEST", 0)
    monkeypatch.setattr(loops, "_WORTH_A_GATHER", 0)


@pytest.mark.usefixtures("any_loop_is_worth_a_nest")
@pytest.mark.parametrize("seed", range(25))
def test_random_loops_agree_with_the_interpreter(seed):
    agree(random_loops.program(seed), *random_loops.calls(seed), stays_native=False)
