"""The time of an EMA update, and the memory that averaging checkpoints takes."""

import tempfile
import timeit

import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.optim.ema import MovingAverage

from harness import Figures, interleaved, main, measure, peak_megabytes, table


def one(run: str) -> Figures:
    opened, before = treadle.Run(run), peak_megabytes()
    opened.export("average.safetensors", "average")
    return {"peak MB beyond the imports": peak_megabytes() - before}


def compare() -> None:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    average, weights = MovingAverage(model, 0.999), [parameter.detach() for parameter in model.parameters()]
    copies = [weight.clone() for weight in weights]
    updates = {
        "a bare lerp": lambda: torch._foreach_lerp_(copies, weights, 0.001),
        "EMA": lambda: average.update(0.001),
    }
    with torch.no_grad():
        results = interleaved(updates, 9, lambda name: {"ms": 100 * timeit.timeit(updates[name], number=10)})
    table("One update over 25M weights", results, "ms")
    with tempfile.TemporaryDirectory() as folder:
        data = TensorDataset(torch.ones(1, 1024), torch.ones(1, 1024))
        settings = {"batch_size": 1, "epochs": 10, "optimizer": "sgd", "keep": {"best": 10}, "quiet": True}
        treadle.fit(treadle.Supervised(model, nn.MSELoss()), data, data, run_dir=folder, **settings)
        table("Averaging 10 checkpoints of a 101 MB model", {"export": measure(__file__, folder)})


if __name__ == "__main__":
    main(one, compare)
