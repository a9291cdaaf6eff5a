"""Stored pickles name this module."""

from opscript.jit.modules.module import IncompatibleKeys

__all__ = ["IncompatibleKeys"]
