"""Losses, schedules, images and distances, with odd sizes and several dtypes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    return torch.where(size < delta, 0.5 * error * error, delta * (size - 0.5 * delta)).mean()


def learning_rate(step: int, warmup: int, total: int, peak: float) -> float:
    if step < warmup:
        return peak * step / warmup
    return 0.5 * peak * (1.0 + math.cos(math.pi * (step - warmup) / (total - warmup)))


def escape_times(side: int, limit: int) -> int:
    total = 0
    for row in range(side):
        for column in range(side):
            x, y, count = 0.0, 0.0, 0
            while count < limit and x * x + y * y < 4.0:
                x, y = x * x - y * y + 3.0 * column / side - 2.0, 2.0 * x * y + 2.0 * row / side - 1.0
                count += 1
            total += count
    return total


def discounted_returns(rewards: Tensor, done: Tensor, gamma: float) -> Tensor:
    returns = torch.zeros_like(rewards)
    running = torch.zeros_like(rewards[0])
    for t in range(rewards.size(0) - 1, -1, -1):
        running = rewards[t] + gamma * running * (1.0 - done[t])
        returns[t] = running
    return returns


def sinkhorn(cost: Tensor, steps: int) -> Tensor:
    plan = -cost
    for _ in range(steps):
        plan = plan - plan.logsumexp(1, keepdim=True)
        plan = plan - plan.logsumexp(0, keepdim=True)
    return plan.exp()


def nearest_centres(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    nearest = (points[:, None, :] - centres).pow(2).sum(-1).min(dim=1)
    return nearest.values.sqrt(), nearest.indices


def standardise(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, dim=1, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5), mean


def blend_images(front: Tensor, back: Tensor, alpha: Tensor) -> Tensor:
    weight = alpha.float() / 255.0
    return (front * weight + back * (1.0 - weight)).round().to(torch.uint8)


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    p = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (entropy * (1 - (p * targets + (1 - p) * (1 - targets))) ** 2).sum(1)


def haversine(a: Tensor, b: Tensor) -> Tensor:
    half = (a - b) / 2
    chord = half[:, 0].sin() ** 2 + a[:, 0].cos() * b[:, 0].cos() * half[:, 1].sin() ** 2
    return 12742.0 * chord.sqrt().asin()


def gram(features: Tensor) -> Tensor:
    flat = features.flatten(2)
    return flat @ flat.transpose(1, 2) / flat.size(2)


def low_rank(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return F.relu(F.linear(x, weight) + 0.5 * (x @ down) @ up)


def _pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


r = torch.randn
WORKLOADS = [
    ("call", huber, lambda: (r(27), 0.7)),
    ("call", learning_rate, lambda: (700, 100, 1000, 3e-4)),
    ("loop", escape_times, lambda: (24, 50)),
    ("loop", discounted_returns, lambda: (r(333, 7).double(), (r(333, 7) > 1.5).double(), 0.99)),
    ("loop", sinkhorn, lambda: (torch.rand(21, 35), 25)),
    ("tuple", nearest_centres, lambda: (r(5003, 3), r(41, 3))),
    ("tuple", standardise, lambda: (r(1001, 777).t(),)),
    ("fused", blend_images, lambda: (_pixels(511, 767, 3), _pixels(511, 767, 3), _pixels(511, 767, 1))),
    ("fused", focal_loss, lambda: (r(9001, 91), (r(9001, 91) > 1).float())),
    ("fused", haversine, lambda: (torch.rand(200_001, 2).double(), torch.rand(200_001, 2).double())),
    ("matmul", gram, lambda: (r(3, 61, 29, 31),)),
    ("matmul", low_rank, lambda: (r(3, 77, 300), r(410, 300) / 17, r(300, 8) / 17, r(8, 410))),
]
