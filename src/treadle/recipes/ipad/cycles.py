"""Finds the cycle in normal footage, and gives each frame its phase: from 0 to 1, once around."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from treadle.errors import InputError

MAX_FRAMES = 2_000_000
"""Finding the cycles holds about 3 KB for each frame."""
SHORTEST = 4
"""Frames in the shortest cycle."""
_SIDE, _COMPONENTS, _BLOCK = 16, 24, 256
_STATES = 128
_UNLIKE = 0.7
"""Frames a cycle apart must differ by less than this share of what others do."""


class Cycles(NamedTuple):
    period: float
    """The mean length in frames."""
    phases: list[np.ndarray]
    """For each video, (N,)."""
    cut: bool
    """Whether each video is one cycle."""


def find_cycles(videos: Iterable[np.ndarray], period: str | float, fitted: int | None = None) -> Cycles | None:
    """The cycles of uint8 videos (N, colours, H, W), by `data.period`. None if nothing repeats.

    The first `fitted` videos define the cycle, so that the others cannot move the phases that were trained on.
    """
    if period == "none":
        return None
    if period == "video":
        return _one_each([len(video) for video in videos], fitted)
    tracks = _describe(videos, fitted)
    if rough := _rough_period(tracks[:fitted]) if isinstance(period, str) else period:
        return _follow(tracks, rough, fitted)
    return _one_each([len(track) for track in tracks], fitted) if _run_alike(tracks[:fitted]) else None


def _one_each(lengths: Sequence[int], fitted: int | None) -> Cycles:
    return Cycles(float(np.median(lengths[:fitted])), [np.arange(length) / length for length in lengths], True)


def _describe(videos: Iterable[np.ndarray], fitted: int | None) -> list[np.ndarray]:
    """For each video, (N, components): the main ways in which its frames vary, apart from their brightness."""

    def thumbnails(block: np.ndarray) -> np.ndarray:
        small = F.adaptive_avg_pool2d(torch.tensor(block).float().mean(1), (_SIDE, _SIDE)).flatten(1).double()
        return (small / (small.mean(1, keepdim=True) + 1)).float().numpy()

    tracks = [np.concatenate([thumbnails(v[at : at + _BLOCK]) for at in range(0, len(v), _BLOCK)]) for v in videos]
    mean = sum(track.sum(0, dtype=float) for track in tracks[:fitted]) / sum(map(len, tracks[:fitted]))
    axes = np.linalg.eigh(sum((track - mean).T @ (track - mean) for track in tracks[:fitted]))[1][:, -_COMPONENTS:]
    return [(track - mean) @ axes for track in tracks]


def _rough_period(tracks: Sequence[np.ndarray]) -> int | None:
    """The first lag at which frames are about as alike as they get, as in the pitch detector YIN."""
    lags = max(map(len, tracks)) // 2 + 2
    distance, pairs = np.zeros(lags), np.zeros(lags)
    for track in tracks:
        size, lag = len(track), np.arange(min(lags, len(track)))
        products = np.fft.irfft((abs(np.fft.rfft(track, 2 * size, axis=0)) ** 2).sum(1))[lag]
        energy = np.concatenate([[0], (track**2).sum(1).cumsum()])
        distance[lag] += energy[size - lag] + energy[size] - energy[lag] - 2 * products
        pairs[lag] += size - lag
    distance = (distance / np.maximum(pairs, 1))[1:]
    unlike = (distance + 1e-9) / (distance.cumsum() / np.arange(1, lags) + 1e-9)
    unlike[: SHORTEST - 1] = np.inf
    if unlike.min() > _UNLIKE:
        return None
    index = int(np.argmax(unlike <= unlike.min() + 0.1))
    return index + int(unlike[index : index * 5 // 4 + 1].argmin()) + 1


def _run_alike(tracks: Sequence[np.ndarray]) -> bool:
    """Whether the videos, stretched to one length, show the same course."""
    if len(tracks) < 3:
        return False
    stretched = np.stack([track[np.linspace(0, len(track) - 1, 64).astype(int)] for track in tracks])
    stretched -= stretched.mean(1, keepdims=True)
    return bool(stretched.var(0, ddof=1).mean() < _UNLIKE * stretched.var())


def _follow(tracks: Sequence[np.ndarray], rough: float, fitted: int | None) -> Cycles:
    """Align all footage with a template of one cycle, so that the phases hold however the cycle's length varies."""
    if rough > (longest := max(map(len, tracks[:fitted]))):
        raise InputError(f"data.period is {rough:g} frames, but the longest video has {longest}. Give a shorter one.")
    stride = int(np.ceil(rough / _STATES))
    coarse, states = [track[::stride] for track in tracks], int(rough / stride)
    template = _typical_cycle(max(coarse[:fitted], key=len), states)
    for _ in range(3):
        visited = np.concatenate([_align(track, template) for track in coarse[:fitted]]) % states
        visits = np.bincount(visited, minlength=states)
        np.add.at(template, visited, np.concatenate(coarse[:fitted]))
        template /= 1 + visits[:, None]
    # A state's share of the cycle is its share of the time, so that the phase rises evenly.
    middles = (visits.cumsum() - visits / 2) / visits.sum()
    paths = (_align(track, template) for track in coarse)
    runs = [_smooth(path // states + middles[path % states], max(1, states // 16)) for path in paths]
    steps, cycles = np.sum([(len(run) - 1, run[-1] - run[0]) for run in runs[:fitted]], 0)
    period = stride * steps / cycles if cycles else rough
    phases = []
    for track, run in zip(tracks, runs, strict=True):
        beyond = np.append(run, run[-1] + stride / period)
        phases.append(np.interp(np.arange(len(track)) / stride, np.arange(len(beyond)), beyond) % 1)
    return Cycles(float(period), phases, False)


def _typical_cycle(track: np.ndarray, length: int) -> np.ndarray:
    """The stretch that the next one repeats best."""
    if len(track) <= 2 * length:
        return track[:length].copy()
    misfit = np.convolve(((track[length:] - track[:-length]) ** 2).sum(1), np.ones(length), "valid")
    return track[misfit.argmin() :][:length].copy()


def _align(track: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Viterbi's path round the template, counting on past its end. A frame moves on by 1 or, at a price, 0 or 2."""
    states = np.arange(len(template))
    costs = (template**2).sum(1) - 2 * track @ template.T
    price = 0.25 * (np.diff(template, axis=0) ** 2).sum(1).mean() * np.array([[1], [0], [1]])
    origins = (states - np.arange(3)[:, None]) % len(states)
    moves, total = np.zeros(costs.shape, np.int8), costs[0]
    for frame in range(1, len(track)):
        options = total[origins] + price
        moves[frame], total = options.argmin(0), options.min(0) + costs[frame]
    path = np.full(len(track), total.argmin())
    for frame in range(len(track) - 1, 0, -1):
        path[frame - 1] = path[frame] - int(moves[frame, path[frame] % len(states)])
    return path


def _smooth(run: np.ndarray, reach: int) -> np.ndarray:
    """A moving mean that leaves a straight line as it is."""
    padded = np.pad(run, reach, "reflect", reflect_type="odd")
    return np.convolve(padded, np.full(2 * reach + 1, 1 / (2 * reach + 1)), "valid")
