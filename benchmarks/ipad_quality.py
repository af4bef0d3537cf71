"""The ipad recipe's frame AUC, with ablations and baselines, and the CPU time of each whole command on one thread.

    python benchmarks/ipad_quality.py [--only line memory transfer ped2] [--seeds 0 1 2] [--ped2 FOLDER] [--runs FOLDER]

Each seed is both the run's and the generated line's. The Ped2 folder holds training/frames, testing/frames and
testing/labels. Runs are kept only with --runs.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import treadle
from treadle.recipes.ipad import build
from treadle.recipes.ipad.exam import auc
from treadle.recipes.ipad.motion import speeds
from treadle.recipes.ipad.scoring import Reading, cues, surroundings

from harness import Figures, table

SHOWN = ("auc", "auc_appearance", "auc_timing", "recall", "false_alarms", "phase_accuracy")
TRANSFER_STEPS = 200


def shown(metrics: Figures) -> Figures:
    return {name: metrics[f"val/{name}"] for name in SHOWN if f"val/{name}" in metrics}


def train(run: Path, *arguments: str) -> Figures:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "treadle", "train", *arguments, f"run_dir={run}", "quiet=true"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return shown(treadle.Run(run).metrics) | {"CPU seconds": seconds}


def baselines(run: treadle.Run) -> dict[str, Figures]:
    """The two that a run logs, and stronger ones that get the recipe's worst region and its smoothing."""
    job = build(run.settings, None)
    exam, model = job.task.exam, run.settings.model
    known = torch.tensor(np.concatenate([video.frames for video in job.train.videos])).float()
    references = {
        "Frame difference": lambda frames: torch.cat([frames[1:2], frames[:-1]]),
        "Mean frame": lambda frames: torch.tensor(exam.scene.mean_frame),
        "Nearest training frame": lambda frames: known[torch.cdist(frames.flatten(1), known.flatten(1)).argmin(1)],
    }
    scores: dict[str, list[float]] = {}
    for trial in exam.trials:
        frames = torch.tensor(trial.video.frames).float()
        maps = {name: (frames - reference(frames)).square().mean(1) for name, reference in references.items()}
        if job.task.motion:
            clips = surroundings(frames, model.frames)
            maps["Speed alone"] = torch.cat([speeds(torch.stack(clip)[None]) for clip, _ in clips]).square()
        for name, errors in maps.items():
            scores.setdefault(name, []).extend(errors.mean((1, 2)).tolist())
            worst = F.avg_pool2d(errors, model.region, 1).amax((1, 2)).tolist()
            smoothed = cues((Reading(error, 0) for error in worst), model, None)
            scores.setdefault(f"{name}, worst region, smoothed", []).extend(each.appearance for each in smoothed)
    faulty = np.concatenate([trial.faulty for trial in exam.trials])
    kinds = np.concatenate([np.full(len(trial.faulty), trial.kind) for trial in exam.trials])
    parts = {"auc": faulty | ~faulty} | {f"auc_{k}": ~faulty | (kinds == k) for k in sorted(filter(None, set(kinds)))}
    return {
        name: {key: auc(np.array(each)[part], faulty[part]) for key, part in parts.items()}
        for name, each in scores.items()
    }


def line(runs: Path, seed: int) -> dict[str, Figures]:
    default = train(runs / f"line{seed}", "ipad", f"seed={seed}", f"data.line={seed}")
    run = treadle.Run(runs / f"line{seed}")
    return {"Default": default, "No period check": shown(run.evaluate(["model.period_window=0"]))} | baselines(run)


def memory(runs: Path, seed: int) -> dict[str, Figures]:
    return {"No memory": train(runs / f"memory{seed}", "ipad", f"seed={seed}", f"data.line={seed}", "model.mem_dim=0")}


def transfer(runs: Path, first: int, second: int) -> dict[str, Figures]:
    train(source := runs / f"line{first}", "ipad", f"seed={first}", f"data.line={first}")
    short = "ipad", f"data.line={second}", f"steps={TRANSFER_STEPS}"
    return {
        "LoRA": train(runs / "lora", *short, f"init_from={source}", "model.lora_rank=4"),
        "From scratch": train(runs / "scratch", *short),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = ["line", "memory", "transfer", "ped2"]
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ped2", type=Path)
    parser.add_argument("--runs", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs, first = arguments.runs or Path(scratch), arguments.seeds[0]
        for case in (line, memory):
            for seed in arguments.seeds if case.__name__ in arguments.only else ():
                table(f"The generated line, seed {seed}", case(runs, seed))
        if "transfer" in arguments.only:
            table(f"{TRANSFER_STEPS} steps on line {first + 1}, from line {first}", transfer(runs, first, first + 1))
        if "ped2" in arguments.only and arguments.ped2:
            small = train(runs / "ped2", "ipad/small", f"data.root={arguments.ped2}", f"seed={first}")
            table("UCSD Ped2", {"ipad/small": small} | baselines(treadle.Run(runs / "ped2")))


if __name__ == "__main__":
    main()
