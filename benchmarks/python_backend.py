"""Generated Python against the plain function, on code that has no tensors. Below 1.00 the generated code is faster."""

import functools
import math
import time
import timeit

import opscript


def comprehensions(n: int) -> int:
    grid = [[i * j for j in range(n) if j % 3] for i in range(n)]
    return len([item for row in grid for item in row if item & 1])


def generator_expressions(n: int) -> int:
    return sum(i * i for i in range(n) if i % 2) + max(abs(i - 5) for i in range(n))


def word_counts(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for word in text.lower().split():
        if word.isalpha() and len(word) > 2:
            counts[word] = counts.get(word, 0) + 1
    return {word: count for word, count in counts.items() if count > 1}


def report(n: int) -> str:
    text = ""
    for i in range(n):
        text += f"{i:>4}: {i / 7:.2f} {str(i)[::-1]!r}\n"
    return text


def insertion_sort(n: int) -> list[int]:
    items = [i * 7919 % 101 for i in range(n)]
    for i in range(1, len(items)):
        j = i
        while j > 0 and items[j - 1] > items[j]:
            items[j - 1], items[j] = items[j], items[j - 1]
            j -= 1
    return items


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        new = [i]
        for j, y in enumerate(b):
            new.append(min(row[j] + (x != y), row[j + 1] + 1, new[-1] + 1))
        row = new
    return row[-1]


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def by_key(n: int) -> list[tuple[int, float]]:
    return sorted([(i, math.sin(i)) for i in range(n)], key=lambda pair: -pair[1])


def handlers(n: int) -> int:
    table, total = {i: i for i in range(n) if i % 10}, 0
    for i in range(n):
        try:
            total += table[i]
        except KeyError:
            total -= 1
    return total


class Point:
    def __init__(self, x: float, y: float) -> None:
        self.x = x
        self.y = y

    def moved(self, step: float) -> "Point":
        return Point(self.x + step, self.y - step)


def objects(n: int) -> float:
    point = Point(0.0, 0.0)
    for _ in range(n):
        point = point.moved(0.5)
    return point.x


CASES = [
    (comprehensions, 60),
    (generator_expressions, 2000),
    (word_counts, "The quick brown fox jumps over the lazy dog 42 " * 200),
    (report, 300),
    (insertion_sort, 100),
    (edit_distance, "intention" * 4, "execution" * 4),
    (fibonacci, 16),
    (by_key, 1000),
    (handlers, 2000),
    (objects, 1000),
]


def main() -> None:
    for function, *arguments in CASES:
        scripted = opscript.script(function, backend="python")
        assert scripted(*arguments) == function(*arguments)
        timers = [timeit.Timer(functools.partial(f, *arguments), timer=time.process_time) for f in (function, scripted)]
        plain, ours = map(min, zip(*([timer.timeit(3) / 3 for timer in timers] for _ in range(25))))
        print(f"{function.__name__:24}{plain * 1e6:8.0f} µs plain {ours / plain:6.2f}")


if __name__ == "__main__":
    main()
