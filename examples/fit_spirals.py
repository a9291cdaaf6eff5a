"""Train a small network to tell two spirals apart, with no torch installed."""

import numpy as np

import opscript
from opscript import Tensor, func, nn


def spirals(count):
    labels, turns = np.arange(count) % 2, np.linspace(0.5, 8, count)
    angles = turns + np.pi * labels
    return (turns * [np.cos(angles), np.sin(angles)]).T.astype("float32") / 4, labels


def loss(model, points: Tensor, labels: Tensor):
    return nn.functional.cross_entropy(model(points), labels)


def main():
    opscript.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
    points, labels = spirals(200)
    velocities = dict.fromkeys(dict(model.named_parameters()), 0)
    for step in range(1001):
        gradients, value = func.grad_and_value(loss)(model, points, labels)
        for name, parameter in model.named_parameters():
            velocities[name] = 0.9 * velocities[name] + gradients[name]
            parameter.sub_(0.1 * velocities[name])
        if step % 250 == 0:
            print(f"step {step:4}: loss {float(value):.4f}")
    print(f"accuracy: {(np.asarray(model(points)).argmax(1) == labels).mean():.0%}")


if __name__ == "__main__":
    main()
