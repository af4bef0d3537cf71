"""Babble with known syllables, for a first run and for tests: consonants and vowels from a formant synthesiser."""

import numpy as np
import scipy  # Its submodules load on first use.

from treadle.recipes.sylber.corpus import Corpus
from treadle.recipes.sylber.frames import HOP, RATE, Level
from treadle.recipes.sylber.metrics import Syllable

_VOWELS = {
    "a": (750, 1200, 2600),
    "e": (520, 1900, 2550),
    "i": (320, 2300, 3000),
    "o": (500, 850, 2500),
    "u": (330, 800, 2300),
}
_HUMS = {"m": (250, 1000, 2200), "n": (250, 1600, 2700)}
_HISSES = {"s": 5500, "sh": 3000, "t": 4200, "k": 1900}
_STOPS = ("t", "k")


def _resonate(source: np.ndarray, frequencies: list[float], bandwidth: float) -> np.ndarray:
    radius = np.exp(-np.pi * bandwidth / RATE)
    for frequency in frequencies:
        source = scipy.signal.lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * frequency / RATE), radius**2], source)
    return source / source.std() * scipy.signal.windows.tukey(len(source), min(1, 400 / len(source)))


def _sound(name: str, pitch: float, tract: float, rng: np.random.Generator) -> np.ndarray:
    size = int(RATE * (rng.uniform(0.09, 0.22) if name in _VOWELS else rng.uniform(0.04, 0.09)))
    if name in _HISSES:
        hiss = 0.25 * _resonate(rng.standard_normal(size), [_HISSES[name] * tract], 700)
        hiss[: size * 2 // 3 if name in _STOPS else 0] = 0
        return hiss
    cycles = np.cumsum(pitch * np.linspace(rng.uniform(0.9, 1.1), rng.uniform(0.9, 1.1), size) / RATE)
    voice = _resonate(cycles % 1 - 0.5, [formant * tract for formant in (_VOWELS | _HUMS)[name]], 110)
    return voice * (rng.uniform(0.6, 1.4) * scipy.signal.windows.tukey(size, 0.5) if name in _VOWELS else 0.25)


def utterance(seed: int) -> tuple[np.ndarray, list[Syllable]]:
    """About 3 seconds of one voice, and its syllables."""
    rng = np.random.default_rng(seed)
    pitch, tract = rng.uniform(90, 240), rng.uniform(0.9, 1.15)
    parts, syllables, position = [], [], 0
    for number in range(rng.integers(8, 14)):
        pause = int(RATE * rng.uniform(0.12, 0.3)) if not number or rng.random() < 0.08 else 0
        names = [str(rng.choice([*_HUMS, *_HISSES])), str(rng.choice([*_VOWELS]))]
        parts += [np.zeros(pause), *(_sound(name, pitch, tract, rng) for name in names)]
        start, position = position + pause, sum(map(len, parts))
        syllables.append((start / RATE, position / RATE, "".join(names)))
    samples = np.concatenate([*parts, np.zeros(RATE // 5)])
    hiss = rng.uniform(0.001, 0.005) * rng.standard_normal(len(samples))
    return (0.1 * (samples + hiss)).astype(np.float32), syllables


class _Samples(list[np.ndarray]):
    def __call__(self, index: int, start: int, stop: int) -> np.ndarray:
        return self[index][start:stop]


def generated(seeds: range, with_segments: bool) -> tuple[Corpus, dict[int, list[Syllable]]]:
    """Its first segments come from the envelope, as real audio's do. The syllables are for scoring."""
    audio, syllables = zip(*map(utterance, seeds), strict=True)
    frames, levels = np.array([len(each) // HOP for each in audio]), [Level.of([each]) for each in audio]
    corpus = Corpus(list(map(str, seeds)), _Samples(audio), frames, levels, None, f"generated {seeds}")
    if with_segments:
        corpus.segments = [corpus.find_segments(index) for index in range(len(audio))]
    return corpus, dict(enumerate(syllables))
