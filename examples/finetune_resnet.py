"""Fine-tune an ImageNet ResNet-18 on Fashion-MNIST, with its stem frozen.

    pip install '.[hub]'
    python examples/finetune_resnet.py FOLDER

FOLDER holds Fashion-MNIST's four IDX files. Run the command again to continue an interrupted run.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.media.images import read_arrays

WEIGHTS = "hf://timm/resnet18.a1_in1k/model.safetensors"


class Block(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        return F.relu(self.downsample(x) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class ResNet18(nn.Module):
    """Its weights have timm's names. It takes grey bytes, (batch, 1, 28, 28)."""

    def __init__(self, classes):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, pixels):
        # The network shrinks its input 32 times, so 28 pixels would leave the last layers nothing to see.
        x = (F.interpolate(pixels / 255, size=64, mode="bilinear") - self.mean) / self.std
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def dataset(folder, split):
    path = Path(folder) / f"{split}-images-idx3-ubyte"
    pixels, labels = read_arrays(path if path.exists() else path.with_suffix(".gz"), [], labelled=True)
    return TensorDataset(torch.from_numpy(pixels), torch.from_numpy(labels).long())


def finetune(folder, weights=WEIGHTS, **overrides):
    torch.manual_seed(0)  # For the new head.
    task = treadle.Supervised(ResNet18(classes=10), nn.CrossEntropyLoss())
    settings = {
        "run_dir": "runs/resnet",
        "init_from": {"path": weights, "exclude": "fc"},  # The file's head has ImageNet's 1,000 classes.
        "freeze": "model.conv1, model.bn1",
        "epochs": 2,
        "batch_size": 64,
        "optimizer": {"name": "adamw", "lr": 2e-3},
        "schedule": {"name": "cosine", "warmup": 0.1},
    }
    return treadle.fit(task, dataset(folder, "train"), dataset(folder, "t10k"), **settings | overrides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--weights", default=WEIGHTS)
    parser.add_argument("--run-dir", default="runs/resnet")
    result = finetune(**vars(parser.parse_args()))
    print(f"Accuracy on the test images: {result.metrics['val/accuracy']:.2%}")
