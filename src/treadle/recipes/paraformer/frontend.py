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


def stack(frames: np.ndarray, shape: Shape) -> np.ndarray:
    """(frames, bins) to (frames / lfr_n rounded up, lfr_m, bins). The first and last frames repeat as needed."""
    index = np.arange(0, len(frames), shape.lfr_n)[:, None] + np.arange(shape.lfr_m) - (shape.lfr_m - 1) // 2
    return frames.take(index, 0, mode="clip")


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


class Frontend:
    """Filter banks, (frames, bins), to features, (frames / lfr_n, lfr_m * bins)."""

    def __init__(self, shape: Shape, cmvn: Cmvn) -> None:
        self.shape = shape
        self._shift, self._scale = np.array([cmvn.shift, cmvn.scale], np.float32).reshape(2, shape.lfr_m, shape.bins)
        self._hertz = bin_centres(RATE, shape.bins).numpy()
        self._ripples = (
            np.cos(np.arange(6)[:, None] * np.linspace(0, np.pi, shape.bins)) / np.arange(1, 7)[:, None] ** 0.5
        )

    def __call__(self, frames: np.ndarray, augment: Augment | None = None) -> np.ndarray:
        """Augmentation draws from NumPy's global generator, which the stream seeds."""
        if augment:
            speed = 1 + augment.speed * np.random.uniform(-1, 1)
            frames = self.at_speed(frames, speed, 1 + augment.tempo * np.random.uniform(-1, 1))
            frames += (augment.colour * np.random.standard_normal(6) @ self._ripples).astype(np.float32)
        features = stack(frames, self.shape)
        features += self._shift
        features *= self._scale
        if augment:
            self._mask(features, augment)
        return features.reshape(len(features), -1)

    def at_speed(self, frames: np.ndarray, speed: float, tempo: float = 1) -> np.ndarray:
        """What resampling does to a spectrogram: time shrinks by `speed`, and frequencies grow by it."""
        times = np.linspace(0, len(frames) - 1, max(1, round(len(frames) / (speed * tempo))))
        bins = np.arange(self.shape.bins)
        blend = 1 - np.abs(bins[:, None] - np.interp(self._hertz / speed, self._hertz, bins))
        # Nearest frames, since blending two would blur onsets that are sharp in real speech.
        chosen = torch.from_numpy(frames[times.round().astype(int)])
        return (chosen @ torch.from_numpy(blend.clip(0)).float()).numpy()

    def _mask(self, features: np.ndarray, augment: Augment) -> None:
        """SpecAug, on (frames, lfr_m, bins) in place."""

        def stretches(count: int, widest: float, size: int) -> Iterator[slice]:
            for width, place in np.random.random((count, 2)).tolist():
                width = int(width * min(widest, size))
                start = int(place * (size - width + 1))
                yield slice(start, start + width)

        for bins in stretches(augment.frequency_masks, augment.frequency_width * self.shape.bins, self.shape.bins):
            features[:, :, bins] = 0
        rows = features.reshape(-1, self.shape.bins)
        widest = min(augment.time_width * self.shape.lfr_m // self.shape.lfr_n, len(rows) // 5)
        for frames in stretches(augment.time_masks, widest, len(rows)):
            rows[frames] = 0
