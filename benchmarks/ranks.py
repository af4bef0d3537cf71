"""Two ranks against the peers, memory under FSDP against DDP, and planning time at simulated rank counts."""

import os
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.data.cut import Cut
from treadle.data.order import shuffled
from treadle.data.stream import Stream
from treadle.recipes.classifier.data import generated_rows
from treadle.recipes.classifier.model import mlp

from harness import Figures, interleaved, main, measure, peak_megabytes, table
from peers import TRAINERS, Work, preload


def speed(name: str) -> Figures:
    trainer, *options = name.split(", ")
    work = Work(mlp(), generated_rows(), 256, 2, "fused" in options)
    preload(trainer)
    preload("plain")  # DDP imports the compiler.
    began = time.perf_counter()
    TRAINERS[trainer](work, **({"precision": "fp32"} if trainer == "Treadle" else {}))
    return {"seconds": time.perf_counter() - began}


def memory(strategy: str) -> Figures:
    with torch.device("meta"):
        task = treadle.Supervised(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16))), nn.MSELoss())
    before = peak_megabytes()
    treadle.fit(task, TensorDataset(torch.ones(8, 2048), torch.ones(8, 2048)), batch_size=4, strategy=strategy)
    return {"peak MB on rank 0, beyond the imports": peak_megabytes() - before}


def planning(ranks: int) -> Figures:
    stream, cut = Stream(shuffled(10**9, 0), 32 * ranks), Cut(8, ranks - 1, ranks)
    began = time.perf_counter()
    for draw in stream.draws(0, 200):
        np.concatenate([draw.ids[positions] for positions in cut.passes(draw.ids)])
    return {"milliseconds a step": (time.perf_counter() - began) / 200 * 1000}


def one(kind: str, name: str) -> Figures:
    return {"speed": speed, "memory": memory}[kind](name)


def compare() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")

    def on(ranks: int, kind: str, name: str) -> Figures:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        return measure(__file__, kind, name, launcher=launcher)

    names = ["Treadle", "plain", "plain, fused", "Lightning, fused", "Accelerate, fused"]
    table("The default MLP, 2 epochs on 2 ranks", interleaved(names, 3, lambda n: on(2, "speed", n)), "seconds")
    layouts = {f"{s}, {n} ranks": on(n, "memory", s) for s, n in (("ddp", 2), ("fsdp", 2), ("fsdp", 4))}
    table("67M weights with AdamW: 1,074 MB of weights, gradients and moments", layouts)
    table("One rank's planning, 32 examples a rank", {f"{n} ranks": planning(n) for n in (1, 8, 128, 1024)})


if __name__ == "__main__":
    main(one, compare)
