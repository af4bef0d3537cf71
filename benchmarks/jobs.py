"""A short job for each recipe, on generated files. `scale` multiplies the data, the steps and the input to predict."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Job(NamedTuple):
    overrides: list[str]
    source: str
    """What to predict on."""
    output: str


def classifier(scale: int) -> Job:
    values = np.random.default_rng(0).normal(size=(5000 * scale, 12))
    table = np.column_stack([values, values[:, :3].sum(1) > 0])
    np.savetxt("table.csv", table, "%.4g", ",", header=",".join("abcdefghijkly"), comments="")
    return Job(
        ["data.train=table.csv", "data.target=y", f"steps={40 * scale}", "batch_size=128"], "table.csv", "out.csv"
    )


def _speech(scale: int) -> None:
    from treadle.recipes.paraformer.generated import write_corpus

    write_corpus(Path("speech"), {"train": 100 * scale, "new": 10 * scale})


def paraformer(scale: int) -> Job:
    _speech(scale)
    return Job(["data.train=speech/train.jsonl", f"steps={10 * scale}"], "speech/new", "out.csv")


def sylber(scale: int) -> Job:
    _speech(scale)
    return Job(
        ["data.train=speech/train", f"stages.0.steps={8 * scale}", f"stages.1.steps={2 * scale}"], "speech/new", "out"
    )


def ipad(scale: int) -> Job:
    from treadle.media.video import write_video
    from treadle.recipes.ipad.line import Line

    for number, name in enumerate(("normal.mp4", "new.mp4")):
        write_video(Path(name), Line(0).take(number, (400, 100)[number] * scale).frames)
    return Job(["data.train=normal.mp4", f"steps={10 * scale}"], "new.mp4", "out")


def famos(scale: int) -> Job:
    import trimesh

    cabinet, door = (
        trimesh.creation.box((1, 0.5, 1)),
        trimesh.creation.box((1, 0.02, 1)).apply_translation((0, -0.26, 0)),
    )
    turn = trimesh.transformations.rotation_matrix(-0.8, (0, 0, 1), (-0.5, -0.26, 0))
    states = [(cabinet + each).sample(10_000 * scale) for each in (door, door.copy().apply_transform(turn))]
    np.savez("reconstruction.npz", points=np.concatenate(states), state_offsets=np.arange(3) * 10_000 * scale)
    return Job([f"steps={2 * scale}", f"data.val_objects={3 * scale}"], "reconstruction.npz", "out")


JOBS: dict[str, Callable[[int], Job]] = {job.__name__: job for job in (classifier, paraformer, ipad, sylber, famos)}
