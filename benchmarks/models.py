"""Four everyday models with generated data that they can learn. Each gives `Work` and held-out examples."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from peers import Work

Case = tuple[Work, list[Any]]
HELD_OUT = 256


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        first, second = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.path = nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(True), second, nn.BatchNorm2d(width))
        self.skip = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.skip(x))


class Augmented:
    """A random crop, flip and brightness for each picture."""

    def __init__(self, pictures: Tensor, labels: Tensor) -> None:
        self.pictures, self.labels = pictures, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        top, left, flip = torch.randint(9, (3,)).tolist()
        picture = F.pad(self.pictures[index], (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        return (picture.flip(2) if flip % 2 else picture) * (0.8 + 0.4 * torch.rand(())), self.labels[index]


def resnet(steps: int) -> Case:
    labels = torch.randint(10, (64 * steps + HELD_OUT,))
    pictures = torch.randn(len(labels), 3, 32, 32) + torch.randn(10, 3, 4, 4).repeat(1, 1, 8, 8)[labels] / 3
    stem = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)
    blocks = Residual(16, 16), Residual(16, 32), Residual(32, 64)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    held_out = list(zip(pictures[:HELD_OUT], labels[:HELD_OUT], strict=True))
    return Work(model, Augmented(pictures[HELD_OUT:], labels[HELD_OUT:]), 64, 1), held_out


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(500, 96), nn.Parameter(torch.zeros(64, 96))
        layer = nn.TransformerEncoderLayer(96, 4, 256, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(96, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.words(tokens) + self.places).mean(1))


def transformer(steps: int) -> Case:
    labels, tokens = torch.randint(10, (32 * steps + HELD_OUT,)), torch.randint(500, (32 * steps + HELD_OUT, 64))
    tokens = torch.where(torch.rand(tokens.shape) < 0.2, tokens % 5 + 5 * labels[:, None], tokens)
    held_out = list(zip(tokens[:HELD_OUT], labels[:HELD_OUT], strict=True))
    return Work(Classifier(), TensorDataset(tokens[HELD_OUT:], labels[HELD_OUT:]), 32, 1), held_out


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(200, 64), nn.Linear(128, 10)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(tokens))[0]).transpose(1, 2)


def pad(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    tokens, tags = zip(*examples, strict=True)
    return pad_sequence(list(tokens), True), pad_sequence(list(tags), True, -100)


def lstm(steps: int) -> Case:
    lengths = torch.empty(32 * steps + HELD_OUT).log_normal_(3.3, 0.8).clamp(2, 300).long().tolist()
    examples = [(tokens, tokens % 10) for tokens in (torch.randint(200, (length,)) for length in lengths)]
    return Work(Tagger(), examples[HELD_OUT:], 32, 1, collate=pad, lengths=lengths[HELD_OUT:]), examples[:HELD_OUT]


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32) for rows in (300_000, 100_000, 1000, 20))
        self.head = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(torch.cat([table(column) for table, column in zip(self.tables, ids.T, strict=True)], 1))


def recommender(steps: int) -> Case:
    model = Recommender()
    ids = torch.stack([(torch.rand(512 * steps + HELD_OUT) ** 3 * len(t.weight)).long() for t in model.tables], 1)
    labels = (torch.randn(20)[ids[:, 3]] + torch.randn(1000)[ids[:, 2]] / 2 > 0).long()
    held_out = list(zip(ids[:HELD_OUT], labels[:HELD_OUT], strict=True))
    return Work(model, TensorDataset(ids[HELD_OUT:], labels[HELD_OUT:]), 512, 1), held_out


CASES: dict[str, Callable[[int], Case]] = {case.__name__: case for case in (resnet, transformer, lstm, recommender)}
