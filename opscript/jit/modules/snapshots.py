"""Live modules as they are now, made into the objects that loading gives. That is what is saved, or frozen."""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Iterable

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.ir import Graph, Value
from opscript.jit import frontend
from opscript.jit.frontend.assumptions import EXPORTED, Live, Slot, base_class, named_modules
from opscript.jit.frontend.hooks import has_hooks
from opscript.jit.frontend.modules import SCRIPTS_ITS_BASE, find_member
from opscript.jit.frontend.python_objects import as_data
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.lifting import is_module_constant, state_of
from opscript.jit.modules.live import LiveFunction
from opscript.jit.modules.module import WITH_HOOKS, Compiled, Module, complete_class, declare_class
from opscript.jit.runtime.function import ScriptFunction
from opscript.types import BOOL, TENSOR, Array, Type, join, type_of
from opscript.types.checking import has_type
from opscript.types.containers import map_leaves


def exported_names(cls: type) -> list[str]:
    members = {
        name: each
        for base in cls.__mro__[::-1]
        if SCRIPTS_ITS_BASE not in vars(base)
        for name, each in vars(base).items()
    }
    return [name for name, member in members.items() if name != "forward" and _is_exported(member)]


def method_names(module: Live) -> list[str]:
    """Those that scripting a module compiles: its `forward`, and the ones marked with `export`."""
    has_forward = "forward" in vars(module) or find_member(module, "forward")[0] not in (None, base_class(module))
    return ["forward"] * has_forward + exported_names(type(module))


def _is_exported(member: object) -> bool:
    marks = vars(member) if isinstance(member, types.FunctionType) else {}
    return EXPORTED in marks or str(marks.get("_torchscript_modifier")).startswith("export")


def _methods(module: Live, extra: Iterable[str] = ()) -> list[frontend.Method]:
    names = dict.fromkeys([*method_names(module), *extra])
    has_own_call = has_hooks(module) or find_member(module, "__call__")[0] is not base_class(module)
    return [frontend.Method(module, name) for name in [*names, *["__call__"] * ("forward" in names and has_own_call)]]


def snapshot_module(root: Live, backend: str, copy: bool = False, extra: Iterable[str] = ()) -> Module:
    """With the methods of those submodules that can also run by themselves. `extra` names more of the root's."""
    needed = _methods(root, extra)
    inner = {id(module): module for _, module in named_modules(root) if module is not root}
    wanted = [method for module in inner.values() for method in _methods(module)]
    methods = [
        (method, compiled)
        for method, compiled in zip([*needed, *wanted], frontend.compile_methods(needed, wanted))
        if compiled and (method.module is root or not _calls_python(compiled[0]))
    ]
    snapshot = _Snapshot([graph for _, (graph, _) in methods], [root], backend, copy)
    for (module, name), (graph, signature) in methods:
        layout = snapshot.twins[id(module)].__layout__
        graph.parameters.insert(0, Value(layout.type, "self"))
        first = inspect.Parameter("_" if "self" in signature.parameters else "self", inspect.Parameter.POSITIONAL_ONLY)
        compiled = Compiled(graph, inspect.Signature([first, *signature.parameters.values()]))
        layout.methods[WITH_HOOKS if name == "__call__" else name] = lambda compiled=compiled: compiled  # type: ignore[misc]
    snapshot.complete()
    return snapshot.twins[id(root)]


def snapshot_function(function: LiveFunction) -> ScriptFunction:
    if isinstance(source := function.source, frontend.Method):
        (compiled,) = filter(None, frontend.compile_methods([source]))
    else:
        compiled = frontend.compile_python_function(source)
    _Snapshot([compiled[0]], [], function.backend, copy=False).complete()
    made = ScriptFunction(*compiled, function.backend)
    made.__doc__ = vars(function).get("__doc__")
    return made


def _calls_python(graph: Graph) -> bool:
    return any(node.kind == "py::call" for callee in graph.callees() for node in callee.nodes())


class _Snapshot:
    """Takes over the graphs: each live module in them gives way to its twin."""

    def __init__(self, graphs: list[Graph], roots: list[Live], backend: str, copy: bool) -> None:
        self.model, self.twins = Model(backend), dict[int, Module]()
        self._copy, self._serial = copy, itertools.count()
        self._arrays: dict[int, Array | CudaArray] = {}  # by the id of the tensor, so that tied weights stay tied
        graphs = list(dict.fromkeys(callee for graph in graphs for callee in graph.callees()))
        for root in roots:
            self._twin(root)
        for slot, type_, _ in state_of(graphs).values():
            self._add(slot, type_)
        for node in [node for graph in graphs for node in graph.nodes() if is_module_constant(node)]:
            twin = node.attributes["value"] = self._twin(node.attributes["value"])
            node.output.type = twin.__layout__.type

    def _twin(self, module: Live) -> Module:
        if id(module) in self.twins:
            return self.twins[id(module)]
        cls = declare_class(f"scripted.{type(module).__name__}_{next(self._serial)}", self.model, Module)
        twin = self.twins[id(module)] = cls()
        layout = twin.__layout__
        layout.parameters += [name for name, tensor in module._parameters.items() if tensor is not None]
        layout.buffers += [name for name, tensor in module._buffers.items() if tensor is not None]
        layout.non_persistent_buffers += sorted(vars(module).get("_non_persistent_buffers_set", ()))
        self._add(Slot(module, "training"), BOOL)
        for name in layout.parameters + layout.buffers:
            self._add(Slot(module, name), TENSOR)
        for name, child in module._modules.items():
            if child is not None:
                vars(twin)[name] = self._twin(child)
                layout.attributes[name] = vars(twin)[name].__layout__.type
        settings = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
        layout.constants |= {name: value for name, value in settings if _is_setting(value) and name != "training"}
        return twin

    def _add(self, slot: Slot, type_: Type) -> None:
        twin = self._twin(slot.module)
        value = vars(twin)[slot.name] = map_leaves(self._data, slot.value, copy=True)
        twin.__layout__.attributes[slot.name] = type_ if has_type(value, type_) else join(type_, type_of(value))
        twin.__layout__.constants.pop(slot.name, None)

    def _data(self, leaf: object) -> object:
        if not isinstance(data := as_data(leaf), np.ndarray | CudaArray):
            return data
        if id(leaf) not in self._arrays:
            self._arrays[id(leaf)] = data.astype(data.dtype) if self._copy else data
        return self._arrays[id(leaf)]

    def complete(self) -> None:
        for twin in self.twins.values():
            complete_class(type(twin))
        if self._copy:
            self.model.freeze(*self.twins.values())


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))
