"""From audio to the encoder's input: filter banks, augmentation, stacking (LFR) and normalising (CMVN)."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import treadle
from treadle.media.audio import RATE, audio_blocks
from treadle.media.cache import Arrays, Source, cached
from treadle.media.fbank import bin_centres, dither_power, fbank
from treadle.media.text import read_text
from treadle.recipes.paraformer.settings import Augment, Shape

FRAMES_PER_SECOND = 100
_CMVN_UTTERANCES = 5000
_LEAST_SPREAD = 1.0
"""Of a log energy. A band that is empty in training, as above telephone speech, must not be amplified."""


def filter_banks(blocks: Iterable[np.ndarray], shape: Shape) -> Iterator[np.ndarray]:
    """(frames, bins) for each block of samples. Joined, they are those of the joined samples."""
    floor = _floor(shape.bins, shape.dither)
    left = np.empty(0, np.float32)
    for block in blocks:
        samples = np.concatenate([left, block])
        frames = fbank(torch.from_numpy(samples), RATE, shape.bins)
        left = samples[len(frames) * RATE // FRAMES_PER_SECOND :]
        yield torch.logaddexp(frames, floor).numpy()


@functools.lru_cache
def _floor(bins: int, dither: float) -> torch.Tensor:
    return (dither_power(RATE, bins) * dither**2).log()


def cached_filter_banks(sources: Sequence[Source], shape: Shape) -> Arrays:
    kind = f"{shape.bins} filter banks, dither {shape.dither}"
    return cached(kind, sources, lambda source: filter_banks(audio_blocks(source.files[0]), shape))


@functools.lru_cache(16)
def _stacking(outputs: int, lfr_m: int, lfr_n: int) -> np.ndarray:
    return np.arange(outputs)[:, None] * lfr_n + np.arange(lfr_m) - (lfr_m - 1) // 2


def stack(frames: np.ndarray, shape: Shape) -> np.ndarray:
    """(frames, bins) to (frames / lfr_n rounded up, lfr_m, bins). The first and last frames repeat as needed."""
    outputs = -(-len(frames) // shape.lfr_n)
    return frames.take(_stacking(1 << outputs.bit_length(), shape.lfr_m, shape.lfr_n)[:outputs], 0, mode="clip")


@dataclass
class Cmvn:
    """One value for each of a stacked frame's."""

    shift: list[float]
    scale: list[float]

    @classmethod
    def fit(cls, arrays: Arrays, ids: np.ndarray, shape: Shape) -> "Cmvn":
        ids = ids[:: -(-len(ids) // _CMVN_UTTERANCES)]
        parts = (arrays[index].astype(np.float64) for index in ids)
        mean, square = np.sum([(part.sum(0), (part**2).sum(0)) for part in parts], 0) / arrays.lengths[ids].sum()
        spread = np.sqrt(np.maximum(square - mean**2, _LEAST_SPREAD**2))
        return cls(np.tile(-mean, shape.lfr_m).round(6).tolist(), np.tile(1 / spread, shape.lfr_m).round(6).tolist())

    @classmethod
    def read(cls, path: Path, shape: Shape) -> "Cmvn":
        text, size, rows = read_text(path), shape.bins * shape.lfr_m, []
        for name in ("AddShift", "Rescale"):
            found = re.search(rf"<{name}>[^\[]*\[([^\]]*)\]", text)
            try:
                rows.append([float(value) for value in found[1].split()] if found else [])
            except ValueError as error:
                raise treadle.InputError(f"{path}, after <{name}>: {error}. Give an am.mvn file.") from None
            if len(rows[-1]) != size or not np.isfinite(rows[-1]).all():
                raise treadle.InputError(
                    f"{path} has {len(rows[-1])} values after <{name}>, and {size} finite ones are needed: "
                    f"{shape.bins} bins times model.lfr_m. Give the am.mvn that was made for this front end."
                )
        return cls(*rows)

    def as_kaldi(self) -> str:
        size, lines = len(self.shift), ["<Nnet>"]
        lines += [f"<Splice> {size} {size}", "[ 0 ]"]
        for name, values in (("AddShift", self.shift), ("Rescale", self.scale)):
            lines += [f"<{name}> {size} {size}", f"<LearnRateCoef> 0 [ {' '.join(map(repr, values))} ]"]
        return "\n".join([*lines, "</Nnet>", ""])


@functools.lru_cache(256)
def _warp(bins: int, speed: float) -> torch.Tensor:
    """(bins, bins): each new bin as a blend of the two that were at its frequency divided by `speed`."""
    hertz, places = bin_centres(RATE, bins).numpy(), np.arange(bins)
    return torch.from_numpy(1 - np.abs(places[:, None] - np.interp(hertz / speed, hertz, places))).clamp(min=0).float()


def at_speed(frames: np.ndarray, speed: float, tempo: float = 1) -> np.ndarray:
    """What resampling does to a spectrogram: time shrinks by `speed`, and frequencies grow by it."""
    size = max(1, round(len(frames) / (speed * tempo)))
    # Nearest frames, since blending two would blur onsets that are sharp in real speech.
    chosen = frames.take(np.arange(len(frames), (2 * size + 1) * len(frames), 2 * len(frames)) // (2 * size), 0)
    return torch.mm(torch.from_numpy(chosen), _warp(frames.shape[1], round(speed, 2))).numpy()


class Frontend:
    """Filter banks, (frames, bins), to features, (frames / lfr_n, lfr_m * bins)."""

    def __init__(self, shape: Shape, cmvn: Cmvn) -> None:
        self.shape = shape
        self._shift, self._scale = np.array([cmvn.shift, cmvn.scale], np.float32)
        orders = np.arange(6)[:, None]
        self._ripples = np.tile(np.cos(orders * np.linspace(0, np.pi, shape.bins)) / (orders + 1) ** 0.5, shape.lfr_m)

    def __call__(self, frames: np.ndarray, augment: Augment | None = None) -> np.ndarray:
        """Augmentation draws from NumPy's global generator, which the stream seeds."""
        shift = self._shift
        if augment and (augment.speed or augment.tempo):
            speed, tempo = 2 * np.random.random() - 1, 2 * np.random.random() - 1
            frames = at_speed(frames, 1 + augment.speed * speed, 1 + augment.tempo * tempo)
        if augment and augment.colour:
            shift = shift + (np.random.normal(0, augment.colour, 6) @ self._ripples).astype(np.float32)
        features = stack(frames, self.shape).reshape(-1, len(shift))
        features += shift
        features *= self._scale
        if augment:
            self._mask(features.reshape(-1, self.shape.bins), augment)
        return features

    def _mask(self, rows: np.ndarray, augment: Augment) -> None:
        """SpecAug in place, on the stacked frames laid one after another."""

        def stretches(count: int, widest: float, size: int) -> Iterator[slice]:
            for _ in range(count):
                width = int(np.random.random() * widest)
                start = int(np.random.random() * (size - width + 1))
                yield slice(start, start + width)

        for bins in stretches(augment.frequency_masks, augment.frequency_width * self.shape.bins, self.shape.bins):
            rows[:, bins] = 0
        widest = min(augment.time_width * self.shape.lfr_m // self.shape.lfr_n, len(rows) // 5)
        for frames in stretches(augment.time_masks, widest, len(rows)):
            rows[frames] = 0
