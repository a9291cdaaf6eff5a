"""The operators of `torch.linalg`, for eager use."""

from opscript.ops.eager.modules import members

__getattr__, __dir__ = members(__name__)
