"""A module's tensors as a dict by dotted name, and back. A layer may override its own part of either."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from opscript.nn.hooks import Hook, Hooks, RemovableHandle
from opscript.nn.parameter import Parameter, as_tensor
from opscript.ops.eager.tensor import Tensor

State = dict[str, Any]
_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Stateful:
    _version: ClassVar[int] = 1  # of the class's state, which `_load_from_state_dict` is told
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _state_dict_pre_hooks: Hooks
    _state_dict_hooks: Hooks
    _load_state_dict_pre_hooks: Hooks
    _load_state_dict_post_hooks: Hooks

    def _own_state(self) -> dict[str, Tensor]:
        named = (self._parameters | self._buffers).items()
        return {name: each for name, each in named if each is not None and name not in self._non_persistent_buffers_set}

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._own_state().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if get_extra_state := getattr(self, "get_extra_state", None):
            destination[prefix + _EXTRA] = get_extra_state()

    def state_dict(self, *, destination: State | None = None, prefix: str = "", keep_vars: bool = False) -> State:
        """The parameters and persistent buffers, on their own memory."""
        if destination is None:
            vars(destination := OrderedDict())["_metadata"] = {}
        getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            hook(self, destination, prefix, {"version": self._version})
        return destination

    def _load_from_state_dict(self, state_dict: State, prefix: str, local_metadata: State, *report: Any) -> None:
        """`report` is `strict`, then the lists of missing keys, of unexpected keys and of errors."""
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(self, state_dict, prefix, local_metadata, *report)
        (_, missing, unexpected, errors), own = report, self._own_state()
        for name, tensor in own.items():
            if (key := prefix + name) not in state_dict:
                missing.append(key)
            elif not hasattr(state_dict[key], "__dlpack__"):
                errors.append(f"{key} must be a tensor, not {type(state_dict[key]).__name__}")
            elif (given := as_tensor(state_dict[key])).shape != tensor.shape and (tensor.ndim or given.shape != (1,)):
                errors.append(f"size mismatch for {key}: it has shape {list(tensor.shape)}, not {list(given.shape)}")
            elif not local_metadata.get("assign_to_params_buffers"):
                tensor.copy_(given.reshape(tensor.shape))
            else:
                setattr(self, name, Parameter(given, tensor.requires_grad) if name in self._parameters else given)
        known = set(own)
        if set_extra_state := getattr(self, "set_extra_state", None):
            known.add(_EXTRA)
            if prefix + _EXTRA in state_dict:
                set_extra_state(state_dict[prefix + _EXTRA])
            else:
                missing.append(prefix + _EXTRA)
        children = tuple(f"{prefix}{name}." for name, child in self._modules.items() if child is not None)
        unexpected += [key for key in state_dict if not key.startswith(children) and key[len(prefix) :] not in known]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Copy tensors of any kind into the module's own. With `assign` it takes their memory and dtypes instead."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict takes a dict, not {type(state_dict).__name__}")
        keys, errors, versions = IncompatibleKeys([], []), list[str](), getattr(state_dict, "_metadata", {})

        def load(module: Stateful, state: State, prefix: str) -> None:
            metadata = {**versions.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            module._load_from_state_dict(state, prefix, metadata, True, *keys, errors)
            for name, child in module._modules.items():
                if child is not None:
                    inner = f"{prefix}{name}."
                    load(child, {key: value for key, value in state.items() if key.startswith(inner)}, inner)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)

        load(self, dict(state_dict), "")
        for what, names in zip(("Missing", "Unexpected"), keys):
            if strict and names:
                errors.append(f"{what} key(s): {', '.join(names)}")
        if errors:
            raise RuntimeError("\n  ".join([f"the state does not fit {type(self).__name__}:", *errors]))
        return keys

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._load_state_dict_pre_hooks, hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._load_state_dict_post_hooks, hook)

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> RemovableHandle:
        return self.register_load_state_dict_pre_hook(hook if with_module else functools.partial(_without_module, hook))


def _without_module(hook: Hook, module: Stateful, *arguments: object) -> None:
    hook(*arguments)
