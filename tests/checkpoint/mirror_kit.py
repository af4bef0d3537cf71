"""What the mirror's tests share."""

import json
import time
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from treadle.checkpoint import mirror
from treadle.checkpoint.store import Store


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Retries come at once, and no mirror outlives its test and the servers that the test set up."""
    monkeypatch.setattr(mirror, "BACKOFF", (0.01, 0.05))
    yield
    while Machine.mirrors:
        Machine.mirrors.pop().close(0)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class Machine:
    """A run folder with its store and its mirror. `noise` stands for other hardware's rounding."""

    mirrors: ClassVar[list] = []

    def __init__(self, folder, url, job="job", restore=True, noise=0):
        self.folder, self.job, self.noise = Path(folder), job, noise
        self.folder.mkdir(exist_ok=True)
        self.mirror = mirror.Mirror(str(url), self.folder)
        self.mirrors.append(self.mirror)
        if restore:
            self.mirror.restore()
        self.store = Store(self.folder / "checkpoints", None, self.mirror.push, self.mirror.in_use)

    def log(self, step):
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step}), file=file)
            return file.tell()

    def save(self, step, keep=(), last=3):
        (self.folder / "config.yaml").write_text(f"job: {self.job}\n")
        (self.folder / "run.json").write_text("{}")
        with (self.folder / "metrics.jsonl").open("a+") as file:
            file.seek(0)
            lines = [line for line in file if json.loads(line)["step"] < step]
            file.truncate(len("".join(lines)))
        record = {"job": self.job, "keep": [k for k in keep if k <= step], "log_bytes": self.log(step)}
        parts = {name: {"w": torch.arange(64.0) * step + self.noise} for name in ("model", "optimizer")}
        self.store.save(step, parts, record, last, keep, wait=True)

    def settle(self):
        eventually(lambda: self.mirror._served == self.mirror._asked)

    def run(self, *steps, keep=()):
        for step in steps:
            self.save(step, keep)
            self.settle()
        assert self.mirror.close()
