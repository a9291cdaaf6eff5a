"""The closed set of operators that every backend implements. All others are formulas, composites or NumPy kernels.

Each module here holds the primitives of the family of the same name in `ops/builtin/aten`, and loads with it.
"""
