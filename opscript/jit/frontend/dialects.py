"""Whether a function means NumPy's arrays or torch's tensors where it does not say."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Iterator

import numpy as np

from opscript.jit.frontend import numpy_names, torch_names
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.session import Session
from opscript.ops.core import naming
from opscript.types import NDARRAY, SCALAR, TENSOR, GenericType, Type, contains

_TORCH_KEYWORDS = ("dim", "keepdim")


def _named(definition: Definition) -> Iterator[object]:
    """The objects that a function's free names and its annotations stand for."""
    for node in definition.mentions:
        if isinstance(node, ast.Name) and node.id not in definition.scope.variables:
            try:
                yield definition.resolve(node.id)
            except KeyError:
                continue
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (sys.modules.get(getattr(node, "module", None) or alias.name) for alias in node.names)


def _is_numpys(thing: object) -> bool:
    if isinstance(thing, types.ModuleType):
        return thing.__name__.partition(".")[0] == "numpy"
    return (
        numpy_names.path_of(getattr(thing, "__origin__", thing) if type(thing) is types.GenericAlias else thing)
        is not None
    )


def _is_torchs(thing: object) -> bool:
    return isinstance(thing, torch_names.TorchName) or torch_names.identify(thing) is not None


def uses_numpy(definition: Definition) -> bool:
    return any(map(_is_numpys, _named(definition)))


def _uses_torch(definition: Definition) -> bool:
    """A method or a keyword that only tensors have is one of torch's names too."""
    if any(map(_is_torchs, _named(definition))):
        return True
    nodes = definition.mentions
    if any(isinstance(node, ast.keyword) and node.arg in _TORCH_KEYWORDS for node in nodes):
        return True
    methods = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = {
        each.attr for each in methods if isinstance(each, ast.Attribute) and not _is_global(definition, each.value)
    }
    return any(naming.find_member("Tensor", name) for name in names - _known_to_python())


def _is_global(definition: Definition, node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id not in definition.scope.variables


@functools.cache
def _known_to_python() -> set[str]:
    return {name for cls in (np.ndarray, np.random.Generator, list, dict, set, str, float, int) for name in dir(cls)}


def _imports_torch(definition: Definition) -> bool:
    assert definition.globals is not None
    for thing in list(definition.globals.values()):
        if isinstance(thing, types.ModuleType) and thing.__name__.partition(".")[0] == "torch":
            return True
        if isinstance(thing, type) and (name := torch_names.identify(thing)) and name.path == "Tensor":
            return True
    return False


def _is_written_for_torch(definition: Definition) -> bool:
    return definition.globals is None or _imports_torch(definition) or _uses_torch(definition)


def means_arrays(definition: Definition) -> bool:
    """Whether an array that has no annotation is an ndarray here, and not a tensor."""
    if definition.means_arrays is None:
        definition.means_arrays = uses_numpy(definition) or not _is_written_for_torch(definition)
    return definition.means_arrays


def array_type(session: Session) -> Type:
    """What an array is where nothing declares it. The function that Python calls decides, unless it has modules."""
    entry = next((each for each in session.stack if each in session.given), None)
    return NDARRAY if entry and not session.assumptions.has_modules and means_arrays(entry) else TENSOR


def binding(definition: Definition, declared: Type | None) -> Type | None:
    """A declared type, unless it is one like `list[float]` in NumPy's code, whose lists may hold NumPy's scalars."""

    def holds_numbers(part: Type) -> bool:
        return isinstance(part, GenericType) and contains(part, lambda inner: inner in SCALAR.members)

    return None if declared and contains(declared, holds_numbers) and uses_numpy(definition) else declared
