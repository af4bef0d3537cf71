"""A recording's segments as a Praat TextGrid and as a picture. Times are in seconds."""

import warnings
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from treadle.media.fbank import fbank
from treadle.recipes.sylber.frames import RATE
from treadle.recipes.sylber.metrics import Spans

_DYNAMIC_RANGE = 14
"""In natural logarithms of energy: about 60 dB."""


def textgrid(spans: Spans, labels: Sequence[int], duration: float) -> str:
    """One interval tier, in Praat's long text format. Praat wants the gaps as intervals without text."""
    intervals, reached = [], 0.0
    for (start, end), label in zip(spans, labels, strict=True):
        intervals += [(reached, start, "")] * (start > reached) + [(start, end, str(label))]
        reached = end
    intervals += [(reached, duration, "")] * (duration > reached or not intervals)
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {duration}"]
    lines += ["tiers? <exists>", "size = 1", "item []:", "    item [1]:"]
    tier = ['class = "IntervalTier"', 'name = "syllables"', "xmin = 0", f"xmax = {duration}"]
    tier += [f"intervals: size = {len(intervals)}"]
    for number, (start, end, text) in enumerate(intervals, 1):
        tier += [f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}", f'    text = "{text}"']
    return "\n".join([*lines, *(f"        {line}" for line in tier), ""])


def draw(file: BinaryIO, samples: np.ndarray, spans: Spans, labels: Sequence[int], title: str) -> None:
    """A PNG of the boundaries over the mel spectrogram of `samples`, which are the recording's first."""
    mels = fbank(torch.from_numpy(np.pad(samples, (120, 400)))).numpy().T  # Centres each window on its 10 ms.
    seconds = max(len(samples) / RATE, 0.01)
    figure = Figure((max(7, 2 * seconds), 2.6), dpi=90)
    axes = figure.add_axes((0.04, 0.18, 0.94, 0.72))
    shades = {"cmap": "gray_r", "vmin": mels.max() - _DYNAMIC_RANGE, "vmax": max(mels.max(), 10)}
    axes.imshow(mels, origin="lower", aspect="auto", extent=(0, mels.shape[1] / 100, 0, 1), **shades)
    for number, ((start, end), label) in enumerate(zip(spans, labels, strict=True)):
        if start >= seconds:
            break
        axes.add_artist(Rectangle((start, 1), end - start, 0.12, color=("#f6d3b5", "#fbe9da")[number % 2]))
        axes.text((start + end) / 2, 1.055, str(label), ha="center", va="center", fontsize=7, clip_on=True)
    axes.vlines([time for span in spans for time in span if time < seconds], 0, 1.12, color="#d55e00", linewidth=1)
    axes.set(xlim=(0, seconds), ylim=(0, 1.12), yticks=[], xlabel="seconds", ylabel="mel, to 8 kHz")
    axes.set_title(title, parse_math=False, fontsize=10)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A file's name may be in a script that the font lacks.
        figure.savefig(file, format="png")
