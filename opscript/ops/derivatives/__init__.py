"""The derivatives of operators, and how gradients add up along views and writes. Importing it declares the rules."""

from opscript.ops.derivatives import (  # noqa: F401
    elementwise,
    fourier,
    indexing,
    layers,
    linear_algebra,
    products,
    reductions,
    views,
)
