"""Map a scripted function, with an operator of our own and a named result, over a dask.array in other processes."""

import dask.array
import numpy as np
from distributed import Client, LocalCluster

import opscript
from opscript import Tensor

LOOPBACK = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # the scheduler serves HTTP even with no dashboard


@opscript.op("stats::quartiles(Tensor x, int dim) -> (Tensor lower, Tensor upper)")
def quartiles(x, dim):
    return tuple(np.quantile(x, [0.25, 0.75], axis=dim, keepdims=True))


@opscript.script
def worst_outlier(x: Tensor):
    """For each row, how many interquartile ranges its farthest value lies from the middle, and where."""
    q = quartiles(x, dim=1)
    return ((x - (q.lower + q.upper) / 2).abs() / (q.upper - q.lower)).max(dim=1)


def main():
    rows = dask.array.random.default_rng(0).standard_normal((4000, 256), chunks=(500, 256))
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=LOOPBACK
    )
    with cluster, Client(cluster):
        # The function travels to the workers with its operator, and the results come back with their names.
        blocks = dask.compute(*map(dask.delayed(worst_outlier), rows.to_delayed().flat))
        scores = rows.map_blocks(lambda block: worst_outlier(block).values, drop_axis=1, meta=np.empty(0))
        mean = scores.mean().compute()
    here = worst_outlier(rows.compute())
    np.testing.assert_array_equal(np.concatenate([block.indices for block in blocks]), here.indices)
    np.testing.assert_allclose(mean, here.values.mean())
    print(f"{len(blocks)} blocks, mean score {mean:.2f}")


if __name__ == "__main__":
    main()
