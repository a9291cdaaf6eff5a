"""Tracing code that uses torch. Its Python calls are heard, and become the operators that a script would call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from opscript.formats.exported.nodes import ON_NUMBERS, operator_name
from opscript.interop.torch.live import TorchObject, torch
from opscript.interop.torch.tensors import share
from opscript.ir import Value
from opscript.ir.editing import in_grad_mode
from opscript.jit.frontend import torch_names
from opscript.jit.frontend.assumptions import Live
from opscript.jit.tracing.numbers import TracedNumber
from opscript.jit.tracing.recorder import Recorder
from opscript.ops.core import naming
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import find_overloads
from opscript.ops.eager.functions import special_operator
from opscript.ops.eager.tensor import SPECIAL_METHODS, Size, as_array
from opscript.types.containers import leaves

# They print a tensor or concern its gradient, which a trace has none of.
_UNRECORDED = {"__repr__", "__format__", "get_requires_grad", "get_grad_fn", "get_is_leaf", "requires_grad_"}
# Python insists on a plain number from these.
_CONVERSIONS = {"__bool__": "Bool", "__int__": "Int", "__index__": "Int", "__float__": "Float"}
_OLD_SPELLINGS = {"__rdiv__": "__rtruediv__", "__div__": "__truediv__", "__idiv__": "__itruediv__"}


class _Symbolic(TracedNumber):
    @property
    def node(self) -> NoReturn:
        """What torch reads where it tells no one of the call, as in `torch.FloatTensor(size)`."""
        raise self.recorder.refuse("this use of a size", "vmap and the constructors such as torch.Tensor(size) hide it")


class _Shape(Size):
    """torch's own cannot multiply traced sizes."""

    __class__ = property(lambda self: torch.Size)


