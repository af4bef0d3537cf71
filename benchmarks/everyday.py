"""The models of `models.py` against each peer, with its defaults and tuned: `everyday.py [MODEL ...]`.

A whole fit with its set-up and last checkpoint, imports aside. "Tuned" is fused AdamW, channels-last, bf16 where
the hardware has it and, for Lightning, no logger or progress bar.
"""

import os
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from harness import Figures, interleaved, main, measure, peak_megabytes, phase_seconds, table
from models import CASES
from peers import BF16, DEVICE, TRAINERS, preload

STEPS = int(os.environ.get("STEPS", 60))
PEERS = ["plain", "Lightning", "Accelerate"]
PLAIN_EAGER = {"precision": "fp32", "channels_last": False, "compile": False, "cuda_graph": False}


def one(case: str, name: str) -> Figures:
    trainer, *options = name.split(", ")
    torch.manual_seed(0)
    work, held_out = CASES[case](STEPS)
    settings: dict[str, object] = {}
    if "tuned" in options:
        work = replace(work, fused=True, bf16=BF16, model=work.model.to(memory_format=torch.channels_last))
    elif "plain eager" in options:
        work, settings = replace(work, lengths=None), dict(PLAIN_EAGER)
    elif "bf16 hidden" in options:
        settings = {"precision": "fp32"}
    preload(trainer)
    torch.zeros(1, device=DEVICE)
    began = time.perf_counter()
    TRAINERS[trainer](work, **settings)
    torch.zeros(1, device=DEVICE).item()
    figures = {"seconds": time.perf_counter() - began, "peak MB": peak_megabytes()}
    if trainer == "Treadle":
        figures["share in the step"] = phase_seconds(next(Path("runs").iterdir()))["compute"] / figures["seconds"]
    x, y = (work.collate or default_collate)(held_out)
    with torch.no_grad():
        return figures | {"held-out loss": float(F.cross_entropy(work.model.cpu().eval()(x), y))}


def compare() -> None:
    tuned = [f"{peer}, tuned" for peer in PEERS]
    names = ["Treadle", "Treadle, plain eager", *["Treadle, bf16 hidden"] * BF16, *PEERS, *tuned]
    ratios: dict[str, Figures] = {}
    for case in sys.argv[1:] or CASES:
        results = interleaved(names, 3, lambda name, case=case: measure(__file__, case, name))
        table(f"{case}, {STEPS} steps", results, "seconds")
        fastest = (min(results[name]["seconds"] for name in group) for group in (PEERS, tuned))
        ratios[case] = {
            key: each / results["Treadle"]["seconds"] for key, each in zip(("default", "tuned"), fastest, strict=True)
        }
    means = {key: statistics.geometric_mean(each[key] for each in ratios.values()) for key in ("default", "tuned")}
    table("The fastest peer's time over Treadle's", ratios | {"geometric mean": means})


if __name__ == "__main__":
    main(one, compare)
