"""The versions of a run's weights: the last, the best, their average, and the moving averages."""

import dataclasses
from typing import Any

from treadle.checkpoint.manifest import folder_name
from treadle.checkpoint.reading import Checkpoint, locate
from treadle.checkpoint.tensors import Lazy
from treadle.checkpoint.weights import averaged
from treadle.errors import InputError, suggest


def _with_average(checkpoint: Checkpoint, ema: str | None) -> dict[str, Any]:
    weights = checkpoint.part("model")
    if ema is None:
        return weights
    saved, aliases = checkpoint.part("ema"), checkpoint.record["aliases"][ema]

    def cast(average: Lazy, like: Lazy) -> Lazy:
        return dataclasses.replace(like, read=lambda rows: average.read(rows).to(like.dtype))

    keys = {name: f"{ema}/{aliases.get(name, name)}" for name in weights}
    return {name: cast(saved[keys[name]], value) if keys[name] in saved else value for name, value in weights.items()}


def validated_average(checkpoint: Checkpoint) -> str | None:
    """The name of the moving average that validation uses in place of the live weights."""
    averages = checkpoint.record["identity"]["settings"]["ema"]
    return next((name for name, ema in averages.items() if ema["evaluate"]), None)


def best_steps(checkpoint: Checkpoint, which: str) -> list[int]:
    keep = checkpoint.record["identity"]["settings"]["keep"]
    steps = [int(step) for _, step in checkpoint.record["progress"]["best"]]
    return steps[: 1 if which == "best" else keep["average"]]


def version(checkpoint: Checkpoint, which: str) -> dict[str, Any]:
    """A state dict of `Lazy` tensors: `last`, `best`, `average`, `final`, or a moving average by its name."""
    record = checkpoint.record
    ema = validated_average(checkpoint)
    if which == "final":
        which = record["final"] or ema or "last"
    if which == "last":
        return _with_average(checkpoint, None)
    if which in record["aliases"] or (which == "ema" and len(record["aliases"]) == 1):
        return _with_average(checkpoint, which if which in record["aliases"] else next(iter(record["aliases"])))
    known = ["final", "last", "best", "average", *record["aliases"]]
    if which not in known:
        raise InputError(f"This run has no weights called '{which}'.{suggest(which, known)} It has {', '.join(known)}.")
    if not (steps := best_steps(checkpoint, which)):
        raise InputError(f"This run kept no best checkpoints, so it has no '{which}' weights. Train with keep.best=K.")
    sources = [locate(checkpoint.path.with_name(folder_name(step)), parts=("model", "ema")) for step in steps]
    versions = [_with_average(source, ema) for source in sources]
    return averaged(versions) if len(versions) > 1 else versions[0]
