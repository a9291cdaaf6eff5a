"""What `help`, a type checker and IPython make of scripted functions and operators."""

import inspect
import os
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

import opscript
from opscript import Tensor


def scale(x: Tensor, k: int = 2) -> Tensor:
    """Multiply by k."""
    return x * k


def test_help_shows_the_signature_and_the_docstring():
    scripted = opscript.script(opscript.script(scale), backend="python")
    assert inspect.signature(scripted) == inspect.signature(scale)
    text = pydoc.plain(pydoc.render_doc(scripted))
    spellings = "x: opscript.Tensor, k: int = 2", "Tensor x, int k=2", "x: Tensor, k: int = 2"  # 3.11, 3.13 and 3.14
    assert any(f"scale({parameters})" in text for parameters in spellings)
    assert "Multiply by k." in text


def test_help_on_an_operator_shows_its_schema():
    @opscript.op("tools::shift(Tensor x, int by=1) -> Tensor")
    def shift(x, by):
        return x + by

    text = pydoc.plain(pydoc.render_doc(shift))
    assert "tools::shift(Tensor x, int by=1)" in text and "partial" not in text


def test_a_misspelt_name_in_jit_gets_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean 'infer_shapes'"):
        _ = opscript.jit.infer_shape


TYPED = """
from typing import assert_type
import numpy as np
import opscript
from opscript import Tensor, jit

@jit.script
def scale(x: Tensor, k: int = 2) -> Tensor: return x * k
@opscript.script(backend="python")
def name(n: int) -> str: return str(n)
@jit.ignore
def count(text: str) -> int: return len(text)

assert_type(scale(opscript.ones(2), k=3), Tensor)
assert_type(count(name(1)), int)
assert_type(jit.to_mlir(scale.graph, ["Float(n)", None]), str)
scale(np.ones(2), k=3), scale(x=np.ones(2))
name("1")  # type: ignore[call-overload]
opscript.load(3)  # type: ignore[arg-type]
opscript.op(3)  # type: ignore[call-overload]
jit.scrip  # type: ignore[attr-defined]
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_type_checker_sees_signatures(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(TYPED)
    (tmp_path / "opscript").symlink_to(Path(opscript.__file__).parent)
    run("mypy", "--strict", "--follow-imports=silent", "user.py", cwd=tmp_path)


def test_scripting_in_ipython(tmp_path):
    pytest.importorskip("IPython")
    cell = "import opscript\n@opscript.script\ndef f(n: int): return n * 21\nprint(f(2))"
    assert run("IPython", "-c", cell, env=os.environ | {"IPYTHONDIR": str(tmp_path)}).endswith("42\n")


def test_type_checkers_are_told_of_every_name_in_jit():
    source = inspect.getsource(opscript.jit)
    assert [name for name in dir(opscript.jit) if f" import {name} as {name}\n" not in source] == []
