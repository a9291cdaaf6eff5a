"""Other libraries whose tensors come back as their own. Each has a plug-in, named after it, in `opscript.interop`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from opscript.cuda.arrays import CudaArray
from opscript.types import Array
from opscript.types.dtypes import DType

if TYPE_CHECKING:
    from opscript.jit.tracing.recorder import Recorder

Result = TypeVar("Result")
PACKAGES = ("torch",)


class Conduct(NamedTuple):
    """What a library may need to know about a function that is called on its tensors."""

    name: str
    makes_tensors: bool = True  # it returns them, writes to them or hands them on
    is_random: bool = False
    is_elementwise: bool = False  # it has only pointwise operators and views


class Exchange(NamedTuple):
    """How native code reads and makes a library's tensors, and when it must leave that to Python."""

    table: int  # the address of its DLPackExchangeAPI
    classes: tuple[type, ...]
    usual_modes: tuple[tuple[Callable[[], object], object], ...]  # questions, each with its one acceptable answer
    is_lazy: Callable[[object], bool]  # whether memory holds something other than the tensor's values
    needs_gradient: Callable[[object], bool]
    records_gradients: Callable[[], bool]
    note_writes: Callable[[tuple[object, ...]], None]
    keep_memory: Callable[[Array], None]  # for an array, with a tensor as its base, that outlives the call


class Autograd(Protocol):
    """Makes each call of one scripted function a node in the library's graph of gradients."""

    summary: str  # of how the latest kind of call was differentiated

    def record(self, marshaller: Any, arguments: Sequence[object]) -> object: ...

    def repeat(self, arguments: Sequence[object]) -> object:
        """The quick way, for a call like one that was recorded. NotImplemented for any other."""


class Framework(Protocol):
    def library(self) -> str:
        """The path of its machine code."""

    def share(self, tensor: object) -> Array | CudaArray:
        """An array on a tensor's memory, whether or not it needs a gradient. Raises TypeError if there can be none."""

    def owner_of(self, array: Array | CudaArray) -> object | None:
        """The tensor whose memory an array from `share`, or a view of one, lies in."""

    def wrapper(self) -> Callable[[Array | CudaArray], object]:
        """Makes tensors of the arrays in one result. What came from a tensor is that tensor, or a view of it."""

    def wrap_dtype(self, dtype: DType) -> object: ...

    def generator(self, value: object) -> object | None:
        """What draws the numbers of one of the library's generators, if that is what the value is."""

    def note_write(self, array: Array | CudaArray) -> None:
        """Let the array's owner know that its values may have changed."""

    def needing_gradients(self, tensors: Sequence[object]) -> Sequence[object]: ...

    def autograd(self, calls: Any, derivative: Any) -> Autograd:
        """For the `ForeignCalls` and the `Derivative` of a function."""

    def pull_back(self, cls: type, position: int, gradient: Array, arguments: Sequence[object]) -> list[Array]:
        """The gradients of the inexact tensors among a custom function's arguments, from that of one result."""

    def refuse_gradients(self, name: str, tensors: Sequence[object]) -> None: ...

    def call(self, run: Callable[[], Result], conduct: Conduct, tensors: Sequence[object]) -> Result:
        """Run a function that reads these tensors, under the library's current modes; or refuse to."""

    def call_back(self, run: Callable[[], Result], name: str) -> Result:
        """Run the library's own code, from within a script."""

    def hide_from_tracers(self, function: Callable[..., object]) -> None:
        """Keep the library's bytecode compiler out of one of our Python functions, and out of all that it calls."""

    def recorder(self) -> type[Recorder]:
        """What traces code that uses the library."""

    def exchange(self) -> Exchange | None: ...


@functools.cache
def _plug_in(package: str) -> Framework | None:
    framework: Framework | None = importlib.import_module(f"opscript.interop.{package}").FRAMEWORK
    return framework


def in_use() -> Iterator[Framework]:
    """Those that the program has imported. opscript itself may be answering to such a name."""
    imported = (name for name in PACKAGES if getattr(sys.modules.get(name), "__name__", None) == name)
    return filter(None, map(_plug_in, imported))


def hide_from_tracers(function: Callable[..., Result]) -> Callable[..., Result]:
    for framework in in_use():
        framework.hide_from_tracers(function)
    return function


def framework_of(value: object) -> Framework | None:
    """The library that a value's class, or a base of that, comes from."""
    return framework_of_class(cast(Hashable, type(value)))


@functools.lru_cache(maxsize=256)
def framework_of_class(cls: type) -> Framework | None:
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return next((_plug_in(package) for package in packages if package in PACKAGES), None)
