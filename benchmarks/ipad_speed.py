"""Training clips a second of the ipad recipe's default model: Treadle against a loop that decodes each clip's JPEGs.

All rates leave out start-up and the first steps. Treadle's one decoding of the footage is part of its start-up,
which is shown apart. One round takes about two minutes; ROUNDS=3 gives medians.
"""

import functools
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import treadle
from treadle.recipes.ipad.line import CYCLE, Line
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.settings import Data, Model
from treadle.recipes.ipad.task import Detector

from harness import Figures, interleaved, main, measure, table

SOURCES = [(360, 240), (640, 480), (1280, 720)]
VIDEOS, BATCH, WARM_UP, STEPS = 5, 8, 4, 24
MODEL, (HEIGHT, WIDTH) = Model(), Data().size


class JpegClips:
    def __init__(self, folder: str) -> None:
        self.videos = [sorted(video.iterdir()) for video in sorted(Path(folder).iterdir())]

    def __len__(self) -> int:
        return VIDEOS * CYCLE

    def __getitem__(self, index: int) -> dict[str, object]:
        video, start = divmod(index, CYCLE)
        files = (self.videos[video][(start + at) % CYCLE] for at in range(MODEL.frames))
        frames = [Image.open(file).convert("L").resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR) for file in files]
        return {"frames": np.stack(frames)[:, None], "phase": np.float32((start + MODEL.frames // 2) / CYCLE % 1)}


def plain(folder: str, workers: int, threads: int) -> list[float]:
    torch.set_num_threads(threads)
    task = Detector(MODEL, Scene(np.full((1, HEIGHT, WIDTH), 110, np.uint8), 30, 1, 1, CYCLE, None))
    optimizer, times = torch.optim.AdamW(task.parameters(), 4e-3), []
    loader = DataLoader(JpegClips(folder), BATCH, shuffle=True, num_workers=workers)
    for batch in itertools.islice(loader, WARM_UP + STEPS):
        optimizer.zero_grad()
        sum(value for name, value in task(batch).items() if name.startswith("loss")).backward()
        torch.nn.utils.clip_grad_norm_(task.parameters(), 1)
        optimizer.step()
        times.append(time.perf_counter())
    return times


def ours(folder: str) -> list[float]:
    os.environ["TREADLE_CACHE"], times = str(Path("cache").absolute()), []
    overrides = [
        f"data.train={folder}",
        "data.period=video",
        f"steps={WARM_UP + STEPS + 1}",
        "log_every=1",
        "device=cpu",
    ]
    treadle.train(
        "ipad", overrides, observers=[lambda record: record.kind == "log" and times.append(time.perf_counter())]
    )
    return times


def one(folder: str, name: str) -> Figures:
    began = time.perf_counter()
    times = ours(folder) if name == "Treadle" else plain(folder, *(int(w) for w in name.split() if w.isdigit()))
    rate = STEPS * BATCH / (times[WARM_UP + STEPS - 1] - times[WARM_UP - 1])
    return {"clips/s": rate, "seconds to the first step": times[0] - began}


def write_frames(folder: Path, size: tuple[int, int]) -> None:
    """Colour JPEGs of quality 90, with a camera's noise at their full size."""
    random = np.random.default_rng(0)
    noise = random.normal(0, 2, (size[1], size[0], 1)).round()
    for number, take in enumerate(Line(0, (120, 160)).normal(VIDEOS, CYCLE)):
        (folder / str(number)).mkdir()
        for index, frame in enumerate(take.frames):
            picture = np.asarray(Image.fromarray(frame[0]).resize(size))[..., None] + noise
            Image.fromarray(picture.clip(0, 255).astype(np.uint8).repeat(3, 2)).save(
                folder / str(number) / f"{index:03}.jpg", quality=90
            )


def compare() -> None:
    cores = os.cpu_count() or 1
    layouts = dict.fromkeys([(0, cores), (max(1, cores // 2), max(1, cores // 2)), (cores, 1)])
    names = [f"plain, {workers} workers, {threads} threads" for workers, threads in layouts]
    for size in SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            write_frames(Path(folder), size)
            results = interleaved([*names, "Treadle"], 1, functools.partial(measure, __file__, folder))
        best_first = sorted(names, key=lambda name: -results[name]["clips/s"])
        table(f"Frames of {size[0]}x{size[1]}", {name: results[name] for name in [*best_first, "Treadle"]}, "clips/s")


if __name__ == "__main__":
    main(one, compare)
