"""From functions and their declared inputs to the files of a library."""

from __future__ import annotations

import functools
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opscript import types
from opscript.codegen.bindings import standalone as c_source
from opscript.codegen.bindings.listing import Entry
from opscript.codegen.bindings.output import replace_files
from opscript.codegen.native.cpu import target
from opscript.codegen.native.cpu.device import Cpu
from opscript.codegen.native.cpu.families import Family, family_named
from opscript.codegen.native.emit.frame import Frame, Host
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.c import entry, state
from opscript.codegen.native.hosts.c.constants import Constants
from opscript.codegen.native.hosts.c.host import Library
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.plan import Plan, Storage
from opscript.codegen.native.runtime import processor
from opscript.codegen.native.runtime.ahead import Packing
from opscript.codegen.native.runtime.objects import object_code
from opscript.codegen.native.runtime.standalone import support
from opscript.codegen.native.signature import ArraySpec, FixedSpec, ListSpec, NumberSpec, SequenceSpec, Spec, leaves
from opscript.errors import Error, Span, VerifyError
from opscript.ir import Graph
from opscript.jit.api import script
from opscript.jit.frontend.assumptions import is_module
from opscript.jit.modules.module import Module as LoadedModule
from opscript.jit.modules.scripted import ScriptModule, saved_form
from opscript.jit.passes.scripted_kernels import call_scripted_kernels
from opscript.jit.passes.specialize import inline
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import GenericFunction
from opscript.jit.runtime.native.compilation import always_raises
from opscript.jit.runtime.native.inputs import InputType, declared_specs, type_given
from opscript.jit.runtime.native.outcomes import Obstacles
from opscript.jit.standalone import messages
from opscript.jit.standalone.state import find_state, with_explicit_state
from opscript.jit.standalone.toolchain import Toolchain
from opscript.jit.standalone.versions import Function, State, find_versions
from opscript.ops.library.c_kernels import TABLE_SYMBOL, kernel_at
from opscript.ops.library.c_types import c_type
from opscript.schema import FunctionSchema, parse_schema
from opscript.types import TupleType, Type, contains_tensor

Inputs = Sequence[InputType]
_ASK_THE_GRAPH = "`opscript graph` with the same input types tells which shapes cannot work"


def build(
    source: object,
    input_types: Inputs | Mapping[str, Inputs] = (),
    *,
    namespace: str,
    out: str | os.PathLike[str] = ".",
    cpu: str | None = None,
    typical_sizes: Mapping[str, int] | None = None,
    link: Sequence[str | os.PathLike[str]] = (),
    winograd: bool = False,
    static: bool = False,
    cmake: bool = False,
) -> list[Path]:
    """Write `libNS.so` and `NS.h` into the folder `out`, and return their paths. If anything is refused, write nothing.

    `source` is a function or a model. With a mapping from names to input types, it is whatever has those functions or
    methods. `typical_sizes` are what symbolic sizes are tuned for, and `link` the C or C++ sources of your own kernels.
    """
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", namespace):
        raise Error(f"the namespace '{namespace}' is no identifier of C's")
    family = family_named(cpu, processor.host())
    machine = family.target
    if not winograd:  # its filters are up to four times the size
        machine = machine._replace(tuning=machine.tuning._replace(winograd_gain=math.inf))
    with tempfile.TemporaryDirectory() as folder:
        toolchain = Toolchain(family, Path(folder))
        builder = _Builder(namespace, family, machine, _chosen(source, input_types), typical_sizes or {})
        files = builder.files(toolchain, [Path(each).resolve(strict=True) for each in link], static)
    if cmake:
        files[f"{namespace}Config.cmake"] = c_source.cmake(namespace, static).encode()
    Path(out).mkdir(parents=True, exist_ok=True)
    replace_files(contents := {Path(out, name): data for name, data in files.items()})
    return list(contents)


