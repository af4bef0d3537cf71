"""Recordings with their levels and first segments, from a folder or a manifest of tags."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import treadle
from treadle.errors import listed
from treadle.media.audio import SUFFIXES, cached_audio, find_audio
from treadle.media.cache import Source, cached
from treadle.media.text import read_lines
from treadle.recipes.sylber.frames import FRAME_RATE, HOP, LONGEST, Level

_ENVELOPE_VERSION = 3
"""Part of the cache's key. Raise it with any change of the results of `envelope_segments`."""
_SLACK = 2
"""The frames by which given segments may pass the end, since tools round a file's length differently."""


@dataclass
class Corpus:
    """`levels` and `segments` have an entry for each recording; `segments` is None where no stage needs it."""

    tags: Sequence[str]
    samples: Callable[[int, int, int], np.ndarray]
    """Of a recording, from a start to a stop."""
    frames: np.ndarray
    levels: Any
    segments: Any
    fingerprint: str

    def read(self, index: int, start: int, stop: int) -> np.ndarray:
        """Normalised samples."""
        return Level(*self.levels[index]).normalise(self.samples(index, start, stop))

    def spans(self, index: int) -> np.ndarray:
        return np.empty((0, 2), np.int64) if self.segments is None else self.segments[index]

    def find_segments(self, index: int) -> np.ndarray:
        # Imported late, since SciPy's signal processing takes a second to load and most commands need none.
        from treadle.recipes.sylber.envelope import envelope_segments

        return envelope_segments(partial(self.read, index), int(self.frames[index]))


def tagged_files(folder: Path) -> dict[str, Path]:
    """The audio below a folder, by its relative path without the extension."""
    files: dict[str, Path] = {}
    for path in find_audio(folder):
        if (other := files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise treadle.InputError(f"{other} and {path} differ only in their extension. Remove or rename one.")
    return files


def _audio_of(tag: str, folder: Path) -> Path | None:
    endings = [*SUFFIXES, *map(str.upper, SUFFIXES), *([""] if tag.lower().endswith(SUFFIXES) else [])]
    return next((path for ending in endings if os.path.isfile(path := folder / f"{tag}{ending}")), None)  # noqa: PTH113


def _listed_in(manifest: Path, folder: Path) -> list[tuple[str, Source]]:
    entries, missing = [], []
    for number, line in read_lines(manifest):
        tag, where = line.replace("\\", "/"), f"{manifest}, line {number}"
        if (path := _audio_of(tag, folder)) is None:
            missing.append(f"{where}: there is no audio for {tag[:200]!r} in {folder}.")
        else:
            entries.append((tag.removesuffix(path.suffix), Source((path,), where)))
    if missing:
        remedy = "A manifest has one tag on each line, and data.audio names the folder of <tag>.wav, .flac or .ogg."
        raise treadle.InputError(f"{listed(missing, separator=chr(10))}\n{remedy}")
    if not entries:
        raise treadle.InputError(f"{manifest} is empty. Write one tag on each line.")
    return entries


def _read_segments(source: Source) -> Iterator[np.ndarray]:
    path = source.files[0]
    layout = f"Save an integer array of shape (segments, 2): [start, end) in frames of {FRAME_RATE} Hz."
    try:
        spans = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError):
        raise treadle.InputError(f"{path} is not a plain NumPy array; pickled ones are not read. {layout}") from None
    if spans.size and (spans.shape[1:] != (2,) or spans.dtype.kind not in "iuf" or (spans % 1 != 0).any()):
        raise treadle.InputError(f"{path} holds {spans.dtype} of shape {spans.shape}, perhaps in seconds. {layout}")
    edges = np.array(spans, np.int64).ravel()
    if (np.diff(edges, prepend=0) < 0).any():
        raise treadle.InputError(f"{path} has segments that are negative, overlap or are out of order. {layout}")
    yield edges.reshape(-1, 2)


def _given_segments(corpus: Corpus, folder: Path) -> Any:
    sources = [Source((folder / f"{tag}.npy",), "data.segments") for tag in corpus.tags]
    segments = cached("sylber segments", sources, _read_segments)
    for index, (source, frames) in enumerate(zip(sources, corpus.frames, strict=True)):
        if (end := segments[index].max(initial=0)) > frames + _SLACK:
            raise treadle.InputError(
                f"{source.files[0]} ends at frame {end}, but its audio has {frames}. Give frames of {FRAME_RATE} Hz."
            )
    return segments


def read_corpus(path: Path, audio: Path | None = None, segments: Path | bool = False) -> Corpus:
    """`path` is a folder, or a manifest of tags in `audio`. `segments` is their folder, or True to find them."""
    path = path.expanduser()
    if path.is_dir():
        entries = [(tag, Source((file,))) for tag, file in tagged_files(path).items()]
    elif path.suffix.lower() in SUFFIXES:
        entries = [(path.stem, Source((path,)))]
    else:
        entries = _listed_in(path, (audio or path.parent).expanduser())
    tags, sources = zip(*entries, strict=True)
    recordings, indices = cached_audio(sources), {source: index for index, source in enumerate(sources)}
    if empty := [sources[index].files[0] for index in np.flatnonzero(recordings.lengths < HOP)]:
        raise treadle.InputError(f"These are shorter than one frame of 20 ms, so remove them: {listed(empty)}.")

    def level(source: Source) -> Iterator[np.ndarray]:
        index, size = indices[source], LONGEST * HOP
        blocks = (recordings.read(index, start, start + size) for start in range(0, recordings.lengths[index], size))
        yield np.array(Level.of(blocks))

    levels = cached("sylber level", sources, level)
    corpus = Corpus(tags, recordings.read, recordings.lengths // HOP, levels, None, recordings.fingerprint)
    if isinstance(segments, Path):
        corpus.segments = _given_segments(corpus, segments.expanduser())
        corpus.fingerprint += corpus.segments.fingerprint
    elif segments:
        kind = f"sylber envelope {_ENVELOPE_VERSION}"
        corpus.segments = cached(kind, sources, lambda source: [corpus.find_segments(indices[source])])
    return corpus
