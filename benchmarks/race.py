"""Time workloads on opscript and its peers, each engine in a process of its own, and print a Markdown table.

Every result is checked against eager torch first. A peer that cannot run a workload, or gets it wrong, is left
out of that row. Needs torch, jax, onnxruntime and numba; --chart needs matplotlib.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import timeit
import warnings

import numpy as np
import torch
from engines import PEERS, prepare, to_numpy


def check(got, want):
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            check(*pair)
    else:
        np.testing.assert_allclose(got, want, rtol=4e-4, atol=1e-4, strict=True)


def measure(engine, workloads):
    """Microseconds a call: the best of nine runs of about 20 ms."""
    if engine == "opscript":
        torch.set_num_threads(1)  # torch only checks the results here: keep its threads from spinning
    times = {}
    for group, function, make_arguments in workloads:
        torch.manual_seed(0)
        arguments = make_arguments()
        want = to_numpy(function(*arguments))
        try:
            call, arguments = prepare(engine, group, function, arguments)
            check(to_numpy(call(*arguments)), want)
        except Exception:
            if engine == "opscript":
                raise
            continue
        timer = timeit.Timer("call(*arguments)", globals={"call": call, "arguments": arguments})
        timer.timeit(5)
        number = max(1, int(0.06 / timer.timeit(3)))
        times[function.__name__] = min(timer.repeat(9, number)) / number * 1e6
    return times


def race(engines, rounds):
    best = {engine: {} for engine in engines}
    for engine in engines * rounds:
        said = subprocess.check_output([sys.executable, *sys.argv, "--worker", engine], text=True)
        for name, time in json.loads(said.splitlines()[-1]).items():
            best[engine][name] = min(time, best[engine].get(name, math.inf))
    return best


def speed_ups(best, name):
    """Over TorchScript, and over the fastest peer."""
    peers = [times[name] for engine, times in best.items() if engine != "opscript" and name in times]
    return best["torchscript"][name] / best["opscript"][name], min(peers) / best["opscript"][name]


def print_table(best, workloads):
    print(f"| group | workload | {' | '.join(best)} | x TorchScript | x fastest peer |")
    print("| --- | --- |" + " ---: |" * (len(best) + 2))
    groups = {}
    for group, function, _ in workloads:
        name = function.__name__
        cells = [f"{t[name]:,.{2 if t[name] < 10 else 0}f}" if name in t else "" for t in best.values()]
        print(f"| {group} | `{name}` | {' | '.join(cells)} | " + "{:.1f} | {:.2f} |".format(*speed_ups(best, name)))
        groups.setdefault(group, []).append(speed_ups(best, name))
    print("\n| group | x TorchScript | x fastest peer |\n| --- | ---: | ---: |")
    for group, pairs in {**groups, "all": sum(groups.values(), [])}.items():
        print("| {} | {:.1f} | {:.2f} |".format(group, *map(statistics.geometric_mean, zip(*pairs))))


def draw_chart(best, workloads, path):
    import matplotlib.pyplot as plt

    names = [function.__name__ for _, function, _ in workloads][::-1]
    figure, axes = plt.subplots(figsize=(7, 0.2 * len(names) + 1), layout="constrained")
    ratios = [speed_ups(best, name)[1] for name in names]
    bars = axes.barh(
        names, [ratio - 1 for ratio in ratios], left=1, color=["#2a6f97" if r >= 1 else "#c44536" for r in ratios]
    )
    axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set(xscale="log", xlabel="opscript's speed over the fastest peer on each workload", ylim=(-1, len(names)))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="*", default=["core", "varied", "assorted", "held_out"], help="modules in workloads/"
    )
    parser.add_argument("--only", nargs="*", help="workload or group names")
    parser.add_argument("--peers", nargs="*", default=PEERS[1:], choices=PEERS[1:], help="besides TorchScript")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--chart", help="a picture to write")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    workloads = [each for name in options.sets for each in importlib.import_module(f"workloads.{name}").WORKLOADS]
    workloads = [w for w in workloads if not options.only or {w[0], w[1].__name__} & set(options.only)]
    if options.worker:
        print(json.dumps(measure(options.worker, workloads)))
        return
    best = race(["opscript", "torchscript", *options.peers], options.rounds)
    print_table(best, workloads)
    if options.chart:
        draw_chart(best, workloads, options.chart)


if __name__ == "__main__":
    main()
