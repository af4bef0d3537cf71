"""Scores one video of any length in constant memory."""

import csv
import io
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

import treadle
from treadle.files import replacing
from treadle.imports import require
from treadle.media import frames
from treadle.media.outputs import REMEDY, output_folder
from treadle.recipes.ipad import pictures
from treadle.recipes.ipad.clips import require_frames
from treadle.recipes.ipad.findings import Curve, Interval, Scored, Worst, intervals
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.scoring import Calibration, Reading, cues, surroundings
from treadle.recipes.ipad.task import Detector

COLUMNS = ("frame", "seconds", "score", "flagged", "appearance", "timing", "phase")
PIXELS_PER_PASS = 2**19


def predict(run: treadle.Run, source: Path, output: Path | None) -> Path:
    """Write `scores.csv`, `intervals.csv`, `scores.png` and `worst.png`, and return their folder."""
    require("ipad", "av", "matplotlib")
    settings, footage = run.settings, _one_video(source)
    scene = Scene.from_assets(run.assets["scene"], settings.data.size)
    if not settings.data.any_rate:
        scene.check_rate(source, frames.frame_rate(footage))
    if output and source.resolve() in (output.resolve(), *output.resolve().parents):
        raise treadle.InputError(f"{output} is within the input. Name another folder with -o.")
    calibration = _calibration(run)
    task = Detector(settings.model, scene).eval()
    task.load_state_dict(run.weights())
    scored = score(task.to(run.device), calibration, frames.read_frames(footage, scene.shape), source)

    folder, curve, worst = output_folder(run.path, source, output), Curve(), Worst(settings.model.frames)
    with _table(folder / "scores.csv", COLUMNS) as rows, _table(folder / "intervals.csv", Interval._fields) as spans:

        def noted() -> Iterator[Scored]:
            for each in scored:
                flagged = int(each.score > calibration.threshold)
                rows((each.frame, each.seconds, each.score, flagged, each.appearance, each.timing, each.phase))
                curve.add(each)
                worst.add(each)
                yield each

        count = 0
        for interval in intervals(noted(), calibration.threshold, settings.model.frames):
            spans(interval)
            count += 1
        drawn = {
            "scores.png": pictures.timeline(curve, calibration.threshold, footage.path.resolve().name),
            "worst.png": pictures.heat_maps(worst.frames(), footage, calibration),
        }
    for name, figure in drawn.items():
        with replacing(folder / name, REMEDY) as file:
            figure.savefig(file, format="png")
    print(f"Frames: {curve.count:,}. Flagged intervals: {count:,}. The results are in {folder}.")
    return folder


def score(task: Detector, calibration: Calibration, stream: Iterable[frames.Frame], name: object) -> Iterator[Scored]:
    """Each frame's score, as validation would give it."""
    for appearance, timing, reading in cues(_readings(task, stream, name), task.settings, task.period):
        frame, errors = reading.tag
        total, appearance, timing = map(float, calibration.scores(appearance, timing))
        phase = reading.phase if task.period else None
        yield Scored(frame.index, frame.seconds, total, appearance, timing, phase, errors)


def _readings(task: Detector, stream: Iterable[frames.Frame], name: object) -> Iterator[Reading]:
    length, device = task.settings.frames, task.centre.device
    clips = surroundings(stream, length)
    for first in clips:
        require_frames(name, len(first[0]), length)
        batch = [first, *itertools.islice(clips, PIXELS_PER_PASS // (length * first[0][0].pixels[0].size))]
        pixels = torch.from_numpy(np.stack([[frame.pixels for frame in clip] for clip, _ in batch]))
        with torch.inference_mode():
            measured = task.measure(pixels.to(device), torch.tensor([place for _, place in batch], device=device))
        for (clip, place), error, phase, errors in zip(batch, *(each.cpu() for each in measured), strict=True):
            yield Reading(float(error), float(phase), (clip[place], errors.numpy()))


def _one_video(source: Path) -> frames.Footage:
    notes: list[str] = []
    first, *others = frames.find_footage(source, notes)
    if others:
        raise treadle.InputError(f"{source} holds {len(others) + 1} videos. Give one at a time, such as {first.path}.")
    for note in notes:
        print(note, file=sys.stderr)
    return first


def _calibration(run: treadle.Run) -> Calibration:
    """The stored one, unless these weights were never validated or overrides have changed what it depends on."""
    now, trained = run.settings, treadle.Run(run.path).settings
    same_data = now.data.model_dump(exclude={"any_rate"}) == trained.data.model_dump(exclude={"any_rate"})
    if run.metrics and now.model == trained.model and same_data:
        return Calibration.from_metrics(run.metrics)
    print("Setting the threshold for these weights and settings on the held-out footage.", file=sys.stderr)
    return Calibration.from_metrics(run.evaluate())


@contextmanager
def _table(path: Path, header: Iterable[str]) -> Iterator[Any]:
    """A function that writes a row. A figure that does not apply is an empty cell."""

    def cell(value: object) -> object:
        return (f"{value:.4f}" if math.isfinite(value) else None) if isinstance(value, float) else value

    with replacing(path, REMEDY) as file:
        writer = csv.writer(text := io.TextIOWrapper(file, "utf-8", newline="", write_through=True))
        writer.writerow(header)
        yield lambda row: writer.writerow(map(cell, row))
        text.detach()
