"""What the code around models does: post-processing, decoding and bookkeeping."""

import heapq
import itertools
import math
from collections import OrderedDict
from typing import NamedTuple, TypedDict

import opscript as torch
from language_cases import M, V, case, tensor
from opscript import Tensor

BOXES = tensor([[0, 0, 2, 3], [1, 1, 5, 2]])


@case(BOXES)
def rows_of_a_matrix(boxes: Tensor):
    rows = boxes.tolist()
    return [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes.tolist()], [len(row) for row in rows], rows[1][2]


@case(BOXES)
def three_levels_and_one(boxes: Tensor):
    deep, flat = boxes.view(2, 2, 2).tolist(), boxes[0].tolist()
    return [x + y + flat[2] for box in deep for x, y in box]


class Trie:
    def __init__(self):
        self.children: dict[str, Trie] = {}


@case((["ab", "b"], "abc"), (["ab"], "ab"), ([], ""))
def only_the_break_sees_none(words: list[str], text: str):
    root = Trie()
    for word in words:
        node = root
        for letter in word:
            node = node.children.setdefault(letter, Trie())
    node, depth = root, 0
    for letter in text:
        node = node.children.get(letter)
        if node is None:
            break
        depth += 1
    return depth, node is None


@case(M, M.t())
def a_row_found_by_a_break(x: Tensor):
    found = None
    for i in range(len(x)):
        if x[i].sum() < 6:
            found = x[i] * 2
            break
    return x[0] if found is None else found


@case(M.t())
def numbers_among_tensors(points: Tensor):
    chosen, far, report = [], 0, {"points": points}
    for _ in range(2):
        chosen.append(far)
        far = (points - points[far]).abs().sum(1).argmax()
    report["count"] = len(chosen)
    return [int(index) for index in chosen], report


@case((tensor([3, 1]), None), (tensor([3, 1]), 4))
def a_size_from_item(lengths: Tensor, width: int | None):
    width = width or lengths.max().item()
    return torch.arange(width).expand(len(lengths), width) >= lengths.unsqueeze(1)


class Window(NamedTuple):
    start: int
    stop: int = 9


@case([4], [2, 6], [1, 8, 3], [], [1, 2, 3, 4])
def starred_bounds(bounds: list[int]):
    return list(range(*bounds)), "abcdefgh"[slice(*bounds)], bounds[2:] or Window(*bounds)


@case((V, [0.0]), (V, [0.0, 1.0]))
def starred_options(x: Tensor, limits: list[float]):
    return x.clamp(*limits)


@case([[4, 6]], [[1, 2], [3]], [[n] for n in range(1, 12)])
def any_number_of_arguments(rows: list[list[int]]):
    flat = list(itertools.chain(*rows))
    return list(itertools.product(*rows)), list(zip(flat, *rows)), math.gcd(*flat), math.lcm(*flat), math.hypot(*flat)


@case([[1, 1, 2], [2]])
def more_of_itertools(rows: list[list[int]]):
    runs = [(key, len(list(run))) for key, run in itertools.groupby(itertools.chain.from_iterable(rows))]
    padded = list(itertools.zip_longest(rows[0], rows[1], fillvalue=0)), list(itertools.zip_longest(rows[1], "ab"))
    return runs, padded, list(itertools.repeat(1, 2)), list(itertools.product(range(2), repeat=2))


@case([0.3, 0.1, 0.9])
def the_best_few(scores: list[float]):
    heap = [(0.0, -1)]
    for index, score in enumerate(scores):
        heapq.heappushpop(heap, (score, index))
    order = sorted(range(len(scores)), key=scores.__getitem__)
    return heap, order, heapq.nlargest(2, scores), heapq.nsmallest(1, order, key=lambda index: -scores[index])


class Batch(TypedDict):
    ids: Tensor
    mask: Tensor


@case(({"ids": V, "mask": V > 0}, "a=1,b=2"))
def kinds_of_dict(batch: Batch, text: str):
    features, options = OrderedDict(), dict(part.split("=") for part in text.split(","))
    features["masked"] = batch["ids"] * batch["mask"]
    options.update({"a": "0"}, c="3")
    return features, options
