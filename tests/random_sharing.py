"""Seeded programs in which lists and tensors have several names, and are written to, in loops and branches."""

from random import Random

import numpy as np

HEADER = "def f(x, given: list[Tensor], n: int, m: int):"
START = "a, b, c = [x * 2, x + 1], [torch.ones(3, 3), x + 2], [x * 5, x + 3]; t, u, kept = x * 7, x * 4, [x * 6]"


class Writer:
    """Each program leaves out some kinds of statement, so that many stay native."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.writes, self.shares, self.indexes, self.has_given = (random.random() < p for p in (0.4, 0.6, 0.4, 0.15))

    def name(self):
        return self.random.choice(["a", "b", "c"] + ["given"] * self.has_given)

    def place(self, depth):
        index = "i % 2" if depth and self.indexes and self.random.random() < 0.4 else self.random.randrange(2)
        return self.random.choice([f"{self.name()}[{index}]"] * 2 + ["t", "u"])

    def tensor(self, depth):
        one, other = self.place(depth), self.place(depth)
        fresh = [f"({one} + {other}) % 13", f"({one}.T + 1) % 11", f"{one}.flip(0)", f"torch.cat([{one}[1:], x[:1]])"]
        shared = [one, one, "x", f"{one}.T", f"{one}.reshape(9).view(3, 3)", f"{one}.contiguous()", "torch.zeros(3, 3)"]
        return self.random.choice(fresh * 2 + shared * self.shares)

    def simple(self, depth):
        one, other, place, tensor = self.name(), self.name(), self.place(depth), self.tensor(depth)
        found = [f"{place} = {tensor}"] * 5 + [f"{one} = [{tensor}, {self.tensor(depth)}]"] * 2
        found += [f"{one} = {other}", f"{one}, {other} = {other}, {one}", f"{one} = list({other})"]
        found += [f"kept.append({tensor})", f"t = u = {tensor}" if self.shares else f"t, u = u, {tensor}"]
        if self.writes:
            found += [f"{place} += 1", f"{place}[0] = ({tensor})[1] * 2", f"{place}.reshape(9)[1] += 3", "x[0] += 1"]
        if depth:
            found += [f"if {place}.sum() % 5 == 0: break", f"if {place}.sum() % 3 == 0: continue"]
        return self.random.choice(found)

    def statement(self, depth):
        if depth > 1 or self.random.random() < (0.85 if depth else 0.5):
            return [self.simple(depth)]
        body = [line for _ in range(self.random.randint(1, 4)) for line in self.statement(depth + 1)]
        headers = ["for i in range(n):"] * 2 + ["for i in range(m):"] + ["if t.sum() % 2 == 0:"] * depth
        return [self.random.choice(headers), *(f"    {line}" for line in body)]

    def result(self):
        whole = [self.name(), self.place(0), "kept"]
        return self.random.choice([*whole, *[f"{self.place(0)} * 3 + {self.place(0)}"] * 4, "torch.stack(kept)"])


def program(seed):
    writer = Writer(seed)
    lines = [line for _ in range(3) for line in writer.statement(0)]
    results = ", ".join(writer.result() for _ in range(writer.random.randint(1, 3)))
    return "\n    ".join([HEADER, START, *lines, f"return {results}"])


def calls():
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    return [(x, [x + 4, x * 3], n, m) for n, m in ((5, 3), (2, 0), (0, 1))]
