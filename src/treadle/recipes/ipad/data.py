"""The normal and the test footage that `data.*` names, or those of the generated line."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.media import frames, images
from treadle.recipes.ipad import layout
from treadle.recipes.ipad.clips import Video, hold_out, require_frames
from treadle.recipes.ipad.cycles import MAX_FRAMES, Cycles, find_cycles
from treadle.recipes.ipad.exam import Trial
from treadle.recipes.ipad.line import TIMING_FAULTS, Line, Take
from treadle.recipes.ipad.settings import Data


class Decoded(NamedTuple):
    videos: list[Video]
    fingerprint: str


class Normal(NamedTuple):
    train: list[Video]
    held_out: list[Video]
    cycles: Cycles | None


def training_footage(data: Data, notes: list[str]) -> Decoded:
    if path := layout.training_path(data):
        found = frames.find_footage(path, notes)
        return _decoded(found, _shape(data, _has_colour(found[0]) if data.colour is None else data.colour))
    notes.append("No data.train or data.root given: training on a generated production line.")
    takes = Line(data.line, data.size).normal()
    return Decoded([_generated(take, _shape(data, bool(data.colour))) for take in takes], f"line {data.line}")


def normal_footage(data: Data, train: list[Video], clip: int, notes: list[str]) -> Normal:
    """The training footage and `data.val` with their phases, parted into what trains and what is held out."""
    shape = train[0].frames.shape[1:]
    normal = train + (_decoded(frames.find_footage(data.val, notes), shape).videos if data.val else [])
    for video in normal:
        require_frames(video.name, len(video), clip)
    period = "video" if data.device and data.period == "auto" else data.period
    if period not in ("video", "none") and (count := sum(map(len, normal))) > MAX_FRAMES:
        raise InputError(
            f"Cycles are followed through {MAX_FRAMES:,} frames at most, not {count:,}. Give less footage."
        )
    cycles = find_cycles((video.frames for video in normal), period, len(train))
    if cycles is None:
        notes.append("No cycle, so only appearance is scored. If the footage has one, give its frames as data.period.")
    else:
        found = "Each video is taken for one cycle, of" if cycles.cut else "The footage repeats in cycles of"
        notes.append(f"{found} about {cycles.period:.1f} frames.")
        normal = [replace(video, phases=phases) for video, phases in zip(normal, cycles.phases, strict=True)]
    if data.val:
        return Normal(normal[: len(train)], normal[len(train) :], cycles)
    return Normal(*hold_out(normal, data.val_fraction, bool(cycles and cycles.cut)), cycles)


def trials(data: Data, shape: images.Shape, notes: list[str]) -> list[Trial]:
    if paths := layout.test_paths(data):
        return _labelled(*paths, shape, notes)
    return [
        Trial(_generated(take, shape), take.faulty, "timing" if take.fault in TIMING_FAULTS else "appearance")
        for take in (Line(data.line, data.size).tests() if data.generated else [])
    ]


def _labelled(path: Path, label_path: Path, shape: images.Shape, notes: list[str]) -> list[Trial]:
    found = frames.find_footage(path, notes)
    videos = _decoded(found, shape).videos
    labels = layout.read_labels(label_path, found, list(map(len, videos)), notes)
    if len(np.unique(np.concatenate(labels))) == 1:
        notes.append("All test frames have the same label, so there is no AUC.")
    return [Trial(*pair) for pair in zip(videos, labels, strict=True)]


def _shape(data: Data, colour: bool) -> images.Shape:
    return (3 if colour else 1, *data.size)


def _has_colour(footage: frames.Footage) -> bool:
    (frame,) = frames.read_frames(footage, (3, 64, 64), [0])
    return bool(np.ptp(frame.pixels, axis=0).max() > 8)  # Compression tints grey a little.


def _decoded(found: Sequence[frames.Footage], shape: images.Shape) -> Decoded:
    arrays = frames.cached_frames(found, shape)
    videos = [
        Video(str(each.path), arrays, number, range(arrays.lengths[number]), each.path, frames.frame_rate(each))
        for number, each in enumerate(found)
    ]
    return Decoded(videos, arrays.fingerprint)


def _generated(take: Take, shape: images.Shape) -> Video:
    return Video("A generated video", [take.frames.repeat(shape[0], 1)], 0, range(len(take.frames)))
