"""Run a published ResNet-18 without torch: python resnet18.py [model.safetensors]

The model is written as for torch. With no argument, `huggingface_hub` fetches timm's ImageNet weights.
"""

import sys

import opscript as torch
from opscript import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def published_weights() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


if __name__ == "__main__":
    model = ResNet18().eval()
    model.load_state_dict(torch.load(sys.argv[1] if sys.argv[1:] else published_weights()))
    classify = torch.jit.freeze(model)

    steps = torch.arange(224) // 16
    chequers = ((steps[:, None] + steps) % 2 * 4.0 - 2).expand(1, 3, 224, 224)  # in place of a normalised photograph
    best = classify(chequers).softmax(1)[0].topk(3)
    for chance, label in zip(best.values.tolist(), best.indices.tolist()):
        print(f"ImageNet class {label}: {chance:.3f}")
