"""The operators of `torch.fft`, for eager use."""

from typing import TYPE_CHECKING

from opscript.ops.eager.modules import members

if TYPE_CHECKING:
    from opscript.stubs.fft import *  # noqa: F403
else:
    __getattr__, __dir__ = members(__name__)
