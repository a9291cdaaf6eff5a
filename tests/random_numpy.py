"""Random NumPy programs, held against NumPy itself. `python tests/random_numpy.py 0 1000` runs that many seeds.

A program is grown a statement at a time, by trying each on the values so far. The data are small multiples of a
quarter, so that sums are exact in any order. A result that is only close to NumPy's is returned, but not used again.
"""

import random
import re
import sys
import warnings

import numpy as np

import opscript
from opscript.jit.runtime.function import BACKENDS

DTYPES = ["float64"] * 4 + ["float32", "int64"] * 2 + ["int32", "int8", "uint8", "uint16", "uint32", "uint64", "bool"]
DTYPES += ["float16", "complex128", "complex64"]
SHAPES = [(4,), (4,), (3,), (3, 4), (3, 4), (4, 4), (4, 3), (1, 4), (3, 1), (2, 3, 4), (0,), (0, 4), (1,)]

# In a template, `$` and a letter is filled from these lists. `$X` is a variable, and `$A` one that is an array.
CHOICES = {
    "N": ["0", "1", "2", "3", "-1", "-2", "n", "-n"],
    "K": ["2", "-3", "0", "1", "300", "0.5", "-1.5", "2.0", "True", "n", "t", "1j", "$X", "$X", "$X", "$X", "$X"],
    "D": ["0", "1", "-1", "-2", "None"],
    "E": ["0", "1", "-1"],
    "B": ["True", "False"],
    "T": ["np.float32", "np.float64", "float", "bool", "np.int64", "np.int32", "'f4'", "$X.dtype"],
    "P": ["$N", "$N", ":", ":", "1:", ":-1", "::2", "::-1", "n::-2", "$N:$N", "$N:$N:-1", "None", "...", "[0, 2]"]
    + ["[[1], [0]]", "$X", "$A > 0", "[True, False, True]"],
    "I": ["$P", "$P", "$P, $P", "$P, $P", "$P, $P, $P"],
    "S": ["-1", "(2, -1)", "(4, 3)", "(n, 4)", "(1, -1, 2)", "$X.shape", "[2, 2]", "n", "(3, 4)"],
    "O": ["+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>"],
    "C": ["==", "!=", "<", "<=", ">", ">="],
    "U": [
        "abs",
        "negative",
        "positive",
        "sign",
        "square",
        "floor",
        "ceil",
        "trunc",
        "rint",
        "isnan",
        "isinf",
        "isfinite",
        "signbit",
        "logical_not",
        "invert",
        "conj",
        "fabs",
        "real",
        "imag",
        "copy",
        "ravel",
        "transpose",
        "squeeze",
        "flip",
        "flipud",
        "fliplr",
        "triu",
        "tril",
        "diag",
        "diagonal",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "zeros_like",
        "ones_like",
        "asarray",
        "array",
        "ascontiguousarray",
        "nonzero",
        "flatnonzero",
        "argwhere",
        "sort",
        "round",
        "nan_to_num",
        "diff",
        "trace",
        "rot90",
        "count_nonzero",
        "shape",
        "ndim",
        "size",
        "isscalar",
        "bincount",
        "unique",
    ],
    "V": [
        "add",
        "subtract",
        "multiply",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "mod",
        "fmod",
        "floor_divide",
        "copysign",
        "logical_and",
        "logical_or",
        "logical_xor",
        "equal",
        "less",
        "gcd",
        "heaviside",
        "bitwise_and",
        "left_shift",
    ],
    "W": [
        "dot",
        "matmul",
        "outer",
        "inner",
        "vdot",
        "kron",
        "cross",
        "append",
        "array_equal",
        "allclose",
        "isclose",
        "convolve",
        "correlate",
        "polyval",
        "take",
        "divmod",
        "isin",
    ],
    "R": ["sum", "max", "min", "any", "all", "argmax", "argmin", "ptp", "nansum"],
    "J": ["concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "array"],
    "F": [
        "sqrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "sinh",
        "cosh",
        "tanh",
        "arcsinh",
        "arccosh",
        "arctanh",
        "deg2rad",
        "degrees",
        "reciprocal",
        "angle",
        "cbrt",
        "cov",
        "corrcoef",
        "trapezoid",
        "linalg.norm",
        "linalg.det",
        "median",
    ],
    "G": ["divide", "power", "float_power", "arctan2", "hypot", "logaddexp"],
    "M": ["mean", "var", "std", "prod", "cumprod", "nanmean", "average", "linalg.norm"],
}
EXACT = [
    *["$X $O $K", "$K $O $X", "$X $C $K", "$K $C $X", "$A[$I]", "$A[$I]", "np.$U($X)", "np.$V($X, $K)"] * 3,
    *("-$X", "~$X", "abs($X)", "$X ** 2", "$X / 2", "$X @ $X", "$X.T", "$X.astype($T)", "$X.copy()", "$X.flatten()"),
    *("np.$W($X, $X)", "np.$W($X, $X)", "np.$R($X)", "np.$R($X, axis=$D)", "np.$R($X, axis=$D, keepdims=$B)"),
    *("$X.sum(axis=(0, -1))", "$X.cumsum($D)", "$X.reshape($S)", "np.reshape($X, $S, order='F')", "np.$J(($X, $X))"),
    *("np.concatenate([$X, $X], axis=$D)", "np.stack([$X, $X], $E)", "np.where($X, $K, $K)", "np.clip($X, $K, $K)"),
    *("$X.clip(max=$K)", "np.roll($X, $N, $D)", "np.repeat($X, $N, $D)", "np.tile($X, (2, $N))", "np.flip($X, $D)"),
    *("np.swapaxes($X, $E, $E)", "np.moveaxis($X, $E, $E)", "np.expand_dims($X, $E)", "np.squeeze($X, $E)"),
    *("np.broadcast_to($X, $S) * 1", "np.pad($X, $N)", "np.pad($X, (1, $N), 'edge')", "np.pad($X, $N, mode='wrap')"),
    *("np.zeros($S, $T)", "np.full($S, $K)", "np.full_like($X, $K)", "np.eye($N, k=$N, dtype=$T)", "np.tri(3, $N)"),
    *("np.arange($N, $N)", "np.arange($N, $N, $N)", "np.arange(0, $K, t)", "np.array([$K, $K])", "np.float32($K)"),
    *("np.array([[$K], [$K]], $T)", "np.int32($N)", "np.$V.reduce($X, $D)", "np.$V.accumulate($X, $E)"),
    *("np.$V.outer($X, $X)", "np.$V($X, $X, dtype=$T)", "np.argsort($X, $D, kind='stable')", "np.triu($X, $N)"),
    *("np.take($X, $K, $D)", "np.take_along_axis($X, $X, $D)", "np.diff($X, $N, $E)", "np.tensordot($X, $X, 1)"),
    *("np.einsum('ij,kj->ik', $X, $X)", "np.einsum('...i,...i', $X, $X)", "np.array_split($X, $N, $E)[-1]"),
    *("np.split($X, [1, $N])[1]", "np.meshgrid($X, $X)[$E]", "np.mgrid[0:$N, $N:3]", "$X[np.ix_([0, 1], [1])]"),
    *("np.select([$X > 0, $X < 1], [$K, $K], $K)", "np.unravel_index($X, (3, 4))", "np.convolve($X, $X, 'same')"),
    *("max($X, $K)", "min($X, $X)", "sum($A)", "len($X)", "float($X)", "int($X)", "bool($X)", "$X.item()"),
    *(
        "$X if $X else $X",
        "$X.flat[$N]",
        "np.searchsorted(np.sort($X), $X)",
        "np.searchsorted(np.sort($X), $K, 'right')",
        "np.histogram($X, $N)",
        "np.histogram($X, 3, weights=$X)[0]",
        "$A[$A > 0].sum()",
        "np.median($X, $D)",
        "round($X)",
        "[(i, item) for i, item in np.ndenumerate($X)][-1][1]",
        "sum(item for item in $X.flat)",
        "[row.sum() for row in $A]",
        "np.lib.stride_tricks.sliding_window_view($X, 2)",
    ),
    *("isinstance($X, np.ndarray)", "np.result_type($X, $K) == np.float64", "np.round($X, 1)", "$X.dtype.type($N)"),
]
CLOSE = [
    "np.$F($X)",
    "np.$F($X)",
    "np.$G($X, $K)",
    "np.$M($X)",
    "np.$M($X, axis=$D)",
    "$X / $K",
    "$X ** $K",
    "$K ** $X",
]
CLOSE += [
    "$X.std($D, ddof=1, keepdims=$B)",
    "np.linspace($K, $K, $N, endpoint=$B)",
    "np.average($X, weights=$X)",
    "$A[$A > 0].mean()",
]
STATEMENTS = [
    *["$A[$I] = $K", "$A[$I] $O= $K", "$X $O= $K"] * 3,
    *(
        "$X /= 2",
        "np.$V($X, $K, out=$A)",
        "np.$V($X, $X, out=$A, where=$X > 0)",
        "np.add.at($A, $X, $N)",
        "np.add.at($A, [0, 1, 0], $X)",
        "$A.fill($K)",
    ),
    *("np.copyto($A, $X)", "np.fill_diagonal($A, $K)", "$A.sort()", "np.sum($X, $E, out=$A)", "$A.flat[$N] = 1"),
    "for i in range(len($A)): $A[i] $O= $X[i - 1]",
    "for i, item in enumerate($A): $A[i - 1] = item",
    "for item in $A: $X = $X + item",
    "if np.any($X > 1): $X = $X * 2",
    "$A[$A > 0] = $A[$A > 0] * 2",
]


def make_array(rng):
    dtype, shape = np.dtype(rng.choice(DTYPES)), rng.choice(SHAPES)
    numbers = np.array([rng.randint(0 if dtype.kind in "ub" else -3, 3) for _ in range(int(np.prod(shape)))])
    scaled = numbers * rng.choice([1, 0.25]) + 1j * numbers[::-1] * (dtype.kind == "c")
    array = (
        (scaled if dtype.kind == "c" else scaled.real if dtype.kind == "f" else numbers).astype(dtype).reshape(shape)
    )
    return (
        array.flat[0]
        if array.size and rng.random() < 0.15
        else np.asfortranarray(array)
        if rng.random() < 0.1
        else array
    )


def fill(template, rng, values):
    def choose(found):
        if found[1] in "XA":
            wanted = np.ndarray if found[1] == "A" else np.ndarray | np.generic
            return rng.choice(
                [name for name, each in values.items() if isinstance(each, wanted) and name[0] == "x"] or ["x0"]
            )
        return fill(rng.choice(CHOICES[found[1]]), rng, values)

    return re.sub(r"\$([A-Z])", choose, template)


def run_plain(lines, arguments):
    """The variables that these lines leave."""
    scope = {"np": np, **copies(arguments)}
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error")
        exec("\n".join(lines), scope)
    return {name: each for name, each in scope.items() if re.fullmatch(r"[xy]\d+", name)}


def copies(arguments):
    return {name: each.copy("K") if isinstance(each, np.ndarray) else each for name, each in arguments.items()}


def is_tame(value):
    """Whether what is made of it is still exact, and converts to any dtype."""
    if not isinstance(value, np.ndarray | np.generic):
        return True
    if value.dtype.kind not in "fc":
        return value.dtype.kind in "biu" and value.size < 400
    return value.size < 400 and bool((abs(value) < 40).all() and (value * 16 == np.round(value * 16)).all())


def make_program(seed, length=6):
    """Source, and arguments for it. Its last statement may raise."""
    rng = random.Random(seed)
    arguments = {f"x{index}": make_array(rng) for index in range(4)} | {"n": rng.choice([2, 3]), "t": 0.25}
    lines, values = [], run_plain([], arguments)
    while len(lines) < length:
        kind = rng.choices([EXACT, CLOSE, STATEMENTS], [5, 1, 2])[0]
        target = "" if kind is STATEMENTS else f"{'x' if kind is EXACT else 'y'}{len(lines) + 4} = "
        line = target + fill(rng.choice(kind), rng, values)
        try:
            after = run_plain([*lines, line], arguments)
        except (ArithmeticError, IndexError, TypeError, ValueError):
            if rng.random() < 0.02:
                lines.append(line)
                break
        except (Warning, AttributeError, SyntaxError):
            continue
        else:
            if all(is_tame(each) for name, each in after.items() if name[0] == "x"):
                lines, values = [*lines, line], after
    parameters = ", ".join(
        f"{name}: {'np.ndarray' if name[0] == 'x' else type(each).__name__}" for name, each in arguments.items()
    )
    body = "\n    ".join([*lines, f"return {', '.join(values)}"])
    return f"import numpy as np\ndef f({parameters}):\n    {body}\n", arguments


def outcome(function, arguments):
    given = list(copies(arguments).values())
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="numpy|<string>")
            return function(*given), given
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        return error, given


