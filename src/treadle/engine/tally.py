"""Exact means. Values stay on the device until many can be read back together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.engine.objective import Counts, Scalar, Values, is_loss
from treadle.trees import to_floats
from treadle.world import World

Measured = tuple[Values, Counts]
Tally = dict[str, list[float]]
"""The sum and the count of each name, as JSON data."""
_COUNT = "\0"
PADDING = _COUNT + "padding"


def _rows(values: Values, counts: Counts) -> Iterator[tuple[str, Scalar, Scalar]]:
    yield from ((name, value, counts.of(name)) for name, value in values.items())
    # A term that a pass leaves out is 0 there, as in the gradient. So the counts are also kept apart.
    if "loss" not in values:
        yield _COUNT, 0.0, counts.of("loss")
        yield from ((_COUNT + name, 0.0, count) for name, count in counts.named.items() if is_loss(name))


def tallies(groups: Sequence[Sequence[Measured]], sums_losses: bool) -> list[Tally]:
    """One tally for each group of passes. A value whose count is zero is left out."""
    rows = [[row for measured in group for row in _rows(*measured)] for group in groups]
    numbers = iter(to_floats([number for group in rows for _, *pair in group for number in pair]))
    results: list[Tally] = [{} for _ in groups]
    for tally, group in zip(results, rows, strict=True):
        for name, _, _ in group:
            value, count = next(numbers), next(numbers)
            if count:
                entry = tally.setdefault(name, [0.0, 0.0])
                entry[0] += value if sums_losses and is_loss(name) else value * count
                entry[1] += count
    return results


def over_ranks(own: list[Tally], world: World) -> list[Tally]:
    """Every rank's tallies added, place by place."""
    if world.size == 1:
        return own
    flat = {
        f"{i}/{side}/{name}": pair[side]
        for i, tally in enumerate(own)
        for name, pair in tally.items()
        for side in (0, 1)
    }
    totals: list[Tally] = [{} for _ in own]
    for key, value in world.sum(flat).items():
        index, side, name = key.split("/", 2)
        totals[int(index)].setdefault(name, [0.0, 0.0])[int(side)] = value
    return totals


def add(total: Tally, part: Tally) -> None:
    for name, (value, count) in part.items():
        entry = total.setdefault(name, [0.0, 0.0])
        entry[0] += value
        entry[1] += count


def means(tally: Tally) -> dict[str, float]:
    """With `loss` as the sum of its terms, if there are any."""
    values = {}
    for name, (value, count) in tally.items():
        if name.startswith("loss/"):
            count = tally.get(_COUNT + name, tally.get(_COUNT, [0, count]))[1]
        if not name.startswith(_COUNT):
            values[name] = value / count
    terms = [value for name, value in sorted(values.items()) if name.startswith("loss/")]
    return {"loss": sum(terms), **values} if terms else values


def padding(tally: Tally) -> dict[str, float]:
    """The share of padding in the passes, if their lengths are known."""
    return {"padding": tally[PADDING][0] / tally[PADDING][1]} if PADDING in tally else {}


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
