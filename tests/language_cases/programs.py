# ruff: noqa: C416
# ruff: noqa: UP006, UP007, UP035, UP045
# Written as people write, whatever a linter would say.
import math
from dataclasses import dataclass
from typing import Dict, List, NamedTuple, Optional, Tuple, Union

import opscript as torch
import opscript.nn.functional as F
from language_cases import M, V, case, tensor
from opscript import Tensor


class Beam(NamedTuple):
    score: float
    tokens: List[int]
    state: Optional[Tensor] = None


class Best(NamedTuple):
    values: Tensor
    indices: Tensor


@case((M, 2))
def beam_search(logits: Tensor, width: int) -> List[Beam]:
    beams = [Beam(0.0, [])]
    for step in logits.log_softmax(-1):
        grown = [Beam(b.score + float(p), b.tokens + [i]) for b in beams for i, p in enumerate(step)]
        grown.sort(key=lambda b: b.score, reverse=True)
        beams = grown[:width]
    return beams


@case(M)
def operator_result_into_own_class(x: Tensor) -> Best:
    return Best(*x.max(1))


@case(({1: [2, 3], 2: [3], 3: []}, 1))
def breadth_first(graph: Dict[int, List[int]], start: int) -> Dict[int, Optional[int]]:
    parent = {start: None}
    queue = [start]
    while queue:
        node = queue.pop(0)
        for other in graph.get(node, []):
            if other not in parent:
                parent[other] = node
                queue.append(other)
    return parent


@case((["a", "b", "a", "a"],))
def run_lengths(items: List[str]) -> List[Tuple[str, int]]:
    runs = []
    for item in items:
        if runs and runs[-1][0] == item:
            runs[-1] = (item, runs[-1][1] + 1)
        else:
            runs.append((item, 1))
    return runs


@case(([2.0, 1.0, 3.0],))
def running_minimum(xs: List[float]) -> Tuple[float, int]:
    best, at = float("inf"), -1
    low = math.inf
    for i, v in enumerate(xs):
        if v < best:
            best, at = v, i
        low = min(low, v)
    return best + low, at


@case(([V, None, V],))
def optional_tensors(xs: List[Optional[Tensor]]) -> Optional[Tensor]:
    total: Optional[Tensor] = None
    for x in xs:
        if x is not None:
            total = x if total is None else total + x
    return total


@case(([V, V],))
def append_to_a_list_of_optionals(xs: List[Tensor]) -> List[Optional[Tensor]]:
    out = [x for x in xs]
    out.append(None)
    return out + [None] if len(xs) > 5 else out


@case(([(1, 2)],))
def concatenation_into_a_wider_list(xs: List[Tuple[int, int]]) -> List[Optional[Tuple[int, int]]]:
    return xs + [None]


@case(M)
def padding_and_norms(x: Tensor) -> Tensor:
    n = x.size(-1)
    pad = (n // 2, n - 1)
    y = F.pad(x, pad, value=1.0)[:, : x.shape[1]]
    return F.layer_norm(y, x.shape[1:]) * n**-0.5 + 2**n / n


@case(2, -2)
def power_of_unknown_sign(n: int) -> float:
    return 2**n + 1


@case(M)
def item_comparisons(x: Tensor) -> List[bool]:
    top = x.max().item()
    return [
        top > 2,
        top == 9,
        bool(top),
        1 / top < 1,
        round(top) == 9,
        max(top, 1.0) > 3,
        abs(top) in [9.0],
        top // 2 == 4,
    ]


@case(M)
def items_as_keys_and_indices(x: Tensor):
    counts: Dict[int, int] = {}
    names = ["a", "b", "c"]
    for row in x:
        k = row.argmax().item()
        counts[k] = counts.get(k, 0) + 1
        names[k] += "!"
    return counts, names, x[0, x.argmin().item() % 3]


@case(("a",), (3,), ([1],))
def union_through_a_dict(v: Union[str, int, List[int]]) -> Dict[str, Union[str, int]]:
    out: Dict[str, Union[str, int]] = {"n": 1}
    if not isinstance(v, list):
        out["v"] = v
    return out


@case((1, None), (None, None))
def swap_optionals(a: Optional[int], b: Optional[int]) -> int:
    if a is None:
        a, b = b, a
    if a is None:
        return 0
    return a + (b if b is not None else 10)


@case(((1, V),), ((2, None),))
def unpack_after_narrowing_an_item(pair: Tuple[int, Optional[Tensor]]):
    if pair[1] is None:
        return V
    n, x = pair
    return x * n


@case(Beam(1.0, [1], V), Beam(1.0, []))
def append_through_a_field(beam: Beam):
    beam.tokens.append(2)
    assert beam.state is None or beam.state.dim() == 1, f"bad {beam.score}"
    return beam._replace(state=None), beam[:2], beam.state if beam.state is not None else V


@dataclass
class Config:
    sizes: List[int]
    name: str = "x"


@case(Config([1]))
def change_a_dataclass_argument(config: Config):
    config.sizes += [2]
    config.name *= 2
    return config == Config([1, 2], "xx")


@case(M)
def tuple_of_tensors_in_a_loop(x: Tensor):
    state = (x[0], x[1])
    for _ in range(2):
        state = x.max(0)
        h, c = state
    parts = x.split(1) + x.chunk(2)
    return state[0] + h, len(parts), torch.cat(x.unbind(0)[::-1])


@case((tensor([1, 2]), 1))
def dtype_choices(x: Tensor, k: int):
    dtype = torch.float64 if k else x.dtype
    kinds = {torch.int64: "long"}
    return (
        x.to(dtype),
        kinds[x.dtype],
        x.dtype in (torch.int32, torch.int64),
        torch.iinfo(x.dtype).max,
        torch.tensor([[k, 2.5]]),
    )


@case("Hello, World")
def count_characters(text: str):
    counts = {}
    for ch in text.lower():
        if not ch.isalpha():
            continue
        counts[ch] = counts.get(ch, 0) + 1
    ranked = sorted(counts.items(), key=lambda kv: (-kv[1], kv[0]))
    return (
        ", ".join(f"{k}={v}" for k, v in ranked[:2]),
        sum(v > 1 for v in counts.values()),
        counts.keys() == counts.keys(),
    )


@case(3)
def unused_empty_containers(n: int):
    xs, d = [], {}
    return xs, d, len(xs), sum(xs), sorted(xs), [v + 1 for v in xs], max(xs, default=n), xs == []


@case(((1, 2), (3, 4)))
def elementwise_tuples(a: Tuple[int, int], b: Tuple[int, int]) -> Tuple[int, int]:
    return tuple(p + q for p, q in zip(a, b))


@case(((1, "a"),))
def enumerate_a_mixed_tuple(t: Tuple[int, str]):
    return [f"{i}{v}" for i, v in enumerate(t)], [isinstance(v, str) for v in t], t * 2, "a" in t
