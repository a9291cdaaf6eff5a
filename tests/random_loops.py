"""Random loops over elements: dependent and independent, with indices that wrap, fail or come from the data."""

import random

import numpy as np

HEAD = """
import math
def f(a, b, v, picks, k: int):
    n, m = a.shape
    c, w, total = b * 0.5, v + 1.0, 0.0
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.mischief = self.random.choice([0, 0.05, 0.25])  # how often an index is other than plain
        self.targets = self.random.sample(["a", "b", "c", "c", "v", "w"], self.random.choice([1, 1, 2]))
        self.lines, self.indices, self.scalars = [], [], []

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def index(self, usual):
        i, other = self.indices[usual % len(self.indices)], self.pick(*self.indices)
        if not self.chance(self.mischief):
            return i if self.chance(0.8) else other
        simple = f"{i} - 1", f"{i} + 1", f"{i} + k", f"-{i}", f"n - 1 - {i}", f"{i} - {other}", "0", "k", f"2 * {i}"
        return self.pick(*simple, f"({i} + 1) % n", f"{i} // 2", f"min({i} + 1, n - 1)", f"int(picks[{i}])")

    def element(self, name):
        return f"{name}[{self.index(0)}]" if name in "vw" else f"{name}[{self.index(0)}, {self.index(1)}]"

    def number(self, depth=2):
        if depth == 0 or self.chance(0.2):
            readable = [name for name in "abcvw" if name not in self.targets or self.chance(0.3)]
            element = f"float({self.element(self.pick(*readable))})"
            return self.pick(element, element, element, f"0.5 * {self.pick(*self.indices)}", *self.scalars)
        x, y = self.number(depth - 1), self.number(depth - 1)
        if self.chance(0.15):
            return self.pick(f"math.sqrt({x} + 2.5)", f"{x} / round({y} * 40)", f"max({x}, {y})", f"abs({x})")
        return f"({x} {self.pick('+', '-', '*')} {y})"

    def condition(self):
        i, j = self.pick(*self.indices), self.pick(*self.indices)
        return self.pick(f"{i} > 0", f"{i} != {j}", f"{i} + 1 < n", f"{self.number(0)} > 0.5", f"0 < {i} < n - 1")

    def statement(self, depth):
        kind = self.pick("store", "store", "update", "update", "scalar", "if", "loop", "loop", "sum", "other")
        if kind == "store":
            self.emit(depth, f"{self.element(self.pick(*self.targets))} = {self.number()}")
        elif kind == "scalar" and self.scalars:
            self.emit(depth, f"{self.pick(*self.scalars)} {self.pick('=', '+=', '*=')} {self.number(1)}")
        elif kind == "if" and depth < 5:
            self.emit(depth, f"if {self.condition()}:")
            self.emit(depth + 1, self.pick("continue", "break")) if self.chance(0.3) else self.block(depth + 1)
            if self.chance(0.4):
                self.emit(depth, "else:")
                self.block(depth + 1)
        elif kind == "loop" and len(self.indices) < 3:
            self.loop(depth)
        elif kind == "sum" and len(self.indices) < 3:
            self.accumulation(depth)
        elif kind == "other":
            self.emit(depth, self.unusual())
        else:
            self.emit(depth, f"{self.element(self.pick(*self.targets))} {self.pick('+=', '-=')} {self.number(1)}")

    def unusual(self):
        row, other, target = self.index(0), self.index(0), self.pick(*(t for t in (*self.targets, "c") if t in "abc"))
        return self.pick(
            f"{target}[{row}] = a[{other}] * {self.number(0)} + b[{row}]",
            f"{target}[{row}, 1:] -= (b[{other}, :-1] * 2).clamp(max=0.5)",
            f"{target}[{row}] = a[{other}] - a[{other}].amax()",
            f"{target}[:, {row}] += b[:, {other}]",
            f"total += {self.number(1)}",
        )

    def accumulation(self, depth):
        name, kind = f"s{len(self.lines)}", self.pick("float", "float", "tensor", "while")
        self.emit(depth, f"{name} = " + (f"{self.element('b')} * 1" if kind == "tensor" else self.pick("0.0", "0.25")))
        if kind == "while":
            self.emit(depth, f"while {name} < 3.0:")
            self.emit(depth + 1, f"{name} += min(1.0, abs({self.number(0)})) + 0.25")
        else:
            terms = (
                (lambda: f"{name} + {self.element('a')}") if kind == "tensor" else lambda: f"{name} + {self.number()}"
            )
            self.loop(depth, lambda inner: self.emit(inner, f"{name} = {terms()}"))
        self.emit(depth, f"{self.element(self.pick(*self.targets))} = {name}")
        if kind != "tensor":
            self.scalars.append(name)

    def block(self, depth):
        scalars = list(self.scalars)
        for _ in range(self.pick(1, 1, 2, 3)):
            self.statement(depth)
        self.scalars = scalars

    def loop(self, depth, innermost=None):
        name, outer = f"i{len(self.lines)}", self.pick(*self.indices or ["k"])
        unusual = "1, n - 1", "n - 1, -1, -1", "0, n, 2", outer, f"{outer} + 1, n", "k, n", "m", "3"
        self.emit(depth, f"for {name} in range({self.pick(*unusual) if self.chance(0.35) else 'n'}):")
        self.indices.append(name)
        if innermost is None:
            self.block(depth + 1)
        elif len(self.indices) < 3 and self.chance(0.3):
            self.loop(depth + 1, innermost)
        else:
            if self.chance(0.25):
                self.emit(depth + 1, f"if {self.condition()}:")
                self.emit(depth + 2, self.pick("break", "continue"))
            innermost(depth + 1)
        self.indices.pop()


def program(seed):
    writer = Writer(seed)
    writer.loop(1)
    return HEAD + "\n".join(writer.lines) + "\n    return c, w, total\n"


def calls(seed):
    """The second has other sizes, and the last passes one matrix twice."""
    rng = np.random.default_rng(seed)
    for n, m, k in ((9, 9, 1), (10, 11, int(rng.integers(-2, 3)))):
        a, b, v = rng.standard_normal((n, m)), rng.standard_normal((n, m)), rng.standard_normal(m)
        yield a, b, v, rng.integers(-n, n + 1, m), k
    yield a, a, v, rng.integers(0, n, m), 1
