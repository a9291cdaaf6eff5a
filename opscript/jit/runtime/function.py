"""The callable that scripting and loading return."""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from opscript import forks
from opscript.cuda.driver import gpu_named
from opscript.errors import did_you_mean
from opscript.ir import Graph
from opscript.ir.collector import collector_paused
from opscript.jit.runtime.gradients.binding import bind_derivatives
from opscript.jit.runtime.interpreter import interpret
from opscript.jit.runtime.retargetable import Function, Retargetable
from opscript.ops.core.devices import CPU, device_named
from opscript.ops.eager.frameworks import Framework, hide_from_tracers
from opscript.platforms import HAS_NATIVE_CODE
from opscript.schema import Argument, FunctionSchema
from opscript.schema.model import Declared
from opscript.types import Type

if TYPE_CHECKING:
    from opscript.jit.runtime.devices import MakeRunner
    from opscript.jit.runtime.foreign import ForeignCalls
    from opscript.jit.runtime.gradients.derivative import Derivative
    from opscript.jit.runtime.native import Dispatcher, Profile
    from opscript.jit.runtime.native.bridge import Bridge
    from opscript.jit.runtime.native.declared import Declaration

BACKENDS = ("interpreter", "python", "native")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        hint = did_you_mean(str(backend), BACKENDS) or f"choose from {', '.join(BACKENDS)}"
        raise ValueError(f"unknown backend {backend!r}; {hint}")


