"""Seeded random programs, on which the backends must agree with the interpreter.

    python tests/random_programs.py --seeds 2000 [--start 0] [--backends python native cuda]

`cuda` is the native backend with the tensors on a GPU (see on_gpu.py).
A disagreement is printed with the fewest statements that still show it.
"""

import argparse
import itertools
import random
import sys
import warnings

import numpy as np
import on_gpu

import opscript
from opscript.jit.runtime.native.versions import NativeFault

DTYPES = ("float32", "float32", "float64", "int64", "int32", "uint8")
LAYOUTS = (
    lambda base, n: base[:n, :n].copy(),
    lambda base, n: np.asfortranarray(base[:n, :n]),
    lambda base, n: base[:n, :n],  # from here on, arguments of one dtype overlap
    lambda base, n: base[1 : n + 1, :n].T,
    lambda base, n: base[::2, ::2],
    lambda base, n: base[:n, :n][::-1],
)

# Each kind of expression: square matrices, vectors, rank-0 tensors, ints, bools and pairs of vectors. Values stay
# whole numbers or halves, and small, so that the order of a sum cannot show and results can be compared exactly.
VARIABLES = {"M": ["a", "b", "m"], "V": ["v", "w"], "S": ["s"], "I": ["k", "j"], "B": ["flag"], "P": ["pair"]}
CONSTANTS = {"I": ["0", "1", "2", "-1", "3"], "D": ["0", "1", "-1"], "N": ["1", "2", "-3", "0.5"], "O": ["+", "-", "*"]}
RULES = {
    "M": [
        *("({M} {O} {M})", "({M} {O} {V})", "({V}[:, None] {O} {M})", "({M} {O} {N})", "({S} {O} {M})", "(-{M})"),
        *("{M}.t()", "{M}[:]", "{M}.clone()", "{M}.contiguous()", "{M}.flip({D})", "{V}.expand(n, n)"),
        "{M}.abs()",
        *("torch.where({M} > {V}, {M}, {M})", "torch.maximum({M}, {M})", "{M}.cumsum({D})"),
        *("{M}.float()", "{M}.relu()"),
        *("({M}.float() @ {M}.float())", "{M}.reshape(-1).view(n, n)", "torch.cat([{M}[:1], {M}[1:]])"),
        "({M} // 2)",
        *("({M} if {B} else {M})", "{M}.double()", "({M} - {M}.amax({D}, keepdim=True))", "torch.stack([{V}] * n)"),
    ],
    "V": [
        *("{M}[{I} % n]", "{M}[:, {I} % n]", "{M}.sum({D})", "{M}.amin({D})", "{M}.diagonal()", "({V} {O} {V})"),
        *("{P}[0]", "{P}[1]", "{M}.max({D}).values", "{M}.min({D}).indices", "{M}.argmax({D})", "({V} {O} {I})"),
        *("{M}.unbind({D})[0]", "torch.arange(n)", "{V}[{M}.argmin({D})]", "({V} > {N}).long()", "{M}[{I}]"),
    ],
    "S": ["{M}.sum()", "{V}.max()", "{M}[{I} % n, -1]", "({S} {O} {S})", "{M}[1:, ::2].sum()", "({M} > 0).sum()"],
    "I": ["({I} {O} {I})", "({I} // {I})", "({I} % 5)", "int({S})", "{M}.size({D})", "min({I}, {I})", "abs({I})"],
    "B": ["({I} < {I})", "bool({S} > {N})", "({B} and {B})", "({B} or {B})", "(not {B})", "({I} % 2 == 0)"],
    "P": ["({V}, {V})", "{M}.max({D})", "{P}[::-1]", "({P} if {B} else {P})", "torch.aminmax({M}, dim={D})"],
}  # fmt: skip
STATEMENTS = [
    *("{m} = {M}.clamp(min=0, max=9)", "{m} = {M} % 7", "{m} = {m}.t()", "{v} = {V} % 5", "{v} = {m}[{I} % n]"),
    "s = {S} % 9",
    *("{i} = {I} % 11", "flag = {B}", "pair = ({v}, {v})", "pair = {m}.max({D})", "{v}, {v} = pair", "a, b = b, a"),
    *("{m}.add_(1)", "{v}.neg_()", "{m}[{I} % n] = {V} % 4", "{m}[:, -1] = {I} % 3", "{m}[1:].clamp_(max=3)"),
    *("{m}.copy_({M} % 6)", "{v}[{I} % n] += 1", "{m}[{m} > 4] = 2", "{m} -= ({M} > 1).long()", "seen.append({V})"),
    *("seen.append({m}[0])", "{m}.t()[0].zero_()"),
]  # fmt: skip
RESULT = "return a, b, m, v, w, s, k, j, flag, pair, seen"
HEADER = ["n = a.size(0)", "m, v, w, s = a + b, a[0], b.sum(0), a.sum()", "j, pair, seen = 1, (v, w), [w]"]