def _chosen(source: object, input_types: Inputs | Mapping[str, Inputs]) -> dict[str, tuple[ScriptFunction, Inputs]]:
    if callable(source) and is_module(source) and not isinstance(source, ScriptModule):
        source = script(source)
    if isinstance(source, ScriptModule):
        source = saved_form(source)
    if isinstance(source, LoadedModule) and not isinstance(input_types, Mapping):
        input_types = {"forward": input_types}
    if isinstance(input_types, Mapping):
        members = {name: source[name] if isinstance(source, Mapping) else getattr(source, name) for name in input_types}
        return {name: (_scripted(member, input_types[name]), input_types[name]) for name, member in members.items()}
    function = _scripted(source, input_types)
    return {getattr(function, "attribute", function.__name__): (function, input_types)}


def _scripted(function: object, given: Inputs) -> ScriptFunction:
    if not callable(function):
        raise TypeError(f"a {type(function).__name__} cannot be built: it is neither a function nor a model")
    scripted = function if isinstance(function, ScriptFunction) else script(function)
    if not isinstance(scripted, GenericFunction):
        return scripted
    found = {name: type_given(each) for name, each in zip(scripted.signature.parameters, given) if each is not None}
    # A tensor's type names no library, so the function says what an array is to it.
    return scripted.for_types(
        {name: found[name] for name in scripted.open_names if name in found and not contains_tensor(found[name])}
    )


