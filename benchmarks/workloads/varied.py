"""More functions that people script: other operators, float64 and uint8, odd sizes and transposed inputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def cosine(a: Tensor, b: Tensor, eps: float = 1e-8) -> Tensor:
    return (a * b).sum() / (a.norm() * b.norm() + eps)


def rotate_point(p: Tensor, angle: float) -> Tensor:
    c, s = math.cos(angle), math.sin(angle)
    return torch.stack([c * p[0] - s * p[1], s * p[0] + c * p[1]])


def count_primes(limit: int) -> int:
    sieve = [True] * limit
    count = 0
    for i in range(2, limit):
        if sieve[i]:
            count += 1
            for j in range(i * i, limit, i):
                sieve[j] = False
    return count


def gru(xs: Tensor, w_x: Tensor, w_h: Tensor, h: Tensor) -> Tensor:
    outputs = []
    for t in range(xs.size(0)):
        x_r, x_z, x_n = F.linear(xs[t], w_x).chunk(3, dim=1)
        h_r, h_z, h_n = F.linear(h, w_h).chunk(3, dim=1)
        z = torch.sigmoid(x_z + h_z)
        h = (1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + z * h
        outputs.append(h)
    return torch.stack(outputs)


def power_iteration(a: Tensor, steps: int) -> Tensor:
    v = torch.ones(a.size(0), dtype=a.dtype)
    for _ in range(steps):
        v = a @ v
        v = v / v.norm()
    return v


def column_range(x: Tensor) -> Tensor:
    bounds = torch.aminmax(x, dim=0)
    return (x - bounds.min) / (bounds.max - bounds.min)


def sorted_gaps(x: Tensor) -> tuple[Tensor, Tensor]:
    ranked = x.sort(dim=-1)
    return ranked.values[:, 1:] - ranked.values[:, :-1], ranked.indices[:, 0]


def normalise_image(image: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return ((image.permute(2, 0, 1).float() / 255.0 - mean[:, None, None]) / std[:, None, None]).contiguous()


def layer_norm_transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight + bias


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(dim=1).gather(1, labels.unsqueeze(1)).mean()


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return ((a * a).sum(1, keepdim=True) - 2.0 * a @ b.t() + (b * b).sum(1)).clamp(min=0.0)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (F.silu(x @ gate) * (x @ up)) @ down


r = torch.randn
WORKLOADS = [
    ("call", cosine, lambda: (r(37), r(37))),
    ("call", rotate_point, lambda: (r(2).double(), 0.3)),
    ("loop", count_primes, lambda: (5000,)),
    ("loop", gru, lambda: (r(50, 3, 20), r(129, 20) / 5, r(129, 43) / 7, r(3, 43))),
    ("loop", power_iteration, lambda: (torch.rand(45, 45).double(), 60)),
    ("tuple", column_range, lambda: (r(2001, 333),)),
    ("tuple", sorted_gaps, lambda: (r(300, 101),)),
    ("fused", normalise_image, lambda: (torch.randint(256, (481, 641, 3), dtype=torch.uint8), r(3), r(3) + 5)),
    ("fused", layer_norm_transposed, lambda: (r(771, 999).double().t(), r(771).double(), r(771).double())),
    ("fused", cross_entropy, lambda: (r(257, 3001), torch.randint(3001, (257,)))),
    ("fused", rotary, lambda: (r(4, 12, 197, 64), r(197, 64), r(197, 64))),
    ("matmul", squared_distances, lambda: (r(501, 67).double(), r(303, 67).double())),
    ("matmul", swiglu, lambda: (r(33, 200), r(200, 550) / 14, r(200, 550) / 14, r(550, 200) / 23)),
]
