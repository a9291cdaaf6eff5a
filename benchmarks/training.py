"""A training step, scripted and in eager torch: milliseconds, and the MiB saved for the backward pass."""

import copy
import timeit

import torch
from torch import nn

import opscript


def convolutional():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(*block(3, 32, 1), nn.MaxPool2d(2), *block(32, 64, 1), *block(64, 64, 2), *head)
    return model, torch.randn(32, 3, 32, 32)


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 100))
    return model, torch.randint(1000, (16, 64))


def measure(model, batch):
    optimiser, saved = torch.optim.SGD(model.parameters(), 1e-3), {}

    def step():
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch)
    return min(timeit.repeat(step, number=1, repeat=20)) * 1e3, sum(saved.values()) / 2**20


def main():
    for make in (convolutional, transformer):
        model, batch = make()
        for name, each in {"opscript": opscript.script(copy.deepcopy(model)), "eager": model}.items():
            print("{:14}{:10}{:8.1f} ms{:8.1f} MiB".format(make.__name__, name, *measure(each, batch)))


if __name__ == "__main__":
    main()