class Writer(dict):
    """Fills in a template: `{M}` is any matrix, and `{m}` a variable that holds one."""

    def __init__(self, seed):
        self.random, self.depth = random.Random(seed), 0

    def __missing__(self, kind):
        leaves = VARIABLES.get(kind.upper(), []) + CONSTANTS.get(kind, [])
        if kind not in RULES or self.random.random() < 0.25 + 0.3 * self.depth:
            return self.random.choice(leaves)
        self.depth += 1
        text = self.random.choice(RULES[kind]).format_map(self)
        self.depth -= 1
        return text

    def block(self, length, level=0, in_loop=False):
        """A list of statements. One with a body is a pair of its first line and that body."""
        statements = []
        for _ in range(length):
            kind, size = self.random.random() + level / 8, self.random.randint(1, 3)
            if kind < 0.14:
                statements.append(("if {B}:".format_map(self), self.block(size, level + 1, in_loop)))
            elif kind < 0.28:
                loops = ["for j in range({I} % 4):", "for {v} in {m}:", "for j, {v} in enumerate(pair):"]
                statements.append((self.random.choice(loops).format_map(self), self.block(size, level + 1, True)))
            elif kind < 0.34:
                statements.append(
                    ("if {B}:".format_map(self), [self.random.choice(["break", "continue"]) if in_loop else RESULT])
                )
            else:
                statements.append(self.random.choice(STATEMENTS).format_map(self))
        if in_loop and self.random.random() < 0.2:
            statements.append(("if {B}:".format_map(self), [self.random.choice(["break", RESULT])]))
        return statements


def render(statements, indent="    "):
    lines = (
        f"{indent}{s}\n" if isinstance(s, str) else f"{indent}{s[0]}\n{render(s[1], indent + '    ')}"
        for s in statements
    )
    return "".join(lines) or f"{indent}pass\n"


def source(statements):
    return f"def f(a, b, k: int, flag: bool):\n{render([*HEADER, *statements, RESULT])}"


def arguments(seed):
    """The arguments, and the arrays whose memory they may share."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    n, first = choose.choice([1, 2, 3, 5, 9, 17]), choose.choice(DTYPES)
    dtypes = [first, choose.choice([first, first, *DTYPES])]
    bases = {dtype: numbers.integers(-4, 8, (2 * n, 2 * n)).astype(dtype) for dtype in dtypes}
    tensors = [choose.choice(LAYOUTS)(bases[dtype], n) for dtype in dtypes]
    return [*tensors, choose.randint(-2, 5), choose.random() < 0.5], list(bases.values())


def plain(value):
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist()
    return (getattr(value, "_fields", None), list(map(plain, value))) if isinstance(value, list | tuple) else value


def arrays(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in arrays(item)]
    return [value] if isinstance(value, np.ndarray) else []


def outcome(function, seed, is_on_gpu=False):
    given, bases = arguments(seed)
    if is_on_gpu:
        given, bases = on_gpu.wrap(on_gpu.moved([given, bases], "cuda:0"))
    try:
        result = function(*given)
    except Exception as error:
        result = type(error).__name__
    if is_on_gpu:
        result, given, bases = on_gpu.moved([result, given, bases], "cpu")
    pairs = itertools.combinations(enumerate(arrays([result, bases])[-40:]), 2)
    return {
        "the result": plain(result),
        "the arguments afterwards": plain([given, bases]),
        "shared memory": [(i, j) for (i, one), (j, other) in pairs if np.shares_memory(one, other)],
    }


def disagreement(statements, seed, backends):
    reference = opscript.CompilationUnit(source(statements), backend="interpreter").f
    for backend in backends:
        function = opscript.script(reference, backend="native" if backend == "cuda" else backend)
        for inputs in (2 * seed, 2 * seed + 1):
            want, got = outcome(reference, inputs), outcome(function, inputs, backend == "cuda")
            for part in want:
                if got[part] != want[part]:
                    return (
                        f"{backend}, arguments({inputs}), {part}:\n  got  {got[part]}"[:600]
                        + f"\n  want {want[part]}"[:600]
                    )
    return None


def simpler(statements):
    for index, statement in enumerate(statements):
        yield statements[:index] + statements[index + 1 :]
        for body in () if isinstance(statement, str) else simpler(statement[1]):
            yield [*statements[:index], (statement[0], body), *statements[index + 1 :]]


def check(seed, backends=("python", "native")):
    """None if the backends agree on this seed's program, and otherwise a report."""
    statements = Writer(seed).block(3 + seed % 6)
    if disagreement(statements, seed, backends) is None:
        return None
    while (smaller := next((s for s in simpler(statements) if disagreement(s, seed, backends)), None)) is not None:
        statements = smaller
    return f"seed {seed}\n{source(statements)}{disagreement(statements, seed, backends)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["python", "native"])
    options = parser.parse_args()
    warnings.simplefilter("error", NativeFault)  # then a fault of the compiler is a disagreement too
    failures = 0
    for seed in range(options.start, options.start + options.seeds):
        if report := check(seed, options.backends):
            failures += 1
            print(report, end="\n\n", flush=True)
    print(f"{failures} disagreements in {options.seeds} programs")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
