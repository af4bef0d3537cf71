"""Utterances as examples and batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

import treadle
from treadle.errors import listed
from treadle.media.cache import Arrays
from treadle.recipes.paraformer.corpus import Utterance
from treadle.recipes.paraformer.frontend import FRAMES_PER_SECOND, Frontend, cached_filter_banks
from treadle.recipes.paraformer.settings import Augment, Shape
from treadle.recipes.paraformer.task import Batch
from treadle.recipes.paraformer.text import END, Vocabulary

_TOO_LONG = "Cut such files to {:g} s or raise data.max_seconds. In training, data.skip_long=true leaves them out."


class Corpus(NamedTuple):
    """Those of some utterances that `ids` picks."""

    utterances: Sequence[Utterance]
    banks: Arrays
    ids: np.ndarray

    @classmethod
    def load(cls, utterances: Sequence[Utterance], shape: Shape, max_seconds: float, skip_long: bool) -> "Corpus":
        banks = cached_filter_banks([utterance.source for utterance in utterances], shape)
        seconds = banks.lengths / FRAMES_PER_SECOND
        long = seconds > max_seconds
        for bad, remedy in (
            (long & (not skip_long or long.all()), _TOO_LONG.format(max_seconds)),
            (seconds == 0, "Remove such entries: under 25 ms, there is nothing to hear."),
        ):
            sources = [(utterances[index].source, seconds[index]) for index in np.flatnonzero(bad).tolist()]
            if lines := [source.blame(f"{source.files[0]} lasts {length:g} s.") for source, length in sources]:
                raise treadle.InputError(listed(lines, separator="\n") + "\n" + remedy)
        return cls(utterances, banks, np.flatnonzero(~long))

    def hold_out(self, count: int) -> tuple["Corpus", "Corpus"]:
        """By a hash of the key, so the same utterances are held out wherever the files lie and whatever the seed."""
        hashes = [xxhash.xxh3_64_intdigest(self.utterances[index].key.encode()) for index in self.ids]
        order = self.ids[np.argsort(np.array(hashes, np.uint64), kind="stable")]
        return self._replace(ids=np.sort(order[count:])), self._replace(ids=np.sort(order[:count]))

    @property
    def texts(self) -> list[str]:
        return [self.utterances[index].text for index in self.ids]


Example = tuple[np.ndarray, np.ndarray, np.ndarray]


class Speech:
    """Each example is its features, its token ids and its transcript's bytes."""

    def __init__(self, corpus: Corpus, frontend: Frontend, vocabulary: Vocabulary, augment: Augment | None) -> None:
        self._banks, self._ids, self._texts = corpus.banks, corpus.ids, corpus.texts
        self._frontend, self._vocabulary, self._augment = frontend, vocabulary, augment
        self.lengths = corpus.banks.lengths[corpus.ids]
        """In 10 ms frames, as FunASR's `source_len` is."""
        self.fingerprint = xxhash.xxh3_128_hexdigest(ascii([corpus.banks.fingerprint, self._texts]).encode())

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Example:
        text, features = self._texts[index], self._frontend(self._banks[self._ids[index]], self._augment)
        return features, np.array(self._vocabulary.encode(text), np.int64), np.frombuffer(text.encode(), np.uint8)


def padded(arrays: Sequence[np.ndarray], value: int = 0, extra: int = 0) -> tuple[Tensor, Tensor]:
    """The arrays in one tensor, and their lengths."""
    lengths = [len(array) for array in arrays]
    joined = np.full((len(arrays), max(lengths) + extra, *arrays[0].shape[1:]), value, arrays[0].dtype)
    for row, array in enumerate(arrays):
        joined[row, : len(array)] = array
    return torch.from_numpy(joined), torch.from_numpy(np.array(lengths, np.int64))


def collate(examples: list[Example]) -> Batch:
    features, targets, texts = zip(*examples, strict=True)
    return Batch(*padded(features), *padded(targets, END, extra=1), padded(texts)[0])
