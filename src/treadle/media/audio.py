"""Audio files as mono samples at one rate. Needs soundfile and soxr."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
import soxr

from treadle.errors import InputError
from treadle.media.cache import Arrays, Source, cached
from treadle.media.folders import is_hidden

RATE = 16000
SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph")
Channels = Literal["mix", "first"]
_BLOCK = 1 << 19


def find_audio(folder: Path) -> list[Path]:
    """The audio files in a folder and below it, sorted. Hidden files and folders are not data."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [Path(parent, name) for name in names if name.lower().endswith(SUFFIXES) and not is_hidden(name)]
    if not found:
        raise InputError(f"There is no audio in {folder}. Check the path; these are read: {', '.join(SUFFIXES)}.")
    return sorted(found)


def _refuse_truncated(path: Path, file: soundfile.SoundFile) -> None:
    """A program that streams a WAV file cannot know its size, and writes nearly the largest number instead."""
    if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE):
        stated, found = map(int, sizes.groups())
        if 1.01 * found + 64 < stated < 0x7F000000:
            raise InputError(f"{path} is cut off: it has {found:,} of its {stated:,} bytes of audio. Copy it again.")


def audio_blocks(path: Path, rate: int = RATE, channels: Channels = "mix") -> Iterator[np.ndarray]:
    """The file's samples as float32 of full scale 1, about half a million at a time."""
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            _refuse_truncated(path, file)
            resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
            size, last = max(1, min(_BLOCK, _BLOCK * file.samplerate // rate)), False
            while not last:
                block = file.read(size, "float32", always_2d=True)
                mono, last = (
                    block.mean(1) if channels == "mix" and file.channels > 1 else block[:, 0],
                    len(block) < size,
                )
                if not np.isfinite(mono).all():
                    raise InputError(f"{path} holds samples that are NaN or infinite. Export it again.")
                yield resampler.resample_chunk(np.ascontiguousarray(mono), last) if resampler else mono
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot read {path} as audio: {error.error_string} Convert it to WAV, FLAC, OGG or MP3."
        ) from None


def read_audio(path: Path, rate: int = RATE, channels: Channels = "mix") -> np.ndarray:
    return np.concatenate(list(audio_blocks(path, rate, channels)))


def _compact_blocks(path: Path, rate: int, channels: Channels) -> Iterator[np.ndarray]:
    """As 16-bit integers where that loses nothing, which halves the cache of most corpora."""
    blocks = audio_blocks(path, rate, channels)
    first = next(blocks)
    with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
        exact = file.subtype == "PCM_16" and file.samplerate == rate and (file.channels == 1 or channels == "first")
    for part in ([first], blocks):
        yield from ((block * 32768).astype(np.int16) if exact else block for block in part)


class Recordings:
    """Cached audio. `recordings[i]` equals `read_audio` of the file."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.lengths, self.fingerprint = arrays.lengths, arrays.fingerprint

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.read(index)

    def read(self, index: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of some samples, for which only those are touched."""
        samples = self._arrays[index][start:stop]
        return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples.copy()


def cached_audio(sources: Sequence[Source], rate: int = RATE, channels: Channels = "mix") -> Recordings:
    """Each source names one file."""
    kind = f"audio at {rate} Hz, {channels}"
    return Recordings(cached(kind, sources, lambda source: _compact_blocks(source.files[0], rate, channels)))
