"""One eager call: Tensors off, NumPy's warnings off, the operator, Tensors on.

The first call with values of certain classes goes the long way, and leaves a shortcut for the next.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opscript.cuda.arrays import device_arrays
from opscript.ops.core.declare import WrongShapeOfOut, write
from opscript.ops.core.devices import CPU, names_a_gpu
from opscript.ops.core.generated import QUIET, code_of, define
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import BUILTIN_NAMESPACES
from opscript.ops.core.staged import CURRENT
from opscript.ops.eager import tiers
from opscript.ops.eager.frameworks import Conduct, Framework, framework_of
from opscript.ops.eager.parameter import Parameter
from opscript.ops.eager.tensor import PLAIN, Size, Tensor, unwrap, wrap
from opscript.schema import NoMatch
from opscript.types import NONE, GenericType, named_tuple_class, without
from opscript.types.containers import arrays_in, map_arrays, map_leaves, refill

Function = Callable[..., Any]

_TENSORS = frozenset({Tensor, Parameter})
_FLAT = PLAIN | _TENSORS | {slice}  # a Tensor in a slice serves as it is, through `__index__`
_SEQUENCES = frozenset({list, tuple, Size})
_MAX_ITEMS = 16
_MAX_SHORTCUTS = 64

_CLASS_NAMES = {cls: f"class{index}" for index, cls in enumerate(sorted(_FLAT | _SEQUENCES, key=repr))}
_SCOPE = {name: cls for cls, name in _CLASS_NAMES.items()} | {"staging": CURRENT.get}
_CHOOSE = """
def call(*values, **keywords):
 form = None if staging() else (len(values), *keywords) if keywords else len(values)
{branches} return the_long_way(values, keywords)
"""
_serials = itertools.count()


class Calls:
    """The eager calls of one operator. Given no tensor of any kind, `makes_tensors` decides what they return.

    `function` takes them. Its code is written afresh for each new shortcut, to test the values' classes in line.
    """

    def __init__(self, overloads: Overloads, makes_tensors: bool, declines: bool) -> None:
        name = overloads.name.partition(".")[0]
        self.overloads, self.makes_tensors, self.declines = overloads, makes_tensors, declines
        self.built_in = name.partition("::")[0] in BUILTIN_NAMESPACES  # a user's kernel runs in the user's context
        self.shortcuts: dict[tuple[int, tuple[str, ...], str], str] = {}  # by count, keywords and test
        self.function = define(_CHOOSE.format(branches=""), the_long_way=self.the_long_way, **_SCOPE)
        _CALLS.setdefault(name, weakref.WeakSet()).add(self)

    def the_long_way(self, positional: tuple[object, ...], keywords: dict[str, Any]) -> object:
        given, names = (*positional, *keywords.values()), tuple(keywords)
        seen: list[Any] = []
        values = [unwrap(value, seen) for value in given]
        wraps = any(isinstance(each, Tensor) for each in seen) if seen else self.makes_tensors
        try:
            if CURRENT.get():
                result = self.overloads(*values[: len(positional)], **dict(zip(names, values[len(positional) :])))
                return _wrap_result(result, seen) if wraps else result
            run = self.overloads.caller(values, names)
        except NoMatch:
            if self.declines:
                return NotImplemented
            raise
        if device_arrays(values) or any(map(names_a_gpu, values)):
            return self._call_on_a_gpu(values, names, seen)
        if not wraps and (framework := next(filter(None, map(framework_of, seen)), None)):
            return self._call_for(framework, run, values, names)
        if wraps and not self.built_in and self._may_change_containers(given, values, names):
            return _call_and_refill(run, given, values, seen)
        if len(self.shortcuts) < _MAX_SHORTCUTS and all(map(_is_flat, given)):
            shortcut = self._shortcut(given, values, names, run, wraps)
            return self._remember(given, names, self._resizing(shortcut, values, names))(*given)

        def once(*_: object) -> object:
            result = QUIET.copy().run(run, *values) if self.built_in else run(*values)
            return _wrap_result(result, seen) if wraps else result

        return self._resizing(once, values, names)(*given)

    def _call_on_a_gpu(self, values: Sequence[object], names: tuple[str, ...], seen: Sequence[object]) -> object:
        from opscript.ops.eager import cuda_calls

        return cuda_calls.call(self.overloads, values, names, seen)

    def _call_for(
        self, framework: Framework, run: Function, values: Sequence[object], names: tuple[str, ...]
    ) -> object:
        """A call on another library's tensors. `unwrap` has refused any that needs a gradient."""
        operator, _ = self.overloads.match_values(values, names)
        declared, positional = [each.name for each in operator.schema.arguments], len(values) - len(names)
        given = dict(zip(declared, values[:positional])) | dict(zip(names, values[positional:]))
        writes = (each for each in operator.writes if each.condition is None or given.get(declared[each.condition]))
        written = [given.get(declared[write.argument]) for write in writes]
        conduct = Conduct(operator.name, True, operator.is_random, bool(operator.pointwise) or operator.is_view)
        call = functools.partial(framework.call, lambda: run(*values), conduct, ())
        try:
            result = QUIET.copy().run(call) if self.built_in else call()
        finally:
            for array in arrays_in(written):
                framework.note_write(array)
        return map_arrays(framework.wrapper(), result)

    def _may_change_containers(self, given: Sequence[object], values: Sequence[object], names: tuple[str, ...]) -> bool:
        has_container = any(isinstance(value, list | dict) for value in given)
        return has_container and any(
            argument.is_write and isinstance(without(argument.type, NONE), GenericType)
            for argument in self.overloads.match_values(values, names)[1].schema.arguments
        )

    def _resizing(self, call: Function, values: Sequence[Any], names: tuple[str, ...]) -> Function:
        """The call, made to give the Tensors in `out=` the shapes of its results."""
        if "out" not in names:
            return call
        position, fields = names.index("out") - len(names), self.overloads.match_values(values, names)[1].schema.fields

        def resize_and_call(*given: Any) -> object:
            try:
                return call(*given)
            except WrongShapeOfOut as error:
                targets = out if isinstance(out := given[position], list | tuple) else [out]
                if not self.built_in or not all(isinstance(target, Tensor) for target in targets):
                    raise
                for target, result in zip(targets, error.results):
                    QUIET.copy().run(write, target.resize_(result.shape)._array, result, self.overloads.name)
                return named_tuple_class(fields)(*targets) if fields else out

        return resize_and_call

    def _shortcut(
        self, given: Sequence[object], values: Sequence[object], names: tuple[str, ...], run: Function, wraps: bool
    ) -> Function:
        """What `the_long_way` does for values of these classes, with no loop left in it."""
        if not self.built_in and not wraps:
            return run
        operator, _ = self.overloads.match_values(values, names)
        sizes = [f"{array}.size >= {tiers.LARGE}" for _, array in _tensors(given)]
        is_exact, has_large = tiers.is_exact(operator), bool(sizes) and tiers.is_slow_when_large(operator)
        call = "hot({0})" if is_exact else "quiet().run(run, {0})" if self.built_in else "run({0})"
        call = f"large({{0}}) if {' or '.join(sizes)} else {call}" if has_large else call
        shortcut = define(_shortcut_source(given, call, wraps), run=run, **_SHORTCUT_SCOPE)
        scope = shortcut.__globals__

        def tiering(name: str) -> tiers.Tiering:
            return tiers.Tiering(self.overloads, names, run, functools.partial(scope.__setitem__, name))

        if is_exact:
            scope["hot"] = tiering("hot").when_hot(operator)
        if has_large:
            scope["large"] = tiering("large").at_once()
        return shortcut

    def _remember(self, given: Sequence[object], names: tuple[str, ...], shortcut: Function) -> Function:
        tests = [
            f"type({name}) is {_CLASS_NAMES[type(value)]}{_further_test(name, value)}" for name, value in _parts(given)
        ]
        self.function.__globals__[name := f"shortcut{next(_serials)}"] = shortcut
        name = self.shortcuts.setdefault((len(given), names, " and ".join(tests) or "True"), name)
        self.rewrite()
        remembered: Function = self.function.__globals__[name]
        return remembered

    def rewrite(self) -> None:
        branches: dict[tuple[int, tuple[str, ...]], str] = {}
        for (count, names, test), shortcut in self.shortcuts.copy().items():
            variables = ", ".join(f"v{index}" for index in range(count))
            form, source = (
                ((count - len(names), *names), "*values, *keywords.values(),") if names else (count, "values")
            )
            branches.setdefault((count, names), f" if form == {form!r}:\n  [{variables}] = {source}\n")
            branches[count, names] += f"  if {test}: return {shortcut}({variables})\n"
        self.function.__code__ = code_of(_CHOOSE.format(branches="".join(branches.values())))


