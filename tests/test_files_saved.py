"""Our own format, and pickling."""

import dataclasses
import enum
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from model_files import unzipped, zipped

import opscript
from opscript import Tensor

backends = pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
COLUMN, REVERSED = TABLE[:, 1], TABLE[::-1, ::-1]
SEEN = [1]


class Side(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Found(NamedTuple):
    values: Tensor
    side: Side


@dataclasses.dataclass
class Scale:
    factor: float

    def apply(self, x: Tensor) -> Tensor:
        return x * self.factor


class OutOfRange(ValueError):
    pass


DOUBLE = Scale(2.0)


def pick(α: Tensor, side: Side = Side.HIGH, *, scale: Scale = DOUBLE, limit: float = float("inf")):
    """One side of each row."""
    if limit < 0:
        raise OutOfRange("negative")
    values = α.max(1).values if side == Side.HIGH else α.min(1).values
    return Found(scale.apply(values), side), (α + COLUMN).max(1), Scale(limit)


def saved(function):
    opscript.save(function, file := io.BytesIO())
    return file.getvalue()


def through_a_file(function, backend="python"):
    return opscript.load(io.BytesIO(saved(function)), backend=backend)


def in_another_process(code, *arguments):
    command = [sys.executable, "-c", f"import sys, pickle, numpy as np, opscript\n{code}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@backends
def test_a_function_keeps_its_signature_defaults_and_classes(backend):
    scripted = opscript.script(pick, backend=backend)
    for function in (through_a_file(scripted, backend), pickle.loads(pickle.dumps(scripted))):
        found, best, scale = function(α=X)
        assert type(found) is Found and found.values.tolist() == [4, 10] and found.side is Side.HIGH
        assert best.indices.tolist() == [2, 2] and scale == Scale(float("inf"))
        assert function(X, Side.LOW, scale=Scale(3.0))[0].values.tolist() == [0, 9]
        assert (function.__name__, function.__doc__, function.backend) == ("pick", pick.__doc__, backend)
        with pytest.raises(OutOfRange, match="negative"):
            function(X, limit=-1.0)


def test_the_file_from_version_1_loads_with_stand_ins_and_no_import():
    in_another_process(
        """
function = opscript.load(sys.argv[1], backend="python")
x = np.arange(6, dtype=np.float32).reshape(2, 3)
found, best, scale = pickle.loads(pickle.dumps(function(x)))
assert (type(found).__name__, found.values.tolist(), found.side.name) == ("Found", [4, 10], "HIGH")
assert best.values.tolist() == [11, 14] and scale.factor == float("inf")
scale.factor = 3.0
assert function(x, type(found.side).LOW, scale=scale)[0].values.tolist() == [0, 9]
assert type(found).__module__ not in sys.modules
try:
    function(x, limit=-1.0)
except ValueError as error:
    assert type(error).__name__ == "OutOfRange"
else:
    raise SystemExit("no error")
""",
        Path(__file__).with_name("data") / "version_1.opscript",
    )


def test_state_is_copied_and_what_was_shared_still_is():
    def step():
        TABLE.add_(1)
        SEEN.append(len(SEEN))
        return COLUMN.sum().item(), REVERSED[0, 0].item(), len(SEEN)

    function = through_a_file(opscript.script(step))
    assert [function(), function()] == [(18, 12, 2), (21, 13, 3)]
    assert TABLE[0, 0] == 0 and SEEN == [1]


def test_a_small_view_does_not_save_its_whole_base():
    column = np.ones((1000, 1000), np.float32)[:, 3]
    data = saved(opscript.script(lambda x: x + column))
    assert len(data) < 10_000 and opscript.load(io.BytesIO(data), backend="python")(column).sum() == 2000


def test_saving_is_reproducible():
    assert saved(opscript.script(pick)) == saved(opscript.script(pick))


def outside(n: int) -> int:
    return os.getpid() * 0 + n


def test_a_call_back_to_python_pickles_but_does_not_save():
    ignored = opscript.jit.ignore(outside)

    def calls_out(n: int) -> int:
        return ignored(n) + 1

    function = opscript.script(calls_out)
    assert pickle.loads(pickle.dumps(function))(2) == 3
    with pytest.raises(opscript.FormatError, match="call back to Python"):
        saved(function)


def test_a_graph_that_reaches_for_the_interpreter_is_refused():
    members = unzipped(saved(opscript.script(pick)))
    members["graphs/0.ir"] = members["graphs/0.ir"].replace(b'name="factor"', b'name="__class__"')
    with pytest.raises(opscript.FormatError, match="__class__"):
        opscript.load(io.BytesIO(zipped(members)))


def test_a_failure_at_any_write_leaves_the_old_file(tmp_path, monkeypatch):
    from opscript.jit.loading.saved import container

    function, path = opscript.script(pick), tmp_path / "model.opscript"
    path.write_bytes(b"old")
    path.chmod(0o640)

    class Failing(io.FileIO):
        def write(self, data):
            if next(countdown, None) is None:
                raise OSError(28, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(container, "open", Failing, raising=False)
    for writes in range(1000):
        countdown = iter(range(writes))
        try:
            opscript.save(function, path)
            break
        except OSError:
            assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"old"
    assert writes > 5 and path.read_bytes() == saved(function) and path.stat().st_mode & 0o777 == 0o640


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="scripted function or a loaded model"):
        opscript.save(pick, tmp_path / "model.opscript")
    with pytest.raises(TypeError, match="BytesIO"):
        opscript.load(b"PK")
    with pytest.raises(FileNotFoundError, match="absent/model.opscript"):
        opscript.save(opscript.script(pick), tmp_path / "absent" / "model.opscript")