class _Builder:
    def __init__(
        self,
        namespace: str,
        family: Family,
        machine: target.Target,
        chosen: Mapping[str, tuple[ScriptFunction, Inputs]],
        typical: Mapping[str, int],
    ) -> None:
        self.family, self.machine = family, machine
        self.library = Library(namespace, Constants(f"{namespace}_constants"), {})
        graphs = [inline(call_scripted_kernels(function.graph)) for function, _ in chosen.values()]
        slots = find_state(graphs)
        self.initial: State = tuple(slot.initial for slot in slots.values())
        self.functions: dict[Function, ScriptFunction] = {}
        for graph, (name, (function, given)) in zip(graphs, chosen.items()):
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
                raise Error(f"'{name}' is no identifier of C's", help="give the function a name, in a mapping")
            specs = declared_specs(graph, function.signature, given)
            explicit = with_explicit_state(graph, slots, len(_returns(graph)))
            self.functions[Function(name, explicit, specs, machine.tuning.lowering, typical)] = function
        if refused := find_versions(list(self.functions), self.initial):
            raise _refusal(refused)

    def files(self, toolchain: Toolchain, sources: Sequence[Path], static: bool) -> dict[str, bytes]:
        namespace, constants, kernels = self.library
        exports = [
            c_source.Export(self._entry(function), f"{namespace}_{function.name}_version0")
            for function in self.functions
        ]
        modules = [
            module for function, export in zip(self.functions, exports) for module in self._modules(function, export)
        ]
        first_to_run = [support(self.family.baseline.target, modules)]
        first_to_run += [state.define_handle(namespace, self.initial, constants)] if self.initial else []
        objects: list[str] = []
        for group, machine in ((modules, self.machine), (first_to_run, self.family.baseline.target)):
            for module in group:
                objects.append(f"{namespace}{len(objects)}.o")
                (toolchain.folder / objects[-1]).write_bytes(object_code(str(module), machine))
        # Each glue file of the user's has a table of kernels, under the name that ours has too.
        tables = [f"{namespace}_table{position}" for position in range(len(sources))]
        objects += [
            toolchain.compile(path, f"{table}.o", f"-D{TABLE_SYMBOL}={table}") for path, table in zip(sources, tables)
        ]
        called = [c_source.Kernel(str(each.schema), Path(each.library).name) for each in map(kernel_at, kernels)]
        listing = c_source.Listing(namespace, exports, bool(self.initial), self.family.tested_features, called, tables)
        header = c_source.header(listing).encode()
        (toolchain.folder / f"{namespace}.h").write_bytes(header)
        with (toolchain.folder / "constants.bin").open("wb") as file:
            file.writelines(constants.pieces)
        (toolchain.folder / "glue.c").write_text(c_source.glue(listing, constants.symbol, "constants.bin"), "utf-8")
        objects.append(toolchain.compile(Path("glue.c"), f"{namespace}_glue.o"))
        files = {f"{namespace}.h": header}
        files[f"lib{namespace}.so"] = toolchain.link(objects, f"lib{namespace}.so", listing.public_symbols())
        if static:
            files[f"lib{namespace}.a"] = toolchain.archive(objects, f"lib{namespace}.a")
        return files

    def _entry(self, function: Function) -> Entry:
        schema, span = self._schema(function), function.graph.exit_span
        return Entry(
            schema,
            span or Span(function.name, 1, 0, 0, ""),
            {},
            c_kernels={None: f"{self.library.namespace}_{function.name}"},
        )

    def _schema(self, function: Function) -> FunctionSchema:
        scripted = self.functions[function]
        working = [version for version in function.versions if not always_raises(version.found)]
        if not working:
            raise VerifyError(f"{function.name} can only fail on inputs of these types", help=_ASK_THE_GRAPH)
        written = {
            at
            for version in working
            for at, each in enumerate(version.plan.arguments)
            if isinstance(each, Storage) and each.is_written
        }
        arguments, first = [], 0
        for name, spec in zip(scripted.signature.parameters, function.specs):
            count = len(list(leaves([spec])))
            if not isinstance(spec, FixedSpec):
                mark = f"(a{first}!)" if not written.isdisjoint(range(first, first + count)) else ""
                arguments.append(f"{str(_type_in_schema(spec)).replace('Tensor', f'Tensor{mark}')} {name}")
            first += count
        returns = []
        for position, name in enumerate(_returns(scripted.graph)):
            found = [
                each.found.graph.result_types()[0].children[position]
                for each in working
                if each.found.graph.result_types()
            ]
            if c_type(type_ := types.erase_shapes(types.join(*found))) is None or type_ is types.SCALAR:
                raise VerifyError(
                    f"a library cannot return the type {type_}, as {function.name} does", function.graph.exit_span
                )
            returns.append(f"{str(type_)} {name}".strip())
        return parse_schema(
            f"{self.library.namespace}::{function.name}({', '.join(arguments)}) -> ({', '.join(returns)})"
        )

    def _modules(self, function: Function, export: c_source.Export) -> Iterator[Module]:
        symbols = [f"{export.symbol[:-1]}{position}" for position in range(len(function.versions))]
        taken = [spec for spec in function.specs if not isinstance(spec, FixedSpec)]
        for version, symbol, otherwise in zip(function.versions, symbols, [*symbols[1:], None]):
            describe = functools.partial(messages.describe, formulas=version.found.sizes)
            described = entry.Entry(symbol, otherwise, export.entry.schema, taken, version.state, describe)
            try:
                yield entry.emit_module(
                    version.plan, described, self.library, functools.partial(self._device, version.plan)
                )
            except Unsupported as error:
                raise _refusal({function: Obstacles({None: str(error)})}) from None

    def _device(self, plan: Plan, frame: Frame, host: Host) -> Cpu:
        """Its weights are packed now, on this machine."""
        cpu = Cpu(plan, self.machine, frame, host)
        Packing(cpu, processor.host()).compile_and_run()
        return cpu


def _type_in_schema(spec: Spec) -> Type:
    match spec:
        case ArraySpec():
            return types.TENSOR
        case NumberSpec(cls):
            return types.type_of(cls())
        case ListSpec(cls):
            return types.list_of(types.type_of(cls()))
    assert isinstance(spec, SequenceSpec)
    return TupleType(tuple(map(_type_in_schema, spec.items)), getattr(spec.cls, "_fields", None))


def _returns(graph: Graph) -> list[str]:
    """The name of each of the schema's returns. A tuple of several items is as many returns."""
    match graph.result_types():
        case [TupleType(items, fields)] if len(items) > 1:
            return list(fields or [""] * len(items))
        case found:
            return [""] * len(found) if found != [types.NONE] else []


def _refusal(refused: Mapping[Function, Obstacles]) -> VerifyError:
    problems = [
        VerifyError(
            f"{node.kind if node else function.name}: {reason}", node.span if node else function.graph.exit_span
        )
        for function, obstacles in refused.items()
        for node, reason in obstacles.reasons.items()
    ]
    lines = dict.fromkeys(map(str, problems))
    return VerifyError("a library can hold only native code, and this has none:\n" + "\n".join(lines))
