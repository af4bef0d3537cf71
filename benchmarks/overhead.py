"""What a trainer itself costs: per step, before the first step, and for `--help`."""

import subprocess
import sys
import time

from harness import Figures, interleaved, main, measure, table

STEPS = 6000


def one(name: str) -> Figures:
    started = time.perf_counter()
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    from peers import TRAINERS, Work

    moments = []

    class Timed(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            if self.training:
                moments.append(time.perf_counter())
            return super().forward(x)

    trainer, *options = name.split(", ")
    data = TensorDataset(torch.randn(8 * STEPS, 8), torch.randint(2, (8 * STEPS,)))
    TRAINERS[trainer](Work(Timed(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), data, 8, 1, "fused" in options))
    step = (moments[-1] - moments[100]) / (len(moments) - 101)
    return {"microseconds a step": 1e6 * step, "seconds to the first step": moments[0] - started}


def command(name: str) -> Figures:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *name.split()], capture_output=True)
    return {"seconds": time.perf_counter() - began}


def compare() -> None:
    names = ["Treadle", "bare", "bare, fused", "Lightning, fused", "Accelerate, fused"]
    table("A model of 90 weights, imports included", interleaved(names, 3, lambda name: measure(__file__, name)))
    table("The command line", interleaved(["treadle --help", "treadle train classifier epocs=1"], 7, command))


if __name__ == "__main__":
    main(one, compare)
