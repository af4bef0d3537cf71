"""What a run folder says about its run, as data for the page."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from treadle.errors import InputError, brief
from treadle.layout import CONFIG, ENVIRONMENT, METRICS, TIMELINE
from treadle.redaction import without_secrets
from treadle.tracking.report import logs
from treadle.tracking.report.curves import Curve

_PHASES = ("data", "compute", "save", "eval")


def run_folders(paths: Sequence[Path]) -> list[Path]:
    """Each run once. A folder of runs, such as a sweep's, stands for all of them."""
    folders: list[Path] = []
    for path in (path.expanduser() for path in paths):
        found = [*path.glob(METRICS)] or sorted(path.glob(f"*/{METRICS}"))
        found = found or [*path.glob(ENVIRONMENT)]
        if not found:
            fault = "holds no metrics.jsonl" if path.exists() else "does not exist"
            raise InputError(f"{path} {fault}. Give a run folder, or a folder of runs.")
        folders += [file.parent.resolve() for file in found]
    if not folders:
        raise InputError("A report needs at least one run folder.")
    return list(dict.fromkeys(folders))


def read_run(folder: Path, most_marks: int) -> dict[str, Any]:
    """JSON data, but for `curves`, which holds a `Curve` for each name."""
    settings = _document(folder / CONFIG)
    run: dict[str, Any] = {"status": "not started", "step": 0, "seconds": {}, "curves": {}, "final": None}
    run["settings"] = dict(_flat({k: v for k, v in settings.items() if k not in ("run_dir", "trackers")}))
    run["facts"] = dict(_flat(_document(folder / ENVIRONMENT)))
    marks: list[tuple[int, str, str]] = []
    for name, read in ((TIMELINE, _read_timeline), (METRICS, _read_metrics)):
        if (folder / name).is_file():
            marks += read(folder / name, run)
    run["counts"], run["marks"] = {}, []
    for kind in dict.fromkeys(mark[1] for mark in marks):
        alike = [mark for mark in marks if mark[1] == kind]
        run["counts"][kind] = len(alike)
        run["marks"] += alike[:: math.ceil(len(alike) * 4 / most_marks)]
    run["marks"].sort(key=lambda mark: mark[0])
    return run


def _document(path: Path) -> dict[str, Any]:
    try:
        return dict((json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes()) or {})
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Restore or remove that file.") from None


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names and their values as text. Reports get passed around, so secrets stay out."""
    if isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else str(key))
    else:
        value = without_secrets(value, name.rpartition(".")[2])
        text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        yield name, text if len(text) <= 300 else text[:300] + "…"


def _read_metrics(path: Path, run: dict[str, Any]) -> Iterator[tuple[int, str, str]]:
    last = 0
    for name, steps, values in logs.series(path):
        curve = Curve.of(steps, values)
        if len(curve.steps):
            last = max(last, int(curve.steps[-1]))
            if name not in ("epoch", "skipped"):
                run["curves"][name] = curve
    run["step"] = max(run["step"], last)
    for row in logs.events(path):
        step, event = row.pop("step"), str(row.pop("event"))
        if event != "final":
            details = ", ".join(f"{key} {text}" for key, text in _flat(row))[:120]
            yield step, "skipped step" if event == "non-finite" else event, details
        elif step >= last:  # Otherwise the run was extended since.
            scores = {k: v for k, v in row.items() if isinstance(v, (int, float)) and math.isfinite(v)}
            run["final"] = {"weights": str(row.get("weights", "last")), "values": scores}
    if logs.mentions(path, "stage"):  # Rows count stages from 0, and people from 1.
        types = dict.fromkeys(("step", "stage"), "BIGINT")
        starts = logs.columns(path, types, "min(step), stage", "WHERE step >= 0 AND stage > 0 GROUP BY 2")
        yield from ((int(step), "stage", f"number {stage + 1}") for step, stage in zip(*starts, strict=True))


def _read_timeline(path: Path, run: dict[str, Any]) -> Iterator[tuple[int, str, str]]:
    types = dict.fromkeys(("step", "time", "examples_per_second"), "DOUBLE")
    types |= {"event": "VARCHAR", "reason": "VARCHAR", "seconds": f"STRUCT({' DOUBLE, '.join(_PHASES)} DOUBLE)"}
    select = "step, time, examples_per_second, event, coalesce(reason, ''), seconds.*"
    steps, times, speeds, events, reasons, *phases = logs.columns(
        path, types, select, "WHERE isfinite(step) AND event IS NOT NULL"
    )
    if not len(steps):
        return
    run["step"] = int(steps[-1])
    run["status"] = {"finish": "finished", "pause": "paused"}.get(events[-1], "running or crashed")
    if len((speed := Curve.of(steps, speeds)).steps):
        run["curves"]["examples_per_second"] = speed
    seconds = {name: float(np.nansum(spent)) for name, spent in zip(_PHASES, phases, strict=True)}
    alive = float(np.nansum(np.diff(times)[events[1:] != "start"]))
    run["seconds"] = {**seconds, "other": max(0.0, alive - sum(seconds.values()))}
    for row in np.flatnonzero(events != "progress"):
        if events[row] == "pause":
            yield int(steps[row]), "pause", reasons[row][:120]
        elif events[row] == "start" and row and events[row - 1] not in ("pause", "finish"):
            reached = max(steps[row - 1], steps[row])  # A checkpoint may be newer than the last row.
            yield int(reached), "crash", f"resumed from step {int(steps[row])}"