_CALLS: dict[str, weakref.WeakSet[Calls]] = {}


def forget(name: str) -> None:
    """Call this when an operator's overloads or kernels change."""
    for calls in list(_CALLS.get(name, ())):
        calls.shortcuts.clear()
        calls.rewrite()


def eager(overloads: Overloads, *, makes_tensors: bool = False, declines: bool = False) -> Function:
    """A function that gives Tensors for Tensors, and arrays for arrays.

    One that `declines` gives `NotImplemented` for values that fit no overload, as `__add__` should.
    """
    call = Calls(overloads, makes_tensors, declines).function
    call.__name__ = call.__qualname__ = overloads.name.partition("::")[2]
    vars(call)["__opscript_overloads__"] = overloads
    return call


def _wrap_result(result: object, tensors: Sequence[object]) -> object:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor._array is result:
            return tensor
    return wrap(result)


def _call_and_refill(
    run: Function, given: Sequence[object], values: Sequence[object], seen: Sequence[object]
) -> object:
    """Taking the Tensors off a list or a dict copies it, so what a kernel does to the copy is carried back."""
    result = run(*values)
    for original, copy in zip(given, values):
        if isinstance(original, list | dict) and copy is not original:
            refill(original, map_leaves(lambda leaf: _wrap_result(leaf, seen), copy))
    return _wrap_result(result, seen)


