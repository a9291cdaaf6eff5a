"""The operators of `torch.special`, for eager use."""

from typing import TYPE_CHECKING

from opscript.ops.eager.modules import members

if TYPE_CHECKING:
    from opscript.stubs.special import *  # noqa: F403
else:
    __getattr__, __dir__ = members(__name__)
