"""Audio files as mono samples at one rate. Needs soundfile and soxr."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
import soxr

from treadle.errors import InputError
from treadle.media.cache import Arrays, Source, cached
from treadle.media.folders import files_below

RATE = 16000
SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph")
Channels = Literal["mix", "first"]
_BLOCK = 1 << 19


def find_audio(folder: Path) -> list[Path]:
    """The audio files in a folder and below it, sorted. Hidden files and folders are not data."""
    found = [path for path in files_below(folder) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"There is no audio in {folder}. Check the path; these are read: {', '.join(SUFFIXES)}.")
    return found


def _refuse_truncated(path: Path, file: soundfile.SoundFile, read: int) -> None:
    """Call once all of it is read."""
    cut = all(sign in file.extra_info for sign in ("lacks an end-of-stream bit", "Junk after the last page"))  # Ogg
    if sizes := re.search(r"^ ?(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE):
        stated, found = map(int, sizes.groups())
        cut = 1.01 * found + 64 < stated < 0x7F000000  # A program that streams a WAV file states a huge size.
    elif file.format == "MP3" and 1.01 * read + 4096 < file.frames:
        with path.open("rb") as start:  # Without such a tag, the length is only an estimate.
            cut = bool(re.search(b"Xing|Info", start.read(1 << 20)))
    if cut:
        raise InputError(f"{path} is cut off after {read / file.samplerate:.1f} s. Copy it again.")


def audio_blocks(path: Path, rate: int = RATE, channels: Channels = "mix") -> Iterator[np.ndarray]:
    """The file's samples as float32 of full scale 1, about half a million at a time."""
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
            size, read, last = max(1, min(_BLOCK, _BLOCK * file.samplerate // rate)), 0, False
            while not last:
                block = file.read(size, "float32", always_2d=True)
                mono = block.mean(1) if channels == "mix" and file.channels > 1 else block[:, 0]
                read += len(block)
                if last := len(block) < size:
                    _refuse_truncated(path, file, read)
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
