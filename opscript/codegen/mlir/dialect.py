"""The operations of the torch dialect that the printer may write. The tests hold each against IREE's parser."""

from __future__ import annotations

from importlib import resources

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = ("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log2", "log10", "log1p", "sin", "sqrt", "tanh")

# The pointwise overloads that every backend lowers, and so are printed as they are.
USUAL_POINTWISE = frozenset(
    {
        *_UNARY,
        *("neg", "relu", "rsqrt", "sigmoid", "reciprocal", "gelu", "silu", "maximum", "minimum", "clamp", "where.self"),
        *("masked_fill.Scalar", "pow.Tensor_Scalar", "logical_not", "logical_and", "logical_or"),
        *(f"{name}.{other}" for name in ("add", "sub", "mul", "div", *COMPARISONS) for other in ("Tensor", "Scalar")),
    }
)
# A formula's functions, under their names in the dialect.
FUNCTIONS = {
    **{name: name for name in (*_UNARY, "maximum", "minimum", "trunc", "tan", "sinh", "cosh", "floor_divide")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"rint": "round", "power": "pow.Tensor_Tensor", "fmod": "fmod.Tensor", "remainder": "remainder.Tensor"},
    **{f"{side}_shift": f"bitwise_{side}_shift.Tensor" for side in ("left", "right")},
}

# Those of our operators that the dialect has with the same operands, and what the printer itself needs.
OPERATIONS = frozenset(resources.files(__package__).joinpath("operations.txt").read_text("utf-8").split())
