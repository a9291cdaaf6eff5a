"""torch's functions that are no operators: those of `jit`, and questions about how the code is being run."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from opscript.ir import Exit, Value
from opscript.jit.frontend import (
    flow,
    handlers,
    narrowing,
)
from opscript.jit.frontend.inference import CONSTRUCTORS, could_hold, is_container
from opscript.jit.frontend.items import Arguments, Item, Static, intrinsic
from opscript.types import (
    TENSOR,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

TORCH: dict[str, Static] = {}  # by the name under `torch.`


@intrinsic(TORCH, "jit.annotate")
def annotate(b: FunctionBuilder, the_type: Item, the_value: Item) -> Value:
    declared, value = b.type_named(the_type), b.value(the_value)
    is_new_and_empty = value.node is not None and value.node.kind in CONSTRUCTORS.values() and not value.node.inputs
    if is_new_and_empty and not value.name and could_hold(value.type, declared) and is_container(declared):
        value.type = declared
        del b.session.sites[value]
    return b.refine(b.coerce(value, declared, "this value"), declared)


def _false(b: FunctionBuilder, *about: Item) -> Value:
    return b.constant(False)


intrinsic(TORCH, "jit.is_scripting", "is_grad_enabled")(lambda b: b.constant(True))
intrinsic(TORCH, "jit.is_tracing", "is_autocast_enabled", "cuda.is_available")(_false)
intrinsic(TORCH, "backends.mha.get_fastpath_enabled")(_false)
intrinsic(TORCH, "onnx.is_in_onnx_export", "compiler.is_compiling", "compiler.is_exporting")(_false)
intrinsic(TORCH, *(f"_C._has_torch_function{ending}" for ending in ("", "_unary", "_variadic")))(_false)
intrinsic(TORCH, "_C._are_functorch_transforms_active", "is_inference_mode_enabled")(_false)
intrinsic(TORCH, "are_deterministic_algorithms_enabled", "compiler.is_dynamo_compiling")(_false)
intrinsic(TORCH, "_C._log_api_usage_once")(lambda b, name: b.constant(None))
intrinsic(TORCH, "_C._get_tracing_state")(lambda b: b.constant(None))
intrinsic(TORCH, "nn.utils.rnn.pad_sequence")(lambda b, *a, **k: b.operator("aten::pad_sequence", *a, **k))
intrinsic(TORCH, "profiler.record_function")(lambda b, name: handlers.Inert())
intrinsic(TORCH, "jit.isinstance")(
    lambda b, obj, target_type: narrowing.has_type(b, b.value(obj), b.type_named(target_type))
)
intrinsic(TORCH, "jit.fork", "jit._fork")(lambda b, f, /, *a, **k: b.call(f, Arguments([*a], k)))
intrinsic(TORCH, "jit.wait", "jit._wait")(lambda b, future: future)
intrinsic(TORCH, "is_tensor")(lambda b, obj: narrowing.has_type(b, b.value(obj), TENSOR))
intrinsic(TORCH, "no_grad")(lambda b: handlers.GradMode(b.constant(False)))
intrinsic(TORCH, "enable_grad")(lambda b: handlers.GradMode(b.constant(True)))
intrinsic(TORCH, "finfo")(lambda b, *items: b.operator("py::finfo", *items))
intrinsic(TORCH, "iinfo")(lambda b, type: b.operator("py::iinfo", type))


@intrinsic(TORCH, "set_grad_enabled")
def _set_grad_enabled(b: FunctionBuilder, mode: Item) -> Item:
    records = narrowing.truth(b, mode)
    if isinstance(b.statement, ast.Expr):
        raise b.unsupported("a script cannot leave the mode of gradients changed", "use it in a 'with'")
    return handlers.GradMode(records)


@intrinsic(TORCH, "inference_mode")
def _inference_mode(b: FunctionBuilder, mode: Item | None = None) -> Item:
    is_on = narrowing.truth(b, mode or b.constant(True))
    return handlers.GradMode(b.constant(not is_on.constant) if is_on.is_constant else b.operator("py::not_", is_on))


@intrinsic(TORCH, "func.grad")
def _grad(b: FunctionBuilder, func: Item, argnums: Item | None = None, has_aux: Item | None = None) -> Item:
    from opscript.jit.frontend import gradients

    return gradients.transformed(b, func, argnums or b.constant(0), has_aux)


@intrinsic(TORCH, "func.grad_and_value")
def _grad_and_value(b: FunctionBuilder, func: Item, argnums: Item | None = None, has_aux: Item | None = None) -> Item:
    from opscript.jit.frontend import gradients

    return gradients.transformed(b, func, argnums or b.constant(0), has_aux, with_value=True)


@intrinsic(TORCH, "func.vjp")
def _vjp(b: FunctionBuilder, func: Item, *primals: Item, has_aux: Item | None = None) -> Item:
    from opscript.jit.frontend import gradients

    return gradients.transformed(b, func, None, has_aux).call(b, Arguments(list(primals)))


@intrinsic(TORCH, "autocast")
def _autocast(
    b: FunctionBuilder, device_type: Item, dtype: Item | None = None, enabled: Item | None = None, **rest: Item
) -> Item:
    if not (isinstance(enabled, Value) and enabled.is_constant and not enabled.constant):
        raise b.unsupported("a script cannot turn autocast on", "convert the tensors with .to(dtype)")
    return handlers.Inert()


@intrinsic(TORCH, "_assert")
def _assert(b: FunctionBuilder, condition: Item, message: Item) -> Value:
    fail = lambda: b.jump(Exit.RAISE, [b.construct(AssertionError, b.value(message))])  # noqa: E731
    flow.branch(b, narrowing.truth(b, condition), flow.nothing, fail)
    return b.constant(None)
