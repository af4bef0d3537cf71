"""The plot of score over time, and the heat maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from treadle.media import frames
from treadle.recipes.ipad.findings import Curve, Scored
from treadle.recipes.ipad.scoring import Calibration

SHOWN_SIDE = 400


def timeline(curve: Curve, threshold: float, title: str) -> Figure:
    frame, seconds, appearance, timing = np.array(curve.points).T
    time = seconds if curve.timed else frame
    figure = Figure((10, 3), layout="constrained")
    axes = figure.subplots()
    axes.set_yscale("symlog", linthresh=max(2, threshold))
    flagged = np.maximum(appearance, timing) > threshold
    shading = {"color": "tab:red", "alpha": 0.15, "label": "flagged", "transform": axes.get_xaxis_transform()}
    axes.fill_between(time, 0, 1, flagged, **shading)  # type: ignore[arg-type]
    for name, cue in (("appearance", appearance), ("timing", timing)):
        if np.isfinite(cue).any():
            axes.plot(time, cue, label=name, linewidth=1)
    axes.axhline(threshold, color="tab:red", linestyle="--", linewidth=1, label="threshold")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="seconds" if curve.timed else "frame", ylabel="score", xmargin=0)
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def heat_maps(worst: Sequence[Scored], footage: frames.Footage, calibration: Calibration) -> Figure:
    """Each frame, read again in its own proportions, above its errors."""
    size = frames.native_size(footage)
    height, width = (max(1, round(side * min(1, SHOWN_SIDE / max(size)))) for side in size)
    shown = frames.read_frames(footage, (3, height, width), {each.frame for each in worst})
    figure = Figure((2.5 * len(worst), 0.6 + 5 * min(2, height / width)), layout="constrained")
    # One scale for all, on which normal footage stays cool even if nothing is flagged.
    alarming = calibration.appearance_median + calibration.threshold * calibration.appearance_spread
    hottest = max(2 * alarming, *(np.quantile(each.errors, 0.999) for each in worst))
    for each, frame, (above, below) in zip(worst, shown, figure.subplots(2, len(worst), squeeze=False).T, strict=True):
        verdict = each.cause if each.score > calibration.threshold else "not flagged"
        above.set_title(f"frame {each.frame}: {each.score:.1f}, {verdict}", fontsize=10)
        for axes in (above, below):
            axes.imshow(frame.pixels.transpose(1, 2, 0), extent=(0, width, height, 0))
            axes.set_axis_off()
        heat = {"cmap": "inferno", "vmin": 0, "vmax": hottest, "alpha": 0.75, "interpolation": "bilinear"}
        below.imshow(each.errors, extent=(0, width, height, 0), **heat)
    return figure
