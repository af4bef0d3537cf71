"""Running contestants in turn, each in a process of its own, and printing ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

Figures = dict[str, float]


def peak_megabytes() -> float:
    """This process's own peak. `ru_maxrss` would start from its parent's."""
    status = Path("/proc/self/status")
    if not status.exists():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def phase_seconds(run: Path) -> Figures:
    """What a run spent on `data`, `compute` (forward, backward and update), `eval` and `save`."""
    spans = [json.loads(line).get("seconds", {}) for line in (run / "timeline.jsonl").read_text().splitlines()]
    return {phase: sum(span.get(phase, 0) for span in spans) for phase in ("data", "compute", "eval", "save")}


def measure(script: str, *arguments: object, launcher: Sequence[str] = ()) -> Figures:
    """Run `script --one ARGUMENTS` in an empty folder, and return what it reported."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, str(Path(script).absolute()), "--one", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(folder, "figures.json").read_text())


def interleaved(names: Iterable[str], rounds: int, one: Callable[[str], Figures]) -> dict[str, Figures]:
    """The median of each figure over rounds in which every contestant runs once."""
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        for name, figures in runs.items():
            figures.append(one(name))
    return {name: {key: statistics.median(f[key] for f in each) for key in each[0]} for name, each in runs.items()}


def table(title: str, results: dict[str, Figures], ratio: str | None = None) -> None:
    """With `ratio`, adds each contestant's figure of that name over the first one's."""
    columns = list(dict.fromkeys(key for figures in results.values() for key in figures))
    print(f"\n{title}\n\n| | {' | '.join(columns + ['ratio'] * bool(ratio))} |")
    print("|---" * (1 + len(columns) + bool(ratio)) + "|")
    for name, figures in results.items():
        cells = [f"{figures[key]:.4g}" if key in figures else "" for key in columns]
        cells += [f"{figures[ratio] / next(iter(results.values()))[ratio]:.2f}x"] if ratio else []
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(one: Callable[..., Figures], compare: Callable[[], None]) -> None:
    if sys.argv[1:2] != ["--one"]:
        compare()
        return
    figures = one(*sys.argv[2:])
    if os.environ.get("RANK", "0") == "0":
        Path("figures.json").write_text(json.dumps(figures))
