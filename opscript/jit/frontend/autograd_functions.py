"""`apply` of a `torch.autograd.Function`. A script runs its `forward`, and torch its `backward`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.ir import Kind, Value
from opscript.ir.editing import in_grad_mode
from opscript.ir.kinds import GRAD_MODE, CustomBackward
from opscript.jit.frontend import classes, torch_names
from opscript.jit.frontend.items import Arguments, Intrinsic, Item, Static
from opscript.jit.frontend.records import record

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_FOR_BACKWARD = (
    "save_for_backward",
    "save_for_forward",
    "mark_dirty",
    "mark_non_differentiable",
    "set_materialize_grads",
)


def is_one(cls: type) -> bool:
    return torch_names.in_torch("autograd.Function") in cls.__mro__


@record
class Apply(Static):
    cls: type

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        own = self.cls.__mro__[: self.cls.__mro__.index(torch_names.in_torch("autograd.Function"))]
        takes_context = not any("setup_context" in vars(base) for base in own)
        context = [_Context(len(arguments.positional))] if takes_context else []
        forward = classes.member(b, self.cls, "forward", None)
        refusal = f"the backward of {self.cls.__name__} is out of reach here"
        with in_grad_mode(b.block, refusal):
            result = b.call(forward, Arguments([*context, *arguments.positional], arguments.keywords))
        call = result.node if isinstance(result, Value) else None
        if call and call.kind == Kind.CALL_FUNCTION and len(call.inputs) == len(arguments.positional):
            if all(isinstance(item, Value) for item in arguments.positional):
                mode = call.attributes[GRAD_MODE] = CustomBackward(refusal)
                mode.cls = self.cls
        return result


@record
class _Context(Static):
    """What `forward` leaves here is dropped: torch runs `forward` again before it runs `backward`."""

    inputs: int

    def __str__(self) -> str:
        return "the context of an autograd function"

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if name == "needs_input_grad":
            return b.constant((False,) * self.inputs)
        return Intrinsic(lambda b, _: b.constant(None)) if name in _FOR_BACKWARD else super().attribute(b, name)

    def set_attribute(self, b: FunctionBuilder, name: str, item: Item) -> None:
        pass
