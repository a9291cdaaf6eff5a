"""Loops over the elements of arrays, as people write them for numba. Each maker of arguments takes a scale."""

import math

import numpy as np


def rms_norm(x, weight):
    out = np.empty_like(x)
    for i in range(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        scale = 1.0 / math.sqrt(total / x.shape[1] + 1e-6)
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * scale * weight[j]
    return out


def triple_loop(a, b):
    out = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                out[i, j] += a[i, k] * b[k, j]
    return out


def distances(points):
    count, rank = points.shape
    out = np.empty((count, count))
    for i in range(count):
        for j in range(count):
            total = 0.0
            for k in range(rank):
                total += (points[i, k] - points[j, k]) ** 2
            out[i, j] = np.sqrt(total)
    return out


def nearest_centre(points, centres):
    labels = np.empty(len(points), np.int64)
    for i in range(len(points)):
        best, label = np.inf, -1
        for c in range(len(centres)):
            distance = 0.0
            for k in range(points.shape[1]):
                distance += (points[i, k] - centres[c, k]) ** 2
            if distance < best:
                best, label = distance, c
        labels[i] = label
    return labels


def heat(grid, steps):
    now, after = grid.copy(), grid.copy()
    for _ in range(steps):
        for i in range(1, grid.shape[0] - 1):
            for j in range(1, grid.shape[1] - 1):
                after[i, j] = 0.25 * (now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1])
        now, after = after, now
    return now


def edge_filter(image, window):
    out, reach = np.zeros_like(image), len(window) // 2
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            total = 0.0
            for u in range(len(window)):
                for v in range(len(window)):
                    y, x = i + u - reach, j + v - reach
                    if 0 <= y < image.shape[0] and 0 <= x < image.shape[1]:
                        total += image[y, x] * window[u, v]
            out[i, j] = total
    return out


def mandelbrot(size, limit):
    out = np.zeros((size, size), np.int64)
    for i in range(size):
        for j in range(size):
            c, z, count = complex(-2.0 + 3.0 * j / size, -1.5 + 3.0 * i / size), 0j, 0
            while abs(z) <= 2.0 and count < limit:
                z, count = z * z + c, count + 1
            out[i, j] = count
    return out


def forces(position, mass):
    out = np.zeros_like(position)
    for i in range(len(mass)):
        for j in range(len(mass)):
            if i != j:
                dx, dy = position[j, 0] - position[i, 0], position[j, 1] - position[i, 1]
                pull = mass[j] / (dx * dx + dy * dy) ** 1.5
                out[i, 0] += pull * dx
                out[i, 1] += pull * dy
    return out


def bell_curve(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = math.exp(-0.5 * x[i] * x[i]) / math.sqrt(2.0 * math.pi)
    return out


def histogram(x, bins):
    counts = np.zeros(bins, np.int64)
    for value in x:
        at = int((value + 4.0) / 8.0 * bins)
        if 0 <= at < bins:
            counts[at] += 1
    return counts


def common_subsequence(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    for i in range(len(a)):
        for j in range(len(b)):
            table[i + 1, j + 1] = table[i, j] + 1 if a[i] == b[j] else max(table[i, j + 1], table[i + 1, j])
    return table[-1, -1]


def knapsack(weights, values, room):
    best = np.zeros(room + 1)
    for item in range(len(weights)):
        for used in range(room, weights[item] - 1, -1):
            best[used] = max(best[used], best[used - weights[item]] + values[item])
    return best[room]


def insertion_sort(unsorted):
    x = unsorted.copy()
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x


def count_above(x, level):
    count = 0
    for value in x:
        if value > level:
            count += 1
    return count


def moving_average(x, weight):
    out, level = np.empty_like(x), 0.0
    for i in range(len(x)):
        level = weight * x[i] + (1.0 - weight) * level
        out[i] = level
    return out


def sieve(limit):
    is_prime = np.ones(limit, np.bool_)
    for i in range(2, limit):
        if is_prime[i]:
            for multiple in range(i * i, limit, i):
                is_prime[multiple] = False
    return is_prime


def centre_rows(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        row = x[i] - x[i].mean()
        out[i] = row / np.sum(row * row)
    return out


rng = np.random.default_rng(0)
r, whole = rng.standard_normal, rng.integers
WORKLOADS = [
    (rms_norm, lambda n: (r((2 * n, 5 * n)), r(5 * n))),
    (triple_loop, lambda n: (r((n, n + 20)), r((n + 20, n + 10)))),
    (distances, lambda n: (r((3 * n, n // 5)),)),
    (nearest_centre, lambda n: (r((20 * n, n // 8)), r((n // 5, n // 8)))),
    (heat, lambda n: (r((2 * n, 2 * n)), 10)),
    (edge_filter, lambda n: (r((n, 2 * n)), r((n // 20, n // 20)))),
    (mandelbrot, lambda n: (n, 100)),
    (forces, lambda n: (r((3 * n, 2)), r(3 * n))),
    (bell_curve, lambda n: (r(500 * n),)),
    (histogram, lambda n: (r(1000 * n), 50)),
    (common_subsequence, lambda n: (whole(0, 4, 3 * n), whole(0, 4, 2 * n))),
    (knapsack, lambda n: (whole(1, 50, n), r(n) ** 2, 10 * n)),
    (insertion_sort, lambda n: (r(6 * n),)),
    (count_above, lambda n: (r(1000 * n), 0.5)),
    (moving_average, lambda n: (r(500 * n), 0.1)),
    (sieve, lambda n: (1000 * n,)),
    (centre_rows, lambda n: (r((20 * n, n // 5)),)),
]
