"""Kill and signal runs at random, and check that they end as unbroken runs do: `python scripts/soak.py [BLOWS]`.

Half of the blows go to the classifier recipe and half to a task with workers and augmentation. Each attempt
is a forked process that has done its imports, so the blows land in set-up, steps, validation and saves.
"""

import collections
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import treadle
import treadle.config.compose
import treadle.recipes.classifier.data
import treadle.runner.session
from treadle.checkpoint.reading import Checkpoint, steps_in

BLOWS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Augmented:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(64) + index % 4 * np.random.rand() + random.random(), index % 4


def classifier(folder: Path) -> None:
    treadle.train("classifier", [f"run_dir={folder}", "epochs=3", "save_every=4", "log_every=3", "quiet=true"])


def augmented(folder: Path) -> None:
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 4))
    settings = {"workers": 2, "epochs": 30, "save_every": 5, "ema": 0.99, "schedule": "cosine", "quiet": True}
    treadle.fit(treadle.Supervised(layers, nn.CrossEntropyLoss()), Augmented(), Augmented(), run_dir=folder, **settings)


def attempt(job, folder: Path) -> multiprocessing.Process:
    def main() -> None:
        os.setsid()
        sys.stderr = (folder.parent / "stderr.txt").open("w", buffering=1)
        try:
            job(folder)
        except KeyboardInterrupt:
            sys.exit(75)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def strike(process: multiprocessing.Process, blow: signal.Signals, errors: Path) -> None:
    workers = psutil.Process(process.pid).children()
    random.choice([os.kill, os.killpg])(process.pid, blow)
    process.join(30)
    assert process.exitcode in (0, 75, -blow), f"{blow.name} gave status {process.exitcode}:\n{errors.read_text()}"
    deadline = time.monotonic() + 5
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline, "a worker was left behind"


def soak(job, blows: int, home: Path) -> None:
    attempt(job, home / "unbroken").join()
    dealt: collections.Counter[str] = collections.Counter()
    runs = 0
    while dealt.total() < blows:
        runs += 1
        folder, newest = home / str(runs), -1
        while (process := attempt(job, folder)).join(
            random.uniform(0.05, 1.8) if dealt.total() < blows else None
        ) or process.is_alive():
            blow = random.choice(BLOWS)
            strike(process, blow, home / "stderr.txt")
            dealt[blow.name] += 1
            steps = steps_in(folder / "checkpoints")
            for path in (folder / "checkpoints").glob("step-*"):
                Checkpoint.open(path)
            assert max(steps, default=-1) >= newest, "a checkpoint was lost"
            newest = max(steps, default=-1)
        assert process.exitcode == 0, (home / "stderr.txt").read_text()
        for name in ("model.safetensors", "metrics.jsonl"):
            assert (folder / name).read_bytes() == (home / "unbroken" / name).read_bytes(), f"{name} differs"
    print(f"{job.__name__}: {runs} runs took {dict(dealt)}, and each ended byte-equal to the unbroken run.")


if __name__ == "__main__":
    for each in (classifier, augmented):
        with tempfile.TemporaryDirectory() as scratch:
            soak(each, int(sys.argv[1] if sys.argv[1:] else 200) // 2, Path(scratch))
