"""First segments from the signal alone: each peak of loudness is a vowel, and the dip before it a boundary.

Results are cached, so any change of them needs a new version in `corpus.py`.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from treadle.media.fbank import fbank
from treadle.recipes.sylber.frames import HOP, LONGEST, MARGIN

# Times are in steps of 10 ms, and levels in decibels from the recording's 95th percentile.
_BANDS = (
    slice(11, 30),  # Vowels: 350 to 1,200 Hz, above the hum of nasals and voiced stops.
    slice(2, 30),  # Voice: 80 to 1,200 Hz.
    slice(35, 60),  # Upper formants: 1,500 to 4,000 Hz.
)
_PROMINENCE, _QUIETEST_VOWEL, _VOWEL_DISTANCE = 0.5, -22, 5
_GLIDE_DEPTH, _QUIETEST_GLIDE, _GLIDE_DISTANCE = 5, -12, 9
_SILENCE, _PAUSE = -40, 4
_LEAD, _SHORT, _LONGEST_ONSET = 3, 10, 14
_NEARBY = {"wlen": 201, "plateau_size": (1, 100)}
"""A peak is judged within two seconds, and digital silence is not one."""


def _envelopes(read: Callable[[int, int], np.ndarray], frames: int) -> np.ndarray:
    """The level of each band, as (bands, 2 * frames)."""
    parts = []
    for start in range(0, frames, LONGEST):
        low, high = start * HOP - MARGIN, min(start + LONGEST, frames) * HOP + MARGIN
        samples = np.pad(read(max(low, 0), min(high, frames * HOP)), (max(-low, 0), max(high - frames * HOP, 0)))
        # The floor, far below speech, keeps digital silence from stretching the scale.
        mels = fbank(torch.from_numpy(samples)).numpy().clip(min=6) * (10 / np.log(10))
        parts.append(np.stack([mels[:, band].mean(1) for band in _BANDS]))
    levels = np.concatenate(parts, 1)
    return levels - np.percentile(levels, 95, axis=1, keepdims=True)


def _slope(amplitude: np.ndarray) -> int:
    """The steps that it takes to fall halfway from its highest value to its last."""
    top = int(amplitude.argmax())
    return top + int(np.argmax(amplitude[top:] <= (amplitude[top] + amplitude[-1]) / 2))


def _cuts(fall: int, rise: int) -> list[int]:
    """The boundaries in the consonants between one vowel's end and the next one's start."""
    early, late = max(fall + 1, rise - _LONGEST_ONSET), max(rise - _LEAD, (fall + rise) // 2)
    if rise - fall <= _SHORT:
        return [late]
    # Nothing in the envelope says which vowel one long consonant belongs to, so it stands alone.
    return [early, late] if rise - fall < _LONGEST_ONSET else [early]


def _around(peaks: np.ndarray, voice: np.ndarray, silent: np.ndarray) -> tuple[list[int], list[int]]:
    """The starts and the ends of the segments around vowels."""
    loudness = 10 ** (gaussian_filter1d(voice, 0.5) / 100)
    starts, ends = [max(np.flatnonzero(silent[: peaks[0]]).max(initial=0) - _LEAD, 0)], []
    for before, peak in itertools.pairwise(peaks):
        quiet = before + np.flatnonzero(silent[before:peak])
        if len(quiet) > _PAUSE:
            ends.append(quiet[0])
            starts.append(quiet[-1] - _LEAD)
        else:
            dip = before + int(loudness[before : peak + 1].argmin())
            cuts = _cuts(before + _slope(loudness[before : dip + 1]), peak - _slope(loudness[dip : peak + 1][::-1]))
            starts += cuts
            ends += cuts
    return starts, [*ends, peaks[-1] + np.append(silent[peaks[-1] :], True).argmax()]


def envelope_segments(read: Callable[[int, int], np.ndarray], frames: int) -> np.ndarray:
    """(segments, 2) of [start, end) in frames. `read(start, stop)` gives a recording's normalised samples."""
    vowels, voice, formants = _envelopes(read, frames)
    vowels, formants = gaussian_filter1d([vowels, formants], 1.5)
    silent = voice <= max(_SILENCE, np.percentile(voice, 5) + 3)
    peaks, _ = find_peaks(vowels, _QUIETEST_VOWEL, None, _VOWEL_DISTANCE, _PROMINENCE, **_NEARBY)
    if not len(peaks := peaks[~silent[peaks]]):
        return np.empty((0, 2), np.int64)
    starts, ends = map(np.array, _around(peaks, voice, silent))
    # A glide between two vowels is as loud as they are, but for its upper formants.
    glides = find_peaks(-formants, prominence=_GLIDE_DEPTH, **_NEARBY)[0]
    owners = (starts.searchsorted(glides) - 1).clip(min=0)
    room = np.minimum(glides - starts[owners], ends[owners] - glides)
    glides = glides[(room > _GLIDE_DISTANCE) & (voice[glides] > _QUIETEST_GLIDE)] + 1
    spans = np.stack([np.sort(np.append(each, glides)) for each in (starts, ends)], 1).astype(np.int64) // 2
    return spans[spans[:, 0] < spans[:, 1]]
