"""Examples: cropped and mixed for training, whole and clean for validation."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Dataset

from treadle.recipes.sylber.corpus import Corpus
from treadle.recipes.sylber.frames import FRAME_RATE, HOP, LONGEST, MARGIN
from treadle.recipes.sylber.metrics import Syllable
from treadle.recipes.sylber.settings import Data

_NOISE_GAIN, _UTTERANCE_GAIN, _MOST_SILENCED = (0.05, 0.7), (0.05, 0.2), 0.7


class Clip(NamedTuple):
    clean: np.ndarray
    noisy: np.ndarray
    spans: np.ndarray
    syllables: list[Syllable] | None = None


class Batch(NamedTuple):
    clean: Tensor
    """(batch, samples), with margins: what the teacher hears."""
    noisy: Tensor
    frames: Tensor
    """(batch,): how many of each row's frames are real."""
    spans: Tensor
    """(batch, segments, 2): the first segments, padded with [0, 0)."""
    syllables: list[list[Syllable]] | None


def stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    return pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True)


def collate(clips: Sequence[Clip]) -> Batch:
    clean, noisy, spans, syllables = zip(*clips, strict=True)
    teacher, student = (torch.nn.functional.pad(stacked(each), (MARGIN, MARGIN)) for each in (clean, noisy))
    frames = torch.tensor([len(samples) // HOP for samples in clean])
    return Batch(teacher, student, frames, stacked(spans), None if syllables[0] is None else list(syllables))


def pieces_of(corpus: Corpus) -> np.ndarray:
    """(pieces, 3): a recording's index, and a start and an end in frames. Long recordings are cut evenly."""
    frames = corpus.frames
    counts = -(-frames // LONGEST)
    index = np.repeat(np.arange(len(frames)), counts)
    rank = np.arange(len(index)) - np.searchsorted(index, index)
    return np.stack([index, *(frames[index] * (rank + n) // counts[index] for n in (0, 1))], 1)


class Pieces(Dataset[Clip]):
    """Validation examples. `syllables` has those of each recording that `pieces` names, by its index."""

    def __init__(self, corpus: Corpus, pieces: np.ndarray, syllables: dict[int, list[Syllable]] | None = None) -> None:
        self.corpus, self.pieces, self.syllables = corpus, pieces, syllables
        self.lengths, self.fingerprint = pieces[:, 2] - pieces[:, 1], corpus.fingerprint

    def __len__(self) -> int:
        return len(self.pieces)

    def clip(self, index: int, start: int, end: int) -> Clip:
        samples = self.corpus.read(index, start * HOP, end * HOP)
        spans = self.corpus.spans(index).clip(start, end) - start
        return Clip(samples, samples, spans[spans[:, 0] < spans[:, 1]])

    def __getitem__(self, number: int) -> Clip:
        index, start, end = self.pieces[number].tolist()
        clip = self.clip(index, start, end)
        if self.syllables is None:
            return clip
        low, high = start / FRAME_RATE, end / FRAME_RATE
        inside = [(max(a, low) - low, min(b, high) - low, label) for a, b, label in self.syllables[index]]
        return clip._replace(syllables=[each for each in inside if each[0] < each[1]])


class Joined(ConcatDataset[Clip]):
    def __init__(self, sets: Sequence[Pieces]) -> None:
        super().__init__(sets)
        self.lengths = np.concatenate([each.lengths for each in sets])


class Crops(Pieces):
    """Training examples. They draw from the global generators, which the stream seeds for each of its places."""

    def __init__(self, corpus: Corpus, pieces: np.ndarray, settings: Data, noise: Corpus | None) -> None:
        super().__init__(corpus, pieces)
        self.settings, self.noise = settings, noise
        self.lengths = np.minimum(self.lengths, round(settings.crop * FRAME_RATE))
        self.fingerprint += noise.fingerprint if noise else ""

    def crop(self, number: int, place: float) -> Clip:
        """`place`, from 0 to below 1, says where in the piece."""
        (index, start, end), length = self.pieces[number].tolist(), int(self.lengths[number])
        start += int(place * (end - start - length + 1))
        return self.clip(index, start, start + length)

    def __getitem__(self, number: int) -> Clip:
        clip = self.crop(number, random.random())
        if random.random() >= self.settings.mix_prob:
            return clip
        added = self._utterance if random.random() < self.settings.utterance_share else self._noise
        return clip._replace(noisy=clip.clean + added(len(clip.clean)))

    def _utterance(self, size: int) -> np.ndarray:
        # From the whole set and not from the batch, so that an example does not depend on how a step is cut.
        other = np.resize(self.crop(random.randrange(len(self)), random.random()).clean, size)
        silenced = int(size * random.uniform(0, _MOST_SILENCED))
        other[slice(silenced) if random.random() < 0.5 else slice(size - silenced, size)] = 0
        return other * random.uniform(*_UTTERANCE_GAIN)

    def _noise(self, size: int) -> np.ndarray:
        if self.noise is None:
            return coloured_noise(size, random.uniform(0, 2)) * random.uniform(*_NOISE_GAIN)
        index = random.randrange(len(self.noise.frames))
        start = random.randint(0, max(0, int(self.noise.frames[index]) * HOP - size))
        return np.resize(self.noise.read(index, start, start + size), size) * random.uniform(*_NOISE_GAIN)


def coloured_noise(size: int, slope: float) -> np.ndarray:
    """Of unit variance, with a power that falls as the frequency to the `slope`: white at 0, brown at 2."""
    spectrum = np.fft.rfft(np.random.standard_normal(size))
    noise = np.fft.irfft(spectrum * np.fft.rfftfreq(size).clip(min=0.004) ** (-slope / 2), size)
    return (noise / noise.std()).astype(np.float32)
