"""The objects that a model file holds, as Python sees them."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from attrs import Factory, define

from opscript.codegen.native.runtime import cache
from opscript.cuda.arrays import CudaArray, all_to_device, as_if_on_the_host, to_device
from opscript.ir import Exit, Graph, Kind, Value
from opscript.ir.collector import collector_paused
from opscript.ir.editing import copy_graph
from opscript.jit.modules.freezing import Model
from opscript.jit.runtime.arguments import Parameters
from opscript.jit.runtime.function import ScriptFunction
from opscript.ops.core.devices import CPU, device_named
from opscript.ops.eager.tensor import as_operand, unwrap, wrap
from opscript.types import Array, ClassType, Type, dtypes
from opscript.types.dtypes import DType

# Python would call any other special method of a file's class at times that nobody asked for.
_SPECIAL_METHODS = ("__len__", "__contains__", "__getitem__", "__lt__")
Declared = TypeVar("Declared", bound="ScriptObject")
WITH_HOOKS = "_call_with_hooks"  # the method that a call of the module runs, if it has one


class Compiled(NamedTuple):
    graph: Graph
    signature: inspect.Signature


@define(eq=False)
class Layout:
    """What a file says of a class. A method is compiled when first asked for, and takes the object first."""

    type: ClassType
    model: Model
    attributes: dict[str, Type] = Factory(dict)
    parameters: list[str] = Factory(list)
    buffers: list[str] = Factory(list)
    non_persistent_buffers: list[str] = Factory(list)  # those that a state dict leaves out
    constants: dict[str, object] = Factory(dict)
    methods: dict[str, Callable[[], Compiled]] = Factory(dict)
    pre_hooks: list[str] = Factory(list)
    hooks: list[str] = Factory(list)

    @property
    def name(self) -> str:
        return self.type.name

    @property
    def persistent(self) -> list[str]:
        return self.parameters + [name for name in self.buffers if name not in self.non_persistent_buffers]


class ScriptObject:
    """An instance of a class that a model file defines."""

    __layout__: ClassVar[Layout]

    def __repr__(self) -> str:
        return f"<loaded {self.__layout__.name}>"

    def __reduce__(self) -> tuple[object, ...]:
        return ScriptFunction.reducer(self)  # type: ignore[arg-type]


class _FromForward:
    """An attribute that a module shares with its `forward`. A model's own attribute of that name comes first."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else getattr(module.forward, self.name)


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(ScriptObject):
    """A loaded model, or a part of one. Its methods, attributes and submodules are its Python attributes."""

    __frozen_attributes__: ClassVar[frozenset[str]] = frozenset()
    # Both steps run in C, so that calling a module costs no Python frame.
    __call__: Any = property(operator.attrgetter("__call_target__"))
    graph, code, schema, signature, explain, profile = (_FromForward() for _ in range(6))

    @functools.cached_property
    def __call_target__(self) -> Callable[..., object]:
        layout = self.__layout__
        if "forward" not in layout.methods:
            raise TypeError(f"{layout.name} has no forward; its methods are: {', '.join(layout.methods) or 'none'}")
        forward: Callable[..., object] = getattr(self, WITH_HOOKS if WITH_HOOKS in layout.methods else "forward")
        return functools.partial(_call_with_hooks, self) if layout.pre_hooks or layout.hooks else forward

    @property
    def missing_operators(self) -> list[str]:
        """The operators that the file uses and nothing defines. Reaching one raises NotImplementedError."""
        model = self.__layout__.model
        return sorted(model.missing_operators | model.find_missing())

    def save(self, file: object, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        ScriptFunction.save(self, file, _extra_files)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        held = ((name, vars(self).get(name)) for name in self.__layout__.attributes)
        return ((name, value) for name, value in held if isinstance(value, Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in Module.named_children(self):
            yield from Module.named_modules(child, f"{prefix}.{name}" if prefix else name)

    def named_parameters(self) -> Iterator[tuple[str, Array]]:
        return _distinct(_named_tensors(self, lambda layout: layout.parameters))

    def named_buffers(self) -> Iterator[tuple[str, Array]]:
        return _distinct(_named_tensors(self, lambda layout: layout.buffers))

    def children(self) -> Iterator[Module]:
        return (child for _, child in Module.named_children(self))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in Module.named_modules(self))

    def parameters(self) -> Iterator[Array]:
        return (tensor for _, tensor in Module.named_parameters(self))

    def buffers(self) -> Iterator[Array]:
        return (tensor for _, tensor in Module.named_buffers(self))

    def state_dict(self) -> dict[str, Array]:
        """The parameters and buffers themselves, not copies. Those that the model never writes are read-only."""
        return {name: _as_given(tensor) for name, tensor in _named_tensors(self, lambda layout: layout.persistent)}

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> IncompatibleKeys:
        """Copy values into the parameters and buffers. If any does not fit, none is changed."""
        own = dict(_named_tensors(self, lambda layout: layout.persistent))
        keys = IncompatibleKeys([key for key in own if key not in state], [key for key in state if key not in own])
        given = {key: np.asarray(to_device(as_operand(state[key]), CPU)) for key in own if key in state}
        problems = [f"{what}: {', '.join(names)}" for what, names in zip(("missing", "unexpected"), keys) if names]
        problems = problems * strict + [
            f"{key} has shape {list(own[key].shape)}, not {list(array.shape)}"
            for key, array in given.items()
            if array.shape != own[key].shape
        ]
        if problems:
            raise RuntimeError(f"the state does not fit {self.__layout__.name}: {'; '.join(problems)}")
        converted = {key: array.astype(own[key].dtype, copy=False) for key, array in given.items()}
        for key, array in converted.items():
            cache.unsettle(own[key])
            was_writeable, own[key].flags.writeable = own[key].flags.writeable, True
            _overwrite(own[key], array)
            own[key].flags.writeable = was_writeable
        self.__layout__.model.refresh()
        return keys

    def train(self, mode: bool = True) -> Self:
        flagged = [module for module in Module.modules(self) if "training" in module.__layout__.attributes]
        if mode and not flagged:
            raise RuntimeError("a frozen or exported model keeps the mode that it was saved in")
        if changed := [module for module in flagged if vars(module).get("training") != bool(mode)]:
            for module in changed:
                vars(module)["training"] = bool(mode)
            self.__layout__.model.refresh()
        return self

    def eval(self) -> Self:
        return Module.train(self, False)

    def to(self, *targets: object, device: object = None, dtype: object = None, non_blocking: bool = False) -> Self:
        """Move the parameters and buffers to a device, and give the floating-point ones a dtype; or a tensor's."""
        for target in (device, dtype, *targets):
            if (wanted := _dtype_of(target)) is not None:
                _convert(self, wanted)
            if hasattr(target, "__dlpack__") and not isinstance(target, type):
                _move(self, as_operand(target).device)
            elif wanted is None and target is not None and not isinstance(target, bool):
                _move(self, device_named(str(target)))
        return self

    cpu = functools.partialmethod(to, "cpu")
    cuda = functools.partialmethod(to, "cuda")
    half = functools.partialmethod(to, "float16")
    bfloat16 = functools.partialmethod(to, "bfloat16")
    float = functools.partialmethod(to, "float32")
    double = functools.partialmethod(to, "float64")


def _dtype_of(target: object) -> DType | None:
    if hasattr(target, "__dlpack__") and not isinstance(target, type):
        target = getattr(target, "dtype", None)
    if isinstance(target, np.dtype) or (isinstance(target, type) and issubclass(target, np.generic)):
        return np.dtype(target)
    name = str(target).removeprefix("torch.")
    return dtypes.named(name) if name in dtypes.SPELLINGS else None


def _convert(root: Module, dtype: DType) -> None:
    if not dtypes.is_inexact(dtype):
        raise TypeError(f"a module can be converted only to a floating-point or complex dtype, not {dtype}")
    tensors = (tensor for _, tensor in _named_tensors(root, lambda layout: layout.parameters + layout.buffers))
    others = {id(each): each for each in tensors if dtypes.is_inexact(each.dtype) and each.dtype != dtype}
    if others:
        root.__layout__.model.replace({key: tensor.astype(dtype) for key, tensor in others.items()})


def _move(root: Module, device: str) -> None:
    tensors = [tensor for _, tensor in _named_tensors(root, lambda layout: layout.parameters + layout.buffers)]
    if moved := all_to_device(tensors, device):
        root.__layout__.model.replace(moved)


def _overwrite(target: Array | CudaArray, values: Array) -> None:
    if isinstance(target, CudaArray):
        from opscript.ops.eager.mirrors import write

        write(target, values)
    else:
        target[...] = values


def _as_given(tensor: Array | CudaArray) -> Any:
    """One on a GPU is a Tensor."""
    return wrap(tensor) if isinstance(tensor, CudaArray) else tensor


def _named_tensors(root: Module, names: Callable[[Layout], list[str]]) -> Iterator[tuple[str, Array | CudaArray]]:
    for prefix, module in Module.named_modules(root):
        for name in names(module.__layout__):
            if isinstance(tensor := vars(module).get(name), np.ndarray | CudaArray):
                yield f"{prefix}.{name}" if prefix else name, tensor


def _distinct(named: Iterator[tuple[str, Array | CudaArray]]) -> Iterator[tuple[str, Array]]:
    first: dict[int, tuple[str, Array | CudaArray]] = {}
    return ((pair[0], _as_given(pair[1])) for pair in named if first.setdefault(id(pair[1]), pair) is pair)


def _call_with_hooks(module: Any, /, *args: object, **kwargs: object) -> object:
    for name in module.__layout__.pre_hooks:
        if (changed := getattr(module, name)(args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for name in module.__layout__.hooks:
        if (changed := getattr(module, name)(args, result)) is not None:
            result = changed
    return result


class Method(ScriptFunction):
    """A method of one module, which its graph holds as a constant."""

    __self__: Module
    attribute: str

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.__self__, self.attribute)


@define
class _LazyMethod:
    name: str
    unbound: ScriptFunction | None = None

    def __get__(self, owner: ScriptObject | None, cls: type | None = None) -> Any:
        if owner is None:
            return self
        model = owner.__layout__.model
        with model.lock, collector_paused():
            if isinstance(owner, Module):
                if self.name not in vars(owner):
                    vars(owner)[self.name] = self._bind(owner)
                return vars(owner)[self.name]
            if self.unbound is None:
                self.unbound = ScriptFunction(*owner.__layout__.methods[self.name](), model.backend)
                model.track(self.unbound)
            return types.MethodType(self.unbound, owner)

    def _bind(self, module: Module) -> Method:
        graph, signature = module.__layout__.methods[self.name]()
        graph, model = copy_graph(graph), module.__layout__.model
        this, rest = graph.inputs.pop(0), graph.body
        graph.body = []
        this.node = graph.add(Kind.CONSTANT, value=module)
        this.node.outputs.append(this)
        graph.body += rest
        method = Method(graph, signature.replace(parameters=list(signature.parameters.values())[1:]), model.backend)
        method.__self__, method.attribute = module, self.name
        model.track(method)
        return method


@define
class _Attribute:
    """Sees assignments to a module's attribute. With no `__get__`, reading goes straight to the instance."""

    name: str

    def __set__(self, module: Module, value: object) -> None:
        if self.name in module.__frozen_attributes__:
            module.__layout__.model.assign(module, self.name, self._checked(module.__layout__, unwrap(value, [])))
        elif type(value) is np.ndarray or not hasattr(value, "__dlpack__"):
            module.__dict__[self.name] = value
        else:
            module.__dict__[self.name] = as_operand(value)

    def _checked(self, layout: Layout, value: object) -> object:
        type_ = layout.attributes[self.name]
        if not Parameters(Graph([Value(type_)], exit=Exit.RETURN), [self.name]).test(type_)(as_if_on_the_host(value)):
            raise TypeError(f"attribute '{self.name}' of {layout.name} must be {type_}, not {type(value).__name__}")
        return value


def declare_class(name: str, model: Model, base: type[Declared]) -> type[Declared]:
    """A class with an empty layout, so that types can name it. Fill that in, then call `complete_class`."""
    module, _, short = name.rpartition(".")
    cls: Any = type(short, (base,), {"__module__": module})
    cls.__layout__ = Layout(ClassType(name, cls), model)
    return cls  # type: ignore[no-any-return]


def complete_class(cls: type[ScriptObject]) -> None:
    layout = cls.__layout__
    if special := list(filter(is_special, [*layout.attributes, *layout.constants])):
        raise ValueError(f"{layout.name} has an attribute with the reserved name {special[0]}")
    for name in layout.methods:
        if name in _SPECIAL_METHODS or not is_special(name):
            setattr(cls, name, _LazyMethod(name))
    for name in layout.constants:
        setattr(cls, name, property(lambda self, name=name: layout.constants[name]))  # type: ignore[misc]
    if issubclass(cls, Module):
        for name in layout.attributes:
            setattr(cls, name, _Attribute(name))


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
