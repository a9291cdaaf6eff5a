"""One eager call: Tensors off, NumPy's warnings off, the operator, Tensors on.

The first call with values of certain classes goes the long way, and leaves a shortcut for the next.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opscript.ops.eager.tensor import PLAIN, Size, Tensor, unwrap, wrap
from opscript.ops.overloads import Overloads
from opscript.ops.registry import BUILTIN_NAMESPACES
from opscript.ops.staged import CURRENT
from opscript.schema import NoMatch

# torch is silent about overflow and 0 / 0. Entering a copy of this costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")

_FLAT = PLAIN | {Tensor, slice}  # a Tensor in a slice serves as it is, through `__index__`
_SEQUENCES = frozenset({list, tuple, Size})
_MAX_ITEMS = 8
_MAX_SHORTCUTS = 256
_staging = CURRENT.get


class Calls:
    """The eager calls of one operator. Given no tensor of any kind, `makes_tensors` decides what they return."""

    def __init__(self, overloads: Overloads, makes_tensors: bool) -> None:
        name = overloads.name.partition(".")[0]
        self.overloads, self.makes_tensors = overloads, makes_tensors
        self.built_in = name.partition("::")[0] in BUILTIN_NAMESPACES  # a user's kernel runs in the user's context
        self.shortcuts: dict[Any, Any] = {}  # a tree: each step of `_path` leads to a dict, and None to the shortcut
        self.count = 0
        _CALLS.setdefault(name, []).append(self)

    def function(self) -> Callable[..., Any]:
        root, the_long_way = self.shortcuts, self.the_long_way

        def call(*values: Any, **keywords: Any) -> Any:
            node = root
            if keywords:
                values = (*values, *keywords.values())
            try:
                for value in values:
                    node = node[type(value)]
                    if type(value) in _SEQUENCES:
                        for item in value:
                            node = node[type(item)]
                        node = node[...]
                for name in keywords:
                    node = node[name]
                shortcut = node[None]
            except KeyError:
                shortcut = None
            return shortcut(*values) if shortcut and not _staging() else the_long_way(values, tuple(keywords))

        return call

    def binary_method(self, reflected: bool) -> Callable[[Tensor, Any], Any]:
        """`__add__` or `__radd__`, which can find their shortcut with less work."""
        root, call = self.shortcuts, self.function()

        def method(tensor: Tensor, other: Any) -> Any:
            left, right = (other, tensor) if reflected else (tensor, other)
            try:
                shortcut = root[type(left)][type(right)][None]
            except KeyError:
                shortcut = call
            try:
                return call(left, right) if _staging() else shortcut(left, right)
            except NoMatch:
                return NotImplemented

        return method

    def the_long_way(self, given: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        seen: list[Any] = []
        values = [unwrap(value, seen) for value in given]
        wraps = any(isinstance(each, Tensor) for each in seen) if seen else self.makes_tensors
        if _staging():
            split = len(values) - len(names)
            result = self.overloads(*values[:split], **dict(zip(names, values[split:])))
        else:
            run = self.overloads.caller(values, names)
            if self.count < _MAX_SHORTCUTS and all(map(_is_flat, given)):
                self._remember(given, names, run, wraps)
            result = _QUIET.copy().run(run, *values) if self.built_in else run(*values)
        return _wrap_result(result, seen) if wraps else result

    def _remember(self, given: Sequence[Any], names: Sequence[str], run: Callable[..., Any], wraps: bool) -> None:
        self.count += 1
        node = self.shortcuts
        for step in (*_path(given), *names):
            node = node.setdefault(step, {})
        if self.built_in or wraps:
            run = _compile(_shortcut_source(given, self.built_in, wraps))(run)
        node[None] = run


_CALLS: dict[str, list[Calls]] = {}
calls_of = functools.cache(Calls)


def forget(name: str) -> None:
    """Call this when an operator's overloads or kernels change."""
    for calls in _CALLS.get(name, ()):
        calls.shortcuts.clear()
        calls.count = 0


def eager(overloads: Overloads, *, makes_tensors: bool = False) -> Callable[..., Any]:
    """A function that gives Tensors for Tensors, and arrays for arrays."""
    call = calls_of(overloads, makes_tensors).function()
    call.__name__ = call.__qualname__ = overloads.name.partition("::")[2]
    vars(call)["__opscript_overloads__"] = overloads
    return call


def _wrap_result(result: Any, tensors: Sequence[Any]) -> Any:
    for tensor in tensors:
        if type(tensor) is Tensor and tensor._array is result:
            return tensor
    return wrap(result)


def _is_flat(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return len(value) <= _MAX_ITEMS and _FLAT.issuperset(map(type, value))
    return type(value) in _FLAT


def _path(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield type(value)
        if type(value) in _SEQUENCES:
            yield from (*map(type, value), ...)


def _shortcut_source(given: Sequence[Any], quiet: bool, wraps: bool) -> str:
    """What `the_long_way` does for values of these classes, with no loop left in it."""
    tensors: list[str] = []

    def unwrapped(name: str, value: Any) -> str:
        if type(value) is Tensor:
            tensors.append(name)
            return f"{name}._array"
        if type(value) not in _SEQUENCES or Tensor not in map(type, value):
            return f"tuple({name})" if type(value) is Size else name
        items = "".join(f"{unwrapped(f'{name}[{index}]', item)}, " for index, item in enumerate(value))
        return f"[{items}]" if type(value) is list else f"({items})"

    names = [f"v{index}" for index in range(len(given))]
    arguments = ", ".join(map(unwrapped, names, given))
    lines = [f"result = quiet().run(run, {arguments})" if quiet else f"result = run({arguments})"]
    if wraps:
        lines += [f"if result is {name}._array: return {name}" for name in tensors]
        lines += ["if type(result) is ndarray:", " t = new(Tensor); t._array = result; return t"]
    lines.append("return wrap(result)" if wraps else "return result")
    body = "".join(f"  {line}\n" for line in lines)
    return f"def make(run):\n def shortcut({', '.join(names)}):\n{body} return shortcut"


@functools.cache
def _compile(source: str) -> Callable[..., Callable[..., Any]]:
    scope: dict[str, Any] = {"quiet": _QUIET.copy, "ndarray": np.ndarray, "Tensor": Tensor, "new": object.__new__}
    scope["wrap"] = wrap
    exec(compile(source, "<eager call>", "exec"), scope)
    make: Callable[..., Callable[..., Any]] = scope["make"]
    return make
