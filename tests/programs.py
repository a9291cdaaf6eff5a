"""Seeded random programs that are full of control flow, to hold a pass or a backend against plain Python."""

import random


class Programs:
    """Functions `f(a: int, b: int)` over the variables a, b and c. `step` writes the plain statements."""

    result = "a, b, c"
    start = ["c = 1"]

    def __init__(self, seed, handlers=False):
        self.rng, self.handlers, self.loops = random.Random(seed), handlers, 0

    def name(self):
        return self.rng.choice("abc")

    def test(self):
        plain = [f"{self.name()} % {self.rng.randint(2, 3)} == {self.rng.randint(0, 1)}" for _ in range(2)]
        return self.rng.choice([plain[0], plain[0], " and ".join(plain), f"not ({' or '.join(plain)})"])

    def step(self):
        x, y, z = self.rng.sample("abc", 3)
        return self.rng.choice(
            [f"{x} = ({y} + {x} * 3 + 1) % 101", f"{x}, {y} = {y}, {x}", f"{x} = {y}", f"{x} += 1"]
            + [f"{x} = {y} if {self.test()} else {z} - 2", f"{x} = min({y} + 1, {z} * 2, {x} + 5)"]
            + [f"{x} = 50 // ({y} % 3)"] * self.handlers
        )

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth, in_loop)]
        if self.rng.random() < 0.35:
            lines.append(self.rng.choice([f"return {self.result}", *["break", "continue"] * 2 * in_loop]))
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        kinds = ["step"] * 3 + ["if", "if else", "for", "while", *["except", "finally"] * self.handlers] * (depth > 0)
        kind = self.rng.choice(kinds)
        if kind == "step":
            return [self.step()]
        if kind in ("for", "while"):
            self.loops += 1
            i = f"i{self.loops}"
            header = [f"for {i} in range({self.name()} % 4):", f"    {self.name()} += {i}"]
            if kind == "while":
                header = [f"{i} = 0", f"while {i} < {self.name()} % 4:", f"    {i} += 1"]
            ending = ["else:", *self.block(0, in_loop)] if self.rng.random() < 0.2 else []
            return [*header, *self.block(depth - 1, True), *ending]
        headers = {"except": ["try:", "except ZeroDivisionError:"], "finally": ["try:", "finally:"]}
        chosen = headers.get(kind) or [f"if {self.test()}:", "else:"][: len(kind.split())]
        return [line for header in chosen for line in (header, *self.block(depth - 1, in_loop))]

    def source(self, parameters="a: int, b: int"):
        body = [*self.start, *(line for _ in range(3) for line in self.statement(3, False)), f"return {self.result}"]
        return "\n    ".join([f"def f({parameters}):", *body])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ZeroDivisionError:
        return ZeroDivisionError
