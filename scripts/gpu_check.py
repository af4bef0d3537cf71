"""The GPU tests and then the benchmarks, in ten minutes and with no network. `make gpu-check` runs this."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

SECONDS = 570
GPU_TESTS = ["tests/engine/test_cuda.py", "tests/recipes/test_on_cuda.py"]
# Each with the most seconds that it may take, so that one slow part does not starve the rest.
PARTS = [
    (200, ["-m", "pytest", "-q", "-m", "gpu", *GPU_TESTS]),
    (150, ["benchmarks/mlp.py"]),
    (60, ["benchmarks/recut.py"]),
    (SECONDS, ["benchmarks/everyday.py"]),
]


def run(arguments: list[str], seconds: float) -> str:
    offline = {"ROUNDS": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    process = psutil.Popen([sys.executable, *arguments], cwd=Path(__file__).parents[1], env=os.environ | offline)
    try:
        return "failed" if process.wait(max(seconds, 0)) else "passed"
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        for each in (*process.children(recursive=True), process):
            each.kill()
        return "ran out of time"


def main() -> None:
    deadline = time.monotonic() + SECONDS
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. Run this on a machine that has one.")
    if importlib.util.find_spec("pytest") is None:
        sys.exit("pytest is not installed. Run: pip install '.[bench]' pytest")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    outcomes = [
        (" ".join(arguments), run(arguments, min(most, deadline - time.monotonic()))) for most, arguments in PARTS
    ]
    print("", *(f"{outcome}: {name}" for name, outcome in outcomes), sep="\n")
    sys.exit(any(outcome != "passed" for _, outcome in outcomes))


if __name__ == "__main__":
    main()