class ScriptFunction(Retargetable):
    """A graph, with a signature and a backend. Code is generated at the first call."""

    graph: Graph
    signature: inspect.Signature
    backend: str
    __name__: str
    reducer: ClassVar[Callable[[ScriptFunction], tuple[object, ...]]]  # handed down by `opscript.jit`
    save: ClassVar[Callable[..., None]]  # and so is this
    _lock: threading.RLock
    _adapter: Function | None = None
    _dispatcher: Dispatcher | None = None
    _bridge: Bridge | None = None
    _foreign: ForeignCalls | None = None

    def __new__(
        cls,
        graph: Graph,
        signature: inspect.Signature | None = None,
        backend: str = "native",
        wrapped: Function | None = None,
    ) -> ScriptFunction:
        check_backend(backend)
        self: ScriptFunction = super().__new__(cls, print)
        hide_from_tracers(ScriptFunction._first_call)
        self.retarget(self._first_call)
        self._lock = forks.new_lock()
        self.graph, self.backend, self.__name__ = graph, backend, graph.name
        self.signature = signature or _signature_of(graph)
        if wrapped is None:
            vars(self)["__signature__"] = self.signature
        else:  # `inspect` finds the signature there, with its annotations
            functools.update_wrapper(self, wrapped, updated=())
        return self

    @property
    def _is_native(self) -> bool:
        return self.backend == "native" and HAS_NATIVE_CODE

    def _first_call(self, /, *args: object, **kwargs: object) -> object:
        with self._lock:
            adapter = self._adapter = self._adapter or self._generate()
        return adapter(*args, **kwargs)

    @collector_paused()
    def _generate(self) -> Function:
        run: Function
        graph = self._runnable()
        if self.backend == "interpreter":
            run = functools.partial(interpret, graph)
        elif not self._is_native:
            from opscript.codegen.python import compile_graph

            run = compile_graph(graph)
        else:
            from opscript.jit.runtime.native import dispatcher_for

            annotations = [each.annotation for each in self.signature.parameters.values()]
            run = self._dispatcher = dispatcher_for(graph, annotations=annotations)
        adapter, foreign = self._adapt(run, self._runner_for_a_gpu)
        foreign.differentiate, self._foreign = lambda: self._derivative_of(self._runnable()), foreign
        if dispatcher := self._dispatcher:
            foreign.on_first_use = functools.partial(self._welcome, dispatcher, foreign)
            if not (foreign.concerns_every_call or foreign.uses_a_gpu):
                dispatcher.shortcut(self.signature, adapter, functools.partial(self._install, dispatcher))
        self.retarget(adapter)
        return adapter

    def _runnable(self) -> Graph:
        return bind_derivatives(self.graph, self._derivative_of)

    def _derivative_of(self, graph: Graph) -> Derivative:
        from opscript.jit.runtime.gradients.derivative import Derivative

        compile = functools.partial(ScriptFunction, backend=self.backend)
        return Derivative(graph, compile, uses_tape=self.backend == "interpreter")

    def _runner_for_a_gpu(self, graph: Graph, home: str) -> Function:
        from opscript.jit.runtime.devices import in_python

        if not self._is_native:
            return in_python(graph, home)
        from opscript.jit.runtime.native import dispatcher_for

        return dispatcher_for(graph, home)

    def _adapt(self, run: Function, make_runner: MakeRunner) -> tuple[Function, ForeignCalls]:
        from opscript.jit.runtime.adapter import make_adapter
        from opscript.jit.runtime.foreign import ForeignCalls

        inlined = self._dispatcher.graph if self._dispatcher else None
        foreign = ForeignCalls(self.graph, self.signature, inlined, make_runner)
        return make_adapter(self.graph, self.signature, run, foreign), foreign

    def _install(self, dispatcher: Dispatcher, entry: Function) -> None:
        with self._lock:
            if dispatcher is self._dispatcher:  # and was not dropped while it compiled
                (self._bridge or self).retarget(entry)

    def _welcome(self, dispatcher: Dispatcher, foreign: ForeignCalls, framework: Framework) -> None:
        """Let later calls on a library's tensors reach native code as directly as those on arrays."""
        from opscript.jit.runtime.native.bridge import make_bridge

        bridge = make_bridge(foreign, framework)
        with self._lock:
            if bridge and dispatcher is self._dispatcher:
                bridge.retarget(self.func)
                self._bridge = bridge
                self.retarget(bridge.entry)

    def recompile(self) -> None:
        """Drop the generated code, because a frozen value that it relies on has changed."""
        with self._lock:
            self._adapter = self._dispatcher = self._bridge = None
            self.retarget(self._first_call)

    def to(self, device: object) -> ScriptFunction:
        """Check that the device is there. A function has no state to move: it runs where its arguments are."""
        if (name := device_named(str(device))) != CPU:
            gpu_named(name)
        return self

    cpu, cuda = functools.partialmethod(to, "cpu"), functools.partialmethod(to, "cuda")

    @property
    def code(self) -> str:
        """The graph as Python source."""
        from opscript.codegen.python import to_source

        return to_source(self.graph)

    @property
    def schema(self) -> FunctionSchema:
        arguments = tuple(map(_argument, self.signature.parameters.values(), (v.type for v in self.graph.inputs)))
        returns = tuple(Argument("", Declared(type_, str(type_))) for type_ in self.graph.result_types())
        return FunctionSchema(self.graph.name, "", arguments, returns)

    def explain(self, /, *args: object, **kwargs: object) -> str:
        """Call the function, and tell what ran as native code and why the rest did not."""
        if not self._is_native:
            cause = (
                "this platform has no native code" if self.backend == "native" else f"the backend is {self.backend!r}"
            )
            return f"{self.__name__}: nothing runs natively, because {cause}"
        from opscript.jit.runtime.native import explain

        reports: list[str] = []

        def runner(graph: Graph, home: str | None) -> Function:
            in_use = None if home else self._dispatcher
            return lambda *arguments: reports.append(explain(graph, arguments, home, in_use))

        self._adapt(runner(self._runnable(), None), runner)[0](*args, **kwargs)
        autograd = self._foreign and self._foreign.autograd
        return f"{reports[0]}\n  {autograd.summary}" if autograd else reports[0]

    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        """Call the function six times, and tell where the time goes: by line or layer, and by kernel."""
        if not self._is_native:
            raise ValueError(f"only native code has a profile; {self.explain()}")
        from opscript.jit.runtime.native import profile

        found: list[Profile] = []

        def refuse(graph: Graph, home: str) -> Function:
            raise ValueError("only calls on the CPU have a profile; on a GPU, use NVIDIA's Nsight Systems")

        self._adapt(lambda *arguments: found.append(profile(self._runnable(), arguments)), refuse)[0](*args, **kwargs)
        return found[0]

    def prepare_for(self, declared: Declaration, /, *args: object, **kwargs: object) -> None:
        """Compile for what some example arguments stand for. `jit.prepare` makes them."""
        from opscript.jit.runtime.native.preparing import prepare

        with self._lock:
            self._adapter = self._adapter or self._generate()
        run = functools.partial(prepare, self._dispatcher, declared) if self._dispatcher else _do_nothing
        self._adapt(run, lambda *_: _do_nothing)[0](*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return ScriptFunction.reducer(self)

    def __repr__(self) -> str:
        return f"<scripted function {self.schema}>"


def _do_nothing(*_: object) -> None:
    pass


def from_graph(graph: Graph, backend: str = "native") -> ScriptFunction:
    """Make a graph callable. Raises `VerifyError` if its structure is unsound."""
    from opscript.ir.verifier import verify_structure

    verify_structure(graph)
    return ScriptFunction(graph, backend=backend)


def _signature_of(graph: Graph) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        return inspect.Signature([inspect.Parameter(value.name or "?", kind) for value in graph.inputs])
    except ValueError:  # the names are only hints: they may repeat, or be no identifiers
        return inspect.Signature([inspect.Parameter(f"input_{i}", kind) for i in range(len(graph.inputs))])


def _argument(parameter: inspect.Parameter, type_: Type) -> Argument:
    declared, kwarg_only = Declared(type_, str(type_)), parameter.kind is parameter.KEYWORD_ONLY
    if parameter.default is parameter.empty:
        return Argument(parameter.name, declared, kwarg_only=kwarg_only)
    return Argument(parameter.name, declared, repr(parameter.default), parameter.default, kwarg_only)
