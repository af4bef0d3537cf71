"""A trained student applied to recordings."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

import treadle
from treadle.files import replacing, writing
from treadle.media.audio import audio_blocks
from treadle.media.outputs import REMEDY
from treadle.recipes.sylber.clustering import kmeans, nearest
from treadle.recipes.sylber.encoders import make_encoder
from treadle.recipes.sylber.formats import draw, textgrid
from treadle.recipes.sylber.frames import FRAME_RATE, HOP, RATE, Level
from treadle.recipes.sylber.streaming import encode, feature_windows, syllables_in
from treadle.recipes.sylber.thresholds import Thresholds

PICTURES, _PICTURE_SECONDS = 20, 8
_MOST_CLUSTERED = 500_000
_BLOCK = 8192


class _Found(NamedTuple):
    audio: Path
    stem: Path
    """The start of its results' paths."""
    samples: int
    spans: np.ndarray

    def embeddings(self) -> np.ndarray:
        return np.load(_result(self.stem, "npy"), mmap_mode="r", allow_pickle=False)


def _result(stem: Path, extension: str) -> Path:
    # Corpora keep their own NAME.TextGrid, NAME.json and NAME.npy beside the audio, and those must survive.
    return stem.with_name(f"{stem.name}.syllables.{extension}")


def _written(stem: Path, extension: str) -> AbstractContextManager[BinaryIO]:
    return replacing(_result(stem, extension), REMEDY)


class Predictor:
    def __init__(self, run: treadle.Run) -> None:
        self._settings, self._device = run.settings.model, run.device
        self._encoder, thresholds = make_encoder(self._settings, run.assets)[0], Thresholds(self._settings)
        weights = {name: value for name, value in run.weights().items() if not name.startswith("teacher.")}
        try:
            torch.nn.ModuleDict({"student": self._encoder, "thresholds": thresholds}).load_state_dict(weights)
        except RuntimeError:
            raise treadle.InputError("The run's weights do not fit these model.* settings. Leave them out.") from None
        self._encoder.to(self._device).eval()
        self._thresholds = thresholds.norm, thresholds.merge
        self._width = encode(self._encoder, np.zeros(HOP, np.float32)).shape[1]
        self._codebook = self._read_codebook(self._settings.codebook) if self._settings.codebook else None

    def write(self, files: Mapping[str, Path], folder: Path) -> int:
        """Write each recording's results under its tag, and return the number of segments."""
        found: Iterable[_Found] = (self._embed(audio, folder / tag) for tag, audio in files.items())
        if self._settings.tokens:
            found = list(found)
            self._codebook = self._fit_codebook(found, self._settings.tokens)
            with replacing(folder / "codebook.npy", REMEDY) as file:
                np.save(file, self._codebook.cpu().numpy())
        return sum(self._describe(each, number < PICTURES) for number, each in enumerate(found))

    def _embed(self, audio: Path, stem: Path) -> _Found:
        """Reads the file twice, first for its level, and sends the embeddings to the disk as they come."""
        level, spans = Level.of(audio_blocks(audio)), [np.empty((0, 2), np.int64)]
        windows = feature_windows(self._encoder, map(level.normalise, audio_blocks(audio)))
        with writing(stem.parent, REMEDY):
            stem.parent.mkdir(parents=True, exist_ok=True)
        with _written(stem, "npy") as file:
            header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (0, self._width)}
            np.lib.format.write_array_header_1_0(file, header)  # It leaves room for any number of rows.
            for group, embeddings in syllables_in(windows, *self._thresholds):
                spans.append(group)
                file.write(embeddings.tobytes())
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (sum(map(len, spans)), self._width)})
        return _Found(audio, stem, int(level.samples), np.concatenate(spans))

    def _read_codebook(self, path: Path) -> torch.Tensor:
        try:
            codebook = np.array(np.lib.format.open_memmap(path.expanduser(), "r"), np.float32)
        except (OSError, ValueError, EOFError) as error:
            raise treadle.InputError(f"model.codebook: cannot read {path} as a NumPy array: {error}") from None
        if codebook.shape[1:] != (self._width,) or not len(codebook) or not np.isfinite(codebook).all():
            raise treadle.InputError(
                f"model.codebook: {path} has shape {codebook.shape}, but must hold finite rows of {self._width}. "
                "Give the codebook.npy of a prediction with this run."
            )
        return torch.from_numpy(codebook).to(self._device)

    def _fit_codebook(self, found: Sequence[_Found], tokens: int) -> torch.Tensor:
        counts = np.array([len(each.spans) for each in found])
        if (total := int(counts.sum())) < tokens:
            raise treadle.InputError(f"model.tokens is {tokens}, but the input has {total} segments. Ask for fewer.")
        stride, firsts = -(-total // _MOST_CLUSTERED), counts.cumsum() - counts
        parts = [np.array(e.embeddings()[-first % stride :: stride]) for e, first in zip(found, firsts, strict=True)]
        return kmeans(torch.from_numpy(np.concatenate(parts)).to(self._device), tokens)

    def _describe(self, found: _Found, with_picture: bool) -> int:
        name, duration = found.audio.name.encode(errors="replace").decode(), found.samples / RATE
        spans = (found.spans / FRAME_RATE).tolist()
        about, labels = {"file": name, "duration": duration, "segments": spans}, list(range(len(spans)))
        if self._codebook is not None:
            embeddings = found.embeddings()
            blocks = (
                torch.tensor(embeddings[n : n + _BLOCK], device=self._device) for n in range(0, len(spans), _BLOCK)
            )
            about["tokens"] = labels = [token for block in blocks for token in nearest(block, self._codebook).tolist()]
        with _written(found.stem, "json") as file:
            file.write(f"{json.dumps(about)}\n".encode())
        with _written(found.stem, "TextGrid") as file:
            file.write(textgrid(spans, labels, duration).encode())
        if with_picture:
            samples = next(audio_blocks(found.audio))[: _PICTURE_SECONDS * RATE]
            title = name + f", the first {_PICTURE_SECONDS} s" * (duration > _PICTURE_SECONDS)
            with _written(found.stem, "png") as file:
                draw(file, samples, spans, labels, title)
        return len(spans)
