"""The segmenter against the `sylber` package's on training batches, and prediction on an hour of audio.

pip install --no-deps sylber && python benchmarks/sylber_speed.py
"""

import importlib.util
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import treadle
from treadle.recipes.sylber.frames import RATE
from treadle.recipes.sylber.generated import utterance
from treadle.recipes.sylber.segmenter import segment

import harness

BATCHES = {"paper": (100, 250, 768), "default": (8, 125, 40)}
NORM, MERGE = 2.6, 0.8


def features(rows: int, frames: int, width: int) -> np.ndarray:
    """Like a trained teacher's: a noisy vector for each syllable, blurred at its ends, and a pause now and then."""
    rng = np.random.default_rng(0)
    syllables = np.cumsum(rng.random((rows, frames)) < 4.5 / 50, 1)
    vectors = rng.standard_normal((rows, frames, width), np.float32) * (rng.random((rows, frames, 1)) > 0.1)
    x = np.take_along_axis(vectors, syllables[..., None], 1)
    x = 0.75 * x + 0.25 * np.roll(x, 1, 1) + 0.2 * rng.standard_normal(x.shape, np.float32)
    return (x * 6 / width**0.5).astype(np.float32)


def segmenting(who: str, batch: str) -> harness.Figures:
    # The package's __init__ needs its dependencies, and this one file does not.
    package = Path(importlib.util.find_spec("sylber").origin).parent
    published = runpy.run_path(str(package / "utils" / "segment_utils.py"))["get_segment"]
    x = features(*BATCHES[batch])
    ways = {
        "treadle": lambda: segment(x, [x.shape[1]] * len(x), NORM, MERGE),
        "sylber": lambda: [published(row, NORM, MERGE) for row in x],
    }
    assert [each.tolist() for each in ways["treadle"]()] == [each.tolist() for each in ways["sylber"]()]
    times = []
    for _ in range(3 if batch == "paper" else 30):
        start = time.process_time()
        ways[who]()
        times.append(time.process_time() - start)
    return {"milliseconds": 1000 * float(np.median(times))}


def predicting(run: str, minutes: str) -> harness.Figures:
    minute = np.concatenate([utterance(seed)[0] for seed in range(30)])[: 60 * RATE]
    with soundfile.SoundFile("long.wav", "w", RATE, 1) as file:
        for _ in range(int(minutes)):
            file.write(minute)
    start = time.process_time()
    treadle.Run(run).predict("long.wav", "out")
    return {"seconds": time.process_time() - start, "peak MB": harness.peak_megabytes()}


def one(kind: str, *arguments: str) -> harness.Figures:
    return {"segment": segmenting, "predict": predicting}[kind](*arguments)


def compare() -> None:
    for batch, shape in BATCHES.items():
        results = harness.interleaved(
            ("treadle", "sylber"), 3, lambda who, batch=batch: harness.measure(__file__, "segment", who, batch)
        )
        harness.table(f"Segmenting a batch of the {batch} preset, {shape}; the goal is 5x", results, "milliseconds")
    with tempfile.TemporaryDirectory() as run:
        treadle.train("sylber", [f"run_dir={run}", "quiet=true", "stages=[{steps: 50}]"])
        lengths = {f"{minutes} minutes": harness.measure(__file__, "predict", run, minutes) for minutes in (5, 60)}
    harness.table("Predicting one file with the small encoder", lengths)


if __name__ == "__main__":
    harness.main(one, compare)
