"""Stored pickles name this module."""

from opscript.jit.modules.freezing import FrozenDict, FrozenList

__all__ = ["FrozenDict", "FrozenList"]
