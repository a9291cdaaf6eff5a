"""A flat program as a module, whose submodules hold the state under its dotted names."""

from __future__ import annotations

import inspect
import itertools

from opscript.formats.archive import expecting
from opscript.formats.programs import Program, Role
from opscript.ir import Kind, Value
from opscript.jit.modules.freezing import Model
from opscript.jit.modules.module import Compiled, Module, ScriptObject, complete_class, declare_class
from opscript.types import TENSOR, Type


def module_of(program: Program, model: Model) -> ScriptObject:
    """Takes over the program's graph: the inputs for its state become reads of attributes."""
    graph, count, serial = program.graph, len(program.state), itertools.count()
    body, graph.body = graph.body, []

    def new_module(name: str) -> tuple[ScriptObject, Value]:
        cls = declare_class(name, model, Module)
        return cls(), Value(cls.__layout__.type)

    def attach(path: tuple[str, ...], content: object, value: Value, type_: Type) -> None:
        owner, owner_value = modules[path[:-1]]
        owner.__layout__.attributes[path[-1]] = type_
        vars(owner)[path[-1]] = content
        value.node = graph.add(Kind.GET_ATTR, [owner_value], name=path[-1])
        value.node.outputs.append(value)

    modules: dict[tuple[str, ...], tuple[ScriptObject, Value]] = {(): new_module("exported.Program")}
    with expecting("the program's state"):
        for entry, value in zip(program.state, graph.inputs):
            path = tuple(entry.name.split("."))
            for prefix in (path[:length] for length in range(1, len(path))):
                if prefix not in modules:
                    child, child_value = modules[prefix] = new_module(f"exported.Module_{next(serial)}")
                    attach(prefix, child, child_value, child_value.type)
            attach(path, entry.tensor, value, TENSOR)
            layout = modules[path[:-1]][0].__layout__
            if entry.role is not Role.ATTRIBUTE:
                (layout.parameters if entry.role is Role.PARAMETER else layout.buffers).append(path[-1])
            if entry.role is Role.NON_PERSISTENT_BUFFER:
                layout.non_persistent_buffers.append(path[-1])
        root, this = modules[()]
        this.name = "self"
        graph.inputs[:count] = [this]
        graph.body += body
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        forward = Compiled(graph, inspect.Signature([first, *program.signature.parameters.values()]))
        root.__layout__.methods["forward"] = lambda: forward
        for module, _ in modules.values():
            complete_class(type(module))
    model.missing_operators |= program.missing_operators
    model.freeze(root)
    return root
