"""What the linear-algebra families share: their checks, and how they declare a kernel."""

import functools
from collections.abc import Callable

from opscript.ops.core.checks import require_same_dtype
from opscript.ops.core.declare import OUT, Body, kernel
from opscript.ops.core.layouts import CONTIGUOUS, Layouts
from opscript.ops.core.operands import Tensor
from opscript.ops.core.staged import require
from opscript.types import dtypes


def matrix_kernel(*schemas: str, shape: Callable[..., object], layout: Layouts = CONTIGUOUS) -> Callable[[Body], Body]:
    """A kernel that is only run on arguments that its shape rule accepts."""

    def declare(body: Body) -> Body:
        @kernel(*schemas, shape=shape, variants=OUT, layout=layout)
        @functools.wraps(body)
        def checked(*arguments: object) -> object:
            shape(*arguments)
            return body(*arguments)

        return body

    return declare


def matrices(a: Tensor, *others: Tensor) -> tuple[list[int], int, int]:
    """The batch shape, rows and columns of a stack of matrices, in a dtype that LAPACK has and `others` share."""
    require(a.ndim >= 2, "expected a matrix or a stack of them, not shape {}", a.shape)
    supported = dtypes.is_inexact(a.dtype) and a.dtype.itemsize >= 4
    require(supported, "linear algebra needs float32, float64 or complex tensors, not {}", a.dtype)
    require_same_dtype("linear algebra", a, *others)
    *batch, rows, columns = a.shape
    return batch, rows, columns


def squares(a: Tensor, *others: Tensor) -> tuple[list[int], int]:
    batch, rows, columns = matrices(a, *others)
    require(rows == columns, "expected square matrices, not shape {}", a.shape)
    return batch, rows


def is_stack_of_vectors(a: Tensor, b: Tensor) -> bool:
    """How `solve` and `lstsq` read their right-hand side."""
    return bool(b.ndim == 1 or (b.ndim == a.ndim - 1 and all(x == y for x, y in zip(a.shape, b.shape))))
