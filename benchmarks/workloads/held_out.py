"""Workloads that nothing was tuned on. Once one has guided a change, it moves to another set."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def quaternion_turn(q: Tensor, v: Tensor) -> Tensor:
    twice = 2 * torch.linalg.cross(q[1:], v)
    return v + q[0] * twice + torch.linalg.cross(q[1:], twice)


def normal_tail(x: float, mean: float, deviation: float) -> float:
    return 0.5 * math.erfc((x - mean) / (deviation * math.sqrt(2.0)))


def digit_sums(limit: int) -> int:
    best = 0
    for n in range(limit):
        rest, total = n * n, 0
        while rest > 0:
            total += rest % 10
            rest = rest // 10
        best = max(best, total)
    return best


def kalman_levels(readings: Tensor, noise: float) -> Tensor:
    level, variance = readings[0], torch.ones_like(readings[0])
    levels = []
    for t in range(readings.size(0)):
        gain = (variance + noise) / (variance + noise + 1)
        level, variance = level + gain * (readings[t] - level), (1 - gain) * (variance + noise)
        levels.append(level)
    return torch.stack(levels)


def route_tokens(scores: Tensor) -> tuple[Tensor, Tensor]:
    weights, experts = scores.softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts


def drawdown(prices: Tensor) -> tuple[Tensor, Tensor]:
    worst = (1 - prices / prices.cummax(1).values).max(dim=1)
    return worst.values, worst.indices


def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    sizes = anchors[:, 2:] - anchors[:, :2]
    centres = anchors[:, :2] + sizes * (0.5 + deltas[:, :2])
    half = 0.5 * sizes * deltas[:, 2:].clamp(max=4.0).exp()
    return torch.cat([centres - half, centres + half], 1)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    wanted = (teacher / temperature).log_softmax(1)
    return (wanted.exp() * (wanted - (student / temperature).log_softmax(1))).sum(1)


def edge_strength(image: Tensor) -> Tensor:
    across = image[:, 1:-1, 2:] - image[:, 1:-1, :-2]
    down = image[:, 2:, 1:-1] - image[:, :-2, 1:-1]
    return (across * across + down * down).sum(0).sqrt()


def squeeze_excite(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    gate = (F.silu(x.mean((2, 3)) @ down) @ up).sigmoid()
    return x * gate[:, :, None, None]


def similarity(a: Tensor, b: Tensor) -> Tensor:
    return 10 * F.normalize(a, dim=1) @ F.normalize(b, dim=1).t()


def bilinear_pool(left: Tensor, right: Tensor) -> Tensor:
    return torch.einsum("bnc,bnd->bcd", left.tanh(), right).relu()


r = torch.randn
WORKLOADS = [
    ("call", quaternion_turn, lambda: (r(4), r(3))),
    ("call", normal_tail, lambda: (1.3, 0.2, 0.9)),
    ("loop", digit_sums, lambda: (900,)),
    ("loop", kalman_levels, lambda: (r(257, 11), 0.03)),
    ("tuple", route_tokens, lambda: (r(3001, 60),)),
    ("tuple", drawdown, lambda: (torch.rand(301, 1259).double() + 1,)),
    ("fused", decode_boxes, lambda: (r(120_087, 4), r(120_087, 4))),
    ("fused", distillation, lambda: (r(257, 3001), r(257, 3001), 2.0)),
    ("fused", edge_strength, lambda: (r(3, 601, 803),)),
    ("fused", squeeze_excite, lambda: (r(5, 144, 37, 37), r(144, 6) / 12, r(6, 144))),
    ("matmul", similarity, lambda: (r(301, 250), r(499, 250))),
    ("matmul", bilinear_pool, lambda: (r(6, 197, 70), r(6, 197, 90))),
]
