"""What a plan's body asks of a caller in C: results from its allocator, and a status with a message."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.foreign import call_kernel
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.hosts.c.constants import Constants
from opscript.codegen.native.hosts.c.results import Results
from opscript.codegen.native.llvm import Val, i32, i64
from opscript.codegen.native.plan import Borrow, Failure, Foreign, Result, Storage
from opscript.types import Array
from opscript.types.sizes import Size

# Text, and the numbers or C strings that go between it.
Message: TypeAlias = Sequence[str | Expr | Val]
_CONVERSIONS = {"i64": "%lld", "i32": "%d", "double": "%g", "ptr": "%s"}


class Library(NamedTuple):
    """What all the functions of one library share."""

    namespace: str
    constants: Constants
    kernels: dict[int, int]  # the address here of each of the user's C kernels -> its place in `NS_kernels`


class CHost:
    def __init__(
        self, frame: Frame, call: Val, library: Library, results: Results, describe: Callable[[Failure], Message]
    ) -> None:
        self.f, self.frame, self._call, self._library = frame.f, frame, call, library
        self._results, self._describe = results, describe
        self.leave, self.status = self.f.label(), self.f.variable(i32(1))

    def constant(self, array: Array) -> Val:
        return self._library.constants.address(self.f, array)

    def create_result(self, storage: Storage) -> None:
        self._results.create(storage)

    def borrow(self, step: Borrow) -> None:
        raise AssertionError("a library takes no list of tensors")

    def before_work(self, cycles: Size) -> None:
        """There is no lock to let go of."""

    def poll(self) -> None:
        """Signals are the program's own business."""

    def call(self, step: Foreign) -> None:
        f, kernels, name = self.f, self._library.kernels, step.node.full_name
        table = f.module.external(f"{self._library.namespace}_kernels")
        kernel = f.load("ptr", table, 8 * kernels.setdefault(step.address, len(kernels)))
        place = f"{step.node.span.filename}:{step.node.span.line}: {name}" if step.node.span else name
        with call_kernel(self.frame, kernel, step) as (status, message):
            with f.when(f.compare("eq", status, 0)):
                self.complain([f"{place} returned a tensor that is not what its shape rule says"])
            self.complain([f"{place}: ", message])

    def fail(self, failures: Sequence[Failure]) -> None:
        first, *others = map(self._describe, failures)
        self.complain([*first, *(part for message in others for part in ("; or ", *message))])

    def complain(self, message: Message) -> None:
        """End the call with a message, which is cut off where the caller's buffer ends."""
        f, template, values = self.f, "", []
        for part in message:
            if isinstance(part, str):
                template += part.replace("%", "%%").replace("\0", " ")
                continue
            value = self.frame.emitter().value(part) if isinstance(part, Expr) else part
            if value.type == "i1":
                value = f.select(value, f.module.string("True"), f.module.string("False"))
            template += _CONVERSIONS[value.type]
            values.append(value)
        buffer = f.offset(self._call, dlpack.MESSAGE), i64(dlpack.MESSAGE_BYTES)
        f.call_variadic("snprintf", [*buffer, f.module.string(template)], values)
        f.jump(self.leave)

    def finish(self, value: Result) -> None:
        self._results.give(value)
        self.status.set(i32(0))
        self.f.jump(self.leave)
