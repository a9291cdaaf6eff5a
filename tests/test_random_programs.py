import pytest
import random_programs


@pytest.mark.parametrize("seed", range(12))
def test_the_backends_agree(seed):
    report = random_programs.check(seed)
    assert report is None, report