def assert_same(got, want, ours=(), theirs=()):
    """Classes, dtypes, shapes and values, and which of the arguments each array shares its memory with."""
    if isinstance(want, Exception):
        assert type(got) is type(want), f"{got!r}, expected {want!r}"
    elif isinstance(want, tuple | list):
        assert isinstance(got, tuple if isinstance(want, tuple) else list), f"{got!r}, expected {want!r}"
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, ours, theirs)
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        assert type(got) is type(want), f"{got!r}, expected {want!r}"
        got, want = np.asarray(got), np.asarray(want)
        if want.dtype.kind in "fc":
            tolerance = np.finfo(want.dtype).eps * (8 if want.dtype == np.float16 else 200)
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
        for mine, other in zip(ours, theirs):
            assert np.shares_memory(got, mine) == np.shares_memory(want, other), (
                "a view in one, and a copy in the other"
            )
    else:
        assert (type(got), got) == (type(want), want)


def check_source(source, arguments, backends=BACKENDS):
    exec(source, scope := {})
    want, theirs = outcome(scope["f"], arguments)
    for backend in backends:
        got, ours = outcome(opscript.CompilationUnit(source, backend=backend).f, arguments)
        assert_same(got, want, ours, theirs)
        assert_same(ours, theirs)


def check(seed, backends=BACKENDS, length=6):
    source, arguments = make_program(seed, length)
    try:
        check_source(source, arguments, backends)
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}{arguments}")
        raise


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        check(seed)
