"""The operators of `torch.nn.functional`, for eager use."""

from typing import TYPE_CHECKING

from opscript.ops.eager.modules import members

if TYPE_CHECKING:
    from opscript.stubs.functional import *  # noqa: F403
else:
    __getattr__, __dir__ = members(__name__)