def _is_flat(value: Any) -> bool:
    if type(value) in _SEQUENCES:
        return len(value) <= _MAX_ITEMS and _FLAT.issuperset(map(type, value))
    return type(value) in _FLAT


def _parts(given: Sequence[Any]) -> Iterator[tuple[str, object]]:
    """Each value, and after a sequence its items, as generated code spells them."""
    for index, value in enumerate(given):
        yield f"v{index}", value
        if type(value) in _SEQUENCES:
            yield from ((f"v{index}[{position}]", item) for position, item in enumerate(value))


def _further_test(name: str, value: Any) -> str:
    if type(value) is str and value.startswith(CPU):  # the same call may name a GPU next time
        return f" and {name} == {value!r}"
    return f" and len({name}) == {len(value)}" if type(value) in _SEQUENCES else ""


def _unwrapped(name: str, value: Any) -> str:
    if type(value) in _TENSORS:
        return f"{name}._array"
    if type(value) not in _SEQUENCES or _TENSORS.isdisjoint(map(type, value)):
        return f"tuple({name})" if type(value) is Size else name
    items = "".join(f"{_unwrapped(f'{name}[{index}]', item)}, " for index, item in enumerate(value))
    return f"[{items}]" if type(value) is list else f"({items})"


def _tensors(given: Sequence[object]) -> list[tuple[str, str]]:
    """How generated code spells each tensor, and its array."""
    return [(name, _unwrapped(name, value)) for name, value in _parts(given) if type(value) in (*_TENSORS, np.ndarray)]


_SHORTCUT_SCOPE = {"quiet": QUIET.copy, "ndarray": np.ndarray, "Tensor": Tensor, "new": object.__new__, "wrap": wrap}


def _shortcut_source(given: Sequence[object], call: str, wraps: bool) -> str:
    names = [f"v{index}" for index in range(len(given))]
    lines = [f"result = {call.format(', '.join(map(_unwrapped, names, given)))}"]
    if wraps:
        lines += [f"if result is {array}: return {name}" for name, array in _tensors(given) if name != array]
        lines += ["if type(result) is ndarray:", " t = new(Tensor); t._array = result; return t"]
    lines.append("return wrap(result)" if wraps else "return result")
    return f"def shortcut({', '.join(names)}):\n " + "\n ".join(lines)
