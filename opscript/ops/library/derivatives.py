"""The derivatives that users give their operators, in the form that `torch.library.register_autograd` takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opscript.errors import GradientError
from opscript.ops.core.staged import Staged, Undecided, is_tensor
from opscript.ops.eager.tensor import unwrap, wrap
from opscript.schema import FunctionSchema
from opscript.types.containers import leaves


class Context:
    """What `setup_context` fills in for `backward`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.saved_tensors = needs_input_grad, tuple[object, ...]()

    def save_for_backward(self, *tensors: object) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: object) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


class Formula(NamedTuple):
    backward: Callable[..., object]
    setup_context: Callable[..., object] | None

    def rule(self, schema: FunctionSchema, gradient: object, result: object, *arguments: object) -> Sequence[object]:
        try:
            found = unwrap(self._run(schema, gradient, result, arguments), [])
        except Exception as error:  # a user's code need not work on stand-ins
            if any(isinstance(leaf, Staged) for leaf in leaves(arguments)):
                raise Undecided(f"a backward that raises {error!r} while compiling") from None
            raise
        found = found if isinstance(found, tuple) else (found,)
        if len(found) != (count := sum(not each.kwarg_only for each in schema.arguments)):
            raise GradientError(f"the backward of {schema.full_name} must return {count} gradients, not {len(found)}")
        return found

    def _run(self, schema: FunctionSchema, gradient: object, result: object, arguments: Sequence[object]) -> object:
        from opscript.ops.derivatives.rules import zeros

        keywords = {each.name: value for each, value in zip(schema.arguments, arguments) if each.kwarg_only}
        inputs = tuple(arguments[: len(arguments) - len(keywords)])
        context = Context(tuple(any(map(is_tensor, leaves(each))) for each in inputs))
        if self.setup_context is not None:
            extra = {"keyword_only_inputs": keywords} if keywords else {}
            self.setup_context(ctx=context, inputs=wrap(inputs), output=wrap(result), **extra)
        if not (isinstance(gradient, tuple) and isinstance(result, tuple)):
            return self.backward(context, wrap(gradient))
        return self.backward(
            context,
            *(wrap(zeros(like) if each is None and is_tensor(like) else each) for each, like in zip(gradient, result)),
        )


FORMULAS: dict[str, Formula] = {}  # by `ns::name.overload`
IN_TORCH: dict[str, Callable[[Formula], None]] = {}  # what hands a formula to the overloads that bindings gave torch
