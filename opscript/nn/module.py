"""`Module`. It keeps its state in the same tables as torch's does, which is all that scripting asks of it."""

from __future__ import annotations

import functools
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from opscript.errors import did_you_mean
from opscript.nn.hooks import Hook, Hooks, RemovableHandle
from opscript.nn.parameter import Buffer, Parameter, as_tensor
from opscript.nn.state import Stateful
from opscript.ops.eager.tensor import Tensor, wrap
from opscript.types import dtypes
from opscript.types.containers import leaves, map_leaves

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks", "_state_dict_hooks")
_HOOK_TABLES += ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")  # type: ignore[assignment]
_SETS = ("_non_persistent_buffers_set", "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")


class Module(Stateful):
    """The base of layers and models. Parameters, buffers and modules that are assigned to one become its state."""

    training: bool
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _forward_pre_hooks_with_kwargs: set[int]
    _forward_hooks_with_kwargs: set[int]

    def __init__(self) -> None:
        own = vars(self)
        own |= {"training": True} | {name: {} for name in _REGISTRIES}
        own |= {name: OrderedDict() for name in _HOOK_TABLES} | {name: set() for name in _SETS}

    # Calling

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Arrays are Tensors while a module has them, so that its code means what it does in torch."""
        has_hooks = self._forward_pre_hooks or self._forward_hooks
        run = functools.partial(_call_with_hooks, self) if has_hooks else self.forward
        takes_arrays = not has_hooks and _is_scripted(self)
        if len(args) == 1 and not kwargs:  # most calls
            if type(args[0]) is Tensor:
                if not takes_arrays or type(array := args[0]._array) is not np.ndarray:
                    return run(*args)
                return args[0] if (result := run(array)) is array else wrap(result)
            if takes_arrays and type(args[0]) is np.ndarray:
                return result if type(result := run(*args)) is np.ndarray else map_leaves(_as_array, result)
        given = list(leaves((args, kwargs)))
        if not any(type(each) is np.ndarray for each in given):
            return run(*args, **kwargs)
        result = run(*args, **kwargs) if takes_arrays else run(*wrap(args), **wrap(kwargs))
        return result if any(isinstance(each, Tensor) for each in given) else map_leaves(_as_array, result)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        marks = [self._forward_pre_hooks_with_kwargs] * with_kwargs
        return RemovableHandle(self._forward_pre_hooks, hook, prepend, marks)

    def register_forward_hook(self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False) -> RemovableHandle:
        return RemovableHandle(self._forward_hooks, hook, prepend, [self._forward_hooks_with_kwargs] * with_kwargs)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for registry in _REGISTRIES:
            if name in own.get(registry, ()):
                return own[registry][name]
        hint = None if name.startswith("_") else did_you_mean(name, dir(self))
        raise AttributeError(f"{type(self).__name__} has no attribute '{name}'" + (f"; {hint}" if hint else ""))

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if isinstance(value, Parameter | Module | Buffer) and "_modules" in own:
            for table in (own, *(own[each] for each in _REGISTRIES if each != _registry_for(value))):
                table.pop(name, None)
        if isinstance(value, Parameter) or name in own.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Module) or name in own.get("_modules", ()):
            self.add_module(name, value)
        elif isinstance(value, Buffer):
            self.register_buffer(name, wrap(value._array), value.persistent)
        elif name in own.get("_buffers", ()):
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._non_persistent_buffers_set.discard(name)
        if table := next((vars(self)[each] for each in _REGISTRIES if name in vars(self)[each]), None):
            del table[name]
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for each in _REGISTRIES for name in vars(self).get(each, ()))]

    def _register(self, registry: str, name: str, value: object, cls: type) -> None:
        if registry not in vars(self):
            raise AttributeError(f"call super().__init__() before you assign '{name}' of {type(self).__name__}")
        if not isinstance(value, cls | None):
            raise TypeError(f"'{name}' of {type(self).__name__} must be a {cls.__name__}, not {type(value).__name__}")
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"a name in a module must be a string with no '.' in it, not {name!r}")
        if name not in (table := vars(self)[registry]):
            others = (vars(self), *(vars(self)[each] for each in _REGISTRIES))
            if any(name in each for each in others) or (hasattr(type(self), name) and hasattr(self, name)):
                raise KeyError(f"{type(self).__name__} already has an attribute '{name}'")
        table[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameters", name, param, Parameter)
        self._non_persistent_buffers_set.discard(name)

    def register_buffer(self, name: str, tensor: object, persistent: bool = True) -> None:
        self._register("_buffers", name, as_tensor(tensor) if hasattr(tensor, "__dlpack__") else tensor, Tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module, Module)

    register_module = add_module

    def _at(self, path: str, registry: str) -> Any:
        owner, _, name = path.rpartition(".")
        if (found := vars(self.get_submodule(owner))[registry].get(name)) is None:
            raise AttributeError(f"'{path}' is not among the {registry[1:]} of {type(self).__name__}")
        return found

    def get_submodule(self, target: str) -> Any:
        return self._at(target, "_modules") if target else self

    def set_submodule(self, target: str, module: Module) -> None:
        owner, _, name = target.rpartition(".")
        self.get_submodule(owner).add_module(name, module)

    def get_parameter(self, target: str) -> Any:
        return self._at(target, "_parameters")

    def get_buffer(self, target: str) -> Any:
        return self._at(target, "_buffers")

    # Listings. What is held twice is listed once, under its first name.

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        seen = set() if memo is None else memo
        if not (remove_duplicate and self in seen):
            seen.add(self)
            yield prefix, self
            for name, child in self._modules.items():
                if child is not None:
                    yield from child.named_modules(seen, _dotted(prefix, name), remove_duplicate)

    def _named(self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, member in vars(module)[registry].items():
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield _dotted(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._named("_modules", "", False, True)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (each for _, each in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (each for _, each in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (each for _, each in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (each for _, each in self.named_modules())

    # Changes to the whole tree

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"the mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:
        """Each parameter stays the same object, and a buffer that is held twice stays one tensor."""
        for parameter in self.parameters():
            parameter.data = fn(parameter.data)
        converted = {buffer: fn(buffer) for buffer in self.buffers()}
        for module in self.modules():
            module._buffers |= {name: converted[each] for name, each in module._buffers.items() if each is not None}
        return self

    def to(self, *args: Any, memory_format: str | None = None, **kwargs: Any) -> Self:
        """Takes what `Tensor.to` does. Only floating-point and complex tensors change their dtype."""
        wanted = [Tensor(np.empty(0, dtype)).to(*args, **kwargs) for dtype in (np.float32, np.float64)]
        dtype = wanted[0].dtype if wanted[0].dtype == wanted[1].dtype else None
        if dtype is not None and not dtypes.is_inexact(dtype):
            raise TypeError(f"a module can be converted only to a floating-point or complex dtype, not {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            tensor = tensor.to(*args, **kwargs) if dtype is None or dtypes.is_inexact(tensor.dtype) else _moved(tensor)
            return tensor.to(memory_format=memory_format) if memory_format and tensor.ndim in (4, 5) else tensor

        def _moved(tensor: Tensor) -> Tensor:
            names_device = kwargs.get("device") or any(isinstance(each, str | Tensor) for each in args)
            return tensor.to(wanted[0].device) if names_device else tensor

        return self._apply(convert)

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda tensor: tensor.type(dst_type))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | str | None = None) -> Self:
        return self.to(device if isinstance(device, str) else "cuda" if device is None else f"cuda:{device}")

    def half(self) -> Self:
        return self.to(np.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.named("bfloat16"))

    def float(self) -> Self:
        return self.to(np.float32)

    def double(self) -> Self:
        return self.to(np.float64)

    # Printing

    def _get_name(self) -> str:
        return self.__class__.__name__

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines() + [f"({name}): {child!r}" for name, child in self._modules.items()]
        if not self._modules and len(lines) <= 1:
            return f"{self._get_name()}({''.join(lines)})"
        return "\n".join([f"{self._get_name()}(", *(textwrap.indent(line, "  ") for line in lines), ")"])


class Layer(Module):
    """A built-in layer. Its settings are attributes, and those that are tensors are buffers."""

    def __init__(self, **settings: object) -> None:
        super().__init__()
        for name, value in settings.items():
            if hasattr(type(value), "__dlpack__"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self._shown = tuple(name for name in settings if name in vars(self) and not name.startswith("_"))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


def _registry_for(value: object) -> str:
    return "_parameters" if isinstance(value, Parameter) else "_modules" if isinstance(value, Module) else "_buffers"


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_scripted(module: Module) -> bool:
    return hasattr(type(module), "__scripts_its_base__")


def _as_array(leaf: object) -> object:
    return leaf._array if isinstance(leaf, Tensor) and type(leaf._array) is np.ndarray else leaf


def _call_with_hooks(module: Module, /, *args: Any, **kwargs: Any) -> object:
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for key, hook in list(module._forward_hooks.items()):
        inputs = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *inputs, result)) is not None:
            result = changed
    return result
