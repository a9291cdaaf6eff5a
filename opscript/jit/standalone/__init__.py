"""`build`: scripted functions, or a model's methods, as a C library that needs no Python."""

from opscript.jit.standalone.library import build

__all__ = ["build"]
