"""The classifier's default MLP, and a small one: a whole fit with its set-up and saves, imports aside."""

import math
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

from treadle.engine.hardware import Hardware, choose
from treadle.recipes.classifier.data import generated_rows
from treadle.recipes.classifier.model import mlp

from harness import Figures, interleaved, main, measure, peak_megabytes, table
from peers import DEVICE, TRAINERS, Work, preload

SHAPES = {"default": (256, (512, 512)), "small": (32, (64, 64))}
ROWS, BATCH, EPOCHS = 50_000, 256, 5


def matrix_products(work: Work) -> None:
    """Only the products of the forward and backward passes: the floor."""
    dtype = torch.bfloat16 if work.bf16 else torch.float32
    weights = [m.weight.detach().to(DEVICE, dtype) for m in work.model.modules() if isinstance(m, nn.Linear)]
    layers = [(w, *(torch.randn(BATCH, size, device=DEVICE, dtype=dtype) for size in w.shape)) for w in weights]
    for _ in range(math.ceil(EPOCHS * ROWS / BATCH)):
        for weight, gradient, inputs in layers:
            torch.mm(inputs, weight.T)
            torch.mm(gradient.T, inputs)
            if weight is not weights[0]:
                torch.mm(gradient, weight)


def one(shape: str, name: str) -> Figures:
    trainer, *options = name.replace(",", "").split()
    features, hidden = SHAPES[shape]
    x, y = generated_rows(ROWS + 10_000, features).tensors
    torch.manual_seed(0)
    model = mlp(features, 10, hidden)
    work = Work(model, TensorDataset(x[:ROWS], y[:ROWS]), BATCH, EPOCHS, "fused" in options, "bf16" in options)
    preload(trainer)
    torch.zeros(1, device=DEVICE)
    began = time.perf_counter()
    settings = {"precision": "fp32"} if name == "Treadle, fp32" else {}
    TRAINERS.get(trainer, matrix_products)(work, **settings)
    torch.zeros(1, device=DEVICE).item()
    figures = {"seconds": time.perf_counter() - began, "peak MB": peak_megabytes()}
    if trainer in TRAINERS:
        figures["accuracy"] = (model.cpu().eval()(x[ROWS:]).argmax(1) == y[ROWS:]).float().mean().item()
    return figures


def compare() -> None:
    hardware = Hardware.of(choose(DEVICE))
    names = ["Treadle", "plain", "Lightning", "Lightning, fused", "Accelerate, fused", "bare, fused", "products"]
    if "bf16" in hardware.precisions:
        tuned = ["Lightning, fused, bf16", "Accelerate, fused, bf16", "bare, fused, bf16", "products, bf16"]
        names += ["Treadle, fp32", "plain, bf16", *tuned]
    for shape in SHAPES:
        results = interleaved(names, 3, lambda name, shape=shape: measure(__file__, shape, name))
        table(f"The {shape} MLP on {hardware.signature}", results, "seconds")


if __name__ == "__main__":
    main(one, compare)
