"""Time loops over elements on opscript and numba, and print a Markdown table. Needs numba.

opscript is timed twice: compiled for the sizes of the call, and after other sizes have made them variables.
"""

import argparse
import statistics
import timeit

import numba
import numpy as np
from workloads.element_loops import WORKLOADS

import opscript


def microseconds(function, arguments):
    timer = timeit.Timer(lambda: function(*arguments))
    number = max(1, int(0.004 / timer.timeit(2)))
    return min(timer.repeat(15, number)) / number * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", help="workload names")
    names = parser.parse_args().only
    print("| workload | numba | fixed sizes | any sizes | x numba | x numba, any sizes |\n| --- |" + " ---: |" * 5)
    ratios = []
    for function, make_arguments in (each for each in WORKLOADS if not names or each[0].__name__ in names):
        arguments, peer = make_arguments(100), numba.njit(function)
        fixed, general = opscript.script(function), opscript.script(function)
        general(*make_arguments(60))
        for each in (fixed, general):
            np.testing.assert_allclose(each(*arguments), peer(*arguments), rtol=1e-9, atol=1e-12)
        times = [microseconds(each, arguments) for each in (peer, fixed, general)]
        ratios.append([times[0] / each for each in times[1:]])
        cells = [*(f"{each:,.0f}" for each in times), *(f"{each:.2f}" for each in ratios[-1])]
        print(f"| `{function.__name__}` | {' | '.join(cells)} |", flush=True)
    print("| all | | | | {:.2f} | {:.2f} |".format(*map(statistics.geometric_mean, zip(*ratios))))


if __name__ == "__main__":
    main()
