"""From `FILE[:function]` to something callable that has a graph."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import math
import os
import sys
import typing
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import opscript
from opscript.errors import Error, did_you_mean


def split_source(source: str) -> tuple[Path, str]:
    file, colon, name = source.rpartition(":")
    return (Path(file), name) if colon and not os.path.exists(source) else (Path(source), "")


def open_function(source: str, backend: str = "native") -> Any:
    """A function of a Python file, a graph in text form, or a model or one of its methods."""
    path, name = split_source(source)
    if path.suffix == ".py":
        return _script(_import_file(path), name, path, backend)
    with path.open("rb") as stream:
        is_text = stream.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"graph")
    if is_text:
        return opscript.jit.from_graph(opscript.jit.parse_ir(path.read_text("utf-8-sig")), backend=backend)
    return _member(opscript.load(path, backend=backend), name, path)


def open_functions(path: Path, names: Iterable[str]) -> dict[str, object]:
    """Several functions of one Python file, or methods of one model, which then share its state."""
    if path.suffix == ".py":
        return {name: _script(_import_file(path), name, path, "native") for name in names}
    model = opscript.load(path)
    return {name: _member(model, name, path) for name in names}


def define_operators(modules: Iterable[str]) -> None:
    """Run what defines the user's own operators: Python files, modules and shared libraries."""
    for module in modules:
        if module.endswith((".so", ".dylib", ".dll")):
            opscript.library.load_library(module)
        elif module.endswith(".py"):
            _import_file(Path(module))
        else:
            sys.path.insert(0, os.getcwd())
            importlib.import_module(module)


def _import_file(path: Path) -> ModuleType:
    """Import a file as `python FILE` would find its neighbours, with the names that a source string has."""
    path.stat()
    if importlib.util.find_spec("torch") is None:  # opscript then answers to its name
        for suffix in (
            "",
            ".nn",
            ".nn.functional",
            ".nn.init",
            ".nn.utils.rnn",
            ".linalg",
            ".fft",
            ".special",
            ".jit",
            ".library",
        ):
            sys.modules[f"torch{suffix}"] = importlib.import_module(f"opscript{suffix}")
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path.resolve()):
        return sys.modules[path.stem]
    sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(path.stem + "_" * (path.stem in sys.modules), path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    predeclared = {name: getattr(typing, name) for name in typing.__all__}
    vars(module).update(predeclared, torch=opscript, Tensor=opscript.Tensor, math=math)
    spec.loader.exec_module(module)
    return module


def _script(module: ModuleType, name: str, path: Path, backend: str) -> Any:
    if not name:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        scripted = [key for key in own if isinstance(vars(module)[key], opscript.jit.ScriptFunction)]
        names = scripted or [key for key in own if inspect.isfunction(vars(module)[key])]
        if len(names) != 1:
            hint = f"choose one, as in {path}:{names[-1]}" if names else None
            raise Error(f"{path} has {len(names)} functions{': ' * bool(names)}{', '.join(names)}", help=hint)
        (name,) = names
    function = _member(module, name, path)
    if isinstance(function, opscript.jit.ScriptFunction):
        return opscript.jit.ScriptFunction(function.graph, function.signature, backend)
    return function if hasattr(function, "graph") else opscript.script(function, backend=backend)


def _member(owner: object, dotted: str, path: Path) -> Any:
    for name in filter(None, dotted.split(".")):
        if not hasattr(owner, name):
            raise Error(f"{path} has no '{dotted}'", help=did_you_mean(name, dir(owner)))
        owner = getattr(owner, name)
    if not callable(owner):
        raise Error(f"'{dotted}' in {path} is not a function" if dotted else f"{path} has weights, and no code to run")
    return owner
