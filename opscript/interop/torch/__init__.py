"""The plug-in for torch."""

from __future__ import annotations

import importlib
from typing import Any

from opscript.interop.torch import calls, tensors
from opscript.interop.torch.live import torch
from opscript.ops.eager.frameworks import Autograd, Framework


class _Torch:
    library = staticmethod(lambda: str(torch._C.__file__))
    share = staticmethod(tensors.share)
    owner_of = staticmethod(tensors.owner_of)
    wrapper = staticmethod(tensors.Wrapper)
    wrap_dtype = staticmethod(tensors.wrap_dtype)
    note_write = staticmethod(tensors.note_write)
    generator = staticmethod(calls.generator)
    needing_gradients = staticmethod(calls.needing_gradients)
    pull_back = staticmethod(calls.pull_back)
    refuse_gradients = staticmethod(calls.refuse_gradients)
    call = staticmethod(calls.call)
    call_back = staticmethod(calls.call_back)
    hide_from_tracers = staticmethod(calls.hide_from_dynamo)
    exchange = staticmethod(calls.exchange)
    recorder = staticmethod(lambda: importlib.import_module("opscript.interop.torch.tracing").TorchRecorder)

    def autograd(self, calls: Any, derivative: Any) -> Autograd:
        from opscript.interop.torch import autograd

        return autograd.Autograd(calls, derivative)


# An older torch is a DLPack producer like any other. Its version compares as a version.
FRAMEWORK: Framework | None = _Torch() if getattr(torch, "__version__", "") >= "2.4" else None
