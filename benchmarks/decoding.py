"""Whole decoding loops as torch modules, frozen by opscript and by TorchScript: milliseconds a call."""

import time
import timeit

import torch
from torch import Tensor, nn

import opscript

State = tuple[Tensor, Tensor]


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, past: State | None) -> tuple[Tensor, State]:
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x), (k, v)


class Transformer(nn.Module):
    """Greedy decoding, with a KV cache that grows by `cat`."""

    def __init__(self, width=256, layers=4, words=2000):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.layers = nn.ModuleList(Layer(width, width // 64) for _ in range(layers))
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor, count: int) -> Tensor:
        past: list[State] | None = None
        new = tokens
        for _ in range(count):
            x = self.words(new) + self.places(torch.arange(tokens.size(1) - new.size(1), tokens.size(1)))
            present: list[State] = []
            for index, layer in enumerate(self.layers):
                x, state = layer(x, None if past is None else past[index])
                present.append(state)
            past, new = present, self.head(x[:, -1:]).argmax(-1)
            tokens = torch.cat([tokens, new], 1)
            if bool((new == 0).all()):
                break
        return tokens


class Recurrent(nn.Module):
    """Greedy decoding through a stack of LSTM cells, whose states are in a list."""

    def __init__(self, width=128, layers=3, words=500):
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))

    def forward(self, tokens: Tensor, count: int) -> Tensor:
        token = tokens[:, -1]
        states = [(self.words(token), self.words(token)) for _ in range(len(self.cells))]
        chosen = []
        for _ in range(count):
            x = self.words(token)
            for index, cell in enumerate(self.cells):
                states[index] = cell(x, states[index])
                x = states[index][0]
            token = self.head(x).argmax(-1)
            chosen.append(token)
        return torch.stack(chosen, 1)


@torch.no_grad()
def main():
    print("| network | batch | tokens | first call, s | opscript | TorchScript | speed-up |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for make, batch, count in (Transformer, 1, 50), (Transformer, 1, 800), (Transformer, 8, 200), (Recurrent, 1, 200):
        torch.manual_seed(0)
        model, tokens = make().eval(), torch.randint(500, (batch, 16))
        model.head.bias[0] = -100  # the token that ends the text
        theirs, start = torch.jit.freeze(torch.jit.script(model)), time.perf_counter()
        ours = opscript.jit.freeze(opscript.script(model))
        got = ours(tokens, count)
        first = time.perf_counter() - start
        assert torch.equal(got, model(tokens, count)) and got.size(1) >= count
        times = [min(timeit.repeat(lambda f=f, x=(tokens, count): f(*x), number=1, repeat=5)) for f in (ours, theirs)]
        figures = f"{first:.1f} | {times[0] * 1e3:.1f} | {times[1] * 1e3:.1f} | {times[1] / times[0]:.2f}"
        print(f"| {make.__name__} | {batch} | {count} | {figures} |")


if __name__ == "__main__":
    main()
