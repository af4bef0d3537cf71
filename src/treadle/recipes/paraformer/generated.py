"""A small corpus of synthetic speech: words that are runs of vowels, said by voices of many sizes."""

import json
from pathlib import Path

import numpy as np
import soundfile

from treadle.media.audio import RATE
from treadle.media.cache import made_once

_FORMANTS = {"a": (750, 1250, 2600), "e": (500, 1900, 2600), "i": (290, 2300, 3100), "o": (480, 850, 2500)}
_FORMANTS |= {"u": (310, 750, 2300), "m": (250, 1300, 2100)}
WORDS = ("ama", "emi", "imo", "omu", "uma", "mia", "meo", "mau", "aoi", "eua", "iae", "oie")


def speak(words: list[str], rng: np.random.Generator) -> np.ndarray:
    """Three gliding formants, beating at the voice's pitch, over noise."""
    size, pitch, pace = rng.uniform(0.88, 1.15), rng.uniform(90, 240), rng.uniform(0.07, 0.12)
    parts = [np.zeros(int(RATE * rng.uniform(0.1, 0.3)))]
    for word in words:
        times = np.arange(int(RATE * pace * len(word) * rng.uniform(0.85, 1.15))) / RATE
        targets = np.repeat([_FORMANTS[letter] for letter in word], 2, 0) * size * rng.normal(1, 0.02, 3)
        tracks = [np.interp(times, np.linspace(0, times[-1], len(targets)), track) for track in targets.T]
        voice = np.array([1, 0.5, 0.25]) @ np.sin(2 * np.pi / RATE * np.cumsum(tracks, 1))
        envelope = np.minimum(times, times[::-1]).clip(0, 0.03) / 0.03 * (1 + np.cos(2 * np.pi * pitch * times))
        parts += [voice * envelope * rng.uniform(0.03, 0.2), np.zeros(int(RATE * rng.uniform(0.02, 0.2)))]
    samples = np.concatenate(parts)
    return samples + rng.normal(0, rng.uniform(0.001, 0.01), len(samples))


def write_corpus(folder: Path, sizes: dict[str, int]) -> None:
    """For each name, a manifest and a folder of that many WAV files, with none to five words in each."""
    rng = np.random.default_rng(0)
    for name, size in sizes.items():
        (folder / name).mkdir(parents=True)
        with (folder / f"{name}.jsonl").open("w") as manifest:
            for index in range(size):
                words, source = rng.choice(WORDS, rng.integers(6)).tolist(), f"{name}/{index:04}.wav"
                soundfile.write(folder / source, speak(words, rng), RATE)
                print(
                    json.dumps({"key": f"{name}-{index:04}", "source": source, "target": " ".join(words)}),
                    file=manifest,
                )


def generated_corpus() -> Path:
    return made_once("generated/paraformer-1", lambda folder: write_corpus(folder, {"train": 1000, "val": 200}))
