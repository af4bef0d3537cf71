"""The picture and the animation of a prediction, as the first camera sees it."""

import math
from typing import BinaryIO

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from PIL import Image

from treadle.recipes.famos.geometry import KINDS, PRISMATIC
from treadle.recipes.famos.inference import Prediction

_PAIRS = colormaps["tab20"](np.arange(20))[:, :3]
COLOURS = np.array([(0.7, 0.7, 0.7), *_PAIRS[0:14:2], *_PAIRS[16::2], *_PAIRS[1:12:2]])
"""For each label. Only the base is grey."""
SHOWN = 6000
POSES = 12


def _thinned(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:SHOWN]


def _draw(axes: Axes, prediction: Prediction, points: np.ndarray, labels: np.ndarray) -> None:
    """Far points come first, and darker."""
    points = prediction.frame.points(points)
    order = points[:, 2].argsort()
    colours = COLOURS[labels[order]] * np.clip(0.85 + 0.45 * points[order, 2:], 0.5, 1)
    axes.scatter(points[order, 0], points[order, 1], c=colours, s=min(30, 20_000 / len(points)), linewidths=0)
    outline = [withStroke(linewidth=4, foreground="black")]
    for part, colour in zip(prediction.parts, COLOURS[1:], strict=False):
        joint = prediction.frame.joint(part.joint)
        slides = joint.kind == PRISMATIC
        tail, tip = (joint.origin[:2] + length * joint.axis[:2] for length in ((0, 0.3) if slides else (-0.3, 0.3)))
        arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 2, "path_effects": outline}
        axes.annotate("", tuple(tip), tuple(tail), arrowprops=arrow, annotation_clip=False)
    axes.set(xlim=(-0.65, 0.65), ylim=(-0.65, 0.65), aspect="equal")
    axes.set_axis_off()


def write_picture(prediction: Prediction, file: BinaryIO) -> None:
    """A panel for each state, with the parts in colour and an arrow along each axis."""
    count = len(prediction.states)
    figure = Figure((3.6 * count + 1.6, 3.8), layout="constrained")
    for number, (points, labels) in enumerate(zip(prediction.states, prediction.labels, strict=True), 1):
        axes, kept = figure.add_subplot(1, count, number, title=f"State {number}"), _thinned(len(points))
        _draw(axes, prediction, points[kept], labels[kept])
    names = ["base", *(f"{label}: {KINDS[part.joint.kind]}" for label, part in enumerate(prediction.parts, 1))]
    marks = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in COLOURS[: len(names)]]
    figure.legend(marks, names, loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(file, format="png", dpi=100)


def write_animation(prediction: Prediction, file: BinaryIO) -> None:
    """Every part goes through its joint's limits and back."""
    groups = [prediction.points(label) for label in range(len(prediction.parts) + 1)]
    labels = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    kept = _thinned(len(labels))
    rest, labels = np.concatenate(groups)[kept], labels[kept]
    canvas, frames = FigureCanvasAgg(Figure((3.6, 3.6), dpi=100)), []
    axes = canvas.figure.add_axes((0, 0, 1, 1))
    for phase in np.linspace(0, math.pi, POSES):
        points = rest.copy()
        for label, (joint, *_) in enumerate(prediction.parts, 1):
            value = np.interp(-math.cos(phase), (-1, 1), joint.limits)
            points[labels == label] = joint.move(rest[labels == label], float(value))
        axes.clear()
        _draw(axes, prediction, points, labels)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3].copy()).quantize(64))
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:] + frames[-2:0:-1], duration=90, loop=0)
