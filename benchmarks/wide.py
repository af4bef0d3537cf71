"""Every operation of every recipe, by command and from Python, at two sizes: `wide.py [RECIPE|lm ...]`.

A cell has seconds and peak megabytes. A command's include its start; Python's are of the call, in a process that
has imported the core and made the earlier calls. Each way starts with an empty cache. `save` is the part of `train`
for which checkpoints blocked it, and `resume` runs `train` again: it checks the job and loads the last checkpoint.
The last column is the share of `train` that went on the model's forward and backward passes, updates and validation.
"""

import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from harness import Figures, main, measure, peak_megabytes, phase_seconds
from jobs import JOBS, Job

OPERATIONS = ("train", "save", "resume", "evaluate", "predict", "export", "report")
EXAMPLE = Path(__file__).parents[1] / "examples/finetune_lm.py"
LAUNCHER = (
    "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[1:], file=sys.stderr)"
)


def lm(scale: int) -> Job:
    lines = (f"Line {index} " + "and so on " * (1 + index * 7 % 5) for index in range(17 * scale))
    Path("text.txt").write_text("\n\n".join(lines))
    return Job([], "", "")


def command(*words: object) -> Callable[[], float]:
    """A child's peak starts from its parent's size, so a small process starts the command and reports on it."""

    def run() -> float:
        launch = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, words)]
        *said, report = subprocess.run(launch, capture_output=True, text=True, check=True).stderr.splitlines()
        if not report.startswith("(0,"):
            raise RuntimeError("\n".join(said))
        return int(report.split("ru_maxrss=")[1].split(",")[0]) * (1 if sys.platform == "darwin" else 1024) / 1e6

    return run


def call(function: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        if (peak := Path("/proc/self/clear_refs")).exists():
            peak.write_text("5")  # Resets this process's peak to its present size.
        function()
        return peak_megabytes()

    return run


def by_command(name: str, job: Job, scale: int) -> dict[str, Callable[[], float]]:
    treadle, train = ("-m", "treadle"), ("train", name, *job.overrides, "run_dir=run")
    fit = (
        command(EXAMPLE, "text.txt", "--run-dir=run", f"--steps={scale}") if name == "lm" else command(*treadle, *train)
    )
    return {
        **{"train": fit, "resume": fit, "evaluate": command(*treadle, "eval", "run")},
        "predict": command(*treadle, "predict", "run", job.source, "-o", job.output),
        "export": command(*treadle, "export", "run", "-o", "out.safetensors"),
        "report": command(*treadle, "report", "run", "-o", "out.html"),
    }


def from_python(name: str, job: Job, scale: int) -> dict[str, Callable[[], float]]:
    import treadle
    import treadle.runner.session
    from treadle.tracking.report import write_report

    fit = call(lambda: treadle.train(name, [*job.overrides, "run_dir=run"]))
    if name == "lm":
        finetune = runpy.run_path(str(EXAMPLE))["finetune"]
        fit = call(lambda: finetune("text.txt", "distilbert/distilgpt2", "run", steps=scale))
    return {
        **{"train": fit, "resume": fit, "evaluate": call(lambda: treadle.Run("run").evaluate())},
        "predict": call(lambda: treadle.Run("run").predict(job.source, job.output)),
        "export": call(lambda: treadle.Run("run").export("out.safetensors")),
        "report": call(lambda: write_report([Path("run")], Path("out.html"))),
    }


def one(name: str, scale: str, way: str) -> Figures:
    os.environ["TREADLE_CACHE"] = str(Path("cache").absolute())
    job, figures = (JOBS | {"lm": lm})[name](int(scale)), {}
    for operation, run in (by_command if way == "command" else from_python)(name, job, int(scale)).items():
        if name == "lm" and operation in ("evaluate", "predict"):
            continue  # The example writes a folder for transformers instead.
        began = time.perf_counter()
        figures[f"{operation} MB"] = run()
        figures[operation] = time.perf_counter() - began
        if operation == "train":
            phases = phase_seconds(Path("run"))
            figures |= {"save": phases["save"], "share": (phases["compute"] + phases["eval"]) / figures["train"]}
    return figures


def compare() -> None:
    print(f"\n| | {' | '.join(OPERATIONS)} | In the model |\n" + "|---" * (2 + len(OPERATIONS)) + "|")
    for name in sys.argv[1:] or [*JOBS, "lm"]:
        for scale, way in ((scale, way) for scale in (1, 10) for way in ("command", "Python")):
            figures = measure(__file__, name, scale, way)
            seconds = (f"{figures[each]:.2f}" if each in figures else "" for each in OPERATIONS)
            memory = (f" ({figures[key]:.0f})" if (key := f"{each} MB") in figures else "" for each in OPERATIONS)
            cells = [f"{name}, {scale}x, {way}", *map(str.__add__, seconds, memory), f"{figures['share']:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(one, compare)
