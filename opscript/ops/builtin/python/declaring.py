"""Short ways to register a function that Python already has."""

from collections.abc import Callable

from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import register

SHARES = Effect.ALIASES  # the result holds, or is, an item of an argument
WHOLE = "Union(bool, int)"
REAL = "Union(bool, int, float)"


def declare(
    name: str,
    kernel: Callable[..., object],
    inline: str | None = None,
    effects: Effect = Effect.NONE,
    /,
    **overloads: str,
) -> None:
    """Register one kernel under several signatures, which are tried in order. `default` has no overload name."""
    for overload, signature in overloads.items():
        text = f"{name}{'' if overload == 'default' else f'.{overload}'}{signature}"
        register(Operator(text, kernel, inline=inline, effects=effects))


def declare_methods(namespace: str, cls: type, effects: Effect = Effect.NONE, /, **signatures: str) -> None:
    """Register methods of a built-in class that take every argument by position."""
    for name, signature in signatures.items():
        declare(f"{namespace}::{name}", getattr(cls, name), None, effects, default=signature)
