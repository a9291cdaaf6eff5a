"""One call on torch's tensors. Each of torch's modes is honoured or the call is refused; none is ignored."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opscript.interop.torch.live import TorchObject, torch
from opscript.interop.torch.tensors import Wrapper, share
from opscript.ops.eager import dlpack
from opscript.ops.eager.frameworks import Conduct, Exchange, Result
from opscript.types import Array
from opscript.types.containers import leaves

if TYPE_CHECKING:
    from opscript.interop.torch.randomness import Loan

_LOAN: contextvars.ContextVar[Loan | None] = contextvars.ContextVar("loan", default=None)
_IS_CALLING = contextvars.ContextVar("is_calling", default=False)


def call(run: Callable[[], Result], conduct: Conduct, tensors: Sequence[TorchObject]) -> Result:
    if conduct.makes_tensors:
        _refuse_modes(conduct, "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu")
        refuse_gradients(conduct.name, tensors)
    return contextvars.copy_context().run(_call_in_own_context, run, conduct)


def _call_in_own_context(run: Callable[[], Result], conduct: Conduct) -> Result:
    _IS_CALLING.set(True)
    if not conduct.is_random:
        return run()
    from opscript.interop.torch.randomness import Loan  # numpy.random is slow to import
    from opscript.ops.core.random_stream import AMBIENT

    _LOAN.set(loan := Loan())
    AMBIENT.set(loan.borrow)
    try:
        return run()
    finally:
        loan.hand_back()


def call_back(run: Callable[[], Result], name: str) -> Result:
    if loan := _LOAN.get():
        loan.hand_back(torch.default_generator)
    result = run()
    if _IS_CALLING.get():
        refuse_gradients(name, [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)])
    return result


def generator(value: object) -> object | None:
    if not isinstance(value, torch.Generator) or value.device.type != "cpu":
        return None
    loan = _LOAN.get()
    return loan.borrow(value) if loan else np.random.default_rng()  # without a loan, nothing draws from it


def needing_gradients(tensors: Sequence[TorchObject]) -> list[TorchObject]:
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and (duals := [t for t in tensors if forward.unpack_dual(t).tangent is not None]):
        return duals
    return [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []


def pull_back(cls: TorchObject, position: int, gradient: Array, arguments: Sequence[object]) -> list[TorchObject]:
    """`cls` is an `autograd.Function`, whose `forward` runs again."""
    wrap = Wrapper()
    given = [wrap(each.view()).detach() if isinstance(each, np.ndarray) else each for each in arguments]
    tensors = [
        each for each in given if isinstance(each, torch.Tensor) and (each.is_floating_point() or each.is_complex())
    ]
    with torch.enable_grad():
        for tensor in tensors:
            tensor.requires_grad_()
        results = cls.apply(*given)
        result = results[position] if isinstance(results, tuple) else results
    if not result.requires_grad:
        return [share(torch.zeros_like(each)) for each in tensors]
    return list(map(share, torch.autograd.grad(result, tensors, wrap(gradient), materialize_grads=True)))


def refuse_gradients(name: str, tensors: Sequence[TorchObject]) -> None:
    if needing := needing_gradients(tensors):
        raise _no_gradients(name, needing[0])


def _no_gradients(name: str, tensor: TorchObject) -> TypeError:
    return TypeError(
        f"{name}: a {type(tensor).__name__} of shape {list(tensor.shape)} needs a gradient, which opscript computes"
        " only in scripted code; call it under torch.no_grad(), or detach the tensor"
    )


def _refuse_modes(conduct: Conduct, device: str) -> None:
    if torch.is_autocast_enabled(device) and not conduct.is_elementwise:
        reason = f"under autocast; call it within torch.autocast('{device}', enabled=False), on tensors of one dtype"
    elif torch.get_default_dtype() is not torch.float32:
        reason = f"while torch's default dtype is {torch.get_default_dtype()}: opscript's is always float32"
    elif torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        reason = "while torch traces, since the trace would hold its result as a constant"
    else:
        return
    raise RuntimeError(f"{conduct.name} cannot run {reason}")


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """What `torch.compiler.disable` does, without the seconds that importing Dynamo takes, and at no cost to a call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # since torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True


def _keep_memory(array: TorchObject) -> None:
    weakref.finalize(array, id, array.base.detach())  # an alias, which an assignment to `.data` does not reach


@functools.cache
def exchange() -> Exchange | None:
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if table is None:
        return None
    usual_modes = (
        (torch._C._is_any_autocast_enabled, False),
        (torch.get_default_dtype, torch.float32),
        (torch._C._is_tracing, False),
        (torch._C._len_torch_dispatch_stack, 0),
        (functools.partial(vars(torch.autograd.forward_ad).get, "_current_level"), -1),
    )
    return Exchange(
        dlpack.address_in(table),
        (torch.Tensor, torch.nn.Parameter),
        usual_modes,
        is_lazy=torch.Tensor.is_neg,
        needs_gradient=torch.Tensor.requires_grad.__get__,
        records_gradients=torch.is_grad_enabled,
        note_writes=torch._C._increment_version,
        keep_memory=_keep_memory,
    )
