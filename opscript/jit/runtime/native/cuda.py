"""The native backend for calls that involve a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from attrs import evolve

from opscript.codegen.native import signature
from opscript.codegen.native.cuda import device
from opscript.codegen.native.cuda.target import VECTOR_BYTES
from opscript.codegen.native.cuda.writer import name_of
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.hosts.cpython.cuda import CudaHost
from opscript.codegen.native.hosts.cpython.entry import emit_module
from opscript.codegen.native.hosts.cpython.failures import TakeOver
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.plan import Home, Plan, Return, all_steps, touched
from opscript.codegen.native.runtime import ptx
from opscript.codegen.native.signature import ArraySpec, Spec
from opscript.cuda import arrays, driver
from opscript.cuda.arrays import CudaArray, device_arrays
from opscript.ir import Block, Graph, Kind, Node
from opscript.jit.passes.effects import may_write_tensors
from opscript.jit.runtime.devices import in_python
from opscript.jit.runtime.native import cached, compilation, partition
from opscript.jit.runtime.native.dispatch import Dispatcher
from opscript.jit.runtime.native.outcomes import Compiled
from opscript.jit.runtime.native.signatures import Description, History
from opscript.jit.runtime.native.versions import Describe
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.devices import CPU, placed
from opscript.types import contains_tensor
from opscript.types.containers import leaves


class _Description(Description):
    """All the tensors must be on one device. With none, the code is for `home`."""

    def __init__(self, home: str, arguments: Sequence[object], history: History) -> None:
        tensors = (leaf for leaf in leaves(arguments) if isinstance(leaf, CudaArray | np.ndarray | np.generic))
        devices = {each.device for each in tensors} or {home}
        if len(devices) > 1:
            raise Unsupported("its tensors are on different devices")
        (self.device,) = devices
        super().__init__(arguments, history)

    def describe(self, value: object, place: tuple[int, ...]) -> Spec:
        if not isinstance(value, CudaArray):
            return super().describe(value, place)
        spec = super().describe(arrays.as_if_on_the_host(value), place)
        assert isinstance(spec, ArraySpec)
        is_aligned = arrays.address_of(value.layout) % VECTOR_BYTES == 0
        is_steady = not self.history.varies((place, "alignment"), is_aligned)
        return evolve(spec, alignment=VECTOR_BYTES) if is_aligned and is_steady else spec


def _freeze_literals(plan: Plan, graph: Graph) -> None:
    """A kernel may read a copy of an array that an operator's rule has made, but not of one that the program holds."""
    constants = [node.output.constant for node in graph.nodes() if node.kind == Kind.CONSTANT]
    held, steps = {id(leaf) for leaf in leaves(constants)}, list(all_steps(plan.steps))
    returned = {storage for step in steps if isinstance(step, Return) for storage in touched(step)}
    nests = [nest for compute in plan.computes() for nest in compute.nests]
    used = [*map(touched, steps), *({*nest.reads(), *nest.writes(), *nest.evidence()} for nest in nests)]
    for storage in {each for storages in used for each in storages if each.home is Home.SHARED}:
        if id(storage.array) in held or storage.is_written or storage in returned:
            raise Unsupported("it uses an array that lies on the host")
        storage.home = Home.FROZEN


def _compile(graph: Graph, description: Description) -> Compiled:
    assert isinstance(description, _Description)
    if description.device == CPU:
        return cached.compile_native(graph, description)
    gpu = driver.gpu_named(description.device)
    machine = device.target_of(gpu)

    def emit(plan: Plan, take_over: TakeOver) -> tuple[Module, list[object], device.Cuda]:
        _freeze_literals(plan, graph)
        pairs = zip(plan.arguments, signature.leaves(description.specs))
        aligned = [storage for storage, spec in pairs if isinstance(spec, ArraySpec) and spec.alignment > 1]
        make_device = functools.partial(device.Cuda, plan, gpu, machine, aligned)
        make_host = functools.partial(CudaHost, gpu, ptx.destructor(), take_over)
        module, objects, cuda = emit_module(plan, description.specs, make_device, make_host)
        if names := list(map(name_of, range(len(cuda.kernels)))):
            ptx.load(cuda.kernels.module, names, cuda.functions, gpu)
        return module, objects, cuda

    with placed(gpu.name):
        return compilation.compile_with(graph, description, machine.tuning.lowering, emit)


class DeviceDispatcher(Dispatcher):
    """Runs a graph natively wherever its tensors are. A tensor that it makes from none is made at `home`."""

    fallback = "host"

    def __new__(cls, home: str, graph: Graph, depth: int = 0) -> Self:
        return super().__new__(cls, graph)

    def __init__(self, home: str, graph: Graph, depth: int = 0) -> None:
        self.home = home
        super().__init__(graph, depth)

    def for_region(self, region: Graph) -> Dispatcher:
        return DeviceDispatcher(self.home, region, self.depth + 1)

    def as_python(self, graph: Graph) -> Function:
        return in_python(graph, self.home)

    def describe(self, arguments: Sequence[object], history: History) -> Description:
        return _Description(self.home, arguments, history)

    def bolder(self) -> list[Describe]:
        return []

    compile = staticmethod(_compile)

    @staticmethod
    def is_worthwhile(nodes: Sequence[Node]) -> bool:
        """Whatever is left to Python goes through the host."""
        uses = (value for node in Block(body=list(nodes)).nodes() for value in (*node.inputs, *node.outputs))
        has_operators = any(node.is_operator for node in Block(body=list(nodes)).nodes())
        return (has_operators and any(contains_tensor(value.type) for value in uses)) or partition.is_worthwhile(nodes)

    def _miss(self, *arguments: object) -> object:
        tensors = device_arrays(arguments)
        streams = {(each.stream.gpu, each.stream.handle): each.stream for each in tensors}
        if len(streams) > 1 and len({gpu for gpu, _ in streams}) == 1:
            with arrays.on_one_stream(tensors):
                return self(*arguments)
        if len(streams) == 1 and any(map(_is_host_number, arguments)) and self._only_reads:
            stream = tensors[0].stream
            return self(
                *(arrays.upload(np.asarray(each), stream) if _is_host_number(each) else each for each in arguments)
            )
        return super()._miss(*arguments)

    @functools.cached_property
    def _only_reads(self) -> bool:
        return not may_write_tensors(self.graph)


def _is_host_number(value: object) -> bool:
    """As in torch, a tensor of rank 0 on the host may be used with those on a device."""
    return type(value) is np.ndarray and not value.ndim
