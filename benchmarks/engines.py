"""Each engine's way to run a workload: `prepare` gives a callable, and the arguments in the form that it takes."""

import importlib
import io

import numpy as np
import torch

PEERS = ["torchscript", "eager", "inductor", "onnxruntime", "numba", "jax"]


def to_numpy(value):
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(to_numpy, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


def prepare(engine, group, function, arguments):
    """Raises NotImplementedError where the engine has no fair way to run the function."""
    has_tensors = any(isinstance(argument, torch.Tensor) for argument in arguments)
    if engine == "opscript":
        import opscript

        return opscript.script(function), to_numpy(arguments)
    if engine == "torchscript":
        return torch.jit.script(function), arguments
    if engine == "eager":
        return function, arguments
    if engine == "inductor" and group != "loop":  # it unrolls every pass of a loop
        return torch.compile(function), arguments
    if engine == "numba" and not has_tensors:
        import numba

        return numba.njit(function), arguments
    if engine in ("onnxruntime", "jax") and has_tensors:
        return (_onnxruntime if engine == "onnxruntime" else _jax)(function, arguments), ()
    raise NotImplementedError


def _jax(function, arguments):
    """The function's twin in the _jax module beside it, on arrays that JAX already holds."""
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(getattr(importlib.import_module(f"{function.__module__}_jax"), function.__name__))
    arguments = [jax.numpy.array(a.numpy()) if isinstance(a, torch.Tensor) else a for a in arguments]
    if isinstance(compiled(*arguments), tuple):
        return lambda: tuple(map(np.asarray, compiled(*arguments)))
    return lambda: np.asarray(compiled(*arguments))


def _onnxruntime(function, arguments):
    import onnxruntime

    class Traced(torch.nn.Module):
        def forward(self, *tensors):
            rest = iter(tensors)
            return function(*(next(rest) if isinstance(a, torch.Tensor) else a for a in arguments))

    tensors, model = tuple(a for a in arguments if isinstance(a, torch.Tensor)), io.BytesIO()
    torch.onnx.export(Traced(), tensors, model, dynamo=False, opset_version=20)
    session = onnxruntime.InferenceSession(model.getvalue())
    feed = {port.name: array for port, array in zip(session.get_inputs(), to_numpy(tensors))}
    if len(session.get_outputs()) == 1:
        return lambda: session.run(None, feed)[0]
    return lambda: session.run(None, feed)
