"""What each composite's second body, in NumPy, saves on small arrays. Under a third on every call is too little."""

import functools
import runpy
import time
import timeit
from pathlib import Path

TABLE = runpy.run_path(str(Path(__file__).parents[1] / "tests/fast_bodies.py"))


def microseconds(function, values):
    timer = timeit.Timer(functools.partial(function, *values), timer=time.process_time)
    return min(timer.repeat(5, 100)) * 1e4


def main():
    rows = []
    for name, arguments in TABLE["CASES"]:
        values = TABLE["operands"](arguments)
        operator, *bodies = TABLE["bodies"](name, values)
        fast, plain = (microseconds(body, values) for body in bodies)
        rows.append((plain / fast, f"{operator.full_name:36}{fast:8.1f} µs{plain:8.1f} µs"))
    print(f"{'':36}{'fast':>11}{'plain':>11}")
    for ratio, line in sorted(rows):
        print(f"{line}{ratio:7.1f}x")


if __name__ == "__main__":
    main()
