"""Optional: with a shape rule, the code around a kernel can be compiled for its results."""

import opscript


def peak(x):
    return x.new_empty([x.shape[0]]), x.new_empty([x.shape[0]], dtype=opscript.int64)
