"""Small tasks, datasets and comparisons that the tests share."""

import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.checkpoint.reading import locate, steps_in
from treadle.checkpoint.tensors import whole

TESTS = Path(__file__).parent


def blocks(page, language):
    """The code blocks of a page of the docs."""
    return re.findall(rf"```{language}\n(.*?)```", (TESTS.parent / page).read_text(), re.DOTALL)


def points(size=40, dtype=torch.float32):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(1)).to(dtype)
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


def classifier(dropout=0.3, norm=True, width=16, dtype=torch.float32):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(width)] if norm else []
    layers = nn.Sequential(nn.Linear(6, width), *middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2))
    return treadle.Supervised(layers, nn.CrossEntropyLoss()).to(dtype)


def exact_classifier():
    """Nothing in it couples examples or draws noise, so any cut gives the same gradient."""
    return classifier(dropout=0, norm=False, dtype=torch.float64)


class Noisy:
    """Adds noise from all three global generators."""

    def __init__(self, size=40):
        self.clean = points(size)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        x, y = self.clean[index]
        return x + 0.1 * (torch.randn(6) + np.random.randn() + random.random()), y


class Recorder(treadle.Task):
    """Takes batches of numbers, and notes each one that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((1,), dtype=torch.float64))
        self.seen = []

    def forward(self, batch):
        if self.training:
            self.seen.append(batch.tolist())
        return (self.weight * batch.double() / 100 - 1).square().mean()


def sentences(lengths=(1, 2, 9, 20), unlabelled=()):
    generator = torch.Generator().manual_seed(2)
    drawn = [torch.randint(0, 5, (2, length), generator=generator) for length in lengths]
    return [(x, torch.full_like(y, -100) if i in unlabelled else y) for i, (x, y) in enumerate(drawn)]


def pad(examples):
    tokens, tags = zip(*examples, strict=True)
    return nn.utils.rnn.pad_sequence(tokens, True), nn.utils.rnn.pad_sequence(tags, True, -100)


class Uncounted(treadle.Task):
    """A mean over tokens, written so that no labels give a NaN gradient, and a mean over examples."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(2))
        self.net = nn.Sequential(nn.Embedding(5, 7), *blocks, nn.Linear(7, 5)).double()

    def forward(self, batch):
        tokens, tags = batch
        logits = self.net(tokens)
        each = F.cross_entropy(logits.transpose(1, 2), tags, reduction="none")
        return {"loss/tokens": each.sum() / (tags != -100).sum(), "loss/first": logits[:, 0].square().mean()}


class Tagger(Uncounted):
    def counts(self, batch):
        return {"loss/tokens": int((batch[1] != -100).sum())}


def whole_batch_sgd(task, batch, steps=1, lr=0.1):
    """What plain PyTorch makes of the same examples."""
    optimizer = torch.optim.SGD(task.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(value for name, value in task(batch).items() if name.startswith("loss")).backward()
        optimizer.step()
    return task.state_dict()


SGD = {"name": "sgd", "lr": 0.1}


def pause_at(step):
    """Observers that pause a run after `step`, which must be logged."""
    return [lambda record: record.kind == "log" and record.step == step]


def rows(folder, key=None):
    every = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [row for row in every if key is None or key in row]


def saved_steps(folder):
    return steps_in(Path(folder, "checkpoints"))


def checkpoint(folder, step):
    return Path(folder, "checkpoints", f"step-{step:08}")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-9, atol=1e-11)


def state_of(folder):
    found = locate(folder)
    return {part: whole(found.part(part)) for part in ("model", "optimizer", "ema", "scaler")}


def assert_same_run(first, second):
    assert_same(state_of(first), state_of(second))


def start(function, *args, **keywords):
    """Call it in a forked process that leads its own process group."""

    def main():
        os.setsid()
        try:
            function(*args, **keywords)
        except KeyboardInterrupt:
            os._exit(130)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def status(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the process hangs")
    return process.exitcode


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("it never happened")
        time.sleep(0.01)


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(TESTS)} | extra


def python(*arguments, check=True, **extra):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**extra), capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli(*arguments, check=True, **extra):
    return python("-m", "treadle", *arguments, check=check, **extra)


def build(settings):
    """For YAML files."""
    return treadle.Job(classifier(**settings.model), Noisy(settings.data.size), points(9), assets={"classes": 2})


def predict(run, source, output):
    output.write_text(f"{source.name} {run.assets['classes']} {len(run.weights())}")


def write_job(extra=""):
    Path("job.yaml").write_text(
        "build: kit.build\npredict: kit.predict\nbatch_size: 8\nmodel: {width: 16}\ndata: {size: 40}\n" + extra
    )
    return "job.yaml"


def corpus(size=48, seed=0):
    """Sentences whose random batches are mostly padding, and their lengths."""
    lengths = np.random.default_rng(seed).lognormal(2.5, 1.2, size).clip(1, 150).astype(int)
    return sentences(lengths.tolist()), lengths


class WideTagger(Tagger):
    """Large enough for a re-cut to pay. It notes the shape of each training and validation pass."""

    def __init__(self, dropout=0.0, dtype=torch.float64):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.net = nn.Sequential(nn.Embedding(5, 256), *blocks, nn.Linear(256, 5)).to(dtype)
        self.shapes, self.validated = [], []

    def forward(self, batch):
        if self.training:
            self.shapes.append(tuple(batch[0].shape))
        return super().forward(batch)

    def evaluate(self, batch):
        self.validated.append(tuple(batch[0].shape))
        return self(batch) | {"lengths": (batch[1] != -100).sum(1)}

    def summarize(self, results):
        return {"order": float(sum(place * int(length) for place, length in enumerate(results["lengths"])))}
