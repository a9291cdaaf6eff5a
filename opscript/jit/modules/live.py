"""Functions and methods that read live modules. Each call sees those as they are at that moment."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

from opscript import forks
from opscript.cuda.arrays import CudaArray
from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.jit import frontend
from opscript.jit.frontend.assumptions import Assumptions, Live, Slot
from opscript.jit.frontend.entry import Application
from opscript.jit.modules.freezing import parts_of
from opscript.jit.modules.lifting import Input, lift_state, state_of
from opscript.jit.modules.tracking import track_loaded_models
from opscript.jit.modules.writes import Writes
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.retargetable import Function
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.ops.eager.tensor import Tensor
from opscript.types.containers import leaves

if TYPE_CHECKING:
    from opscript.jit.runtime.native import Profile
    from opscript.jit.runtime.native.declared import Declaration

Source: TypeAlias = Callable[..., object] | frontend.Method | Application
_MODES_KEPT = 8  # how many combinations of `training` flags keep their code


class LiveProgram:
    """One function, or the methods of one module. They are scripted again when what they assume stops holding."""

    def __init__(self, sources: Sequence[Source], backend: str) -> None:
        self.sources, self.backend = sources, backend
        self._lock = forks.new_lock()
        self._assumptions = Assumptions()
        self.functions = [
            LiveFunction(*compiled, backend, source if callable(source) else None)
            for source, compiled in zip(sources, self._script(self._assumptions))
        ]
        for function, source in zip(self.functions, sources):
            function.program, function._source = self, source
        self._install()

    def _script(self, assumptions: Assumptions) -> list[tuple[Graph, inspect.Signature]]:
        if isinstance(first := self.sources[0], Application):
            return [first.compile(assumptions)]
        if callable(first):
            return [frontend.compile_python_function(first, assumptions)]
        methods = [source for source in self.sources if isinstance(source, frontend.Method)]
        return list(filter(None, frontend.compile_methods(methods, (), assumptions)))

    def _install(self) -> None:
        self._fix_unwritten_lists()
        self._holds = self._assumptions.guard()
        for function in self.functions:
            function.follow(self._assumptions, self._holds)

    def _fix_unwritten_lists(self) -> None:
        """Compile in each list or dict of numbers that no function here changes, such as the size of a window."""
        assumptions = self._assumptions
        lists = {slot: slot.value for slot in assumptions.present - assumptions.varying if _is_plain_list(slot.value)}
        writes = Writes([])
        for function in self.functions if lists else ():
            writes.call(lift_state(function.graph, lists)[0])
        for slot, items in lists.items():
            if id(items) not in writes.written:
                for container in parts_of(assumptions.fix(slot)):
                    if not isinstance(container, tuple):
                        assumptions.fix_contents(container)

    def refresh(self) -> None:
        """A number or a list that has changed once is read at each call from now on, if the code allows."""
        with self._lock:
            if self._holds():
                return
            known = self._assumptions.varying
            changed = self._assumptions.changed()
            loosened = {slot for slot in changed if isinstance(slot.value, int | float) or _is_plain_list(slot.value)}
            compiled = None
            if loosened:
                with contextlib.suppress(ScriptError):
                    compiled = self._script(assumptions := Assumptions(varying=known | loosened))
            compiled = compiled or self._script(assumptions := Assumptions(varying=known))
            for function, (graph, signature) in zip(self.functions, compiled):
                function.graph, function.signature = graph, signature
            self._assumptions = assumptions
            self._install()


class LiveFunction(ScriptFunction):
    """Its graph has the modules as constants. What runs is a version that takes their state as arguments."""

    program: LiveProgram
    _source: Source
    _current: Callable[[], _Version]

    @property
    def source(self) -> Source:
        return self._source

    def follow(self, assumptions: Assumptions, holds: Callable[[], bool]) -> None:
        graph, signature, backend = self.graph, self.signature, self.backend
        state = state_of(graph.callees())
        flags = [slot for slot, each in state.items() if slot.name == "training" and not each.is_assigned]
        readers, call = _readers(flags), operator.call
        fixed = {slot: value for slot, value in assumptions.fixed.items() if slot in state}

        @functools.lru_cache(_MODES_KEPT)
        def version(*modes: bool) -> _Version:
            return _Version(graph, signature, backend, fixed | dict(zip(flags, modes)))

        def current() -> _Version:
            if holds():
                return version(*map(call, readers))
            self.program.refresh()
            return self._current()

        def run(*args: object, **kwargs: object) -> object:
            chosen = current()
            return chosen.call(chosen.function, args, kwargs)

        self._current = current
        self.retarget(hide_from_tracers(run))

    def explain(self, /, *args: object, **kwargs: object) -> str:
        chosen = self._current()
        return str(chosen.call(chosen.function.explain, args, kwargs))

    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        chosen = self._current()
        return cast("Profile", chosen.call(chosen.function.profile, args, kwargs))

    def prepare_for(self, declared: Declaration, /, *args: object, **kwargs: object) -> None:
        chosen = self._current()
        chosen.call(functools.partial(chosen.function.prepare_for, declared), args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        if isinstance(source := self.source, frontend.Method):
            return _script_method, (*source, self.backend)
        return super().__reduce__()


def _is_plain_list(value: object) -> bool:
    return type(value) in (list, dict) and all(isinstance(leaf, int | float | str | None) for leaf in leaves(value))


def _script_method(module: Live, name: str, backend: str) -> LiveFunction:
    """Stored pickles name this function."""
    return LiveProgram([frontend.Method(module, name)], backend).functions[0]


def _readers(slots: Sequence[Slot]) -> list[Callable[[], object]]:
    return [functools.partial(slot.table.get, slot.name) for slot in slots]


def _state_reader(state: Input) -> Callable[[], object]:
    """Our own Tensors go in as their arrays, so that a call on arrays needs no conversion. Those on a GPU cannot."""
    (read,), table, name = _readers([state.slot]), state.slot.table, state.slot.name
    if not isinstance(read(), Tensor) or state.is_assigned:
        return read
    return lambda: table[name] if type(array := table[name]._array) is CudaArray else array


class _Version:
    def __init__(self, graph: Graph, signature: inspect.Signature, backend: str, constants: dict[Slot, object]) -> None:
        lifted, inputs = lift_state(graph, constants)
        names = (
            f"{each.slot.name}_{index}" if each.slot.name.isidentifier() else f"state_{index}"
            for index, each in enumerate(inputs)
        )
        first = [inspect.Parameter(f"self_{name}", inspect.Parameter.POSITIONAL_ONLY) for name in names]
        self.function = ScriptFunction(lifted, inspect.Signature([*first, *signature.parameters.values()]), backend)
        track_loaded_models(self.function)
        self._readers = [_state_reader(each) for each in inputs]
        self._assigned = [(index, each.slot) for index, each in enumerate(inputs) if each.is_assigned]

    def call(self, function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if not self._assigned:
            return function(*map(operator.call, self._readers), *args, **kwargs)
        state = list(map(operator.call, self._readers))
        cells = [(slot, state[index], [state[index]]) for index, slot in self._assigned]
        for (index, _), (_, _, cell) in zip(self._assigned, cells):
            state[index] = cell
        try:
            return function(*state, *args, **kwargs)
        finally:
            for slot, before, (after,) in cells:
                if after is not before:
                    setattr(slot.module, slot.name, after)