class TorchRecorder(Recorder):
    # torch's functions take a subclass of its symbolic numbers wherever they take a number.
    number_classes = {
        int: type("TracedInt", (_Symbolic, torch.SymInt), {}),
        float: type("TracedFloat", (_Symbolic, torch.SymFloat), {}),
    }

    def __init__(self, module: Live | None) -> None:
        super().__init__(module)
        self._state = {id(slot.value): slot for slot in self.slots if isinstance(slot.value, torch.Tensor)}
        self._values: dict[int, tuple[weakref.ref[TorchObject], Value | None]] = {}  # None: made where none could hear
        self._is_computed: weakref.WeakKeyDictionary[TorchObject, bool] = weakref.WeakKeyDictionary()  # by storage

    def copy_of(self, tensor: object) -> object:
        return torch.as_tensor(tensor).detach().clone()

    def follow_tensor(self, tensor: object, value: Value | None) -> object:
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise self.refuse("a conversion to a NumPy array or a sparse tensor")
        self._is_computed.setdefault(tensor.untyped_storage(), value is not None)
        key, values = id(tensor), self._values
        values[key] = weakref.ref(tensor, lambda _: values.pop(key, None)), value
        return tensor

    def value_of(self, tensor: object) -> Value:
        if not isinstance(tensor, torch.Tensor):
            return self.value(as_array(tensor))
        if id(tensor) not in self._values:
            if self._is_computed.setdefault(tensor.untyped_storage(), False):
                raise self.refuse("where this tensor came from", "nn.Parameter(x) and its like hide their source")
            return self.read(self._state[id(tensor)]) if id(tensor) in self._state else self.value(share(tensor))
        if (value := self._values[id(tensor)][1]) is None:  # each call makes its own, which it may write to
            self.follow_tensor(tensor, value := self.call("aten::clone", share(tensor.clone())))
        return value

    def example_of(self, tensor: object) -> object:
        return tensor

    def sequence_like(self, example: object, items: list[Any]) -> object:
        return _Shape(items) if type(example) is torch.Size else super().sequence_like(example, items)

    def _is_traced(self, thing: object) -> bool:
        return isinstance(thing, TracedNumber) or id(thing) in self._state or self._has_value(thing)

    def _has_value(self, thing: object) -> bool:
        return id(thing) in self._values and self._values[id(thing)][1] is not None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        written = (slot.value for slot in self._state.values() if slot.name not in slot.module._parameters)
        copies = [(tensor, tensor.detach().clone()) for tensor in written]
        # Libraries read this flag to leave out the shortcuts that look at data, such as for a mask of all ones.
        was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        try:
            with torch.enable_grad(), _Functions(self), _Operators(self):
                yield
        finally:
            torch.compiler._is_compiling_flag = was_compiling
            for tensor, copy in copies:
                if not torch.equal(tensor, copy):
                    tensor.detach().copy_(copy)

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        """The traced code sees gradients enabled, so that its own `no_grad` shows. Nothing runs that way."""
        with torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def hear(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = naming.PROPERTY_PREFIX + function.__self__.__name__  # type: ignore[attr-defined]
        name = _OLD_SPELLINGS.get(name, name)
        if name == "_set_grad_enabled":
            return function(*args, **kwargs)
        if name in _CONVERSIONS:
            found = self.call_named(f"aten::{_CONVERSIONS[name]}", function, *args)
            return found.settled() if isinstance(found, TracedNumber) else found
        if name == "__len__":
            return operator.index(self.call_named("aten::size", torch.Tensor.size, *args, 0))
        if kind := ON_NUMBERS.get(f"torch.{name}"):
            return self.call_named(kind, function, *args)
        if name == "tolist":
            return self._as_list(args[0])
        if name in SPECIAL_METHODS:
            special, is_reflected = special_operator(name)
            if is_reflected:
                return self._call(special, lambda left, right: function(right, left), args[::-1], kwargs)
            return self._call(special, function, args, kwargs, name.startswith("__i") and name != "__invert__")
        if name in naming.SHAPE_WRITES:  # the tensor is its own view from now on
            view = self.hear(getattr(torch.Tensor, naming.SHAPE_WRITES[name]), args, kwargs)
            self._unheard(function, args, kwargs)
            return self.follow_tensor(args[0], self.value_of(view))
        if name not in _UNRECORDED and (overloads := _operator_for(function, name)):
            return self._call(overloads, function, args, kwargs, any(each.is_in_place for each in overloads.operators))
        if name not in _UNRECORDED and any(map(self._is_traced, leaves((args, kwargs)))):
            raise self.refuse(f"'{name.removeprefix(naming.PROPERTY_PREFIX)}', which is no operator of opscript's")
        return self._unheard(function, args, kwargs)

    def _unheard(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        with self.paused():
            return function(*self.concrete(args), **self.concrete(kwargs))

    def _as_list(self, tensor: TorchObject) -> object:
        if tensor.dim() == 0:
            return self.hear(torch.Tensor.item, [tensor], {})
        return list(map(self._as_list, self.hear(torch.Tensor.unbind, [tensor], {})))  # type: ignore[call-overload]

    def _call(
        self,
        overloads: Overloads,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        is_in_place: bool = False,
    ) -> object:
        def run(*args: object, **kwargs: object) -> object:
            if torch.is_autocast_enabled("cpu"):
                raise self.refuse("operators under autocast", "convert the tensors with .to(dtype)")
            result = function(*args, **kwargs)
            # `x.to(dtype)` may be `x` for the example and not for another call, so it gets an identity of its own.
            is_given = isinstance(result, torch.Tensor) and any(result is each for each in leaves((args, kwargs)))
            return result.detach() if is_given else result  # type: ignore[attr-defined]

        with in_grad_mode(self.block, None if torch.is_grad_enabled() else False):
            result = self.record(overloads, run, args, kwargs)
        return args[0] if is_in_place and isinstance(result, torch.Tensor) else result

    def overhear(self, target: TorchObject, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """An operator that no Python call led to, as in TorchScript's code or in `torch.from_numpy`."""
        if any(map(self._is_traced, leaves((args, kwargs)))):
            raise self.refuse(f"{target}, which is called from C++", "use the Python source, or opscript.script it")
        result = self._unheard(target, args, kwargs)
        for tensor in (leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)):
            self.follow_tensor(tensor, None)
        return result


@functools.cache
def _operator_for(function: Callable[..., object], name: str) -> Overloads | None:
    if name.startswith(naming.PROPERTY_PREFIX) and function.__name__ == "__get__":
        return find_overloads(f"tensor::{name}")
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return find_overloads(operator_name(str(function))[0])
    if getattr(torch.Tensor, name, None) is function:
        return naming.find_member("Tensor", name)
    module, _, short = known.path.rpartition(".") if (known := torch_names.identify(function)) else ("", "", name)
    module = "" if module == "functional" else module
    is_torch = known or isinstance(function, type(operator.add))
    return naming.find_member(module, short) if is_torch and module in naming.MODULES else None


class _Functions(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
    def __init__(self, recorder: TorchRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        return self.recorder.hear(function, args, kwargs or {})


class _Operators(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: TorchRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, target: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if self.recorder.is_recording:
            return self.recorder.overhear(target, args, kwargs or {})
        return target(*args, **kwargs or {})
