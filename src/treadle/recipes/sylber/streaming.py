"""Segmenting a recording of any length, a window at a time."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import nn

from treadle.recipes.sylber.frames import HOP, LONGEST, MARGIN
from treadle.recipes.sylber.segmenter import means_of, segment

CONTEXT = 100
"""The frames that a window sees beyond each of its ends."""


@torch.inference_mode()
def encode(encoder: nn.Module, samples: np.ndarray) -> np.ndarray:
    """Normalised samples, of at least one frame, to (frames, width)."""
    device, frames = next(encoder.parameters()).device, len(samples) // HOP
    batch = torch.from_numpy(np.pad(samples[: frames * HOP], MARGIN))[None]
    return encoder(batch.to(device), torch.tensor([frames], device=device))[0].float().cpu().numpy()


def feature_windows(encoder: nn.Module, blocks: Iterable[np.ndarray], size: int = LONGEST) -> Iterator[np.ndarray]:
    """The (frames, width) features of normalised blocks of samples, in order."""
    held, before = np.empty(0, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) >= (end := before + size + CONTEXT) * HOP:
            yield encode(encoder, held[: end * HOP])[before : before + size]
            kept = min(CONTEXT, before + size)
            held, before = held[(before + size - kept) * HOP :], kept
    if len(held) >= HOP:
        yield encode(encoder, held)[before:]


def _unsettled(spans: np.ndarray, frames: int) -> int:
    """The frame from which later ones may still change the segments.

    That is the start of the last run of speech. A run that goes on for too long is broken at its last segment.
    """
    if not len(spans) or spans[-1, 1] < frames:
        return frames
    run = np.setdiff1d(spans[:, 0], spans[:, 1])[-1]
    return next(int(start) for start in (run, spans[-1, 0], frames) if frames - start <= LONGEST)


def syllables_in(windows: Iterable[np.ndarray], norm: float, merge: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of (segments, 2) in frames from the recording's start, with their (segments, width) embeddings."""
    windows, first = iter(windows), 0
    held = next(windows, None)
    while held is not None:
        following = next(windows, None)
        (spans,) = segment(held[None], [len(held)], norm, merge)
        settled = len(held) if following is None else _unsettled(spans, len(held))
        spans = spans[spans[:, 1] <= settled]
        yield first + spans, means_of(held, *spans.T)
        held, first = None if following is None else np.concatenate([held[settled:], following]), first + settled
