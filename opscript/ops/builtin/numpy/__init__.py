"""NumPy's functions and the methods of its arrays. NumPy itself is the kernel of each.

A dot in NumPy's name is an underscore here, as in `linalg_inv` and `ndarray_flatten`.
"""
