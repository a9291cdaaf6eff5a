"""Where a pickled operator looks itself up. Stored pickles name this module."""

from opscript.ops.core.registry import get_overloads

__all__ = ["get_overloads"]
