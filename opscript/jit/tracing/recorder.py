"""Building a graph from calls as they happen. A subclass for each library of tensors tells it of those calls."""

from __future__ import annotations

import abc
import contextlib
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from opscript.errors import ScriptError, Span
from opscript.formats.building import Builder
from opscript.ir import Exit, Graph, Kind, Value
from opscript.jit.frontend import torch_names
from opscript.jit.frontend.assumptions import Live, Slot, named_modules
from opscript.jit.runtime.adapter import TRACER
from opscript.jit.tracing.numbers import TracedNumber
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads
from opscript.ops.core.staged import StagedTensor
from opscript.ops.eager.tensor import unwrap
from opscript.schema import NoMatch
from opscript.types import (
    ANY,
    BOOL,
    FLOAT,
    NONE,
    SCALAR,
    TENSOR,
    TupleType,
    Type,
    dict_of,
    is_subtype,
    item_type,
    join,
    list_of,
    type_of,
)
from opscript.types.containers import leaves, map_leaves
from opscript.types.values import TYPE_OF_CLASS

_ABSENT = object()


def is_tensor(thing: object) -> bool:
    return hasattr(type(thing), "__dlpack__") or isinstance(thing, StagedTensor)


class Recorder(Builder, abc.ABC):
    number_classes: ClassVar[dict[type, type[TracedNumber]]] = {int: TracedNumber, float: TracedNumber}

    def __init__(self, module: Live | None) -> None:
        self.graph, self.module, self.is_recording = Graph(), module, False
        super().__init__(self.graph)
        self.modules = [each for _, each in named_modules(module)] if module is not None else []
        self.slots = [Slot(each, name) for each in self.modules for name in _attributes(each)]
        self._reads: dict[Slot, Value] = {}
        self._refusal: ScriptError | None = None

    # What each library provides

    @abc.abstractmethod
    def copy_of(self, tensor: object) -> object:
        """An example that the traced code may write to."""

    @abc.abstractmethod
    def follow_tensor(self, tensor: object, value: Value) -> object:
        """What the traced code is given for a tensor that has this value in the graph."""

    @abc.abstractmethod
    def value_of(self, tensor: object) -> Value: ...

    @abc.abstractmethod
    def example_of(self, tensor: object) -> object: ...

    @abc.abstractmethod
    def listening(self) -> contextlib.AbstractContextManager[None]:
        """While the traced code runs. It leaves the module's tensors as it found them."""

    @abc.abstractmethod
    def deaf(self) -> contextlib.AbstractContextManager[object]:
        """While one recorded call is worked out."""

    # The whole call

    def run(
        self, function: Callable[..., object], names: list[str], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        given = [self._input(name, example) for name, example in zip(names, (*args, *kwargs.values()))]
        if self.module is not None:
            mode = "training" if self.module.training else "eval"
            flag = self.call("py::eq", self.read(Slot(self.module, "training"), BOOL), self.module.training)
            self.check(flag, RuntimeError(f"the module was traced in {mode} mode"))
        before, token = list(map(id, leaves(given))), TRACER.set(self)
        try:
            with self._keeping_attributes(), self.listening():
                self.is_recording = True
                result = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
                self.is_recording = False
                with self.paused():
                    self.graph.close(Exit.RETURN, [self.operand(result, "returns")])
        finally:
            self.is_recording = False
            TRACER.reset(token)
            if self._refusal:  # the traced code may have caught it, or raised another error for it
                raise self._refusal from None
        if before != list(map(id, leaves(given))):
            raise ScriptError("a trace cannot record a change to a list or a dict that it is given", help="script it")

    def _input(self, name: str, example: object) -> object:
        example = map_leaves(lambda leaf: self.copy_of(leaf) if is_tensor(leaf) else leaf, example, copy=True)
        for leaf in leaves(example):
            if not (is_tensor(leaf) or isinstance(leaf, int | float | str | None)):
                raise TypeError(f"the example for '{name}' holds a {type(leaf).__name__}, which cannot be traced")
        self.graph.inputs.append(value := Value(_outline(example), name))
        return self.bind(value, example)

    def read(self, slot: Slot, type_: Type = TENSOR) -> Value:
        if slot not in self._reads:
            (self._reads[slot],) = self.add(Kind.GET_ATTR, [self.value(slot.module, ANY)], type_, name=slot.name)
        return self._reads[slot]

    @contextlib.contextmanager
    def _keeping_attributes(self) -> Iterator[None]:
        """Undo assignments of tensors and numbers. One that a later call would read cannot be left out of a trace."""
        before, lost = [_attributes(module) for module in self.modules], []
        try:
            yield
        finally:
            for module, old in zip(self.modules, before):
                for name, now in _attributes(module).items():
                    slot, was = Slot(module, name), old.get(name, _ABSENT)
                    if now is was or not any(is_tensor(each) or _is_number(each) for each in (was, *leaves(now))):
                        continue
                    if (slot in self._reads and is_tensor(was)) or (_is_number(was) and was != now):
                        lost.append(f"'{name}' of {type(module).__name__}")
                    slot.table.pop(name) if was is _ABSENT else slot.table.update({name: was})
        if lost:
            raise ScriptError(f"a trace cannot record the assignment of {lost[0]}", help="script that module")

    # One step

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_recording, self.is_recording, self.span = self.is_recording, False, _place()
        try:
            with self.deaf():
                yield
        finally:
            self.is_recording = was_recording

    def refuse(self, what: str, help: str | None = None) -> ScriptError:
        self._refusal = self._refusal or ScriptError(f"a trace cannot record {what}", _place(), help)
        return self._refusal

    def concrete(self, thing: object) -> Any:
        def change(leaf: object) -> object:
            if isinstance(leaf, slice):
                return slice(*map(change, (leaf.start, leaf.stop, leaf.step)))
            return (
                leaf.example if isinstance(leaf, TracedNumber) else self.example_of(leaf) if is_tensor(leaf) else leaf
            )

        return map_leaves(change, thing)

    def record(
        self, overloads: Overloads, run: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Any:
        """Run a call on the examples, add it to the graph, and give its result as the traced code should see it."""
        with self.paused():
            operands = list(map(self.operand, args)), {name: self.operand(each) for name, each in kwargs.items()}
            result = run(*self.concrete(args), **self.concrete(kwargs))
            try:
                values = self.call_overloads(overloads, *operands)
            except NoMatch as error:
                raise self.refuse(f"this call: {error}") from None
            if values and values[0].type == SCALAR:  # which class of number it is follows from a dtype
                for tensor in filter(is_tensor, args):
                    self.guard(self.call("tensor::get_dtype", self.operand(tensor)), self.concrete(tensor).dtype)
            return self._bind_results(values, result)

    def call_named(self, kind: str, function: Callable[..., object], *operands: object) -> Any:
        if not self.is_recording:  # a number has outlived the trace
            return function(*self.concrete(operands))
        return self.record(get_overloads(kind), function, operands, {})

    def call_script(self, callee: Graph, run: Callable[..., object], arguments: Sequence[object]) -> object:
        """A scripted function keeps its own branches and loops."""
        with self.paused():
            result, operands = run(*self.concrete(arguments)), []
            for parameter, value in zip(callee.inputs, map(self.operand, arguments)):
                if parameter.type == FLOAT:
                    value = self.call("py::float", value)
                elif not is_subtype(value.type, parameter.type) and (item := item_type(parameter.type)):
                    value = self.list_from(value, item, as_numbers=False)
                operands.append(value if is_subtype(value.type, parameter.type) else self.refine(value, parameter.type))
            return self._bind_results(
                self.add(Kind.CALL_FUNCTION, operands, *callee.result_types(), callee=callee), result
            )

    def operand(self, thing: object, verb: str = "takes") -> Value:
        if isinstance(thing, TracedNumber):
            return thing.value if thing.recorder is self else self.value(thing.example)
        if is_tensor(thing):
            return self.value_of(thing)
        if isinstance(thing, slice):
            return self.call("py::slice", *map(self.operand, (thing.start, thing.stop, thing.step)))
        if isinstance(thing, dict):
            keys, items = ([self.operand(each, verb) for each in column] for column in (thing, thing.values()))
            type_ = dict_of(*(join(*(each.type for each in column)) for column in (keys, items)))
            return self.add(Kind.DICT_CONSTRUCT, [each for pair in zip(keys, items) for each in pair], type_)[0]
        if isinstance(thing, tuple):
            items, fields = [self.operand(each, verb) for each in thing], getattr(thing, "__match_args__", None)
            return self.add(Kind.TUPLE_CONSTRUCT, items, TupleType(tuple(each.type for each in items), fields))[0]
        if isinstance(thing, list | range):
            return self.value([self.operand(each, verb) for each in thing])
        if converted := torch_names.as_data(thing):
            return self.value(*converted)
        if isinstance(data := unwrap(thing, []), np.dtype) or type(data) in TYPE_OF_CLASS:
            return self.value(data)
        raise self.refuse(f"a call that {verb} a {type(thing).__name__}")

    def _bind_results(self, values: Sequence[Value], result: Any) -> object:
        if len(values) > 1:
            return _like(result, [self.bind(value, item) for value, item in zip(values, result)])
        return self.bind(values[0], result) if values else result

    def bind(self, value: Value, example: Any) -> object:
        """Tensors and numbers stay free. Anything else that Python sees is guarded, and so is a length."""
        if example is None:
            return None
        if is_tensor(example) or _is_number(example):
            value = value if is_subtype(value.type, type_ := _outline(example)) else self.refine(value, type_)
            if is_tensor(example):
                return self.follow_tensor(example, value)
            return self.number_classes[type(example)](self, value, example)
        if isinstance(example, dict):
            self.guard(self.call("py::len", value), len(example))
            return {key: self.bind(self.call("py::getitem", value, key), item) for key, item in example.items()}
        if not isinstance(example, list | tuple):
            self.guard(value, example)
            return example
        if item_type(value.type) is None and not isinstance(value.type, TupleType):
            value = self.refine(value, _outline(example))
        if (items := self.known_items(value)) is None:
            self.guard(self.call("py::len", value), len(example))
            items = [self.call("py::getitem", value, index) for index in range(len(example))]
        return self.sequence_like(example, list(map(self.bind, items, example)))

    def sequence_like(self, example: object, items: list[object]) -> object:
        return _like(example, items)

    def guard(self, value: Value, expected: object) -> None:
        place = self.span = _place()
        where = f" at {place.filename}:{place.line}: {place.text.strip()}" if place else " as an argument"
        message = f"this call leaves the traced path, which had {expected!r}{where}"
        self.check(self.call("py::eq", value, self.operand(expected)), RuntimeError(message))


def _attributes(module: Live) -> dict[str, object]:
    return vars(module) | module._parameters | module._buffers


def _is_number(thing: object) -> bool:
    return type(thing) in (int, float) or isinstance(thing, TracedNumber)


def _outline(example: object) -> Type:
    if isinstance(example, tuple):
        return TupleType(tuple(map(_outline, example)))
    if isinstance(example, list):
        return list_of(join(*map(_outline, example)))
    if isinstance(example, dict):
        return dict_of(join(*map(type_of, example)), join(*map(_outline, example.values())))
    return TENSOR if is_tensor(example) else NONE if example is None else type_of(example)


def _like(example: Any, items: list[object]) -> object:
    return tuple.__new__(type(example), items) if hasattr(example, "_fields") else type(example)(items)


def _place() -> Span | None:
    """The innermost line of the traced code that is no library's own."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not Recorder.run.__code__:
        package = frame.f_globals.get("__name__", "opscript").partition(".")[0]  # our generated code has no name
        if package not in (*torch_names.PACKAGES, "contextlib"):
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).rstrip()
            return Span(frame.f_code.co_filename, frame.f_lineno, len(text) - len(text.lstrip()), len(text), text)
        frame = frame.f_back
    return None
