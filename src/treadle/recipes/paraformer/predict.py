"""Transcripts of a file, a folder or a manifest, in its order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import treadle
from treadle.errors import listed
from treadle.files import replacing
from treadle.media.audio import SUFFIXES, audio_blocks, find_audio
from treadle.media.cache import Source
from treadle.media.export import check_destination, write_table
from treadle.media.outputs import refuse_overwriting
from treadle.media.table import Text
from treadle.recipes.paraformer.bundle import Bundle
from treadle.recipes.paraformer.corpus import read_corpus
from treadle.recipes.paraformer.data import padded
from treadle.recipes.paraformer.frontend import FRAMES_PER_SECOND, filter_banks
from treadle.recipes.paraformer.text import join

_SORTED_PIECES = 256
_FRAMES_PER_PASS = {"cpu": 12_000, "cuda": 100_000, "mps": 30_000}


def _inputs(source: Path, run: treadle.Run) -> list[tuple[str, Source]]:
    """Each key with its file."""
    if source.suffix.lower() in SUFFIXES and not source.is_dir():
        return [(source.name, Source([source]))]
    if source.is_dir() and not (source / "wav.scp").exists():
        return [(file.relative_to(source).as_posix(), Source([file])) for file in find_audio(source)]
    found = [
        (each.key, each.source) for each in read_corpus(source, None, run.settings.data, False, run.assets["paths"])
    ]
    if missing := [each.blame(f"{each.files[0]} does not exist.") for _, each in found if not each.files[0].exists()]:
        raise treadle.InputError(listed(missing, separator="\n") + "\nMend the paths, or remove those entries.")
    return found


def pieces(blocks: Iterable[np.ndarray], longest: int) -> Iterator[np.ndarray]:
    """Filter banks in pieces of at most `longest` frames, cut at the quietest 0.2 s of a piece's second half."""
    held = np.empty((0, 0), np.float32)
    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > longest:
            loudness = np.convolve(np.exp(held[longest // 2 : longest]).sum(1), np.hanning(21), "valid")
            cut = longest // 2 + 10 + int(loudness.argmin())
            yield held[:cut]
            held = held[cut:]
    if len(held):
        yield held


class Transcriber:
    def __init__(self, run: treadle.Run) -> None:
        self._bundle, self._device = Bundle.of(run.assets), run.device
        self._task = self._bundle.task()  # Not on the meta device, which imports the compiler.
        self._task.load_state_dict(run.weights(), assign=True)
        self._task.to(self._device).eval()
        # A model does badly on much more audio at once than it has ever had.
        familiar = max(3 * self._bundle.longest // 2, 3 * FRAMES_PER_SECOND)
        self._longest = min(int(run.settings.data.max_seconds * FRAMES_PER_SECOND), familiar)

    def _features(self, sources: Sequence[Source]) -> Iterator[tuple[int, np.ndarray]]:
        frontend = self._bundle.frontend()
        for index, source in enumerate(sources):
            try:
                for piece in pieces(filter_banks(audio_blocks(source.files[0]), frontend.shape), self._longest):
                    yield index, frontend(piece)
            except treadle.InputError as error:
                raise treadle.InputError(source.blame(error)) from None

    @torch.inference_mode()
    def _texts(self, features: Sequence[np.ndarray]) -> list[str]:
        order, texts = sorted(range(len(features)), key=lambda index: -len(features[index])), [""] * len(features)
        while order:
            rows = max(1, _FRAMES_PER_PASS[self._device.type] // (len(features[order[0]]) * self._bundle.shape.lfr_n))
            chosen, order = order[:rows], order[rows:]
            batch, frames = (tensor.to(self._device) for tensor in padded([features[index] for index in chosen]))
            for index, text in zip(chosen, self._task.transcribe(*self._task.encode(batch, frames)), strict=True):
                texts[index] = text
        return texts

    def __call__(self, sources: Sequence[Source]) -> list[str]:
        parts: list[list[str]] = [[] for _ in sources]
        features = self._features(sources)
        while window := list(itertools.islice(features, _SORTED_PIECES)):
            for (index, _), text in zip(window, self._texts([each for _, each in window]), strict=True):
                parts[index].append(text)
        return list(map(join, parts))


def predict(run: treadle.Run, source: Path, output: Path | None) -> dict[str, str]:
    """Write `key` and `text` as a table or, to a .txt file, as Kaldi's lines. Returns the texts by key."""
    as_lines = output is not None and output.suffix.lower() == ".txt"
    if output and as_lines:
        refuse_overwriting(output, source)
    else:
        check_destination(output, source)
    keys, sources = zip(*_inputs(source, run), strict=True)
    printable = [key.encode(errors="replace").decode() for key in keys]
    texts = Transcriber(run)(sources)
    if output and as_lines:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output, "Choose another place.") as file:
            file.writelines(f"{key}\t{text}\n".encode() for key, text in zip(printable, texts, strict=True))
    else:
        rows = np.arange(len(keys))
        write_table({"key": Text(printable, rows), "text": Text(texts, rows)}, output)
    return dict(zip(keys, texts, strict=True))
